"""The check of a regression's guide by importance weights."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import torchbayes as tb
from experiments import random_models
from experiments.modes.cases import generate
from experiments.modes.study import model_of
from experiments.svi.power import spoil
from tests.simulate import dataset
from torchbayes.inference.svi import verdict
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.noise import fresh_noise
from torchbayes.inference.svi.ridges import may_have_ridge, spread_in_tails
from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.weighing import weigh_guide
from torchbayes.inference.targets import RegressionTarget
from torchbayes.results.agreement import LIMITS

QUIET = {"seed": 1, "progress": False}


@pytest.fixture(scope="module")
def fitted():
    model = tb.Regression("y ~ x + (1 | g) + (1 | n:k)", dataset("poisson", rows=1500), "poisson")
    return model, RegressionTarget(model.program, "compiled", torch.device("cpu")), model.fit_svi(**QUIET)


def weighed(target, shape, *, can_refine=False, cores=1):
    return weigh_guide(target, shape, can_refine=can_refine, seed=np.random.SeedSequence(0), cores=cores)


def test_the_ratios_are_those_of_the_elbo(fitted):
    _, target, fit = fitted
    shape, size = fit.guide.shape, target.density.size
    particles, noise = CompiledParticles(shape, size, target.cost, 1), fresh_noise(40, size, np.random.default_rng(0))
    whole = noise.astype(float)
    points, log_ratios = particles.weigh(target.density, noise)
    np.testing.assert_allclose(points, target.density.unjoin(shape(whole)[0]), atol=1e-5)
    np.testing.assert_allclose(log_ratios, particles.log_ratios(target.density, 40, whole), rtol=0, atol=1e-4)


def test_a_good_guide_needs_no_chains_and_agrees_with_nuts(fitted, monkeypatch):
    monkeypatch.delattr(verdict, "judge_shape")
    quick = fitted[0].fit_svi(**QUIET)
    assert quick.diagnostics.ok
    assert tb.compare_fits(quick, fitted[0].fit_nuts(**QUIET)).agrees


def test_the_reported_ratios_are_at_draws_of_the_guide_itself(fitted):
    _, target, fit = fitted
    particles = CompiledParticles(fit.guide.shape, target.density.size, target.cost, 1)
    fresh = particles.log_ratios(target.density, 4000, np.random.default_rng(0).normal(size=(4000, particles.size)))
    reported = fit.diagnostics.log_ratios
    assert reported.mean() == pytest.approx(fresh.mean(), abs=4 * fresh.std() / np.sqrt(len(reported)))


@pytest.mark.parametrize("kind", ["shift", "narrow", "widen", "tail", "shift effects", "narrow effects"])
def test_a_guide_that_is_beyond_a_limit_is_not_passed(fitted, kind):
    _, target, fit = fitted
    shape = copy.deepcopy(fit.guide.shape)
    assert weighed(target, shape).passes
    spoil(shape, kind, 1.5, LIMITS, np.random.default_rng(0))
    assert not weighed(target, shape).passes


def test_a_guide_that_is_off_is_sent_to_be_refined(fitted):
    _, target, fit = fitted
    shape = copy.deepcopy(fit.guide.shape)
    spoil(shape, "shift", 1.5, LIMITS, np.random.default_rng(0))
    assert weighed(target, shape, can_refine=True).wants_refining
    assert not weighed(target, shape).wants_refining


def test_a_guide_whose_points_are_not_numbers_is_not_passed(fitted):
    _, target, fit = fitted
    shape = copy.deepcopy(fit.guide.shape)
    shape.flow.centre[0] = np.nan
    assert not weighed(target, shape).passes


def test_the_weights_do_not_depend_on_the_cores(fitted):
    _, target, fit = fitted
    np.testing.assert_array_equal(*(weighed(target, fit.guide.shape, cores=each).log_ratios for each in (1, 2)))


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_a_guide_that_misses_a_shoulder_is_not_passed():
    """With a leverage point, 3% of the slope's mass lies far out. A guide that lacks it is half as wide."""
    model = model_of(generate(144).problem)
    exact = model.fit_nuts(draws=50_000, **QUIET).summary().loc["b_x"]
    fits = [model.fit_svi(seed=seed, draws=20_000, progress=False) for seed in range(30)]
    found = [fit.summary().loc["b_x"] for fit in fits if fit.diagnostics.ok]
    ratios = [(each["upper"] - each["lower"]) / (exact["upper"] - exact["lower"]) for each in found]
    assert np.abs(np.log(ratios)).max() < 1.5 * np.log(LIMITS.width)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_weights_do_not_pass_a_guide_that_loses_the_ridge_of_sigma(monkeypatch):
    """Under this exgaussian its interval stays 1.5 limits too narrow, and the weights can see little of that."""
    monkeypatch.setattr(verdict, "_MUCH_WIDER", np.inf)
    chains = Mock(return_value=Mock(problems=["Left to the chains."], wants_refining=False))
    monkeypatch.setattr(verdict, "judge_shape", chains)
    model = random_models.generate(698).build()
    assert not any(model.fit_svi(seed=seed, progress=False).diagnostics.ok for seed in range(12))
    assert all(call.kwargs["suspects_tail"] for call in chains.call_args_list)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_chains_do_not_pass_that_guide_either():
    """Steps that suit the bulk cannot enter the ridge, and chains that keep to them seem to mix well."""
    model = random_models.generate(698).build()
    assert not any(model.fit_svi(seed=seed, progress=False).diagnostics.ok for seed in range(7, 10))


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_weights_do_not_pass_a_guide_that_its_refinement_has_widened_much(monkeypatch):
    """With binary pairs, the sd's tail is mended. An effect's stays 1.5 limits off, and weights seldom see it."""
    monkeypatch.setattr(
        verdict, "judge_shape", lambda *given, **options: Mock(problems=["Left to the chains."], wants_refining=False)
    )
    model = random_models.generate(127).build()
    assert not any(model.fit_svi(seed=seed, progress=False).diagnostics.ok for seed in range(20))


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("ruled_out", [0.0, np.nan, -np.inf])
def test_the_spread_in_tails_is_that_of_the_worse_one(side, ruled_out):
    rng, count = np.random.default_rng(0), 100_000
    values = rng.normal(size=count)
    log_ratios = rng.normal(0, np.where(side * values > 1.5, 2.0, 0.3))
    log_ratios[::100] += ruled_out
    assert spread_in_tails(values, np.full(count, 1 / count), log_ratios) == pytest.approx(2, rel=0.08)


