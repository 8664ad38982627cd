"""The families for categories, ordered or not, against their definitions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special, stats

from tests.families.cases import each
from torchbayes.families import FAMILIES, Ordinal, get_family

ORDINAL = [
    get_family(name, link) for name, family in FAMILIES.items() if isinstance(family, Ordinal) for link in family.links
]
THRESHOLDS, ETA, DISC = np.array([-0.8, 0.1, 0.4, 1.5]), np.array([-1.0, 0.2, 1.3]), np.array([0.6, 1.0, 1.4])


def by_definition(family, thresholds):
    rising = family.link.mean(DISC[:, None] * (ETA[:, None] - thresholds))
    falling = family.link.mean(DISC[:, None] * (thresholds - ETA[:, None]))
    if family.name == "cumulative":
        return np.diff(falling, prepend=0, append=1)
    if family.name == "acat":
        odds = np.cumprod(np.column_stack([np.ones(3), rising / (1 - rising)]), axis=1)
        return odds / odds.sum(axis=1, keepdims=True)
    going_on = rising if family.name == "cratio" else 1 - falling
    return -np.diff(np.cumprod(going_on, axis=1), prepend=1, append=0)


def ordinal(family, eta=ETA, known=None):
    return family.distribution(torch.as_tensor(eta), [torch.tensor(DISC), torch.tensor(THRESHOLDS)], known=known)


@each(ORDINAL)
@pytest.mark.parametrize("count", [5, 3])
def test_ordinal_probabilities_follow_their_definitions(family, count):
    """A row may have fewer categories than there are thresholds for."""
    distribution = ordinal(family, known=torch.full((3,), float(count), dtype=torch.float64))
    expected = np.pad(by_definition(family, THRESHOLDS[: count - 1]), [(0, 0), (0, 5 - count)])
    assert_allclose(distribution.mean, expected, rtol=1e-9, atol=1e-15)
    categories = torch.arange(1.0, count + 1, dtype=torch.float64)[:, None]
    assert_allclose(distribution.log_prob(categories).exp().T, expected[:, :count], rtol=1e-9, atol=1e-15)
    draws = distribution.expand((20_000, 3)).draw(np.random.default_rng(0))
    shares = (draws[..., None] == np.arange(1, 6)).mean(axis=0)
    assert np.all(
        np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / len(draws)) + 1e-4 * (expected > 0)
    )


@each(ORDINAL)
def test_initial_thresholds_give_back_the_shares(family):
    counts = np.array([5.0, 1, 20, 3, 9])
    parameters = [torch.tensor(1.0), torch.tensor(family.initial_thresholds(counts))]
    assert_allclose(family.distribution(torch.zeros(1).double(), parameters, known=None).mean[0], counts / counts.sum())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cumulative", [-800.8 + np.log(np.expm1(0.9)), -800.1 + np.log(np.expm1(0.9))]),
        ("sratio", [-799.9, -799.2]),
        ("acat", [-2398.0, -799.2]),
    ],
)
def test_an_inner_category_keeps_its_digits_far_out(name, expected):
    eta = torch.tensor([800.0, -800.0], dtype=torch.float64, requires_grad=True)
    distribution = get_family(name).distribution(eta, [torch.tensor(1.0), torch.tensor(THRESHOLDS)], known=None)
    found = distribution.log_prob(torch.tensor(2.0, dtype=torch.float64))
    assert_allclose(found.detach(), expected, rtol=1e-12)
    assert torch.autograd.grad(found.sum(), eta)[0].isfinite().all()


ETAS = np.array([[0.3, -1.0, 40.0], [1.2, 0.0, -3.0]])
SHARES = special.softmax(np.vstack([np.zeros(3), ETAS]), axis=0).T


def unordered(name, *parameters, known=None):
    tensors = [torch.tensor(each, dtype=torch.float64) for each in (*ETAS, *parameters)]
    return get_family(name).distribution(tuple(tensors[:2]), tensors[2:], known=known)


def test_categorical_probabilities_are_the_softmax():
    categories = torch.tensor([[1.0], [2.0], [3.0]], dtype=torch.float64)
    assert_allclose(unordered("categorical").mean, SHARES, rtol=1e-12)
    assert_allclose(unordered("categorical").log_prob(categories).exp().T, SHARES, rtol=1e-12)


def test_multinomial_and_dirichlet_match_scipy():
    counts = np.array([[2.0, 0, 5], [1, 1, 1], [0, 9, 0]])
    multinomial = unordered("multinomial", known=torch.tensor(counts.sum(axis=1)))
    expected = [stats.multinomial(row.sum(), shares).logpmf(row) for row, shares in zip(counts, SHARES, strict=True)]
    assert_allclose(multinomial.log_prob(torch.tensor(counts)), expected, rtol=1e-11, atol=1e-12)
    assert_allclose(multinomial.mean, SHARES * counts.sum(axis=1, keepdims=True))

    y = np.array([0.2, 0.5, 0.3])
    expected = [stats.dirichlet(7 * shares).logpdf(y) for shares in SHARES]
    assert_allclose(unordered("dirichlet", 7.0).log_prob(torch.tensor(y)), expected, rtol=1e-11)


@pytest.mark.parametrize(("name", "parameters", "factor"), [("multinomial", (), 6), ("dirichlet", (0.05,), 1 / 1.05)])
def test_draws_of_several_columns_have_the_right_moments(name, parameters, factor):
    distribution = unordered(name, *parameters, known=torch.full((3,), 6.0, dtype=torch.float64))
    draws = distribution.expand((40_000, 3)).draw(np.random.default_rng(0))
    errors = draws - distribution.mean.numpy()
    for error in (errors, errors**2 - factor * SHARES * (1 - SHARES)):
        assert np.all(np.abs(error.mean(0)) <= 4.5 * error.std(0) / np.sqrt(len(draws)) + 1e-9)
