"""Families for categories with no order. Each but the first has a linear predictor, and mu is their softmax."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import softmax

from torchbayes.families.auxiliary import PHI
from torchbayes.families.counts import Binomial
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.positive import Beta
from torchbayes.families.row import Row
from torchbayes.formula.design import Response
from torchbayes.formula.response import ResponseKind
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, exp, lgamma, log, log_factorial, stack, where
from torchbayes.numerics.special import log_sum_exp

# Each has its own line of compiled code.
MOST_CATEGORIES = 100


class Contests(NamedTuple):
    """In each of these rows, the likelihood falls without bound if one predictor rises far above another.

    The predictors are numbered, and -1 stands for zero.
    """

    rows: Integers
    higher: Integers
    lower: Integers


class Categories(Family):
    """A family that gives each category a probability."""

    discrete = True
    most_categories: ClassVar[float] = MOST_CATEGORIES

    def log_weights(self, row: Row) -> Sequence[Value]:
        """Each category's log probability, up to a constant. The methods that follow are made from these."""
        raise NotImplementedError

    @abstractmethod
    def contests(self, response: Response) -> Contests: ...

    def log_density(self, y: Value, row: Row) -> Value:
        weights = self.log_weights(row)
        return chosen(y, weights) - log_sum_exp(weights)

    def probabilities(self, row: Row) -> Value:
        """In a new last dimension."""
        weights = self.log_weights(row)
        return exp(stack(weights) - log_sum_exp(weights)[..., None])

    def mean(self, row: Row) -> Value:
        return self.probabilities(row)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        below = self.probabilities(row).cumsum(-1)
        return 1.0 + (below <= below[..., -1:] * rng.random((*below.shape[:-1], 1))).sum(-1)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        count = len(response.levels)
        yield ~np.isin(y, np.arange(1, count + 1)), f"one of its {count} categories."


def chosen(y: Value, options: Sequence[Value]) -> Value:
    """The option whose number, from 1, is y."""
    return sum(where(y == number, option, 0.0) for number, option in enumerate(options, start=1))


class Categorical(Categories):
    name = "categorical"
    equation = "Categorical(softmax(0, mu...))"
    links = ("logit",)
    concave_links: ClassVar[tuple[str, ...]] = ("logit",)
    response_kind: ClassVar[ResponseKind] = "categorical"

    def log_weights(self, row: Row) -> Sequence[Value]:
        return 0 * row.eta[0], *row.eta

    def _counts(self, response: Response) -> np.ndarray:
        """(row, category)"""
        return observed(response)[:, None] == np.arange(1, len(response.levels) + 1)

    def stand_in(self, response: Response, number: int = 0) -> tuple[Family, Response]:
        """The log odds of one category against the first are those of a binomial."""
        first, own = self._counts(response)[:, [0, number + 1]].T.astype(float)
        return Binomial(self.link), replace(response, values=own, levels=(), trials=first + own)

    def contests(self, response: Response) -> Contests:
        rows, seen = np.nonzero(self._counts(response))
        others = (seen[:, None] + np.arange(1, len(response.levels))) % len(response.levels)
        return Contests(np.repeat(rows, others.shape[1]), np.repeat(seen - 1, others.shape[1]), others.ravel() - 1)


class Multinomial(Categorical):
    name = "multinomial"
    equation = "Multinomial(trials, softmax(0, mu...))"
    response_kind = "columns"
    additions = Family.additions | {"trials"}
    required_additions = frozenset({"trials"})

    def log_density(self, y: Sequence[Value], row: Row) -> Value:
        ways = log_factorial(row.known) - sum(map(log_factorial, y))
        scores = sum(count * eta for count, eta in zip(y[1:], row.eta, strict=True))
        return ways + scores - row.known * log_sum_exp(self.log_weights(row))

    def mean(self, row: Row) -> Value:
        return row.known[..., None] * self.probabilities(row)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        probabilities = self.probabilities(row)
        shares = probabilities / probabilities.sum(-1, keepdims=True)
        return rng.multinomial(row.known.astype(np.int64), shares).astype(float)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield ((y < 0) | (y != np.floor(y))).any(axis=1), "whole numbers of at least 0. Give the counts themselves."
        yield y.sum(axis=1) != response.known, "counts that add up to the trials. Give trials() their sum."

    def _counts(self, response: Response) -> np.ndarray:
        return observed(response)


class Dirichlet(Categorical):
    name = "dirichlet"
    equation = "Dirichlet(phi * softmax(0, mu...))"
    concave_links = ()
    auxiliary = (PHI,)
    response_kind = "columns"
    discrete = False

    def log_density(self, y: Sequence[Value], row: Row) -> Value:
        (phi,), weights = row.auxiliary, self.log_weights(row)
        log_scale, total = log(phi) - log_sum_exp(weights), lgamma(phi)
        for share, weight in zip(y, weights, strict=True):
            # Γ(a) = Γ(a + 1) / a stays right after a has underflowed.
            shape = exp(log_shape := weight + log_scale)
            total = total + (shape - 1) * log(share) - lgamma(shape + 1) + log_shape
        return total

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        """Gamma(a) is Gamma(a + 1) U^(1/a), which on the log scale survives a tiny a."""
        shapes = np.maximum(row.auxiliary[0][..., None] * self.probabilities(row), 1e-300)
        logs = np.log(rng.standard_gamma(shapes + 1)) - rng.standard_exponential(shapes.shape) / shapes
        return np.clip(softmax(logs, axis=-1), np.finfo(float).tiny, np.nextafter(1, 0))

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield (y.min(axis=1) <= 0) | (y.max(axis=1) >= 1), "shares strictly between 0 and 1. Divide percentages by 100."
        yield np.abs(y.sum(axis=1) - 1) > 1e-6, "shares that add up to 1. Divide each by the sum of its row."

    def stand_in(self, response: Response, number: int = 0) -> tuple[Family, Response]:
        first, own = observed(response)[:, [0, number + 1]].T
        return Beta(self.link), replace(response, values=own / (first + own), levels=())

    def _counts(self, response: Response) -> np.ndarray:
        return observed(response)
