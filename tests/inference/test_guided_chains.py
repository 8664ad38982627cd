"""The chains that run in a guide's own coordinates."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

import torchbayes as tb
from experiments.svi.power import spoil
from tests.simulate import dataset
from torchbayes.inference.svi import short_chains, verdict
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.decision import Decision
from torchbayes.inference.svi.evidence import Evidence
from torchbayes.inference.svi.fitting import Fitting
from torchbayes.inference.svi.guided_chains import GuidedChains
from torchbayes.inference.svi.short_chains import judge_shape
from torchbayes.inference.svi.weighing import Weighing
from torchbayes.inference.targets import RegressionTarget
from torchbayes.results.agreement import LIMITS

QUIET = {"seed": 1, "progress": False}


def fitted(model):
    return RegressionTarget(model.program, "compiled", torch.device("cpu")), model.fit_svi(**QUIET).guide.shape


@pytest.fixture(scope="module")
def model():
    return tb.Regression("y ~ x + (1 | g) + (1 | n:k)", dataset("poisson", rows=1500), "poisson")


@pytest.fixture(scope="module")
def mixed(model):
    return fitted(model)


def judged(target, shape, *, can_refine=False, cores=1):
    seed = np.random.SeedSequence(0)
    return judge_shape(target, shape, can_refine=can_refine, suspects_tail=False, seed=seed, cores=cores)


def test_the_pulls_are_the_gradient_of_the_log_ratios_through_every_layer(monkeypatch):
    monkeypatch.setattr(verdict, "weigh_guide", lambda *_, can_refine, **__: Weighing(None, not can_refine, can_refine))
    formulas = ["y ~ x + (x | g) + (1 | h)", "sigma ~ (1 | g)"]
    target, shape = fitted(tb.Regression(formulas, dataset("gaussian", rows=1500)))
    assert None not in (shape.flow.warp, shape.move.levels, shape.corrections)
    particles = CompiledParticles(shape, target.density.size, target.cost, 1)
    noise, direction = np.random.default_rng(0).normal(size=(2, 8, particles.size))
    above, below = (particles.log_ratios(target.density, 8, noise + step * direction) for step in (1e-5, -1e-5))
    _, log_ratios, pulls = particles.pulls(target.density, noise)
    np.testing.assert_allclose(np.vecdot(pulls, direction), (above - below) / 2e-5, atol=1e-5)
    _, of_singles, pulls_of_singles = particles.pulls(target.density, noise.astype(np.float32))
    np.testing.assert_allclose(of_singles, log_ratios, rtol=0, atol=1e-4)
    np.testing.assert_allclose(pulls_of_singles, pulls, atol=1e-4)


def test_a_poor_guide_still_gives_the_exact_posterior_and_partners_of_its_own():
    """With a flat prior on its log, the rate of 5 events in 4 rows is Gamma(5, 4)."""
    counts = {"y": [0, 2, 1, 2]}
    target, shape = fitted(tb.Regression("y ~ 1", counts, "poisson", priors={"Intercept": "normal(0, 1000)"}))
    for kind in ("shift", "narrow"):
        spoil(shape, kind, 2.0, LIMITS, np.random.default_rng(0))
    chains = GuidedChains(target, shape, np.random.SeedSequence(0), 1)
    chains.sample(20)
    points, _, partners = chains.sample(400)
    shares = np.array([0.025, 0.5, 0.975])
    of_guide = shape(stats.norm.ppf(shares)[:, None])[0][:, 0]
    for below in (
        np.exp(target.parameters(points)[..., :1]) < stats.gamma(5, scale=1 / 4).ppf(shares),
        partners < of_guide,
    ):
        by_chain = below.mean(axis=1)
        assert (np.abs(by_chain.mean(axis=0) - shares) < 4 * stats.sem(by_chain)).all()


def test_the_chains_reach_the_neck_of_a_funnel_that_the_guide_lacks():
    """Under flat priors on the mean and on sigma, the sum of squares over sigma² is chi-squared on n - 2 df."""
    y = np.array([-1.0, 0.2, 0.5, 1.3])
    flat = {"Intercept": "normal(0, 100000)", "sigma": "normal(0, 100000)"}
    target, shape = fitted(tb.Regression("y ~ 1", {"y": y}, priors=flat))
    with torch.no_grad():
        shape.flow.warp = None
        shape.flow.funnel.zero_()
        shape.flow.log_scale[1] += 1
    chains = GuidedChains(target, shape, np.random.SeedSequence(0), 1)
    chains.sample(50)
    points, _, partners = chains.sample(200)
    sigma = target.parameters(points)[..., target.source.parameter_names.index("sigma"), None]
    shares = np.array([0.005, 0.025, 0.5, 0.975])
    by_chain = (len(y) * y.var() / sigma**2 > stats.chi2(2).isf(shares)).mean(axis=1)
    assert (np.abs(by_chain.mean(axis=0) - shares) < 4 * stats.sem(by_chain)).all()
    # A momentum that is kept must not reach the partners, which are independent draws of the guide.
    assert abs(stats.spearmanr(partners[:, 1:, 0].ravel(), partners[:, :-1, 0].ravel()).statistic) < 4 / sigma.size**0.5


def test_a_good_guides_partners_lie_near_the_points(mixed):
    points, diverging, partners = GuidedChains(*mixed, np.random.SeedSequence(0), 1).sample(10)
    assert not diverging.any()
    assert np.median(np.abs(points - partners) / points.std(axis=(0, 1)), axis=(0, 1)).max() < 0.3


@pytest.mark.parametrize("kind", ["shift", "narrow", "widen", "tail", "shift effects", "narrow effects"])
def test_a_guide_that_is_beyond_a_limit_is_failed(mixed, kind):
    target, shape = mixed[0], copy.deepcopy(mixed[1])
    assert not judged(target, shape).problems
    spoil(shape, kind, 2.0, LIMITS, np.random.default_rng(0))
    (problem,) = judged(target, shape).problems
    # A light tail makes the chains slow, and then they may only say that they could not verify it.
    assert "does not match" in problem or (kind == "tail" and "unverified" in problem)


def test_a_guide_whose_points_are_not_numbers_is_unverified(mixed):
    target, shape = mixed[0], copy.deepcopy(mixed[1])
    shape.flow.centre[0] = np.nan
    assert "unverified" in judged(target, shape).problems[0]


def test_the_chains_do_not_depend_on_the_cores(mixed, monkeypatch):
    monkeypatch.setattr("torchbayes.inference.svi.compiled_elbo._WORTH_A_THREAD", 1)
    one, two = (GuidedChains(*mixed, np.random.SeedSequence(0), cores).sample(2).points for cores in (1, 2))
    np.testing.assert_array_equal(one, two)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
@pytest.mark.parametrize("is_mended", [True, False])
def test_a_guide_that_the_chains_find_off_is_refined_and_judged_afresh(model, monkeypatch, is_mended):
    calls, refine = [], Fitting.refine

    def spoiling(target, shape, *, can_refine, **options):
        if not (calls and is_mended):
            spoil(shape, "shift", 2.0, LIMITS, np.random.default_rng(0))
        return Weighing(None)

    monkeypatch.setattr(verdict, "weigh_guide", spoiling)
    monkeypatch.setattr(Fitting, "refine", lambda fitting: calls.append(refine(fitting)))
    assert (model.fit_svi(**QUIET).diagnostics.ok, len(calls)) == (is_mended, 1 if is_mended else 2)


def test_chains_that_have_stalled_are_given_up_early(mixed, monkeypatch):
    stalled = Decision(150, False, least_error=0.0, is_final=False, problems=["Unverified."], in_doubt=None)
    monkeypatch.setattr(Evidence, "decide", lambda *_, **__: stalled)
    chains = GuidedChains(*mixed, np.random.SeedSequence(0), 1)
    monkeypatch.setattr(short_chains, "GuidedChains", lambda *_: chains)
    assert judged(*mixed).problems
    assert chains.num_gradients < chains.most_gradients / 3
