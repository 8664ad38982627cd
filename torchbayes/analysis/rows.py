"""Models can be compared only on the same observations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchbayes.analysis.checks import is_same, response_columns
from torchbayes.errors import DataError
from torchbayes.formula.design import Response
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results import Fit
from torchbayes.results.categories import observed_values


@dataclass(frozen=True, eq=False)
class Rows:
    """What is known of a result's observations. A Pyro model has no labels, and may have no values."""

    observed: Floats | None
    labels: pd.Index | None = None
    responses: tuple[Response, ...] = ()

    @property
    def has_weights(self) -> bool:
        return any(response.weights is not None for response in self.responses)

    @classmethod
    def of(cls, fit: Fit) -> "Rows":
        """Several responses are side by side in the order of their names, whatever that of the formulas."""
        if not fit.is_regression:
            return cls(fit.observed)
        return cls.of_program(fit.program)

    @classmethod
    def of_program(cls, program: Program) -> "Rows":
        design = program.design
        if not program.is_joint:
            return cls(observed_values(program), design.row_labels, design.responses)
        columns, responses = [], tuple(sorted(design.responses, key=lambda each: each.name))
        for response in responses:
            own = observed_values(program.of_response(response.name))
            columns.append(np.full((design.num_rows, *own.shape[1:]), np.nan))
            columns[-1][slice(None) if response.is_outside is None else response.is_outside == 0] = own
        return cls(np.column_stack(columns), design.row_labels, responses)


def check_same_rows(purpose: str, rows: Mapping[str, Rows]) -> None:
    (first_name, first), *others = rows.items()
    for name, other in others:
        if difference := _difference(first, other):
            raise DataError(f"{purpose} needs the same observations, but {first_name!r} and {name!r} {difference}")


def _difference(first: Rows, second: Rows) -> str | None:
    if first.observed is None or second.observed is None:
        return None
    if first.responses and second.responses and len(first.responses) != len(second.responses):
        return "have different numbers of responses. Score the one that they share, as in loo(fit, response=...)."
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
    for one, other in zip(first.responses, second.responses, strict=False):
        theirs = response_columns(other)
        for name, column in response_columns(one).items():
            if not is_same(column, theirs[name]):
                return f"differ in the response's {name}. Give both the same left side of the formula."
    return None


class Scored:
    """A result with a log predictive density for each row."""

    pointwise: Floats
    repeats: Integers | None

    @property
    def elpd(self) -> float:
        """The expected log predictive density, summed over the rows. Higher is better.

        NaN if a row has none, as where a fold failed, since a partial sum would flatter.
        """
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        """Of `elpd`."""
        return standard_error(self.pointwise, self.repeats)


def standard_error(pointwise: Floats, repeats: Integers | None) -> float:
    """Of the sum, over the observations that the rows stand for."""
    counts = np.ones(len(pointwise)) if repeats is None else repeats
    if (total := counts.sum()) < 2:
        return math.nan
    deviations = pointwise / np.maximum(counts, 1) - pointwise.sum() / total
    return math.sqrt(total / (total - 1) * (counts @ deviations**2))
