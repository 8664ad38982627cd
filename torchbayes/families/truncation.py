"""The draws and the mean of a truncated response, on NumPy arrays."""

import math
from collections.abc import Callable

import numpy as np

from torchbayes.families.intervals import ABOVE_ALL, BELOW_ALL, Bounds, Cuts, inner_value
from torchbayes.families.row import Formulas, Row
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.inversion import invert_tails, tails_of_shares
from torchbayes.numerics.quadrature import integrate
from torchbayes.numerics.tails import Tails, log_between

# Inverting the tails costs about as much as this share's reciprocal in draws.
_WORTH_REJECTING = 0.005
_NEGLIGIBLE_SHARE = 1e-15


def draw_truncated(family: Formulas, rng: np.random.Generator, row: Row, bounds: Bounds) -> Floats:
    """By rejection for as long as that pays, and then by inversion. All arrays have the same shape."""
    shape = row.etas[0].shape
    row, (start, end) = row.map(np.ravel), (np.broadcast_to(each, shape).ravel() for each in _ends(bounds))
    draws, waiting = np.empty(len(start)), np.arange(len(start))
    while len(waiting):
        draws[waiting] = found = family.draw(rng, row.map(lambda value: value[waiting]))  # noqa: B023
        is_kept = (start[waiting] < found) & (found <= end[waiting])
        waiting = waiting[~is_kept]
        if is_kept.mean() < _WORTH_REJECTING:
            rest = Truncated(family, row.map(lambda value: value[waiting]), Bounds(start[waiting], end[waiting]))  # noqa: B023
            draws[waiting] = rest.quantile(rng.uniform(2.0**-54, 1, len(waiting)))
            break
    return draws.reshape(shape)


class Truncated:
    def __init__(self, family: Formulas, row: Row, bounds: Bounds) -> None:
        self.family, self.row, self.bounds, cuts = family, row, bounds, Cuts.of(family, row, bounds)
        self.start, self.end, self.log_mass = cuts.start or BELOW_ALL, cuts.end or ABOVE_ALL, cuts.log_mass()

    def quantile(self, shares: Floats | float) -> Floats:
        (start, end), (low, high) = _ends(self.bounds), self.family.support
        target = tails_of_shares(self.start, self.end, self.log_mass, shares)
        # A count's tails are those of its whole part, so its search starts just below the least that it can be.
        lower = np.nextafter(np.maximum(start + 1, 0), -1) if self.family.discrete else np.maximum(start, low)
        found = invert_tails(self._log_tails, target, lower, np.minimum(end, high))
        return np.floor(found.clip(min=0)) if self.family.discrete else found

    def mean_by_stein_kernel(self, kernel: Callable[[Floats, Row], Floats]) -> Floats:
        """E[(Y - mean) 1(Y > y)] is the kernel times the density at y, so only the two bounds matter."""
        mean = self.family.mean(self.row)
        for sign, bound in zip((1, -1), self.bounds, strict=True):
            if bound is not None:
                y = np.where(np.isinf(bound), inner_value(self.family), bound)
                density = np.exp(self.family.log_density(y, self.row) - self.log_mass)
                mean = mean + np.where(np.isinf(bound) | (density == 0), 0, sign * kernel(y, self.row) * density)
        return mean

    def mean_by_tails(self) -> Floats:
        """The median, plus the area under P(Y > y) above it, less that under P(Y ≤ y) below it."""
        low, median, high = map(self.quantile, (_NEGLIGIBLE_SHARE, 0.5, 1 - _NEGLIGIBLE_SHARE))

        def above(y: Floats) -> Floats:
            return np.nan_to_num(np.exp(log_between(self._log_tails(y), self.end) - self.log_mass))

        def below(y: Floats) -> Floats:
            return np.nan_to_num(np.exp(log_between(self.start, self._log_tails(y)) - self.log_mass))

        area = _sum_over_counts if self.family.discrete else integrate
        return median + area(above, median, high) - area(below, low, median)

    def _log_tails(self, y: Floats) -> Tails:
        return self.family.log_tails(np.floor(y.clip(min=0)) if self.family.discrete else y, self.row)


def _sum_over_counts(function: Callable[[Floats], Floats], start: Floats, end: Floats) -> Floats:
    steps = range(int(np.nanmax(end - start, initial=0)))
    return sum((np.where(start + step < end, function(start + step), 0) for step in steps), np.zeros(()))


def _ends(bounds: Bounds) -> tuple[Floats | float, Floats | float]:
    return -math.inf if bounds.start is None else bounds.start, math.inf if bounds.end is None else bounds.end
