"""A saved fit keeps the priors and the coding that it was made with, whatever today's rules would give."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import torchbayes as tb
from torchbayes.readers import read_table

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DataWarning", "ignore::torchbayes.DiagnosticWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
# What the first release made of each of its files.
RELEASED = json.loads((FIXTURES / "format1_changed.json").read_text())


def model_of(fit):
    return tb.Regression.from_program(fit.program)


def saved_again(fit, folder):
    fit.save(folder / "again.nc")
    return tb.load(folder / "again.nc")


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_has_the_priors_coding_and_predictions_that_it_had(name, tmp_path):
    expected, loaded = RELEASED[name], tb.load(FIXTURES / f"format1_{name}.nc")
    for fit in loaded, saved_again(loaded, tmp_path), pickle.loads(pickle.dumps(loaded)):
        assert model_of(fit).prior_summary().to_dict("index") == expected["priors"]
        assert list(fit.program.design.response.levels) == expected["categories"]
        linear = fit.fitted(pd.DataFrame(expected["new"]), scale="linear", summary=False)
        assert_allclose(linear[-1], expected["linear"], rtol=1e-10)
        assert_allclose(fit.log_lik()[-1, :3], expected["log_lik"], rtol=1e-10)


def test_an_update_of_a_released_model_is_a_new_model_under_todays_rules():
    old = model_of(tb.load(FIXTURES / "format1_priors.nc"))
    changed = old.update().prior_summary()["prior"].compare(old.prior_summary()["prior"]).index
    assert set(changed) == {"beta", "sd_g__sigma_Intercept", "sd_g__sigma_x", "cor_g__sigma_Intercept__sigma_x"}


@pytest.fixture(scope="module")
def model():
    """With dropped rows that a summary counts, stored contrasts, and a widened prior."""
    rng = np.random.default_rng(0)
    data = read_table(FIXTURES / "contrasts.rds").iloc[np.arange(30) % 6].reset_index(drop=True)
    data = data.assign(x=np.r_[rng.normal(size=28), 8, 9], id=2**60 + np.arange(30) % 5)
    data["y"] = np.r_[rng.gamma(1e4, 1, 28), np.nan, np.nan]
    return tb.Regression("y ~ scale(x) + named + (1 | id)", data, "gamma", priors={"b": "normal(0, 1)"})


@pytest.fixture
def loaded(model, tmp_path):
    return saved_again(saved_again(model.sample_prior(draws=3, seed=1), tmp_path), tmp_path)


def test_a_fit_comes_back_with_all_that_it_learnt(model, loaded):
    assert model.prior_summary().loc["shape", "source"] == "widened default"
    assert str(model_of(loaded)) == str(model)
    assert_frame_equal(loaded.fitted(model.data), model.sample_prior(draws=3, seed=1).fitted(model.data))


def test_of_the_dropped_rows_only_what_a_summary_read_is_saved(loaded):
    assert loaded.program.encoder.dropped.values.to_dict() == {"x": {28: 8, 29: 9}}


def test_a_model_of_the_saved_rows_is_the_same_model(model, loaded):
    again = model_of(loaded).update()
    assert_frame_equal(again.prior_summary(), model.prior_summary())
    assert again.program.effect_names(0) == model.program.effect_names(0)
    assert_array_equal(again.program.design.predictors[0].matrix, model.program.design.predictors[0].matrix)


@pytest.mark.parametrize("formula", ["y ~ poly(x, 2)", "y ~ scale(x) + w"])
def test_updates_of_a_loaded_model_count_and_place_the_dropped_rows(formula, tmp_path):
    data = pd.DataFrame({"y": [1, np.nan, 2, 4, np.nan, 3, 7], "x": [0.0, 9, 1, 3, 8, 2, 5], "c": 0})
    data["w"] = [2, 1, 4, np.nan, 1, 5, 3]  # As an upper end it may be missing, and as a predictor it may not.
    model = tb.Regression("y | cens(c, w) ~ scale(x)", data, priors={"b": "normal(0, 1)"})
    loaded = model_of(saved_again(model.sample_prior(draws=3), tmp_path))
    ours, theirs = (each.update(formula="y ~ x").update(formula=formula).program.encoder for each in (loaded, model))
    assert_allclose(ours.design.predictors[0].matrix, theirs.design.predictors[0].matrix, rtol=1e-12)
    assert_frame_equal(ours.data, theirs.data)
    assert_array_equal(ours.dropped_positions, theirs.dropped_positions)
    assert (ours.dropped_rows, ours.dropped_columns) == (theirs.dropped_rows, theirs.dropped_columns)
    assert loaded.update(data=data.dropna()).program.encoder.dropped_rows == 0


def test_a_new_summary_of_a_loaded_model_counts_the_rows_that_the_file_has(loaded):
    matrix = model_of(loaded).update(formula="y ~ scale(x + log(id))").program.design.predictors[0].matrix
    assert_allclose([matrix.mean(), matrix.std(ddof=1)], [0, 1], atol=1e-12)


def test_refits_of_a_loaded_fit_are_those_of_its_model(model, loaded):
    options = {"seed": 1, "progress": False, "draws": 50, "chains": 1}
    assert_allclose(*(tb.kfold(each, k=2, **options).pointwise for each in (model, loaded)))
    tables = (tb.prior_sensitivity(each, {"b": "normal(0, 2)"}, **options).table for each in (model, loaded))
    assert_frame_equal(*tables)


def test_listed_categories_and_the_reach_of_cor_are_saved(tmp_path):
    data = pd.DataFrame({"y": [2, 3, 5, 2], "x": [0, 1, 2, 4], "g": [1, 1, 2, 2]})
    for model in (
        tb.Regression("ordered(y, levels = 1:6) ~ 1", data, "cumulative"),
        tb.Regression(["y ~ 1", "sigma ~ (x | g)"], data, priors={"cor": "lkj(4)"}),
    ):
        assert str(model_of(saved_again(model.sample_prior(draws=3), tmp_path))) == str(model)
