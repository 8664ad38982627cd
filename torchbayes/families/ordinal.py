"""The cumulative family, for ordered categories: P(Y ≤ k) = F(threshold[k] - eta), with F the link's mean."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchbayes.errors import DataError, InputError
from torchbayes.families.distribution import FamilyDistribution, Row
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.links import CONCAVE_PROBABILITY_LINKS, PROBABILITY_LINKS
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, where
from torchbayes.numerics.tails import log_between


class Cumulative(Family):
    """In `log_density` a row's auxiliary values are the two thresholds around y; elsewhere they are all."""

    name = "cumulative"
    equation = "Cumulative(mu, thresholds)"
    links = PROBABILITY_LINKS
    concave_links = CONCAVE_PROBABILITY_LINKS
    response_kind = "ordinal"
    discrete = True
    additions = frozenset({"weights"})

    @property
    def num_inputs(self) -> int:
        return 3

    def log_density(self, y: Value, row: Row) -> Value:
        start, end = (self.link.log_tails(threshold - row.eta) for threshold in row.auxiliary)
        is_first, is_last = y == 1, y == row.known
        inner = log_between(start, end, ~(is_first | is_last))
        return where(is_first, end.below, where(is_last, start.above, inner))

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        latent = row.eta + self.link.forward(rng.random(row.eta.shape))
        return sum((latent > threshold for threshold in row.auxiliary), np.ones(row.eta.shape))

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        count = len(response.levels)
        if count < 2:
            raise DataError(f"The response {response.name!r} needs at least two categories to be ordinal.")
        yield (
            ~np.isin(y, np.arange(1, count + 1)),
            f"a whole number from 1 to {count}, or an ordered category.",
        )

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        return observed(response) == 1, observed(response) == len(response.levels)

    def known(self, response: Response) -> Floats:
        return super().known(response) + len(response.levels)

    def working_response(self, response: Response) -> Floats:
        return np.zeros_like(observed(response))

    def rough_eta(self, response: Response) -> Floats:
        """The latent value at the middle of each category's share."""
        categories = observed(response).astype(int) - 1
        counts = np.bincount(categories, response.weights)
        return self.link.forward(((np.cumsum(counts) - counts / 2) / counts.sum())[categories])

    def initial_thresholds(self, response: Response) -> Floats:
        """The thresholds that fit the categories' shares at eta = 0; distinct even if a category is empty."""
        counts = np.bincount(observed(response).astype(int) - 1, response.weights, len(response.levels)) + 0.5
        return self.link.forward(np.cumsum(counts)[:-1] / counts.sum())

    def distribution(self, eta: Tensor, parameters: Sequence[Tensor], **data: Tensor | None) -> FamilyDistribution:
        """`parameters` holds one tensor, the thresholds: (..., 1, categories - 1). They tell `known`."""
        if data.get("censoring") is not None:
            raise InputError("The cumulative family does not allow cens().")
        (thresholds,) = [parameters] if isinstance(parameters, Tensor) else parameters
        return _OrdinalDistribution(self, eta, thresholds)


class _OrdinalDistribution(FamilyDistribution):
    def __init__(self, family: Cumulative, eta: Tensor, thresholds: Tensor) -> None:
        self.thresholds = thresholds
        super().__init__(family, Row(eta, thresholds.unbind(-1), None))

    def log_prob(self, value: Tensor) -> Tensor:
        count = self.thresholds.shape[-1]
        shape = np.broadcast_shapes(value.shape, self.batch_shape)
        thresholds, category = self.thresholds.expand(*shape, count), value.long().expand(shape).unsqueeze(-1)
        around = (thresholds.gather(-1, (category - back).clamp(0, count - 1)).squeeze(-1) for back in (2, 1))
        return self.family.log_density(value, Row(self.row.eta, tuple(around), count + 1))

    @property
    def mean(self) -> Tensor:
        """Each category's probability, in a new last dimension."""
        eta, thresholds = self.row.eta, self.thresholds
        count = thresholds.shape[-1] + 1
        padded = torch.cat([thresholds[..., :1], thresholds, thresholds[..., -1:]], -1)
        row = Row(eta.unsqueeze(-1), (padded[..., :-1], padded[..., 1:]), count)
        categories = torch.arange(1, count + 1, device=eta.device)
        return self.family.log_density(categories, row).exp().expand(*self.batch_shape, count)

    def draw(self, rng: np.random.Generator) -> Floats:
        row = self.row.map(lambda value: np.broadcast_to(value.numpy(force=True), self.batch_shape))
        return np.asarray(self.family.draw(rng, row), dtype=float)
