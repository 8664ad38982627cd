"""trunc(), for every family that has tails."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats

import torchbayes as tb
from tests.families.cases import DEFAULT_LINK, Case, each, make_case, with_tails
from tests.families.oracles import log_density, log_probability_between, oracle
from torchbayes.families import Row, get_family
from torchbayes.families.intervals import Bounds
from torchbayes.families.truncation import Truncated

TRUNCATABLE = with_tails(DEFAULT_LINK)


def one_row(case, number):
    own = [each[number : number + 1] for each in (case.eta, case.known, *case.parameters)]
    return oracle(Case(case.family, own[0], own[2:], own[1]))


def exact_mean(reference, start, end, family, kink):
    if family.discrete:
        y = np.arange(max(start + 1, 0), min(end, 3000) + 1)
        weights = np.exp(log_density(reference, y))
        return y @ weights / weights.sum()
    low, high = max(start, family.support[0]), min(end, family.support[1])
    # The pieces keep quadrature from stepping over a kink.
    stops = np.unique(np.clip([low, *np.linspace(-4, 8, 7), kink, high], low, high))
    pieces = (integrate.quad(lambda y: y * np.exp(log_density(reference, y)).item(), *ends) for ends in pairwise(stops))
    return sum(piece[0] for piece in pieces) / np.exp(log_probability_between(reference, start, end)).item()


@each(TRUNCATABLE)
def test_censored_and_truncated_rows_match_the_oracle(family):
    case = make_case(family, 30, censored=True, truncated=True)
    reference, y, (start, end) = oracle(case), case.y, case.bounds
    with np.errstate(all="ignore"):
        left, right, inside, whole = (
            log_probability_between(reference, *ends) for ends in ((start, y), (y, end), (y, case.upper), (start, end))
        )
    expected = np.choose(case.censoring.astype(int) + 1, [left, log_density(reference, y), right, inside]) - whole
    inputs = case.tensors()
    for rows in (None, torch.tensor(np.flatnonzero(case.censoring))):
        actual = case.log_prob(*inputs, censored_rows=rows)
        assert_allclose(actual.detach(), expected, rtol=1e-8, atol=1e-9)
        assert all(each.isfinite().all() for each in torch.autograd.grad(actual.sum(), inputs))


@each(TRUNCATABLE)
def test_the_mean_is_that_of_the_truncated_density(family):
    case = make_case(family, 5, truncated=True)
    expected = [
        exact_mean(one_row(case, k), *ends, family, case.eta[k])
        for k, ends in enumerate(zip(*case.bounds, strict=True))
    ]
    assert_allclose(case.distribution().mean.detach(), expected, rtol=1e-7)


@pytest.mark.parametrize("name", ["gaussian", "student", "lognormal", "gamma", "beta", "poisson", "negbinomial"])
def test_the_mean_from_the_tails_alone_equals_the_closed_form(name):
    case = make_case(get_family(name), 10, truncated=True)
    with np.errstate(all="ignore"):
        found = Truncated(case.family, Row(case.eta, tuple(case.parameters), case.known), case.bounds).mean_by_tails()
    assert_allclose(found, case.distribution().mean.detach(), rtol=1e-6)


@each(TRUNCATABLE)
def test_draws_lie_within_the_bounds_and_have_the_mean(family):
    case, count = make_case(family, 5, truncated=True), 4000
    draws = case.distribution().expand((count, 5)).draw(np.random.default_rng(0))
    assert np.all((draws > case.bounds.start) & (draws <= case.bounds.end))
    errors = draws - case.distribution().mean.detach().numpy()
    assert np.all(np.abs(errors.mean(0)) <= 4.5 * errors.std(0) / np.sqrt(count) + 1e-9)


def test_far_in_a_tail_the_draws_and_the_mean_are_still_exact():
    one = np.ones(1)
    case = Case(get_family("gaussian"), 0 * one, [one], 0 * one, bounds=Bounds(40 * one, 41 * one))
    exact, draws = stats.truncnorm(40, 41), case.distribution().expand((2000, 1)).draw(np.random.default_rng(0))
    assert_allclose(case.distribution().mean.item(), exact.mean(), rtol=1e-10)
    assert stats.kstest(draws[:, 0], exact.cdf).pvalue > 1e-4

    counts = replace(case, family=get_family("poisson"), parameters=[], bounds=Bounds(29 * one))
    draws = counts.distribution().expand((20_000, 1)).draw(np.random.default_rng(0))
    at_bound = stats.poisson(1).pmf(30) / stats.poisson(1).sf(29)
    assert draws.min() == 30
    assert stats.binomtest(int((draws == 30).sum()), draws.size, at_bound).pvalue > 1e-4


def test_both_bounds_of_a_count_are_inclusive_and_one_that_cuts_nothing_is_left_out():
    data = pd.DataFrame({"y": [1, 2, 4, 3], "low": [1, 0, -np.inf, 2.5]})
    fit = tb.Regression(
        "y | trunc(lb = low, ub = 4) ~ 1", data, "poisson", priors={"Intercept": "normal(0, 1)"}
    ).sample_prior(draws=3, seed=1)
    rate = stats.poisson(np.exp(fit.draws()[["b_Intercept"]].to_numpy()))
    assert_allclose(fit.log_lik(), rate.logpmf(data["y"]) - log_probability_between(rate, np.array([0, -1, -1, 2]), 4))


@pytest.mark.parametrize(
    ("left", "message"),
    [
        ("y | trunc(lb = 2)", r"'y' is 1 in row 'a', but under trunc\(\) it must be at least the lower"),
        ("y | trunc(ub = 2)", r"'y' is 3, 4 in rows 'c', 'd'.*at most the upper"),
        ("y | trunc(lb = y, ub = 3)", r"'y' must be below the upper bound '3'.*rows 'c', 'd'"),
        ("y | trunc(ub = 4) + cens(1)", r"'y' is 4 in row 'd'.*where it is censored"),
        ("y | trunc()", "needs a bound"),
    ],
)
def test_a_response_outside_its_bounds_is_an_error_with_the_rows(left, message):
    with pytest.raises(tb.InputError, match=message):
        tb.Regression(f"{left} ~ 1", pd.DataFrame({"y": [1.0, 2, 3, 4]}, list("abcd")))


@pytest.mark.parametrize("family", ["bernoulli", "von_mises", "zero_one_inflated_beta", "cumulative"])
def test_a_family_without_tails_refuses_it_by_name(family):
    with pytest.raises(tb.FormulaError, match=rf"{family} family does not take trunc\(\)"):
        tb.Regression("y | trunc(lb = 0) ~ 1", pd.DataFrame({"y": [1, 1]}), family)
