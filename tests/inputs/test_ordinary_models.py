"""Models that are sound, though their data or their columns are not in the plainest form."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import torchbayes as tb

RUN = {"seed": 1, "progress": False}
INF = np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("formula", "family"), [("k | trials(n) ~ 1", "binomial"), ("k ~ 1", "poisson")])
def test_counts_that_are_whole_but_for_rounding(formula, family, dtype):
    k, n = np.array([1 / 49, 0.29, 0.57, 0.1 + 0.2 - 0.3], dtype) * [49, 100, 100, 1], [49, 0.57 * 100, 100, 3]
    response = tb.Regression(formula, {"k": k, "n": n}, family).program.design.response
    assert response.values.tolist() == [1, 29, 57, 0]
    with pytest.raises(tb.DataError, match="whole number"):
        tb.Regression(formula, {"k": k + 0.001, "n": n}, family)


def test_a_continuous_response_is_never_rounded():
    y = 1e8 + np.array([1e-6, 1.001, 2.0])
    assert_array_equal(tb.Regression("y ~ 1", {"y": y}).program.design.response.values, y)


@pytest.mark.parametrize(
    ("family", "edges", "exact"),
    [
        ("gaussian", [-INF, 0, 1, INF], lambda at: stats.norm(at.Intercept, at.sigma)),
        ("lognormal", [0, 1, 3, INF], lambda at: stats.lognorm(at.sigma, scale=np.exp(at.Intercept))),
        ("exponential", [0, 1, 3, INF], lambda at: stats.expon(scale=np.exp(at.Intercept))),
        ("poisson", [-1, 0, 3, INF], lambda at: stats.poisson(np.exp(at.Intercept))),
        ("beta", [0, 0.2, 0.6, 1], lambda at: stats.beta(*at.phi * stats.logistic.cdf([at.Intercept, -at.Intercept]))),
    ],
)
def test_bins_that_reach_the_ends_of_the_support(family, edges, exact, tmp_path):
    data = {"low": edges[:-1], "high": edges[1:]}
    scale = {"gaussian": "sigma", "lognormal": "sigma", "beta": "phi"}.get(family)
    priors = {"Intercept": "normal(0, 0.3)"} | ({scale: "uniform(1, 2)"} if scale else {})
    tb.Regression("low | cens(2, high) ~ 1", data, family, priors=priors).sample_prior(draws=5).save(tmp_path / "a.nc")
    fit = tb.load(tmp_path / "a.nc")
    expected = np.log(np.diff(exact(fit.draws().iloc[0]).cdf(edges)))
    assert_allclose([fit.log_lik()[0], fit.log_lik(data)[0]], [expected, expected], rtol=1e-7)


def test_only_a_bin_may_be_infinite():
    with pytest.raises(tb.DataError, match="must be finite"):
        tb.Regression("low | cens(c, high) ~ 1", {"low": [-INF, 1], "high": [1, 2], "c": [0, 2]})


@pytest.fixture(scope="module")
def cells():
    data = pd.DataFrame([(a, b) for a in "pq" for b in "uvw"] * 10, columns=["a", "b"])
    return data.assign(y=np.tile([0, 1, 2, 2, 5, 3], 10) + np.random.default_rng(0).normal(0, 0.5, 60))


@pytest.mark.filterwarnings("ignore:The data cannot tell")
@pytest.mark.parametrize("formula", ["y ~ 0 + a:b", "y ~ a:b", "y ~ a * b", "y ~ a / b"])
@pytest.mark.parametrize("empty", [0, 4])
def test_cell_means_with_an_empty_cell(cells, formula, empty, tmp_path):
    data = cells[cells.index % 6 != empty]
    tb.Regression(formula, data).fit_nuts(**RUN).save(tmp_path / "a.nc")
    fit, means = tb.load(tmp_path / "a.nc"), data.groupby(data.index % 6).y.mean().reindex(range(6))
    with pytest.warns(tb.DataWarning, match="1 of the 6 rows to predict lie in a cell"):
        fitted, predicted = fit.fitted(cells[:6]), fit.predict(cells[:6])
    assert_allclose(fitted["mean"], means, atol=4 * fitted["sd"].max() / np.sqrt(1000))
    assert_array_equal(predicted["mean"].isna(), means.isna())


def test_an_intercept_beside_every_cell_takes_the_last_one_as_in_r(cells):
    with pytest.warns(tb.DataWarning, match="cannot tell 'aq:bw' apart"):
        assert "b_aq:bw" not in tb.Regression("y ~ a:b", cells).program.parameter_names
    assert "b_aq:bw" in tb.Regression("y ~ a:b", cells, priors={"b": "normal(0, 5)"}).program.parameter_names


def test_collinear_main_effects_are_still_refused(cells):
    with pytest.raises(tb.PriorError, match="constant or collinear"):
        tb.Regression("y ~ a * copy", cells.assign(copy=cells.a))


@pytest.mark.filterwarnings("ignore::torchbayes.TorchbayesWarning")
def test_averages_and_plots_skip_only_the_empty_cell(cells):
    fit = tb.Regression("y ~ 0 + a:b", cells[cells.index % 6 != 4]).fit_nuts(**RUN)
    assert tb.marginal_means(fit, "a")["mean"].isna().tolist() == [False, True]
    assert tb.plots.effects(fit).axes
    with pytest.raises(tb.DataError, match="no rows with 'a = q, b = v'"):
        tb.contrast(fit, {"a": "q"}, {"a": "p"})
    with pytest.raises(tb.InputError, match="no coefficient"):
        tb.plots.pp_check(fit, newdata=cells)


@pytest.mark.parametrize("method", ["fit_nuts", "fit_svi"])
def test_a_model_with_nothing_to_estimate(method, tmp_path):
    data = {"y": [1] * 12 + [0] * 8}
    getattr(tb.Regression("y ~ 0", data, "bernoulli"), method)(**RUN).save(tmp_path / "a.nc")
    null = tb.load(tmp_path / "a.nc")
    assert null.diagnostics.ok
    assert null.summary().empty
    assert "nothing to estimate" in str(null)
    assert_allclose(null.fitted()["mean"], 0.5)
    assert null.predict(seed=1, summary=False).mean() == pytest.approx(0.5, abs=4 * 0.5 / np.sqrt(80_000))
    assert tb.loo(null).elpd == pytest.approx(20 * np.log(0.5))
    fixed = tb.Regression("y ~ 1", data, "bernoulli", priors={"Intercept": "constant(1)"}).fit_nuts(**RUN)
    exact = stats.bernoulli(stats.logistic.cdf(1)).logpmf(data["y"]).sum() - 20 * np.log(0.5)
    assert tb.bayes_factor(fixed, null).log_bf10 == pytest.approx(exact)


def test_a_float32_factor_is_the_same_in_double_precision():
    data = pd.DataFrame({"dose": np.float32([0, 0.1, 0.2] * 3), "y": np.arange(9.0)})
    fit = tb.Regression("y ~ factor(dose)", data, priors={"b": "normal(0, 1)"}).sample_prior(draws=50, seed=1)
    for dose in data.dose.astype(float), [0, 0.1, 0.2] * 3:
        assert_array_equal(fit.fitted({"dose": dose}), fit.fitted())
    assert [each.get_text() for each in tb.plots.effects(fit).axes[0].get_xticklabels()] == ["0", "0.1", "0.2"]


def test_separation_in_the_last_step_of_a_monotonic_effect_is_refused():
    data = {"x": np.repeat([1, 2, 3], 4), "y": [0, 1] * 4 + [1] * 4}
    with pytest.raises(tb.PriorError, match=r"separation: 'bsp_mo\(x\)'"):
        tb.Regression("y ~ mo(x)", data, "bernoulli")
    assert tb.Regression("y ~ mo(x)", data | {"y": [0, 1] * 6}, "bernoulli").program.has_unknowns
