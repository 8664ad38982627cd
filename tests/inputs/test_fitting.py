"""Fitting, comparing and saving, in the company of the caller's own code."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import torchbayes as tb
from tests.inputs.checks import both_methods, fit_by, no_stray_warnings
from tests.simulate import dataset
from torchbayes.interface.base import no_diagnostic_warnings

pytestmark = no_stray_warnings

FORMULA = "y ~ x + (1 | g)"


@pytest.fixture(scope="module")
def model():
    return tb.Regression(FORMULA, dataset(), priors={"b": "normal(0, 1)", "sd": "normal(0, 0.5)"})


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_the_seed_alone_decides_the_draws(family):
    model = tb.Regression(FORMULA, dataset(family), family)
    first, *others = (fit_by(model, cores=cores).draws() for cores in (1, 2, 3, 16))
    for other in others:
        assert_frame_equal(first, other, check_exact=True)
    chains = np.vstack([first["b_x"].unstack(), fit_by(model, seed=2).draws()["b_x"].unstack()])
    assert np.abs(np.corrcoef(chains) - np.eye(8)).max() < 0.25


@both_methods
def test_an_unseeded_fit_is_new_and_notes_its_seed(model, method):
    first, second = (fit_by(model.update(formula="y ~ x", priors={}), method, seed=None) for _ in range(2))
    again = fit_by(model.update(formula="y ~ x", priors={}), method, seed=first.settings["seed"])
    assert first.draws().equals(again.draws())
    assert not first.draws().equals(second.draws())


def global_state():
    return (
        torch.get_rng_state().tolist(),
        repr(np.random.get_state()[1].tolist()) + str(np.random.get_state()[2:]),  # noqa: NPY002
        random.getstate(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        np.geterr(),
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
        pyro.distributions.is_validation_enabled(),
        pyro.infer.is_validation_enabled(),
        torch.distributions.Distribution._validate_args,
    )


def coin():
    chance = pyro.sample("chance", pyro.distributions.Beta(2.0, 2.0))
    with pyro.plate("tosses", 8):
        pyro.sample("heads", pyro.distributions.Bernoulli(chance), obs=torch.arange(8.0) % 2)


@pytest.mark.parametrize("validation", [True, False])
def test_the_callers_global_state_is_untouched(model, validation):
    with pyro.get_param_store().scope(), pyro.validation_enabled(validation), no_diagnostic_warnings():
        pyro.param("loc", torch.tensor(3.0))
        before = global_state()
        for fit in (
            fit_by(model, seed=None),
            fit_by(model, "svi", seed=None),
            fit_by(model, "svi", guide=pyro.infer.autoguide.AutoNormal, max_steps=5, draws=50),
            fit_by(tb.PyroModel(coin), draws=20, warmup=20),
            model.sample_prior(),
        ):
            fit.predict(draws=10)
            fit.log_lik()
        assert global_state() == before


def test_an_svi_fit_outlives_the_next(model):
    def guide_draw():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return pyro.poutine.trace(first.guide).get_trace().nodes["b_x"]["value"].item()

    first = fit_by(model, "svi")
    before = guide_draw(), first.predict(seed=1)
    fit_by(model.update(data=dataset().eval("y = 50 - 9 * x + y"), priors={}), "svi")
    assert guide_draw() == before[0]
    assert_frame_equal(first.predict(seed=1), before[1])


def test_fits_in_threads_are_as_if_alone(model):
    other = tb.LogisticRegression("y ~ x", dataset("bernoulli"))
    jobs = [(model, "svi"), (other, "svi"), (model, "nuts"), (other, "nuts"), (model, "svi")]
    alone = [fit_by(*job).draws() for job in jobs]
    with ThreadPoolExecutor(3) as pool:
        for together, expected in zip(pool.map(lambda job: fit_by(*job), jobs), alone, strict=True):
            assert_frame_equal(together.draws(), expected)


@pytest.mark.parametrize("options", [{"max_steps": 1}, {"guide": "meanfield"}])
def test_svi_that_is_cut_short_or_fits_badly_says_so(options):
    model = tb.Regression("y ~ x + z", dataset().eval("z = x + 0.2 * z"))
    with pytest.warns(tb.DiagnosticWarning):
        fit = fit_by(model, "svi", **options)
    assert not fit.diagnostics.ok
    assert fit.diagnostics.problems[0] in str(fit)
    assert not tb.compare_fits(fit, fit_by(model)).agrees


ENDLESS_FITS = """
import signal
import threading

