"""What importance weights say of a guide's errors. Arrays go in, and nothing is run.

One set of draws stands for the guide under weights a, and for the posterior under weights b, which are proportional to
a p / q. A figure's two estimates then share most of their Monte Carlo error. With ψ the figure's influence function
under each, the variance of their difference is

    Σ (b ψ_b - a ψ_a)²

which vanishes as the guide nears the posterior (the delta method, as in Owen 2013, chapter 9).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from torchbayes.inference.svi.decision import NO_MEAN, TAIL, WINSORISED
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits

# An end of the interval is the mean of the quantiles this far to either side of it. A single quantile would rest on
# the one gap between two draws.
_WINDOW = 0.02


class WeightedErrors(NamedTuple):
    """As shares of their limits: (mean or log width, quantity)."""

    sizes: Floats
    doubts: Floats  # Their Monte Carlo errors.


def normalised_weights(log_weights: Floats, log_ratios: Floats) -> tuple[Floats, Floats]:
    """a and b. The posterior has no mass where its density is not a number."""
    with np.errstate(invalid="ignore"):
        of_posterior = log_weights + np.where(np.isnan(log_ratios), -np.inf, log_ratios)
        return special.softmax(log_weights), special.softmax(of_posterior)


def upper_spread(log_ratios: Floats) -> float:
    """An sd, from the upper half alone. A few draws of a good guide can have ratios near zero."""
    with np.errstate(invalid="ignore"):
        return float(np.ptp(np.quantile(np.nan_to_num(log_ratios, nan=-np.inf), [0.5, 0.84])))


def weighted_errors(values: Floats, of_guide: Floats, of_posterior: Floats, limits: Limits) -> WeightedErrors:
    """`values` are (draw, quantity). A constant has no error, and what cannot be worked out has an infinite one."""
    order = np.argsort(values.T, axis=1)
    ordered = np.take_along_axis(values.T, order, axis=1)
    guide, posterior = _Weighted(ordered, of_guide[order]), _Weighted(ordered, of_posterior[order])
    with np.errstate(all="ignore"):
        (width, by_width), (true_width, by_true_width) = guide.width(), posterior.width()
        is_wild = np.sqrt(posterior.mean(posterior.centred(ordered) ** 2)) > NO_MEAN * true_width
        if is_wild.any():
            ordered = np.where(is_wild, posterior.clipped(WINSORISED, 1 - WINSORISED), ordered)
        sd = np.sqrt(posterior.mean(posterior.centred(ordered) ** 2))
        sizes = [(guide.mean(ordered) - posterior.mean(ordered)) / sd, np.log(width / true_width)]
        influences = (guide.centred(ordered) / sd, posterior.centred(ordered) / sd), (by_width, by_true_width)
        # The few draws in a tail can have even weights by chance. So none is taken to be more even than all are.
        unevenness = np.sum((of_posterior - of_guide) ** 2)
        variances = [
            np.maximum(
                np.sum((posterior.weights * true - guide.weights * own) ** 2, axis=1, keepdims=True),
                unevenness * posterior.mean(true**2),
            )
            for own, true in influences
        ]
        found = np.stack([np.abs(sizes), np.sqrt(variances)])[..., 0] / [[limits.shift], [np.log(limits.width)]]
    is_constant = (values == values[0]).all(axis=0)
    return WeightedErrors(*np.where(is_constant, 0, np.where(np.isnan(found), np.inf, found)))


class _Weighted:
    """Rising draws with their weights, as (quantity, draw). Figures are columns."""

    def __init__(self, ordered: Floats, weights: Floats) -> None:
        self.ordered, self.weights, self._levels = ordered, weights, np.cumsum(weights, axis=1)

    def mean(self, values: Floats) -> Floats:
        return np.vecdot(self.weights, values)[:, None]

    def centred(self, values: Floats) -> Floats:
        return values - self.mean(values)

    def clipped(self, low: float, high: float) -> Floats:
        """The draws, held between the quantiles at these levels."""
        places = np.stack([(self._levels < level).sum(axis=1) for level in (low, high)], axis=1)
        ends = np.take_along_axis(self.ordered, places.clip(max=self.ordered.shape[1] - 1), axis=1)
        return np.minimum(np.maximum(self.ordered, ends[:, :1]), ends[:, 1:])

    def width(self) -> tuple[Floats, Floats]:
        """Of the interval, and each draw's influence on its log."""
        (low, by_low), (high, by_high) = self._end(TAIL), self._end(1 - TAIL)
        return high - low, self.centred(by_high - by_low) / (high - low)

    def _end(self, level: float) -> tuple[Floats, Floats]:
        """A trimmed mean, whose influence function is the winsorised draw (Huber and Ronchetti 2009, chapter 3)."""
        low, high = level - _WINDOW, level + _WINDOW
        clipped = self.clipped(low, high)
        trimmed = self.mean(clipped) - low * clipped[:, :1] - (1 - high) * clipped[:, -1:]
        return trimmed / (high - low), clipped / (high - low)
