"""The contrasts that a table keeps for its categorical columns, as an R data frame does for its factors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, DataWarning, listing, warn
from torchbayes.formula.factors import NAMED_CONTRASTS, ContrastMatrix, Factor, factorize, is_categorical, label_of

# By column: its `levels`, and a `coding`, which is the name of a kind of contrasts or lists of numbers by name.
# These are plain lists and dicts, since pandas compares attributes when it joins tables and writes them as JSON.
StoredContrasts = dict[str, dict[str, Any]]


def usable_contrasts(data: pd.DataFrame, columns: Iterable[str]) -> StoredContrasts:
    """Those in `data.attrs` for these columns. As in R, they lapse where the rows have other levels."""
    stored, usable = data.attrs.get("contrasts"), {}
    for name in columns:
        if not isinstance(stored, Mapping) or name not in stored or not is_categorical(data[name]):
            continue
        own, levels = _checked(name, stored[name]), list(factorize(data[name]).levels)
        if own["levels"] == levels:
            usable[name] = own
        else:
            warn(
                f"The contrasts stored for {name!r} are not used: they are for the levels {listing(own['levels'])}, "
                f"but the model's rows have {listing(levels)}. Choose others in the formula, as in C(f, sum).",
                DataWarning,
            )
    return usable


def with_stored_contrasts(factor: Factor, name: str, stored: StoredContrasts) -> Factor:
    if name not in stored:
        return factor
    coding = stored[name]["coding"]
    if not isinstance(coding, str):
        return replace(factor, contrasts=ContrastMatrix(tuple(coding), np.column_stack(list(coding.values()))))
    if coding not in NAMED_CONTRASTS:
        raise DataError(
            f"The contrasts of {name!r} are stored as the name of an R function, {coding!r}, that is not known "
            "here. In R, store the matrix that it gives; or choose contrasts in the formula, as in C(f, sum)."
        )
    return replace(factor, contrasts=coding)


def _checked(name: str, entry: Any) -> dict[str, Any]:
    try:
        levels, coding = [label_of(level) for level in entry["levels"]], entry["coding"]
        if isinstance(coding, str):
            return {"levels": levels, "coding": coding}
        matrix = np.array(list(coding.values()), dtype=float)
        if matrix.shape[1:] == (len(levels),) and np.isfinite(matrix).all():
            return {"levels": levels, "coding": dict(zip(map(str, coding), matrix.tolist(), strict=True))}
    except (TypeError, ValueError, LookupError, AttributeError):
        pass
    raise DataError(
        f"Cannot read the contrasts of {name!r} in data.attrs['contrasts']. Each needs a finite number for "
        "every level, as in {'levels': ['a', 'b'], 'coding': {'diff': [-0.5, 0.5]}}."
    )
