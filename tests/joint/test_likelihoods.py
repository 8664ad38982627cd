"""Each likelihood against SciPy's dense form of it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import torchbayes as tb
from tests.joint.cases import DATA, QUIET, fit, log_likelihood, model, some_values
from torchbayes.results.prediction import Pieces, join

X, Z = (DATA[name] - DATA[name].mean() for name in "xz")


def joint_density(residuals, covariance, nu=None):
    if nu is None:
        return stats.multivariate_normal.logpdf(residuals, cov=covariance)
    return stats.multivariate_t.logpdf(residuals, shape=covariance, df=nu)


@pytest.mark.parametrize("family", ["gaussian", "student"])
def test_correlated_residuals_with_weights_a_missing_response_and_a_modelled_sigma(family):
    formulas = ["mvbind(y, u) | weights(w) ~ x", "vm | mi() + weights(w) ~ x", "sigma_u ~ z"]
    regression = tb.Regression(formulas, DATA, family)
    values = some_values(regression)
    names, correlation = ["y", "u", "vm"], values["Lrescor"] @ values["Lrescor"].T
    residuals = np.column_stack(
        [DATA[each] - values[f"Intercept_{each}"] - values[f"b_{each}_x"] * X for each in names]
    )
    of_u, total = np.exp(values["Intercept_sigma_u"] + values["b_sigma_u_z"] * Z), 0.0
    for row, sigma, weight in zip(residuals, of_u, DATA["w"], strict=True):
        sds, seen = np.array([values["sigma_y"], sigma, values["sigma_vm"]]), ~np.isnan(row)
        total += weight * joint_density(row[seen], (np.outer(sds, sds) * correlation)[seen][:, seen], values.get("nu"))
    assert_allclose(log_likelihood(regression, values), total)


def test_predictions_have_the_residual_correlation():
    own = fit("rescor")
    gaps = (own.predict(summary=False, seed=0) - own.fitted(summary=False)).reshape(-1, 2)
    assert abs(np.corrcoef(gaps.T)[0, 1] - own.draws()["rescor__y__v"].mean()) < 0.015


def test_a_new_level_gets_correlated_effects_in_the_whole_fit_and_the_same_ones_in_its_parts():
    own, row = fit("rescor"), DATA.iloc[:1].assign(g=99)
    options = {"summary": False, "new_levels": "sample", "seed": 3}
    whole = own.fitted(row, **options)
    assert_allclose(whole[..., 1], own.fitted(row, response="v", **options))
    draws, effects = own.draws(), (whole - own.fitted(row, summary=False, groups=False))[:, 0]
    first, second = (effects / draws[["sd_g__y_Intercept", "sd_g__v_Intercept"]].to_numpy()).T
    assert abs(np.mean(first * second - draws["cor_g__y_Intercept__v_Intercept"])) < 4.5 * 1.5 / np.sqrt(len(draws))


def series_covariance(term, values, times):
    """In units of sigma."""
    size = len(times)
    if term.startswith("cosy"):
        return values["cosy"] + (1 - values["cosy"]) * np.eye(size)
    if term.startswith("unstr"):
        places = np.searchsorted([1, 2, 4, 5, 7, 8], times)
        return (values["Lcortime"] @ values["Lcortime"].T)[places][:, places]
    # A stationary series is the end of a long one.
    length = size + 300 * ("cov" in term)
    ar, ma = (
        linalg.toeplitz(
            np.pad([1, *(sign * each for name, each in values.items() if name[:3] == kind)], (0, length))[:length],
            np.eye(length)[0],
        )
        for kind, sign in (("ar[", -1), ("ma[", 1))
    )
    root = np.linalg.solve(ar, ma)[-size:]
    return root @ root.T


SERIES = ["ar(t, g, p = 2)", "ma(t, g, q = 2)", "arma(t, g, p = 2, q = 3)", "cosy(t, g)", "unstr(t, g)"]
SERIES += [f"{name}(t, g, cov = TRUE)" for name in ("ar", "ma", "arma")]


@pytest.mark.parametrize("term", SERIES)
def test_a_gaussian_series_and_each_row_given_the_others(term):
    priors = {"b": "normal(0, 1)"} | {key: "normal(0, 0.3) T[-0.8, 0.8]" for key in ("ar", "ma") if key in term[:4]}
    regression = tb.Regression(f"y ~ x + {term}", DATA, priors=priors)
    prior = regression.sample_prior(draws=1, seed=4)
    values = {name: each[0].numpy() for name, each in prior.samples().items()}
    values = {name: each.reshape(each.shape[-2:] if name == "Lcortime" else ()) for name, each in values.items()}
    residuals = (DATA["y"] - values["Intercept"] - values["b_x"] * X).sort_index()
    total, left_out = 0.0, {}
    for _, rows in DATA.sort_index().groupby("g"):
        own, covariance = residuals[rows.index], values["sigma"] ** 2 * series_covariance(term, values, rows["t"])
        total += (whole := joint_density(own, covariance))
        for place, label in enumerate(rows.index):
            rest = np.arange(len(own)) != place
            left_out[label] = whole - joint_density(own[rest], covariance[rest][:, rest])
    assert_allclose([log_likelihood(regression, values), prior.log_lik().sum()], total)
    program, seed = prior.program, np.random.SeedSequence(0)
    pieces = Pieces(program, prior.posterior, program.design, chosen=np.arange(1), seed=seed, given_all=True)
    found = join(pieces.map(lambda piece: piece.log_likelihood().numpy()), len(DATA))[0]
    assert_allclose(found, pd.Series(left_out)[DATA.index], rtol=1e-6)


@pytest.mark.parametrize("term", SERIES[3:])
def test_a_student_covariance_with_a_modelled_sigma(term):
    regression = tb.Regression([f"y ~ {term}", "sigma ~ z"], DATA, "student")
    values = some_values(regression)
    sigmas, total = np.exp(values["Intercept_sigma"] + values["b_sigma_z"] * Z), 0.0
    for _, rows in DATA.sort_index().groupby("g"):
        covariance = np.outer(*[sigmas[rows.index]] * 2) * series_covariance(term, values, rows["t"])
        total += joint_density(rows["y"] - values["Intercept"], covariance, values["nu"])
    assert_allclose(log_likelihood(regression, values), total)


@pytest.mark.parametrize("term", SERIES)
def test_fresh_series_have_their_covariance(term):
    fixed = {"Intercept": "constant(0)", "sigma": "constant(2)"}
    fixed |= {key: "constant(0.4)" for key in ("ar", "ma", "cosy") if key in term[:4]}
    prior = tb.Regression(f"y ~ {term}", DATA, priors=fixed).sample_prior(draws=1, seed=1)
    values = {name: float(each.iloc[0]) for name, each in prior.draws().items()}
    if term.startswith("unstr"):
        values["Lcortime"] = prior.samples()["Lcortime"].numpy().reshape(6, 6)
    times = [1, 2, 5, 7]
    new = pd.DataFrame({"g": np.repeat(np.arange(4000), 4), "t": np.tile(times, 4000)})
    drawn = prior.predict(new, summary=False, seed=0).reshape(-1, 4)
    expected = 4 * series_covariance(term, values, times)
    assert_allclose(np.cov(drawn.T), expected, atol=4.5 * np.sqrt(2 / 4000) * expected.max())


def test_a_forecast_goes_on_from_the_last_known_rows():
    fixed = {"Intercept": "constant(1)", "sigma": "constant(2)", "ar": "constant(0.5)"}
    prior = tb.Regression("y ~ ar(t, g)", DATA, priors=fixed).sample_prior(draws=8000, seed=1)
    new = pd.DataFrame({"g": 0, "t": range(6), "y": [9, np.nan, 5, np.nan, np.nan, np.nan]})
    assert_allclose(prior.fitted(new)["mean"], [1, 5, 3, 3, 2, 1.5])
    drawn = prior.predict(new, summary=False, seed=0)
    assert_allclose(drawn.mean(0), [1, 5, 3, 3, 2, 1.5], atol=4.5 * 2.3 / np.sqrt(8000))
    assert_allclose(drawn.var(0), 4 * np.array([1, 1, 1.25, 1, 1.25, 1.3125]), rtol=4.5 * np.sqrt(2 / 8000))


def test_dates_order_a_series_as_numbers_do():
    dated = DATA.assign(t=pd.Timestamp("2020-01-25") + pd.to_timedelta(DATA["t"] * 3, "D"))
    values = some_values(model("ar"))
    assert log_likelihood(model("ar", dated), values) == log_likelihood(model("ar"), values)


def test_two_noisy_predictors_integrated_out():
    regression = tb.Regression("y ~ me(xs, s) + me(zs, s):x", DATA)
    values = some_values(regression)
    means, sds = (np.array([values[f"{kind}_{name}"] for name in ("xs", "zs")]) for kind in ("meanme", "sdme"))
    true, total = np.outer(sds, sds) * (values["Lme_xs"] @ values["Lme_xs"].T), 0.0
    for row in DATA.itertuples():
        loadings = np.vstack([np.eye(2), [values["bsp_me(xs)"], values["bsp_me(zs):x"] * row.x]])
        covariance = loadings @ true @ loadings.T + np.diag([row.s, row.s, values["sigma"]]) ** 2
        total += joint_density([row.xs, row.zs, row.y - values["Intercept"]] - loadings @ means, covariance)
    assert_allclose(log_likelihood(regression, values), total)


def test_a_curve_is_its_expression():
    own, draws = fit("curve"), fit("curve").draws().iloc[:1]
    top = draws["b_top_Intercept"].item() + draws[[f"r_g__top[{level},Intercept]" for level in DATA["g"]]].to_numpy()[0]
    hill, half, dose = draws["b_hill_Intercept"].item(), draws["b_half_dose_Intercept"].item(), DATA["dose"]
    assert_allclose(own.fitted(summary=False)[0], top * dose**hill / (half**hill + dose**hill))
    assert_allclose(own.fitted(summary=False, parameter="top")[0], top)


def test_a_mixture_and_its_memberships():
    own = fit("mixture with formulas")
    mu1, mu2, sigma1, sigma2, nu2, theta2 = (
        own.fitted(summary=False, parameter=name, draws=5)
        for name in ("mu1", "mu2", "sigma1", "sigma2", "nu2", "theta2")
    )
    assert_allclose(special.logit(theta2), own.fitted(summary=False, parameter="theta2", scale="linear", draws=5))
    y = DATA["two"].to_numpy()
    parts = np.stack([(1 - theta2) * stats.norm.pdf(y, mu1, sigma1), theta2 * stats.t.pdf(y, nu2, mu2, sigma2)], -1)
    assert_allclose(own.log_lik()[:: own.num_draws // 5], np.log(parts.sum(-1)))
    assert_allclose(own.pp_mixture(summary=False, draws=5), parts / parts.sum(-1, keepdims=True), atol=1e-12)
    assert_allclose(own.fitted(summary=False, draws=5), (1 - theta2) * mu1 + theta2 * mu2)


def test_a_censored_mixture_of_counts():
    regression = tb.Regression("k | cens(half) ~ 1", DATA, "mixture(poisson, negbinomial)")
    values, k = some_values(regression), DATA["k"]
    mean, shape = np.exp(values["Intercept_mu2"]), values["shape2"]
    parts = stats.poisson(np.exp(values["Intercept_mu1"])), stats.nbinom(shape, shape / (shape + mean))
    chances = sum(
        share * np.where(DATA["half"], each.sf(k), each.pmf(k))
        for share, each in zip(values["theta"], parts, strict=True)
    )
    assert_allclose(log_likelihood(regression, values), np.log(chances).sum())


def test_components_that_nothing_tells_apart_get_both_labellings():
    own = tb.Regression("two ~ 1", DATA, 'mixture(gaussian, gaussian, order = "none")').fit_nuts(**QUIET)
    is_swapped = own.draws()["Intercept_mu1"] > own.draws()["Intercept_mu2"]
    assert own.diagnostics.ok
    assert abs(is_swapped.mean() - 0.5) < 0.05


def test_lines_that_cross_at_the_centre_are_found_under_both_orders():
    """The intercepts are equal, so their order does not settle which component has which slope."""
    rng = np.random.default_rng(0)
    x, noise = np.linspace(-2, 2, 50), rng.normal(0, 0.3, 50)
    data = pd.DataFrame({"x": np.tile(x, 2), "y": np.concatenate([2 * x + noise, (2 * x + noise)[::-1]])})
    own = tb.Regression("y ~ x", data, "mixture(gaussian, gaussian)").fit_nuts(**QUIET)
    assert own.diagnostics.ok
    assert abs((own.draws()["b_mu1_x"] > 0).mean() - 0.5) < 0.05
