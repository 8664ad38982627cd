"""`bs()` and `ns()`: the bases of R's splines package, from SciPy's B-splines."""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.interpolate import BSpline, CubicSpline

from torchbayes.errors import DataError
from torchbayes.numerics.arrays import Floats


def straight_beyond(spline: BSpline | CubicSpline, x: Floats, low: float, high: float) -> Floats:
    """The spline's columns between two ends, and their tangents beyond."""
    nearest = np.clip(x, low, high)
    columns, outside = spline(nearest), x != nearest
    columns[outside] += (x - nearest)[outside, None] * spline(nearest[outside], 1)
    return columns


class Knots(NamedTuple):
    low: float
    high: float
    inner: Floats

    @classmethod
    def at_quantiles(cls, x: Floats, low: float, high: float, count: int, term: str) -> Self:
        """As in R, a knot that ties put on a boundary moves an eighth of the way to the next one."""
        inside = x[(low <= x) & (x <= high)]
        if count and not len(inside):
            raise DataError(f"No value lies between the boundary knots of {term}. Widen them.")
        inner = np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1]) if count else np.empty(0)
        for end in (low, high):
            if len(others := inner[inner != end]):
                inner[inner == end] += (others[np.argmin(np.abs(others - end))] - end) / 8
        return cls(low, high, inner)

    def check(self, degree: int, term: str) -> Self:
        if not self.low < self.high:
            raise DataError(f"{term} needs two different boundary knots, and so a variable that varies.")
        if not ((self.low < self.inner) & (self.inner < self.high)).all():
            raise DataError(
                f"The knots of {term} must lie strictly between its boundary knots, {self.low:g} and {self.high:g}. "
                "Give other knots, or wider Boundary.knots."
            )
        if np.unique(self.inner, return_counts=True)[1].max(initial=0) > degree + 1:
            raise DataError(f"Too many knots of {term} fall on one value. Lower df, or give knots that differ.")
        return self

    def b_splines(self, x: Floats, degree: int, *, intercept: bool) -> Floats:
        """Beyond a boundary knot, the last polynomial goes on."""
        sequence = self._sequence(degree)
        return BSpline(sequence, np.eye(len(sequence) - degree - 1)[:, int(not intercept) :], degree)(x)

    def natural_splines(self, x: Floats, *, intercept: bool) -> Floats:
        """The cubic B-splines' combinations with no curvature at the boundary knots, which go on straight."""
        span = self.high - self.low  # The columns are the same in any unit, and in this one no curvature overflows.
        sequence = (self._sequence(3) - self.low) / span
        kept = np.eye(len(sequence) - 4)[:, int(not intercept) :]
        curvature = BSpline(sequence, kept, 3)([0, 1], 2)
        natural = BSpline(sequence, kept @ linalg.qr(curvature.T)[0][:, 2:], 3)
        return straight_beyond(natural, (x - self.low) / span, 0, 1)

    def _sequence(self, degree: int) -> Floats:
        return np.r_[[self.low] * (degree + 1), np.sort(self.inner), [self.high] * (degree + 1)]
