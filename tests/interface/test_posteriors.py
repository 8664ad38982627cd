"""Both methods against posteriors that are known exactly, and our NUTS against Pyro's."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import special, stats

import torchbayes as tb
from tests.simulate import AUXILIARY, assert_moments, assert_same_posterior, chains_of, dataset
from torchbayes.families import get_family
from torchbayes.interface.base import no_diagnostic_warnings
from torchbayes.model.pyro_state import isolated_pyro

QUIET = {"seed": 1, "progress": False}


def assert_fits_match(model, exact, *, engine="auto", svi_limits=(0.1, 0.08)):
    """`exact` maps names to a mean and a variance. SVI is biased, so it gets limits in sds and as a share."""
    full = model.fit_nuts(draws=5000 if engine == "auto" else 600, engine=engine, **QUIET)
    quick = model.fit_svi(**QUIET)
    assert full.diagnostics.ok
    assert quick.diagnostics.ok
    for name, (mean, variance) in exact.items():
        assert_moments(chains_of(full, name), mean, variance)
        approximate = quick.draws()[name]
        assert approximate.mean() == pytest.approx(mean, abs=svi_limits[0] * variance**0.5)
        assert approximate.std() == pytest.approx(variance**0.5, rel=svi_limits[1])


def moments(weights, **grids):
    means = {name: np.average(grid, weights=weights) for name, grid in grids.items()}
    return {name: (mean, np.average((grids[name] - mean) ** 2, weights=weights)) for name, mean in means.items()}


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_known_errors_and_normal_priors_are_conjugate(engine):
    data = dataset(rows=30)
    matrix = np.column_stack([np.ones(30), data.x, data.z])
    covariance = np.linalg.inv((matrix.T / data.s.to_numpy() ** 2) @ matrix + np.eye(3) / 0.25)
    mean = covariance @ (matrix.T @ (data.y / data.s**2) + 1 / 0.25)
    model = tb.LinearRegression("y | se(s) ~ 0 + Intercept + x + z", data, priors={"b": "normal(1, 0.5)"})
    exact = dict(zip(["b_Intercept", "b_x", "b_z"], zip(mean, np.diag(covariance), strict=True), strict=True))
    assert_fits_match(model, exact, engine=engine, svi_limits=(0.01, 0.01))


@pytest.mark.parametrize("family", ["gaussian", "lognormal"])
def test_flat_priors_give_student_and_inverse_gamma(family):
    data = dataset(family, 25)
    fitted = stats.linregress(data.x, np.log(data.y) if family == "lognormal" else data.y)
    # With p(sigma) flat, sigma² is inverse gamma with shape (n - k - 1) / 2, and scale half the squared residuals.
    spread = ((data.x - data.x.mean()) ** 2).sum()
    shape, scale = 11, fitted.stderr**2 * spread * 23 / 2
    mean_variance, mean_sigma = (
        scale / (shape - 1),
        scale**0.5 * special.gamma(shape - 0.5) / special.gamma(shape),
    )
    exact = {
        "b_x": (fitted.slope, mean_variance / spread),
        "sigma": (mean_sigma, mean_variance - mean_sigma**2),
    }
    assert_fits_match(tb.Regression("y ~ x", data, family, priors={"Intercept": "flat", "sigma": "flat"}), exact)


def test_a_logistic_regression_by_quadrature():
    data = dataset("bernoulli", 25)
    a, b = np.meshgrid(np.linspace(-5, 5, 301), np.linspace(-5, 6, 301))
    eta = a[..., None] + b[..., None] * (data.x - data.x.mean()).to_numpy()
    log_density = special.log_expit((2 * data.y.to_numpy() - 1) * eta).sum(-1) + stats.t(3, 0, 2.5).logpdf(a) - b**2 / 8
    model = tb.LogisticRegression("y ~ x", data, priors={"b": "normal(0, 2)"})
    assert_fits_match(model, moments(np.exp(log_density), Intercept=a, b_x=b))


def test_crossed_groups_by_quadrature():
    """Given the sds the posterior is normal, so a grid over them gives every moment."""
    data = dataset(rows=40)
    matrix = np.column_stack([np.ones(40), pd.get_dummies(data.g), pd.get_dummies(data.h)]).astype(float)
    counts, centres = [1, data.g.nunique(), 5], np.linspace(0.0125, 2.4875, 100)
    first, second = (each.ravel() for each in np.meshgrid(centres, centres))
    variances = np.repeat(np.column_stack([np.ones(len(first)), first**2, second**2]), counts, axis=1)
    weighted = matrix.T / data.s.to_numpy() ** 2
    covariances = np.linalg.inv(weighted @ matrix + np.eye(sum(counts)) / variances[:, None])
    means = covariances @ (weighted @ data.y.to_numpy())
    log_density = means @ (weighted @ data.y.to_numpy()) + np.linalg.slogdet(covariances)[1] - np.log(variances).sum(1)
    weights = np.exp(0.5 * (log_density - log_density.max()) - 2 * (first**2 + second**2))

    exact = moments(weights, sd_g__Intercept=first, sd_h__Intercept=second)
    for name, at in {"Intercept": 0, "r_g[7,Intercept]": counts[1], "r_h[y,Intercept]": -1}.items():
        mean, between = moments(weights, value=means[:, at])["value"]
        exact[name] = (mean, between + np.average(covariances[:, at, at], weights=weights))
    priors = {"Intercept": "normal(0, 1)", "sd": "normal(0, 0.5)"}
    assert_fits_match(tb.LinearRegression("y | se(s) ~ (1 | g) + (1 | h)", data, priors=priors), exact)


def test_a_logistic_mixed_model_by_quadrature():
    data = dataset("bernoulli", 100, group_sd=1)
    a, sd = np.meshgrid(np.linspace(-3, 4, 141), np.linspace(0.0125, 4.9875, 200))
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(60)
    chance = special.expit(a[..., None] + sd[..., None] * nodes)
    weights = np.exp(-0.5 * (a**2 + sd**2))
    for _, rows in data.groupby("g"):
        weights = weights * ((chance ** rows.y.sum() * (1 - chance) ** (1 - rows.y).sum()) @ node_weights)
    model = tb.LogisticRegression("y ~ (1 | g)", data, priors={"Intercept": "normal(0, 1)", "sd": "normal(0, 1)"})
    assert_fits_match(model, moments(weights, Intercept=a, sd_g__Intercept=sd))


def test_our_nuts_agrees_with_pyros():
    priors = {"Intercept": "normal(0, 1)", "sd": "normal(0, 0.3)"}
    model = tb.LogisticRegression("y ~ (1 | k)", dataset("bernoulli", 30), priors=priors)
    with isolated_pyro(seed=1):
        sampler = pyro.infer.MCMC(pyro.infer.NUTS(model.pyro_model), 800, 150, disable_progbar=True)
        sampler.run()
    ours = model.fit_nuts(**QUIET)
    for name in ["Intercept", "sd_k__Intercept"]:
        assert_same_posterior(chains_of(ours, name), sampler.get_samples(group_by_chain=True)[name].numpy())


def test_the_two_engines_agree():
    model = tb.Regression("y ~ x + (x | g)", dataset("poisson", 200), "poisson", priors={"sd": "normal(0, 1)"})
    compiled = model.fit_nuts(**QUIET)
    batched = model.fit_nuts(
        engine="torch", chains=16, warmup=100, draws=200, target_accept=0.9, seed=2, progress=False
    )
    assert (compiled.settings["engine"], batched.settings["engine"]) == ("compiled", "torch")
    for name in ["b_x", "sd_g__Intercept", "cor_g__Intercept__x", "r_g[5,x]"]:
        assert_same_posterior(chains_of(compiled, name), chains_of(batched, name))


def test_a_run_that_diverges_is_made_again_unless_the_rate_was_given():
    # A zero count draws its mean against the wall at zero, which no step is small enough to follow.
    model = tb.Regression("y ~ x", pd.DataFrame({"x": [0, 1, 2, 3], "y": [0, 1, 4, 5]}), "poisson", link="identity")
    with pytest.warns(tb.DiagnosticWarning, match="diverged"):
        given = model.fit_nuts(target_accept=0.8, draws=200, **QUIET)
    with no_diagnostic_warnings():
        chosen = model.fit_nuts(draws=200, **QUIET)
    assert given.settings["target_accept"] == 0.8 < chosen.settings["target_accept"]


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_a_shift_for_each_of_many_small_groups_starts_below_every_response():
    """A parabola knows nothing of the wall at ndt = y, and puts some group's shift beyond it."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(120), 10)
    y = 0.3 * np.exp(rng.normal(0, 0.15, 120))[groups] + rng.lognormal(-1, 0.4, len(groups))
    model = tb.Regression(["y ~ 1", "ndt ~ (1 | g)"], pd.DataFrame({"g": groups, "y": y}), "shifted_lognormal")
    draws = model.fit_nuts(**QUIET).draws()
    for name, truth in {"b_ndt_Intercept": np.log(0.3), "sd_g__ndt_Intercept": 0.15, "sigma": 0.4}.items():
        assert draws[name].mean() == pytest.approx(truth, abs=4 * draws[name].std())


