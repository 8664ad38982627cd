"""horseshoe() and R2D2(), and the priors that bound or fix one parameter."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchbayes as tb
from tests.engines.test_compiled import assert_matches_pyro
from tests.simulate import assert_moments, assert_same_posterior, chains_of
from tests.terms.cases import model, table
from torchbayes.terms import shrinkage

QUIET = {"seed": 1, "progress": False}
COUNT = 400_000


def by_definition(kind, rng):
    """Draws of the sds of two coefficients, where sigma is 0.6."""
    if kind == "R2D2":
        r2 = rng.beta(0.3 * 4, 0.7 * 4, (COUNT, 1))
        return 0.6 * np.sqrt(rng.dirichlet([0.8, 0.8], COUNT) * r2 / (1 - r2))
    spike = 0.6 * 0.1 * np.abs(rng.standard_cauchy((COUNT, 1)) * rng.standard_t(3, (COUNT, 2)))
    slab = 1.5**2 * stats.invgamma(2, scale=2).rvs((COUNT, 1), rng)
    return (spike**-2 + 1 / slab) ** -0.5


@pytest.mark.parametrize("prior", ["horseshoe(3, scale_slab = 1.5, scale_global = 0.1)", "R2D2(0.3, 4, cons_D2 = 0.8)"])
def test_prior_and_posterior_follow_the_definition(prior):
    data, rng = table(rows=40), np.random.default_rng(0)
    regression = tb.Regression(
        "y ~ x + z", data, priors={"b": prior, "sigma": "constant(0.6)", "Intercept": "normal(0, 9)"}
    )
    slopes = by_definition(prior.partition("(")[0], rng) * rng.standard_normal((COUNT, 2))
    assert stats.ks_2samp(regression.sample_prior(seed=1).draws()["b_z"], slopes[:20_000, 1]).pvalue > 1e-4

    centred = (data[["x", "z"]] - data[["x", "z"]].mean()).to_numpy()
    weights = np.exp(
        (slopes @ (centred.T @ data["y"]) - 0.5 * ((slopes @ (centred.T @ centred)) * slopes).sum(1)) / 0.36
    )
    fit = regression.fit_nuts(**QUIET)
    for name, draws in zip(("b_x", "b_z"), slopes.T, strict=True):
        mean = np.average(draws, weights=weights)
        assert_moments(chains_of(fit, name), mean, np.average((draws - mean) ** 2, weights=weights))
    draws = fit.draws()
    assert_allclose(
        draws["b_Intercept"], draws["Intercept"] - draws[["b_x", "b_z"]] @ data[["x", "z"]].mean().to_numpy()
    )
    assert str(tb.priors.parse_prior(prior)) == regression.prior_summary().loc["b_z", "prior"]


def wide_model(others="", family="gaussian", prior="horseshoe(1)"):
    """With more predictors than rows, of which two matter."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40, 50))).add_prefix("x")
    eta, formula = 2 * data["x0"] - data["x1"] + rng.normal(size=40), "y ~ " + " + ".join(data) + others
    data = data.assign(y=1 * (eta > 0) if family == "bernoulli" else eta, g=np.arange(40) % 5, t=rng.random(40))
    return tb.Regression(formula, data, family, priors={"b": prior, "Intercept": "normal(0, 2)"})


@pytest.mark.parametrize(
    ("others", "family", "prior"),
    [
        (" + (1 | g)", "student", "horseshoe(3)"),
        (" + gp(t, k = 45)", "bernoulli", "R2D2()"),
        ("", "gaussian", "R2D2()"),
    ],
)
def test_weights_that_are_standardised_one_by_one_keep_the_density(others, family, prior, monkeypatch):
    monkeypatch.setattr(shrinkage, "_MOST_JOINED", 10)
    assert_matches_pyro(regression := wide_model(others, family, prior))
    target = regression._target("auto", torch.device("cpu"))
    assert target.structure.coordinates.cavities
    points = target.geometry.unwhiten(np.random.default_rng(0).normal(size=(1, 3, target.density.size)))
    draws = target.draws(points.copy(), seed=np.random.SeedSequence(0), cores=1)
    assert_allclose(target.points(draws), points, atol=1e-7)


def test_and_have_the_posterior_that_a_joint_block_gives(monkeypatch):
    joined = wide_model().fit_nuts(**QUIET)
    monkeypatch.setattr(shrinkage, "_MOST_JOINED", 10)
    fit = wide_model().fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    for name in ("b_x0", "b_x1", "b_x2", "sigma", "hs_global"):
        assert_same_posterior(chains_of(fit, name), chains_of(joined, name))


def test_a_saved_fit_keeps_the_horseshoe(tmp_path):
    prior = model("y ~ x + f", priors={"b": "horseshoe(autoscale = FALSE)"}).sample_prior(draws=5, seed=1)
    prior.save(tmp_path / "fit.nc")
    assert_allclose(tb.load(tmp_path / "fit.nc").fitted(summary=False), prior.fitted(summary=False))


@pytest.mark.parametrize(
    ("formula", "priors", "message"),
    [
        ("y ~ x + z", {"b_x": "horseshoe(1)"}, "all the plain coefficients"),
        ("y ~ x + s(z)", {"b": "horseshoe(1)"}, "priors of their own"),
        ("y ~ x + z", {"b": "horseshoe(1)", "b_x": "normal(0, 1)"}, "shares the prior"),
        ("y ~ x", {"sigma": "R2D2()"}, "Use the key 'b'"),
        ("y ~ x", {"b": "horseshoe(size = 1)"}, "arguments of the prior horseshoe"),
        ("y ~ x", {"b": "R2D2(1.5)"}, "below 1"),
        ("y ~ x", {"sigma": "constant(-1)"}, "not between 0 and inf"),
        ("y ~ x", {"sigma": "normal(0, 1) T[, 0]"}, "no mass"),
        ("y ~ x", {"b": "normal(0, 1) T[2, 1]"}, "lower bound must be less"),
        ("y ~ (x | g)", {"cor": "lkj(2) T[0, ]"}, "takes no bounds"),
    ],
)
def test_bad_priors_are_explained(formula, priors, message):
    with pytest.raises(tb.PriorError, match=message):
        model(formula, priors=priors)


@pytest.mark.parametrize(("bounds", "ends"), [("T[0.1, ]", (0.1, np.inf)), ("T[, -0.2]", (-np.inf, -0.2))])
def test_a_bounded_coefficient_beside_a_constant_one_has_its_exact_posterior(bounds, ends):
    data = table()
    priors = {"b_x": "constant(0.4)", "b_z": f"normal(0, 1) {bounds}", "sigma": "constant(0.6)"}
    fit = tb.Regression("y ~ 0 + x + z", data, priors=priors).fit_nuts(**QUIET)
    variance = 1 / (1 + data["z"] @ data["z"] / 0.36)
    mean = variance * data["z"] @ (data["y"] - 0.4 * data["x"]) / 0.36
    exact = stats.truncnorm(*(np.array(ends) - mean) / np.sqrt(variance), mean, np.sqrt(variance))
    assert fit.diagnostics.ok
    assert (fit.draws()["b_x"] == 0.4).all()
    assert_moments(chains_of(fit, "b_z"), exact.mean(), exact.var())
