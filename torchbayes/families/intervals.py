"""Censoring and truncation, for any family that has tails, in portable arithmetic."""

import math
from typing import NamedTuple

from torchbayes.families.row import Formulas, Row
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, RIGHT_CENSORED
from torchbayes.numerics.ops import Value, absolute, where
from torchbayes.numerics.tails import Tails, log_between

BELOW_ALL, ABOVE_ALL = Tails(-math.inf, 0.0), Tails(0.0, -math.inf)


class Bounds(NamedTuple):
    """Only a response with start < y ≤ end can be seen. Each is infinite in a row without it, or None if in all."""

    start: Value = None
    end: Value = None

    @property
    def exist(self) -> bool:
        return self.start is not None or self.end is not None


class Cuts(NamedTuple):
    """The tails at the `Bounds`."""

    start: Tails | None = None
    end: Tails | None = None

    @classmethod
    def of(cls, family: Formulas, row: Row, bounds: Bounds) -> "Cuts":
        return cls(_tails_at(family, row, bounds.start, BELOW_ALL), _tails_at(family, row, bounds.end, ABOVE_ALL))

    def log_mass(self) -> Value:
        """log P(start < Y ≤ end)"""
        if self.start is None or self.end is None:
            return self.start.above if self.start else self.end.below if self.end else 0.0
        return log_between(self.start, self.end)


def log_censored(here: Tails, censoring: Value, upper: Tails | None, cuts: Cuts) -> Value:
    """log P(start < Y ≤ y) on the left, log P(y < Y ≤ end) on the right, and log P(y < Y ≤ upper) for an interval."""
    is_left = censoring == LEFT_CENSORED
    left = here.below if cuts.start is None else log_between(cuts.start, here, is_left)
    right = here.above if cuts.end is None else log_between(here, cuts.end, censoring == RIGHT_CENSORED)
    if upper is None:
        return where(is_left, left, right)
    is_interval = censoring == INTERVAL_CENSORED
    return where(is_interval, log_between(here, upper, is_interval), where(is_left, left, right))


def inner_value(family: Formulas) -> float:
    """A response at which the family's formulas are finite, to stand in where a row has none."""
    low, high = family.support
    return 0.0 if family.discrete else (max(low, min(high, 1) - 1) + min(high, max(low, 0) + 1)) / 2


def _tails_at(family: Formulas, row: Row, bound: Value, beyond: Tails) -> Tails | None:
    if bound is None:
        return None
    is_absent = absolute(bound) == math.inf
    found = family.log_tails(where(is_absent, inner_value(family), bound), row)
    return Tails(where(is_absent, beyond.below, found.below), where(is_absent, beyond.above, found.above))
