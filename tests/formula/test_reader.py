import re

import pytest

from torchbayes.errors import FormulaError
from torchbayes.formula import parse_formula


def test_a_formula_describes_itself_without_data():
    texts = ["y | cens(c, up) + weights(w) ~  x", "sigma ~ x + (1 | g)", "nu ~ 1"]
    formula = parse_formula(texts)
    assert formula.texts == tuple(texts)
    assert formula.parameters == ("mu", "sigma", "nu")
    assert formula.additions == {"cens", "weights"}
    assert formula.has_groups
    assert not parse_formula("y ~ I(a | b)").has_groups


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (None, "must be a string"),
        ([], "must be a string"),
        (["y ~ x", 3], "must be a string"),
        ("", "the text ends"),
        ("y + x", "one '~'"),
        ("~ x", "one '~'"),
        ("y ~ x ~ z", "one '~'"),
        ("y ~ x +", "the text ends"),
        ("y ~ log(x", "expected ')'"),
        ("y ~ `x", "close the quote"),
        ("y ~ reaction time", "backticks"),
        ("y ~ 'x'", "backticks"),
        ("'y' ~ x", "names no column"),
        ("y ~ y + x", "also a predictor"),
        ("y ~ .", "Name the predictors"),
        ("y ~ 2 * x", "inside I()"),
        ("y ~ 1:x", "inside I()"),
        ("y ~ x + x^2", "I(x^2)"),
        ("y ~ (a + b)^0.5", "whole number"),
        ("y ~ x > 2", "I(x > 2)"),
        ("y ~ x - z", "removes nothing"),
        ("y ~ x - offset(z)", "removes nothing"),
        ("y ~ x:offset(z)", "term of its own"),
        ("y ~ Intercept + x", "0 + Intercept"),
        ("y ~ x + 1 | g", "parentheses"),
        ("y ~ x:(1 | g)", "part of another term"),
        ("y ~ (1 | (1 | g))", "part of another term"),
        ("y ~ (0 | g)", "no coefficients"),
        ("y ~ (x | 1)", "grouping column"),
        ("y ~ (1 | p | q | g)", "too many bars"),
        ("y ~ gr(g, by = a)", "after the bar"),
        ("y ~ mm(g, h)", "after the bar"),
        ("y ~ mo(x):z", "mo() is not supported"),
        ("y ~ np.log(x)", "Did you mean 'log'?"),
        ("y ~ I(1:3)", "':' is not supported"),
        ("y ~ sqrt(x, 2)", "sqrt(x)"),
        ("y ~ poly(x, degree = 2, degree = 3)", "given twice"),
        ("y ~ poly(x, 2, raw = 3)", "TRUE or FALSE"),
        ("y ~ C(f, summ)", "Did you mean 'sum'?"),
        ("y ~ C(f, ref = b)", "quotes"),
        ("y | trial(n) ~ x", "Did you mean 'trials'?"),
        ("y | rate(t) ~ x", "brms has rate()"),
        ("y | se(s) + se(t) ~ x", "given twice"),
        ("y | se(s) | weights(w) ~ x", "one '|'"),
        (["y ~ x", "log(z) ~ x"], "or for another response"),
        (["y ~ x", "sigma ~ x", "sigma ~ z"], "two formulas for 'sigma'"),
        (["y ~ x", "mu ~ z"], "two formulas for 'mu'"),
    ],
)
def test_errors_name_the_cause(formula, message):
    with pytest.raises(FormulaError, match=re.escape(message)):
        parse_formula(formula)
