"""Families for a continuous response above zero."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from torchbayes.families.auxiliary import GAMMA_SHAPE, NDT, PHI, SIGMA
from torchbayes.families.distribution import Row
from torchbayes.families.family import Auxiliary, Family, Mask, observed
from torchbayes.families.links import PROBABILITY_LINKS
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, expm1, lgamma, log, log1p, where
from torchbayes.numerics.special import HALF_LOG_2_PI
from torchbayes.numerics.tails import Tails, beta_tails, gamma_tails, normal_tails

_TINY = np.finfo(float).tiny


class _Positive(Family):
    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield y <= 0, "above 0. Correct or drop those rows, or choose another family."


class Lognormal(_Positive):
    name = "lognormal"
    equation = "LogNormal(mu, sigma)"
    links = ("identity", "inverse")
    concave_links = ("identity",)
    auxiliary: ClassVar[tuple[Auxiliary, ...]] = (SIGMA,)
    on_log_scale = True
    scaled_by_sigma = True

    def log_density(self, y: Value, row: Row) -> Value:
        log_y, sigma = log(y), row.auxiliary[0]
        z = (log_y - self.link.mean(row.eta)) * (1 / sigma)
        return -0.5 * z * z - (log(sigma) + HALF_LOG_2_PI) - log_y

    def log_tails(self, y: Value, row: Row) -> Tails:
        return normal_tails((log(y) - self.link.mean(row.eta)) / row.auxiliary[0])

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return exp(self.link.mean(row.eta) + row.auxiliary[0] * rng.standard_normal(row.eta.shape))

    def mean(self, row: Row) -> Value:
        return exp(self.link.mean(row.eta) + 0.5 * row.auxiliary[0] ** 2)

    def variance(self, row: Row) -> Value:
        return expm1(row.auxiliary[0] ** 2) * Lognormal.mean(self, row) ** 2

    def rough_mu(self, response: Response) -> Floats:
        return np.log(observed(response))

    @property
    def to_gaussian(self) -> Callable[[Any], Any] | None:
        return np.log if self.link.name == "identity" and len(self.auxiliary) == 1 else None

    @property
    def from_gaussian(self) -> Callable[[Any], Any] | None:
        return None if self.to_gaussian is None else np.exp


class ShiftedLognormal(Lognormal):
    """A lognormal time after the non-decision time `ndt`."""

    name = "shifted_lognormal"
    equation = "ndt + LogNormal(mu, sigma)"
    auxiliary = (SIGMA, NDT)

    def log_density(self, y: Value, row: Row) -> Value:
        time = y - row.auxiliary[1]
        return where(time <= 0, -math.inf, super().log_density(where(time <= 0, 1.0, time), row))

    def log_tails(self, y: Value, row: Row) -> Tails:
        time = y - row.auxiliary[1]
        below, above = super().log_tails(where(time <= 0, 1.0, time), row)
        return Tails(where(time <= 0, -math.inf, below), where(time <= 0, 0.0, above))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return row.auxiliary[1] + super().draw(rng, row)

    def mean(self, row: Row) -> Value:
        return row.auxiliary[1] + super().mean(row)

    def rough_mu(self, response: Response) -> Floats:
        return np.log(observed(response) - NDT.initial(self, response))


class Gamma(_Positive):
    name = "gamma"
    equation = "Gamma(shape, shape / mu)"
    links = ("log", "identity", "inverse", "softplus", "squareplus")
    concave_links = ("log", "inverse")
    auxiliary = (GAMMA_SHAPE,)
    mu_range = (0, math.inf)

    def log_density(self, y: Value, row: Row) -> Value:
        (shape,) = row.auxiliary
        log_ratio = log(y) - self.link.log_mean(row.eta)
        return shape * (log_ratio - exp(log_ratio)) + (shape * log(shape) - lgamma(shape)) - log(y)

    def log_tails(self, y: Value, row: Row) -> Tails:
        (shape,) = row.auxiliary
        return gamma_tails(shape, log(shape * y) - self.link.log_mean(row.eta))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        (shape,) = row.auxiliary
        return np.maximum(rng.standard_gamma(shape) / shape * self.link.mean(row.eta), _TINY)

    def variance(self, row: Row) -> Value:
        return self.mean(row) ** 2 / row.auxiliary[0]

    def variance_function(self, mu: Floats) -> Floats:
        return mu * mu


class Beta(Family):
    name = "beta"
    equation = "Beta(mu * phi, (1 - mu) * phi)"
    links = (*PROBABILITY_LINKS, "identity", "log")
    auxiliary = (PHI,)
    mu_range = (0, 1)

    def _shapes(self, row: Row) -> tuple[Value, Value]:
        log_mu, log_rest = self.link.log_tails(row.eta)
        return row.auxiliary[0] * exp(log_mu), row.auxiliary[0] * exp(log_rest)

    def log_density(self, y: Value, row: Row) -> Value:
        (phi,), (a, b) = row.auxiliary, self._shapes(row)
        # Γ(a) = Γ(a + 1) / a, with log(a) taken from the link, stays right after a has underflowed.
        log_shapes = 2 * log(phi) + sum(self.link.log_tails(row.eta))
        log_normaliser = lgamma(phi) - lgamma(a + 1) - lgamma(b + 1) + log_shapes
        return (a - 1) * log(y) + (b - 1) * log1p(-y) + log_normaliser

    def log_tails(self, y: Value, row: Row) -> Tails:
        return beta_tails(*self._shapes(row), log(y) - log1p(-y))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        # Small shapes give draws that round to 0 or 1, which are outside the support.
        return np.clip(rng.beta(*np.maximum(self._shapes(row), _TINY)), _TINY, np.nextafter(1, 0))

    def variance(self, row: Row) -> Value:
        mu = self.mean(row)
        return mu * (1 - mu) / (1 + row.auxiliary[0])

    def variance_function(self, mu: Floats) -> Floats:
        return mu * (1 - mu)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield (
            (y <= 0) | (y >= 1),
            "strictly between 0 and 1. Divide percentages by 100; for counts out of a total, use the binomial family.",
        )

    def rough_mu(self, response: Response) -> Floats:
        y = observed(response)
        return 0.9 * y + 0.1 * np.average(y, weights=response.weights)