@pytest.mark.parametrize("seed", [8, 9, 10, 18])
def test_counts_whose_groups_differ_by_orders_of_magnitude(seed):
    """In these data, one Newton step from a common mean takes the largest group's mean to just short of overflow."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(200), 2)
    x, effects = rng.normal(size=400), rng.normal(0, 3, 200)
    data = pd.DataFrame({"g": groups, "x": x, "y": rng.poisson(np.exp(effects[groups] + 0.3 * x - 1))})
    sd = tb.Regression("y ~ x + (1 | g)", data, "poisson").fit_nuts(**QUIET).draws()["sd_g__Intercept"]
    assert sd.mean() == pytest.approx(3, abs=4 * sd.std())


@pytest.mark.filterwarnings("ignore:.*diverged:torchbayes.DiagnosticWarning")  # The posterior touches the wall.
def test_a_least_squares_line_that_leaves_the_range_of_the_link_is_no_start():
    """A line through 1 / y is negative in some rows, where the mean of a gamma cannot be."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 300)
    y = rng.gamma(2, 1 / (2 * (0.02 + 3 * x)))
    draws = tb.Regression("y ~ x", pd.DataFrame({"x": x, "y": y}), "gamma", link="inverse").fit_nuts(**QUIET).draws()
    for name, truth in {"b_Intercept": 0.02, "b_x": 3, "shape": 2}.items():
        assert draws[name].mean() == pytest.approx(truth, abs=4 * draws[name].std())


