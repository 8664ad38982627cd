"""An ordinal model's thresholds. Their first coordinate moves them all, as an intercept would."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from pyro.distributions import constraints
from scipy import special
from torch import Tensor

from torchbayes.errors import PriorError
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, pad
from torchbayes.parameters.block import Block
from torchbayes.parameters.scalar import Scalar
from torchbayes.priors import Prior
from torchbayes.priors.ordering import InOrder


@dataclass(frozen=True, eq=False)
class Thresholds(Block):
    """Independent draws from the priors. Its coordinates are the entry at `anchor`, and the gaps between entries.

    The anchor should be an entry that the data fix well, or the others would have to bend around it.
    """

    anchor: int = 0

    support: ClassVar[constraints.Constraint] = constraints.real_vector

    @property
    def is_movable(self) -> bool:
        return True

    @classmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        if not Scalar.suited(prior, key, size).is_unbounded or prior.is_constant:
            raise PriorError(
                f"Thresholds, and a mixture's ordered intercepts, need an unbounded prior such as 'normal(0, 5)', "
                f"not {prior}."
            )
        return prior

    def constrain(self, x: Value) -> tuple[Value, Value]:
        return self._from_gaps(x[..., :1], x[..., 1:]), 0.0

    def unconstrain(self, value: Floats) -> Floats:
        return np.concatenate([value[..., self.anchor, None], np.diff(value)], axis=-1)

    def log_prior(self, value: Value) -> Value:
        if not self.own_priors:
            return self.prior.log_kernel(value).sum(-1) + self.size * self.prior.log_constant
        return sum(each.log_kernel(value[..., number]) + each.log_constant for number, each in enumerate(self.priors))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return np.stack([each.sample(rng, shape) for each in self.priors], axis=-1)

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        return self.priors[number].quantile(shares)

    def sample(self, shape: tuple[int, ...], zero: Tensor) -> Tensor:
        if self.is_proper:
            return super().sample(shape, zero)
        # Through the scalar's distribution, which knows what Pyro may have of a flat prior.
        return torch.stack([each.distribution(zero).sample(shape) for each in self.priors], -1).sort().values

    def _from_gaps(self, at_anchor: Value, gaps: Value) -> Value:
        rises = pad(gaps.cumsum(-1), before=1)
        return at_anchor - rises[..., self.anchor, None] + rises


@dataclass(frozen=True, eq=False)
class Ordered(Thresholds):
    """The same, given that they increase. The coordinates hold the logs of the gaps."""

    support = constraints.ordered_vector

    def prior_text(self, number: int) -> str:
        return super().prior_text(number) + (", in order" if self.own_priors else ", sorted") * self.is_proper

    def constrain(self, x: Value) -> tuple[Value, Value]:
        return self._from_gaps(x[..., :1], exp(x[..., 1:])), x[..., 1:].sum(-1)

    def unconstrain(self, value: Floats) -> Floats:
        return np.concatenate([value[..., self.anchor, None], np.log(np.diff(value))], axis=-1)

    def log_prior(self, value: Value) -> Value:
        """Under one prior for all, each of the size! orders is equally likely."""
        log_chance = self._in_order.log_chance if self.own_priors and self.is_proper else -math.lgamma(self.size + 1)
        return super().log_prior(value) - log_chance

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return (
            self._in_order.draw(rng, shape) if self.own_priors else np.sort(self.prior.sample(rng, (*shape, self.size)))
        )

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        """The k-th of n sorted uniforms is Beta(k, n + 1 - k)."""
        if self.own_priors:
            return self._in_order.quantiles(number, shares)
        return self.prior.quantile(special.betaincinv(number + 1, self.size - number, shares))

    def nearest_allowed(self, value: Floats) -> Floats:
        return np.sort(value)

    @cached_property
    def _in_order(self) -> InOrder:
        return InOrder(self.priors)
