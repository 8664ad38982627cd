"""A family at given parameter values, as a Pyro distribution."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from torchbayes.families.links import Link
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, OBSERVED
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, where
from torchbayes.numerics.seeding import generator_from_torch
from torchbayes.numerics.tails import Tails, log_between


class Row(NamedTuple):
    """All that the distribution of a row's response depends on."""

    eta: Value  # The linear predictor of mu.
    auxiliary: tuple[Value, ...]  # On their natural scale.
    known: Value  # See `Family.known`. None stands for zero.

    def map(self, function: Callable[[Value], Value]) -> "Row":
        known = None if self.known is None else function(self.known)
        return Row(function(self.eta), tuple(map(function, self.auxiliary)), known)


class Formulas(Protocol):
    """What a distribution needs of its `Family`."""

    equation: ClassVar[str]
    discrete: ClassVar[bool]
    mu_range: ClassVar[tuple[float, float]]

    @property
    def link(self) -> Link: ...

    def log_density(self, y: Value, row: Row) -> Value: ...
    def log_tails(self, y: Value, row: Row) -> Tails: ...
    def draw(self, rng: np.random.Generator, row: Row) -> Floats: ...
    def mean(self, row: Row) -> Tensor: ...
    def variance(self, row: Row) -> Tensor: ...


def log_censored(family: Formulas, y: Value, row: Row, censoring: Value, upper: Value | None) -> Value:
    """As in brms: log P(Y ≤ y) on the left, log P(Y > y) on the right, and log P(y < Y ≤ upper)."""
    start = family.log_tails(y, row)
    one_sided = where(censoring == LEFT_CENSORED, start.below, start.above)
    if upper is None:
        return one_sided
    is_interval = censoring == INTERVAL_CENSORED
    return where(is_interval, log_between(start, family.log_tails(upper, row), is_interval), one_sided)


class FamilyDistribution(TorchDistribution):
    """Censoring changes only `log_prob`: means and draws are those of the uncensored response."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        family: Formulas,
        row: Row,
        censoring: Tensor | None = None,
        upper: Tensor | None = None,
        censored_rows: Tensor | None = None,
    ) -> None:
        self.family = family
        self.row = row
        self.censoring = censoring
        self.upper = upper
        self.censored_rows = censored_rows
        shapes = (value.shape for value in (row.eta, *row.auxiliary, row.known) if value is not None)
        super().__init__(torch.Size(np.broadcast_shapes(*shapes)), validate_args=False)

    def __repr__(self) -> str:
        return f"{self.family.equation} of shape {tuple(self.batch_shape)}"

    @property
    def support(self) -> constraints.Constraint:
        return constraints.nonnegative_integer if self.family.discrete else constraints.real

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def log_prob(self, value: Tensor) -> Tensor:
        result = self.family.log_density(value, self.row)
        result = result.expand(np.broadcast_shapes(result.shape, self.batch_shape))
        if self.censoring is None:
            return result
        if self.censored_rows is None:
            censored = log_censored(self.family, value, self.row, self.censoring, self.upper)
            return torch.where(self.censoring == OBSERVED, result, censored)
        rows = self.censored_rows

        def take(values: Tensor) -> Tensor:
            return values if values.ndim == 0 or values.shape[-1] == 1 else values.index_select(-1, rows)

        upper = None if self.upper is None else take(self.upper)
        censored = log_censored(self.family, take(value), self.row.map(take), take(self.censoring), upper)
        return result.index_copy(-1, rows, censored.expand(*result.shape[:-1], len(rows)))

    @property
    def mean(self) -> Tensor:
        return self.family.mean(self.row).expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self.family.variance(self.row).expand(self.batch_shape)

    def draw(self, rng: np.random.Generator) -> Floats:
        """One draw of the batch shape, NaN where mu is invalid. No global random state is touched."""
        row = self.row.map(lambda value: np.broadcast_to(value.numpy(force=True), self.batch_shape))
        low, high = self.family.mu_range
        with np.errstate(all="ignore"):
            mu = self.family.link.mean(row.eta)
            valid = (mu >= low) & (mu <= high)
            if valid.all():
                return np.asarray(self.family.draw(rng, row), dtype=float)
            draws = np.full(self.batch_shape, math.nan)
            draws[valid] = self.family.draw(rng, row.map(lambda value: value[valid]))
        return draws

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self.expand((*sample_shape, *self.batch_shape)).draw(generator_from_torch())
        return torch.as_tensor(draws).to(self.row.eta)
