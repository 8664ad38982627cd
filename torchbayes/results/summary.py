"""Tables of means, spreads and intervals."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from torchbayes.errors import check_choice, check_probability
from torchbayes.numerics.arrays import Floats
from torchbayes.results.convergence import convergence, ess_mean
from torchbayes.results.work import with_progress

ESTIMATES = ["mean", "sd", "lower", "upper"]
# Whatever grows with the number of rows or levels is worked on in pieces of about this many numbers.
CHUNK_SIZE = 1_000_000


def chunks(count: int, cost_of_each: int) -> Iterator[slice]:
    step = max(1, CHUNK_SIZE // cost_of_each)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def interval_bounds(draws: Floats, prob: float, interval: str = "eti") -> tuple[Floats, Floats]:
    """The equal-tailed ("eti") or narrowest ("hdi") interval, over the last dimension.

    >>> interval_bounds(np.array([0.0, 1, 2, 3, 100]), 0.6, "hdi")
    (np.float64(0.0), np.float64(3.0))
    """
    # A vectorised sort is quicker than the selection that np.quantile makes.
    return _bounds(np.sort(draws, axis=-1), prob, interval)


def estimates(draws: Floats, prob: float, interval: str = "eti") -> Floats:
    """From (..., draw) to (..., 4), in the order of ESTIMATES."""
    work, count = np.array(draws, float, order="C"), draws.shape[-1]
    work.sort(axis=-1)
    bounds = _bounds(work, prob, interval)
    with np.errstate(invalid="ignore", over="ignore"):  # Draws from a vague prior can be infinite.
        # Measured from the median, squares do not cancel, and a constant keeps its value and an sd of just 0.
        median = work[..., count // 2]
        origin = np.where(np.isfinite(median), median, 0)
        work -= origin[..., None]
        mean = work.mean(axis=-1)
        sd = np.sqrt((np.vecdot(work, work) - count * mean * mean) / (count - 1))
        return np.stack([origin + mean, sd, *bounds], axis=-1)


def _bounds(ordered: Floats, prob: float, interval: str) -> tuple[Floats, Floats]:
    check_probability("prob", prob)
    check_choice("interval", interval, ("eti", "hdi"))
    count = ordered.shape[-1]
    with np.errstate(invalid="ignore"):
        if interval == "eti":
            places = (count - 1) * np.array([1 - prob, 1 + prob]) / 2
            below, above = ordered[..., np.floor(places).astype(int)], ordered[..., np.ceil(places).astype(int)]
            bounds = np.where(below == above, below, below + (above - below) * (places % 1))
        else:
            span = int(prob * count)
            start = (ordered[..., span:] - ordered[..., : count - span]).argmin(axis=-1)[..., None]
            bounds = np.take_along_axis(ordered, start + np.array([0, span]), axis=-1)
    lower, upper = np.moveaxis(np.where(np.isnan(ordered[..., -1:]), np.nan, bounds), -1, 0)
    return lower, upper


def summarise(
    draws: Floats, index: pd.Index, *, prob: float, interval: str, is_markov: bool, num_fits: int = 1
) -> pd.DataFrame:
    """From (chain, draw, ...) to one row for each parameter. Independent draws have no R-hat or ESS.

    Chains of different fits need not agree, so R-hat is the worst within a fit, and the fits' ESS add up.
    """
    count, pieces = draws.shape[0] * draws.shape[1], []
    slices = list(chunks(draws.shape[2], count * math.prod(draws.shape[3:])))
    for some in with_progress(slices, "Summary", len(slices)):
        piece = draws[:, :, some]
        piece = np.ascontiguousarray(np.moveaxis(piece.reshape(*piece.shape[:2], -1), -1, 0))
        main = estimates(piece.reshape(-1, count), prob, interval)
        size, checks = np.array(count), np.full((3, len(piece)), np.nan)
        if is_markov:
            by_fit = piece.reshape(len(piece) * num_fits, -1, piece.shape[-1])
            r_hat, *sizes = np.reshape([*convergence(by_fit), ess_mean(by_fit)], (4, -1, num_fits))
            bulk, tail, size = np.sum(sizes, axis=-1)
            checks = np.stack([r_hat.max(axis=-1), bulk, tail])
        pieces.append(np.column_stack([main, main[:, 1] / np.sqrt(size), *checks]))
    return pd.DataFrame(
        np.vstack(pieces) if pieces else None, index, [*ESTIMATES, "mcse", "r_hat", "ess_bulk", "ess_tail"], float
    )
