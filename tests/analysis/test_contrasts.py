import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb


def expected_time(draws, c_cond, length):
    mu = draws["b_Intercept"] + c_cond * draws["b_c_cond"] + length * draws["b_length"]
    return np.exp(mu + draws["sigma"] ** 2 / 2).to_numpy()


def test_rows_are_paired_for_a_typical_group(reading_fit):
    draws = reading_fit.draws()
    a, b = {"c_cond": 0.5, "length": [3, 6]}, {"c_cond": -0.5, "length": 3}
    expected = np.column_stack([expected_time(draws, 0.5, n) - expected_time(draws, -0.5, 3) for n in (3, 6)])
    assert_allclose(tb.contrast(reading_fit, a, b, summary=False), expected, atol=1e-9)
    assert_allclose(tb.contrast(reading_fit, pd.DataFrame(a), b)["median"], np.median(expected, axis=0))


def test_other_predictors_are_averaged_over(reading_fit):
    draws, lengths = reading_fit.draws(), reading_fit.program.encoder.data["length"]
    expected = np.mean([expected_time(draws, 0.5, n) - expected_time(draws, -0.5, n) for n in lengths], axis=0)
    found = tb.contrast(reading_fit, {"c_cond": 0.5}, {"c_cond": -0.5}, summary=False)
    assert_allclose(found[:, 0], expected, atol=1e-9)


def test_naming_a_group_brings_in_its_effects(reading_fit):
    a, b = reading_fit.program.groups[0][0].levels[:2]
    found = tb.contrast(reading_fit, {"subject": a}, {"subject": b}, scale="linear", summary=False)
    by_name = tb.contrast(reading_fit, f"r_subject[{a},Intercept]", f"r_subject[{b},Intercept]", summary=False)
    assert_allclose(found, by_name, atol=1e-12)


def test_derived_quantities():
    assert tb.contrast({"a": [3, 5], "b": [1, 1]}, "a", "b").loc["a - b", "mean"] == 3


def test_an_ordinal_model_has_a_row_for_each_category():
    data = pd.DataFrame({"y": [1, 2, 3] * 4, "x": np.arange(12.0), "z": [0, 1] * 6})
    model = tb.Regression("y ~ x + z", data, family="cumulative", priors={"b": "normal(0, 1)"})
    found = tb.contrast(model.sample_prior(draws=50, seed=1), {"x": 1}, {"x": 0})
    assert found.index.get_level_values("category").tolist() == ["1", "2", "3"]
    assert_allclose(found["mean"].sum(), 0, atol=1e-12)


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ({"c_cnod": 1}, {"c_cond": 0}, "Did you mean 'c_cond'"),
        (pd.DataFrame({"c_cond": [1], "lenght": [3]}), {"c_cond": 0}, "Did you mean 'length'"),
        ({"c_cond": 1}, {"length": 3}, "Only one of a and b"),
        ({"c_cond": [1, 2]}, {"c_cond": [1, 2, 3]}, "2 rows"),
        ({}, {}, "predictor values"),
        (1, 0, "predictor values"),
    ],
)
def test_bad_settings(reading_fit, a, b, cause):
    with pytest.raises(tb.InputError, match=cause):
        tb.contrast(reading_fit, a, b)


def prior_of(formula, data):
    return tb.Regression(formula, data, priors={"b": "normal(0, 1)"}).sample_prior(draws=20, seed=1)


def said(table):
    return " ".join(str(table).split())


