"""A DataFrame, with its types and its index, as numeric arrays and a description that JSON can hold."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from itertools import count
from numbers import Integral
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from torchbayes.results.storage.arrays import ArrayStore

Description = dict[str, Any]


class TableWriter:
    def __init__(self, arrays: ArrayStore, group: str) -> None:
        # Numbered, since a column's name can hold "/", which a variable's cannot.
        self._arrays, self._paths = arrays, (f"{group}/array{number}" for number in count())

    def table(self, table: pd.DataFrame) -> Description:
        columns = {name: self._column(column) for name, column in table.items()}
        return {"index": self._index(table.index), "columns": columns}

    def _index(self, index: pd.Index) -> Description:
        names = {"names": [_describe_cell(name) for name in index.names]}
        if isinstance(index, pd.RangeIndex):
            return names | {"range": [index.start, index.stop, index.step]}
        if isinstance(index, pd.MultiIndex):
            return names | {"levels": [self._column(index.get_level_values(k)) for k in range(index.nlevels)]}
        return names | {"labels": self._column(index)}

    def _column(self, column: pd.Series | pd.Index) -> Description:
        dtype = column.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            categories = self._column(dtype.categories)
            return {
                "codes": self._put(column.array.codes),
                "categories": categories,
                "ordered": dtype.ordered,
            }
        if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
            return {"numbers": self._put(column.to_numpy())}
        if isinstance(dtype, np.dtype):
            # Not pd.factorize, to which 1, 1.0 and True are one value, and None and NaN too.
            seen: dict[Any, int] = {}
            cells = [_describe_cell(value) for value in column]
            codes = np.array([seen.setdefault(cell, len(seen)) for cell in cells], dtype=np.intp)
            return {"codes": self._put(codes), "cells": list(seen), "dtype": "object"}
        codes, distinct = pd.factorize(column)
        description = {"codes": self._put(codes), "dtype": str(dtype)}
        if dtype.kind in "biuf":
            return description | {"distinct": self._put(np.asarray(distinct, dtype=dtype.type))}
        return description | {"cells": [_describe_cell(value) for value in distinct]}

    def _put(self, array: np.ndarray) -> Description:
        return self._arrays.put(next(self._paths), array)


def read_table(arrays: ArrayStore, description: Description) -> pd.DataFrame:
    columns = {name: _read_column(arrays, column) for name, column in description["columns"].items()}
    return pd.DataFrame(columns).set_axis(_read_index(arrays, description["index"]))


def _read_index(arrays: ArrayStore, description: Description) -> pd.Index:
    names = [_read_cell(name) for name in description["names"]]
    if "range" in description:
        return pd.RangeIndex(*description["range"], name=names[0])
    if "labels" in description:
        return _as_index(_read_column(arrays, description["labels"])).set_names(names)
    levels = [_as_index(_read_column(arrays, level)) for level in description["levels"]]
    return pd.MultiIndex.from_arrays(levels, names=names)


def _as_index(column: pd.Series) -> pd.Index:
    return pd.Index(column, dtype=column.dtype, tupleize_cols=False)


def _read_column(arrays: ArrayStore, description: Description) -> pd.Series:
    if "numbers" in description:
        return pd.Series(arrays.get(description["numbers"]))
    codes = arrays.get(description["codes"])
    if "categories" in description:
        categories = _as_index(_read_column(arrays, description["categories"]))
        return pd.Series(pd.Categorical.from_codes(codes, categories, description["ordered"]))
    if "distinct" in description:
        values = arrays.get(description["distinct"])
    else:
        values = np.fromiter(map(_read_cell, description["cells"]), dtype=object)
    try:
        distinct = pd.Series(values, dtype=description["dtype"])
    except (TypeError, NotImplementedError, ImportError):
        # pandas cannot make this type from its name, or not without pyarrow. The values are still the same.
        distinct = pd.Series(values).infer_objects()
    return distinct.reindex(codes).reset_index(drop=True)  # The code -1 gives a missing value.


def _parsed(kind: Any, text: Callable[[Any], str] = str, parse: Any = None) -> tuple[Any, Any, Any]:
    return kind, lambda value: (text(value),), parse or kind


def _zone(value: pd.Timestamp) -> str | None:
    return getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)


def _timestamp(text: str, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)


# By tag: the type of a cell, its parts, and how to make it from those. Subclasses come before their parents.
_CELLS: dict[str, tuple[Any, Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    "none": (type(None), lambda _: (), lambda: None),
    "na": (type(pd.NA), lambda _: (), lambda: pd.NA),
    "nat": (type(pd.NaT), lambda _: (), lambda: pd.NaT),
    "bool": (bool | np.bool_, lambda value: (bool(value),), bool),
    "datetime64": _parsed(np.datetime64),
    "timedelta64": (
        np.timedelta64,
        lambda value: (int(value.astype("int64")), np.datetime_data(value.dtype)[0]),
        np.timedelta64,
    ),
    "int": (Integral, lambda value: (int(value),), int),
    "float": _parsed(float, float.__repr__),
    "float32": _parsed(np.float32),
    "decimal": _parsed(Decimal),
    "fraction": _parsed(Fraction),
    "uuid": _parsed(UUID),
    "bytes": _parsed(bytes, bytes.hex, bytes.fromhex),
    "timestamp": (pd.Timestamp, lambda value: (value.isoformat(), _zone(value)), _timestamp),
    "datetime": _parsed(datetime.datetime, parse=datetime.datetime.fromisoformat),
    "date": _parsed(datetime.date, parse=datetime.date.fromisoformat),
    "time": _parsed(datetime.time, parse=datetime.time.fromisoformat),
    "duration": _parsed(pd.Timedelta),
    "timedelta": (
        datetime.timedelta,
        lambda value: (value.days, value.seconds, value.microseconds),
        datetime.timedelta,
    ),
    "period": (pd.Period, lambda value: (str(value.start_time), value.freqstr), pd.Period),
    "interval": (
        pd.Interval,
        lambda value: (_describe_cell(value.left), _describe_cell(value.right), value.closed),
        lambda left, right, closed: pd.Interval(_read_cell(left), _read_cell(right), closed),
    ),
    "tuple": (
        tuple,
        lambda value: tuple(map(_describe_cell, value)),
        lambda *parts: tuple(map(_read_cell, parts)),
    ),
}


def _describe_cell(value: object) -> Any:
    """Text, or a tag and its parts. Any other object is kept as its text, which is all a formula reads."""
    if not isinstance(value, str):
        for tag, (kind, parts, _) in _CELLS.items():
            if isinstance(value, kind):
                return (tag, *parts(value))
    return str(value)


def _read_cell(cell: Any) -> Any:
    return cell if isinstance(cell, str) else _CELLS[cell[0]][2](*cell[1:])
