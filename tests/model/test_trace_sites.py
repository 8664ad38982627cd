"""Which sites of a user's Pyro model are data, and whether their shapes say what the user meant."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import reparam
from scipy import stats

import torchbayes as tb
from torchbayes.model import PyroProgram

Y = torch.tensor([1.0, 2.0, 4.0])


def hierarchy():
    with pyro.plate("rows", 3):
        shifted = dist.TransformedDistribution(dist.Normal(0.0, 1.0), dist.transforms.AffineTransform(1.0, 2.0))
        theta = pyro.sample("theta", dist.Normal(pyro.sample("mu", shifted), 2.0))
        walk = pyro.sample("walk", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(theta + walk.sum(-1), 1.0), obs=Y)


@pytest.mark.parametrize(
    "config",
    [
        {"theta": reparam.LocScaleReparam(0.0)},
        {"mu": reparam.TransformReparam()},
        {"walk": reparam.DiscreteCosineReparam()},
        {"walk": reparam.LocScaleReparam(0.0)},
    ],
)
def test_a_reparameterised_site_is_a_parameter_and_not_data(config):
    program = PyroProgram(poutine.reparam(hierarchy, config))
    points = torch.tensor(np.random.default_rng(0).normal(size=(5, program.size)))
    parameters = program.parameters(program.constrain_batch(points)[0])
    named = dict(zip(program.parameter_names, parameters.T, strict=True))
    means = np.transpose([named[f"theta[{i}]"] + named[f"walk[{i},0]"] + named[f"walk[{i},1]"] for i in range(3)])
    assert "mu[0]" in named
    assert program.observed.tolist() == Y.tolist()
    assert_allclose(program.log_likelihood(parameters), stats.norm.logpdf(Y, means), rtol=1e-5)


def shaped(mean, observed, plate=3, event_dims=0, mask=True):
    def model():
        distribution = dist.Normal(pyro.sample("b", dist.Normal(0.0, 1.0)) + torch.zeros(mean), 1.0)
        with pyro.plate("rows", plate) if plate else poutine.scale(scale=1.0), poutine.mask(mask=mask):
            pyro.sample("y", distribution.to_event(event_dims), obs=torch.zeros(observed))

    return model


@pytest.mark.parametrize(
    "model",
    [
        shaped((3,), (3, 1)),
        shaped((3, 1), (3,)),
        shaped((3, 1), (3, 1)),
        shaped((), (3, 1)),
        shaped((3, 1), ()),
        shaped((3,), (3, 1), plate=None),
        shaped((3,), (3, 1), plate=None, event_dims=1),
        shaped((3,), (3,), mask=torch.ones(3, 1, dtype=torch.bool)),
    ],
)
def test_observations_that_would_count_several_times_are_refused(model):
    for fit in (tb.PyroModel(model).fit_nuts, tb.PyroModel(model).fit_svi):
        with pytest.raises(tb.DataError, match=r"observations of 'y'.*broadcast to \(3, 3\)"):
            fit()


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (shaped((), (3,)), 3),
        (shaped((3,), ()), 3),
        (shaped((3,), (2, 3)), 6),
        (shaped((3,), (1, 3)), 3),
        (shaped((2,), (3, 2), event_dims=1), 3),
        (shaped((3, 1), (3, 1), plate=None), 3),
    ],
)
def test_other_broadcasting_is_allowed(model, count):
    site = PyroProgram(model).run({"b": torch.zeros(())}).nodes["y"]
    assert site["fn"].log_prob(site["value"]).numel() == count
