"""An exact test that ranks are uniform, from their empirical distribution function."""

import numpy as np

from torchbayes.numerics.arrays import Integers


def uniformity_p_value(ranks: Integers, max_rank: int) -> float:
    """The p-value of γ in Säilynoja, Bürkner and Vehtari (2022), for ranks from 0 to `max_rank`.

    Of n uniform ranks, the number at or below k is Binomial(n, (k + 1) / (max_rank + 1)), and γ is the least
    tail probability of these numbers. The ranks' histogram is a run of independent Poisson counts, given that
    they sum to n; so the chance that no number is as extreme as γ is found by convolving, one rank at a time.

    >>> round(uniformity_p_value(np.array([0, 0, 0]), max_rank=1), 6)
    0.25
    """
    from scipy import stats

    size, below = len(ranks), np.cumsum(np.bincount(ranks, minlength=max_rank + 1))
    counts, shares = np.arange(size + 1), np.arange(1, max_rank + 1)[:, None] / (max_rank + 1)
    tails = np.minimum(stats.binom.cdf(counts, size, shares), stats.binom.sf(counts - 1, size, shares))
    # The margin keeps rounding from splitting tails that are equal by symmetry.
    gamma = tails[np.arange(max_rank), below[:-1]].min() * (1 + 1e-9)
    step = paths = stats.poisson.pmf(counts, size / (max_rank + 1))
    for is_milder in tails > gamma:
        paths = np.convolve(paths * is_milder, step)[: size + 1]
    return max(0.0, float(1 - paths[size] / stats.poisson.pmf(size, size)))