import torchbayes as tb
from tests.simulate import dataset

signal.signal(signal.SIGINT, signal.default_int_handler)
model = tb.Regression("y ~ x + (1 | g)", dataset("bernoulli", 20_000), "bernoulli")
model.fit_nuts(draws=5, warmup=5, progress=False)
threading.Timer(1, print, ["sampling"], {"flush": True}).start()
try:
    model.fit_nuts(warmup=1_000_000, cores=2, progress=False)
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_stops_every_chain():
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", ENDLESS_FITS], stdout=subprocess.PIPE, cwd=root) as child:
        try:
            assert child.stdout.readline() == b"sampling\n"
            child.send_signal(signal.SIGINT)
            # The chains have far longer than this to run, and the process cannot end before they do.
            assert child.communicate(timeout=60)[0] == b"stopped\n"
        finally:
            child.kill()
    assert child.returncode == 0


UNGUARDED_SCRIPT = """
import os
import sys

package, saved = sys.argv[1:]


def refuse_writes(event, arguments):
    # Unlike the permissions of files, this binds the superuser too.
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(arguments[0]).startswith(package):
        raise PermissionError(arguments[0])


sys.addaudithook(refuse_writes)

import torchbayes as tb

loaded = tb.load(saved)
again = tb.Regression.from_program(loaded.program).fit_nuts(seed=1, cores=2)
for table in (again.draws(), loaded.draws(), loaded.summary(), loaded.predict(seed=1)):
    print(table.sum().sum())
"""


def test_a_script_with_no_main_guard_loads_and_fits_from_a_read_only_install(model, tmp_path):
    fit, package = fit_by(model), Path(tb.__file__).parent
    fit.save(tmp_path / "fit.nc")
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "script.py", package, "fit.nc"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    expected = [table.sum().sum() for table in (fit.draws(), fit.draws(), fit.summary(), fit.predict(seed=1))]
    assert list(map(float, result.stdout.split())) == pytest.approx(expected, rel=1e-12)
    assert not list(package.rglob("*.nbi")), "compiled code belongs in the user's cache"


def test_loo_compares_only_the_same_response():
    data = dataset("lognormal")
    fit = fit_by(tb.LognormalRegression("y ~ x", data))
    logged = fit_by(tb.LinearRegression("log(y) ~ x", data))
    for other in (logged, fit_by(tb.LognormalRegression("y ~ x", data.iloc[1:]))):
        with pytest.raises(tb.InputError, match="'other'"):
            tb.loo_compare({"fit": fit, "other": other})
    y, sigma = data["y"].to_numpy(), fit.draws()[["sigma"]].to_numpy()
    of_logs = stats.norm.logpdf(np.log(y), fit.fitted(summary=False, scale="linear"), sigma)
    assert_allclose(fit.log_lik(), of_logs - np.log(y), atol=1e-12)


@pytest.mark.parametrize(
    ("family", "half_width"),
    [
        ("gaussian", lambda y: 0.1 * y.std()),
        ("lognormal", lambda y: 0.1 * np.log(y).std()),
        ("bernoulli", lambda y: 0.1 * np.pi / np.sqrt(3)),
    ],
)
def test_the_default_rope(family, half_width):
    data = dataset(family)
    row = tb.equivalence_test(fit_by(tb.Regression("y ~ x", data, family))).loc["b_x"]
    assert -row["rope_lower"] == row["rope_upper"] == pytest.approx(half_width(data["y"]))


def test_a_failed_save_keeps_the_old_file_and_a_cut_file_is_an_error(model, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    path, fit = tmp_path / "fit.nc", fit_by(model)
    fit.save(path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full_disk)
        with pytest.raises((OSError, tb.InputError), match="No space left"):
            fit_by(model, seed=2).save(path)
    assert_frame_equal(tb.load(path).draws(), fit.draws())
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(tb.FitFileError):
        tb.load(path)


def test_levels_stay_text_in_pages_tables_and_plots():
    data = dataset().replace({"f": {"a": "(base)", "b": "<script>", "c": "a_b & 5%"}})
    fit = fit_by(tb.Regression("y ~ f", data))
    table = tb.table({"model": fit})
    for page in (fit._repr_html_(), table.to_html()):
        assert "<script>" not in page
        assert "b_f&lt;script&gt;" in page
    assert r"a\_b \& 5\%" in table.to_latex()
    labels = [label.get_text() for label in tb.plots.intervals(fit).axes[0].get_yticklabels()]
    assert {"b_f<script>", "b_fa_b & 5%"} <= set(labels)
