import tracemalloc

import numpy as np
import pandas as pd
import pytest

from torchbayes.errors import DataError, FormulaError


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x | g)", [("g", ("Intercept", "x"), (2,))]),
        ("(x || g)", [("g", ("Intercept", "x"), (1, 1))]),
        ("(1 | g) + (0 + x | g)", [("g", ("Intercept", "x"), (1, 1))]),
        ("(x | g) + (z - 1 | g)", [("g", ("Intercept", "x", "z"), (2, 1))]),
        ("(0 + b | g)", [("g", ("bu", "bv", "bw"), (3,))]),
        ("(b || g)", [("g", ("Intercept", "bv", "bw"), (1, 1, 1))]),
        ("(x * a | g)", [("g", ("Intercept", "x", "aq", "x:aq"), (4,))]),
        ("(0 + Intercept + a | g)", [("g", ("Intercept", "aq"), (2,))]),
        ("(1 | g) + (x | b)", [("b", ("Intercept", "x"), (2,)), ("g", ("Intercept",), (1,))]),
        ("(1 | g/a/b)", [(name, ("Intercept",), (1,)) for name in ("g", "g:a", "g:a:b")]),
        ("(1 | b:a) + (0 + x | a:b)", [("b:a", ("Intercept", "x"), (1, 1))]),
    ],
)
def test_structure(encoder, table, terms, expected):
    predictor = encoder(f"y ~ {terms}", table).design.predictors[0]
    assert [(term.group, term.coefficients, term.blocks) for term in predictor.groups] == expected
    assert (predictor.has_intercept, predictor.matrix.shape) == (True, (24, 0))


def test_each_row_gets_its_level_and_its_slopes(encoder, table):
    (term,) = encoder("y ~ (x | g:a) + (0 + z | g:a)", table).design.predictors[0].groups
    assert term.levels == ("8:p", "8:q", "9:p", "9:q", "10:p", "10:q", "11:p", "11:q")
    assert [term.levels[i] for i in term.index] == (table.g.astype(str) + ":" + table.a).tolist()
    np.testing.assert_array_equal(term.matrix, table.assign(one=1)[["one", "x", "z"]])


@pytest.mark.parametrize(
    ("group", "data", "levels"),
    [
        ("a", {"a": ["St_Ives", "St Ives"]}, ("St Ives", "St_Ives")),
        ("a", {"a": [2**60 + 1, 2**60]}, (str(2**60), str(2**60 + 1))),
        ("a", {"a": pd.Series([10, 9], dtype=object)}, ("9", "10")),
        ("a", {"a": pd.to_datetime(["2020-02-01", "2020-01-01"])}, ("2020-01-01", "2020-02-01")),
        ("a:b", {"a": ["a_b", "a"], "b": ["c", "b_c"]}, ("a:b_c", "a_b:c")),
        ("a:b", {"a": ["a:b", "a"], "b": ["c", "b:c"]}, ("a:'b:c'", "'a:b':c")),
    ],
)
def test_levels_stay_distinct(encoder, group, data, levels):
    fitted = encoder(f"y ~ (1 | {group})", {"y": [1, 2], **data})
    (term,) = fitted.design.predictors[0].groups
    assert (term.levels, term.index.tolist()) == (levels, [1, 0])
    assert fitted.encode(fitted.data).predictors[0].groups[0].index.tolist() == [1, 0]


def test_a_coefficient_can_vary_only_once_in_a_group(encoder, table):
    with pytest.raises(FormulaError, match="'g' has 'Intercept' in more than one term"):
        encoder("y ~ (x | g) + (z | g)", table)


@pytest.mark.parametrize(("ids", "message"), [([7, 7, 7], "only one level"), (["1", "2", "."], "in row 2")])
def test_bad_groups(encoder, ids, message):
    with pytest.raises(DataError, match=message):
        encoder("y ~ (1 | g)", {"y": [1, 2, 3], "g": ids})


def test_memory_grows_with_rows_and_not_with_rows_times_levels(encoder):
    row = np.arange(100_000)
    data = pd.DataFrame({"y": row / 2, "x": row / 3, "g": row % 5_000})
    tracemalloc.start()
    try:
        encoder("y ~ x + (x | g)", data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30 * row.nbytes
