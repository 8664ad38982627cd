"""The warm-up's schedule, and its estimate of the metric.

The metric minimises the Fisher divergence between the whitened posterior and a standard normal (Seyboldt,
Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence", as in nutpie).
It uses the gradients as well as the draws, and so is exact for a normal posterior from very few of them. All
chains pool their draws.
"""

import numpy as np
from numpy.typing import NDArray

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.roots import triangular_root

# As shares of the warm-up. The metric is renewed after each window but the last, which settles the step size.
_WINDOW_ENDS = (0.04, 0.08, 0.14, 0.22, 0.42, 0.75, 1.0)
_SHORTEST_WINDOW = 6
# Dual averaging is damped to suit windows of tens of iterations, and more in the last: the acceptance rate is concave
# in the log step size, so the mean of steps that swing widely is accepted more often than was asked.
DAMPING, SETTLING_DAMPING = 0.1, 0.25
_LARGEST_CHANGE = 1e4
# The first window has shallow trees, and is repeated, this often at most, until `has_settled`.
APPROACH_DEPTH, MOST_APPROACHES = 6, 40
_SETTLED_CHANGE = 5.0


def stragglers(log_densities: Floats, size: int) -> NDArray[np.bool_]:
    """Whether each is further below the best than a typical point could be, even in a funnel of `size` dimensions."""
    return log_densities < log_densities.max() - 30 - 3 * size


def rough_log_masses(log_densities: Floats, squared_gradients: Floats) -> Floats:
    """Of each chain's basin, up to a constant, from sums over (chain, coordinate): a width is 1 / rms gradient."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(log_densities - np.log(squared_gradients).sum(axis=1) / 2, nan=-np.inf, posinf=-np.inf)


def has_settled(log_densities: Floats, size: int, metric_change: float) -> bool:
    """From a window's (chain, iteration), and the largest factor by which it changed a scale."""
    return (
        metric_change < _SETTLED_CHANGE and not stragglers(log_densities[:, log_densities.shape[1] // 2 :], size).any()
    )


def window_lengths(warmup: int) -> list[int]:
    lengths: list[int] = []
    for share in _WINDOW_ENDS:
        length = round(share * warmup) - sum(lengths)
        if length >= _SHORTEST_WINDOW or (share == 1 and length):
            lengths.append(length)
    return lengths


def diagonal_rescaling(position_variance: Floats, gradient_variance: Floats) -> Floats:
    """(var y / var gradient)^(1/4), or 1 where the chains did not move."""
    has_moved = (position_variance > 0) & (gradient_variance > 0) & np.isfinite(gradient_variance)
    ratio = np.divide(position_variance, gradient_variance, out=np.ones(len(has_moved)), where=has_moved)
    return np.clip(ratio**0.25, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE)


def dense_rescaling(positions: Floats, gradients: Floats) -> Floats:
    """A lower triangular S such that y = S y' whitens further, from (draw, coordinate) arrays.

    S S' is the geometric mean of cov(y) and the inverse of cov(gradient): with A = cov(gradient) and
    B = cov(y) = C C', it is C (C' A C)^(-1/2) C'. It is diagonal while the draws are too few for more.
    """
    count, size = positions.shape
    with np.errstate(over="ignore", invalid="ignore"):  # A chain far out in a tail can have a huge gradient.
        gradient_variance = gradients.var(axis=0)
    diagonal = diagonal_rescaling(positions.var(axis=0), gradient_variance)
    if size < 2 or count < 2 * size + 10 or not np.isfinite(gradient_variance).all():
        return np.diag(diagonal)
    # The ridge keeps the old metric in directions that the draws did not explore.
    ridge = np.eye(size) * 1e-3 * size / count
    try:
        root = np.linalg.cholesky(_covariance(positions / diagonal) + ridge)
    except np.linalg.LinAlgError:  # Chains that are far apart, beside which the ridge is rounded away.
        return np.diag(diagonal)
    values, vectors = np.linalg.eigh(root.T @ (_covariance(gradients * diagonal) + ridge) @ root)
    values = np.maximum(values, 1e-14 * values[-1])
    return diagonal[:, None] * triangular_root(root @ vectors * values**-0.25)


def _covariance(draws: Floats) -> Floats:
    centred = draws - draws.mean(axis=0)
    return centred.T @ centred / (len(draws) - 1)
