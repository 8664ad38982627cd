import datetime
import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from pandas.testing import assert_frame_equal
from scipy import stats

import torchbayes as tb
from tests.simulate import dataset, left_side
from torchbayes.families import FAMILIES, Family
from torchbayes.priors import parse_prior

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {"draws": 50, "seed": 2**80, "progress": False}


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(fit):
        fit.save(tmp_path / "fit.nc")
        return tb.load(tmp_path / "fit.nc")

    return save_and_load


@pytest.fixture(scope="module")
def model():
    formula = "rt ~ condition + scale(length) + (c_cond | subject) + (1 | item)"
    priors = {"b": "normal(0, 0.1)", "sd_item": dist.HalfNormal(0.3), "cor": "lkj(2)"}
    return tb.LognormalRegression(formula, tb.datasets.simulated_reading()[:96], priors=priors)


@pytest.fixture(scope="module")
def fit(model):
    return model.fit_nuts(chains=2, **QUICK)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "saved.nc")
    return tmp_path / "saved.nc"


def assert_same_fit(loaded, fit):
    assert_frame_equal(loaded.draws(), fit.draws(), check_exact=True)
    assert_frame_equal(loaded.summary(), fit.summary(), check_exact=True)
    assert (repr(loaded), loaded.settings, loaded.diagnostics) == (repr(fit), fit.settings, fit.diagnostics)
    assert_equal(loaded.sample_stats, dict(fit.sample_stats))
    assert [each.dtype for each in loaded.sample_stats.values()] == [x.dtype for x in fit.sample_stats.values()]
    assert_equal((loaded.elbo, loaded.diagnostics.log_ratios), (fit.elbo, fit.diagnostics.log_ratios))
    assert_array_equal(loaded.observed, fit.observed)
    assert_allclose(loaded.log_lik(), fit.log_lik(), rtol=1e-12)
    if fit.is_regression:
        assert_frame_equal(loaded.predict(seed=1), fit.predict(seed=1), rtol=1e-12)
        assert [(x.prior, x.is_default) for x in loaded.program.sites] == [
            (x.prior, x.is_default) for x in fit.program.sites
        ]


def edit_manifest(path, change):
    with h5netcdf.File(path, "r+") as file:
        manifest = json.loads(file.attrs["manifest"])
        change(manifest)
        file.attrs["manifest"] = json.dumps(manifest)


def test_a_nuts_fit_comes_back_whole_and_can_be_saved_again(fit, reloaded):
    assert fit.diagnostics.problems
    assert_same_fit(reloaded(reloaded(fit)), fit)


def test_svi_and_grid_fits_come_back_whole(reloaded):
    model = tb.LinearRegression("rt ~ 1", tb.datasets.simulated_reading())
    quick, grid = model.fit_svi(**QUICK), model.fit_grid(points=30, draws=50)
    assert_same_fit(reloaded(quick), quick)
    assert_same_fit(reloaded(grid), grid)
    assert_frame_equal(reloaded(grid).grid, grid.grid, check_exact=True)


def test_a_new_process_prints_and_predicts_the_same(fit, path):
    script = "import sys, torchbayes as tb; f = tb.load(sys.argv[1]); print(f, f.predict(seed=1).to_csv())"
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert result.stdout == f"{fit} {fit.predict(seed=1).to_csv()}\n"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, reloaded):
    data = dataset(family, 20).replace({"y": {0: "no", 1: "yes"}} if family == "bernoulli" else {"y": {}})
    model = tb.Regression(f"{left_side(family)} ~ x", data, family, priors={"b": "normal(0, 1)"})
    prior = model.sample_prior(draws=5, seed=1)
    assert_same_fit(reloaded(prior), prior)


def test_default_priors_are_those_that_were_saved(fit, path, monkeypatch):
    monkeypatch.setattr(Family, "scaled_prior", lambda *_, **__: parse_prior("normal(0, 99)"))
    assert_same_fit(tb.load(path), fit)


def test_dropped_rows_are_counted_without_another_warning(reloaded, recwarn):
    data = pd.DataFrame({"y": [1, np.nan, 3, 5]})
    prior = tb.LinearRegression("y ~ 1", data).sample_prior(draws=5)
    recwarn.pop(tb.DataWarning)
    encoder = reloaded(prior).program.encoder
    assert (encoder.dropped_rows, encoder.dropped_columns, recwarn.list) == (1, ("y",), [])


