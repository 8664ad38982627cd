import numpy as np
import pytest
import torch
from scipy import special

import torchbayes as tb
from tests.simulate import dataset
from torchbayes.engines import Geometry
from torchbayes.inference.svi.built_in import build_guide
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.fixed_elbo import FlowElbo
from torchbayes.inference.svi.flow import COUPLINGS, Flow
from torchbayes.inference.svi.noise import balanced_noise, even_normals
from torchbayes.inference.targets import RegressionTarget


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
    (5, {"num_linked": 2, "num_shaping": 2, "order": np.array([2, 0, 1, 3, 4])}),
    (0, {"num_linked": 2, "num_shaping": 3}),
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
    before = flow(noise)[:2]
    flow.absorb()
    torch.testing.assert_close(flow(noise)[:2], before)
    assert not flow.location.any()


@pytest.mark.parametrize(("num_dense", "options"), SHAPES)
def test_the_adjoint_on_arrays_is_torchs_gradient(num_dense, options):
    flow, (noise, weights) = random_flow(num_dense, **options), np.random.default_rng(1).normal(size=(2, 4, 5))
    points, log_jacobian, _ = flow(tensor := torch.tensor(noise, requires_grad=True))
    ((points * torch.tensor(weights)).sum(1) + log_jacobian).sum().backward()
    np.testing.assert_allclose(flow(noise)[2].by_noise(weights), tensor.grad, rtol=1e-10, atol=1e-12)
    for name, gradient in flow(noise)[2].by_parameters(weights).items():
        np.testing.assert_allclose(gradient, flow.get_parameter(name).grad, rtol=1e-10, atol=1e-12)


def test_the_control_variate_has_a_mean_of_zero():
    noise = np.random.default_rng(0).normal(size=(40, 1000, 5))
    flow = random_flow(5, num_linked=5, num_shaping=3)
    errors = np.array([np.hstack([each.ravel() for each in flow.errors_of_particles(some).values()]) for some in noise])
    assert errors.any()
    assert (np.abs(errors.mean(axis=0)) <= 4.5 * errors.std(axis=0) / np.sqrt(len(errors))).all()


def test_even_noise_has_one_draw_in_each_stratum():
    shares = special.ndtr(even_normals(256, 7, np.random.default_rng(0)))
    np.testing.assert_array_equal(np.sort((256 * shares).astype(int), axis=0).T, np.tile(np.arange(256), (7, 1)))


def test_fixed_particles_have_exact_moments():
    noise = balanced_noise(32, 3, 20, 20, np.random.default_rng(0))
    covariance = noise.T @ noise / 32
    np.testing.assert_allclose(noise.mean(0), 0, atol=1e-15)
    np.testing.assert_allclose(np.diag(covariance), 1)
    np.testing.assert_allclose(covariance[:3], np.eye(20)[:3], atol=1e-14)


def test_the_effects_particles_are_true_normals_that_ignore_the_first_coordinates():
    first, rest = np.split(balanced_noise(16, 4, 4, 100_004, np.random.default_rng(1)), [4], axis=1)
    np.testing.assert_allclose(rest.mean(0), 0, atol=1e-15)
    np.testing.assert_allclose(first.T @ rest, 0, atol=1e-13)
    # In every particle, to four standard errors.
    np.testing.assert_allclose((rest**2).mean(1), 1, atol=4 * np.sqrt(2 / 100_000))
    np.testing.assert_allclose((rest**4).mean(1), 3, atol=4 * np.sqrt(96 / 100_000))


def test_the_penalty_on_couplings_has_its_gradient_and_leaves_the_rest_alone():
    target = RegressionTarget(tb.Regression("y ~ x + z", dataset()).program, "compiled", torch.device("cpu"))
    rng, shape = np.random.default_rng(0), build_guide(target, "auto")[0].shape
    particles, noise = CompiledParticles(shape, target.density.size, target.cost, 1), rng.normal(size=(128, 4))
    plain, sparse = (FlowElbo(particles, ["location", "funnel"], noise, each) for each in ((), COUPLINGS))
    vector, step = 0.03 * rng.normal(size=20), 1e-6 * rng.normal(size=20)

    def penalty(at):
        return [
            with_it - without
            for with_it, without in zip(sparse(target.density, at), plain(target.density, at), strict=True)
        ]

    assert penalty(vector + step)[0] - penalty(vector - step)[0] == pytest.approx(
        2 * penalty(vector)[1] @ step, rel=1e-4
    )
    assert not penalty(vector)[1][:4].any()
    assert np.abs(penalty(np.full(20, 0.5))[1]).max() < 0.045  # In sds, where the ELBO's curvature is 1.
