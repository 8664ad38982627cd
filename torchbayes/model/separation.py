"""Looks for a direction of the coefficients in which no row's likelihood ever falls (Albert and Anderson 1984)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from torchbayes.families.categories import Contests
from torchbayes.numerics.arrays import Floats, Integers, evenly_spaced

_CONTESTS_PER_ROUND = 200
_TOLERANCE = 1e-9


class Side(NamedTuple):
    """One of the predictors that `Contests` numbers."""

    names: list[str]  # Of its coefficients.
    columns: Floats  # (row, coefficient)
    has_intercept: bool


def separated(sides: Sequence[Side], contests: Contests) -> list[str]:
    """The coefficients that move in the d within [-1, 1] that wins the contests by the most, and loses none.

    This is the linear programme of Konis (2007). It is solved on a few contests, and then again with those
    that the solution loses, since a few hundred nearly always rule out every direction.
    """
    names = [name for side in sides for name in (*side.names, *[""] * side.has_intercept)]
    if not any(names) or not len(contests.rows):
        return []
    margins = _Margins(sides, contests)
    objective = -margins.mean()
    active = evenly_spaced(len(contests.rows), _CONTESTS_PER_ROUND)
    while True:
        solution = linprog(objective, A_ub=-margins.matrix(active), b_ub=np.zeros(len(active)), bounds=(-1, 1))
        if not solution.success or solution.fun > -_TOLERANCE:
            return []
        loss = -margins.at(solution.x)
        loss[active] = 0
        if loss.max() <= 1e-7:
            return [name for name, step in zip(names, solution.x, strict=True) if name and abs(step) > 1e-6]
        active = np.union1d(active, np.argsort(loss)[-_CONTESTS_PER_ROUND:])


class _Margins:
    """The linear map from d to each contest's higher predictor less its lower one. It is too large to hold whole."""

    def __init__(self, sides: Sequence[Side], contests: Contests) -> None:
        self._sides, self._contests = sides, contests

    def mean(self) -> Floats:
        parts: list[Floats] = []
        for number, side in enumerate(self._sides):
            net = np.bincount(self._contests.rows, self._signs(number), len(side.columns))
            parts += [net @ side.columns, np.full(int(side.has_intercept), net.sum())]
        return np.concatenate(parts) / len(self._contests.rows)

    def matrix(self, some: Integers) -> Floats:
        parts = []
        for number, side in enumerate(self._sides):
            signs = self._signs(number, some)[:, None]
            parts += [signs * side.columns[self._contests.rows[some]], *[signs] * side.has_intercept]
        return np.hstack(parts)

    def at(self, direction: Floats) -> Floats:
        total, start = np.zeros(len(self._contests.rows)), 0
        for number, side in enumerate(self._sides):
            own = direction[start : (start := start + len(side.names) + side.has_intercept)]
            eta = side.columns @ own[: len(side.names)] + own[len(side.names) :].sum()
            total += self._signs(number) * eta[self._contests.rows]
        return total

    def _signs(self, number: int, some: Integers | slice = slice(None)) -> Floats:
        return (self._contests.higher[some] == number) - (self._contests.lower[some] == number).astype(float)
