"""Families for binary responses and counts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from torchbayes.errors import DataError
from torchbayes.families.auxiliary import COUNT_SHAPE, TRIALS_PHI
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.links import CONCAVE_PROBABILITY_LINKS, PROBABILITY_LINKS
from torchbayes.families.positive import beta_shapes
from torchbayes.families.row import Row
from torchbayes.formula.design import INTERVAL_CENSORED, OBSERVED, RIGHT_CENSORED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import (
    Value,
    detach,
    exp,
    log,
    log_factorial,
    log_sigmoid,
    maximum,
    minimum,
    weighted_sum,
    where,
)
from torchbayes.numerics.special import log1m_exp, log_gamma_ratio
from torchbayes.numerics.tails import Tails, beta_tails, from_one_tail, gamma_tails

# NumPy refuses rates near 2⁶³. Wide priors reach them, and there a count's noise is a billionth of its size.
_LARGEST_RATE = 1e18
_MOST_TRIALS_FOR_TAILS = 4000
# Counts are Poisson to the last bit long before this shape. Far beyond it, terms in 1 / shape would underflow.
_LARGEST_SHAPE = 1e100
_TINY = np.finfo(float).tiny


def _draw_poisson(rng: np.random.Generator, rate: Floats) -> Floats:
    drawable = rate < _LARGEST_RATE
    return np.where(drawable, rng.poisson(np.where(drawable, rate, 0)), rate)


def _log_choose(n: Value, k: Value) -> Value:
    return log_factorial(n) - log_factorial(k) - log_factorial(n - k)


class Bernoulli(Family):
    name = "bernoulli"
    equation = "Bernoulli(mu)"
    links = (*PROBABILITY_LINKS, "identity", "log")
    concave_links = CONCAVE_PROBABILITY_LINKS
    response_kind = "binary"
    discrete = True
    mu_range = (0, 1)

    def log_density(self, y: Value, row: Row) -> Value:
        if self.link.symmetric:
            return self.link.log_mean((2 * y - 1) * row.eta)
        log_p, log_q = self.link.log_tails(row.eta)
        return y * log_p + (1 - y) * log_q

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return rng.random(row.eta.shape) < self.link.mean(row.eta)

    def variance(self, row: Row) -> Value:
        p = self.mean(row)
        return p * (1 - p)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield (y != 0) & (y != 1), "0 or 1. Recode it, with 1 for the event."

    def rough_mu(self, response: Response) -> Floats:
        return (observed(response) + 0.5) / 2

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        return observed(response) == 0, observed(response) == 1


class _Count(Family):
    discrete = True
    support = (0, math.inf)

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        lowest, highest = super().extremes(response)
        exact = True if response.censoring is None else response.censoring == OBSERVED
        y, (start, end) = observed(response), self.bounds(response)
        lowest = lowest | (exact & (y == (0 if start is None else np.maximum(start + 1, 0))))
        return lowest, highest if end is None else highest | (exact & (y == end))


class Binomial(_Count):
    name = "binomial"
    equation = "Binomial(trials, mu)"
    links = Bernoulli.links
    concave_links: ClassVar[tuple[str, ...]] = Bernoulli.concave_links
    additions = Family.additions | {"trials"}
    required_additions = frozenset({"trials"})
    mu_range = (0, 1)

    def log_density(self, y: Value, row: Row) -> Value:
        log_p, log_q = self.link.log_tails(row.eta)
        return _log_choose(row.known, y) + y * log_p + (row.known - y) * log_q

    def log_tails(self, y: Value, row: Row) -> Tails:
        """P(Y > y) = I(p; y + 1, n - y)."""
        log_p, log_q = self.link.log_tails(row.eta)
        above, below = beta_tails(y + 1, maximum(row.known - y, 1.0), log_p - log_q)
        # The product keeps the NaN of an invalid mean.
        return Tails(where(y < row.known, below, 0 * below), where(y < row.known, above, -math.inf))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return np.asarray(rng.binomial(row.known.astype(np.int64), self.link.mean(row.eta)), dtype=float)

    def mean(self, row: Row) -> Value:
        return row.known * self.link.mean(row.eta)

    def variance(self, row: Row) -> Value:
        return self.mean(row) * (1 - self.link.mean(row.eta))

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return self.link.mean(row.eta) * (row.known - y)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield from super().violations(y, response)
        trials = response.known
        yield y > trials, "at most the number of trials. Write the formula as successes | trials(total) ~ ..."
        if response.censoring is not None:
            yield (
                (y == trials) & (response.censoring == RIGHT_CENSORED),
                "below the number of trials where it is right-censored, which means 'more than this'.",
            )

    def rough_mu(self, response: Response) -> Floats:
        return (observed(response) + 0.5) / (response.known + 1)

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        lowest, highest = super().extremes(response)
        top = observed(response)
        if response.upper is not None:
            top = np.where(response.censoring == INTERVAL_CENSORED, response.upper, top)
        return lowest, highest | (top == response.known)


@dataclass(frozen=True)
class BetaBinomial(Binomial):
    """A binomial count whose probability is Beta(mu phi, (1 - mu) phi)."""

    num_terms: int = 0  # In the sums that give its tails: more than the trials of any row that needs them.

    name = "beta_binomial"
    equation = "BetaBinomial(trials, mu, phi)"
    concave_links = ()
    auxiliary = (TRIALS_PHI,)

    def log_density(self, y: Value, row: Row) -> Value:
        (a, b), failures = beta_shapes(self.link, row), row.known - y
        rising = log_gamma_ratio(a, y) + log_gamma_ratio(b, failures) - log_gamma_ratio(row.auxiliary[0], row.known)
        return _log_choose(row.known, y) + rising

    def log_tails(self, y: Value, row: Row) -> Tails:
        """Only the side away from the mean is summed. By Markov's inequality, the other is at least 1 / 2n."""
        is_below, is_last = y + 0.5 < self.mean(row), y >= row.known
        # It has the shape of the result, and the NaN of an invalid mean.
        zero = 0 * detach(sum(beta_shapes(self.link, row)) + y + row.known)

        def term(k: Value) -> Value:
            is_counted = (is_below & (k <= y)) | (~is_below & (k > y) & (k <= row.known))
            return where(is_counted, exp(self.log_density(where(is_counted, k, 0.0), row)), 0.0)

        total = weighted_sum(term, zero + 1, range(self.num_terms), [1.0] * self.num_terms)
        below, above = from_one_tail(log(maximum(total, _TINY)) + zero, is_below)
        return Tails(where(is_last, zero, below), where(is_last, -math.inf, above))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        p = rng.beta(*np.maximum(beta_shapes(self.link, row), _TINY))
        return np.asarray(rng.binomial(row.known.astype(np.int64), p), dtype=float)

    def variance(self, row: Row) -> Value:
        return super().variance(row) * (row.auxiliary[0] + row.known) / (row.auxiliary[0] + 1)

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return (row.known - y) * (self.link.mean(row.eta) + y / row.auxiliary[0])

    def for_response(self, response: Response) -> Self:
        if response.censoring is None and response.lb is None and response.ub is None:
            return self
        if (most := int(np.max(response.known))) > _MOST_TRIALS_FOR_TAILS:
            raise DataError(
                f"Under a beta-binomial family, cens() and trunc() allow {_MOST_TRIALS_FOR_TAILS:,} trials in a row, "
                f"and one has {most:,}. Leave out the addition, or those rows."
            )
        # A power of two, so that few sizes are ever compiled.
        return replace(self, num_terms=max(self.num_terms, 2 ** most.bit_length()))


