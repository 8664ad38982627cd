"""Families for binary responses and counts."""

import math
from collections.abc import Iterator

import numpy as np

from torchbayes.families.auxiliary import COUNT_SHAPE
from torchbayes.families.distribution import Row
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.links import CONCAVE_PROBABILITY_LINKS, PROBABILITY_LINKS
from torchbayes.formula.design import INTERVAL_CENSORED, OBSERVED, RIGHT_CENSORED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, log, log_factorial, log_sigmoid, maximum, where
from torchbayes.numerics.special import log_gamma_ratio
from torchbayes.numerics.tails import Tails, beta_tails, gamma_tails

# NumPy refuses rates near 2⁶³. Wide priors reach them, and there a count's noise is a billionth of its size.
_LARGEST_RATE = 1e18


def _draw_poisson(rng: np.random.Generator, rate: Floats) -> Floats:
    drawable = rate < _LARGEST_RATE
    return np.where(drawable, rng.poisson(np.where(drawable, rate, 0)), rate)


class Bernoulli(Family):
    name = "bernoulli"
    equation = "Bernoulli(mu)"
    links = (*PROBABILITY_LINKS, "identity", "log")
    concave_links = CONCAVE_PROBABILITY_LINKS
    response_kind = "binary"
    discrete = True
    additions = frozenset({"weights"})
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

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield (
            (y < 0) | (y != np.floor(y)),
            "a whole number of at least 0. Give the counts themselves, not rates or proportions.",
        )

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        lowest, highest = super().extremes(response)
        exact = True if response.censoring is None else response.censoring == OBSERVED
        return lowest | (exact & (observed(response) == 0)), highest


class Binomial(_Count):
    name = "binomial"
    equation = "Binomial(trials, mu)"
    links = Bernoulli.links
    concave_links = Bernoulli.concave_links
    additions = Family.additions | {"trials"}
    required_additions = frozenset({"trials"})
    mu_range = (0, 1)

    def log_density(self, y: Value, row: Row) -> Value:
        log_p, log_q = self.link.log_tails(row.eta)
        failures = row.known - y
        ways = log_factorial(row.known) - log_factorial(y) - log_factorial(failures)
        return ways + y * log_p + failures * log_q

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

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield from super().violations(y, response)
        trials = self.known(response)
        yield y > trials, "at most the number of trials. Write the formula as successes | trials(total) ~ ..."
        if response.censoring is not None:
            yield (
                (y == trials) & (response.censoring == RIGHT_CENSORED),
                "below the number of trials where it is right-censored, which means 'more than this'.",
            )

    def rough_mu(self, response: Response) -> Floats:
        return (observed(response) + 0.5) / (self.known(response) + 1)

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        lowest, highest = super().extremes(response)
        top = observed(response)
        if response.upper is not None:
            top = np.where(response.censoring == INTERVAL_CENSORED, response.upper, top)
        return lowest, highest | (top == self.known(response))


class Poisson(_Count):
    name = "poisson"
    equation = "Poisson(mu)"
    links = ("log", "identity", "sqrt", "softplus", "squareplus")
    concave_links = ("log",)
    mu_range = (0, math.inf)

    def log_density(self, y: Value, row: Row) -> Value:
        return y * self.link.log_mean(row.eta) - self.link.mean(row.eta) - log_factorial(y)

    def log_tails(self, y: Value, row: Row) -> Tails:
        """More than y events come by time mu if the wait for event y + 1 is shorter than that."""
        return gamma_tails(y + 1, self.link.log_mean(row.eta)).mirrored()

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return _draw_poisson(rng, self.link.mean(row.eta))

    def variance(self, row: Row) -> Value:
        return self.mean(row)

    def rough_mu(self, response: Response) -> Floats:
        return observed(response) + 0.5


class NegativeBinomial(Poisson):
    """A Poisson count whose rate is gamma distributed, with mean mu."""

    name = "negbinomial"
    equation = "NegBinomial(mu, shape)"
    auxiliary = (COUNT_SHAPE,)

    def _log_odds(self, row: Row) -> Value:
        """Of p = shape / (shape + mu)."""
        return log(row.auxiliary[0]) - self.link.log_mean(row.eta)

    def log_density(self, y: Value, row: Row) -> Value:
        (shape,), log_odds = row.auxiliary, self._log_odds(row)
        ways = log_gamma_ratio(shape, y) - log_factorial(y)
        return ways + shape * log_sigmoid(log_odds) + y * log_sigmoid(-log_odds)

    def log_tails(self, y: Value, row: Row) -> Tails:
        """P(Y ≤ y) = I(p; shape, y + 1)."""
        return beta_tails(row.auxiliary[0], y + 1, self._log_odds(row))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        (shape,) = row.auxiliary
        return _draw_poisson(rng, rng.standard_gamma(shape) / shape * self.link.mean(row.eta))

    def variance(self, row: Row) -> Value:
        mu = self.mean(row)
        return mu + mu * mu / row.auxiliary[0]

    def variance_function(self, mu: Floats) -> Floats:
        return mu + mu * mu
