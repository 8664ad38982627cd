import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from torchbayes.errors import DataWarning, InputError, TorchbayesWarning

DATA = {"y": [0.0] * 5, "x": [1, 2, 4, 7, 11]}
NEW = pd.DataFrame({"x": [0, 3, 12]})


def test_natural_splines_are_those_of_r_also_beyond_the_boundary(encoder):
    mu = encoder("y ~ splines::ns(x, 3)", DATA).encode(NEW).predictors[0]
    from_r = [
        [0.1322989085, -0.3527970894, 0.2204981809],
        [-0.1082165744, 0.5421775318, -0.3387609574],
        [-0.3918367347, 0.4448979592, 0.9469387755],
    ]
    assert mu.coefficients == tuple(f"splines::ns(x, 3){i}" for i in "123")
    assert_allclose(mu.matrix, from_r, atol=1e-10)


@pytest.mark.parametrize("term", ["bs(x, 4)", "bs(x, knots = median(x), Boundary.knots = c(min(x), 11))"])
def test_b_splines_are_those_of_r_and_warn_beyond_the_boundary(encoder, term):
    from_r = [
        [-1.484814814815, 0.11777777778, -0.003333333333, 0],
        [0.678518518519, 0.25777777778, 0.026666666667, 0],
        [-0.001428571429, 0.04775510204, -0.539037900875, 1.49271137],
    ]
    with pytest.warns(TorchbayesWarning, match="beyond the boundary knots of bs.x., 1 and 11, in rows 0, 2"):
        assert_allclose(encoder(f"y ~ {term}", DATA).encode(NEW).predictors[0].matrix, from_r, atol=1e-9)


def test_linear_b_splines_with_an_intercept_are_hats(columns):
    hats = columns("0 + bs(x, degree = 1, knots = c(7, 2), intercept = TRUE)", DATA)
    assert_allclose(list(hats.values()), [np.interp(DATA["x"], [1, 2, 7, 11], unit) for unit in np.eye(4)])


def test_knots_on_a_boundary_move_inside_as_in_r(columns):
    data = {"x": [1, 1, 1, 1, 1, 1, 2, 3, 4, 9]}
    moved, placed = (columns(f"ns(x, {how})", data) for how in ("df = 4", "knots = c(1.21875, 1.21875, 2.75)"))
    assert list(moved.values()) == list(placed.values())


def test_knots_count_the_rows_that_are_dropped(encoder):
    with pytest.warns(DataWarning):
        fewer = encoder("y ~ ns(x, 3)", {**DATA, "y": [0, 0, 0, 0, np.nan]})
    assert_allclose(fewer.design.predictors[0].matrix, encoder("y ~ ns(x, 3)", DATA).design.predictors[0].matrix[:4])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("bs(x, df = 2)", "df of bs.x. must be a whole number from 3 to 200"),
        ("ns(x, df = 1e9)", "from 1 to 200"),
        ("bs(x, degree = 0)", "degree of bs"),
        ("ns(x, knots = 11)", "strictly between"),
        ("ns(x, knots = 1:500)", "limit of 200"),
        ("ns(x, df = 4, knots = 3)", "make df 2, not 4"),
        ("ns(x, knots = x)", "one finite number"),
        ("ns(x, Boundary.knots = 3)", "two numbers"),
        ("ns(x, 2, Boundary.knots = c(20, 30))", "No value lies between"),
        ("ns(0 * x)", "a variable that varies"),
        ("ns(pmax(x, 7), 2)", "strictly between"),
        ("bs(x, degree = 1, knots = c(3, 3, 3))", "fall on one value"),
    ],
)
def test_bad_splines_are_refused(columns, term, message):
    with pytest.raises(InputError, match=message):
        columns(term, DATA)
