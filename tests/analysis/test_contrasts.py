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
    a, b = reading_fit.program.terms[0][0].levels[:2]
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
