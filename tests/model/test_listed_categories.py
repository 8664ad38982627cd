"""Categories that the formula lists are kept, whether they occur or not."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import torchbayes as tb
from tests.simulate import assert_moments, chains_of

DATA = pd.DataFrame({"y": [2, 4, 4, 2, 4, 2], "x": [0, 1, 2, 3, 4, 5]})


@pytest.mark.parametrize(
    ("left", "levels", "first"),
    [
        ("ordered(y, levels = c(1, 2, 3, 4, 5))", "1 2 3 4 5", 2),
        ("ordered(y, 5:1)", "5 4 3 2 1", 4),
        ("factor(y, levels = c(-1:2, 4), ordered = TRUE)", "-1 0 1 2 4", 4),
        ("factor(y, levels = 2:5)", "2 3 4 5", 1),
        ("as.ordered(factor(y, levels = 0:4))", "0 1 2 3 4", 3),
        ("ordered(ifelse(y > 2, 'hi', 'lo'), levels = c('lo', 'mid', 'hi'))", "lo mid hi", 1),
        ("ordered(y)", "2 4", 1),
    ],
)
def test_the_response_has_every_listed_category(left, levels, first):
    program = tb.Regression(f"{left} ~ x", DATA, "cumulative").program
    for design in program.design, program.encoder.encode(DATA[:1], response=True):
        assert (list(design.response.levels), design.response.values[0]) == (levels.split(), first)


def test_new_data_may_have_a_category_that_the_fit_never_saw():
    encoder = tb.Regression("ordered(y, levels = 1:5) ~ x", DATA, "cumulative").program.encoder
    assert encoder.encode(DATA[:2].assign(y=[5, 3]), response=True).response.values.tolist() == [5, 3]


def test_a_predictor_still_loses_the_levels_that_no_row_has():
    design = tb.Regression("x ~ factor(y, levels = 5:1)", DATA).program.design
    assert design.predictors[0].coefficients == ("factor(y, levels = 5:1)2",)


def test_two_listed_levels_say_which_is_the_event():
    model = tb.Regression("factor(y, levels = c('no', 'yes')) ~ 1", DATA.assign(y="yes"), "bernoulli")
    assert model.program.design.response.values.tolist() == [1] * 6


@pytest.mark.parametrize("levels", ["1:1e9", "'a':'c'", "1:x"])
def test_a_bad_range_is_an_error(levels):
    with pytest.raises(tb.FormulaError, match=r"range of at most 1,000|Expected a constant"):
        tb.Regression(f"ordered(y, levels = {levels}) ~ 1", DATA, "cumulative")


def test_empty_categories_neither_feign_nor_hide_separation():
    assert tb.Regression("y ~ x", DATA, "cumulative").prior_summary().loc["b_x", "prior"] == "flat"
    with pytest.raises(tb.PriorError, match="separation"):
        tb.Regression("ordered(y, levels = 1:5) ~ x", DATA.assign(y=[2, 2, 2, 4, 4, 4]), "cumulative")
    with pytest.raises(tb.PriorError, match=r"next to Intercept\[3\]"):
        tb.Regression("ordered(y, levels = 2:5) ~ 1", DATA, "cumulative", priors={"Intercept": "flat"})


def test_the_threshold_of_an_empty_category_has_its_exact_posterior():
    data = pd.DataFrame({"y": [1] * 12 + [2] * 8})
    model = tb.Regression("ordered(y, levels = 1:3) ~ 1", data, "cumulative", priors={"Intercept": "normal(0, 3)"})
    low, high = np.meshgrid(*[np.linspace(-6, 18, 801)] * 2)
    between = np.maximum(special.expit(high) - special.expit(low), 0)
    mass = special.expit(low) ** 12 * between**8 * stats.norm.pdf(low, 0, 3) * stats.norm.pdf(high, 0, 3)
    mean = np.average(high, weights=mass)
    fit = model.fit_nuts(seed=1, progress=False)
    assert_moments(chains_of(fit, "Intercept[2]"), mean, np.average((high - mean) ** 2, weights=mass))
