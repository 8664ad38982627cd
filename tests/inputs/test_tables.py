"""Tables of other libraries, and new rows with gaps."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import torchbayes as tb

pl = pytest.importorskip("polars")

FORMULA, PRIORS = "y ~ x + arm + (1 | g)", {"b": "normal(0, 1)"}
COLUMNS = {"y": [1.0, 2.5, 2.0, 4.5, 4.0, 3.0], "x": [0, 1, 2, 3, 4, 6], "arm": [*"bababb"], "g": [*"ppqqrr"]}
KINDS = {
    "dict": dict,
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "dict of series": lambda columns: {name: pl.Series(values) for name, values in columns.items()},
    "categorical": lambda columns: pl.DataFrame(columns, schema_overrides={"arm": pl.Categorical}),
}


@pytest.fixture(scope="module")
def fit():
    return tb.Regression(FORMULA, pd.DataFrame(COLUMNS), priors=PRIORS).fit_svi(draws=200, seed=1, progress=False)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_gives_what_pandas_gives(fit, kind):
    table, frame = KINDS[kind](COLUMNS), pd.DataFrame(COLUMNS)
    for model in tb.Regression(FORMULA, table), tb.Regression("y ~ 1", frame).update(formula=FORMULA, data=table):
        ours, theirs = (each.program.design.predictors[0] for each in (model, fit))
        assert ours.coefficients == theirs.coefficients
        assert_array_equal(ours.matrix, theirs.matrix)
    assert_frame_equal(fit.fitted(table), fit.fitted(frame))
    assert_array_equal(fit.log_lik(table), fit.log_lik(frame))
    assert_array_equal(*(tb.avg_predictions(fit, newdata=each, by="arm") for each in (table, frame)))
    assert_array_equal(*(tb.contrast(fit, each, frame[::-1].reset_index()) for each in (pl.DataFrame(COLUMNS), frame)))


def test_a_column_of_another_library_is_a_value_for_each_row(fit):
    expected = tb.avg_predictions(fit, by=COLUMNS["arm"])
    for column in pl.Series(COLUMNS["arm"]), pa.chunked_array([COLUMNS["arm"]]):
        assert_array_equal(tb.avg_predictions(fit, by=column), expected)


def test_long_identifiers_beside_a_null_stay_distinct():
    table = pl.DataFrame({"y": [1.0, 2, 3], "g": [2**60, 2**60 + 1, None]})
    with pytest.warns(tb.DataWarning, match="Dropped 1 of 3"):
        assert tb.Regression("y ~ (1 | g)", table).program.groups[0][0].levels == (str(2**60), str(2**60 + 1))


def test_an_enum_is_an_ordered_factor():
    table = pl.DataFrame({"y": pl.Series(["low", "high", "mid"], dtype=pl.Enum(["low", "mid", "high"]))})
    assert tb.Regression("y ~ 1", table, "cumulative").program.design.response.values.tolist() == [1, 3, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [({"y": [1, 2], "x": [1]}, "as long as the others"), ({}, "no rows"), (np.zeros((2, 2)), "type ndarray")],
)
def test_what_is_no_table_is_refused(data, message):
    with pytest.raises(tb.DataError, match=message):
        tb.Regression("y ~ x", data)


@pytest.mark.parametrize("gaps", [[1, 4], range(6)])
@pytest.mark.parametrize("column", ["x", "arm", "g"])
def test_new_rows_with_a_missing_predictor_keep_their_place(fit, column, gaps):
    whole = pd.DataFrame(COLUMNS, index=[*"aabbcc"])
    is_gap = np.isin(range(6), gaps)
    new = whole.assign(**{column: whole[column].mask(is_gap)})
    with pytest.warns(tb.DataWarning, match=f"{len(gaps)} of the 6 new rows have missing values in '{column}'"):
        means, draws, scores = fit.fitted(new), fit.predict(new, summary=False), fit.log_lik(new)
    assert_frame_equal(means, fit.fitted(whole).mul(np.where(is_gap, np.nan, 1), axis=0))
    assert_array_equal(np.isnan(draws), np.broadcast_to(is_gap, (200, 6)))
    np.testing.assert_allclose(scores, np.where(is_gap, np.nan, fit.log_lik(whole)))


def test_a_gap_in_a_column_that_is_not_read_does_no_harm(fit):
    assert fit.fitted({"x": 1, "arm": "a", "g": None, "y": None}, groups=False).notna().all(axis=None)
