"""Which rows a summary counts. The numbers in FROM_BRMS are the first row of brms's `standata`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.filterwarnings("ignore::torchbayes.DataWarning")
DATA = pd.DataFrame(
    {
        "y": [1.2, 2.3, 2.9, 4.4, 5.1, 5.9, None, None, 3, 4],
        "x": [1, 2, 3, 4, 5, 6, 10, 20, None, 3],
        "z": [1, 2, 3, 4, 5, 6, 10, 20, 5, 3],
        "g": [1, 2] * 5,
    }
)
FROM_BRMS = {
    "scale(x)": [-0.8512565],
    "poly(z, 2)": [-0.2944656, 0.4816721],
    "I(z - mean(z))": [-4.9],
    "I(x - mean(x, na.rm = TRUE))": [-5],
}


@pytest.mark.parametrize("term", FROM_BRMS)
def test_a_term_counts_the_dropped_rows_also_for_new_data(encoder, term):
    fitted = encoder(f"y ~ {term}", DATA)
    for design in fitted.design, fitted.encode(DATA[:1]), pickle.loads(pickle.dumps(fitted)).design:
        assert_allclose(design.predictors[0].matrix[0], FROM_BRMS[term], rtol=1e-6)


def test_slopes_count_them_but_the_response_its_weights_and_offsets_do_not(encoder):
    design = encoder("scale(y) | weights(z / mean(z)) ~ x + offset(z / max(z)) + (scale(z) | g)", DATA).design
    mu = design.predictors[0]
    found = design.response.values[0], design.response.weights[0], mu.offset[0], mu.groups[0].matrix[0, 1]
    assert_allclose(found, [-1.5114253, 0.2916667, 1 / 6, -0.8833969], rtol=1e-6)


def test_one_summary_in_the_response_and_in_a_term_has_two_values(encoder):
    fitted = encoder("I(y - max(z)) ~ I(z - max(z))", DATA)
    design = fitted.encode(DATA[:1], response=True)
    assert_allclose([design.response.values[0], design.predictors[0].matrix[0, 0]], [1.2 - 6, 1 - 20])


def test_summaries_nest_and_reach_other_formulas(encoder):
    design = encoder(["y ~ 1", "sigma ~ center((z - median(z))^2)"], DATA).design
    squares = (DATA["z"] - 4.5) ** 2
    assert_allclose(design.predictors[1].matrix[0], squares[0] - squares.mean())


@pytest.mark.parametrize("bad", [0, -1, np.inf, None, "n/a"])
def test_a_dropped_row_without_a_finite_value_is_left_out_and_is_no_error(encoder, bad):
    design = encoder("y ~ center(log2(x))", {"y": [1, 2, None, None], "x": [1, 2, 32, bad]}).design
    assert_allclose(design.predictors[0].matrix[:, 0], [-2, -1])


def test_no_dropped_value_is_kept_unless_a_summary_read_it(encoder):
    assert encoder("y ~ log(x) + offset(scale(z))", DATA).dropped.values is None
