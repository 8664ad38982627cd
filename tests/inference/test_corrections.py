import numpy as np
import pytest
import torch
from scipy import special

from torchbayes.inference.svi.corrections import Corrections


def normals(rng, count, size):
    return torch.tensor(rng.normal(size=(count, size)))


def fitted(log_density, shapes, steps=150):
    corrections, rng = Corrections(0, shapes), np.random.default_rng(0)
    for number in range(steps):
        noise = normals(rng, 32, sum(size * levels for size, levels in shapes)).requires_grad_()
        points, log_jacobian = corrections(noise)
        ratio = log_density(points).sum() + log_jacobian.sum() + 0.5 * noise.square().sum()
        corrections.step([(noise.detach(), torch.autograd.grad(ratio, noise)[0])], rate=5 / (10 + number))
    return corrections


def test_the_log_jacobian_is_that_of_the_map_after_wild_steps():
    corrections, rng = Corrections(2, [(3, 2), (1, 4)]), np.random.default_rng(0)
    for _ in range(30):
        corrections.step([(normals(rng, 4, 12), 100 * normals(rng, 4, 12))], rate=1)
    for noise in 3 * normals(rng, 20, 12)[:, None]:
        jacobian = torch.autograd.functional.jacobian(lambda each: corrections(each)[0], noise)[0, :, 0]
        assert (jacobian.diagonal() >= 0.1 - 1e-12).all()
        assert corrections(noise)[1].item() == pytest.approx(torch.linalg.slogdet(jacobian)[1].item())
        assert torch.equal(corrections(noise)[0][:, :2], noise[:, :2])


def test_a_normal_is_found_exactly():
    """Within each of two levels, the second coefficient is 0.5 times the first plus noise."""
    corrections = fitted(
        lambda x: -0.5 * ((x[:, :2] - 1) / 0.8) ** 2 - 0.5 * (x[:, 2:] - 0.5 * x[:, :2]) ** 2, [(2, 2)]
    )
    noise = normals(np.random.default_rng(1), 10, 4)
    first = 1 + 0.8 * noise[:, :2]
    expected = torch.cat([first, 0.5 * first + noise[:, 2:]], dim=1)
    torch.testing.assert_close(corrections(noise)[0], expected, atol=1e-3, rtol=0)


def test_a_skewed_effect_gets_its_variance_and_skew():
    """√5 times the logarithm of a Gamma(5, 5) variable. The best normal has a variance 10% short, and no skew."""
    root = np.sqrt(5)
    corrections = fitted(lambda x: root * x - 5 * (x / root).exp(), [(1, 50)])
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    points = corrections(torch.tensor(nodes)[:, None].expand(-1, 50))[0].numpy()
    deviations = points - weights @ points / weights.sum()
    variance, third = (weights @ deviations**power / weights.sum() for power in (2, 3))
    np.testing.assert_allclose(variance, 5 * special.polygamma(1, 5), rtol=0.02)
    np.testing.assert_allclose(third, root**3 * special.polygamma(2, 5), rtol=0.15)