@pytest.mark.parametrize(
    ("family", "term", "rows_each"),
    [("exgaussian", "(1 | g)", 4), ("gamma", "(x | g)", 2), ("beta", "(x | g)", 2)],
)
def test_a_dispersion_does_not_collapse_where_effects_could_fit_small_groups_exactly(family, term, rows_each):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(300), rows_each)
    x, chosen = rng.normal(size=len(groups)), get_family(family)
    truths = {each.name: AUXILIARY[each.name] for each in chosen.auxiliary}
    eta = torch.tensor(0.3 + 0.4 * x + rng.normal(0, 0.3, 300)[groups])
    y = chosen.distribution(eta, list(torch.tensor(list(truths.values()), dtype=torch.float64)), known=None).draw(rng)
    fit = tb.Regression(f"y ~ x + {term}", pd.DataFrame({"g": groups, "x": x, "y": y}), family).fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    draws = fit.draws(groups=False)
    for name, truth in truths.items():
        assert draws[name].mean() == pytest.approx(truth, abs=4 * draws[name].std())


def test_sigma_does_not_collapse_with_as_many_coefficients_as_rows():
    """With the coefficients integrated out y is normal, so a grid over sigma gives its moments."""
    rng, names = np.random.default_rng(0), [f"x{number}" for number in range(20)]
    matrix = rng.normal(size=(20, 20))
    y = matrix @ rng.normal(size=20) + rng.normal(size=20)
    sigma = np.linspace(0.005, 4.995, 500)
    covariances = matrix @ matrix.T + sigma[:, None, None] ** 2 * np.eye(20)
    weights = np.exp([stats.multivariate_normal(cov=each).logpdf(y) for each in covariances] - sigma**2 / 2)
    data, priors = pd.DataFrame(matrix, columns=names).assign(y=y), {"b": "normal(0, 1)", "sigma": "normal(0, 1)"}
    fit = tb.LinearRegression(f"y ~ 0 + {' + '.join(names)}", data, priors=priors).fit_nuts(**QUIET)
    assert fit.diagnostics.ok
    assert_moments(chains_of(fit, "sigma"), *moments(weights, sigma=sigma)["sigma"])
