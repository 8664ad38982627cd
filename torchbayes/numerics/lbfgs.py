"""Limited-memory BFGS (Nocedal and Wright 2006, algorithm 7.4).

The line searches of SciPy and torch interpolate, and so fail where the objective is infinite or NaN, as a
log density is wherever a trial step overflows. This one bisects (Lewis and Overton 2013).
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    history: deque[tuple[Vector, Vector]] = deque(maxlen=_HISTORY)
    point = start
    value, gradient = objective(point)
    while True:
        direction = _quasi_newton_direction(gradient, history)
        current = Iterate(point, value, gradient, -0.5 * float(direction @ gradient))
        yield current
        length = 1.0 if history else min(1.0, 3 / max(float(np.abs(direction).max()), 1e-300))
        found = line_search(objective, current, direction, length, longest(direction))
        if found is None and not history:
            return
        if found is None:
            history.clear()
            continue
        point, value, gradient = found
        step, change = point - current.point, gradient - current.gradient
        if step @ change > 0:
            history.append((step, change))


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


def _quasi_newton_direction(gradient: Vector, history: deque[tuple[Vector, Vector]]) -> Vector:
    direction = -gradient
    weights = []
    for step, change in reversed(history):
        weights.append((step @ direction) / (step @ change))
        direction = direction - weights[-1] * change
    if history:
        step, change = history[-1]
        direction = direction * (step @ change) / (change @ change)
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        direction = direction + step * (weight - (change @ direction) / (step @ change))
    return direction
