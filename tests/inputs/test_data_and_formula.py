"""Data and formulas as people have them, from the DataFrame to the posterior."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import torchbayes as tb
from tests.inputs.checks import (
    FLAT,
    assert_least_squares,
    assert_posterior,
    both_methods,
    fit_by,
    no_stray_warnings,
)
from tests.simulate import assert_same_posterior, chains_of, dataset

pytestmark = no_stray_warnings


@pytest.fixture
def data():
    return dataset()


def fit_flat(formula, data, method="nuts"):
    return fit_by(tb.LinearRegression(formula, data, priors=FLAT), method)


def test_one_mask_by_position_drops_rows_with_missing_values(data):
    data = data.assign(unused=np.nan, g=data["g"].astype(float))
    complete = data.iloc[3:].copy()
    data.loc[0, "y"] = data.loc[1, "x"] = data.loc[2, "g"] = np.nan
    data.index = data.index % 7
    with pytest.warns(tb.DataWarning, match=r"3 .*'y', 'x', 'g'"):
        fit = fit_by(tb.Regression("y ~ x + (1 | g)", data))
    assert_frame_equal(fit.draws(), fit_by(tb.Regression("y ~ x + (1 | g)", complete)).draws())
    assert "117 rows (3 more left out for missing y, x, g)" in str(fit)
    assert fit.fitted().index.equals(data.index[3:])
    assert "r_g[7,Intercept]" in fit.draws()


@pytest.mark.parametrize(
    ("formula", "family", "column", "value"),
    [
        ("y ~ x", "gaussian", "y", np.inf),
        ("y ~ x", "gaussian", "x", -np.inf),
        ("y ~ (0 + x | g)", "gaussian", "x", np.inf),
        ("y ~ x", "lognormal", "y", 0),
        ("y ~ x", "lognormal", "y", -1),
        ("y ~ log(s)", "gaussian", "s", -1),
    ],
)
def test_an_impossible_value_is_an_error_with_its_column_and_rows(formula, family, column, value):
    data = dataset("lognormal")
    data.loc[[41, 97], column] = value
    with pytest.raises(tb.DataError, match=rf"\b{column}\b.*41, 97"):
        tb.Regression(formula, data, family)


def test_no_rows_is_an_error(data):
    with pytest.raises(tb.DataError, match="no rows"):
        tb.Regression("y ~ x", data.iloc[:0])


@both_methods
def test_every_coding_of_a_binary_response_gives_one_posterior(method):
    data = dataset("bernoulli")
    y = data["y"].astype(int)
    expected = fit_by(tb.LogisticRegression("y ~ x", data), method).draws()
    assert expected["b_x"].mean() * np.cov(data["x"], y)[0, 1] > 0
    for coded in [*map(y.astype, [int, bool, "boolean", "Int64", object]), y.map({0: "no", 1: "yes"})]:
        fit = fit_by(tb.LogisticRegression("y ~ x", data.assign(y=coded)), method)
        assert_frame_equal(fit.draws(), expected)
    assert "y = yes" in str(fit)


@pytest.mark.parametrize("value", [1, True])
def test_a_response_of_all_ones_is_not_recoded(value):
    model = tb.LogisticRegression("y ~ 1", pd.DataFrame({"y": [value] * 9}), {"Intercept": "logistic(0, 1)"})
    # This prior is uniform on the probability, whose posterior is then Beta(10, 1).
    assert fit_by(model, draws=4000).fitted()["mean"].iloc[0] == pytest.approx(10 / 11, abs=0.006)


@pytest.mark.parametrize(
    ("family", "y", "message"),
    [
        ("bernoulli", [1, 2, 1], "'y'.*2"),
        ("bernoulli", ["yes", "Yes", "no"], "'y'.*'Yes'"),
        ("gaussian", ["low", "high", "low"], "'y'.*'low'"),
    ],
)
def test_a_response_of_the_wrong_kind_is_an_error(family, y, message):
    with pytest.raises(tb.DataError, match=message):
        tb.Regression("y ~ 1", pd.DataFrame({"y": y}), family)


def test_numbers_read_as_text_are_an_error_that_shows_the_cell(data):
    data["x"] = data["x"].astype(str).mask(data.index == 17, ".")
    with pytest.raises(tb.DataError, match=r"'x'.*'\.'"):
        tb.Regression("y ~ x", data)


@pytest.mark.parametrize("dtype", [object, str, "string", "category"])
def test_text_gets_treatment_contrasts(data, dtype):
    columns = {"b_Intercept": 1, "b_fb": data["f"] == "b", "b_fc": data["f"] == "c"}
    assert_least_squares(fit_flat("y ~ f", data.astype({"f": dtype})), data["y"], columns)


def test_a_categorical_keeps_its_order_and_loses_unused_levels(data):
    f = pd.Categorical(data["f"], ["unused", "c", "a", "b"])
    fit = fit_flat("y ~ f + high", data.assign(f=f, high=data["x"] > 0))
    columns = {"b_Intercept": 1, "b_fa": f == "a", "b_fb": f == "b", "b_highTRUE": data["x"] > 0}
    assert_least_squares(fit, data["y"], columns)


def test_an_ordered_categorical_gets_polynomial_contrasts(data):
    f = pd.Categorical(data["f"], ["c", "a", "b"], ordered=True)
    linear, quadratic = np.array([-1, 0, 1]) / 2**0.5, np.array([1, -2, 1]) / 6**0.5
    columns = {"b_Intercept": 1, "b_f.L": linear[f.codes], "b_f.Q": quadratic[f.codes]}
    assert_least_squares(fit_flat("y ~ f", data.assign(f=f)), data["y"], columns)


@pytest.mark.parametrize("name", ["reaction time", "dose.mg", "km/h", "Größe", "scale", "C", "sigma", "chain"])
def test_awkward_names_work_in_terms_groups_priors_hypotheses_and_files(data, name, tmp_path):
    quoted = f"`{name}`" if {" ", "/"} & set(name) else name
    priors = {"b_x": "normal(0, 0.1)", "sd_g": "normal(0, 0.3)"}
    plain = fit_by(tb.Regression("y ~ x + (1 | g)", data, priors=priors))
    for column, formula, key, parameter in [
        ("x", f"y ~ {quoted} + (1 | g)", "b_x", f"b_{name}"),
        ("g", f"y ~ x + (1 | {quoted})", "sd_g", f"sd_{name}__Intercept"),
    ]:
        renamed = {f"{key[:-1]}{name}" if each == key else each: prior for each, prior in priors.items()}
        model = tb.Regression(formula, data.rename(columns={column: name}), priors=renamed)
        fit_by(model).save(tmp_path / "fit.nc")
        loaded = tb.load(tmp_path / "fit.nc")
        assert np.array_equal(loaded.draws(), plain.draws())
        share = (loaded.draws()[parameter] > 0.25).mean()
        assert tb.hypothesis(loaded, f"`{parameter}` > 0.25").probability == pytest.approx(share)


def test_a_true_name_clash_is_an_error(data):
    with pytest.raises(tb.InputError, match=r"'fb'.*Rename"):
        tb.Regression("y ~ f + fb", data.assign(fb=data["x"]))


@pytest.mark.parametrize(
    ("term", "first", "second", "labels"),
    [
        ("a", ["St Ives", "St_Ives"], ["c", "c"], ["St Ives", "St_Ives"]),
        ("a:b", ["a", "a_b"], ["b_c", "c"], ["a:b_c", "a_b:c"]),
    ],
)
def test_groups_with_similar_names_stay_distinct(data, term, first, second, labels):
    side = data.index % 2
    data = data.assign(a=np.take(first, side), b=np.take(second, side), y=data["y"] + 10 * side)
    draws = fit_by(tb.Regression(f"y ~ 0 + (1 | {term})", data, priors={"sd": "normal(0, 10)"})).draws()
    means = [draws[f"r_{term}[{label},Intercept]"].mean() for label in labels]
    assert means == pytest.approx(data.groupby(side)["y"].mean().tolist(), abs=0.02)


@both_methods
def test_powers_and_missing_intercepts_are_read_as_in_r(data, method):
    x, z, y = data["x"], data["z"], data["y"]
    square = {"b_Intercept": 1, "b_I(n^2)": data["n"] ** 2}
    assert_least_squares(fit_flat("y ~ I(n^2)", data, method), y, square)
    crossed = {"b_Intercept": 1, "b_x": x, "b_z": z, "b_x:z": x * z}
    assert_least_squares(fit_flat("y ~ (x + z)^2", data, method), y, crossed)
    cells = fit_by(tb.Regression("y ~ 0 + f", data, priors={"sigma": "flat"}), method)
    assert_least_squares(cells, y, {f"b_f{level}": data["f"] == level for level in "abc"})


@pytest.mark.parametrize(
    ("term", "names"),
    [
        ("(0 + f | g)", "sd_g__fa sd_g__fb sd_g__fc cor_g__fa__fb cor_g__fa__fc cor_g__fb__fc"),
        ("(x || g)", "sd_g__Intercept sd_g__x"),
        ("(1 | g/f)", "sd_g__Intercept sd_g:f__Intercept"),
    ],
)
def test_group_terms_have_the_parameters_of_brms(data, term, names):
    fit = fit_by(tb.Regression(f"y ~ {term}", data))
    assert list(fit.summary().index) == ["b_Intercept", *names.split(), "sigma", "Intercept"]


def test_separate_terms_of_one_group_are_uncorrelated_and_may_not_overlap(data):
    apart, joined = (fit_by(tb.Regression(f"y ~ x + {each}", data)) for each in ["(1|g) + (0+x|g)", "(x||g)"])
    assert_frame_equal(apart.draws(), joined.draws())
    with pytest.raises(tb.FormulaError, match="Intercept"):
        tb.Regression("y ~ (x | g) + (z | g)", data)


@pytest.mark.parametrize("term", ["constant", "a:b"])
def test_a_constant_column_is_found_among_many_rows(term):
    x, y, a = np.random.default_rng(0).uniform(1, 2, (3, 100_003))
    with pytest.raises(tb.InputError, match=f"'b_{term}' is constant"):
        tb.Regression(f"y ~ x + {term}", {"x": x, "y": y, "constant": np.full(len(x), 0.1), "a": a, "b": 0.1 / a})


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ x + constant", "gaussian", "'b_constant' is constant"),
        ("y ~ x + z + twice", "gaussian", "'b_x', 'b_twice' are constant or collinear"),
        ("y ~ x + twice + I(3 * x)", "gaussian", "'b_x', 'b_twice', .* are constant or collinear"),
        ("complete ~ x", "bernoulli", "separation: 'b_x'"),
        ("quasi ~ z + f", "bernoulli", "separation: 'b_fc'"),
        ("count ~ z + f", "poisson", "separation: 'b_fc'"),
    ],
)
def test_a_model_with_no_posterior_is_an_error_that_a_prior_mends(data, formula, family, message):
    is_c = data["f"] == "c"
    data = data.assign(
        constant=0.1,
        twice=2 * data["x"] + 1,
        complete=data["x"] > 0.5,
        quasi=is_c | (data["y"] > 0.5),
        count=data["n"] * ~is_c,
    )
    with pytest.raises(tb.PriorError, match=f"{message}.*priors=") as error:
        tb.Regression(formula, data, family)
    advised = ast.literal_eval(re.search(r"priors=(\{.*\})", str(error.value))[1])
    assert fit_by(tb.Regression(formula, data, family, priors=advised)).diagnostics.ok


def test_a_constant_column_keeps_its_prior(data):
    model = tb.Regression("y ~ x + constant", data.assign(constant=3), priors={"b": "normal(2, 0.5)"})
    assert_posterior(fit_by(model), "b_constant", 2, 0.5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda data: tb.Regression("y ~ (1 | site)", data.assign(site="only")), "'site'.*one level"),
        (lambda data: tb.Regression("y ~ Dose", data.assign(dose=data["x"])), "Did you mean 'dose'"),
        (lambda data: tb.Regression("y ~ x", data, "gausian"), "Did you mean 'gaussian'"),
        (lambda data: tb.Regression("y ~ x", data, link="identiy"), "Did you mean 'identity'"),
        (lambda data: tb.Regression("y ~ x", data).fit_nuts(engine="troch"), "Did you mean 'torch'"),
        (lambda data: tb.Regression("y ~ x", data).fit_svi(guide="mean-field"), "Did you mean 'meanfield'"),
        (lambda data: tb.MixedEffectsRegression("y ~ x", data), "needs a group term"),
    ],
)
def test_a_slip_is_an_error_with_the_way_out(data, mistake, message):
    with pytest.raises(tb.InputError, match=message):
        mistake(data)


@both_methods
def test_a_far_response_and_unix_seconds_shift_the_answer(data, method):
    seconds = 1.7e9 + 86400 * data["x"]
    fit = fit_flat("y ~ seconds", data.assign(y=data["y"] + 1e8, seconds=seconds), method)
    (slope, _), covariance = np.polyfit(data["x"], data["y"], 1, cov=True)
    assert_posterior(fit, "b_seconds", slope / 86400, np.sqrt(covariance[0, 0] * 118 / 115) / 86400)
    residual_sd = np.sqrt(covariance[0, 0] * 118 / 115 * data["x"].var(ddof=0))
    assert_posterior(fit, "Intercept", 1e8 + data["y"].mean(), residual_sd)


@both_methods
@pytest.mark.parametrize(("y_unit", "x_unit"), [(1e-9, 1), (1e9, 1e-9), (1, 1e9)])
def test_other_units_with_priors_to_match_scale_the_answer(data, method, y_unit, x_unit):
    def draws_in(y_unit, x_unit):
        units = {"Intercept": y_unit, "b_x": y_unit / x_unit, "sd_g__Intercept": y_unit, "sigma": y_unit}
        priors = {name: f"normal(0, {0.5 * unit})" for name, unit in units.items()}
        scaled = data.assign(y=data["y"] * y_unit, x=data["x"] * x_unit)
        fit = fit_by(tb.Regression("y ~ x + (1 | g)", scaled, priors=priors), method)
        return [chains_of(fit, name) / unit for name, unit in units.items()]

    for first, second in zip(draws_in(1, 1), draws_in(y_unit, x_unit), strict=True):
        assert_same_posterior(first, second)


def test_a_formula_runs_no_other_function(data, tmp_path):
    marker = tmp_path / "marker"
    with pytest.raises(tb.FormulaError, match="open"):
        tb.Regression(f"y ~ I(open('{marker.as_posix()}', 'w'))", data)
    assert not marker.exists()


def test_the_callers_frame_and_the_model_are_apart(data):
    original = data.copy()
    model = tb.Regression("y ~ scale(x) + f + (1 | g)", data)
    fit = fit_by(model)
    fitted = fit.fitted()
    assert_frame_equal(data, original)
    data.loc[:, ["y", "x", "z", "g"]] = 0
    assert_frame_equal(fit_by(model).draws(), fit.draws())
    assert_frame_equal(fit.fitted(), fitted)
    assert_frame_equal(fit_by(model.update(formula="y ~ z")).draws(), fit_by(tb.Regression("y ~ z", original)).draws())
