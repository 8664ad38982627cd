"""Families for a continuous response above zero."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from torchbayes.families.auxiliary import GAMMA_SHAPE, NDT, PHI, SIGMA, WEIBULL_SHAPE
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.links import PROBABILITY_LINKS, Link
from torchbayes.families.parameter import Auxiliary
from torchbayes.families.row import Row
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, expm1, lgamma, log, log1p, where
from torchbayes.numerics.special import HALF_LOG_2_PI
from torchbayes.numerics.tails import Tails, beta_tails, gamma_tails, gumbel_tails, log_between, normal_tails

_TINY = np.finfo(float).tiny


class Positive(Family):
    support = (0, math.inf)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield y < 0, "above 0. Correct or drop those rows, or choose another family."
        yield y == 0, "above 0. Correct or drop those rows, or model the zeros by hurdle_gamma or hurdle_lognormal."


class Lognormal(Positive):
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

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        """Weighting the density by y moves log(y) up by sigma²."""
        z = (log(y) - self.link.mean(row.eta)) / row.auxiliary[0]
        log_excess = log_between(normal_tails(z - row.auxiliary[0]), normal_tails(z))
        return Lognormal.mean(self, row) * exp(log_excess - Lognormal.log_density(self, y, row))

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

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return super().stein_kernel(y - row.auxiliary[1], row)

    def rough_mu(self, response: Response) -> Floats:
        return np.log(observed(response) - NDT.start(self, response))


class _Waiting(Positive):
    """Its sd is proportional to its mean."""

    links = ("log", "identity", "inverse", "softplus", "squareplus")
    concave_links: ClassVar[tuple[str, ...]] = ("log", "inverse")
    mu_range = (0, math.inf)

    def variance_function(self, mu: Floats) -> Floats:
        return mu * mu


class Gamma(_Waiting):
    name = "gamma"
    equation = "Gamma(shape, shape / mu)"
    auxiliary = (GAMMA_SHAPE,)

    def log_density(self, y: Value, row: Row) -> Value:
        (shape,) = row.auxiliary
        log_ratio = log(y) - self.link.log_mean(row.eta)
        return shape * (log_ratio - exp(log_ratio)) + (shape * log(shape) - lgamma(shape)) - log(y)

    def log_tails(self, y: Value, row: Row) -> Tails:
        (shape,) = row.auxiliary
        return gamma_tails(shape, log(shape * y) - self.link.log_mean(row.eta))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        (shape,) = row.auxiliary
        return np.maximum(exp(log(rng.standard_gamma(shape) / shape) + self.link.log_mean(row.eta)), _TINY)

    def variance(self, row: Row) -> Value:
        return self.mean(row) ** 2 / row.auxiliary[0]

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return y * self.mean(row) / row.auxiliary[0]


class Exponential(_Waiting):
    name = "exponential"
    equation = "Exponential(1 / mu)"

    def log_density(self, y: Value, row: Row) -> Value:
        log_mu = self.link.log_mean(row.eta)
        return -log_mu - y * exp(-log_mu)

    def log_tails(self, y: Value, row: Row) -> Tails:
        return gumbel_tails(log(y) - self.link.log_mean(row.eta))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return np.maximum(rng.exponential(self.link.mean(row.eta)), _TINY)

    def variance(self, row: Row) -> Value:
        return self.mean(row) ** 2

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return y * self.mean(row)


class Weibull(_Waiting):
    """P(Y > y) = exp(-(y / scale)^shape), with scale = mu / Γ(1 + 1 / shape), so that mu is the mean."""

    name = "weibull"
    equation = "Weibull(shape, mu / Γ(1 + 1 / shape))"
    concave_links = ("log",)
    auxiliary = (WEIBULL_SHAPE,)

    def _log_scale(self, row: Row) -> Value:
        return self.link.log_mean(row.eta) - lgamma(1 + 1 / row.auxiliary[0])

    def _log_cumulative_hazard(self, y: Value, row: Row) -> Value:
        return row.auxiliary[0] * (log(y) - self._log_scale(row))

    def log_density(self, y: Value, row: Row) -> Value:
        z = self._log_cumulative_hazard(y, row)
        return log(row.auxiliary[0]) - log(y) + z - exp(z)

    def log_tails(self, y: Value, row: Row) -> Tails:
        return gumbel_tails(self._log_cumulative_hazard(y, row))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        row = row._replace(auxiliary=(np.maximum(row.auxiliary[0], 1e-300),))  # As a vague prior can give.
        return np.maximum(exp(self._log_scale(row) - rng.gumbel(size=row.eta.shape) / row.auxiliary[0]), _TINY)

    def variance(self, row: Row) -> Value:
        (shape,) = row.auxiliary
        return self.mean(row) ** 2 * expm1(lgamma(1 + 2 / shape) - 2 * lgamma(1 + 1 / shape))

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        """Weighting the density by y makes the cumulative hazard Gamma(1 + 1 / shape)."""
        z = self._log_cumulative_hazard(y, row)
        log_excess = log_between(gamma_tails(1 + 1 / row.auxiliary[0], z), gumbel_tails(z))
        return self.mean(row) * exp(log_excess - self.log_density(y, row))


def beta_shapes(link: Link, row: Row) -> tuple[Value, Value]:
    """mu phi and (1 - mu) phi."""
    log_mu, log_rest = link.log_tails(row.eta)
    return row.auxiliary[0] * exp(log_mu), row.auxiliary[0] * exp(log_rest)


class Beta(Family):
    name = "beta"
    equation = "Beta(mu * phi, (1 - mu) * phi)"
    links = (*PROBABILITY_LINKS, "identity", "log")
    auxiliary = (PHI,)
    mu_range = (0, 1)
    support = (0, 1)

    def log_density(self, y: Value, row: Row) -> Value:
        (phi,), (a, b) = row.auxiliary, beta_shapes(self.link, row)
        # Γ(a) = Γ(a + 1) / a, with log(a) taken from the link, stays right after a has underflowed.
        log_shapes = 2 * log(phi) + sum(self.link.log_tails(row.eta))
        log_normaliser = lgamma(phi) - lgamma(a + 1) - lgamma(b + 1) + log_shapes
        return (a - 1) * log(y) + (b - 1) * log1p(-y) + log_normaliser

    def log_tails(self, y: Value, row: Row) -> Tails:
        return beta_tails(*beta_shapes(self.link, row), log(y) - log1p(-y))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        # Small shapes give draws that round to 0 or 1, which are outside the support.
        return np.clip(rng.beta(*np.maximum(beta_shapes(self.link, row), _TINY)), _TINY, np.nextafter(1, 0))

    def variance(self, row: Row) -> Value:
        mu = self.mean(row)
        return mu * (1 - mu) / (1 + row.auxiliary[0])

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return y * (1 - y) / row.auxiliary[0]

    def variance_function(self, mu: Floats) -> Floats:
        return mu * (1 - mu)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield (
            (y < 0) | (y > 1),
            "strictly between 0 and 1. Divide percentages by 100; for counts out of a total, use the binomial family.",
        )
        yield (y == 0) | (y == 1), "strictly between 0 and 1. To model those rows too, use zero_one_inflated_beta."

    def rough_mu(self, response: Response) -> Floats:
        y = observed(response)
        return 0.9 * y + 0.1 * np.average(y, weights=response.weights)
