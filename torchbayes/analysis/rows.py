"""Models can be compared only on the same observations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchbayes.analysis.checks import is_same, response_columns
from torchbayes.errors import DataError
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results import Fit


@dataclass(frozen=True, eq=False)
class Rows:
    """What is known of a result's observations. A Pyro model has no labels, and may have no values."""

    observed: Floats | None
    labels: pd.Index | None = None
    response: Response | None = None

    @classmethod
    def of(cls, fit: Fit) -> "Rows":
        if not fit.is_regression:
            return cls(fit.observed)
        return cls(fit.observed, fit.program.design.row_labels, fit.program.design.response)


def check_same_rows(purpose: str, rows: Mapping[str, Rows]) -> None:
    (first_name, first), *others = rows.items()
    for name, other in others:
        if difference := _difference(first, other):
            raise DataError(f"{purpose} needs the same observations, but {first_name!r} and {name!r} {difference}")


def _difference(first: Rows, second: Rows) -> str | None:
    if first.observed is None or second.observed is None:
        return None
    same_rows = "Fit both to the same rows in the same order, after dropping those that either model lacks."
    if len(first.observed) != len(second.observed):
        return f"have {len(first.observed):,} and {len(second.observed):,} rows. {same_rows}"
    # Equal values identify the rows whatever their labels, unless few of them are distinct.
    has_labels = first.labels is not None and second.labels is not None
    is_relabelled = has_labels and not pd.Index(first.labels).equals(second.labels)
    # A Pyro model may hold the same data in single precision.
    is_equal = is_same(first.observed, second.observed) or any(
        np.array_equal(one.astype(np.float32), other)
        for one, other in [(first.observed, second.observed), (second.observed, first.observed)]
    )
    if is_relabelled and not (is_equal and 2 * len(np.unique(first.observed)) > len(first.observed)):
        return f"have different rows, by their index. {same_rows}"
    if not is_equal:
        return (
            "have different responses, such as y and log(y), whose densities cannot be compared. Model the "
            "same column in both: for a log scale, use family='lognormal' on y."
        )
    if first.response and second.response:
        theirs = response_columns(second.response)
        for name, column in response_columns(first.response).items():
            if not is_same(column, theirs[name]):
                return f"differ in the response's {name}. Give both the same left side of the formula."
    return None


def standard_error(pointwise: Floats, repeats: Integers | None) -> float:
    """Of the sum, over the observations that the rows stand for."""
    counts = np.ones(len(pointwise)) if repeats is None else repeats
    if (total := counts.sum()) < 2:
        return math.nan
    deviations = pointwise / np.maximum(counts, 1) - pointwise.sum() / total
    return math.sqrt(total / (total - 1) * (counts @ deviations**2))