class Poisson(_Count):
    name = "poisson"
    equation = "Poisson(mu)"
    links = ("log", "identity", "sqrt", "softplus", "squareplus")
    concave_links = ("log",)
    mu_range = (0, math.inf)
    has_precise_zero = True

    def log_density(self, y: Value, row: Row) -> Value:
        return y * self.link.log_mean(row.eta) - self.link.mean(row.eta) - log_factorial(y)

    def log_tails(self, y: Value, row: Row) -> Tails:
        """More than y events come by time mu if the wait for event y + 1 is shorter than that."""
        return gamma_tails(y + 1, self.link.log_mean(row.eta)).mirrored()

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return _draw_poisson(rng, self.link.mean(row.eta))

    def variance(self, row: Row) -> Value:
        return self.mean(row)

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return self.mean(row)

    def rough_mu(self, response: Response) -> Floats:
        return observed(response) + 0.5


class NegativeBinomial(Poisson):
    """A Poisson count whose rate is gamma distributed, with mean mu."""

    name = "negbinomial"
    equation = "NegBinomial(mu, shape)"
    auxiliary = (COUNT_SHAPE,)

    def _shape_and_log_odds(self, row: Row) -> tuple[Value, Value]:
        """The odds are those of p = shape / (shape + mu)."""
        shape = minimum(row.auxiliary[0], _LARGEST_SHAPE)
        return shape, log(shape) - self.link.log_mean(row.eta)

    def log_density(self, y: Value, row: Row) -> Value:
        shape, log_odds = self._shape_and_log_odds(row)
        ways = log_gamma_ratio(shape, y) - log_factorial(y)
        return ways + shape * log_sigmoid(log_odds) + y * log_sigmoid(-log_odds)

    def log_at_zero(self, row: Row) -> Value:
        shape, log_odds = self._shape_and_log_odds(row)
        return shape * log_sigmoid(log_odds)

    def log_tails(self, y: Value, row: Row) -> Tails:
        """P(Y ≤ y) = I(p; shape, y + 1)."""
        shape, log_odds = self._shape_and_log_odds(row)
        return beta_tails(shape, y + 1, log_odds)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        (shape,) = row.auxiliary
        return _draw_poisson(rng, rng.standard_gamma(shape) / shape * self.link.mean(row.eta))

    def variance(self, row: Row) -> Value:
        mu = self.mean(row)
        return mu + mu * mu / row.auxiliary[0]

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return self.mean(row) * (1 + y / row.auxiliary[0])

    def variance_function(self, mu: Floats) -> Floats:
        return mu + mu * mu


class Geometric(Poisson):
    """The failures before a first success: a negative binomial count of shape 1."""

    name = "geometric"
    equation = "Geometric(mu)"

    def log_density(self, y: Value, row: Row) -> Value:
        log_mu = self.link.log_mean(row.eta)
        return y * log_sigmoid(log_mu) + log_sigmoid(-log_mu)

    def log_tails(self, y: Value, row: Row) -> Tails:
        above = (y + 1) * log_sigmoid(self.link.log_mean(row.eta))
        return Tails(log1m_exp(above), above)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return _draw_poisson(rng, rng.standard_exponential(row.eta.shape) * self.link.mean(row.eta))

    def variance(self, row: Row) -> Value:
        return self.variance_function(self.mean(row))

    def variance_function(self, mu: Floats) -> Floats:
        return mu + mu * mu

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        return self.mean(row) * (1 + y)
