"""The warp of a flow's noise, on densities whose answer is known."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.warp import Warp
from torchbayes.inference.svi.warp_steps import own_pulls, step_warp


def fitted(gradient, size, steps, num_linked=0):
    """`gradient` is that of the log density by z."""
    warp, stretching, rng = Warp(size, num_linked), Stretching(size), np.random.default_rng(0)
    for _ in range(steps):
        noise = stretching.draw(512, rng)[0]
        points, _, by_noise = warp(noise)
        step_warp(warp, noise, special.softmax(stretching.log_weights(noise)), by_noise(gradient(points)) + noise)
    return warp


@pytest.fixture
def crooked():
    """With the noise of five particles, and the Jacobian at each."""
    warp, rng = Warp(4, 3), np.random.default_rng(1)
    warp.links.numpy()[:] = warp.is_link * rng.normal(0, 0.2, warp.links.shape)
    warp.log_slopes.numpy()[:] = rng.normal(0, 0.4, warp.log_slopes.shape)
    warp.shift.numpy()[:] = rng.normal(size=4)
    noise = rng.normal(0, 2, (5, 4))
    jacobians = torch.autograd.functional.jacobian(lambda each: warp(each)[0].sum(0), torch.tensor(noise))
    return warp, noise, jacobians.numpy().swapaxes(0, 1)


def test_the_jacobian_and_the_adjoint_are_those_of_the_map(crooked):
    warp, noise, jacobians = crooked
    np.testing.assert_allclose(warp(noise)[1], np.log(np.linalg.det(jacobians)), rtol=1e-10)
    points, log_jacobian, _ = warp(tensor := torch.tensor(noise, requires_grad=True))
    weights = np.random.default_rng(2).normal(size=noise.shape)
    ((points * torch.tensor(weights)).sum(1) + log_jacobian).sum().backward()
    np.testing.assert_allclose(warp(noise)[2](weights), tensor.grad, rtol=1e-10)


def test_a_coordinates_own_pull_leaves_out_what_its_links_add(crooked):
    warp, noise, jacobians = crooked
    by_z = np.random.default_rng(2).normal(size=noise.shape)
    found = own_pulls(warp, warp.at(noise), (by_z[:, None] @ jacobians)[:, 0])
    np.testing.assert_allclose(found, by_z * jacobians.diagonal(axis1=1, axis2=2), rtol=1e-10)


def test_the_links_follow_a_curved_funnel():
    """The second coordinate is normal, with a mean of cos z and an sd of exp(tanh(z) / 2), given the first."""

    def gradient(points):
        first, second = (tensor := torch.tensor(points, requires_grad=True)).T
        given = torch.distributions.Normal(first.cos(), (first.tanh() / 2).exp())
        return torch.autograd.grad((given.log_prob(second) - first**2 / 2).sum(), tensor)[0].numpy()

    noise = np.array([[first, second] for first in (-1.5, 0, 1.5) for second in (-1, 1)])
    first, second = fitted(gradient, 2, steps=8, num_linked=2)(noise)[0].T
    np.testing.assert_allclose(first, noise[:, 0], atol=0.1)
    np.testing.assert_allclose((second - np.cos(first)) / np.exp(np.tanh(first) / 2), noise[:, 1], atol=0.1)


def test_a_heavy_tail_does_not_steepen_the_warp_without_end():
    warp = fitted(lambda z: -3 * z / (2 + z**2), 1, steps=8)
    near, far = np.exp(warp(np.array([[2.5], [9.0]]))[1])
    assert far < near / 2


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
    """Each has 9 parameters, and takes no step where their χ² is below 9."""
    rng, chance = np.random.default_rng(1), stats.chi2(9).cdf(9)
    shifts = fitted(lambda z: rng.normal(size=z.shape) - z, 400, steps=1).shift.numpy()
    assert (shifts == 0).mean() == pytest.approx(chance, abs=4 * np.sqrt(chance * (1 - chance) / 400))
