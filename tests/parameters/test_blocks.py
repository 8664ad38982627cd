"""Every kind of block, against torch's autograd, SciPy and its own draws."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from torchbayes.parameters import Correlation, Ordered, Scalar, Simplex
from torchbayes.priors import parse_prior


def block_of(kind, prior, count=1, bounds=(-math.inf, math.inf), **fields):
    return kind("a", tuple(f"a{k}" for k in range(count)), parse_prior(prior).truncated(*bounds), "user", **fields)


BLOCKS = {
    "real": block_of(Scalar, "student_t(4, 1, 2)"),
    "above": block_of(Scalar, "normal(0, 1)", bounds=(1, math.inf)),
    "below": block_of(Scalar, "normal(0, 1)", bounds=(-math.inf, -1)),
    "between": block_of(Scalar, "normal(0, 1)", bounds=(-1, 3)),
    "ordered": block_of(Ordered, "normal(0, 2)", 4, anchor=2),
    "one threshold": block_of(Ordered, "normal(0, 2)"),
    "simplex": block_of(Simplex, "dirichlet(1, 2, 0.5, 3)", 4),
    "pair": block_of(Correlation, "lkj(1)"),
    "matrix": block_of(Correlation, "lkj(0.5)", 6),
}
each_block = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


def free_entries(block, value):
    """Those in which the prior is a density."""
    if isinstance(block, Correlation):
        return value[tuple(np.tril_indices(block.dimension, -1))]
    return value.reshape(-1)[: block.size]


@each_block
def test_the_map_has_its_inverse_and_its_jacobian(block):
    x = np.random.default_rng(0).normal(size=(2, 3, block.size))
    value, log_jacobian = block.constrain(x)
    assert value.shape == (2, 3, *block.shape)
    assert_allclose(block.unconstrain(value), x, atol=1e-10)
    assert_allclose(block.from_reported(block.reported(value)), value, atol=1e-10)
    point = torch.tensor(x[0, 0])
    jacobian = torch.autograd.functional.jacobian(lambda x: free_entries(block, block.constrain(x)[0]), point)
    assert np.ravel(log_jacobian)[0] == pytest.approx(jacobian.slogdet()[1].item(), abs=1e-10)
    assert block.distribution(point.new_zeros(())).support.check(block.constrain(point)[0])


@each_block
def test_draws_by_numpy_and_by_pyro_have_the_marginals_of_the_prior(block):
    shares, zero = np.array([0.05, 0.3, 0.5, 0.9]), torch.zeros((), dtype=torch.float64)
    for draws in (block.draw(np.random.default_rng(0), (5000,)), block.distribution(zero).expand([5000]).sample()):
        for number, own in enumerate(block.reported(np.asarray(draws)).T):
            below = (own[:, None] < block.prior_quantiles(number, shares)).sum(axis=0)
            assert all(stats.binomtest(int(k), 5000, p).pvalue > 1e-5 for k, p in zip(below, shares, strict=True))


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("simplex", lambda value: dist.Dirichlet(value.new_tensor([1, 2, 0.5, 3])).log_prob(value)),
        ("pair", lambda value: dist.LKJCholesky(2, value.new_tensor(1.0)).log_prob(value)),
        ("matrix", lambda value: dist.LKJCholesky(4, value.new_tensor(0.5)).log_prob(value)),
        ("ordered", lambda value: dist.Normal(0, 2).log_prob(value).sum(-1) + math.log(24)),
    ],
)
def test_the_log_prior_is_pyros(name, exact):
    value, _ = BLOCKS[name].constrain(torch.tensor(np.random.default_rng(0).normal(size=(5, BLOCKS[name].size))))
    assert_allclose(BLOCKS[name].log_prior(value), exact(value), atol=1e-6)
