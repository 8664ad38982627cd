"""Cubic regression splines, natural or cyclic (Wood 2017, Generalized Additive Models, sections 5.3.1 and 5.3.2).

The coefficients are the spline's values at the knots, and the penalty is ∫ f″(x)² dx.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.interpolate import CubicSpline

from torchbayes.formula.splines import straight_beyond
from torchbayes.numerics.arrays import Floats


class Cubic(NamedTuple):
    knots: Floats
    is_cyclic: bool  # Then the last knot is the first one again, and has no coefficient.

    @classmethod
    def through(cls, distinct: Floats, size: int, *, is_cyclic: bool) -> Self:
        return cls(np.quantile(distinct, np.linspace(0, 1, size)), is_cyclic)

    @property
    def nullity(self) -> int:
        return 1 if self.is_cyclic else 2

    @property
    def penalty(self) -> Floats:
        # f″ is linear between knots, so an interval of width h from f″ = a to f″ = b adds h (a² + ab + b²) / 3.
        knots = self._standardised(self.knots)
        curvature, widths = self._cardinal()(knots, 2), np.diff(knots)[:, None]
        left, right = curvature[:-1], curvature[1:]
        return (left.T @ (widths * (2 * left + right)) + right.T @ (widths * (left + 2 * right))) / 6

    def columns(self, points: Floats) -> Floats:
        x = self._standardised(points[:, 0])
        return self._cardinal()(x) if self.is_cyclic else straight_beyond(self._cardinal(), x, 0, 1)

    def _standardised(self, x: Floats) -> Floats:
        return (x - self.knots[0]) / (self.knots[-1] - self.knots[0])

    def _cardinal(self) -> CubicSpline:
        """The splines that are one at a knot and zero at the others."""
        knots, size = self._standardised(self.knots), len(self.knots) - self.is_cyclic
        values = np.eye(size)[np.arange(len(knots)) % size]
        return CubicSpline(knots, values, bc_type="periodic" if self.is_cyclic else "natural")
