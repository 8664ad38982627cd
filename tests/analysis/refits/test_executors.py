import multiprocessing
import pickle
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import torchbayes as tb
from torchbayes.families import FAMILIES, get_family

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
QUICK = {"seed": 2**70, "progress": False, "chains": 2, "draws": 50}
ANALYSES = [tb.kfold, tb.calibrate, partial(tb.prior_sensitivity, priors={"b": "flat"})]


@pytest.fixture(scope="module")
def model(data):
    return tb.LogisticRegression("I(y > 1.5) ~ x + (1 | g)", data, priors={"b": "normal(0, 1)"})


def analyse(model, executor):
    return {
        "kfold": pd.DataFrame(tb.kfold(model, k=3, group="g", executor=executor, **QUICK).pointwise),
        "priors": tb.prior_sensitivity(model, {"b": "normal(0, 2)"}, executor=executor, **QUICK).table,
        "ranks": tb.calibrate(model, simulations=3, executor=executor, **QUICK).ranks,
    }


@pytest.fixture
def busy_thread_pool():
    """Once torch has used several threads, a forked process that does so hangs."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1_000_000).exp()
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def serial(model):
    return analyse(model, None)


def assert_same(results, serial):
    for name, result in results.items():
        assert_frame_equal(result, serial[name], check_exact=True)


def test_threads_give_the_serial_results_and_leave_torch_as_it_was(model, serial, busy_thread_pool):
    with ThreadPoolExecutor(3) as threads:
        assert_same(analyse(model, threads), serial)
    with ThreadPoolExecutor(1) as fresh:
        assert (torch.get_num_threads(), fresh.submit(torch.get_num_threads).result()) == (2, 2)


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_processes_give_the_serial_results(model, serial, start, busy_thread_pool):
    if start not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {start}")
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as processes:
        assert_same(analyse(model, processes), serial)


def test_a_dask_cluster_gives_the_serial_results(model, serial):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_same(analyse(model, client.get_executor()), serial)


@pytest.mark.parametrize("threads", [0, 2])
def test_poor_refits_are_counted_and_warned_of_once(model, threads):
    with ThreadPoolExecutor(2) as pool, pytest.warns(tb.DiagnosticWarning) as caught:
        result = tb.kfold(model, k=3, executor=pool if threads else None, **QUICK)
    assert list(result.problems) == ["fold 0", "fold 1", "fold 2"]
    assert [(each.filename, str(each.message)[:13]) for each in caught] == [(__file__, "3 of 3 refits")]


def test_a_pool_that_breaks_keeps_what_it_had_done(model):
    class Breaking(ThreadPoolExecutor):
        count = 0

        def submit(self, *args):
            self.count += 1
            if self.count == 1:
                return super().submit(*args)
            if self.count == 3:
                raise BrokenExecutor("no workers")
            lost = Future()
            lost.set_exception(BrokenExecutor("a worker died"))
            return lost

    with Breaking() as pool:
        result = tb.kfold(model, k=3, executor=pool, **QUICK)
    assert result.failures == {
        "fold 1": "BrokenExecutor: a worker died",
        "fold 2": "BrokenExecutor: no workers",
    }
    kept = result.folds == 0
    assert_array_equal(result.pointwise[kept], tb.kfold(model, k=3, **QUICK).pointwise[kept])


def test_one_progress_bar_counts_the_refits(model, capsys):
    tb.kfold(model, k=2, **QUICK | {"progress": True})
    shown = capsys.readouterr().err
    assert "2/2" in shown
    assert "NUTS" not in shown


@pytest.mark.parametrize("analysis", ANALYSES)
def test_pyro_code_is_never_refitted_as_a_formula(data, analysis):
    class Penalised(tb.LinearRegression):
        def pyro_model(self):
            super().pyro_model()
            pyro.factor("penalty", torch.tensor(-1.0))

    for model in (Penalised("y ~ x", data), tb.PyroModel(print)):
        with pytest.raises(tb.InputError, match="Pyro code"):
            analysis(model)


@pytest.mark.parametrize(
    "kind",
    [
        tb.Regression,
        tb.LinearRegression,
        tb.LognormalRegression,
        tb.LogisticRegression,
        tb.MixedEffectsRegression,
    ],
)
def test_every_class_of_regression_pickles(data, kind):
    response = "I(y > 1)" if kind is tb.LogisticRegression else "x"
    model = kind(f"{response} ~ (1 | g)", data)
    pyro.poutine.trace(model.pyro_model).get_trace()
    restored = pickle.loads(pickle.dumps(model))
    assert (type(restored), repr(restored), restored.is_overridden) == (kind, repr(model), False)
    assert_frame_equal(*(each.sample_prior(draws=3, seed=1).fitted() for each in (restored, model)))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_and_link_pickles(name):
    for link in get_family(name).links:
        assert pickle.loads(pickle.dumps(get_family(name, link))) == get_family(name, link)


def test_a_pyro_model_pickles():
    model = tb.PyroModel(pyro.sample, ("x", dist.Normal(0.0, 1.0)), {"obs": torch.tensor(2.0)})
    assert pyro.poutine.trace(pickle.loads(pickle.dumps(model)).pyro_model)() == 2
