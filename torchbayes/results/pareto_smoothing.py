"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry 2024).

The tests hold it to R's loo. ArviZ takes one efficiency for all rows, and longer to import than this takes to run.
"""

import math

import numpy as np
from scipy import special

from torchbayes.numerics.arrays import Floats

_SHORTEST_TAIL = 5
# Weights this far below the largest are as good as zero, yet do not underflow.
_LOWEST_LOG_RATIO = -600.0
_TIE_BREAK = 1e-8
# The estimate of k is drawn towards 0.5, as if by this many more draws in the tail.
_PRIOR_DRAWS = 10


def smooth_weights(log_ratios: Floats, efficiency: Floats | float = 1.0) -> tuple[Floats, Floats]:
    """From (n, draw) log ratios to normalised log weights, and the shape k of each row's tail.

    `efficiency` is each row's effective sample size for each draw, r_eff. The tail is the largest
    min(S / 5, 3 √(S / r_eff)) of the S ratios, rounded up. k is infinite where it cannot be estimated: from 20
    draws or fewer, or with a ratio that is infinite or NaN.
    """
    num_rows, count = log_ratios.shape
    lengths = np.broadcast_to(np.ceil(np.minimum(count / 5, 3 * np.sqrt(count / efficiency))), num_rows).astype(int)
    shapes = np.full(num_rows, np.inf)
    with np.errstate(all="ignore"):
        largest = log_ratios.max(axis=1, keepdims=True)
        ratios = np.nan_to_num(log_ratios - largest)
        # No distribution can be fitted to a constant tail.
        ratios += np.linspace(0, _TIE_BREAK, count)
        for length in np.unique(lengths[lengths >= _SHORTEST_TAIL]):
            rows = np.flatnonzero(lengths == length)
            # The tail, after the largest ratio that is not in it.
            places = np.argpartition(ratios[rows], -length - 1, axis=1)[:, -length - 1 :]
            places = np.take_along_axis(places, np.argsort(ratios[rows[:, None], places], axis=1), axis=1)
            ratios[rows[:, None], places[:, 1:]], shapes[rows] = _smooth_tails(ratios[rows[:, None], places])
    return special.log_softmax(ratios, axis=1), np.where(np.isfinite(largest[:, 0]), shapes, np.inf)


def _smooth_tails(ordered: Floats) -> tuple[Floats, Floats]:
    """From each row's cutoff and rising tail, as logs, to even quantiles of the distribution fitted to it, and k."""
    cutoff, tail = np.exp(np.maximum(ordered[:, :1], _LOWEST_LOG_RATIO)), ordered[:, 1:]
    length = tail.shape[1]
    shape, scale = _fit_generalised_pareto(np.maximum(np.exp(tail) - cutoff, 0))
    shape = (length * shape + _PRIOR_DRAWS * 0.5) / (length + _PRIOR_DRAWS)
    exponentials = -np.log1p(-(np.arange(length) + 0.5) / length)
    quantiles = scale * exponentials * special.exprel(shape * exponentials)
    is_fitted = np.isfinite(shape) & (scale > 0)
    smoothed = np.minimum(np.log(cutoff + quantiles), tail[:, -1:])
    return np.where(is_fitted, smoothed, tail), np.where(is_fitted, shape, np.inf)[:, 0]


def _fit_generalised_pareto(excess: Floats) -> tuple[Floats, Floats]:
    """The shape k and scale σ of each rising row, as columns, by the method of Zhang and Stephens (2009).

    Given θ = -k / σ, the likeliest k is the mean of log(1 - θ x). θ is averaged over a grid, by its profile likelihood.
    """
    length = excess.shape[1]
    size, quartile = 30 + math.isqrt(length), excess[:, [int(length / 4 + 0.5) - 1]]
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(size / (np.arange(size) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-grid[:, :, None] * excess[:, None, :]).mean(axis=-1)
    profile = length * (np.log(-grid / shapes) - shapes - 1)
    theta = (grid * special.softmax(profile, axis=1)).sum(axis=1, keepdims=True)
    shape = np.log1p(-theta * excess).mean(axis=1, keepdims=True)
    return shape, -shape / theta
