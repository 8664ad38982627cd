"""The refinement of a guide by Rényi's ELBO."""

import copy

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import RenyiELBO
from scipy import stats

import torchbayes as tb
from tests.simulate import dataset
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.warp import Warp
from torchbayes.inference.svi.warp_steps import step_warp
from torchbayes.inference.svi.warping import ALPHAS, renyi_weights
from torchbayes.inference.svi.widening import Widening
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.results.agreement import LIMITS

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fitted():
    model = tb.Regression("y ~ x + (1 | n)", dataset("poisson", rows=40), "poisson")
    return RegressionTarget(model.program, "compiled", CPU), model.fit_svi(seed=1, progress=False).guide


def test_the_steps_follow_the_gradient_of_pyros_renyi_elbo(fitted):
    """Pyro's estimate is far noisier than ours, so the guide is first moved well away from the top."""
    (target, guide), rng = fitted, np.random.default_rng(0)
    guide = copy.deepcopy(guide)
    flow, count = guide.flow, 20_000
    flow.warp = warp = Warp(flow.size, flow.num_linked)
    warp.shift += 0.4
    warp.log_slopes += 0.2
    particles, pyro_model = CompiledParticles(guide.shape, target.density.size, target.cost, 1), target.pyro.model

    def ours():
        noise = rng.normal(size=(count, particles.size))
        _, log_ratios, pulls = particles.pulls(target.density, noise)
        by_shift = pulls[:, : flow.size] / warp.at(noise[:, : flow.size]).slope
        return ALPHAS[0] * renyi_weights(np.zeros(count), log_ratios) @ by_shift

    def pyros():
        elbo = RenyiELBO(ALPHAS[0], count, max_plate_nesting=target.pyro.plate_depth, vectorize_particles=True)
        warp.shift.grad = None
        elbo.loss_and_grads(pyro_model, lambda: (pyro.param("shift", warp.shift), guide()))
        return -warp.shift.grad.numpy()

    warp.shift.requires_grad_()
    with isolated_pyro(seed=0, device=CPU):
        theirs = np.array([pyros() for _ in range(16)])
    found = np.mean([ours() for _ in range(4)], axis=0)
    assert (np.abs(found - theirs.mean(axis=0)) < 4 * stats.sem(theirs)).all()
    assert (np.abs(found) > 6 * stats.sem(theirs)).all()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_poor_conditional_moves_the_marginal_by_the_share_alpha(is_weighted):
    """θ is standard normal and u given θ is Normal(c θ, 1), but the guide's u is standard normal whatever θ is.

    So s² = c² θ², and the best q(θ) has a precision of 1 + α c².
    """
    warp, stretching, rng, slope = Warp(1, 0), Stretching(1), np.random.default_rng(0), 0.5
    for _ in range(5):
        noise, effect = stretching.draw(2**16, rng)[0], rng.normal(size=(2**16, 1))
        theta, log_jacobian, by_noise = warp(noise)
        residual = effect - slope * theta
        log_ratios = (noise**2 + effect**2 - theta**2 - residual**2)[:, 0] / 2 + log_jacobian
        weights = renyi_weights(stretching.log_weights(noise), log_ratios * is_weighted)
        step_warp(warp, noise, weights, by_noise(slope * residual - theta) + noise)
    ends, alpha = np.array([[-2.0], [2.0]]), ALPHAS[0] if is_weighted else 1
    np.testing.assert_allclose(warp(ends)[0], ends / np.sqrt(1 + alpha * slope**2), rtol=0.015)


@pytest.mark.parametrize("sd", [0.5, 2, 5, 50])
def test_uneven_ratios_are_tempered(sd):
    weights = renyi_weights(np.zeros(1000), np.random.default_rng(0).normal(0, sd, 1000))
    assert weights.sum() == pytest.approx(1)
    assert 1 / (weights @ weights) > 150


def test_draws_that_the_model_rules_out_get_no_weight():
    np.testing.assert_allclose(renyi_weights(np.zeros(4), np.array([0, np.nan, -np.inf, 0])), [0.5, 0, 0, 0.5])


def test_a_widening_is_measured_as_a_share_of_the_limit(fitted):
    target, flow = fitted[0], copy.deepcopy(fitted[1].flow)
    widening = Widening(target, flow, np.random.default_rng(0))
    assert widening.so_far() == 0
    flow.base[-1] *= LIMITS.width**2  # The slope's row.
    assert widening.so_far() == pytest.approx(2)
    flow.centre[-1] = np.nan
    assert widening.so_far() > 100
