"""What holds for every family in the registry, from simulated data to a saved fit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import torchbayes as tb
from tests.inputs.checks import both_methods, fit_by, no_stray_warnings
from tests.simulate import AUXILIARY, KINDS_OF_FAMILY, THRESHOLDS, assert_same_posterior, chains_of, dataset, left_side
from torchbayes.families import FAMILIES

pytestmark = no_stray_warnings

every_family = pytest.mark.parametrize("family", FAMILIES)


@cache
def recovery(family, method="nuts"):
    data = dataset(family, 600, group_sd=0)
    return fit_by(tb.Regression(f"{left_side(family)} ~ x", data, family), method)


@every_family
def test_nuts_recovers_the_parameters(family):
    chosen, truth = FAMILIES[family], {"b_x": 0.4}
    if chosen.has_several_means:
        second, third = recovery(family).program.design.means
        truth = {f"b_{second}_x": 0.4, f"b_{second}_Intercept": 0.3, f"b_{third}_x": -0.4, f"b_{third}_Intercept": -0.3}
    elif chosen.response_kind == "ordinal":
        truth |= {f"b_Intercept[{number}]": value for number, value in enumerate(THRESHOLDS, 1)}
    elif not chosen.shares:  # A baseline hazard is scaled to the range of the times.
        truth["b_Intercept"] = 0.3
    truth |= {each.name: AUXILIARY[each.name] for each in chosen.auxiliary if each.fixed is None}
    summary = recovery(family).summary().loc[list(truth)]
    draws, truth = recovery(family).draws()[list(truth)], pd.Series(truth)
    # The posterior of a positive parameter is skewed, and so is measured in sds on the scale of its logarithm.
    positive = [each.name for each in chosen.auxiliary if each.name in truth and each.links[0] == "log"]
    draws[positive], truth[positive] = np.log(draws[positive]), np.log(truth[positive])
    assert ((draws.mean() - truth).abs() < 4 * draws.std()).all()
    assert summary["sd"].iloc[0] < 0.12


@every_family
def test_svi_agrees_with_nuts(family):
    assert tb.compare_fits(recovery(family, "svi"), recovery(family)).agrees


@every_family
def test_fitted_is_the_mean_of_predict(family):
    fit, new = recovery(family), dataset(family, 10, seed=5)
    expected, drawn = fit.fitted(new, summary=False), fit.predict(new, summary=False, seed=1)
    if drawn.ndim < expected.ndim:
        drawn = drawn[..., None] == 1 + np.arange(expected.shape[-1])
    errors = np.sin(drawn - expected) if family == "von_mises" else drawn - expected
    # Row by row, and then pooled, which shows a smaller bias.
    for each in (errors, errors.mean(axis=1)):
        assert (np.abs(each.mean(axis=0)) < 4.5 * each.std(axis=0) / np.sqrt(len(each))).all()


@pytest.mark.parametrize("family", KINDS_OF_FAMILY)
def test_a_saved_fit_predicts_the_same(family, tmp_path):
    fit, new = recovery(family), dataset(family, 10, seed=5)
    fit.save(tmp_path / "fit.nc")
    loaded = tb.load(tmp_path / "fit.nc")
    assert_frame_equal(loaded.draws(), fit.draws())
    assert_frame_equal(loaded.predict(new, seed=1), fit.predict(new, seed=1))


@every_family
def test_vague_priors_predict_without_warnings(family):
    data = dataset(family, 10)
    model = tb.Regression(f"{left_side(family)} ~ x + (1 | h)", data, family, priors={"b": "normal(0, 200)"})
    prior = model.sample_prior(draws=500, seed=1)
    predicted = prior.predict(seed=1)
    assert np.all(predicted["lower"] <= predicted["upper"])
    assert len(prior.fitted()) == len(data)


def assert_same_fits(first, second):
    assert_frame_equal(first.draws().iloc[:0], second.draws().iloc[:0])
    if first.method == "nuts":
        for name in first.summary().index:
            assert_same_posterior(chains_of(first, name), chains_of(second, name))
    else:
        a, b = first.summary(), second.summary()
        assert ((a["mean"] - b["mean"]).abs() < 0.15 * b["sd"]).all()
        assert_allclose(a["sd"], b["sd"], rtol=0.15)


# The default priors and the centring depend on the rows, so these models use neither.
UNCENTRED, PRIORS = "0 + Intercept + x + (1 | g)", {"b": "normal(0, 1)", "sd": "normal(0, 0.5)"}


@both_methods
def test_binomial_equals_its_rows_written_out_as_bernoulli(method):
    data = dataset("binomial", 60)
    trials = data.loc[data.index.repeat(data["n"])]
    trials = trials.assign(y=trials.groupby(level=0).cumcount() < trials["y"])
    assert_same_fits(
        fit_by(tb.Regression(f"y | trials(n) ~ {UNCENTRED}", data, "binomial", priors=PRIORS), method),
        fit_by(tb.Regression(f"y ~ {UNCENTRED}", trials, "bernoulli", priors=PRIORS), method),
    )


@both_methods
@pytest.mark.parametrize(("family", "priors"), [("gaussian", {"sigma": "normal(0, 1)"}), ("poisson", {})])
def test_whole_weights_equal_repeated_rows(method, family, priors):
    data = dataset(family).eval("w = 2 * k")
    repeated = data.loc[data.index.repeat(data["w"])]
    assert_same_fits(
        fit_by(tb.Regression(f"y | weights(w) ~ {UNCENTRED}", data, family, priors=PRIORS | priors), method),
        fit_by(tb.Regression(f"y ~ {UNCENTRED}", repeated, family, priors=PRIORS | priors), method),
    )


@both_methods
def test_an_offset_of_7_moves_the_linear_predictor_by_7(method):
    data = dataset("poisson").assign(exposure=7.0)
    plain = fit_by(tb.Regression("y ~ x", data, "poisson"), method)
    fit = fit_by(tb.Regression("y ~ x + offset(exposure)", data, "poisson"), method)
    assert_same_posterior(chains_of(fit, "b_Intercept") + 7, chains_of(plain, "b_Intercept"))
    without = fit.fitted(data.assign(exposure=0), scale="linear", summary=False)
    assert_allclose(fit.fitted(scale="linear", summary=False) - without, 7)
    assert_allclose(fit.fitted(data.assign(exposure=0), summary=False), np.exp(without))


@pytest.mark.parametrize(
    ("family", "left", "column", "value"),
    [
        ("poisson", "y", "y", -1),
        ("negbinomial", "y", "y", 1.5),
        ("binomial", "y | trials(n)", "y", 12),
        ("beta", "y", "y", 0),
        ("beta", "y", "y", 1),
        ("gamma", "y", "y", 0),
        ("shifted_lognormal", "y", "y", 0),
        ("cumulative", "y", "y", 1.5),
        ("gaussian", "y | weights(w)", "w", -1),
        ("gaussian", "y | cens(c)", "c", 3),
        ("gaussian", "y | se(s)", "s", -1),
    ],
)
def test_a_value_outside_the_support_is_an_error_with_its_column_and_rows(family, left, column, value):
    data = dataset(family).astype({column: float})
    data.loc[[41, 97], column] = value
    with pytest.raises(tb.DataError, match=rf"\b{column}\b.*41, 97"):
        tb.Regression(f"{left} ~ x", data, family)


def test_unordered_text_is_no_ordinal_response():
    with pytest.raises(tb.DataError, match=r"'f'.*ordered"):
        tb.Regression("f ~ x", dataset(), "cumulative")