DAYS = pd.to_datetime(["2020-01-01", "2020-06-01", "2020-01-01", "2021-01-01"])
COLUMNS = {
    "unused categories": pd.Categorical(list("baba"), categories=list("zba")),
    "ordered numbers": pd.Categorical([3, 1, 2, 3], categories=[3, 2, 1, 0], ordered=True),
    "bins": pd.cut([1, 5, 9, 2], [0, 2.5, 6, 10]),
    "object booleans": pd.Series([True, False, True, False], dtype=object),
    "object numbers": pd.Series([1, 2.5, 2**70, Decimal("0.1")], dtype=object),
    "object text": pd.Series(["Größe", "日本", "", "a\0b"], dtype=object),
    "mixed": pd.Series([1, "1", "a", 1.0], dtype=object),
    "text": pd.Series(["NA", "nan", "<b>", "NA"]),
    "string": pd.array(list("abab"), dtype="string"),
    "Int64": pd.array([2**60 + 1, 2**60, 1, 1], dtype="Int64"),
    "Float32": pd.array([0.1, 0.2, 0.1, 0.3], dtype="Float32"),
    "boolean": pd.array([True, False, True, True], dtype="boolean"),
    "bool": [True, False, True, True],
    "float32": np.float32([0.1, 0.2, 0.1, 0.3]),
    "uint64": np.uint64([2**64 - 1, 2**64 - 2, 1, 1]),
    "datetime": DAYS.as_unit("s"),
    "zoned": DAYS.as_unit("ns").tz_localize("Europe/Helsinki"),
    "timedelta": DAYS - DAYS[0],
    "period": DAYS.to_period("Q"),
    "dates": DAYS.date,
    "times": [datetime.time(hour) for hour in (1, 2, 1, 3)],
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_any_type_of_column_and_of_index(column, reloaded):
    data = pd.DataFrame({"chain": [1.0, 2, 4, 3], "km/h": column}).set_index("km/h", drop=False)
    prior = tb.Regression("chain ~ (1 | `km/h`)", data).sample_prior(draws=3, seed=1)
    loaded = reloaded(prior)
    assert_frame_equal(loaded.program.encoder.data, data, check_exact=True)
    assert list(map(type, loaded.program.encoder.data["km/h"])) == list(map(type, data["km/h"]))
    assert_frame_equal(loaded.fitted(data), prior.fitted(), check_exact=True)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 2, -2, name=0),
        pd.Index(["a", None, "a", "b"]),
        pd.Index([(1, "a"), None, np.nan, b"x"], tupleize_cols=False, name=("a", 1)),
        pd.Index([1, None, 1, 2], dtype="Int64"),
        pd.Index([None] * 4, dtype="string"),
        pd.DatetimeIndex(["2020-01-01", None, "2020-01-01", "2020-01-02"]),
        pd.MultiIndex.from_arrays([["a", "a", None, "b"], DAYS, COLUMNS["bins"]], names=["y", None, "x/y"]),
        pd.MultiIndex.from_arrays([[1, 2, 3, 4]]),
    ],
)
def test_any_index(index, reloaded):
    data = pd.DataFrame({"y": [1.0, 2, 4, 3]}, index)
    assert_frame_equal(reloaded(tb.Regression("y ~ 1", data).sample_prior(draws=3)).program.encoder.data, data)


@pytest.mark.parametrize("dtype", ["double[pyarrow]", "int8[pyarrow]", "bool[pyarrow]", "large_string[pyarrow]"])
def test_arrow_columns(dtype, reloaded):
    pytest.importorskip("pyarrow")
    data = pd.DataFrame({"y": [1.0, 2, 4], "x": pd.Series([0, 1, 1], dtype="int8[pyarrow]").astype(dtype)})
    prior = tb.Regression("y ~ (1 | x)", data).sample_prior(draws=3)
    assert_frame_equal(reloaded(prior).program.encoder.data, data)


