"""Families for ordered categories, which compare eta with thresholds (Bürkner and Vuorre 2019).

F is the inverse of the link.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchbayes.families.auxiliary import DISC
from torchbayes.families.categories import Categories, Contests, chosen
from torchbayes.families.distribution import FamilyDistribution
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.links import CONCAVE_PROBABILITY_LINKS, PROBABILITY_LINKS
from torchbayes.families.row import Row
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, where
from torchbayes.numerics.tails import Tails, log_between


class Ordinal(Categories):
    """A row's auxiliary values are `disc` and then the thresholds, and `known` is its number of categories."""

    links = PROBABILITY_LINKS
    concave_links: ClassVar[tuple[str, ...]] = CONCAVE_PROBABILITY_LINKS
    auxiliary = (DISC,)
    response_kind = "ordinal"
    additions = Family.additions | {"thres"}
    has_ordered_thresholds: ClassVar[bool] = False
    statement: ClassVar[str]  # The probability that the link applies to, as `print(model)` shows it,
    is_rising: ClassVar[bool] = False  # and whether it rises with eta.

    @abstractmethod
    def initial_thresholds(self, counts: Floats) -> Floats:
        """Those that give these counts of the categories, all above zero, at eta = 0."""

    def needed_thresholds(self, y: Value, count: int) -> list[Value]:
        """The numbers, from 0, of those that `log_density` gets. The other methods get them all."""
        return list(range(count))

    def contests(self, response: Response) -> Contests:
        """Predictor 0 is mu. The thresholds follow it, set by set, each with as many places as the largest."""
        y = observed(response).astype(np.intp)
        passed, steps = self._passed(y)
        stopped, above = np.flatnonzero(y < response.known), y + _first_places(response)
        return Contests(
            np.concatenate([passed, stopped]),
            np.concatenate([np.zeros_like(passed), above[stopped]]),
            np.concatenate([above[passed] - steps, np.zeros_like(stopped)]),
        )

    def _passed(self, y: Integers) -> tuple[Integers, Integers]:
        """Rows, and how many places below their category a threshold lies that their likelihood depends on."""
        rows = np.flatnonzero(y > 1)
        return rows, np.ones_like(rows)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        count = len(response.levels)
        yield ~np.isin(y, np.arange(1, count + 1)), f"a whole number from 1 to {count}, or an ordered category."
        if response.num_categories is not None:
            yield y > response.num_categories, "at most one more than its number of thresholds. Raise that in thres()."

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        return observed(response) == 1, observed(response) == len(response.levels)

    def working_response(self, response: Response) -> Floats:
        return np.zeros_like(observed(response))

    def rough_eta(self, response: Response) -> Floats:
        """The latent value at the middle of each category's share."""
        categories = observed(response).astype(int) - 1
        counts = np.bincount(categories, response.weights)
        # A category at either end may have only rows of no weight.
        return self.link.forward(((np.cumsum(counts) - counts / 2) / counts.sum()).clip(1e-9, 1 - 1e-9)[categories])

    def distribution(
        self, eta: Any, parameters: Sequence[Tensor], *, known: Tensor | None, **unused: Any
    ) -> FamilyDistribution:
        """`parameters` are `disc`, and all the thresholds as (..., row or 1, threshold)."""
        disc, thresholds = parameters
        known = eta.new_full((), thresholds.shape[-1] + 1) if known is None else known
        return _OrdinalDistribution(self, Row(eta, (disc, *thresholds.unbind(-1)), known), thresholds)


class _OrdinalDistribution(FamilyDistribution):
    family: Ordinal

    def __init__(self, family: Ordinal, row: Row, thresholds: Tensor) -> None:
        self.thresholds = thresholds
        super().__init__(family, row)

    def log_prob(self, value: Tensor) -> Tensor:
        shape, count = np.broadcast_shapes(value.shape, self.batch_shape), self.thresholds.shape[-1]

        def threshold(number: Value) -> Tensor:
            if isinstance(number, int):
                return self.thresholds[..., number]
            return self.thresholds.expand(*shape, count).gather(-1, number.long().expand(shape)[..., None])[..., 0]

        needed = map(threshold, self.family.needed_thresholds(value, count))
        row = self.row._replace(auxiliary=(self.row.auxiliary[0], *needed))
        return self.family.log_density(value, row).expand(shape)


