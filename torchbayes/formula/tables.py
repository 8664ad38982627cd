"""A user's table, of any library, as a pandas DataFrame; and the columns that a formula reads from it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.typing import IntoFrame

from torchbayes.errors import DataError, listing, suggestion
from torchbayes.formula.syntax import Name

Table: TypeAlias = pd.DataFrame | Mapping[str, Any] | IntoFrame


def as_table(data: Table, argument: str) -> pd.DataFrame:
    """A pandas DataFrame is returned as it is. In a dict, a single value serves every row.

    >>> as_table({"x": [1, 2], "arm": "B"}, "newdata").to_dict("list")
    {'x': [1, 2], 'arm': ['B', 'B']}
    """
    table = _converted(data, argument)
    if not len(table):
        raise DataError(f"{argument} has no rows. Check the filter or the file that it came from.")
    if isinstance(table.columns, pd.MultiIndex):
        raise DataError(f"The columns of {argument} have several levels of names. Give each one plain name.")
    return table


def is_frame(data: object) -> bool:
    """Whether it is a data frame of any library."""
    return isinstance(data, pd.DataFrame) or isinstance(_wrapped(data), nw.DataFrame | nw.LazyFrame)


def as_column(values: Any) -> Any:
    """A column of another library as a pandas array, which has no index to be matched by. Anything else as it is."""
    column = values if isinstance(values, pd.Series | pd.DataFrame) else _wrapped(values)
    return _from_narwhals(column).array if isinstance(column, nw.Series) else values


def select_columns(data: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if name not in data:
            present = [str(column) for column in data.columns]
            advice = suggestion(name, present)
            if name in data.index.names:
                advice = " It is in the index: call reset_index() first."
            elif quoted := [x for x in present if name in x and Name(x, x).source != x]:
                advice = f" Did you mean `{quoted[0]}`? Such a name needs backticks."
            elif name in present:
                advice = " Column names must be strings: call rename(columns=str) first."
            raise DataError(f"The data have no column {name!r}.{advice} The columns are {listing(present, limit=20)}.")
    used = data[wanted]
    if used.columns.has_duplicates:
        twice = used.columns[used.columns.duplicated()].unique()
        raise DataError(f"The data have more than one column named {listing(twice)}. Rename or drop the others.")
    return used


def missing_in(data: pd.DataFrame, names: Iterable[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """The rows and the columns that have missing values."""
    rows, columns = np.zeros(len(data), dtype=bool), []
    for name in dict.fromkeys(names):
        if (gaps := np.asarray(pd.isna(data[name].array))).any():
            rows |= gaps
            columns.append(name)
    return rows, tuple(columns)


def _wrapped(data: Any) -> Any:
    return nw.from_native(data, pass_through=True, allow_series=True)


def _converted(data: Any, argument: str) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, Mapping):
        columns = {name: as_column(values) for name, values in data.items()}
        is_one_row = columns and not any(map(pd.api.types.is_list_like, columns.values()))
        try:
            return pd.DataFrame([columns] if is_one_row else columns)
        except (TypeError, ValueError) as error:
            raise DataError(f"Each column of {argument} must be flat, and as long as the others ({error}).") from None
    if not is_frame(data):
        raise DataError(
            f"{argument} must be a table: a pandas or polars DataFrame, an Arrow table, or a dict of columns. "
            f"This is of the type {type(data).__name__}."
        )
    frame = _wrapped(data)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    return pd.DataFrame({name: _from_narwhals(frame[name]) for name in frame.columns})


def _from_narwhals(column: nw.Series[Any]) -> pd.Series:
    if column.dtype.is_integer() and column.null_count():
        return pd.Series(pd.array(column.to_list()))  # Floats would merge identifiers above 2⁵³.
    if isinstance(column.dtype, nw.Enum):
        return column.cast(nw.String).to_pandas().astype(pd.CategoricalDtype(column.dtype.categories, ordered=True))
    # The categories of a polars Categorical come in the order first met, which must not choose the reference level.
    if column.dtype == nw.Categorical and column.implementation.is_polars():
        return column.cast(nw.String).to_pandas()
    return column.to_pandas()
