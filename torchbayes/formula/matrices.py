"""The matrices of `data2`, which are matched to a factor's levels by their labels."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, FormulaError, InputError, listing, suggestion
from torchbayes.formula.factors import Factor, factorize, match_levels
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.learned import State
from torchbayes.formula.syntax import Name, Node
from torchbayes.numerics.arrays import Floats

MAX_LEVELS = 5_000
_KEY = "data2"


def checked_data2(data2: object) -> Mapping[str, object]:
    if data2 is not None and not isinstance(data2, Mapping):
        raise InputError(
            f"data2 must be a dict of tables by name, such as {{'A': frame}}, not a {type(data2).__name__}."
        )
    return data2 or {}


def learned_data2(state: State) -> dict[str, pd.DataFrame]:
    """The matrices that a formula read, as they could be given again."""
    return {name: pd.DataFrame(values, labels, labels) for name, (labels, values) in state.get(_KEY, {}).items()}


def matrix_of_levels(node: Node, levels: Sequence[str], subject: str, scope: Interpreter) -> Floats:
    """A symmetric matrix's rows and columns for these levels, in their order. It may have others too."""
    if not isinstance(node, Name):
        raise FormulaError(f"{node.text!r} must be the name of a matrix in data2, without quotes.")
    kept = scope.learn(_KEY, dict)
    if node.name not in kept:
        kept[node.name] = _read(node.name, scope.data2)
    labels, values = kept[node.name]
    wanted = Factor(np.arange(len(levels)), tuple(levels), is_text=True)
    places = match_levels(wanted, Factor(np.empty(0, np.intp), tuple(labels), is_text=True), subject)
    if (places < 0).any():
        missing = [level for level, place in zip(levels, places, strict=True) if place < 0]
        raise DataError(
            f"The matrix {node.name!r} lacks these levels of {subject!r}: {listing(missing)}. Its labels are "
            f"{listing(labels)}. Label its rows and columns with the levels, or drop those rows of the data."
        )
    return values[np.ix_(places, places)]


def _read(name: str, data2: Mapping[str, object]) -> tuple[list[str], Floats]:
    if name not in data2:
        raise DataError(f"data2 has no matrix {name!r}.{suggestion(name, data2)} Pass it as data2={{{name!r}: frame}}.")
    frame = data2[name]
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"The matrix {name!r} needs labels, to be matched to the levels. "
            f"Pass pandas.DataFrame({name}, labels, labels)."
        )
    if frame.shape[0] != frame.shape[1] or not 2 <= len(frame) <= MAX_LEVELS:
        raise DataError(
            f"The matrix {name!r} must be square, with 2 to {MAX_LEVELS:,} rows, but has {frame.shape[0]:,} rows and "
            f"{frame.shape[1]:,} columns. If its labels are in a column, make that the index."
        )
    rows, columns = (factorize(pd.Series(each)) for each in (frame.index, frame.columns))
    if min(len(rows.levels), len(columns.levels)) < len(frame):
        raise DataError(f"The matrix {name!r} has a label twice. Give each row and each column its own.")
    # An axis that only counts, beside one that has labels, has none.
    counts = [each.equals(pd.RangeIndex(len(frame))) for each in (frame.index, frame.columns)]
    if counts[0] != counts[1] and set(rows.levels) != set(columns.levels):
        rows = columns = columns if counts[0] else rows
    order = match_levels(rows, columns, name)[rows.codes]
    if (order < 0).any():
        raise DataError(f"The rows and the columns of the matrix {name!r} have different labels. Give them the same.")
    try:
        values = frame.to_numpy(dtype=float)[:, np.argsort(columns.codes)[order]]
    except (TypeError, ValueError):
        values = np.full(frame.shape, np.nan)
    labels = [rows.levels[code] for code in rows.codes]
    if not np.isfinite(values).all():
        raise DataError(f"The matrix {name!r} must hold only finite numbers. Fill in or correct the other cells.")
    gaps = np.abs(values - values.T)
    if gaps.max() > 1e-6 * np.abs(values).max():
        first, second = (labels[each] for each in np.unravel_index(gaps.argmax(), gaps.shape))
        raise DataError(f"The matrix {name!r} is not symmetric, as at {first!r} and {second!r}. Correct it.")
    return labels, (values + values.T) / 2
