"""One real number, between any bounds."""

import math
from dataclasses import dataclass

import numpy as np
from pyro.distributions import TorchDistribution
from torch import Tensor

from torchbayes.errors import PriorError
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, log_sigmoid
from torchbayes.parameters.block import Block
from torchbayes.priors import Prior

# Where a prior's tail begins: in its own scales, and as a share of one that has bounds.
_TAIL, _TAIL_SHARE = 2.5, 1e-3


@dataclass(frozen=True, eq=False)
class Scalar(Block):
    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def is_movable(self) -> bool:
        return self.prior.is_unbounded

    @classmethod
    def under(cls, prior: Prior) -> type["Scalar"]:
        return Fixed if prior.is_constant else cls

    @classmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        if prior.is_shrinkage and key.split("_")[0] == "b":
            raise PriorError(
                f"{prior} is a prior for all the plain coefficients of a formula together, by the key of their class. "
                "It takes no single one, and none of mo(), cs() or a smooth: give those priors of their own, such as "
                "priors={'b': 'horseshoe(1)', 'bs': 'normal(0, 5)'}."
            )
        if prior.block_class:
            what, right_key = prior.block_class
            raise PriorError(f"{prior} is a prior for {what}, and {key!r} is not one. Use the key {right_key!r}.")
        return prior

    def constrain(self, x: Value) -> tuple[Value, Value]:
        x, lower, upper = x[..., 0], self.prior.lower, self.prior.upper
        if self.prior.is_unbounded:
            return x, 0.0
        if math.isinf(upper - lower):
            return (lower + exp(x) if math.isinf(upper) else upper - exp(x)), x
        log_share = log_sigmoid(x)
        return lower + (upper - lower) * exp(log_share), math.log(upper - lower) + 2 * log_share - x

    def unconstrain(self, value: Floats) -> Floats:
        value, lower, upper = np.asarray(value)[..., None], self.prior.lower, self.prior.upper
        if self.prior.is_unbounded:
            return value
        if math.isinf(upper - lower):
            return np.log(value - lower if math.isinf(upper) else upper - value)
        return np.log((value - lower) / (upper - value))

    def log_prior(self, value: Value) -> Value:
        return self.prior.log_kernel(value) + self.prior.log_constant

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return self.prior.sample(rng, shape)

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        return self.prior.quantile(shares)

    def reported(self, value: Value) -> Value:
        return value[..., None]

    def from_reported(self, parameters: Floats) -> Floats:
        return parameters[..., 0]

    def nearest_allowed(self, value: Floats) -> Floats:
        prior = self.prior
        if np.all(is_inside := (prior.lower < value) & (value < prior.upper)):
            return value
        return np.where(is_inside, value, prior.quantile(0.5) if prior.proper else prior.lower + 1)

    def prior_side(self, value: Floats) -> float | None:
        prior = self.prior
        if prior.is_unbounded:
            # By distance, since a heavy tail is never improbable, and it is heavy tails that make second modes.
            location, scale = prior.location_and_scale
            return location if abs(value - location) > _TAIL * scale else None
        is_far = prior.proper and not self.is_default and min(prior.shares_beside(float(value))) < _TAIL_SHARE
        return prior.quantile(0.5) if is_far else None

    def distribution(self, zero: Tensor) -> TorchDistribution:
        return self.prior.distribution(zero)


@dataclass(frozen=True, eq=False)
class Fixed(Scalar):
    """Under `constant()`. It has no coordinate and is not sampled, but it is reported, as in brms."""

    @property
    def size(self) -> int:
        return 0

    @property
    def is_movable(self) -> bool:
        return False

    def constrain(self, x: Value) -> tuple[Value, Value]:
        return x.sum(-1) + self.prior.arguments[0], 0.0

    def unconstrain(self, value: Floats) -> Floats:
        return np.zeros((*np.shape(value), 0))

    def log_prior(self, value: Value) -> Value:
        return 0.0

    def nearest_allowed(self, value: Floats) -> Floats:
        return np.full(np.shape(value), self.prior.arguments[0])

    def prior_side(self, value: Floats) -> float | None:
        return None
