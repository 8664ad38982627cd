from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import torchbayes as tb
from torchbayes.inference.bridge_sampling import integrate
from torchbayes.model import PyroProgram
from torchbayes.results.fit import SavedModel


def test_the_error_is_calibrated():
    """exp(2x - eˣ) in each of three coordinates integrates to Γ(2)³ = 1."""

    def density(points):
        return (2 * points - np.exp(points)).sum(axis=1), None

    rng = np.random.default_rng(1)
    runs = np.array([integrate(density, np.log(rng.gamma(2, size=(4, 200, 3))), rng) for _ in range(100)])
    scores = runs[:, 0] / runs[:, 1]
    assert abs(scores.mean()) < 0.4
    assert 0.72 < scores.std() < 1.28


def test_against_a_closed_form(known_noise):
    found = tb.bayes_factor(known_noise.fit, known_noise.without_x, seed=1)
    exact = known_noise.log_marginal(), known_noise.log_marginal((0, 2))
    assert_allclose(found.log_marginals, exact, atol=0.05)
    assert abs(found.log_bf10 - (exact[0] - exact[1])) < 4 * found.error < 0.05
    assert_allclose(found.bf10, np.exp(found.log_bf10))
    assert found == tb.bayes_factor(known_noise.fit, known_noise.without_x, seed=1)


def test_a_wrong_guide_does_not_bias_it(known_noise):
    posterior = known_noise.svi.posterior
    wrong = replace(known_noise.svi, posterior=replace(posterior, values=0.3 * posterior.values + 1))
    found = tb.bayes_factor(wrong, known_noise.without_x, seed=1)
    assert_allclose(found.log_marginals[0], known_noise.log_marginal(), atol=0.05)


def test_a_pyro_model(known_noise, pyro_fit):
    found = tb.bayes_factor(pyro_fit, known_noise.fit, seed=1)
    assert_allclose(found.log_marginals[0], known_noise.log_marginal((0,)), atol=0.05)


def midpoints(lower, upper, count):
    step = (upper - lower) / count
    return lower + step * (np.arange(count) + 0.5), np.log(step)


def test_a_lognormal_model_with_groups_against_quadrature():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(8), 5)
    log_y = rng.normal(size=8)[groups] + rng.normal(size=40)
    priors = {"Intercept": "normal(0, 2)", "sd": "normal(0, 1)", "sigma": "exponential(1)"}
    model = tb.LognormalRegression("y ~ (1 | g)", pd.DataFrame({"y": np.exp(log_y), "g": groups}), priors=priors)
    (sds, sd_step), (sigmas, sigma_step), terms = midpoints(0, 5, 100), midpoints(0.3, 3, 100), []
    for sd in sds:
        spreads, axes = np.linalg.eigh(4 + sd**2 * (groups[:, None] == groups))
        likelihood = stats.norm.logpdf(log_y @ axes, scale=np.sqrt(spreads + sigmas[:, None] ** 2)).sum(axis=1)
        terms.append(likelihood + stats.halfnorm.logpdf(sd) - sigmas)
    exact = special.logsumexp(terms) + sd_step + sigma_step - log_y.sum()
    fit = model.fit_nuts(seed=1, progress=False)
    assert_allclose(tb.bayes_factor(fit, fit, seed=1).log_marginals, exact, atol=0.05)


def test_a_logistic_model_with_groups_against_quadrature():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(12), 10)
    y = rng.random(120) < special.expit(rng.normal(size=12))[groups]
    priors = {"Intercept": "normal(0, 1)", "sd": "normal(0, 1)"}
    model = tb.LogisticRegression("y ~ (1 | g)", pd.DataFrame({"y": y, "g": groups}), priors=priors)
    (means, mean_step), (sds, sd_step), (z, z_step) = (
        midpoints(-4, 4, 50),
        midpoints(0, 4, 50),
        midpoints(-6, 6, 80),
    )
    eta, successes = (means[:, None, None] + sds[:, None] * z)[..., None], np.bincount(groups, y)
    given_effect = successes * eta + 10 * special.log_expit(-eta) + stats.norm.logpdf(z)[:, None] + z_step
    likelihood = special.logsumexp(given_effect, axis=2).sum(axis=-1)
    joint = likelihood + stats.norm.logpdf(means)[:, None] + stats.halfnorm.logpdf(sds)
    fit = model.fit_nuts(seed=1, progress=False)
    exact = special.logsumexp(joint) + mean_step + sd_step
    assert_allclose(tb.bayes_factor(fit, fit, seed=1).log_marginals, exact, atol=0.05)


def test_flat_priors_are_an_error(reading_fit):
    with pytest.raises(tb.PriorError, match="flat for 'b_c_cond', 'b_length'"):
        tb.bayes_factor(reading_fit, reading_fit)


@pytest.mark.parametrize(
    "prior", [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal(0.0, 1.0).mask(False)]
)
def test_flat_priors_in_a_pyro_model_are_an_error(pyro_fit, prior):
    def model():
        pyro.deterministic("one", pyro.sample("mean", prior))

    with pytest.raises(tb.PriorError, match="flat for 'mean'"):
        tb.bayes_factor(replace(pyro_fit, source=PyroProgram(model)), pyro_fit)


def test_fits_that_have_no_bayes_factor(known_noise, pyro_fit):
    for other, cause in [
        (
            known_noise.model.update(data=known_noise.data.head(20)).fit_nuts(seed=1, progress=False),
            "20 rows",
        ),
        (known_noise.model.sample_prior(seed=1), "prior draws"),
        (replace(pyro_fit, source=SavedModel(None, None)), "keeps no density"),
    ]:
        with pytest.raises(tb.InputError, match=cause):
            tb.bayes_factor(known_noise.fit, other)
