"""Limited-memory BFGS (Nocedal and Wright 2006, algorithm 7.4).

The line searches of SciPy and torch interpolate, and so fail where the objective is infinite or NaN, as a
log density is wherever a trial step overflows. This one bisects (Lewis and Overton 2013).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import dtrsv

Vector = NDArray[np.float64]
Objective = Callable[[Vector], tuple[float, Vector]]

_HISTORY = 30
_TRIALS = 40
_SUFFICIENT_DECREASE, _SUFFICIENT_CURVATURE = 1e-4, 0.9


class Iterate(NamedTuple):
    point: Vector
    value: float
    gradient: Vector
    # Half the squared distance to the minimum, in the units that the curvature sets. For minus a log
    # density these are posterior sds, so a limit on it is a stopping rule that is free of scale.
    expected_gain: float


def descend(
    objective: Objective, start: Vector, longest: Callable[[Vector], float] = lambda direction: np.inf
) -> Iterator[Iterate]:
    """The start and each later iterate. It ends by itself only where no step lowers the objective.

    `longest` gives the largest multiple of a direction that one step may take.
    """
    history = _History(len(start))
    point = start
    value, gradient = objective(point)
    while True:
        direction = history.direction(gradient)
        current = Iterate(point, value, gradient, -0.5 * float(direction @ gradient))
        yield current
        length = 1.0 if history.count else min(1.0, 3 / max(float(np.abs(direction).max()), 1e-300))
        found = line_search(objective, current, direction, length, longest(direction))
        if found is None and not history.count:
            return
        if found is None:
            history.count = 0
            continue
        point, value, gradient = found
        step, change = point - current.point, gradient - current.gradient
        if step @ change > 0:
            history.add(step, change)


def line_search(
    objective: Objective, start: Iterate, direction: Vector, length: float, longest: float = np.inf
) -> tuple[Vector, float, Vector] | None:
    """A point that meets the weak Wolfe conditions, or else the last that lowered the objective, if any."""
    slope = float(direction @ start.gradient)
    too_short, too_long, best = 0.0, np.inf, None
    for _ in range(_TRIALS if slope < 0 else 0):
        length = min(length, longest)
        point = start.point + length * direction
        value, gradient = objective(point)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        if not is_finite or value >= start.value + _SUFFICIENT_DECREASE * length * slope:
            too_long = length
        else:
            too_short, best = length, (point, value, gradient)
            if length == longest or direction @ gradient >= _SUFFICIENT_CURVATURE * slope:
                break
        if np.isinf(too_long):
            length *= 4
        else:
            length = (too_short + too_long) / 2 if too_short else too_long / 3
    return best


class _History:
    """The latest steps S and changes of gradient Y, as rows.

    The two loops of the usual recursion are two triangular solves with R, the upper part of S Y' (Byrd, Nocedal and
    Schnabel 1994), which spares a small problem some hundred calls of NumPy.
    """

    def __init__(self, size: int) -> None:
        self.count, self._newest = 0, -1
        self._steps, self._changes = np.empty((2, _HISTORY, size))  # Rings.
        self._products = np.zeros((_HISTORY, _HISTORY), order="F")  # R, from the oldest to the newest.

    def add(self, step: Vector, change: Vector) -> None:
        if self.count == _HISTORY:
            self._products[:-1, :-1] = self._products[1:, 1:].copy()
        self._newest = (self._newest + 1) % _HISTORY if self.count else 0
        self.count = count = min(self.count + 1, _HISTORY)
        self._steps[self._newest], self._changes[self._newest] = step, change
        self._by_age = (np.arange(count) + self._newest + 1) % count
        self._by_place = (np.arange(count) - self._newest - 1) % count
        self._products[:count, count - 1] = (self._steps[:count] @ change)[self._by_age]
        self._scale = (step @ change) / (change @ change)

    def direction(self, gradient: Vector) -> Vector:
        if not (count := self.count):
            return -gradient
        steps, changes, products = self._steps[:count], self._changes[:count], self._products[:count, :count]
        first = dtrsv(products, (steps @ gradient)[self._by_age])
        middle = self._scale * (gradient - first[self._by_place] @ changes)
        second = dtrsv(products, products.diagonal() * first - (changes @ middle)[self._by_age], trans=1)
        return -middle - second[self._by_place] @ steps
