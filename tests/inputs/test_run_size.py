import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import torchbayes as tb
from torchbayes.inference import run_size

ROWS = pd.DataFrame({"y": np.arange(4000) % 7, "g": np.arange(4000) // 2})


@pytest.fixture
def no_fitting(monkeypatch):
    """A refusal must come before the pilot fit."""
    monkeypatch.setattr(tb.Regression, "_target", lambda *arguments: pytest.fail("The run was started."))


def with_memory(monkeypatch, count):
    monkeypatch.setattr(run_size, "memory_limit", lambda: count)


@pytest.mark.usefixtures("no_fitting")
@pytest.mark.parametrize("count", [10**8, 10**30, np.int64(2**62)])
@pytest.mark.parametrize(
    ("method", "option"),
    [
        *(("fit_nuts", option) for option in ("draws", "warmup", "chains")),
        *((method, "draws") for method in ("fit_svi", "fit_grid", "sample_prior")),
    ],
)
def test_absurd_counts(method, option, count):
    with pytest.raises(tb.InputError, match=rf"{option}.*(at most|limit of) \d+,000"):
        getattr(tb.Regression("y ~ 1", ROWS), method)(**{option: count})


@pytest.mark.usefixtures("no_fitting")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("method", "options", "advice"),
    [
        ("fit_nuts", {"draws": 10**6}, "draws"),
        ("fit_nuts", {"chains": 15_000, "draws": 1}, "chains"),
        ("fit_nuts", {"warmup": 10**7, "draws": 2000}, "warmup"),
        ("fit_svi", {"draws": 10**6}, "draws"),
        ("sample_prior", {"draws": 10**6}, "draws"),
    ],
)
def test_more_effects_than_memory(monkeypatch, family, method, options, advice):
    with_memory(monkeypatch, 8e9)
    with pytest.raises(tb.InputError, match=rf"2,000 group effects, and there are 8.0 GB of memory. Lower {advice}"):
        getattr(tb.Regression("y ~ (1 | g)", ROWS, family=family), method)(**options)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
def test_a_usual_run_is_not_refused_for_effects_that_it_need_not_hold(monkeypatch):
    with_memory(monkeypatch, 3e7)
    assert tb.Regression("y ~ (1 | g)", ROWS).fit_nuts(seed=1, progress=False).num_draws == 4000
    with pytest.raises(tb.InputError, match="group effects"):
        tb.Regression("y ~ (1 | g)", ROWS, family="poisson").fit_nuts()


@pytest.mark.parametrize("method", ["fit_nuts", "fit_svi"])
def test_a_large_pyro_model(monkeypatch, method):
    with_memory(monkeypatch, 8e9)
    model = tb.PyroModel(lambda: pyro.sample("w", dist.Normal(0.0, 1.0).expand([2000]).to_event(1)))
    with pytest.raises(tb.InputError, match="2,000 parameters"):
        getattr(model, method)(draws=10**6)


@pytest.mark.parametrize(
    ("line", "limited"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, limited):
    (tmp_path / limited).parent.mkdir(parents=True)
    for name, text in {"groups": f"3:cpu:/\n{line}\n", "memory.max": "max\n", limited: "1000\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(run_size, "_MEMBERSHIP", tmp_path / "groups")
    monkeypatch.setattr(run_size, "_CONTROL_GROUPS", tmp_path)
    assert run_size.memory_limit() == 1000
