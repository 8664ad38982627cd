"""Means and variances over many rows of many draws, in few passes through memory."""

import numpy as np

from torchbayes.numerics.arrays import Floats


def log_mean_exp(log_values: Floats) -> Floats:
    """Over the last dimension. SciPy's `logsumexp` takes several times as long.

    >>> log_mean_exp(np.array([[-1000.0, -1000.0], [-np.inf, -np.inf]]))
    array([-1000.,   -inf])
    """
    largest = log_values.max(axis=-1, keepdims=True)
    origin = np.where(np.isfinite(largest), largest, 0)
    with np.errstate(divide="ignore", over="ignore"):
        moved = log_values - origin
        return origin[..., 0] + np.log(np.exp(moved, out=moved).mean(axis=-1))


def variances(values: Floats) -> Floats:
    """Over the last dimension, without the correction for a sample's size."""
    with np.errstate(invalid="ignore", over="ignore"):
        centred = values - values.mean(axis=-1, keepdims=True)
        return np.vecdot(centred, centred) / values.shape[-1]
