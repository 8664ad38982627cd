"""What a family says of a response: its support, default priors, starting values and separation."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.families.cases import DEFAULT_LINK, EVERY_LINK, each, make_case
from torchbayes.errors import DataError
from torchbayes.families import get_family
from torchbayes.formula.design import Response

LABELS = pd.Index(["p", "q", "r"])


def response(values, levels=(), **additions):
    arrays = {name: np.array(value, float) for name, value in additions.items()}
    return Response("outcome", np.array(values, float), levels, **arrays)


@pytest.mark.parametrize(
    ("name", "bad", "rule"),
    [
        ("lognormal", response([1, 0, 2]), "above 0"),
        ("shifted_lognormal", response([1, -1, 2]), "above 0"),
        ("gamma", response([1, 0, 2]), "above 0"),
        ("bernoulli", response([1, 2, 1]), "0 or 1"),
        ("poisson", response([1, -1, 2]), "whole number"),
        ("negbinomial", response([1, 0.5, 2]), "whole number"),
        ("poisson", response([1, 1, 2], censoring=[0, 2, 0], upper=[1, 2.5, 2]), "whole number"),
        ("binomial", response([1, 4, 3], trials=[3, 3, 3]), "at most the number of trials"),
        ("binomial", response([1, 3, 3], trials=[3, 3, 3], censoring=[1, 1, 0]), "right-censored"),
        ("beta", response([0.5, 1, 0.2]), "between 0 and 1"),
        ("beta", response([0.5, 0, 0.2]), "between 0 and 1"),
        ("hurdle_gamma", response([0, -1, 2]), "0, or else above 0"),
        ("zero_inflated_beta", response([0, 1, 0.2]), "0, or else strictly between"),
        ("zero_one_inflated_beta", response([0, 1.5, 1]), "0 or 1, or else"),
        ("zero_inflated_poisson", response([0, 0.5, 2]), "whole number"),
        ("von_mises", response([0, 4, -3]), "radians"),
        ("cox", response([0, -1, 3]), "at least 0"),
        ("multinomial", response([[1, 2], [1, 1], [0, 3]], ("a", "b"), trials=[3, 3, 3]), "add up to the trials"),
        ("dirichlet", response([[0.5, 0.5], [0.3, 0.6], [0.1, 0.9]], ("a", "b")), "add up to 1"),
        ("dirichlet", response([[0.5, 0.5], [0, 1], [0.1, 0.9]], ("a", "b")), "strictly between"),
        ("cumulative", response([1, 0, 2], ("low", "high")), "from 1 to 2"),
    ],
)
def test_values_outside_the_support_are_named(name, bad, rule):
    with pytest.raises(DataError, match=f"'outcome' is .* in row 'q', .*{name}.*{rule}"):
        get_family(name).check_response(bad, LABELS)


@each(EVERY_LINK)
@pytest.mark.parametrize("constant", [False, True])
def test_starting_values_have_a_finite_density_and_prior(family, constant):
    case = make_case(family, 40)
    if constant:
        case.y[:] = case.y.min()
    data = case.response()
    family.check_response(data, pd.RangeIndex(40))
    plain, its_data = family.stand_in(data)
    case.eta = plain.working_response(its_data)
    for number, parameter in enumerate(family.auxiliary):
        value, link, (low, high) = (
            family.start(parameter.name, data),
            family.link_of(parameter.name),
            parameter.bounds(data),
        )
        assert low < value < high
        assert np.isfinite(parameter.prior(family, data).truncated(low, high).log_density(value))
        assert np.isfinite(parameter.intercept_prior(family, data, link).log_density(link.forward(value)))
        case.parameters[number] = np.array(parameter.as_input(value))
    assert case.log_prob().isfinite().all()
    assert family.default_intercept_prior(data).proper


@pytest.mark.parametrize(
    ("name", "link", "values", "intercept", "scale"),
    [
        ("gaussian", None, [10, 20, 40], "student_t(3, 20, 14.8)", "student_t(3, 0, 14.8)"),
        ("gaussian", None, [0.2, 0.3], "student_t(3, 0.2, 2.5)", "student_t(3, 0, 2.5)"),
        ("gaussian", "log", [-1, 20, 40], "student_t(3, 0, 2.5)", "student_t(3, 0, 2.5)"),
        ("lognormal", None, [1, 100, 1e4], "student_t(3, 4.6, 6.8)", "student_t(3, 0, 6.8)"),
        ("poisson", None, [0, 0, 5], "student_t(3, -2.3, 2.5)", "student_t(3, 0, 2.5)"),
        ("poisson", "softplus", [10, 20, 40], "student_t(3, 0, 2.5)", "student_t(3, 0, 2.5)"),
    ],
)
def test_default_priors_follow_the_response_on_the_link_scale(name, link, values, intercept, scale):
    family = get_family(name, link)
    assert str(family.default_intercept_prior(response(values))) == intercept
    assert str(family.default_scale_prior(response(values))) == scale


def test_the_mean_offset_moves_the_default_intercept_only_where_the_response_does():
    data = response([1, 1, 1])
    assert str(get_family("poisson").default_intercept_prior(data, offset=7)) == "student_t(3, -7, 2.5)"
    assert str(get_family("bernoulli").default_intercept_prior(data, offset=7)) == "student_t(3, 0, 2.5)"


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("sleepstudy", "Reaction"),
        ("dyestuff2", "Yield"),
        ("pastes", "strength"),
        ("epilepsy_negbinomial", "count"),
        ("gibsonwu_student", "rt"),
        ("kidney_censored", "time"),
    ],
)
def test_default_priors_equal_those_that_brms_reported(shared, shared_data, name, column):
    reference = json.loads((shared / "reference" / f"{name}.json").read_text())
    family, data = get_family(reference["family"]), response(shared_data(reference["data"])[column])
    ours = {each.name: each.prior(family, data) for each in family.auxiliary}
    ours |= {"Intercept": family.default_intercept_prior(data), "sd": family.default_scale_prior(data)}
    assert {key: str(prior) for key, prior in ours.items()} == {key: reference["brms_priors"][key] for key in ours}


PLAIN = [f for f in EVERY_LINK if f.stand_in(make_case(f).response())[0] is f and f.name not in ("wiener", "von_mises")]


@each([f for f in PLAIN if f in DEFAULT_LINK or (f.link.limits == (0, 1) and f.name in ("bernoulli", "binomial"))])
def test_separable_ends_are_where_the_likelihood_tends_to_one(family):
    case = make_case(family, 60, censored=family.has_tails)
    if "trials" in family.additions:
        case.y[case.censoring == 0] = (case.known * (np.arange(60) % 2))[case.censoring == 0]
        case.upper = np.where(case.censoring == 2, case.upper, case.y)
    ends = family.separable_ends(case.response())
    assert ends.any()
    for side in (-1, 1):
        far = 1e4 if family.link.name in ("identity", "cauchit", "softit") else 60.0
        far_out = replace(case, eta=np.full(60, side * far)).log_prob().detach()
        assert_array_equal(far_out.abs() < 0.01, ends == side)


def test_no_row_is_separable_at_an_end_that_the_link_cannot_reach():
    assert_array_equal(get_family("poisson", "identity").separable_ends(response([0, 2])), [0, 0])
    assert_array_equal(get_family("bernoulli", "log").separable_ends(response([0, 1])), [-1, 0])


@pytest.mark.parametrize(
    ("name", "link", "expected"),
    [
        ("gaussian", None, 0.1 * np.std([1, 10, 100], ddof=1)),
        ("lognormal", None, 0.1 * np.log(10)),
        ("gaussian", "log", 0.01),
        ("bernoulli", None, 0.18138),
        ("bernoulli", "probit", 0.1),
        ("poisson", None, 0.1),
    ],
)
def test_default_rope(name, link, expected):
    assert_allclose(get_family(name, link).rope_scale(response([1, 10, 100])), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["gaussian", "lognormal", "student", "gamma", "negbinomial"])
def test_weights_count_as_repeats_in_the_rope_and_the_starting_values(name):
    family, values, weights = get_family(name, "identity"), [1, 2, 10, 100, 7], [5, 1, 4, 2, 0]
    table, rows = response(values, weights=weights), response(np.repeat(values, weights))
    assert_allclose(family.rope_scale(table), family.rope_scale(rows))
    assert_allclose(*([family.start(each.name, data) for each in family.auxiliary] for data in (table, rows)))


def test_weights_that_sum_to_one_leave_a_rope():
    shares = response([1, 10, 100], weights=[1 / 3] * 3)
    assert_allclose(get_family("gaussian").rope_scale(shares), 0.1 * np.std([1, 10, 100], ddof=1))
