"""Pyro's own algorithms on our distributions."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

from torchbayes.errors import PriorError
from torchbayes.priors import flat

Y = torch.tensor([4.1, 5.3, 4.8, 5.9, 4.4, 5.5], dtype=torch.float64)


@pytest.fixture(autouse=True)
def _own_random_state_and_parameters():
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield


def model(y=Y):
    mu = pyro.sample("mu", flat().distribution(Y))
    sigma = pyro.sample("sigma", flat().truncated(0, np.inf).distribution(Y))
    with pyro.plate("row", len(Y)):
        pyro.sample("y", dist.Normal(mu, sigma), obs=y)


def test_nuts_and_predictive_run_with_flat_priors():
    sampler = MCMC(NUTS(model, max_tree_depth=4), num_samples=30, warmup_steps=40, disable_progbar=True)
    sampler.run()
    draws = sampler.get_samples()
    assert Y.min() < draws["mu"].median() < Y.max()
    for parallel in (False, True):
        assert Predictive(model, draws, parallel=parallel)(None)["y"].shape == (30, 6)


@pytest.mark.parametrize("guide", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal, autoguide.AutoDelta])
def test_automatic_guides_start_with_flat_priors(guide):
    elbo = Trace_ELBO(num_particles=2, vectorize_particles=True)
    assert np.isfinite(SVI(model, guide(model), pyro.optim.Adam({}), elbo).step())


@pytest.mark.parametrize("parallel", [False, True])
def test_a_flat_prior_gives_no_prior_draws(parallel):
    with pytest.raises(PriorError, match="flat prior has no draws"):
        Predictive(model, num_samples=2, parallel=parallel)(None)
    with pytest.raises(PriorError, match="flat prior has no draws"):
        model()
    # These are the very handlers under which MCMC probes a model.
    with pytest.raises(PriorError, match="flat prior has no draws"), pyro.poutine.block():
        pyro.poutine.trace(model).get_trace()
