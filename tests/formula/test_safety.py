"""Formulas also come from saved files: any text gives a design or our own error, and runs nothing else."""

import contextlib
import string
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbayes.errors import FormulaError, InputError
from torchbayes.formula import parse_formula
from torchbayes.formula.functions import FUNCTIONS

OPERATORS = ["+", "-", "*", "/", ":", "^", "|", "||", "&", "==", "<", "%in%", "%%", "~"]
COLUMNS = ["x", "z", "n", "a", "b", "o", "flag", "g"]
ATOMS = [*COLUMNS, "0", "1", "2", "1e999", "TRUE", "'u'", "sum", "pi", "Intercept", "c('u', 'v')", "c()"]
KEYWORDS = ["", "", "", "ref = ", "levels = ", "raw = ", "scale = ", "ordered = ", "scope = "]
functions = st.sampled_from([*FUNCTIONS, "offset"])


def larger(inner):
    return st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds("{}({})".format, st.sampled_from(["", "-", "!", "I"]), inner),
        st.builds("{}({})".format, functions, inner),
        st.builds("{}({}, {}{})".format, functions, inner, st.sampled_from(KEYWORDS), inner),
        st.builds("ifelse({}, {}, {})".format, inner, inner, inner),
    )


expressions = st.recursive(st.sampled_from(COLUMNS) | st.sampled_from(ATOMS), larger, max_leaves=5)
places = st.sampled_from(
    ["y ~ {}", "y ~ I({})", "y ~ ({} | g)", "y ~ (1 | {})", "{} ~ 1", "y | cens({}, x) ~ 1", "y | se({}) ~ 1"]
)
debris = st.lists(st.sampled_from([*ATOMS, *OPERATORS, *"()(),=`'\\ \n.$", "log(", "é"])).map("".join)


@settings(max_examples=300)
@given(st.text() | debris | debris.map("y ~ {}".format))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(FormulaError):
        assert parse_formula(text).texts == (text,)


@settings(max_examples=400)
@given(places, expressions, st.sampled_from(["numeric", "binary", "ordinal"]))
def test_any_expression_is_refused_or_encodes_one_row_as_it_does_all(
    encoder, table, assert_same_design, place, expression, kind
):
    try:
        fitted = encoder(place.format(expression), table, "numeric" if place.startswith("y") else kind)
    except InputError:
        return
    assert np.isfinite(fitted.design.predictors[0].matrix).all()
    assert_same_design(fitted.encode(table[5:6], response=True), fitted.design.take(slice(5, 6)))


@settings(max_examples=150)
@given(
    places | st.sampled_from(["y ~ x + {0} - {0}", "y ~ offset({})", "y ~ C(b, {})", "y ~ I(x %in% c({}))"]),
    st.sampled_from(["{}", "log({})", "scale(x, center = {})", "x + {}", "poly(x, 2, raw = {})", "-({})"]),
    st.sampled_from(["eval", "exec", "print", "np.exp", "x.sum", "__import__", "getattr", "Log"]),
)
def test_a_call_outside_the_allow_list_is_refused_before_there_are_data(place, wrapper, function):
    with pytest.raises(FormulaError):
        parse_formula(place.format(wrapper.format(f"{function}(x)")))


@pytest.mark.parametrize("term", ["open('{}', 'w')", "I(open('{}', 'w'))", "{{open('{}', 'w')}}", "`open('{}', 'w')`"])
def test_python_in_a_formula_does_not_run(encoder, table, tmp_path, term):
    with pytest.raises(InputError):
        encoder("y ~ " + term.format(tmp_path / "made"), table)
    assert not list(tmp_path.iterdir())


ALPHABET = "+".join(string.ascii_uppercase)
OVERSIZED = {
    "length": "y ~ " + "x + " * 20_000 + "x",
    "parentheses": "y ~ " + "(" * 5_000 + "x" + ")" * 5_000,
    "signs": "y ~ I(" + "-" * 5_000 + "x)",
    "powers": "y ~ I(" + "x^" * 5_000 + "x)",
    "left operands": "y ~ I" + "(" * 40 + "x" + "^2 * 2 + 1 > 0 & x | x)" * 40,
    "power": f"y ~ ({ALPHABET})^20",
    "product": "y ~ " + "*".join(string.ascii_uppercase),
    "repeats": "y ~ " + "+".join([f"({ALPHABET})^3"] * 500),
    "long names": f"y ~ I({'x+' * 2_000}x):({ALPHABET})^2",
    "groups": f"y ~ (({ALPHABET})^2 | ({ALPHABET})^2)",
    "columns": "y ~ factor(id)",
    "interaction": "y ~ f:h",
    "cells": "y ~ f + h + f:poly(id, 2)",
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_oversized_input_is_refused_before_memory_is_taken(encoder, case):
    row = np.arange(200_000 if case == "cells" else 6_000)
    data = pd.DataFrame({"y": 1.0, "id": row, "f": pd.Categorical(row % 900), "h": pd.Categorical(row % 901)})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"limit|nested more than"):
            encoder(OVERSIZED[case], data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50e6


def test_large_real_formulas_are_within_the_limits(encoder):
    names = [f"gene_{i}" for i in range(2_000)]
    data = pd.DataFrame(np.ones((3, 2_001)), columns=["y", *names])
    assert encoder("y ~ " + " + ".join(names), data).design.predictors[0].coefficients == tuple(names)
    assert len(parse_formula(f"y ~ ({ALPHABET})^3").predictors[0].population.terms) == 26 + 325 + 2_600