@pytest.fixture(scope="module")
def rats():
    """Each rat has one diet, and is weighed in rooms and at times of its own."""
    rng = np.random.default_rng(0)
    rat = np.repeat(range(6), 8)
    columns = {"rat": rat, "diet": rat // 2, "age": 10.0 * rat, "time": np.tile(range(8), 6), "w": np.arange(48) % 3}
    data = pd.DataFrame(columns | {"room": rng.integers(3, size=48), "heat": rng.normal(rat), "y": rng.normal(size=48)})
    return data, prior_of("y | weights(w) ~ time * (factor(diet) + heat) + age + (time | rat) + (time | room)", data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("groups", [None, ["rat"], False])
@pytest.mark.parametrize("rat", [3, "3", 3.0])
def test_one_group_is_averaged_over_its_own_rows(rats, groups, rat):
    data, fit = rats
    own = data[data["rat"] == 3]
    late, early = (fit.fitted(own.assign(time=t), groups=groups is None or groups, summary=False) for t in (7, 0))
    found = tb.contrast(fit, {"time": 7, "rat": rat}, {"time": 0, "rat": rat}, groups=groups, summary=False)
    assert_allclose(found[:, 0], np.average(late - early, axis=1, weights=own["w"]))


@pytest.mark.filterwarnings("error")
def test_two_groups_keep_what_is_theirs_and_share_the_rest(rats):
    data, fit = rats
    both = data[data["rat"].isin([0, 5])]
    first, second = (fit.fitted(both.assign(rat=r, diet=r // 2, age=10.0 * r), summary=False) for r in (0, 5))
    found = tb.contrast(fit, {"rat": 0}, {"rat": 5})
    assert_allclose(found["mean"], np.average(first - second, axis=1, weights=both["w"]).mean())
    assert "the rows of both groups, each with its own diet, age" in said(found)


def test_two_groups_keep_the_groups_nested_in_them():
    data = pd.DataFrame({"school": list("aaabbb"), "room": [1, 1, 2, 1, 3, 3], "y": np.arange(6.0)})
    fit = tb.Regression("y ~ (1 | school / room)", data).sample_prior(draws=20, seed=1)
    found = tb.contrast(fit, {"school": "a"}, {"school": "b"}, summary=False)
    assert_allclose(found[:, 0], fit.fitted(summary=False) @ np.repeat([1, -1], 3) / 3)


def test_it_prints_what_it_estimates(rats):
    _, fit = rats
    typical = tb.contrast(fit, {"time": 7}, {"time": 0})
    assert said(typical).endswith(
        "The expected y at time = 7, less that at time = 0, averaged over diet, heat, age in the fitted rows, by "
        "their weights; for a typical rat, room (effects of 0)."
    )
    own = tb.contrast(fit, {"time": [7, 6], "rat": 1}, {"time": 0, "rat": 1}, groups=["rat"])
    assert "that rat's own rows, by their weights; with the effects of rat; for a typical room" in said(own)
    assert "rat&#x27;s own rows" in own._repr_html_()


@pytest.mark.parametrize(
    ("a", "b", "cell"),
    [
        ({"rat": 0, "diet": 1}, {"rat": 0, "diet": 0}, "rat = 0, diet = 1"),
        ({"rat": 0, "age": 5}, {"rat": 0, "age": 0}, "rat = 0, age = 5"),
    ],
)
def test_a_group_cannot_be_given_another_treatment_in_silence(rats, a, b, cell):
    with pytest.warns(tb.DiagnosticWarning, match=f"no rows with '{cell}'"):
        assert cell in said(tb.contrast(rats[1], a, b))


def test_a_group_that_was_not_fitted_is_named(rats):
    with pytest.raises(tb.DataError, match="no rows with rat = 9"):
        tb.contrast(rats[1], {"time": 7, "rat": 9}, {"time": 0, "rat": 9})


@pytest.mark.filterwarnings("error")
def test_empty_cells_are_named_whether_given_or_averaged_over():
    cells = [(a, b, c, 1.0, int(a + b + c < 3)) for a in (0, 1) for b in (0, 1) for c in (0, 1)]
    data = pd.DataFrame(cells, columns=["a", "b", "c", "y", "n"])
    full, additive = (prior_of(f"y | weights(n) ~ a {sign} b {sign} c", data) for sign in "*+")
    for fit, rest in [(full, {}), (additive, {"b": 1}), (additive, {"b": 1, "c": 1})]:
        with pytest.warns(tb.DiagnosticWarning, match="no rows with 'a = 1, b = 1, c = 1', so"):
            tb.contrast(fit, {"a": 1} | rest, {"a": 0} | rest)
    tb.contrast(additive, {"a": 1}, {"a": 0})
    tb.contrast(full, {"a": 1, "b": 0}, {"a": 0.5, "b": 0})
