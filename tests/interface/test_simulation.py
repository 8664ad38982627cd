"""`simulate` and `update`."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchbayes as tb
from tests.simulate import KINDS_OF_FAMILY, dataset, fit_at_truth, left_side, predictors
from torchbayes.results.residuals import quantile_residuals

DESIGN = predictors(60).assign(y=np.nan)
LINE = {"b_Intercept": 2, "b_x": -1, "sigma": 0}


@pytest.mark.parametrize("data", [DESIGN, dataset(rows=60)], ids=["planned", "observed"])
def test_the_intercept_is_at_zero_or_at_the_means(data):
    model = tb.Regression("y ~ x + offset(z)", data)
    found = model.simulate(LINE)
    pd.testing.assert_frame_equal(found, data.assign(y=2 - data["x"] + data["z"]))
    centred = {"Intercept": 2 - data["x"].mean(), "b_x": -1, "sigma": 0}
    assert_allclose(model.simulate(centred)["y"], found["y"])


def test_group_effects_are_fresh_and_have_the_given_covariance():
    design = pd.DataFrame({"g": np.arange(4000) // 2, "t": np.arange(4000) % 2, "y": np.nan})
    model = tb.MixedEffectsRegression("y ~ 1 + (t | g)", design)
    values = {"b_Intercept": 0, "sd_g__Intercept": 2, "sd_g__t": 1, "cor_g__Intercept__t": -0.5, "sigma": 0}
    first, again, other = (model.simulate(values, seed=seed)["y"].to_numpy() for seed in (1, 1, 2))
    assert_allclose(np.cov(first[::2], first[1::2] - first[::2]), [[4, -1], [-1, 1]], rtol=0.2)
    assert (first == again).all()
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.1


@pytest.mark.parametrize("family", [*KINDS_OF_FAMILY, "categorical", "dirichlet", "binomial", "beta", "von_mises"])
def test_a_simulated_response_follows_the_model(family):
    fit = fit_at_truth(family, 500)
    model, values = tb.Regression.from_program(fit.program), fit.summary()["mean"]
    models = [model]
    if family != "cox":
        empty = dict.fromkeys(fit.program.encoder.response_columns, np.nan)
        empty |= {"y": pd.Categorical([None] * 500, [1.0, 2.0, 3.0])} if family == "categorical" else {}
        models.append(tb.Regression(f"{left_side(family)} ~ x", model.data.assign(**empty), family))
    for each in models:
        rows = each.simulate(values, seed=1)
        design = fit.program.encoder.encode(rows, response=True)
        residuals = quantile_residuals(
            replace(fit, source=replace(fit.program, design=design)), None, np.random.SeedSequence(2)
        )
        assert stats.kstest(residuals, "norm").pvalue > 1e-4


def test_the_response_is_written_as_the_data_have_it():
    data = dataset("lognormal", 60).rename(index=str)
    data["answer"], data["rating"] = np.where(data["y"] > 1.5, "yes", "no"), pd.qcut(data["y"], 3, ["lo", "mid", "hi"])
    assert_allclose(np.log(tb.Regression("log(y) ~ x", data).simulate(LINE)["y"]), 2 - data["x"])
    sure = tb.Regression("answer ~ 1", data, "bernoulli").simulate({"b_Intercept": 50})
    assert set(sure["answer"]) == {"yes"}
    middle = tb.Regression("rating ~ 1", data, "cumulative").simulate({"b_Intercept[1]": -50, "b_Intercept[2]": 50})
    assert (set(middle["rating"]), middle["rating"].dtype) == ({"mid"}, data["rating"].dtype)
    assert not tb.Regression("y | cens(c) ~ x", data).simulate(LINE)["c"].any()
    with pytest.warns(tb.DataWarning):
        gaps = tb.Regression("y ~ x", data.assign(x=data["x"].mask(data["k"] == 0))).simulate(LINE)
    assert_allclose(gaps["y"], 2 - gaps["x"])


def test_a_planned_model_is_not_fitted_until_it_has_a_response():
    plan = pickle.loads(pickle.dumps(tb.LinearRegression("y ~ x", DESIGN, priors={"b": "normal(0, 3)"})))
    assert "no response yet" in repr(plan)
    for call in (plan.fit_nuts, plan.fit_svi, plan.sample_prior, plan.prior_summary):
        with pytest.raises(tb.DataError, match="'y' is missing in all"):
            call()
    rows = plan.simulate(LINE | {"sigma": 1}, seed=1)
    assert plan.update(data=rows).prior_summary().loc["b_x", "prior"] == "normal(0, 3)"
    with pytest.raises(tb.PriorError, match="b_X"):
        tb.Regression("y ~ x", DESIGN, priors={"b_X": "normal(0, 1)"}).update(data=rows)


@pytest.mark.parametrize(
    ("formula", "family", "values", "message"),
    [
        ("y ~ x", "gaussian", {"b_x": 1}, "nothing for 'b_Intercept', 'sigma'"),
        ("y ~ x", "gaussian", LINE | {"b_X": 1}, "Did you mean 'b_x'"),
        ("y ~ x", "gaussian", LINE | {"sigma": -1}, "'sigma'.* from 0"),
        ("y ~ x", "gaussian", LINE | {"b_x": "1"}, "finite number"),
        ("y ~ 1", "cumulative", {"b_Intercept[1]": 1, "b_Intercept[2]": 0}, "rising thresholds"),
        ("y ~ 0 + (x | g)", "poisson", {"sd_g__Intercept": 1, "sd_g__x": 1, "cor_g__Intercept__x": 2}, "correlations"),
        ("y | weights(n) ~ x", "gaussian", LINE, "Repeat the rows"),
        ("sqrt(y) ~ x", "gaussian", LINE, "Make a column"),
        ("y ~ x", "cox", LINE, "real times"),
    ],
)
def test_bad_input_is_named(formula, family, values, message):
    with pytest.raises(tb.InputError, match=message):
        tb.Regression(formula, DESIGN, family).simulate(values)


def test_update_changes_the_family_and_one_prior():
    model = tb.LinearRegression("y ~ x", dataset("poisson"), priors={"b": "normal(0, 1)", "sigma": "normal(0, 2)"})
    counts = model.update(family="poisson")
    assert (type(counts), counts.program.family.link.name) == (tb.Regression, "log")
    assert list(counts.program.user_priors) == ["b"]
    assert counts.update(link="sqrt").program.family.link.name == "sqrt"
    kept = model.update(priors={"b": "normal(0, 5)"}, keep_priors=True).prior_summary()
    assert kept.loc["b_x", "prior"] == "normal(0, 5)"
    assert kept.loc["sigma"].equals(model.prior_summary().loc["sigma"])
    with pytest.raises(tb.PriorError, match="matches no parameter"):
        model.update(priors={"bb": "normal(0, 5)"}, keep_priors=True)
