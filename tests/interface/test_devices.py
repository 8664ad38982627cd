"""Nothing is made on the wrong device, which the `meta` device shows without a GPU; and the GPU itself."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchbayes as tb
from tests.simulate import KINDS_OF_FAMILY, assert_same_posterior, chains_of, dataset, left_side
from torchbayes.engines.torch import capture
from torchbayes.inference.svi import captured, fitting
from torchbayes.inference.svi.built_in import GUIDES, build_guide
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.fit import run_svi
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model.pyro_state import isolated_pyro

META = torch.device("meta")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
CASES = [
    *((family, f"{left_side(family)} ~ x + (x | g) + (1 | h)") for family in KINDS_OF_FAMILY),
    ("gaussian", ["y | weights(w) + cens(c) ~ f + offset(z) + (x + z | g)", "sigma ~ x + (1 | h)"]),
    ("gamma", "y | cens(c) ~ x"),
]


class OnlyOn(TorchDispatchMode):
    """Fails on any operation that mixes devices. Torch itself lets some pass, such as an index on the CPU."""

    def __init__(self, device, *, strictly=False):
        """`strictly`, no tensor at all may be made elsewhere."""
        super().__init__()
        self.device, self.strictly, self.count = device, strictly, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()]
        if any(each.device == self.device for each in tensors):
            self.count += 1
            assert all(each.device == self.device for each in tensors), f"{function} mixes devices"
        result = function(*args, **(kwargs or {}))
        made = {leaf.device for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
        assert not self.strictly or made <= {self.device}, f"{function} makes a tensor on another device"
        return result


def test_the_check_catches_a_stray_tensor():
    with OnlyOn(META), pytest.raises(AssertionError, match="mixes devices"):
        torch.zeros(3, device=META)[torch.tensor([0, 1])]


@pytest.mark.parametrize(("family", "formula"), CASES)
def test_the_density_stays_on_its_device(family, formula):
    assert_density_stays(RegressionTarget(tb.Regression(formula, dataset(family), family).program, "torch", META))


def test_level_weights_and_mapped_correlations_stay_on_their_device():
    data = dataset(rows=4000).assign(many=np.arange(4000) % 400)
    formulas = ["y ~ x + (z + x | p | many)", "sigma ~ (1 | p | many)"]
    data["y"] += np.random.default_rng(0).normal(size=400)[data["many"]]
    target = RegressionTarget(tb.Regression(formulas, data).program, "torch", META)
    assert target.structure.coordinates.correlations
    assert target.structure.stages[-1].weights
    assert_density_stays(target)


def assert_density_stays(target):
    points = torch.zeros(2, target.density.size, dtype=torch.float64, device=META)
    assert target.pyro.can_batch
    with OnlyOn(META) as watcher:
        assert target.density.evaluate(points).device == META
    assert watcher.count > 20


@pytest.mark.parametrize("kind", GUIDES)
@pytest.mark.parametrize("groups", ["(x | g) + (1 | h)", "(x | g:h) + (1 | n:k)"], ids=["joint", "low rank"])
def test_the_guide_stays_on_its_device(kind, groups):
    target = RegressionTarget(tb.Regression(f"y ~ x + {groups}", dataset()).program, "torch", META)
    with isolated_pyro():
        guide, _ = build_guide(target, kind)
        poutine.trace(guide)()  # Its sites are found in the first call.
        with OnlyOn(META):
            nodes = poutine.trace(guide).get_trace().nodes
    assert {site["value"].device for site in nodes.values() if site["type"] == "sample"} == {META}


@pytest.fixture(scope="module")
def many_groups():
    data = dataset("poisson", 3000).assign(many=np.arange(3000) % 600)
    return tb.Regression("y ~ x + (x | many)", data, "poisson").program


def test_a_guides_corrections_stay_on_its_device(many_groups):
    with isolated_pyro():
        guide, _ = build_guide(RegressionTarget(many_groups, "torch", META), "auto")
        assert guide.shape.corrections
        with OnlyOn(META):
            assert {value.device for value in poutine.trace(guide)().values()} == {META}


def test_the_route_of_svi_on_a_gpu_ends_where_the_compiled_one_does(many_groups, monkeypatch):
    monkeypatch.setattr(CompiledParticles, "precision", np.float64)
    request = fitting.SviRequest(1000, "auto", max_steps=None, batch_size=1000, cores=1, progress=False)
    compiled, on_torch = (
        run_svi(RegressionTarget(many_groups, engine, torch.device("cpu")), request, np.random.SeedSequence(1))
        for engine in ("compiled", "torch")
    )
    assert on_torch[2][-1] == pytest.approx(compiled[2][-1], abs=1e-6)
    first, second = compiled[0].values[0], on_torch[0].values[0]
    assert (np.abs(first.mean(0) - second.mean(0)) < 4 * first.std(0) * np.sqrt(2 / 1000)).all()


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
@pytest.mark.parametrize("method", ["fit_nuts", "fit_svi"])
def test_an_absent_device_is_an_error(device, method):
    with pytest.raises(tb.InputError, match=device):
        getattr(tb.LinearRegression("y ~ x", dataset()), method)(device=device)


@needs_gpu
@pytest.mark.parametrize(("family", "formula"), CASES)
def test_the_gpu_density_is_the_compiled_one(family, formula):
    target = RegressionTarget(tb.Regression(formula, dataset(family), family).program, "torch", torch.device("cuda"))
    for seed in range(2):
        points = target.geometry.unwhiten(np.random.default_rng(seed).normal(size=(5, target.density.size)))
        for found, expected in zip(target.density(points), target.pilot.density(points), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


@needs_gpu
@pytest.mark.filterwarnings("error:.*Torch said:torchbayes.TorchbayesWarning")
@pytest.mark.parametrize("is_fused", [False, True])
def test_nuts_and_svi_on_the_gpu_agree_with_the_cpu(is_fused, monkeypatch):
    if is_fused:
        monkeypatch.setattr(capture, "_PATIENCE", 0.001)  # In the middle of the warm-up.
    else:
        monkeypatch.setattr(captured, "_CALLS_BEFORE_TRACING", 2)
    model = tb.LogisticRegression("y ~ x + (1 | g)", dataset("bernoulli", 600, group_sd=1))
    state = torch.cuda.get_rng_state()
    on_cpu = model.fit_nuts(seed=1, progress=False)
    on_gpu = model.fit_nuts(chains=32, draws=300, device="cuda", seed=1, progress=False)
    assert on_gpu.settings["engine"] == "torch"
    for name in ["b_Intercept", "b_x", "sd_g__Intercept", "r_g[3,Intercept]"]:
        assert_same_posterior(chains_of(on_cpu, name), chains_of(on_gpu, name))
    quick = model.fit_svi(device="cuda", batch_size=200 if is_fused else None, seed=1, progress=False)
    assert quick.diagnostics.ok
    assert tb.compare_fits(quick, on_cpu).agrees
    assert torch.equal(state, torch.cuda.get_rng_state())


@needs_gpu
@pytest.mark.filterwarnings("error:.*Torch said:torchbayes.TorchbayesWarning")
@pytest.mark.parametrize("name", ["closure", "module", "enumerated", "obs_mask", "grouped", "OrderedLogistic"])
def test_pyros_idioms_are_captured_on_the_gpu(name):
    """A step that could not be captured would warn."""
    from tests.engines.test_device_graphs import MODELS

    model = tb.PyroModel(MODELS[name])
    on_cpu, on_gpu = (
        model.fit_nuts(chains=16, draws=400, device=each, seed=1, progress=False) for each in ("cpu", "cuda")
    )
    for parameter in on_cpu.posterior.names[:2]:
        assert_same_posterior(chains_of(on_cpu, parameter), chains_of(on_gpu, parameter))


@needs_gpu
def test_a_pyro_model_runs_on_the_gpu():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    wrapped = tb.PyroModel(model, (torch.tensor([1.0, 2.0, 3.0]),))
    options = {"device": "cuda", "seed": 1, "progress": False}
    for fit in (
        wrapped.fit_nuts(**options),
        wrapped.fit_svi(**options),
        wrapped.fit_svi(guide=AutoNormal, **options),
    ):
        assert fit.summary().loc["mean", ["mean", "sd"]].tolist() == pytest.approx([1.5, 0.5], abs=0.06)
        assert fit.log_lik().shape == fit.predict(summary=False).shape == (4000, 3)
