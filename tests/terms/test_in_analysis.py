"""What follows a fit, for the terms that have a covariance of their own and for shrinkage priors."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import torchbayes as tb
from tests.terms.cases import COVARIANCE, DATA2, TERMS, model, table
from torchbayes.analysis.loo_effects import integrate_out

DATA, QUIET = table(), {"seed": 1, "progress": False}
SLOPES = {"b": "normal(0, 1)"}


def prior(formula, priors=SLOPES, draws=40):
    return model(formula, priors=priors).sample_prior(draws=draws, seed=1)


def constants(values):
    return {key: f"constant({value})" for key, value in values.items()}


@pytest.mark.parametrize("term", TERMS.values(), ids=TERMS)
def test_marginal_effects_are_means_of_fitted(term):
    fit = prior(f"y ~ half + {term}" + " + x" * (not term.startswith(("s(x", "t2"))))

    def mean(**values):
        return fit.fitted(DATA.assign(**values), summary=False).mean(axis=1)

    assert_allclose(tb.avg_comparisons(fit, "half", summary=False).iloc[:, 0], fit.draws()["b_halflow"], atol=1e-9)
    slope = (mean(x=DATA["x"] + 1e-5) - mean(x=DATA["x"] - 1e-5)) / 2e-5
    assert_allclose(tb.avg_slopes(fit, "x", summary=False).iloc[:, 0], slope, atol=1e-5)
    means = tb.marginal_means(fit, "half", groups=True, pairwise=True, summary=False)
    assert_allclose(means.iloc[:, 0], -fit.draws()["b_halflow"], atol=1e-9)
    assert list(tb.describe(fit).index) == list(fit.main_names)


def test_a_level_has_only_the_coefficients_of_its_own_by_level():
    fit = prior("y ~ x + (x | gr(g, by = half))")
    draws, own = fit.draws(), fit.coef("g").loc["6"]
    assert list(own.index) == ["Intercept", "x"]
    assert own.loc["x", "mean"] == pytest.approx((draws["b_x"] + draws["r_g[6,x]"]).mean())
    assert_allclose(tb.hypothesis(fit, "r_g[6,x] > 0").draws, draws["r_g[6,x]"])
    assert list(tb.compare_fits(fit, fit).effects.index) == list(draws.filter(like="r_g["))
    with pytest.raises(tb.InputError, match="halflow"):
        tb.describe(fit, parameters="r_g[6,x:halflow]")


@pytest.mark.parametrize(
    ("formulas", "priors"),
    [
        ([f"y ~ 0 + {TERMS['known']}"], {}),
        ([f"y ~ 0 + {TERMS['members']}"], {}),
        (["y ~ 0 + (1 | mm(g, g2, cov = A))"], {}),
        ([f"y ~ 0 + {TERMS['student']}"], {"df": 7}),
        ([f"y ~ 0 + {TERMS['by level']}"], {"sd_g__x:halflow": 2}),
    ],
)
def test_the_icc_has_the_variance_that_the_effects_add(formulas, priors):
    fit = prior(formulas, constants({"sd": 0.7, "sigma": 1} | priors), draws=4000)
    share, squares = tb.icc(fit, summary=False).iloc[:, 0], np.square(fit.fitted(summary=False)).mean(axis=1)
    gaps = share / (1 - share) - squares
    assert abs(gaps.mean()) < 4 * gaps.std() / np.sqrt(len(gaps)) < 0.1 * squares.mean()


def test_rows_are_left_out_given_the_related_levels():
    """With a row for each level, the integral over its effect is all of the answer."""
    data = table(rows=8).assign(g=range(8))
    priors = constants({"sd": 1.5, "sigma": 0.3}) | {"Intercept": "normal(0, 2)"}
    fit = tb.Regression("y ~ (1 | gr(g, cov = A))", data, priors=priors, data2=DATA2).fit_nuts(**QUIET)
    precision = np.linalg.inv(4 + 2.25 * COVARIANCE.to_numpy() + 0.09 * np.eye(8))
    sds = precision.diagonal() ** -0.5
    result = tb.loo(fit, refit=False)
    assert result.integrated.all()
    assert_allclose(result.pointwise, stats.norm.logpdf(sds**2 * (precision @ data["y"]), 0, sds), atol=0.03)


@pytest.mark.parametrize(
    ("formulas", "priors"),
    [
        (["y ~ 0 + (1 | gr(g, dist = 'student'))"], {"sigma": 1}),
        (["y ~ 0 + (1 | p | g)", "sigma ~ 0 + (1 | p | g)"], {"sd_g__sigma": 0.4}),
    ],
)
def test_integrated_effects_keep_their_tails_and_correlations(formulas, priors):
    """A row that is alone in its level, and is left out, has the density that the prior predicts."""
    data = pd.DataFrame({"g": range(3), "y": [0.1, -2.0, 3.5]})
    others = {"df": "uniform(2.9, 3.1)"} if len(formulas) == 1 else {}
    whole = tb.Regression(formulas, data, priors=constants({"sd": 0.7} | priors) | others)
    exact = special.logsumexp(whole.sample_prior(draws=200_000, seed=1).log_lik(), axis=0, b=1 / 200_000)
    fit = whole.fit_nuts(draws=3000, **QUIET)
    ((_, ratios, densities),) = integrate_out(
        fit, np.ones((3, len(formulas)), bool), np.zeros(3), np.random.default_rng(0)
    )
    assert_allclose(special.logsumexp(special.log_softmax(ratios, 1) + densities, axis=1), exact, atol=0.15)


@pytest.mark.parametrize(
    ("formula", "priors"),
    [
        ("y ~ x + z", {"b": "horseshoe(1)"}),
        ("y ~ x + z + f", {"b": "R2D2(0.3, 4, 0.5)"}),
        ("y ~ x + z", {"b_x": "normal(1, 1) T[0.2, 3]", "b_z": "constant(0.5)"}),
        (f"y ~ {TERMS['smooth']}", SLOPES),
        (f"y ~ {TERMS['student']}", {"sd": "normal(0, 1)"}),
    ],
)
def test_a_marginal_likelihood_is_the_mean_likelihood_under_the_prior(formula, priors):
    weak = model(formula, priors=priors | {"Intercept": "normal(0, 1)", "sigma": "gamma(400, 200)"}, rows=12)
    likelihoods = np.exp(weak.sample_prior(draws=40_000, seed=1).log_lik().sum(axis=1))
    fit = weak.fit_nuts(**QUIET)
    found, error = tb.bayes_factor(fit, fit, seed=1), stats.sem(likelihoods) / likelihoods.mean()
    assert abs(found.log_marginals[0] - np.log(likelihoods.mean())) < 4 * np.hypot(error, found.errors[0]) < 0.2


def test_savage_dickey_respects_a_bound_beside_a_constant():
    priors = {"b_z": "normal(0, 1) T[0, ]", "b_x": "constant(0.4)", "sigma": "constant(0.6)"}
    fit = model("y ~ 0 + x + z", priors=priors).fit_nuts(**QUIET)
    z, rest = DATA["z"], DATA["y"] - 0.4 * DATA["x"]
    sd = (1 + z @ z / 0.36) ** -0.5
    posterior = stats.norm(sd**2 * (z @ rest) / 0.36, sd)
    for text, value in {"b_z = 0": 0, "b_z + b_x = 0.45": 0.05}.items():
        exact = posterior.pdf(value) / posterior.sf(0) / stats.halfnorm.pdf(value)
        assert tb.hypothesis(fit, text).bf01 == pytest.approx(exact, rel=0.2)
    with pytest.raises(tb.PriorError, match="held constant"):
        tb.hypothesis(fit, "b_x = 0")


@pytest.mark.parametrize("shrinkage", ["horseshoe(1)", "R2D2(0.5, 2, 0.5)"])
def test_savage_dickey_refuses_a_shrunk_coefficient(shrinkage):
    draws = prior("y ~ x + z", {"b": shrinkage})
    for given in (None, draws):
        with pytest.raises(tb.PriorError, match=f"'b_x' has the prior {shrinkage[:4]}"):
            tb.hypothesis(replace(draws, method="nuts"), "b_x = 0", prior=given)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_an_alternative_keeps_a_shrinkage_prior_that_it_does_not_reach():
    alternatives = {"other": {"sigma": "exponential(1)"}, "plain": SLOPES}
    result = tb.prior_sensitivity(model("y ~ x + z", priors={"b": "horseshoe(1)"}), alternatives, draws=100, **QUIET)
    assert ["hs_global" in each for each in result.draws.values()] == [True, True, False]
    assert list(result.draws["other"]) == list(result.table.loc["other"].index)
    assert len(tb.plots.prior_sensitivity(result).axes) == result.draws["plain"].shape[1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("y ~ x + z", {"b": "horseshoe(1)"}), ("y ~ x + z", {"b": "horseshoe(1, scale_slab = 9)"})),
        (("y ~ s(x, k = 5)", SLOPES), ("y ~ s(x, k = 6)", SLOPES)),
        (("y ~ gp(x, k = 5)", {}), ("y ~ gp(x, k = 5, cov = 'matern32')", {})),
        (("y ~ (1 | g)", {}), ("y ~ (1 | gr(g, cov = A))", {})),
    ],
)
def test_fits_that_differ_only_in_a_terms_details_are_of_different_models(first, second):
    assert tb.compare_fits(prior(*first), prior(*first)).table["agrees"].all()
    with pytest.raises(tb.InputError, match="different models"):
        tb.compare_fits(prior(*first), prior(*second))


def test_fits_disagree_if_only_their_curves_do():
    fit = prior("y ~ s(x, k = 5)", {"b": "normal(0, 0.1)", "sds": "gamma(50, 10)"}, draws=1000)
    values = fit.posterior.values.copy()
    values[..., len(fit.main_names) :] += 1
    found = tb.compare_fits(replace(fit, posterior=type(fit.posterior)(fit.posterior.names, values, ())), fit)
    assert found.table["agrees"].all()
    assert "s(x) at x = " in found.verdict


@pytest.mark.parametrize(
    ("formula", "priors"),
    [
        (f"y ~ {TERMS[name]}", SLOPES if name in ("smooth", "by") else {})
        for name in ("smooth", "by", "process", "areas")
    ]
    + [("y ~ x + z + f", {"b": "horseshoe(1)"}), ("y ~ x + z + f", {"b": "R2D2(0.5, 2, 0.5)"})],
)
def test_a_draw_simulates_its_own_curve(formula, priors):
    own = model(formula, priors=priors | {"sigma": "constant(0.000001)"})
    fit = own.sample_prior(draws=2, seed=1)
    assert_allclose(own.simulate(fit.draws().iloc[0], seed=1)["y"], fit.fitted(summary=False)[0], atol=1e-5)


def test_shrunk_coefficients_are_simulated_as_given_and_wiggles_afresh():
    values = {"b_Intercept": 1, "b_x": 2, "b_z": -3, "sigma": 1e-6}
    drawn = model("y ~ x + z", priors={"b": "horseshoe(1)"}).simulate(values, seed=1)
    assert_allclose(drawn["y"], 1 + 2 * DATA["x"] - 3 * DATA["z"], atol=1e-5)
    smooth, values = model("y ~ s(x, k = 5)"), {"b_Intercept": 1, "bs_s(x)_1": 0, "sds_s(x)_1": 2, "sigma": 0}
    first, second = (smooth.simulate(values, seed=seed)["y"] for seed in (1, 2))
    assert_allclose([first.mean(), second.mean()], 1)
    assert (first - second).std() > 0.01


def test_simulated_effects_have_the_tails_of_their_t():
    design = pd.DataFrame({"g": range(2000), "y": np.nan})
    values = {"b_Intercept": 0, "sd_g__Intercept": 1, "df_g": 2, "sigma": 0}
    drawn = tb.Regression("y ~ (1 | gr(g, dist = 'student'))", design).simulate(values, seed=1)
    assert stats.kstest(drawn["y"], stats.t(2).cdf).pvalue > 0.001


def test_the_levels_of_several_members_cannot_be_held_out_whole():
    with pytest.raises(tb.InputError, match="several levels"):
        tb.kfold(model(f"y ~ {TERMS['members']}"), group="mm(g,g2)")
