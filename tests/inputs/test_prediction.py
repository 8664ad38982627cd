"""Predictions for new rows, new groups and other codings."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchbayes as tb
from tests.inputs.checks import fit_by, no_stray_warnings
from tests.simulate import dataset

pytestmark = no_stray_warnings

DATA = dataset().assign(g=lambda data: data["g"] + 10, high=lambda data: data["z"] > 0)


@pytest.fixture(scope="module", params=["nuts", "svi"])
def fit(request):
    priors = {"sd": "normal(0, 0.3)"}
    return fit_by(tb.Regression("y ~ x + f + high + (x | g)", DATA, priors=priors), request.param)


@pytest.mark.parametrize("rows", [[5], [90, 3, 3, 41], slice(None, None, -1)])
def test_any_training_rows_equal_those_of_the_whole(fit, rows):
    new = DATA.iloc[rows]
    assert_allclose(fit.fitted(new), fit.fitted().iloc[rows])
    assert fit.fitted(new).index.equals(new.index)
    assert_allclose(fit.log_lik(new), fit.log_lik()[:, rows])


@pytest.mark.parametrize(
    "change",
    [
        {"f": pd.Categorical(DATA["f"], ["c", "unused", "b", "a"])},
        {"f": DATA["f"].astype(object)},
        {"g": DATA["g"].astype(float)},
        {"g": DATA["g"].astype(str)},
        {"high": DATA["high"].astype(int)},
    ],
)
def test_another_coding_is_the_same_level(fit, change):
    assert_allclose(fit.fitted(DATA.assign(**change).drop(columns="y"), new_levels="sample"), fit.fitted())


@pytest.mark.parametrize(
    "terms", ["scale(x)", "center(x)", "poly(x, 2)", "C(f, contr.sum)", "I(scale(x)^2)", "(0 + scale(x) | g)"]
)
def test_transforms_reuse_their_training_state(terms):
    fit = fit_by(tb.Regression(f"y ~ {terms}", DATA))
    for rows in ([7], [20, 2]):
        assert_allclose(fit.fitted(DATA.iloc[rows]), fit.fitted().iloc[rows])


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (DATA.assign(f="d"), "'f'.*'d'"),
        (DATA.drop(columns="x"), "'x'"),
        (DATA.assign(g=99), "99.*new_levels"),
    ],
)
def test_bad_new_data_are_an_error(fit, new, message):
    for method in (fit.fitted, fit.predict, fit.log_lik):
        with pytest.raises(tb.DataError, match=message):
            method(new)


def test_rows_of_a_new_group_share_a_draw_with_the_fitted_sd_and_correlation():
    priors = {"Intercept": "normal(0, 1)", "sd_g__Intercept": "uniform(1, 2)", "sd_g__x": "uniform(3, 9)"}
    fit = tb.Regression("y ~ (x | g)", DATA, priors=priors).sample_prior(seed=1)
    new = pd.DataFrame({"g": ["n1", "n1", "n1", "n2"], "x": [0, 0, 1, 0]})
    draws = fit.draws()
    effects = fit.fitted(new, summary=False, new_levels="sample", seed=2).T - draws["b_Intercept"].to_numpy()
    assert np.array_equal(effects[0], effects[1])

    # Whitened by each draw's own sds and correlation, the effects are independent standard normals.
    own, other = effects[[0, 3]] / draws["sd_g__Intercept"].to_numpy()
    slope, cor = (effects[2] - effects[0]) / draws["sd_g__x"], draws["cor_g__Intercept__x"]
    white = np.array([own, other, (slope - cor * own) / np.sqrt(1 - cor**2)])
    assert all(stats.kstest(each, "norm").pvalue > 1e-4 for each in white)
    assert_allclose(np.corrcoef(white), np.eye(3), atol=4.5 / np.sqrt(len(draws)))


def test_fitted_under_lognormal_is_the_mean_of_the_response():
    data = dataset("lognormal")
    fit = fit_by(tb.LognormalRegression("y ~ x", data))
    intercept, slope, sigma = fit.draws()[["b_Intercept", "b_x", "sigma"]].to_numpy().T[..., None]
    mu = intercept + slope * data["x"].to_numpy()
    assert_allclose(fit.fitted(summary=False, scale="linear"), mu, atol=1e-12)
    assert_allclose(fit.fitted(summary=False), np.exp(mu + sigma**2 / 2))


def test_a_predictive_check_on_new_data_shows_their_response(fit):
    new = DATA.assign(y=DATA["y"] + 5)
    figure = tb.plots.pp_check(fit, kind="stat", stat="mean", newdata=new)
    positions = [line.get_xdata()[0] for line in figure.axes[0].lines]
    assert pytest.approx(new["y"].mean()) in positions
    assert pytest.approx(DATA["y"].mean()) not in positions
