"""Prior draws, updates, and the Pyro model under Pyro's own tools."""

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import torchbayes as tb
from tests.simulate import KINDS_OF_FAMILY, dataset, left_side

PRIORS = {"Intercept": "normal(1, 0.5)", "b": "normal(0, 0.3)", "sd": "normal(0, 0.2)", "cor": "lkj(3)"}


@pytest.fixture(autouse=True)
def validating_pyro():
    with pyro.get_param_store().scope(), pyro.validation_enabled(True), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def model_of(family="gaussian", rows=40):
    return tb.Regression(f"{left_side(family)} ~ x + (x + z | g)", dataset(family, rows), family, priors=PRIORS)


def test_prior_draws_follow_the_priors():
    model = model_of()
    draws = model.sample_prior(seed=1).draws()
    # Under LKJ(eta) in d dimensions, each correlation is Beta(eta - 1 + d/2) on (-1, 1).
    correlation = stats.beta(3.5, 3.5, loc=-1, scale=2)
    for values, exact in [
        (draws["Intercept"], stats.norm(1, 0.5)),
        (draws["sd_g__z"], stats.halfnorm(0, 0.2)),
        (draws["cor_g__Intercept__x"], correlation),
        (draws["cor_g__x__z"], correlation),
        (draws["r_g[7,z]"] / draws["sd_g__z"], stats.norm()),
    ]:
        assert stats.kstest(values, exact.cdf).pvalue > 1e-4
    assert_allclose(draws["b_Intercept"], draws["Intercept"] - draws["b_x"] * model.data["x"].mean())


def test_update_replaces_only_what_it_is_given():
    model = tb.Regression("y ~ x", dataset("bernoulli"), "bernoulli", "probit", {"b": "normal(0, 1)"})
    before, fewer = str(model), model.data.iloc[:50]
    for updated, formula, data, priors in [
        (model.update(formula="y ~ z"), "y ~ z", model.data, {"b": "normal(0, 1)"}),
        (model.update(data=fewer), "y ~ x", fewer, {"b": "normal(0, 1)"}),
        (model.update(priors={}), "y ~ x", model.data, None),
    ]:
        assert str(updated) == str(tb.Regression(formula, data, "bernoulli", "probit", priors))
    assert str(model) == before


def test_an_updated_model_has_its_own_pyro_model():
    model = model_of()
    model.pyro_model()
    trace = poutine.trace(model.update(data=dataset(rows=25)).pyro_model).get_trace()
    assert trace.nodes["y"]["value"].shape == (25,)


def test_the_joint_density_is_that_of_the_equations():
    data = dataset(rows=40)
    priors = {
        "Intercept": "normal(1, 0.5)",
        "b": "normal(0, 0.3)",
        "sd": "normal(0, 2)",
        "sigma": "gamma(2, 3)",
    }
    model = tb.Regression("y | weights(w) ~ x + offset(z) + (1 | k)", data, priors=priors)
    standard = np.array([[-1.0], [0.3], [2.0]])
    values = {"Intercept": 0.7, "b_x": -0.2, "sd_k__Intercept": 0.4, "sigma": 1.5, "z_k": standard}
    values = {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    mu = 0.7 - 0.2 * (data["x"] - data["x"].mean()) + data["z"] + 0.4 * standard[data["k"], 0]
    expected = (
        stats.norm.logpdf([0.7, -0.2], [1, 0], [0.5, 0.3]).sum()
        + stats.halfnorm.logpdf(0.4, 0, 2)
        + stats.gamma.logpdf(1.5, 2, scale=1 / 3)
        + stats.norm.logpdf(standard).sum()
        + data["w"] @ stats.norm.logpdf(data["y"], mu, 1.5)
    )
    trace = poutine.trace(poutine.condition(model.pyro_model, values)).get_trace()
    assert trace.log_prob_sum().item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("family", KINDS_OF_FAMILY)
@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_derives_what_the_fit_reports(family, parallel):
    model = model_of(family)
    prior = model.sample_prior(draws=5, seed=1)
    values = model.program.site_values(prior.posterior.values[0])
    samples = Predictive(poutine.uncondition(model.pyro_model), values, parallel=parallel)()
    assert samples["y"].reshape(5, -1).shape == (5, prior.observed.size)
    for name in (prior.posterior.names[0], model.program.sites.groups[0].correlations[0].parameter_names[-1]):
        assert_allclose(samples[name].flatten(), prior.draws()[name], atol=1e-9)


@pytest.mark.parametrize("family", ["gaussian", "cumulative"])
def test_vectorised_particles_have_the_likelihood_of_single_runs(family):
    model = model_of(family).pyro_model
    batch = poutine.trace(pyro.plate("particles", 4, dim=-2)(model)).get_trace()
    batch.compute_log_prob()
    for number in range(4):
        values = {
            name: batch.nodes[name]["value"][number].squeeze(0)
            for name in batch.stochastic_nodes
            if not poutine.util.site_is_subsample(batch.nodes[name])
        }
        single = poutine.trace(poutine.condition(model, values)).get_trace()
        single.compute_log_prob()
        assert_allclose(batch.nodes["y"]["log_prob"][number], single.nodes["y"]["log_prob"])


def test_pyros_own_inference_finds_the_exact_posterior_under_a_flat_prior():
    data = dataset(rows=40)
    model = tb.Regression("y | se(s) ~ 0 + x", data).pyro_model
    precision = (data["x"] ** 2 / data["s"] ** 2).sum()
    mean, sd = (data["x"] * data["y"] / data["s"] ** 2).sum() / precision, precision**-0.5

    chain = MCMC(NUTS(model), num_samples=200, warmup_steps=60, disable_progbar=True)
    chain.run()
    # Such a chain has about 70 effective draws.
    assert chain.get_samples()["b_x"].mean().item() == pytest.approx(mean, abs=4.5 * sd / np.sqrt(70))

    guide = AutoNormal(model)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})
    svi = SVI(model, guide, optimiser, Trace_ELBO(num_particles=32, vectorize_particles=True))
    for _ in range(400):
        svi.step()
    lower, middle, upper = guide.quantiles(stats.norm.cdf([-1, 0, 1]).tolist())["b_x"].detach().numpy()
    assert middle == pytest.approx(mean, abs=0.15 * sd)
    assert (upper - lower) / 2 == pytest.approx(sd, rel=0.15)
