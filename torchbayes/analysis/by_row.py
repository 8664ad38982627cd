"""An argument that gives a value for each row, put in the order of the rows."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import InputError, listing, suggestion
from torchbayes.formula import Encoder, Integers
from torchbayes.formula.tables import as_column


def values_by_row(
    option: str, given: Any, labels: pd.Index, *, dropped: Sequence[int] | Integers = (), has_labels: bool = True
) -> pd.Series:
    """One value for each of the rows that `labels` names. A Series is matched by its index, and all else by position.

    Args:
        dropped: The positions, in the table that the rows came from, of those that were left out.
        has_labels: False where `labels` only counts the rows, so that a Series is taken in its order too.

    >>> values_by_row("folds", pd.Series([1, 2, 3], index=["c", "b", "a"]), pd.Index(["a", "c"])).tolist()
    [3, 1]
    >>> values_by_row("folds", [3, 2, 1], pd.Index(["a", "c"]), dropped=[1]).tolist()
    [3, 1]
    """
    given = as_column(given)
    form = f"{option} must have a value for each of the {len(labels):,} rows, as a Series with the data's index"
    if not pd.api.types.is_list_like(given) or isinstance(given, Mapping | Set) or getattr(given, "ndim", 1) != 1:
        raise InputError(f"{form}, or as a list or a flat array.")
    values = given if isinstance(given, pd.Series) else pd.Series(given if hasattr(given, "dtype") else list(given))
    is_whole_table = len(values) == len(labels) + len(dropped)
    in_order = values.iloc[np.delete(np.arange(len(values)), dropped)] if is_whole_table else values
    if isinstance(given, pd.Series) and has_labels and not in_order.index.equals(labels):
        in_order = _by_label(option, given, labels)
    if len(in_order) != len(labels):
        raise InputError(f"{form} or in the rows' order, but it has {len(values):,}.")
    if (missing := in_order.isna().to_numpy()).any():
        raise InputError(f"{option} can have no missing value, but has one for the rows {listing(labels[missing])}.")
    return in_order.set_axis(labels)


def column_by_row(option: str, given: Any, encoder: Encoder, newdata: pd.DataFrame | None) -> pd.Series:
    """The same for the fitted rows, or for those of `newdata`. It may also be the name of one of their columns."""
    data = encoder.data if newdata is None else newdata
    if isinstance(given, str):
        if given not in data:
            names = list(map(str, data.columns))
            advice = f" A fit keeps only the columns of its formula: pass newdata=data, or {option}=data[{given!r}]."
            raise InputError(
                f"There is no column {given!r} for `{option}`.{suggestion(given, names)} "
                f"The columns are {listing(names, 12)}.{advice * (newdata is None)}"
            )
        given = data[given]
    return values_by_row(option, given, data.index, dropped=encoder.dropped_positions if newdata is None else ())


def _by_label(option: str, given: pd.Series, labels: pd.Index) -> pd.Series:
    remedy = "Give it the data's index, or pass `.to_numpy()` to take its values in order."
    if given.index.nlevels != labels.nlevels:
        raise InputError(f"{option} is matched to the rows by its index, which has other levels than theirs. {remedy}")
    if (absent := ~labels.isin(given.index)).any():
        raise InputError(
            f"{option} is matched to the rows by its index, which lacks {listing(labels[absent].unique())}. {remedy}"
        )
    used = given[given.index.isin(labels)]
    distinct = used[~pd.DataFrame({"label": used.index.factorize()[0], "value": used.array}).duplicated().to_numpy()]
    # A Series that is numbered afresh has all the labels of a concatenated table, and means other rows by them.
    is_renumbered = labels.has_duplicates and given.index.is_unique and len(given) >= len(labels)
    if distinct.index.has_duplicates or is_renumbered:
        repeated = labels[labels.duplicated()] if is_renumbered else distinct.index[distinct.index.duplicated()]
        raise InputError(
            f"{option} is matched to the rows by its index, but the labels {listing(repeated.unique())} each stand "
            "for several rows. Call reset_index() on the data first, or pass `.to_numpy()` to take its values in order."
        )
    return distinct.reindex(labels)
