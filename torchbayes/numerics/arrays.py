"""Names for the types of arrays, and a way to pick places in one."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]


def evenly_spaced(size: int, count: int) -> Integers:
    """Up to `count` distinct places among `size`, from the first to the last."""
    return np.unique(np.linspace(0, size - 1, count).astype(np.intp))
