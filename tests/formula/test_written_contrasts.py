import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from torchbayes.errors import InputError

DATA = {"y": [0.0] * 4, "f": list("abcd")}
STEPS = np.array([[-3, 1, 1, 1], [-2, -2, 2, 2], [-1, -1, -1, 3]]) / 4
# What follows the term's name in R's model.matrix, and the column.
CODINGS = {
    "contr.sdif": dict(zip(["b-a", "c-b", "d-c"], STEPS, strict=True)),
    "MASS::contr.sdif": dict(zip(["b-a", "c-b", "d-c"], STEPS, strict=True)),
    "contr.sdif(4)": dict(zip(["2-1", "3-2", "4-3"], STEPS, strict=True)),
    "MASS::ginv(rbind(c(-1, 1, 0, 0), c(0, -1, 1, 0), c(0, 0, -1, 1)))": dict(zip("123", STEPS, strict=True)),
    "c(-3, -1, 1, 3)": {
        "1": [-3, -1, 1, 3],
        "2": [0.023606798, -0.439344663, 0.807868933, -0.392131067],
        "3": [0.54721360, -0.71202266, -0.21759547, 0.38240453],
    },
    "cbind(a = c(-1, 0, 1, 0), b = c(1, 1, 1, -3))": {
        "a": [-1, 0, 1, 0],
        "b": [1, 1, 1, -3],
        "": [0.40824829, -0.81649658, 0.40824829, 0],
    },
    "poly, 1": {".L": [-0.67082039, -0.22360680, 0.22360680, 0.67082039]},
    "-contr.sum(4) / 2, how.many = 1": {"1": [-0.5, 0, 0, 0.5]},
    "matrix(c(1:4, 1/2, 0, 0, 0), ncol = 2), 2": {"1": [1, 2, 3, 4], "2": [0.5, 0, 0, 0]},
    "t(matrix(c(1:4, 1/2, 0, 0, 0), 2, byrow = TRUE)), 2": {"1": [1, 2, 3, 4], "2": [0.5, 0, 0, 0]},
}


@pytest.mark.parametrize("coding", CODINGS)
def test_the_columns_are_as_written_also_for_new_data_with_one_level(encoder, coding):
    fitted, expected = encoder(f"y ~ C(f, {coding})", DATA), np.transpose(list(CODINGS[coding].values()))
    assert fitted.design.predictors[0].coefficients == tuple(f"C(f, {coding}){name}" for name in CODINGS[coding])
    assert_allclose(fitted.design.predictors[0].matrix, expected, atol=1e-8)
    assert_allclose(fitted.encode(pd.DataFrame({"f": ["c"]})).predictors[0].matrix, expected[[2]], atol=1e-8)


def test_the_coefficients_of_successive_differences_are_the_steps_between_means(columns):
    matrix, means = np.transpose([[1] * 4, *columns("C(f, sdif)", DATA).values()]), np.array([2.0, 3, 7, 4])
    assert_allclose(np.linalg.solve(matrix, means), [means.mean(), *np.diff(means)])


@pytest.mark.parametrize(
    ("coding", "message"),
    [
        ("c(-1, 1)", "have 2 rows, and need one for each of the 4 levels"),
        ("c(1, 1, 1, 1)", "is constant"),
        ("cbind(1:4, 2:5)", "follows from the others"),
        ("cbind(1:4, 1:3)", "vectors of one length"),
        ("cbind(a = 1:4, 4:1)", "name every vector or none"),
        ("matrix(1:7, ncol = 2)", "do not fill"),
        ("contr.sum(4) / 0", "finite"),
        ("contr.sum(4) + contr.sum(3)", "differ in shape"),
        ("contr.sum(1e6)", "from 2 to 100"),
        ("c(1, 2, 3, y)", "Expected numbers"),
        ("my_matrix", "write a matrix out"),
        ("sum, 4", "from 1 to 3"),
        ("1:4, ref = 'b'", "only with treatment"),
    ],
)
def test_bad_contrasts_are_refused(columns, coding, message):
    with pytest.raises(InputError, match=message):
        columns(f"C(f, {coding})", DATA)
