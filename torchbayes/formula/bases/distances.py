"""The least and greatest distances between points, and the prior on a length scale that follows from them."""

import numpy as np
from scipy import optimize, special
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from torchbayes.numerics.arrays import Floats

_TAIL = 0.01
_LEAST_SHARE = 0.01
_CELLS_IN_MEMORY = 2**20


def diameter(points: Floats) -> float:
    """Of (point, variable). Only points far from the middle can be the ends, so few pairs are compared."""
    radii = np.linalg.norm(points - (points.min(axis=0) + points.max(axis=0)) / 2, axis=1)
    order = np.argsort(-radii)
    points, radii = points[order], radii[order]
    longest, start = float(cdist(points[:1], points).max()), 1
    while start < len(points) and 2 * radii[start] > longest:
        partners = points[start : np.searchsorted(-radii, radii[start] - longest)]
        step = 1 + _CELLS_IN_MEMORY // max(len(partners), 1)
        longest = float(cdist(partners[:step], partners).max(initial=longest))
        start += step
    return longest


def lscale_prior(distinct: Floats) -> tuple[float, float] | None:
    """The shape and scale of brms's default inverse gamma, rounded as it prints them.

    It puts 1% above the greatest distance between points, and 1% below the least, or below a hundredth of the
    greatest if that is more (after Betancourt 2017, "Robust Gaussian processes in Stan"). Where the two distances
    are the same there is no such prior, and brms uses normal(0, 0.5).
    """
    longest = diameter(distinct)
    if len(distinct) < 3:
        return None
    shortest = max(KDTree(distinct).query(distinct, k=[2])[0].min(), _LEAST_SHARE * longest)
    if longest < 1.01 * shortest:
        return None

    # The quantiles of scale / ℓ are those of a gamma, whose ratio depends on the shape alone.
    def excess(log_shape: float) -> float:
        low, high = special.gammaincinv(np.exp(log_shape), [_TAIL, 1 - _TAIL])
        return np.log(high / low * shortest / longest)

    shape = np.exp(optimize.brentq(excess, 0, 15, xtol=1e-14))
    scale = float(longest * special.gammaincinv(shape, _TAIL))
    # Six decimals would spoil the scale for inputs in tiny units.
    return round(float(shape), 6), round(scale, 6) if scale > 1e-4 else scale
