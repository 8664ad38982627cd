import numpy as np
import pytest
import torch

from torchbayes.engines import Geometry
from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.guide import balanced_noise
from torchbayes.model.pyro_state import isolated_pyro


def random_flow(num_dense, **options):
    rng = np.random.default_rng(0)
    flow = Flow(
        Geometry(rng.normal(size=5), rng.normal(size=(num_dense,) * 2), rng.uniform(1, 2, 5 - num_dense)),
        **options,
    )
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter.copy_(torch.tensor(rng.normal(0, 0.3, parameter.shape)))
    return flow


SHAPES = [
    (5, {"num_linked": 5, "num_shaping": 3}),
    (3, {"num_linked": 2, "num_shaping": 2, "num_learnt": 4}),
    (0, {"num_linked": 0, "num_shaping": None}),
]


@pytest.mark.parametrize(("num_dense", "options"), SHAPES)
def test_the_log_jacobian_is_that_of_the_map(num_dense, options):
    flow, noise = (
        random_flow(num_dense, **options),
        torch.tensor(np.random.default_rng(1).normal(size=(1, 5))),
    )
    jacobian = torch.autograd.functional.jacobian(lambda each: flow(each)[0], noise)[0, :, 0]
    assert flow(noise)[1].item() == pytest.approx(torch.linalg.slogdet(jacobian)[1].item())


@pytest.mark.parametrize(("num_dense", "options"), SHAPES)
def test_absorbing_leaves_the_map_alone(num_dense, options):
    flow, noise = (
        random_flow(num_dense, **options),
        torch.tensor(np.random.default_rng(1).normal(size=(4, 5))),
    )
    before = flow(noise)
    flow.absorb()
    torch.testing.assert_close(flow(noise), before)
    assert not flow.location.any()


def test_fixed_particles_have_exact_moments():
    with isolated_pyro():
        noise = balanced_noise(32, 3, 20, 20)
    covariance = (noise.T @ noise / 32).numpy()
    np.testing.assert_allclose(noise.mean(0), 0, atol=1e-15)
    np.testing.assert_allclose(np.diag(covariance), 1)
    np.testing.assert_allclose(covariance[:3], np.eye(20)[:3], atol=1e-14)


def test_the_effects_particles_are_true_normals_that_ignore_the_first_coordinates():
    with isolated_pyro(seed=1):
        first, rest = np.split(balanced_noise(16, 4, 4, 100_004).numpy(), [4], axis=1)
    np.testing.assert_allclose(rest.mean(0), 0, atol=1e-15)
    np.testing.assert_allclose(first.T @ rest, 0, atol=1e-13)
    # In every particle, to four standard errors.
    np.testing.assert_allclose((rest**2).mean(1), 1, atol=4 * np.sqrt(2 / 100_000))
    np.testing.assert_allclose((rest**4).mean(1), 3, atol=4 * np.sqrt(96 / 100_000))
