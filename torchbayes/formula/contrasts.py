"""Contrast matrices, and those that a table keeps for its columns, as an R data frame does for its factors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import DiffContrasts, HelmertContrasts, PolyContrasts, SumContrasts

from torchbayes.errors import DataError, DataWarning, FormulaError, listing, warn
from torchbayes.formula.factors import (
    MAX_DEGREE,
    NAMED_CONTRASTS,
    ContrastMatrix,
    Factor,
    factorize,
    is_categorical,
    label_of,
)

# By column: its `levels`, and a `coding`, which is the name of a kind of contrasts or lists of numbers by name.
# These are plain lists and dicts, since pandas compares attributes when it joins tables and writes them as JSON.
StoredContrasts = dict[str, dict[str, Any]]

_CODINGS = {"sum": SumContrasts(), "helmert": HelmertContrasts(), "poly": PolyContrasts(), "sdif": DiffContrasts()}


def contrast_names(kind: str, levels: Sequence[str]) -> tuple[str, ...]:
    """What each column adds to the factor's name."""
    numbers = [str(number) for number in range(1, len(levels))]
    if kind == "poly":
        return (".L", ".Q", ".C", *(f"^{number}" for number in numbers[3:]))[: len(numbers)]
    if kind == "sdif":
        return tuple(f"{later}-{earlier}" for earlier, later in pairwise(levels))
    return tuple(levels[1:] if kind == "treatment" else numbers)


def named_matrix(kind: str, levels: Sequence[str]) -> ContrastMatrix:
    if kind == "poly" and len(levels) > MAX_DEGREE + 1:
        raise FormulaError(f"Polynomial contrasts allow {MAX_DEGREE + 1} levels, not {len(levels):,}. Choose others.")
    if kind == "treatment":
        values = np.eye(len(levels))[:, 1:]
    else:
        values = _CODINGS[kind].get_coding_matrix(list(range(len(levels)))).to_numpy(dtype=float)
    return ContrastMatrix(contrast_names(kind, levels), values)


def completed(matrix: ContrastMatrix, levels: Sequence[str], width: int, term: str) -> ContrastMatrix:
    """The first `width` columns. As in R, those that are lacking are made orthogonal to the rest and to a constant."""
    if len(matrix.values) != len(levels):
        raise DataError(
            f"The contrasts in {term} have {len(matrix.values)} rows, and need one for each of the {len(levels)} "
            f"levels that occur: {listing(levels, limit=10)}."
        )
    given = np.column_stack([np.ones(len(levels)), matrix.values[:, :width]])
    if np.linalg.matrix_rank(given) < given.shape[1]:
        raise DataError(f"A contrast in {term} is constant, or follows from the others. Change it or leave it out.")
    # Whole numbers, such as -3, -1, 1, 3, can make a pivot zero. The nudge makes it positive, as R takes it to be.
    nudge = 1e-14 * np.eye(*given.shape) * np.ptp(given, axis=0)
    values = np.hstack([given, np.linalg.qr(given + nudge, "complete")[0][:, given.shape[1] :]])[:, 1 : width + 1]
    names = (*matrix.names, *[""] * width)[:width]
    if not any(names) or len(set(names)) < width:
        names = tuple(name or str(number + 1) for number, name in enumerate(names))
    return ContrastMatrix(names, values)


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
        if isinstance(coding, pd.DataFrame):
            coding = coding.rename(index=label_of).loc[levels].to_dict("list")
        elif not isinstance(coding, Mapping):  # A matrix, with a row for each level.
            coding = dict(enumerate(np.array(coding, dtype=float).reshape(len(coding), -1).T, start=1))
        matrix = np.array(list(coding.values()), dtype=float)
        if matrix.shape[1:] == (len(levels),) and np.isfinite(matrix).all():
            return {"levels": levels, "coding": dict(zip(map(str, coding), matrix.tolist(), strict=True))}
    except (TypeError, ValueError, LookupError, AttributeError):
        pass
    raise DataError(
        f"Cannot read the contrasts of {name!r} in data.attrs['contrasts']. Each needs a finite number for "
        "every level, as in {'levels': ['a', 'b'], 'coding': {'diff': [-0.5, 0.5]}}."
    )
