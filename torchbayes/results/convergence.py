"""R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

ArviZ gives the same figures, and the tests hold these to it. But every fit needs them, and importing ArviZ
takes many times as long as a small fit. Arrays are (parameter, chain, draw). An undefined figure is NaN.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from torchbayes.numerics.arrays import Floats


class Convergence(NamedTuple):
    r_hat: Floats
    ess_bulk: Floats
    ess_tail: Floats


def convergence(draws: Floats) -> Convergence:
    if draws.shape[-1] < 4:
        return Convergence(*np.full((3, len(draws)), np.nan))
    halves = _split(draws)
    low, median, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=(1, 2), keepdims=True)
    scores = _normal_scores(halves)
    r_hat = np.fmax(plain_r_hat(scores), plain_r_hat(_normal_scores(np.abs(halves - median))))
    bulk, tail = _ess(scores), np.fmin(_ess(halves <= low), _ess(halves <= high))
    # A quantity with few values, such as an indicator, can have no draw beyond a quantile.
    return Convergence(r_hat, bulk, np.where(np.isnan(tail), bulk, tail))


def ess_mean(draws: Floats) -> Floats:
    return _ess(_split(draws)) if draws.shape[-1] >= 4 else np.full(len(draws), np.nan)


def plain_r_hat(draws: Floats) -> Floats:
    """Gelman and Rubin's, with neither splitting nor ranks."""
    within, between = draws.var(axis=-1, ddof=1).mean(axis=-1), draws.mean(axis=-1).var(axis=-1, ddof=1)
    with np.errstate(all="ignore"):
        return np.sqrt(1 - 1 / draws.shape[-1] + between / within)


def _split(draws: Floats) -> Floats:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(draws: Floats) -> Floats:
    """Each draw's rank among all of its parameter's, as a normal quantile. Ties share their mean rank."""
    flat = draws.reshape(len(draws), -1)
    table, scores = _score_table(flat.shape[1]), np.empty_like(flat)
    for values, row in zip(flat, scores, strict=True):
        order = np.argsort(values)
        ends = np.flatnonzero(np.diff(values[order], append=np.inf) != 0)
        counts = np.diff(ends, prepend=-1)
        row[order] = np.repeat(table[2 * ends - counts + 1], counts)
    return scores.reshape(draws.shape)


@lru_cache(maxsize=4)
def _score_table(count: int) -> Floats:
    """For ranks 1, 1.5, 2, ..., with Blom's offset."""
    return special.ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _ess(draws: np.ndarray) -> Floats:
    """N / τ, with τ summed over Geyer's initial monotone sequence of pairs of autocorrelations."""
    _, num_chains, length = draws.shape
    means = draws.mean(axis=-1, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - means, padded)
    autocovariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), padded)[:, :length] / length
    within = autocovariance[:, :1] * length / (length - 1)
    with np.errstate(all="ignore"):
        correlation = 1 - (within - autocovariance) / (autocovariance[:, :1] + means.var(axis=1, ddof=1))
    correlation[:, 0] = np.where(np.isnan(correlation[:, 0]), np.nan, 1)

    num_pairs = max((length - 1) // 2, 1)
    even, odd = correlation[:, 0 : 2 * num_pairs : 2], correlation[:, 1 : 2 * num_pairs : 2]
    is_positive = even + odd > 0
    is_positive[:, -1] = False
    end = is_positive.argmin(axis=1)[:, None]
    pairs = np.where(np.arange(num_pairs) < end, np.minimum.accumulate(even + odd, axis=1), 0)
    time = -1 + 2 * pairs.sum(axis=1) + np.maximum(np.take_along_axis(even, end, axis=1)[:, 0], 0)
    count = num_chains * length
    return count / np.maximum(time, 1 / np.log10(count))
