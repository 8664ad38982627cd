"""A traced graph gives torch's own value and gradient, whatever the shapes."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import linalg, special
from torch.nn import functional

from torchbayes.engines.graph.density import GraphDensity
from torchbayes.engines.graph.schedule import Untraceable

EDGES = [0.0, 1.0, -1.0, 1e-300, 1e-12, -1e-12, 0.3, -2.5, 7.0, 30.0, -40.0, 700.0, -800.0, 1e15, math.inf, -math.inf]


def weights(*shape):
    return torch.from_numpy(np.random.default_rng(1).normal(size=shape))


def traced(function, size):
    """Each element of the result has a weight of its own in the density, so that none can stand in for another."""

    def with_density(point):
        result = function(point).flatten().double()
        return result @ weights(len(result)), result

    return GraphDensity(with_density, size), with_density


def assert_same_as_torch(function, *shape):
    density, by_torch = traced(lambda point: function(point.reshape(shape)), math.prod(shape))
    points = np.random.default_rng(2).normal(size=(2, density.size))
    for point, value, gradient, result in zip(points, *density(points), density.quantities(points), strict=True):
        expected, expected_result = by_torch(point := torch.tensor(point, requires_grad=True))
        np.testing.assert_allclose(result, expected_result.detach(), rtol=1e-9, atol=1e-10)
        np.testing.assert_allclose(value, expected.detach(), rtol=1e-9, atol=1e-9)
        (expected_gradient,) = torch.autograd.grad(expected + 0 * point.sum(), point)
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.tanh, torch.sigmoid, torch.abs),
        *(torch.lgamma, torch.digamma, torch.erf, torch.erfc, torch.erfinv, torch.sin, torch.atan, torch.asinh),
        *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.reciprocal, torch.isnan, torch.isfinite),
        *(functional.softplus, functional.logsigmoid, special.log_ndtr, special.ndtri, special.erfcx, special.i0e),
    ],
    ids=lambda function: function.__name__,
)
def test_functions_at_the_edges(function):
    """Once as a vector, and once as single numbers."""
    edges = torch.tensor([*EDGES, math.nan], dtype=torch.float64)
    density, _ = traced(lambda x: torch.cat([function(x), *map(function, x.split(1))]), len(edges))
    found, expected = density.quantities(edges.numpy()[None])[0], function(edges).double().repeat(2)
    # At a pole, or at minus infinity, the sign of an infinity is a convention.
    if function in (torch.lgamma, torch.digamma):
        found, expected = (np.where(np.isfinite(np.asarray(each)), each, np.nan) for each in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=2e-14 * (function is torch.lgamma) + 1e-305)


def filled_in_place(x):
    result = torch.ones(x.shape, dtype=x.dtype)
    result[0] = x[0]
    for t in range(1, min(len(x), 4)):
        result[t] += result[t - 1].clone().sin() * x[t]
    result[..., -1].mul_(2).clamp_(max=1.0)
    return result


def masked_in_place(x):
    result = x.clone()
    result[x < 0] = 0.5
    return result


def rows(x, count=50):
    return torch.from_numpy(np.random.default_rng(3).integers(len(x), size=count))


ON_ARRAYS = {
    "arithmetic": lambda x: (x * 3 - x[0] / (2 + x.square()) + 1 / x.exp() - x[:, :1] * x).div(x[0, 0]),
    "powers": lambda x: x**3 + x.abs() ** 1.5 + x.abs() ** x[0] + 2**x + x.abs() ** -0.3 + (x.square() + 1).rsqrt(),
    "special": lambda x: (x.abs() + 0.1).lgamma() + x.abs().digamma() + special.xlogy(x.relu(), x.exp()) + x.erf(),
    "choices": lambda x: torch.where((x > 0) & ~(x > 1) | (x < -1), x, x[0]).clamp(-0.5, 0.9),
    "pairs": lambda x: torch.maximum(x, x.flip(0) / 2) + torch.logaddexp(x, x[0]) + torch.atan2(x, x[-1]) + x % 0.7,
    "networks": lambda x: functional.elu(x) + functional.gelu(x) + functional.silu(x) + functional.leaky_relu(x),
    "sums": lambda x: x.sum(0) * x.mean(1, keepdim=True) + x.sum() + (x * weights(*x.shape)).sum(0) + x.var(),
    "extremes": lambda x: x.amax(0) + x.min(1, keepdim=True).values + x.max() + x.argmax(0),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(0) + x.logsumexp((0, 1)),
    "running": lambda x: x.cumsum(0) + x.cumsum(1) + x[:9].tanh().cumprod(0).sum(0) + x[:9].prod(0),
    "norms": lambda x: x.norm(dim=0) + x.norm(p=1) + x.std(1, keepdim=True),
    "moves": lambda x: torch.cat(
        [x.flip(0), x.roll(1, 1), x.tril(), functional.pad(x[1:], (0, 0, 1, 0), value=2)]
    ).exp(),
    "windows": lambda x: x.unfold(0, 2, 1).exp().sum(-1) + x.diff(dim=0) + x.diagonal().sum(),
    "indices": lambda x: x[rows(x, 700)].sin() + x.index_select(0, rows(x, 700).sort().values),
    "gathers": lambda x: x.gather(0, rows(x)[:, None].expand(-1, x.shape[1])).exp(),
    "scatters": lambda x: x.index_add(0, rows(x, len(x)), x.exp()) + x[weights(*x.shape) > 0].sum(),
    "moving indices": lambda x: x[x[:, :1].argmax(0)] + x[:20].sort(0).values + x[:20].gather(0, x[:20].argsort(0)),
    "whole numbers": lambda x: (3 * x).long() + (x > 0).sum(0) + x.bool(),
    "in place": filled_in_place,
    "mask in place": masked_in_place,
    "detached": lambda x: x * x.detach().exp(),
    "products": lambda x: (weights(40, len(x)) @ x).sin() @ x.T[:, :35] + x[:, 0] @ x[:, 1],
    "vector products": lambda x: torch.cat([weights(300, len(x)) @ x[:, 0], x @ x[0], x[:, 1] @ x]),
    "stacked products": lambda x: torch.einsum("ni,nj,nk->nij", x[:, :3], x[:, :4], x) @ x[:, :4, None],
    "sparse": lambda x: weights(7, len(x)).relu().to_sparse() @ x,
    "layers": lambda x: functional.linear(x, x[:5], x[:5, 0]),
}


@pytest.mark.parametrize("shape", [(3, 2), (12, 5), (1100, 2), (40, 45)], ids=str)
@pytest.mark.parametrize("name", ON_ARRAYS)
def test_operations_on_arrays(name, shape):
    assert_same_as_torch(ON_ARRAYS[name], *shape)


def positive(x):
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], dtype=x.dtype)


ON_MATRICES = {
    "cholesky": lambda x: linalg.cholesky(positive(x)) + linalg.cholesky(positive(x.mT), upper=True),
    "lower": lambda x: linalg.solve_triangular(positive(x), x[..., :2], upper=False),
    "upper": lambda x: linalg.solve_triangular(positive(x).exp().mT, x[..., :1], upper=True),
    "right": lambda x: linalg.solve_triangular(x / 9, x[..., :2, :].exp(), upper=True, left=False, unitriangular=True),
    "by a factor": lambda x: (factor := linalg.cholesky(positive(x))).cholesky_inverse() + x.cholesky_solve(factor),
    "solve": lambda x: linalg.solve(positive(x) + x / 9, x) + linalg.solve(positive(x), x[..., 0])[..., None],
    "inverse": lambda x: linalg.inv(positive(x) + x / 9),
    "determinants": lambda x: torch.stack([*linalg.slogdet(x), positive(x).logdet(), linalg.det(x / 3)]),
}


@pytest.mark.parametrize("shape", [(2, 2), (4, 4), (17, 17), (2, 6, 6), (40, 3, 3)], ids=str)
@pytest.mark.parametrize("name", ON_MATRICES)
def test_operations_on_matrices(name, shape):
    assert_same_as_torch(ON_MATRICES[name], *shape)


COMBINATIONS = [
    *(torch.add, torch.sub, torch.mul, lambda a, b: a / (1.5 + b.tanh()), lambda a, b: a.sin() - 2 * b),
    *(lambda a, b: a.mean() * b, lambda a, b: a.mean(0) - b, lambda a, b: a * b.mean(1, keepdim=True)),
    *(lambda a, b: a.flip(0) + b, lambda a, b: a[rows(a, len(a))] * b, lambda a, b: a.cumsum(0) / len(a) - b),
    *(lambda a, b: torch.where(a > 0.1234, b, -a), lambda a, b: torch.cat([a[:1] * 0, a[1:]]) + b),
]


@settings(max_examples=60)
@given(
    st.sampled_from([(2, 2), (13, 1), (20, 3), (600, 2), (11, 60)]),
    st.lists(st.tuples(st.sampled_from(COMBINATIONS), st.integers(0, 99), st.integers(0, 99)), min_size=3, max_size=12),
)
def test_generated_graphs(shape, choices):
    """These try the simplifying, the joining of loops, and the reuse of memory."""

    def function(x):
        made = [x, x[:1, :1], x[:, :1], x[:1], weights(*shape), weights(shape[0], 1)]
        for combine, first, second in choices:
            made.append(combine(made[first % len(made)], made[-1 - second % len(made)]))
        return made[-1] + made[-2].sum() + made[-3] + x

    assert_same_as_torch(function, *shape)


def test_a_long_normal_likelihood_is_one_loop_that_stores_nothing():
    x, y = weights(2, 100_000)
    normal = torch.distributions.Normal

    def log_density(point):
        return normal(point[0] + point[1] * x, point[2].exp()).log_prob(y).sum(), point

    program = GraphDensity(log_density, 3).workspace().struct
    assert len(program.loops) <= 5
    assert len(program.memory) < 5000


def test_threads_have_workspaces_of_their_own():
    density, _ = traced(lambda x: linalg.cholesky(positive(x.reshape(20, 20))).exp(), 400)
    points = np.random.default_rng(0).normal(size=(200, 400))
    for alone, shared in zip(density(points), density(points, cores=3), strict=True):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x[0] > 0 else -x, r"into a Python value.*line \d+ of test_graph.py"),
        (lambda x: x * math.exp(x[0].detach()), "into a Python value"),
        (lambda x: x * float(np.exp(x.detach().numpy()[0])), "to NumPy"),
        (lambda x: x * torch.tensor([x[0].detach(), x[1].detach()]), "torch.stack"),
        (lambda x: x[x > 0].sum(), "selects elements by a condition"),
        (lambda x: linalg.matrix_exp(x.outer(x)), r"`linalg_matrix_exp` has no compiled form \(line"),
        (lambda x: torch.fft.rfft(x).abs(), "complex numbers"),
        (lambda x, runs=[]: x * len(runs.append(1) or runs), "the same arithmetic every time"),
    ],
)
def test_what_cannot_be_traced_is_named(function, words):
    with pytest.raises(Untraceable, match=words):
        traced(function, 2)


def test_an_unknown_operation_matters_only_where_it_is_needed():
    density = GraphDensity(lambda x: (-x.square().sum(), linalg.eigvalsh(x.outer(x))), 2)
    assert not density.has_quantities
    assert density(np.array([[1.0, 2.0]]))[1].tolist() == [[-2, -4]]
