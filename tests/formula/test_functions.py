import math
import re
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose

from torchbayes.errors import InputError
from torchbayes.formula.functions import FUNCTIONS

DATA = {"x": [1, 2, 6], "f": ["a", "b", "c"], "h": ["a", "c", "c"], "k": [10, 20, 30]}


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x^2)", [1, 4, 36]),
        ("I(x**2)", [1, 4, 36]),
        ("I(-x^2 + 1)", [0, -3, -35]),
        ("I(x^-1 * 6)", [6, 3, 1]),
        ("I(x * 2^3^2)", [512, 1024, 3072]),
        ("I(12 / x / 2 - 1 - 1e0)", [4, 1, -1]),
        ("I(2L * -x %% 4)", [6, 4, 4]),
        ("I(k %/% 4)", [2, 5, 7]),
        ("I((x > 1) + (x > 2) + TRUE)", [1, 2, 3]),
        ("I(x > 1 & x != 6)", [0, 1, 0]),
        ("I(!x == 2 | x <= 1)", [1, 0, 1]),
        ("I(f == 'b')", [0, 1, 0]),
        ('I("b" != f)', [1, 0, 1]),
        ("I(f == h)", [1, 0, 1]),
        ("I(f %in% c('a', 'c'))", [1, 0, 1]),
        ("I(x %in% c(-1, 2))", [0, 1, 0]),
        ("as.numeric(x >= 2)", [0, 1, 1]),
        ("ifelse(f == 'a', -0.5, .5)", [-0.5, 0.5, 0.5]),
        ("ifelse(x > 1, log(x - 1), 7)", [7, 0, math.log(5)]),
        ("ifelse(x > 1, 'big', 'small')", [1, 0, 0]),
        ("log(x, base = 2)", [0, 1, math.log2(6)]),
        ("cos(pi * x)", [-1, 1, 1]),
        ("round(x / 3, 1)", [0.3, 0.7, 2]),
        ("pmin(pmax(x, 2), 5)", [2, 2, 5]),
        ("I(x - mean(x, na.rm = TRUE))", [-2, -1, 3]),
        ("I((x - median(x)) / (max(x) - min(x)))", [-0.2, 0, 0.8]),
        ("I(x / sd(x))", np.array([1, 2, 6]) / 7**0.5),
        ("center(x)", [-2, -1, 3]),
        ("scale(x)", np.array([-2, -1, 3]) / 7**0.5),
        ("scale(x, scale = F)", [-2, -1, 3]),
        ("scale(x, center = FALSE)", np.array([1, 2, 6]) / 20.5**0.5),
        ("scale(x, 1, 5)", [0, 0.2, 1]),
    ],
)
def test_expressions_follow_r(columns, term, expected):
    (actual,) = columns(term, DATA).values()
    assert_allclose(actual, expected, atol=1e-14)


OTHER_NAMES = {
    "abs": abs,
    "ceiling": math.ceil,
    "sign": lambda x: math.copysign(1, x),
    "qlogis": lambda p: math.log(p / (1 - p)),
    "plogis": lambda x: 1 / (1 + math.exp(-x)),
    "qnorm": NormalDist().inv_cdf,
    "pnorm": NormalDist().cdf,
    "step": lambda x: 1.0,
}


@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if name in OTHER_NAMES or (hasattr(math, name) and name != "pow")]
)
def test_elementwise_functions_match_the_standard_library(columns, name):
    function = OTHER_NAMES.get(name) or getattr(math, name)
    assert_allclose(columns(f"{name}(x)", {"x": [0.2, 0.9]})[f"{name}(x)"], [function(0.2), function(0.9)])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("C(f, sum)", {"1": [1, 0, -1], "2": [0, 1, -1]}),
        ("C(f, 'contr.helmert')", {"1": [-1, 1, 0], "2": [-1, -1, 2]}),
        ("C(f, ref = 'b')", {"a": [1, 0, 0], "c": [0, 0, 1]}),
        ("C(f, contr.treatment, base = 3)", {"a": [1, 0, 0], "b": [0, 1, 0]}),
        ("relevel(factor(k), ref = '20')", {"10": [1, 0, 0], "30": [0, 0, 1]}),
        ("factor(f, levels = c('c', 'unused', 'b', 'a'))", {"b": [0, 1, 0], "a": [1, 0, 0]}),
        ("C(ordered(f), treatment)", {"b": [0, 1, 0], "c": [0, 0, 1]}),
        ("poly(x, 2, raw = TRUE)", {"1": [1, 2, 6], "2": [1, 4, 36]}),
    ],
)
def test_codings(columns, term, expected):
    assert columns(term, DATA) == {term + suffix: values for suffix, values in expected.items()}


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (1.7e9, 60), (0, 1e-80)])
def test_poly_is_the_orthonormal_basis_in_any_units(columns, shift, unit):
    x = np.array([0.0, 1, 2, 4, 7, 7, 12])
    q, r = np.linalg.qr(np.vander(x, 5, increasing=True))
    actual = list(columns("poly(x, 4)", {"x": shift + unit * x}).values())
    assert_allclose(actual, (q * np.sign(np.diag(r))).T[1:], atol=1e-8)


@pytest.mark.parametrize("term", ["poly(x, 25)", "ordered(x)"])
def test_polynomials_of_the_highest_degree_are_still_orthonormal(columns, term):
    basis = np.array(list(columns(term, {"x": np.arange(26)}).values()))
    assert_allclose(basis @ basis.T, np.eye(25), atol=1e-7)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("scale(0 * x + 0.1)", "cannot be scaled"),
        ("poly(x, 3)", "more distinct values"),
        ("poly(x, 1.5)", "whole number"),
        ("poly(x, k)", "one finite number"),
        ("log(poly(x, 2))", "several columns"),
        ("log(f)", "'f' must be numbers"),
        ("I(f == 'B')", "Did you mean 'b'?"),
        ("relevel(f, 'd')", "one of 'a', 'b', 'c'"),
        ("relevel(factor(x), 2)", "in quotes"),
        ("C(f, sum, ref = 'a')", "only with treatment"),
        ("factor(f, levels = c('a', 'b'))", "'c' in row 2"),
        ("factor(f, levels = c('a', 'a'))", "repeats a level"),
    ],
)
def test_errors_name_the_cause(columns, term, message):
    with pytest.raises(InputError, match=re.escape(message)):
        columns(term, DATA)


def test_every_function_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "formulas.md").read_text(encoding="utf-8")
    assert [name for name in FUNCTIONS if not re.search(f"`{re.escape(name)}[`(]", page)] == []
