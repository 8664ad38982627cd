"""R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

ArviZ gives the same figures, and the tests hold these to it. But every fit needs them, and importing ArviZ
takes many times as long as a small fit. Arrays are (parameter, chain, draw). An undefined figure is NaN.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, special

from torchbayes.numerics.arrays import Floats

# Chains that mix well need only a few autocorrelations, which are quicker to sum one by one than to get by FFT.
_FEW_LAGS = 24


class Convergence(NamedTuple):
    r_hat: Floats
    ess_bulk: Floats
    ess_tail: Floats


def convergence(draws: Floats) -> Convergence:
    if draws.shape[-1] < 4:
        return Convergence(*np.full((3, len(draws)), np.nan))
    halves = _split(draws)
    ordered = np.sort(draws.reshape(len(draws), -1))
    low, median, high = (_quantile(ordered, share)[:, None, None] for share in (0.05, 0.5, 0.95))
    scores = _normal_scores(halves)
    r_hat = np.fmax(plain_r_hat(scores), plain_r_hat(_normal_scores(np.abs(halves - median))))
    bulk, tail = _ess(scores), np.fmin(_ess(halves <= low), _ess(halves <= high))
    # A quantity with few values, such as an indicator, can have no draw beyond a quantile.
    return Convergence(r_hat, bulk, np.where(np.isnan(tail), bulk, tail))


def ess_mean(draws: Floats) -> Floats:
    return _ess(_split(draws)) if draws.shape[-1] >= 4 else np.full(len(draws), np.nan)


def plain_r_hat(draws: Floats) -> Floats:
    """Gelman and Rubin's, with neither splitting nor ranks."""
    return r_hat_of_moments(*chain_moments(draws), draws.shape[-1])


def chain_moments(draws: Floats) -> tuple[Floats, Floats]:
    """The means and variances over the last dimension."""
    means = draws.mean(axis=-1)
    centred = draws - means[..., None]
    return means, np.einsum("...d,...d->...", centred, centred) / (draws.shape[-1] - 1)


def r_hat_of_moments(means: Floats, variances: Floats, length: int) -> Floats:
    """From (parameter, chain)."""
    with np.errstate(all="ignore"):
        return np.sqrt(1 - 1 / length + means.var(axis=-1, ddof=1) / variances.mean(axis=-1))


def _split(draws: Floats) -> Floats:
    half, is_odd = divmod(draws.shape[-1], 2)
    if not is_odd:
        return draws.reshape(len(draws), 2 * draws.shape[1], half)
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _quantile(ordered: Floats, share: float) -> Floats:
    """Of sorted rows, which end in any NaN."""
    index, fraction = divmod(share * (ordered.shape[1] - 1), 1)
    below, above = ordered[:, int(index)], ordered[:, int(index) + 1]
    return np.where(np.isnan(ordered[:, -1]), np.nan, below + (above - below) * fraction)


def _normal_scores(draws: Floats) -> Floats:
    """Each draw's rank among all of its parameter's, as a normal quantile. Ties share their mean rank."""
    flat = draws.reshape(len(draws), -1)
    count = flat.shape[1]
    # All parameters are handled as one sequence, in which each has its own stretch.
    order = (np.argsort(flat) + count * np.arange(len(flat))[:, None]).ravel()
    ordered, table = flat.take(order), _score_table(count)
    is_tied = ordered[1:] == ordered[:-1]
    is_tied[count - 1 :: count] = False
    in_order, ties = np.tile(table[::2], len(flat)), np.flatnonzero(is_tied)
    if len(ties):
        is_first, is_last = np.diff(ties, prepend=-2) > 1, np.diff(ties, append=len(order) + 1) > 1
        shared = table[ties[is_first] % count + (ties[is_last] + 1) % count]
        in_order[ties] = in_order[ties + 1] = shared[np.cumsum(is_first) - 1]
    scores = np.empty(len(order))
    scores[order] = in_order
    return scores.reshape(draws.shape)


@lru_cache(maxsize=4)
def _score_table(count: int) -> Floats:
    """For ranks 1, 1.5, 2, ..., with Blom's offset."""
    return special.ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _ess(draws: np.ndarray) -> Floats:
    """N / τ, with τ summed over Geyer's initial monotone sequence of pairs of autocorrelations."""
    _, num_chains, length = draws.shape
    draws = draws.astype(float, copy=False)
    means = draws.mean(axis=-1, keepdims=True)
    # With zeros after each chain, all of a parameter's make one sequence.
    padded = np.empty((len(draws), num_chains, length + _FEW_LAGS))
    padded[..., length:] = 0
    np.subtract(draws, means, out=padded[..., :length])
    between = means.var(axis=1, ddof=1)
    time, has_ended = _time(_first_autocovariances(padded), between, length)
    if length > _FEW_LAGS and not has_ended.all():
        time[~has_ended], _ = _time(_autocovariances(padded[~has_ended, :, :length]), between[~has_ended], length)
    count = num_chains * length
    return count / np.maximum(time, 1 / np.log10(count))


def _first_autocovariances(padded: Floats) -> Floats:
    """The mean over chains, as (parameter, lag). Each centred chain is followed by `_FEW_LAGS` zeros."""
    count, num_chains, width = padded.shape
    length, size = width - _FEW_LAGS, num_chains * width
    shifted = sliding_window_view(padded.reshape(count, size), size - min(_FEW_LAGS, length) + 1, axis=1)
    return np.vecdot(shifted[:, :1], shifted) / (num_chains * length)


def _autocovariances(centred: Floats) -> Floats:
    """Likewise at every lag, from the chains alone."""
    length = centred.shape[-1]
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(centred, padded)
    return fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), padded)[:, :length] / length


def _time(autocovariance: Floats, between: Floats, length: int) -> tuple[Floats, np.ndarray]:
    """τ, and whether its sequence ended before the lags did."""
    within = autocovariance[:, :1] * length / (length - 1)
    with np.errstate(all="ignore"):
        correlation = 1 - (within - autocovariance) / (autocovariance[:, :1] + between)
    correlation[:, 0] = np.where(np.isnan(correlation[:, 0]), np.nan, 1)

    num_pairs = max((correlation.shape[1] - 1) // 2, 1)
    even, odd = correlation[:, 0 : 2 * num_pairs : 2], correlation[:, 1 : 2 * num_pairs : 2]
    is_positive = even + odd > 0
    is_positive[:, -1] = False
    end = is_positive.argmin(axis=1)
    pairs = np.where(np.arange(num_pairs) < end[:, None], np.minimum.accumulate(even + odd, axis=1), 0)
    return -1 + 2 * pairs.sum(axis=1) + np.maximum(even[np.arange(len(end)), end], 0), end < num_pairs - 1
