"""Statistics of rows whose weights count repeats. Whole weights give just what the repeated rows would."""

from collections.abc import Callable

import numpy as np

from torchbayes.numerics.arrays import Floats
from torchbayes.results.angles import resultant


def _variance(values: Floats, weights: Floats | None) -> float:
    count = len(values) if weights is None else weights.sum()
    moment = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
    # Weights that sum to 1 are shares of a whole, which needs no correction for the size of a sample.
    return moment * (count / np.float64(count - 1) if weights is None or count >= 2 else 1)


def _median(values: Floats, weights: Floats | None) -> float:
    """
    >>> _median(np.array([1.0, 2, 4]), np.array([1.0, 1, 2]))
    3.0
    """
    if weights is None or np.isnan(values).any():
        return float(np.median(values))
    order = np.argsort(values)
    below = np.cumsum(weights[order])
    middle = [np.searchsorted(below, below[-1] / 2, side) for side in ("left", "right")]
    return float(values[order[middle]].mean())


# Weights are above 0, or None where they are all 1.
STATISTICS: dict[str, Callable[[Floats, Floats | None], float]] = {
    "mean": lambda values, weights: np.average(values, weights=weights),
    "median": _median,
    "sd": lambda values, weights: np.sqrt(_variance(values, weights)),
    "var": _variance,
    "min": lambda values, _: values.min(),
    "max": lambda values, _: values.max(),
}
# Those of angles (Mardia and Jupp 2000).
CIRCULAR_STATISTICS: dict[str, Callable[[Floats, Floats | None], float]] = {
    "mean": lambda values, weights: float(np.angle(resultant(values, weights))),
    "sd": lambda values, weights: np.sqrt(-2 * np.log(abs(resultant(values, weights)))),
    "var": lambda values, weights: 1 - float(abs(resultant(values, weights))),
}
