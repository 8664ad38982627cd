"""Means over many rows of many draws: plain ones on the log scale, and those under Pareto-smoothed weights."""

import numpy as np

from torchbayes.numerics.arrays import Floats
from torchbayes.results.pareto_smoothing import _SHORTEST_TAIL, _TIE_BREAK, _smooth_tails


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


def log_weights(log_ratios: Floats, efficiency: Floats | float = 1.0) -> tuple[Floats, Floats]:
    """What `smooth_weights` gives, but scaled to a mean weight of 1. One pass finds the tails of every length."""
    num_rows, count = log_ratios.shape
    lengths = np.broadcast_to(np.ceil(np.minimum(count / 5, 3 * np.sqrt(count / efficiency))), num_rows).astype(int)
    shapes, largest = np.full(num_rows, np.inf), log_ratios.max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        ratios = log_ratios - largest
        ratios[~np.isfinite(largest[:, 0])] = np.nan_to_num(ratios[~np.isfinite(largest[:, 0])])
        ratios += np.linspace(0, _TIE_BREAK, count)
        if (longest := lengths.max()) >= _SHORTEST_TAIL:
            rows = np.arange(num_rows)[:, None]
            places = np.argpartition(ratios, -longest - 1, axis=1)[:, -longest - 1 :]
            places = places[rows, np.argsort(ratios[rows, places], axis=1)]
            tails = ratios[rows, places]
            for length in np.unique(lengths[lengths >= _SHORTEST_TAIL]):
                own = lengths == length
                tails[own, -length:], shapes[own] = _smooth_tails(tails[own, -length - 1 :])
            ratios[rows, places] = tails
        ratios -= log_mean_exp(ratios)[:, None]
    return ratios, np.where(np.isfinite(largest[:, 0]), shapes, np.inf)
