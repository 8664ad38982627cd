"""Many integrals at once, by fixed rules."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from torchbayes.numerics.arrays import Floats

# The trapezoid rule after x = expit(π sinh u) (Takahasi and Mori 1974). Its nodes crowd towards both ends.
_STEP = 1 / 12
_GRID = _STEP * np.arange(-36, 37)
_NODES = special.expit(np.pi * np.sinh(_GRID))
_WEIGHTS = _STEP * np.pi * np.cosh(_GRID) * _NODES * _NODES[::-1]


def normal_nodes(count: int) -> tuple[Floats, Floats]:
    """Gauss-Hermite nodes and weights for a mean over the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def integrate(function: Callable[[Any], Any], start: Any, end: Any) -> Any:
    """Over finite intervals, of a function that is smooth within them. It may be steep or singular at an end.

    >>> round(float(integrate(lambda x: np.exp(-x), 0.0, 1000.0)), 7)
    1.0
    """
    width = end - start
    terms = (
        weight * function(start + node * width) for node, weight in zip(_NODES.tolist(), _WEIGHTS.tolist(), strict=True)
    )
    return width * sum(terms)
