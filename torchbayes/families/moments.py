"""Summaries of a response, in which a weight counts as that many repeats of its row."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchbayes.numerics.arrays import Floats


class Estimate(NamedTuple):
    """A rough value of a parameter. NaN or infinite where the data give none."""

    value: float
    error: float  # Roughly the posterior sd: of the parameter's logarithm, if it must be positive.


@dataclass(frozen=True, eq=False)
class Residuals:
    """The response, on the scale of mu, beside a rough fit of mu."""

    y: Floats
    mu: Floats
    weights: Floats
    freedom: float  # The sum of the weights, less the number of coefficients fitted. Above zero.

    def dispersion(self, variance: Floats | float = 1.0) -> float:
        """Pearson's estimate of c, where y has the variance c · `variance`."""
        return np.sum(self.weights * (self.y - self.mu) ** 2 / variance) / self.freedom

    @property
    def log_sd_error(self) -> float:
        """The standard error of the logarithm of the residuals' sd."""
        return 1 / math.sqrt(2 * self.freedom)


def mean(values: Floats, weights: Floats | None) -> float:
    return float(np.average(values, weights=weights))


def variance(values: Floats, weights: Floats | None) -> float:
    return mean((values - mean(values, weights)) ** 2, weights)


def sample_sd(values: Floats, weights: Floats | None) -> float:
    """With Bessel's correction. Weights whose sum is below the number of their rows are taken as shares."""
    count = len(values) if weights is None else max(weights.sum(), np.count_nonzero(weights))
    return math.sqrt(variance(values, weights) * count / (count - 1)) if count > 1 else math.nan


def median(values: Floats, weights: Floats | None = None) -> float:
    if weights is None:
        return float(np.median(values))
    order = np.argsort(values)
    below = np.cumsum(weights[order])
    middle = [np.searchsorted(below, below[-1] / 2, side) for side in ("left", "right")]
    return float(values[order[middle]].mean())


def median_absolute_deviation(values: Floats, weights: Floats | None = None) -> float:
    """Scaled to estimate a normal sd, with R's constant."""
    return 1.4826 * median(np.abs(values - median(values, weights)), weights)
