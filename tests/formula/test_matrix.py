import numpy as np
import pytest
from numpy.testing import assert_allclose

# The column names that model.matrix gives in R 4.6, with "1" for the intercept.
R_NAMES = {
    "1": "1",
    "x:z + b + x": "1 bv bw x x:z",
    "a * b": "1 aq bv bw aq:bv aq:bw",
    "b * a": "1 bv bw aq bv:aq bw:aq",
    "a:b": "1 ap:bu aq:bu ap:bv aq:bv ap:bw aq:bw",
    "a / b": "1 aq ap:bv aq:bv ap:bw aq:bw",
    "a + b %in% a": "1 aq ap:bv aq:bv ap:bw aq:bw",
    "(x + z) / a": "1 x z x:z:ap x:z:aq",
    "x + x:b": "1 x x:bv x:bw",
    "b + x:b": "1 bv bw bu:x bv:x bw:x",
    "x:z + x:a": "1 x:z x:aq",
    "(x + z + a)^2": "1 x z aq x:z x:aq z:aq",
    "x * z * a - x:z:a - z": "1 x aq x:z x:aq z:aq",
    "0 + a + b": "ap aq bv bw",
    "x + a * b - 1": "x ap aq bv bw aq:bv aq:bw",
    "0 + x + x:a": "x x:ap x:aq",
    "-1 + x + 1": "1 x",
    "0 + flag": "flagFALSE flagTRUE",
    "flag * o": "1 flagTRUE o.L o.Q o.C flagTRUE:o.L flagTRUE:o.Q flagTRUE:o.C",
    "0 + o": "olow omid ohigh otop",
    "ordered(n)": "1 ordered(n).L ordered(n).Q ordered(n).C ordered(n)^4",
}


@pytest.mark.parametrize(("terms", "expected"), R_NAMES.items())
def test_names_and_order_are_those_of_r(encoder, table, terms, expected):
    predictor = encoder(f"y ~ {terms}", table).design.predictors[0]
    assert ["1"] * predictor.has_intercept + list(predictor.coefficients) == expected.split()


def test_each_column_is_the_product_that_its_name_says(columns, table):
    parts = {f"{name}{level}": table[name] == level for name in "ab" for level in table[name]} | dict(table)
    actual = columns("x * b + a:b:z", table)
    assert len(actual) == 11
    for name, values in actual.items():
        assert_allclose(values, np.prod([parts[part] for part in name.split(":")], axis=0), err_msg=name)


def test_ordered_levels_get_the_tabulated_orthogonal_polynomials(columns, table):
    tabulated = np.array([[-3, -1, 1, 3], [1, -1, -1, 1], [-1, 3, -3, 1]]) / np.sqrt([[20], [4], [20]])
    assert_allclose(list(columns("o", table).values()), tabulated[:, table.o.cat.codes])


def test_an_uncentred_intercept_is_a_column_and_factors_keep_their_contrasts(encoder, table):
    predictor = encoder("y ~ 0 + Intercept + b", table).design.predictors[0]
    assert (predictor.has_intercept, predictor.coefficients) == (False, ("Intercept", "bv", "bw"))
    assert predictor.matrix[:3].tolist() == [[1, 0, 0], [1, 1, 0], [1, 0, 1]]


def test_spelling_does_not_make_a_second_term(columns, table):
    assert list(columns("log( x ) + log(`x`) + I(x +\n  z)", table)) == ["log( x )", "I(x + z)"]


def test_each_parameter_has_its_own_predictor(encoder, table):
    mu, sigma = encoder(["y ~ x", "sigma ~ 0 + a + offset(z) + (1 | g)"], table).design.predictors
    assert (mu.parameter, mu.coefficients, mu.groups, mu.offset.any()) == ("mu", ("x",), (), False)
    assert (sigma.parameter, sigma.coefficients, sigma.groups[0].group) == ("sigma", ("ap", "aq"), "g")
    assert sigma.offset.tolist() == table.z.tolist()
