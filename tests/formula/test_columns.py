"""How the columns of a table are read."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from torchbayes.errors import DataError, DataWarning


def test_one_mask_by_position_covers_the_used_columns(encoder):
    data = pd.DataFrame(
        {
            "y": [np.nan, 2, 3, 4, 5, 6],
            "x": [1, 2, 3, np.nan, 5, 9],
            "g": [10, 10, 2, 2, np.nan, 2],
            "unused": np.nan,
        },
        index=[0, 0, 1, 1, 1, 0],
    )
    with pytest.warns(DataWarning, match="3 of 6 rows .* 'y', 'x', 'g'"):
        fitted = encoder("y ~ center(x) + (1 | g)", data)
    predictor = fitted.design.predictors[0]
    assert (fitted.dropped_rows, fitted.dropped_columns) == (3, ("y", "x", "g"))
    assert fitted.design.row_labels.tolist() == fitted.data.index.tolist() == [0, 1, 0]
    assert fitted.data.columns.tolist() == ["y", "x", "g"]
    assert fitted.design.response.values.tolist() == [2, 3, 6]
    assert predictor.matrix[:, 0] == pytest.approx(np.array([2, 3, 9]) - 20 / 5)
    assert predictor.groups[0].levels == ("2", "10")


def test_levels_of_dropped_rows_go(encoder):
    with pytest.warns(DataWarning):
        fitted = encoder("y ~ f", {"y": [None, 1, 2], "f": pd.Categorical(["a", "b", "c"])})
    assert fitted.design.predictors[0].coefficients == ("fc",)


@pytest.mark.parametrize("dtype", [object, str, "string", "string[python]", "category"])
def test_text_of_every_type_gets_treatment_contrasts(columns, dtype):
    data = {"f": pd.Series(["b", "a", "c", "a"], dtype=dtype)}
    assert columns("f", data) == {"fb": [1, 0, 0, 0], "fc": [0, 0, 1, 0]}


def test_arrow_columns_are_read_like_any_others(columns):
    pytest.importorskip("pyarrow")
    data = pd.DataFrame({"f": ["B", "a", "C"], "x": [1.5, 2, 3], "t": [True, False, True]})
    assert columns("f + x + t", data.convert_dtypes(dtype_backend="pyarrow")) == columns("f + x + t", data)


@pytest.mark.parametrize("dtype", [bool, "boolean", object, "category"])
def test_booleans_are_factors(columns, dtype):
    assert columns("t", {"t": pd.Series([True, False], dtype=dtype)}) == {"tTRUE": [1, 0]}


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32", "Int64", "Float64", object])
def test_numbers_of_every_type_are_floats(columns, dtype):
    assert columns("I(-x^2)", {"x": pd.Series([3, 100], dtype=dtype)}) == {"I(-x^2)": [-9, -10_000]}


def test_decimals_are_numbers(columns):
    assert columns("x", {"x": [Decimal("1.5"), 2]}) == {"x": [1.5, 2]}


def test_a_categorical_keeps_its_order_and_loses_unused_levels(columns):
    data = {"f": pd.Categorical(["a", "z", "m"], categories=["unused", "z", "m", "a"])}
    assert columns("f", data) == {"fm": [0, 0, 1], "fa": [1, 0, 0]}


def test_text_sorts_without_regard_to_case_and_numbers_sort_as_numbers(columns):
    names = columns("0 + f", {"f": ["PKD", "other", "Zoo", "AN", "état", "an"]})
    assert list(names) == ["fan", "fAN", "fétat", "fother", "fPKD", "fZoo"]
    names = columns("0 + factor(k)", {"k": np.array([10, 2, 0.1], dtype=np.float32)})
    assert list(names) == ["factor(k)0.1", "factor(k)2", "factor(k)10"]


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([*map(str, np.arange(359) / 7), "."], "'.' in row 359"),
        (["0", "1", ".", "1", "0"], "'.' in row 2"),
        (["1.5", "2.5", "oops", "3.1"], "'oops' in row 2"),
        ([1.5, 2.5, "?", 3.1], "'?' in row 2"),
        (["<LOD"] * 50 + list("1234567"), "'<LOD' in rows 0, 1"),
        ([f"{i},5" for i in range(30)], "numbers as text: '0,5'"),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ log(x)", "x ~ y", "y ~ (x | y)"])
def test_numbers_read_as_text_are_an_error_that_shows_the_cell(encoder, formula, values, shown):
    with pytest.raises(DataError, match=re.escape(shown)):
        encoder(formula, {"x": values, "y": np.arange(len(values)) % 2})


def test_categories_may_look_like_numbers(columns):
    assert list(columns("f", {"f": ["0", "10", "placebo"] * 3})) == ["f10", "fplacebo"]
    assert list(columns("f", {"f": ["1", "2", "3"]})) == ["f2", "f3"]
    assert list(columns("factor(f)", {"f": ["1", ".", "2"]})) == ["factor(f)1", "factor(f)2"]


@pytest.mark.parametrize(
    "name",
    ["reaction time", "dose.mg", "km/h", "Größe", "आयु", "scale", "C", "T", "pi", "lambda", "_id", "a|b"],
)
def test_awkward_names_work_everywhere(encoder, name):
    typed = name if name.replace(".", "").isidentifier() else f"`{name}`"
    data = {"y": [1.0, 2, 3], name: [1.0, 4, 4]}
    design = encoder(f"y | weights({typed}) ~ {typed} + sqrt({typed}) + ({typed} | {typed})", data).design
    predictor = design.predictors[0]
    assert predictor.coefficients == (name, f"sqrt({typed})")
    assert predictor.matrix.tolist() == [[1, 1], [4, 2], [4, 2]]
    assert (predictor.groups[0].group, predictor.groups[0].coefficients) == (name, ("Intercept", name))
    assert encoder(f"{typed} ~ y", data).design.response.name == name


@pytest.mark.parametrize(
    ("formula", "data", "message"),
    [
        ("y ~ x", {"x": [1, np.inf]}, "'x' must be finite, but is inf in row 1"),
        ("y ~ I(1 / x)", {"x": [1, -np.inf]}, "'x' must be finite"),
        ("y ~ (1 | x)", {"x": [1, np.inf]}, "'x' must be finite"),
        ("y ~ (1 | x)", {"x": pd.Series([1, np.inf], dtype=object)}, "'x' must be finite"),
        ("y ~ month", {"month": pd.period_range("2020", periods=2, freq="M")}, "factor(month)"),
        ("y ~ log(x)", {"x": [1, -1]}, "'log(x)' must be finite, but is nan in row 1"),
        ("y ~ scale(log(x))", {"x": [1, 0]}, "'log(x)' must be finite, but is -inf in row 1."),
        ("y ~ I(log(x) > 0)", {"x": [1, -1]}, "'log(x)' must be finite"),
        ("y ~ x:z", {"x": [1, 1e200], "z": 1e200}, "'x:z' must be finite"),
        ("y ~ x", {"x": [np.nan, np.nan]}, "No rows are left"),
        ("y ~ dose", {"Dose": [1, 2]}, "Did you mean 'Dose'?"),
        ("y ~ km/h", {"km/h": [1, 2]}, "`km/h`"),
        ("y ~ f", {"f": ["a", "a"]}, "only one level"),
        ("y ~ f + fb", {"f": ["a", "b"], "fb": [1, 2]}, "both be named 'fb'"),
        ("y ~ 0 + Intercept", {"Intercept": [1, 2]}, "Rename it"),
        ("y ~ day", {"day": pd.to_datetime(["2020-01-01", "2020-01-02"])}, "days since"),
        ("y ~ x", {"x": [[1], [2]]}, "one value"),
    ],
)
def test_bad_data_name_the_cause(encoder, formula, data, message):
    with pytest.raises(DataError, match=re.escape(message)):
        encoder(formula, {"y": [1.0, 2.0], **data})


def test_bad_tables_name_the_cause(encoder, table):
    for data, message in [
        (table.iloc[:0], "no rows"),
        (table.to_numpy(), "DataFrame"),
        (table[["y", "x", "x"]], "more than one column named 'x'"),
        (table.set_index("x"), "reset_index"),
    ]:
        with pytest.raises(DataError, match=message):
            encoder("y ~ x", data)


def test_the_callers_frame_and_ours_are_apart(encoder, table, assert_same_design):
    formula, data = "y | weights(n) ~ x + b + offset(z) + (x | g)", table.copy()
    fitted = encoder(formula, data)
    pd.testing.assert_frame_equal(data, table)
    data.loc[:, ["y", "x", "z", "n", "g"]] = 0
    data.index.name = "changed"
    pd.testing.assert_frame_equal(fitted.data, table[fitted.data.columns])
    assert_same_design(fitted.design, encoder(formula, table).design)
