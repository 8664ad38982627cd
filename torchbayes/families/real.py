"""Families for a response that can be any real number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchbayes.families.auxiliary import BETA, NU, SIGMA, STUDENT_SIGMA
from torchbayes.families.distribution import Row
from torchbayes.families.family import Family
from torchbayes.families.links import PROBABILITY_LINKS
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, erfcx, log, log1p, log_ndtr, maximum, minimum, sqrt, where
from torchbayes.numerics.special import HALF_LOG_2_PI, log1m_exp, log_add_exp, log_gamma_ratio
from torchbayes.numerics.tails import Tails, normal_tails, student_tails

_LINKS = ("identity", "log", "inverse", "softplus", "squareplus")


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


class ExGaussian(Family):
    """Normal(mu - beta, sigma) plus an exponential of mean beta, so that mu is the mean, as in brms."""

    name = "exgaussian"
    equation = "ExGaussian(mu, sigma, beta)"
    links = _LINKS
    concave_links = ("identity",)
    auxiliary = (SIGMA, BETA)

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
