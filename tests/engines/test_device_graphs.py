"""What a GPU would be given to capture: its graphs have no constant work, no copy from the host, and no wait."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import torchbayes as tb
from tests.engines.test_graph_distributions import model_of
from tests.interface.test_devices import META, OnlyOn
from tests.interface.test_pyro_idioms import Layer, X, Y, linear, mixture, with_gaps
from tests.simulate import dataset
from torchbayes.engines.torch import capture
from torchbayes.engines.torch.capture import DeviceReplay
from torchbayes.engines.torch.graphs import trace
from torchbayes.engines.torch.traced import TorchDensity
from torchbayes.inference.nuts.device_kernel import DeviceKernel
from torchbayes.inference.nuts.device_run import DeviceRun
from torchbayes.inference.svi import captured, fitting, verdict
from torchbayes.inference.svi.built_in import build_guide
from torchbayes.inference.svi.captured import CapturedLoss
from torchbayes.inference.svi.fit import run_svi
from torchbayes.inference.svi.forms import PyroForm
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro

pytestmark = pytest.mark.filterwarnings("error::torchbayes.TorchbayesWarning")
WAITS = ("_local_scalar_dense", "nonzero", "_linalg_check_errors", "masked_select", "lift_fresh")


def grouped():
    effects = pyro.sample("effects", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    covariance = torch.eye(3) + pyro.sample("r", dist.HalfNormal(1.0))
    pyro.sample("more", dist.MultivariateNormal(effects, covariance), obs=Y[:3])
    means = effects[torch.tensor([0, 2, -1, 1, 0, 0])]
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(means[Y > 1], 1.0), obs=Y[Y > 1])


MODULE = Layer()
MODELS = {
    "closure": lambda: linear(X, Y.numpy()),
    "module": lambda: MODULE(Y),
    "grouped": grouped,
    "enumerated": lambda: mixture(Y),
    "obs_mask": lambda: with_gaps(torch.tensor([1.0, np.nan])),
    **{name: model_of("Normal", name, 4) for name in ("OrderedLogistic", "Multinomial")},
}


@pytest.mark.parametrize("name", list(MODELS)[2:])
def test_the_graph_never_waits_and_is_right(name):
    density = TorchDensity(program := PyroProgram(MODELS[name]), None, program.size)
    example, points = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 3, program.size)))
    with isolated_pyro():
        graph = trace(density.evaluate, example)
    torch.testing.assert_close(DeviceReplay(graph, example)(points), density.evaluate(points))
    for node in graph.graph.find_nodes(op="get_attr"):
        is_mask = getattr(graph, node.target).dtype == torch.bool
        assert not (is_mask and any("index" in str(user.target) for user in node.users))
    for node in (node for node in graph.graph.nodes if node.op == "call_function"):
        assert not any(each in str(node.target) for each in WAITS)
        assert any(each.op != "get_attr" for each in node.all_input_nodes), f"{node} is constant"
        assert not ("index_put" in str(node.target) and node.args[3:] == (True,) and name == "grouped")


def test_a_failed_compile_leaves_the_graph(monkeypatch):
    def fail(*arguments, **options):
        raise ImportError("no compiler")

    monkeypatch.setattr(torch, "compile", fail)
    monkeypatch.setattr(capture, "_PATIENCE", 0)
    replay = DeviceReplay(trace(torch.exp, torch.zeros(2)), torch.zeros(2))
    with pytest.warns(tb.TorchbayesWarning, match="not fused.*no compiler"):
        torch.testing.assert_close(replay(torch.ones(2)), torch.ones(2).exp())
    torch.testing.assert_close(replay(-torch.ones(2)), (-torch.ones(2)).exp())


def test_a_graph_is_fused_once_and_only_after_it_has_run_for_long(monkeypatch):
    compiled, compile_ = [], torch.compile

    def compile_to_another(graph, **options):
        compiled.append(graph)
        return compile_(trace(torch.neg, torch.zeros(1)), backend="eager")

    monkeypatch.setattr(torch, "compile", compile_to_another)
    monkeypatch.setattr(capture, "_seconds", lambda *arguments: capture._COMPILING_SECONDS)
    replay = DeviceReplay(trace(torch.abs, torch.zeros(1)), torch.zeros(1))
    assert [replay(torch.ones(1)).item() for _ in range(6)] == [1, 1, 1, -1, -1, -1]
    assert len(compiled) == 1


def density_on_meta(name):
    if name == "regression":
        program = tb.Regression("y ~ x + (1 | n)", dataset("poisson"), "poisson").program
        return RegressionTarget(program, "torch", META).density
    program = PyroProgram(MODELS[name], META)
    return TorchDensity(program, None, program.size)


@pytest.mark.parametrize("name", ["regression", "closure", "module"])
def test_a_sampling_step_stays_on_its_device(name):
    """A `meta` tensor has no values, so reading one is an error."""
    density = density_on_meta(name)
    run = DeviceRun(density, DeviceKernel((3, density.size), 2, 4, 5, name != "module", META), None)
    run.step()
    assert isinstance(density._traced, DeviceReplay)
    with OnlyOn(META, strictly=True) as watcher:
        run.step()
    assert watcher.count > 100


def test_a_step_of_svi_stays_on_its_device(monkeypatch):
    monkeypatch.setattr(captured, "_CALLS_BEFORE_TRACING", 0)
    target = RegressionTarget(tb.Regression("y ~ x", dataset()).program, "torch", META)
    with isolated_pyro():
        form = PyroForm(target, guide := build_guide(target, "auto")[0])
        loss, noise = CapturedLoss(form.particles, form.model), torch.zeros(4, guide.size, device=META).double()
        loss(noise, [guide.flow.location])
        with OnlyOn(META, strictly=True):
            assert loss(noise, [guide.flow.location]).shape == (1 + len(guide.flow.location),)


@pytest.mark.parametrize(
    "model",
    [lambda: tb.Regression("y ~ x + (1 | g)", dataset("poisson"), "poisson"), lambda: tb.PyroModel(linear, (X, Y))],
)
def test_the_captured_step_of_svi_climbs_as_pyros_does(model, monkeypatch):
    monkeypatch.setattr(captured, "_CALLS_BEFORE_TRACING", 2)
    monkeypatch.setattr(verdict, "judge", lambda *arguments, **options: [])
    request, climbs = fitting.SviRequest(100, "auto", max_steps=12, batch_size=None, cores=1, progress=False), []
    for host in ("cpu", None):
        monkeypatch.setattr(fitting, "_HOST", host)
        target = model()._target("torch", torch.device("cpu"))
        monkeypatch.setattr(target, "at_modes", lambda size, target=target: [target])
        climbs.append(run_svi(target, request, np.random.SeedSequence(1))[2])
    np.testing.assert_allclose(climbs[1], climbs[0], rtol=1e-7)
