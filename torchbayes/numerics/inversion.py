"""The quantiles of any distribution, from its tails."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.tails import Tails


def tails_of_shares(start: Tails, end: Tails, log_mass: Any, shares: Any) -> Tails:
    """Those of the whole distribution, where these shares of the mass between two cuts lie below."""
    return Tails(
        np.logaddexp(start.below, np.log(shares) + log_mass), np.logaddexp(end.above, np.log1p(-shares) + log_mass)
    )


def invert_tails(log_tails: Callable[[Floats], Tails], target: Tails, lower: Any, upper: Any) -> Floats:
    """The least x above `lower` whose tails reach the target, by halving the set of all doubles up to `upper`."""
    low, high = (_reorder(np.array(each, float).view(np.int64)) for each in (lower, upper))
    for _ in range(64):
        middle = np.asarray((low >> 1) + (high >> 1) + (low & high & 1))
        found = log_tails(_reorder(middle).view(np.float64))
        # A NaN means overflow or the end of the support, so far out that the side of zero decides.
        gap = np.where(target.below < target.above, target.below - found.below, found.above - target.above)
        too_low = np.where(np.isnan(gap), middle <= 0, gap > 0)
        low, high = np.where(too_low, middle, low), np.where(too_low, high, middle)
    return _reorder(high).view(np.float64)


def _reorder(bits: Any) -> Any:
    """Between the bits of doubles and integers that sort as the doubles do, in either direction."""
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
