"""Thin plate regression splines (Wood 2003, "Thin plate regression splines", JRSS B 65).

A thin plate spline of order m in d variables is f(x) = Σⱼ δⱼ η(‖x − xⱼ‖) + Σₗ αₗ φₗ(x). The φ are the M monomials
of degree below m, and η(r) = ±r^(2m − d), times log r where d is even. With Eᵢⱼ = η(‖xᵢ − xⱼ‖) and Tᵢₗ = φₗ(xᵢ), its
roughness is δ'Eδ, subject to T'δ = 0. The regression spline keeps δ within the k eigenvectors U of E whose
eigenvalues D are largest in size: δ = UZβ, where the k − M columns of Z span the null space of T'U.
"""

from itertools import combinations_with_replacement
from math import comb
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist

from torchbayes.formula.bases.inputs import distinct_rows, spread_over
from torchbayes.numerics.arrays import Floats

MAX_KNOTS = 2_000
_CELLS_IN_CACHE = 2**16


def default_order(num_variables: int) -> int:
    """The lowest with 2m > d + 1, which makes the first derivatives continuous."""
    return (num_variables + 1) // 2 + 1


def num_monomials(num_variables: int, order: int) -> int:
    return comb(order + num_variables - 1, num_variables)


class ThinPlate(NamedTuple):
    centre: Floats  # (variable,)
    unit: float  # Of length, which keeps the powers of distances in range. The basis does not depend on it.
    order: int
    knots: Floats  # (knot, variable), sorted, from the centre and in the unit.
    weights: Floats  # UZ
    penalty: Floats  # Z'DZ, and zeros for the monomials.

    @classmethod
    def through(cls, distinct: Floats, centre: Floats, size: int, order: int) -> Self:
        """Raises LinAlgError where the points do not determine the monomials, as on a line in a plane."""
        unit = float(np.ptp(distinct, axis=0).max())
        knots = (distinct[spread_over(len(distinct), MAX_KNOTS)] - centre) / unit
        monomials = _monomials(knots, order)
        lengths = np.linalg.norm(monomials, axis=0)
        if np.linalg.matrix_rank(monomials / np.where(lengths > 0, lengths, 1), rtol=1e-10) < len(lengths):
            raise np.linalg.LinAlgError("the monomials are collinear")
        values, vectors = _dominant_eigenpairs(_radial(knots, knots, order, unit), size)
        # Any Z gives the same splines. But the penalty is later scaled by norms that depend on the basis, so it
        # takes this one, from reflecting each monomial in turn onto the last free axis, for sds to be brms's.
        overlaps = monomials.T @ vectors
        # Evenly spaced knots can make this one zero. Rounding would then pick the direction of a reflection, as it
        # does in mgcv, and with it one of two units for sds that can be a few percent apart.
        if abs(overlaps[0, -1]) < 1e-8 * lengths[0]:
            overlaps[0, -1] = 0
        free = linalg.rq(overlaps[::-1])[1][: size - len(lengths)].T
        penalty = np.pad(free.T * values @ free, (0, len(lengths)))
        return cls(centre, unit, order, knots, vectors @ free, penalty)

    @property
    def nullity(self) -> int:
        return len(self.penalty) - self.weights.shape[1]

    def columns(self, points: Floats) -> Floats:
        points = (points - self.centre) / self.unit
        rough = self._on_a_line(points[:, 0]) if len(self.centre) == 1 else self._in_space(points)
        return np.hstack([rough, _monomials(points, self.order)])

    def _on_a_line(self, x: Floats) -> Floats:
        """Between knots Σⱼ δⱼ |x − xⱼ|ᵖ is a polynomial, with coefficients from the sums of ±δⱼ xⱼ^q on each side."""
        power, interval = 2 * self.order - 1, np.searchsorted(self.knots[:, 0], x)
        total = np.zeros((len(x), self.weights.shape[1]))
        for q in range(power + 1):
            below = np.pad(np.cumsum(self.weights * (-self.knots) ** q, axis=0), ((1, 0), (0, 0)))
            total *= x[:, None]
            total += (comb(power, q) * _sign(1, self.order) * (2 * below - below[-1]))[interval]
        return total

    def _in_space(self, points: Floats) -> Floats:
        distinct, index = distinct_rows(points)
        parts = np.array_split(distinct, 1 + len(distinct) * len(self.knots) // _CELLS_IN_CACHE)
        return np.vstack([_radial(part, self.knots, self.order, self.unit) @ self.weights for part in parts])[index]


def _sign(num_variables: int, order: int) -> int:
    """That of η which makes δ'Eδ positive."""
    return (-1) ** ((2 * order - num_variables) // 2 + 1)


def _radial(points: Floats, knots: Floats, order: int, unit: float) -> Floats:
    """η, up to a positive factor. The logarithm is of the distance in the data's own units."""
    num_variables = points.shape[1]
    squares = cdist(points, knots, "sqeuclidean")
    if num_variables % 2:
        values = np.sqrt(squares)
    else:
        values = squares + np.finfo(float).tiny
        np.log(values, out=values)
        values += 2 * np.log(unit)
    for _ in range((2 * order - num_variables) // 2):
        values *= squares
    return values if _sign(num_variables, order) > 0 else np.negative(values, out=values)


def _monomials(points: Floats, order: int) -> Floats:
    """1, x, x², z, xz, z² for two variables and order 3."""
    num_variables = points.shape[1]
    products = combinations_with_replacement(range(num_variables + 1), order - 1)
    powers = sorted(tuple(each.count(axis) for axis in reversed(range(num_variables))) for each in products)
    columns = np.ones((len(points), len(powers)))
    for column, exponents in zip(columns.T, powers, strict=True):
        for axis in np.repeat(np.arange(num_variables), exponents[::-1]):
            column *= points[:, axis]
    return columns


def _dominant_eigenpairs(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Those of the largest size, from the most positive to the most negative."""
    if len(matrix) < max(200, 8 * count):
        values, vectors = linalg.eigh(matrix)
    else:
        # A fixed start makes Lanczos's method repeatable, and one without symmetry reaches every eigenvector.
        values, vectors = eigsh(matrix, count, v0=np.sin(np.arange(1.0, len(matrix) + 1) ** 2))
    kept = np.argsort(-np.abs(values))[:count]
    kept = kept[np.argsort(-values[kept])]
    return values[kept], vectors[:, kept] * np.where(vectors[-1, kept] < 0, -1, 1)
