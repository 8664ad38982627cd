"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry 2024).

The tests hold it to R's loo. ArviZ takes one efficiency for all rows, and longer to import than this takes to run.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results.importance import log_mean_exp
from torchbayes.results.pareto_kernel import mean_logs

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
    count, largest = log_ratios.shape[1], log_ratios.max(axis=1, keepdims=True)
    is_finite, rows = np.isfinite(largest[:, 0]), np.arange(len(log_ratios))[:, None]
    lengths = _tail_lengths(log_ratios.shape, efficiency)
    with np.errstate(all="ignore"):
        ratios = log_ratios - largest
        ratios[~is_finite] = np.nan_to_num(ratios[~is_finite])
        # No distribution can be fitted to a constant tail.
        ratios += np.linspace(0, _TIE_BREAK, count)
        # The longest tail, after the largest ratio that is not in it.
        width = min(lengths.max() + 1, count)
        places = np.argpartition(ratios, -width, axis=1)[:, -width:]
        places = places[rows, np.argsort(ratios[rows, places], axis=1)]
        ratios[rows, places], shapes = _smooth_tails(ratios[rows, places], lengths)
        ratios -= log_mean_exp(ratios)[:, None] + math.log(count)
    return ratios, np.where(is_finite, shapes, np.inf)


def plain_loo(log_lik: Floats, efficiency_of: Callable[[Floats], Floats | float]) -> Floats:
    """For the ratios 1 / p, where `log_lik` is log p as (row, draw): log E[p] under the smoothed weights, k, the
    variance of log p, and log E[p] under even weights. NaN for a row that needs `smooth_weights`.

    Outside the tail, a ratio times its density is 1. So neither the weights nor the tail's places are needed.
    """
    count, largest = log_lik.shape[1], log_lik.max(axis=1)
    with np.errstate(all="ignore"):
        work = log_lik - largest[:, None]
        variance = np.vecdot(work, work) / count - work.mean(axis=1) ** 2
        densities = np.exp(work, out=work)
        in_sample = largest + np.log(densities.mean(axis=1))
        lengths = _tail_lengths(log_lik.shape, efficiency_of(densities))
        width = min(lengths.max() + 1, count)
        densities.partition(width - 1, axis=1)
        lowest = np.sort(densities[:, :width], axis=1)[:, ::-1]
        least, raw = lowest[:, -1], np.log(lowest[:, -1:] / lowest)
        smoothed, shapes = _smooth_tails(raw, lengths)
        weights = np.reciprocal(densities, out=densities)[:, width:].sum(axis=1) * least + np.exp(smoothed).sum(axis=1)
        left_out = largest + np.log(least * (count - width + np.exp(smoothed - raw).sum(axis=1)) / weights)
    is_plain = (least > math.exp(_LOWEST_LOG_RATIO)) & np.isfinite(shapes) & (raw[:, 0] < -1e4 * _TIE_BREAK)
    return np.where(is_plain, [left_out, shapes, variance, in_sample], np.nan)


def _tail_lengths(shape: tuple[int, ...], efficiency: Floats | float) -> Integers:
    num_rows, count = shape
    return np.broadcast_to(np.ceil(np.minimum(count / 5, 3 * np.sqrt(count / efficiency))), num_rows).astype(int)


def _smooth_tails(ordered: Floats, lengths: Integers) -> tuple[Floats, Floats]:
    """Each rising row of logs ends in a tail. Gives it with even quantiles of the fitted distribution there, and k."""
    if lengths.max() < _SHORTEST_TAIL:
        return ordered, np.full(len(ordered), np.inf)
    length = lengths[:, None]
    start = ordered.shape[1] - length
    cutoff = np.exp(np.maximum(np.take_along_axis(ordered, start - 1, axis=1), _LOWEST_LOG_RATIO))
    shape, scale = _fit_generalised_pareto(np.maximum(np.exp(ordered) - cutoff, 0), lengths)
    shape = (length * shape + _PRIOR_DRAWS * 0.5) / (length + _PRIOR_DRAWS)
    ranks = np.arange(ordered.shape[1]) - start
    exponentials = -np.log1p(-(np.maximum(ranks, 0) + 0.5) / length)
    divisor = np.where(shape == 0, 1e-100, shape)
    smoothed = np.minimum(np.log(cutoff + scale / divisor * np.expm1(divisor * exponentials)), ordered[:, -1:])
    is_fitted = np.isfinite(shape) & (scale > 0) & (length >= _SHORTEST_TAIL)
    return np.where(is_fitted & (ranks >= 0), smoothed, ordered), np.where(is_fitted, shape, np.inf)[:, 0]


def _fit_generalised_pareto(excess: Floats, lengths: Integers) -> tuple[Floats, Floats]:
    """The shape k and scale σ of each row's rising tail, as columns, by the method of Zhang and Stephens (2009).

    Given θ = -k / σ, the likeliest k is the mean of log(1 - θ x). θ is averaged over a grid, by its profile likelihood.
    """
    length = lengths[:, None]
    size = 30 + np.sqrt(length).astype(int)
    quartile = np.take_along_axis(excess, excess.shape[1] - length + (length / 4 + 0.5).astype(int) - 1, axis=1)
    steps = np.arange(size.max())
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(size / (np.minimum(steps, size - 1) + 0.5))) / (3 * quartile)
    shapes = mean_logs(grid, excess, lengths)
    profile = np.where(steps < size, length * (np.log(-grid / shapes) - shapes - 1), -np.inf)
    theta = (grid * special.softmax(profile, axis=1)).sum(axis=1, keepdims=True)
    shape = mean_logs(theta, excess, lengths)
    return shape, -shape / theta
