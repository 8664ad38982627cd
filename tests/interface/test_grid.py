import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import torchbayes as tb

pytestmark = pytest.mark.filterwarnings("error")
TIMES = np.array([52.0, 54, 58, 48, 41, 49, 72, 53, 64, 62])


@pytest.fixture(scope="module")
def running():
    priors = {"Intercept": "normal(50, 10)", "sigma": "uniform(1, 40)"}
    return tb.LinearRegression("y ~ 1", pd.DataFrame({"y": TIMES}), priors=priors)


def test_probabilities_are_prior_times_likelihood_in_natural_units(running):
    fit = running.fit_grid(ranges={"Intercept": (20, 90), "sigma": (0, 50)}, seed=1)
    grid = fit.grid
    assert (fit.method, list(grid), len(grid)) == ("grid", ["Intercept", "sigma", "probability"], 200 * 200)
    assert_allclose(np.unique(grid["sigma"]), 1 + 39 * (np.arange(200) + 0.5) / 200)
    log_density = stats.norm.logpdf(TIMES[:, None], grid["Intercept"], grid["sigma"]).sum(axis=0)
    exact = special.softmax(log_density + stats.norm.logpdf(grid["Intercept"], 50, 10))
    assert_allclose(grid["probability"], exact, rtol=1e-8, atol=1e-300)


def test_draws_are_jittered_seeded_and_within_bounds(running):
    draws = running.fit_grid(seed=2**70).draws()
    assert draws["sigma"].is_unique
    assert draws["sigma"].between(1, 40).all()
    assert draws.equals(running.fit_grid(seed=2**70).draws())


@pytest.mark.parametrize(("rows", "shift", "unit"), [(10, 0, 1), (5, 0, 1), (10, 1e8, 1), (10, 0, 1e-9)])
def test_default_ranges_cover_heavy_tails_in_any_units(rows, shift, unit):
    # Under flat priors the mean is Student's t on n - 2 degrees of freedom, and sigma² is inverse gamma.
    y = shift + unit * TIMES[:rows]
    model = tb.LinearRegression("y ~ 1", pd.DataFrame({"y": y}), priors={"Intercept": "flat", "sigma": "flat"})
    draws, squares = model.fit_grid(draws=20_000, seed=1).draws(), rows * y.var()
    mean = stats.t(rows - 2, y.mean(), np.sqrt(squares / rows / (rows - 2)))
    assert stats.kstest(draws["Intercept"], mean.cdf).pvalue > 1e-4
    assert stats.kstest(draws["sigma"] ** 2, stats.invgamma(rows / 2 - 1, scale=squares / 2).cdf).pvalue > 1e-4


@pytest.fixture(scope="module")
def correlated():
    rng = np.random.default_rng(1)
    x = rng.normal(size=40)
    data = pd.DataFrame({"x": x, "z": x + 0.02 * rng.normal(size=40), "y": x + rng.normal(size=40), "s": 1.0})
    return tb.LinearRegression("y | se(s) ~ 0 + x + z", data)


def test_strongly_correlated_parameters_get_a_finer_grid(correlated):
    matrix, y = correlated.data[["x", "z"]].to_numpy(), correlated.data["y"]
    root = np.linalg.cholesky(matrix.T @ matrix)
    draws = correlated.fit_grid(seed=1).draws().to_numpy()
    for whitened in ((draws - np.linalg.lstsq(matrix, y)[0]) @ root).T:
        assert abs(whitened.mean()) < 4 / np.sqrt(4000)
        assert abs(whitened.var() - 1) < 4 * np.sqrt(2 / 4000)
    with pytest.warns(tb.DiagnosticWarning, match="too coarse for 'b_x', 'b_z'"):
        correlated.fit_grid(points=100)


def test_a_logistic_intercept_matches_the_beta_posterior():
    data = pd.DataFrame({"y": [1] * 7 + [0]})
    fit = tb.LogisticRegression("y ~ 1", data, priors={"Intercept": "logistic(0, 1)"}).fit_grid(seed=1)
    mean = fit.grid["probability"] @ special.expit(fit.grid["Intercept"])
    assert mean == pytest.approx(8 / 10, abs=1e-4)


def test_ordered_thresholds_match_the_dirichlet_posterior():
    # Logistic priors on the thresholds make the categories' probabilities uniform.
    data = pd.DataFrame({"y": [1] * 5 + [2] * 2 + [3] * 10})
    model = tb.Regression("y ~ 1", data, "cumulative", priors={"Intercept": "logistic(0, 1)"})
    fit = model.fit_grid(seed=1)
    means = fit.grid["probability"] @ special.expit(fit.grid[["Intercept[1]", "Intercept[2]"]])
    assert_allclose(means, [6 / 20, 9 / 20], atol=1e-4)
    assert (fit.draws()["Intercept[1]"] < fit.draws()["Intercept[2]"]).all()


def test_three_parameters_match_least_squares():
    data = tb.datasets.simulated_reading()
    fit = tb.LinearRegression("rt ~ length", data, priors={"Intercept": "flat"}).fit_grid(seed=1)
    slope, intercept = np.polyfit(data["length"], data["rt"], 1)
    assert len(fit.grid) == 60**3
    assert fit.grid["probability"] @ fit.grid["b_length"] == pytest.approx(slope, rel=1e-3)
    row = fit.summary().loc["b_Intercept"]
    assert abs(row["mean"] - intercept) < 4 * row["mcse"]


def test_a_range_that_cuts_off_mass_says_how_much(running):
    whole = running.fit_grid().grid
    share = whole.loc[whole["Intercept"] > 55, "probability"].sum()
    with pytest.warns(tb.DiagnosticWarning, match="'Intercept', 20 to 55, cuts off"):
        [problem] = running.fit_grid(ranges={"Intercept": (20, 55)}).diagnostics.problems
    assert float(problem.split("cuts off ")[1].split("%")[0]) / 100 == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"Sigma": (1, 2)}}, "Did you mean 'sigma'"),
        ({"ranges": {"sigma": (50, 60)}}, "between 1 and 40"),
        ({"ranges": {"sigma": (5, 2)}}, "lowest value and then"),
        ({"ranges": {"sigma": (1, np.inf)}}, "two finite numbers"),
        ({"ranges": [(1, 2)]}, "must be a dict"),
        ({"points": 1}, "at least 2"),
        ({"points": 10**6}, "Ask for fewer"),
        ({"draws": 0}, "draws"),
    ],
)
def test_bad_options(running, options, message):
    with pytest.raises(tb.InputError, match=message):
        running.fit_grid(**options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [("rt ~ length + c_cond", "has 4: 'Intercept'"), ("rt ~ (1 | item)", "group terms")],
)
def test_a_model_that_is_too_large(formula, message):
    with pytest.raises(tb.InputError, match=message):
        tb.Regression(formula, tb.datasets.simulated_reading()).fit_grid()
