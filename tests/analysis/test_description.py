import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb

EVEN = np.linspace(-1, 9, 1001)


@pytest.mark.parametrize(
    "draws", [EVEN, list(EVEN), EVEN[:, None], pd.Series(EVEN), pd.DataFrame({"a": EVEN}), {"a": EVEN}]
)
def test_derived_draws_in_any_form(draws):
    (row,) = tb.describe(draws, prob=0.8, rope=(-2, 0.995)).itertuples()
    assert_allclose([row.median, row.lower, row.upper], [4, 0, 8], atol=1e-12)
    assert_allclose([row.p_direction, row.inside_rope], [900 / 1001, 200 / 1001])


def test_the_hdi_of_a_falling_density_starts_at_its_peak():
    draws = -np.log(np.linspace(1e-4, 1, 10_000))
    found = tb.describe(draws, interval="hdi").iloc[0]
    assert_allclose([found["lower"], found["upper"]], [0, -np.log(0.05)], atol=0.01)


def test_the_three_decisions():
    found = tb.equivalence_test({"in": EVEN / 10, "out": EVEN + 3, "across": EVEN**3}, rope=1)
    assert found["decision"].tolist() == ["accepted", "rejected", "undecided"]
    # The HDI holds the lowest 951 draws, of which 201 are within ±1.
    assert_allclose(found["inside_rope"], [1, 0, 201 / 951], atol=0.002)


def test_default_ropes(reading_fit):
    data = tb.datasets.simulated_reading()
    priors = {"b": "normal(0, 1)"}
    for family, response, expected in [
        ("gaussian", "rt", 0.1 * data["rt"].std()),
        ("lognormal", "rt", 0.1 * np.log(data["rt"]).std()),
        ("bernoulli", "correct", 0.18),
    ]:
        fit = tb.Regression(f"{response} ~ c_cond", data, family=family, priors=priors).sample_prior(seed=1)
        found = tb.equivalence_test(fit)
        assert found.index.tolist() == ["b_Intercept", "b_c_cond"]
        assert_allclose(found["rope_upper"], expected, rtol=0.01 if family == "bernoulli" else 1e-12)
        assert_allclose(found["rope_lower"], -found["rope_upper"])
    assert tb.describe(reading_fit)["inside_rope"].dropna().index.str.startswith("b_").all()


def test_group_effects_by_name(reading_fit):
    name = reading_fit.program.effect_names(0)[5]
    assert tb.describe(reading_fit, parameters=name).loc[name, "median"] == reading_fit.draws()[name].median()


def test_a_pyro_fit_needs_a_rope(pyro_fit):
    assert "inside_rope" not in tb.describe(pyro_fit)
    with pytest.raises(tb.InputError, match="Pass rope="):
        tb.equivalence_test(pyro_fit)


@pytest.mark.parametrize(
    ("draws", "options", "cause"),
    [
        ([1.0, np.nan], {}, "missing or infinite"),
        (["a", "b"], {}, "not all numbers"),
        ({}, {}, "at least one"),
        (3.0, {}, "not a run of draws"),
        (EVEN, {"rope": (1, -1)}, "rope must be"),
        (EVEN, {"rope": "default"}, "rope must be"),
        (EVEN, {"prob": 95}, "between 0 and 1"),
        ({"gain": EVEN}, {"parameters": "gian"}, "Did you mean 'gain'"),
    ],
)
def test_bad_input(draws, options, cause):
    with pytest.raises(tb.InputError, match=cause):
        tb.describe(draws, **options)


def test_the_published_equivalence_test(shared_data):
    """De Maeyer's workshop (Turku 2021), from brms and bayestestR."""
    model = tb.LinearRegression("Dur_Log ~ Text_Length + Right_Text", shared_data("judging"))
    fit = model.fit_nuts(draws=5000, seed=1, progress=False)
    test, row = tb.equivalence_test(fit), tb.describe(fit, prob=0.89).loc["b_Right_Text"]
    assert test["decision"].tolist() == ["rejected"] * 3
    assert_allclose(test["rope_upper"], 0.12, atol=0.005)
    assert_allclose(test.loc["b_Right_Text", ["lower", "upper"]].tolist(), [-0.52, -0.14], atol=0.02)
    assert_allclose(row[["median", "lower", "upper"]], [-0.34, -0.49, -0.17], atol=0.015)
    assert_allclose(row["inside_rope"], 0.0143, atol=4 * np.sqrt(0.0143 / 4000))