class Cumulative(Ordinal):
    """P(Y ≤ k) = F(disc (threshold[k] - eta))."""

    name = "cumulative"
    equation = "Cumulative(mu, thresholds)"
    statement = "P({y} <= k)"
    has_ordered_thresholds = True
    most_categories = math.inf

    def needed_thresholds(self, y: Value, count: int) -> list[Value]:
        """The one below y, and the one above it."""
        return [(y - back).clip(0, count - 1) for back in (2, 1)]

    def log_density(self, y: Value, row: Row) -> Value:
        disc, *around = row.auxiliary
        start, end = (self.link.log_tails(disc * (threshold - row.eta)) for threshold in around)
        is_first, is_last = y == 1, y == row.known
        inner = log_between(start, end, ~(is_first | is_last))
        return where(is_first, end.below, where(is_last, start.above, inner))

    def probabilities(self, row: Row) -> Tensor:
        """Under cs() a row's thresholds can cross. They are then sorted, as they are in effect for a draw."""
        disc, *thresholds = row.auxiliary
        ordered = torch.stack(thresholds, -1).sort().values
        ends = pairwise([ordered[..., 0], *ordered.unbind(-1), ordered[..., -1]])
        logs = (
            self.log_density(disc.new_tensor(number), row._replace(auxiliary=(disc, *around)))
            for number, around in enumerate(ends, start=1)
        )
        chances = [each.exp().where(number <= row.known, 0) for number, each in enumerate(logs, start=1)]
        return torch.stack(chances).movedim(0, -1)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        disc, *thresholds = row.auxiliary
        latent = row.eta + self.link.forward(rng.random(row.eta.shape)) / disc
        return np.minimum(sum((latent > each for each in thresholds), np.ones(row.eta.shape)), row.known)

    def initial_thresholds(self, counts: Floats) -> Floats:
        return self.link.forward(np.cumsum(counts)[:-1] / counts.sum())


class StoppingRatio(Ordinal):
    """P(Y = k | Y ≥ k) = F(disc (threshold[k] - eta))."""

    name = "sratio"
    equation = "StoppingRatio(mu, thresholds)"
    statement = "P({y} = k | {y} >= k)"

    def _step(self, distance: Value) -> Tails:
        """The log probabilities of stopping and of going on, where eta lies this far above the threshold."""
        return self.link.log_tails(-distance)

    def _steps(self, row: Row) -> list[Tails]:
        disc, *thresholds = row.auxiliary
        return [self._step(disc * (row.eta - threshold)) for threshold in thresholds]

    def log_weights(self, row: Row) -> Sequence[Value]:
        steps = self._steps(row)
        reached = accumulate((step.above for step in steps), initial=0 * row.eta)
        stops = [*(where(row.known > k, step.below, 0.0) for k, step in enumerate(steps, start=1)), 0.0]
        return _up_to_known([before + stop for before, stop in zip(reached, stops, strict=True)], row)

    def log_density(self, y: Value, row: Row) -> Value:
        return chosen(y, self.log_weights(row))

    def initial_thresholds(self, counts: Floats) -> Floats:
        return self.link.forward(counts[:-1] / np.cumsum(counts[::-1])[:0:-1])

    def _passed(self, y: Integers) -> tuple[Integers, Integers]:
        rows, places = np.nonzero(y[:, None] > np.arange(1, y.max()))
        return rows, places + 1


class ContinuationRatio(StoppingRatio):
    """P(Y > k | Y ≥ k) = F(disc (eta - threshold[k])). Under a symmetric link it is the stopping ratio."""

    name = "cratio"
    equation = "ContinuationRatio(mu, thresholds)"
    statement = "P({y} > k | {y} >= k)"
    is_rising = True

    def _step(self, distance: Value) -> Tails:
        return self.link.log_tails(distance).mirrored()

    def initial_thresholds(self, counts: Floats) -> Floats:
        return -self.link.forward(1 - counts[:-1] / np.cumsum(counts[::-1])[:0:-1])


class AdjacentCategory(Ordinal):
    """P(Y = k + 1 | Y is k or k + 1) = F(disc (eta - threshold[k]))."""

    name = "acat"
    equation = "AdjacentCategory(mu, thresholds)"
    statement = "P({y} = k + 1 | {y} is k or k + 1)"
    is_rising = True
    concave_links = ("logit",)

    def log_weights(self, row: Row) -> Sequence[Value]:
        disc, *thresholds = row.auxiliary
        log_odds = (self.link.log_odds(disc * (row.eta - threshold)) for threshold in thresholds)
        return _up_to_known(list(accumulate(log_odds, initial=0 * row.eta)), row)

    def initial_thresholds(self, counts: Floats) -> Floats:
        return -self.link.forward(counts[1:] / (counts[1:] + counts[:-1]))


def _first_places(response: Response) -> Integers:
    sets = np.zeros(1) if response.threshold_set is None else response.threshold_set
    return sets.astype(np.intp) * (len(response.levels) - 1)


def _up_to_known(log_weights: list[Value], row: Row) -> list[Value]:
    """Under thres(gr = ), some rows have fewer categories than others."""
    return [where(row.known >= k, each, -math.inf) for k, each in enumerate(log_weights, start=1)]