def test_a_loosely_known_intercept_of_a_familys_parameter_may_have_a_ridge():
    sites = tb.Regression(["y ~ x", "shape ~ x"], dataset("negbinomial", rows=100), "negbinomial").program.sites
    names, values = ["Intercept", "Intercept_shape", "b_shape_x"], np.random.default_rng(0).normal(size=(500, 3))
    assert may_have_ridge(sites, names, values).tolist() == [False, True, False]
    assert not may_have_ridge(sites, names, values / 10).any()


def test_so_may_one_of_several_responses():
    data = dataset("negbinomial", rows=100).assign(other=lambda data: data["y"].to_numpy()[::-1])
    sites = tb.Regression(["y ~ x", "other ~ x", "shape_y ~ x"], data, "negbinomial").program.sites
    values = np.random.default_rng(0).normal(size=(500, 2))
    assert may_have_ridge(sites, ["Intercept_y", "Intercept_shape_y"], values).tolist() == [False, True]


@pytest.mark.parametrize("together", [0, 0.25])
def test_weights_turn_stretched_noise_back_into_normal_noise(together):
    stretching = Stretching(4, [[0, 1]], [7, 9], together)
    noise, is_stretched = stretching.draw(200_000, np.random.default_rng(0))
    weights = np.exp(stretching.log_weights(noise))
    for values, expected in ((np.ones(noise.shape), 1), (noise**2, 1), (noise**4, 3)):
        terms = weights[:, None] * values
        assert (np.abs(terms.mean(axis=0) - expected) < 4 * terms.std(axis=0) / len(terms) ** 0.5).all()
    assert noise[~is_stretched].std() == pytest.approx(1, abs=0.01)
