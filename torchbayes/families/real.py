"""Families for a response that can be any real number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchbayes.families.auxiliary import ALPHA, BETA, LAPLACE_SIGMA, LOOSE_SIGMA, NU, QUANTILE, SIGMA, STUDENT_SIGMA
from torchbayes.families.family import Family
from torchbayes.families.links import PROBABILITY_LINKS
from torchbayes.families.row import Row
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, erfcx, exp, log, log1p, log_ndtr, maximum, minimum, sqrt, where
from torchbayes.numerics.special import HALF_LOG_2_PI, LOG_2, log1m_exp, log_add_exp, log_gamma_ratio
from torchbayes.numerics.tails import Tails, from_one_tail, normal_tails, skew_normal_tails, student_tails

_LINKS = ("identity", "log", "inverse", "softplus", "squareplus")
_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


def _squared_scale(row: Row) -> Value:
    """sigma² + se²."""
    sigma = row.auxiliary[0]
    return sigma * sigma if row.known is None else sigma * sigma + row.known * row.known


class Gaussian(Family):
    name = "gaussian"
    equation = "Normal(mu, sigma)"
    links = (*_LINKS, *PROBABILITY_LINKS)
    concave_links = ("identity",)
    auxiliary = (SIGMA,)
    additions = Family.additions | {"se"}
    scaled_by_sigma = True

    def log_density(self, y: Value, row: Row) -> Value:
        residual, variance = y - self.link.mean(row.eta), _squared_scale(row)
        return residual * residual * (-0.5 / variance) - (0.5 * log(variance) + HALF_LOG_2_PI)

    def log_tails(self, y: Value, row: Row) -> Tails:
        return normal_tails((y - self.link.mean(row.eta)) / sqrt(_squared_scale(row)))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return self.link.mean(row.eta) + sqrt(_squared_scale(row)) * rng.standard_normal(row.eta.shape)

    def variance(self, row: Row) -> Value:
        return _squared_scale(row)

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return _squared_scale(row)

    @property
    def to_gaussian(self) -> Callable[[Any], Any] | None:
        return self.link.forward if self.link.name == "identity" else None

    @property
    def from_gaussian(self) -> Callable[[Any], Any] | None:
        return self.to_gaussian


class Student(Family):
    name = "student"
    equation = "StudentT(nu, mu, sigma)"
    links = Gaussian.links
    auxiliary = (STUDENT_SIGMA, NU)
    additions = Gaussian.additions
    has_heavy_tails = True
    scaled_by_sigma = True

    def log_density(self, y: Value, row: Row) -> Value:
        nu = row.auxiliary[1]
        residual, width = y - self.link.mean(row.eta), nu * _squared_scale(row)
        constant = log_gamma_ratio(0.5 * nu, 0.5) - 0.5 * log(math.pi * width)
        return constant - 0.5 * (nu + 1) * log1p(residual * residual / width)

    def log_tails(self, y: Value, row: Row) -> Tails:
        return student_tails(row.auxiliary[1], (y - self.link.mean(row.eta)) / sqrt(_squared_scale(row)))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return self.link.mean(row.eta) + sqrt(_squared_scale(row)) * rng.standard_t(row.auxiliary[1])

    def variance(self, row: Row) -> Value:
        nu = row.auxiliary[1]
        return _squared_scale(row) * nu / maximum(nu - 2, 0.0)

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        nu = row.auxiliary[1]
        return (nu * _squared_scale(row) + (y - self.mean(row)) ** 2) / (nu - 1)


class ExGaussian(Family):
    """Normal(mu - beta, sigma) plus an exponential of mean beta, so that mu is the mean, as in brms."""

    name = "exgaussian"
    equation = "ExGaussian(mu, sigma, beta)"
    links = _LINKS
    concave_links = ("identity",)
    auxiliary = (LOOSE_SIGMA, BETA)

    def _standardised(self, y: Value, row: Row) -> tuple[Value, Value]:
        """z, and log(beta · density) = r² / 2 - r z + log Φ(z - r), where r = sigma / beta."""
        sigma, beta = row.auxiliary
        z, ratio = (y - self.link.mean(row.eta) + beta) / sigma, sigma / beta
        # Left of z = r the terms cancel, ruinously as beta → 0. Written with erfcx, they do not.
        left = log(0.5 * erfcx(maximum(ratio - z, 0.0) * math.sqrt(0.5))) - 0.5 * z * z
        return z, where(z < ratio, left, ratio * (0.5 * ratio - z) + log_ndtr(maximum(z - ratio, 0.0)))

    def log_density(self, y: Value, row: Row) -> Value:
        return self._standardised(y, row)[1] - log(row.auxiliary[1])

    def log_tails(self, y: Value, row: Row) -> Tails:
        """P(Y ≤ y) = Φ(z) - beta · density."""
        z, delayed = self._standardised(y, row)
        normal = normal_tails(z)
        # Rounding must not push the difference below zero.
        below = normal.below + log1m_exp(minimum(delayed - normal.below, -1e-16))
        return Tails(below, log_add_exp(normal.above, delayed))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        sigma, beta = row.auxiliary
        return rng.normal(self.link.mean(row.eta) - beta, sigma) + rng.exponential(beta)

    def variance(self, row: Row) -> Value:
        sigma, beta = row.auxiliary
        return sigma * sigma + beta * beta

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        """sigma², plus beta times the mean of the exponential part given y, which is a truncated normal."""
        sigma, beta = row.auxiliary
        centre = self._standardised(y, row)[0] - sigma / beta
        return sigma * sigma + beta * sigma * (centre + _HALF_NORMAL_MEAN / erfcx(-centre * math.sqrt(0.5)))


class SkewNormal(Family):
    """location + width Z, where Z has the density 2 φ(z) Φ(alpha z). As in brms, mu and sigma are the mean and sd."""

    name = "skew_normal"
    equation = "SkewNormal(mu, sigma, alpha)"
    links = Gaussian.links
    concave_links = ("identity",)
    auxiliary = (SIGMA, ALPHA)
    additions = Gaussian.additions
    scaled_by_sigma = True

    def _mean_and_width(self, row: Row) -> tuple[Value, Value]:
        """The mean is that of Z."""
        alpha = row.auxiliary[1]
        mean = _HALF_NORMAL_MEAN * alpha / sqrt(1 + alpha * alpha)
        return mean, sqrt(_squared_scale(row) / (1 - mean * mean))

    def _standardised(self, y: Value, row: Row) -> tuple[Value, Value]:
        """z, and the width."""
        mean, width = self._mean_and_width(row)
        return (y - self.link.mean(row.eta)) * (1 / width) + mean, width

    def log_density(self, y: Value, row: Row) -> Value:
        z, width = self._standardised(y, row)
        return log_ndtr(row.auxiliary[1] * z) - 0.5 * z * z - (log(width) + (HALF_LOG_2_PI - LOG_2))

    def log_tails(self, y: Value, row: Row) -> Tails:
        return skew_normal_tails(row.auxiliary[1], self._standardised(y, row)[0])

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        (mean, width), alpha = self._mean_and_width(row), row.auxiliary[1]
        half, whole = rng.standard_normal((2, *row.eta.shape))
        return self.link.mean(row.eta) + width * ((alpha * np.abs(half) + whole) / np.hypot(1, alpha) - mean)

    def variance(self, row: Row) -> Value:
        return _squared_scale(row)

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        """By parts, E[Z 1(Z > z)] is the density at z, plus E[Z] Φ(-z √(1 + alpha²))."""
        (z, width), log_density = self._standardised(y, row), self.log_density(y, row)
        own, normal = self.log_tails(y, row), normal_tails(z * np.hypot(1, row.auxiliary[1]))
        first, second = np.where(z < 0, own.below, normal.above), np.where(z < 0, normal.below, own.above)
        gap = exp(first - log_density) - exp(second - log_density)
        return width * (width + self._mean_and_width(row)[0] * gap)


class AsymmetricLaplace(Family):
    """For quantile regression: a share `quantile` of the response lies below mu (Yu and Moyeed 2001)."""

    name = "asym_laplace"
    equation = "AsymmetricLaplace(mu, sigma, quantile)"
    links = _LINKS
    concave_links = ("identity",)
    auxiliary = (LAPLACE_SIGMA, QUANTILE)
    has_kink = True

    def _loss(self, y: Value, row: Row) -> tuple[Value, Value]:
        """The check function of the scaled residual, and whether that is negative."""
        sigma, quantile = row.auxiliary
        z = (y - self.link.mean(row.eta)) * (1 / sigma)
        return z * where(z < 0, quantile - 1, quantile), z < 0

    def _mean_distances(self, row: Row) -> tuple[Value, Value]:
        """Of the two exponential halves: below mu, and above it."""
        sigma, quantile = row.auxiliary
        return sigma / (1 - quantile), sigma / quantile

    def log_density(self, y: Value, row: Row) -> Value:
        return -log(sum(self._mean_distances(row))) - self._loss(y, row)[0]

    def log_tails(self, y: Value, row: Row) -> Tails:
        (loss, is_below), quantile = self._loss(y, row), row.auxiliary[1]
        return from_one_tail(where(is_below, log(quantile), log1p(-quantile)) - loss, is_below)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        below, above = map(rng.exponential, self._mean_distances(row))
        return self.link.mean(row.eta) + above - below

    def mean(self, row: Row) -> Value:
        below, above = self._mean_distances(row)
        return self.link.mean(row.eta) + above - below

    def variance(self, row: Row) -> Value:
        below, above = self._mean_distances(row)
        return below * below + above * above

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        (below, above), residual = self._mean_distances(row), y - self.link.mean(row.eta)
        return below * above + residual * np.where(residual < 0, -below, above)
