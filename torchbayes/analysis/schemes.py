"""Models can be compared only under the same kind of cross-validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import DiagnosticWarning, InputError, warn
from torchbayes.numerics.arrays import Integers

_SAME_CALL = "the same k, group and seed, or the same folds"


@dataclass(frozen=True, eq=False)
class Scheme:
    """What was held out together.

    Attributes:
        groups: The grouping whose levels were held out whole; None for rows.
        folds: Each row's fold, renumbered in order of appearance; None for one observation at a time.
        has_series: Whether held-out rows were predicted from earlier held-out ones.
    """

    groups: str | None = None
    folds: Integers | None = None
    num_folds: int = 0
    has_series: bool = False

    @classmethod
    def of(cls, result: Any) -> "Scheme":
        """Of a result of `kfold`; anything else leaves one out."""
        if (folds := getattr(result, "folds", None)) is None:
            return cls()
        groups, repeats = getattr(result, "held_out_groups", None), getattr(result, "repeats", None)
        numbers, distinct = pd.factorize(np.asarray(folds))
        count = getattr(result, "num_refits", len(distinct))
        if groups is None and count == (len(numbers) if repeats is None else repeats.sum()):
            return cls()
        return cls(groups, numbers, count, getattr(result, "has_series", False))

    def has_folds_of(self, other: "Scheme") -> bool:
        if self.folds is None or other.folds is None:
            return self.folds is other.folds
        return self.num_folds == other.num_folds and np.array_equal(self.folds, other.folds)

    def __str__(self) -> str:
        if self.folds is None:
            return "one row at a time"
        return f"{'rows' if self.groups is None else f'whole levels of {self.groups!r}'} in {self.num_folds:,} folds"


def check_same_scheme(purpose: str, schemes: Mapping[str, Scheme]) -> None:
    """Refuse results that answer different questions, and warn of those that answer one question in unlike ways."""
    caveats = []
    for (name, first), (other, second) in combinations(schemes.items(), 2):
        if first.has_folds_of(second):
            if first.has_series != second.has_series:
                warn(
                    f"Only {name if first.has_series else other!r} has a series, and so predicts a held-out row from "
                    "earlier ones. Group effects learn nothing from those here, which counts against a model that "
                    "relies on them. Prefer loo.",
                    DiagnosticWarning,
                )
            continue
        both = f"{name!r} held out {first}, and {other!r} {second}"
        if first.groups != second.groups:
            raise InputError(
                f"{purpose} needs one kind of cross-validation, but {both}. Their elpd differ even for one model, "
                f"since a group that the fit never saw is harder to predict. Run kfold on each with {_SAME_CALL}."
            )
        if first.num_folds != second.num_folds:
            caveats.append(f"{both}. Fewer folds leave less to learn from, which lowers elpd whatever the model.")
        else:
            caveats.append(f"{name!r} and {other!r} have different folds, so part of their difference is chance.")
    if caveats:
        remedy = "loo for each, or kfold" if all(each.groups is None for each in schemes.values()) else "kfold for each"
        warn(f"{caveats[0]} Use {remedy} with {_SAME_CALL}.", DiagnosticWarning)
