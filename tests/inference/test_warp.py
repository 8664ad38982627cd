"""The warp of a flow's noise, on densities whose answer is known."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.warp import Warp


def fitted(gradient, size, steps):
    """`gradient` is that of the log density by z."""
    warp, stretching, rng = Warp(size), Stretching(size), np.random.default_rng(0)
    for _ in range(steps):
        noise = stretching.draw(512, rng)[0]
        points, _, by_noise = warp(noise)
        warp.step(noise, special.softmax(stretching.log_weights(noise)), by_noise(gradient(points)) + noise)
    return warp


def test_the_jacobian_and_the_adjoint_are_those_of_the_map():
    warp, (noise, weights) = (
        fitted(lambda z: 3 * np.sin(z), 3, steps=4),
        np.random.default_rng(1).normal(size=(2, 5, 3)),
    )
    points, log_jacobian, _ = warp(tensor := torch.tensor(3 * noise, requires_grad=True))
    (slopes,) = torch.autograd.grad(points.sum(), tensor, retain_graph=True)
    torch.testing.assert_close(slopes.log().sum(1), log_jacobian)
    ((points * torch.tensor(weights)).sum(1) + log_jacobian).sum().backward()
    np.testing.assert_allclose(warp(3 * noise)[2](weights), tensor.grad, rtol=1e-10)


def test_a_normal_is_found_exactly():
    noise, means, sds = np.linspace(-3, 3, 7)[:, None].repeat(2, axis=1), np.array([0.4, -0.2]), np.array([1.3, 0.8])
    np.testing.assert_allclose(
        fitted(lambda z: (means - z) / sds**2, 2, steps=8)(noise)[0], means + sds * noise, atol=1e-4
    )


def test_three_steps_place_the_ends_of_a_skewed_interval():
    """Twice the logarithm of a Gamma(4, 4) variable, whose ends are -2.6 and 1.6."""
    ends = fitted(lambda z: 2 - 2 * np.exp(z / 2), 1, steps=3)(stats.norm.ppf([[0.025], [0.975]]))[0]
    np.testing.assert_allclose(ends[:, 0], 2 * np.log(stats.gamma(4, scale=1 / 4).ppf([0.025, 0.975])), atol=0.05)


def test_noise_alone_leaves_most_coordinates_as_they_are():
    """Each has 7 parameters, and takes no step where their χ² is below 7."""
    rng, chance = np.random.default_rng(1), stats.chi2(7).cdf(7)
    shifts = fitted(lambda z: rng.normal(size=z.shape) - z, 400, steps=1).shift.numpy()
    assert (shifts == 0).mean() == pytest.approx(chance, abs=4 * np.sqrt(chance * (1 - chance) / 400))
