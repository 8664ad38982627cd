"""Natural-gradient steps for a warp, on weighted draws. Arrays go in, and nothing is run.

With δ = log p - log q, a parameter that moves ε by v gains E[v ∂δ/∂ε], and near the top the curvature is Fisher's,
F = E[v v' + v̇ v̇']. The error of that gradient vanishes with δ (Roeder, Wu and Duvenaud 2017). So draws that reach far
out can place the tails, where few of the flow's own particles lie.

A step takes only the share of itself that is not noise.
"""

import numpy as np

from torchbayes.inference.svi.shrinking import signal_share
from torchbayes.inference.svi.warp import Warp, Warped
from torchbayes.numerics.arrays import Floats

# F holds only nearby. So in one step no t_k moves further than this, and no coordinate's links, in sds.
_LONGEST_STEP, _LONGEST_OF_LINKS = 0.7, 0.5
_LARGEST_PULL = 5.0  # One wild draw must not drown the rest.
# Each link has a rate of its own, and many stand out by chance. So their noise counts this many times.
_CAUTION, _HIGHEST_RATE = 2.0, 0.9
_AT_ONCE = 64  # Coordinates whose splines step together. Each takes most of a megabyte.


def step_warp(warp: Warp, noise: Floats, weights: Floats, pulls: Floats) -> None:
    """On the CPU. The weights add up to 1, and `pulls` are ∂δ/∂ε."""
    at, pulls = warp.at(noise), np.nan_to_num(pulls).clip(-_LARGEST_PULL, _LARGEST_PULL)
    _step_links(warp, at, weights, own_pulls(warp, at, pulls))
    for start in range(0, warp.size, _AT_ONCE):
        _step_splines(warp, slice(start, start + _AT_ONCE), noise, at, weights, pulls)


def own_pulls(warp: Warp, at: Warped, pulls: Floats) -> Floats:
    """∂δ/∂ε with the other coordinates' z held, as a link moves it. They are found from the last coordinate back."""
    links, feature_slopes = warp.links.numpy(), warp.feature_slopes(at.y)
    by_z, widened = pulls / (at.slope * at.widening), at.y * at.widening
    for number in reversed(range(warp.num_linked)):
        moves, funnels = links[:, number :: warp.num_linked]
        by_features = by_z @ moves.T + (by_z * widened) @ funnels.T
        by_z[:, number] -= np.vecdot(by_features, feature_slopes[..., number]) / at.widening[:, number]
    return by_z * at.slope * at.widening


def _step_splines(warp: Warp, some: slice, noise: Floats, at: Warped, weights: Floats, pulls: Floats) -> None:
    log_slopes, noise, pulls = warp.log_slopes.numpy()[..., some], noise[:, some], pulls[:, some]
    ones = np.ones((1, *noise.shape))
    values, slopes = (
        -np.diff(each[..., some], axis=0, prepend=first, append=0) * np.exp(log_slopes)
        for first, each in ((noise[None], at.ramps), (ones, at.rises))
    )
    # v and v̇, as (coordinate, parameter, draw). v̇ leaves out the spline's own curvature.
    moves, stretches = (
        (np.vstack(each) / at.slope[:, some]).transpose(2, 0, 1) for each in ([ones, values], [0 * ones, slopes])
    )
    roots = np.linalg.inv(np.linalg.cholesky(moves * weights @ moves.mT + stretches * weights @ stretches.mT))
    terms = roots @ moves * (weights * pulls.T)[:, None]
    gradients = terms.sum(axis=-1)
    rates = signal_share(np.vecdot(gradients, gradients), (terms**2).sum(axis=(1, 2)))
    steps = (roots.mT @ gradients[..., None])[..., 0].T * rates
    steps *= _LONGEST_STEP / np.abs(steps).max(axis=0).clip(min=_LONGEST_STEP)
    warp.shift.numpy()[some] += steps[0]
    log_slopes += steps[1:, None]
    # The outermost pieces never end. Were one steeper than both 1 and the middle, wild draws could move the mean.
    log_slopes[[0, -1]] = np.minimum(log_slopes[[0, -1]], log_slopes[2:-2].mean(axis=0).clip(min=0))


def _step_links(warp: Warp, at: Warped, weights: Floats, pulls: Floats) -> None:
    """The features are nearly orthogonal, so the diagonal of F will do. A funnel's v̇ is about its feature."""
    moves, weighted = np.stack([1 / at.widening, at.y]) / at.slope, weights[:, None] * at.features
    gradients, noise = weighted.T @ (moves * pulls), (weighted**2).T @ (moves * pulls) ** 2
    information = (weighted * at.features).T @ np.stack([moves[0] ** 2, moves[1] ** 2 + 1])
    rates = signal_share(gradients**2, _CAUTION * noise).clip(max=_HIGHEST_RATE)
    steps = warp.is_link * rates * gradients / information
    steps *= _LONGEST_OF_LINKS / np.linalg.norm(steps, axis=(0, 1)).clip(min=_LONGEST_OF_LINKS)
    warp.links.numpy()[:] += steps
