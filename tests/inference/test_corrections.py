"""The corrections to the effects' conditional, on densities whose answer is known. θ is one standard normal."""

import numpy as np
import pytest
import torch
from scipy import special

from torchbayes.inference.svi.correction_steps import step_corrections
from torchbayes.inference.svi.corrections import Context, Corrections
from torchbayes.inference.svi.noise import mirrored


def focused(shapes, rng):
    corrections = Corrections(Context(1, 1), [(shape, shape[1]) for shape in shapes for _ in range(shape[0])])
    corrections.focus(rng.normal(size=(500, 1)))
    return corrections


def fitted(gradient, shapes, steps=40, count=64):
    """`gradient` is that of the log density by x, given θ and x."""
    rng = np.random.default_rng(0)
    corrections = focused(shapes, rng)
    for _ in range(steps):
        noise = mirrored(rng.normal(size=(count // 2, 1)), rng.normal(size=(count // 4, corrections.size)))
        theta, chunks = noise[:, :1], [slice(0, 8), slice(8, count)]
        step_corrections(corrections, theta, noise[:, 1:], chunks, lambda some, x, at=theta: gradient(at[some], x))
    return corrections


def test_the_log_jacobian_is_that_of_the_map_after_wild_steps():
    rng = np.random.default_rng(0)
    corrections = fitted(lambda theta, x: 100 * (1 + theta + np.sin(x)), [(3, 2), (1, 4)], steps=10)
    for point in torch.tensor(3 * rng.normal(size=(10, 1, 11))):
        theta, noise = point[:, :1], point[:, 1:]
        jacobian = torch.autograd.functional.jacobian(lambda each, at=theta: corrections(at, each)[0], noise)[0, :, 0]
        assert (jacobian.diagonal() > 0).all()
        assert corrections(theta, noise)[1].item() == pytest.approx(torch.linalg.slogdet(jacobian)[1].item())


def test_a_normal_that_follows_theta_is_found_exactly():
    """Within each of two levels, the second coefficient is 0.5 times the first plus noise."""

    def gradient(theta, x):
        residual = x[:, 2:] - 0.5 * x[:, :2]
        return np.hstack([(1 + 0.3 * theta - x[:, :2]) / 0.8**2 + 0.5 * residual, -residual])

    theta, noise = np.hsplit(np.random.default_rng(1).normal(size=(10, 5)), [1])
    first = 1 + 0.3 * theta + 0.8 * noise[:, :2]
    expected = np.hstack([first, 0.5 * first + noise[:, 2:]])
    np.testing.assert_allclose(fitted(gradient, [(2, 2)], steps=100)(theta, noise)[0], expected, atol=2e-3)


def test_a_skewed_effect_gets_its_variance_and_skew():
    """√5 times the logarithm of a Gamma(5, 5) variable. The best normal has a variance 10% short, and no skew."""
    root = np.sqrt(5)
    corrections = fitted(lambda theta, x: root - root * np.exp(x / root), [(1, 50)], steps=15, count=2048)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    points = corrections(np.zeros((40, 1)), np.tile(nodes[:, None], 50))[0]
    deviations = points - weights @ points / weights.sum()
    variance, third = (weights @ deviations**power / weights.sum() for power in (2, 3))
    np.testing.assert_allclose(variance, 5 * special.polygamma(1, 5), rtol=0.02)
    np.testing.assert_allclose(third, root**3 * special.polygamma(2, 5), rtol=0.15)


def test_noise_alone_is_not_learnt():
    """Full steps would leave each of these levels with 0.1 nats of error, and some of it would follow θ."""
    rng = np.random.default_rng(1)
    corrections = fitted(lambda theta, x: 0.5 * rng.normal(size=x.shape) - x, [(1, 2000)], steps=5)
    assert not corrections.columns[0].shapes.any()


def test_a_new_focus_keeps_what_is_linear_in_theta():
    rng = np.random.default_rng(0)
    corrections, (theta, noise) = focused([(1, 3)], rng), np.hsplit(rng.normal(size=(5, 4)), [1])
    corrections.columns[0].shapes[:, :2] += torch.tensor(rng.normal(0, 0.2, (4, 2, 3)))
    before = corrections(theta, noise)[0]
    corrections.focus(rng.normal(0.5, 0.8, (500, 1)))
    np.testing.assert_allclose(corrections(theta, noise)[0], before, rtol=1e-9)