def test_a_pyro_fit_keeps_its_log_likelihood(reloaded):
    def normal_mean(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    fit = tb.PyroModel(normal_mean, (torch.tensor([1.0, 2, 4]),)).fit_nuts(chains=1, warmup=20, **QUICK)
    assert_same_fit(reloaded(reloaded(fit)), fit)


def test_large_strided_effects_are_not_copied_whole(tmp_path):
    data = pd.DataFrame({"y": np.arange(2000.0), "x": np.arange(2000) % 3, "g": np.arange(2000)})
    prior = tb.Regression("y ~ (x | g)", data).sample_prior(draws=1501, seed=1)
    effects = np.ascontiguousarray(prior.posterior.effects[0].swapaxes(-1, -2)).swapaxes(-1, -2)
    prior = replace(prior, posterior=replace(prior.posterior, effects=(effects,)))
    tracemalloc.start()
    prior.save(tmp_path / "large.nc")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < effects.nbytes / 4
    assert_array_equal(tb.load(tmp_path / "large.nc").posterior.effects[0], effects)


def test_xarray_reads_the_labelled_draws(fit, path):
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        assert_array_equal(tree["posterior/values"].sel(parameter="sigma").values.ravel(), fit.draws()["sigma"])
        assert tree["effects1/values"].coords["coefficient"].values.tolist() == ["Intercept", "c_cond"]


def test_a_failed_save_leaves_the_old_file_whole(fit, path):
    before = path.read_bytes()
    with pytest.raises(TypeError):
        replace(fit, settings={"seed": object()}).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_bad_paths(fit, tmp_path):
    with pytest.raises(tb.InputError, match=r"no folder .*absent"):
        fit.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(tb.InputError, match="is a folder"):
        fit.save(tmp_path)
    with pytest.raises(tb.FitFileError, match="no file"):
        tb.load(tmp_path / "absent.nc")


def test_a_fit_of_other_rows_than_the_data_is_not_saved(model, tmp_path):
    prior = tb.Regression.from_program(model.program.on_rows(np.arange(10))).sample_prior(draws=3)
    with pytest.raises(tb.InputError, match="other rows"):
        prior.save(tmp_path / "fit.nc")


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_file(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(tb.FitFileError, match="cut short"):
        tb.load(path)


def test_a_damaged_draw(fit, path):
    path.write_bytes(path.read_bytes().replace(fit.posterior.values[1, 7, 2].tobytes(), bytes(8)))
    with pytest.raises(tb.FitFileError, match="damaged"):
        tb.load(path)


def test_a_foreign_or_newer_file(path):
    with h5netcdf.File(path, "r+") as file:
        file.attrs["torchbayes_format"] = 3
    with pytest.raises(tb.FitFileError, match=r"newer.*Upgrade"):
        tb.load(path)
    xr.Dataset({"x": ("row", [1, 2])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(tb.FitFileError, match="not a torchbayes fit"):
        tb.load(path)


def test_a_formula_in_a_file_is_not_run(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    edit_manifest(path, lambda manifest: manifest["regression"].update(formula=["rt ~ open('made', 'w')"]))
    with pytest.raises(tb.FitFileError, match="open") as caught:
        tb.load(path)
    assert isinstance(caught.value.__cause__, tb.FormulaError)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["regression"]["names"]["group levels"][0].reverse(), "group levels"),
        (lambda saved: saved["regression"]["names"]["parameters"].pop(), "parameters"),
        (
            lambda saved: saved["regression"]["data"]["columns"]["condition"]["cells"].reverse(),
            "design matrix",
        ),
        (lambda saved: saved["effects"].reverse(), "draws"),
        (lambda saved: saved.pop("method"), "damaged"),
    ],
)
def test_a_file_that_does_not_rebuild_its_model(path, change, message):
    edit_manifest(path, change)
    with pytest.raises(tb.FitFileError, match=message):
        tb.load(path)


def test_a_regression_of_format_1_still_opens():
    fit = tb.load(FIXTURES / "format1_regression.nc")
    expected = json.loads((FIXTURES / "format1.json").read_text())["regression"]
    assert fit.draws().iloc[-1].to_dict() == expected["last_draw"]
    assert {site.name: str(site.prior) for site in fit.program.sites} == expected["priors"]
    assert (fit.settings["seed"], fit.program.encoder.dropped_rows) == (2**70, 1)
    assert_allclose(fit.fitted()["mean"], expected["fitted"], rtol=1e-10)
    assert_allclose(fit.log_lik().mean(axis=0), expected["log_lik"], rtol=1e-10)
    assert "Group-level effects of subject (4 levels)" in repr(fit)
    # The mean length has a scaled value of zero.
    length = fit.program.encoder.data["length"].mean()
    new = pd.DataFrame({"condition": ["easy"], "length": length, "c_cond": 0, "subject": expected["subject"]})
    draws = fit.draws()
    mu = draws["b_Intercept"] + draws["b_conditioneasy"] + draws[f"r_subject[{expected['subject']},Intercept]"]
    assert_allclose(fit.fitted(new, summary=False)[:, 0], np.exp(mu + draws["sigma"] ** 2 / 2))


def test_a_pyro_fit_of_format_1_still_opens():
    fit = tb.load(FIXTURES / "format1_pyro.nc")
    expected = json.loads((FIXTURES / "format1.json").read_text())["pyro"]
    assert fit.draws().iloc[-1].to_dict() == expected["last_draw"]
    assert (fit.method, fit.elbo[-1], fit.observed.tolist()) == ("svi", expected["elbo"], [1, 2, 4])
    assert_allclose(fit.log_lik(), stats.norm.logpdf([1, 2, 4], fit.draws()[["mean"]]))
