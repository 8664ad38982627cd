"""New data and pickles keep what was learnt in training."""

import pickle
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbayes.errors import DataError, DataWarning, InputError

STATEFUL = [
    "scale(y) | weights(n) ~ poly(x, 3) + I(center(z)^2) + C(b, sum) * o + flag + offset(x - mean(x))"
    " + (scale(x) + a | g/b)",
    "sigma ~ relevel(b, 'w') + factor(n, levels = c(5, 4, 3, 2, 1)) + ifelse(z > median(z), 'hi', 'lo')"
    " + I(a == 'q') + (1 | g)",
]
positions = st.lists(st.integers(0, 23), min_size=1, max_size=6).map(np.array)


@pytest.fixture(scope="module")
def stateful(encoder, table):
    return encoder(STATEFUL, table)


@settings(max_examples=25)
@given(rows=positions)
def test_any_rows_encode_as_they_did_in_training(stateful, table, assert_same_design, rows):
    new = table.iloc[rows].astype({"o": str, "flag": int, "g": float})
    new["b"] = pd.Categorical(new["b"], categories=["w", "other", "v", "u"], ordered=True)
    assert_same_design(stateful.encode(new, response=True), stateful.design.take(rows))


def test_an_encoder_rebuilt_from_its_data_is_the_same(encoder, stateful, assert_same_design):
    assert_same_design(encoder(STATEFUL, stateful.data).design, stateful.design)


def test_a_pickle_keeps_the_training_state(stateful, table, assert_same_design):
    restored = pickle.loads(pickle.dumps(stateful))
    assert_same_design(restored.encode(table[3:7], response=True), stateful.design.take(np.arange(3, 7)))


def test_a_pickle_keeps_the_dropped_count_and_does_not_warn_again(encoder):
    with pytest.warns(DataWarning):
        fitted = encoder("y ~ x", {"y": [1, 2, 3], "x": [1, None, 3]})
    with warnings.catch_warnings(action="error"):
        restored = pickle.loads(pickle.dumps(fitted))
    assert (restored.dropped_rows, restored.dropped_columns, restored.design.num_rows) == (1, ("x",), 2)


def test_only_the_columns_in_use_are_needed(encoder, table):
    fitted = encoder("y | trials(n) + cens(flag) ~ a + offset(2 * z) + offset(z) + (x | g)", table)
    assert set(fitted.predictor_columns) == {"a", "z", "n", "x"}
    assert (fitted.group_columns, fitted.response_columns) == (("g",), ("y", "flag"))
    design = fitted.encode(pd.DataFrame({"a": ["q"], "z": [7], "n": [3]}, index=["new"]), groups=False)
    assert (design.response.values, design.response.censoring) == (None, None)
    assert (design.response.trials.tolist(), design.row_labels.tolist()) == ([3], ["new"])
    assert (design.predictors[0].offset.tolist(), design.predictors[0].groups) == ([21], ())


def test_an_intercept_alone_needs_no_columns(encoder, table):
    assert encoder("y ~ 1", table).encode(pd.DataFrame(index=range(3))).predictors[0].matrix.shape == (3, 0)


def test_unseen_groups_count_on_from_the_training_levels(encoder, table):
    fitted = encoder("y ~ (1 | a/b)", table)
    new = pd.DataFrame({"a": ["n1", "n1", "n2", "q", "q"], "b": ["u", "u", "u", "new", "w"]})
    with pytest.raises(DataError, match=r"'n1', 'n2' \(rows 0, 1, 2\).*new_levels='sample'"):
        fitted.encode(new)
    outer, inner = fitted.encode(new, new_levels="sample").predictors[0].groups
    assert (outer.levels, outer.index.tolist()) == (("p", "q"), [2, 2, 3, 1, 1])
    assert (len(inner.levels), inner.index.tolist()) == (6, [7, 7, 8, 6, 5])


def test_a_new_pair_of_known_levels_is_a_new_group(encoder):
    fitted = encoder("y ~ (1 | a:b)", {"y": [1, 2], "a": ["p", "q"], "b": ["u", "v"]})
    with pytest.raises(DataError, match="never saw: 'p:v'"):
        fitted.encode(pd.DataFrame({"a": ["p"], "b": ["v"]}))


@pytest.mark.parametrize(
    ("known", "new"),
    [
        *(([2, 16], new) for new in (16.0, "16", "16.0", " 16")),
        (["002", "016"], 16),
        (["02", "16"], 16.0),
        ([False, True], 1),
        ([False, True], "True"),
        ([0, 1], True),
    ],
)
def test_a_level_in_another_type_is_the_same_level(encoder, known, new):
    design = encoder("y ~ (1 | g)", {"y": [1, 2], "g": known}).encode(pd.DataFrame({"g": [new]}), new_levels="sample")
    assert design.predictors[0].groups[0].index.tolist() == [1]


@pytest.mark.parametrize(("known", "new"), [(["01", "001"], 1), (["2", "16"], "16.0")])
def test_a_level_that_may_be_known_is_never_taken_as_new(encoder, known, new):
    with pytest.raises(DataError, match="may or may not"):
        encoder("y ~ (1 | g)", {"y": [1, 2], "g": known}).encode(pd.DataFrame({"g": [new]}), new_levels="sample")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda new: new.assign(b="other"), "never saw: 'other' (rows 100, 101)"),
        (lambda new: new.assign(flag=2), "never saw: '2'"),
        (lambda new: new.assign(x=[1, np.nan]), "missing values in 'x' (row 101)"),
        (lambda new: new.assign(g=None), "missing values in 'g'"),
        (lambda new: new.assign(x=np.inf), "must be finite"),
        (lambda new: new.assign(x=["1", "2"]), "must be numbers"),
        (lambda new: new.drop(columns="x"), "no column 'x'"),
        (lambda new: new[:0], "no rows"),
    ],
)
def test_bad_new_data(encoder, table, change, message):
    with pytest.raises(DataError, match=re.escape(message)):
        encoder("y ~ x + b + flag + (1 | g)", table).encode(change(table[:2]), new_levels="sample")


def test_options_are_checked(stateful, table):
    with pytest.raises(InputError, match="Did you mean 'sample'"):
        stateful.encode(table, new_levels="samples")
