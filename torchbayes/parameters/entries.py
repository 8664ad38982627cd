"""Many numbers under one prior, such as the standardised coefficients of a smooth."""

import math
from dataclasses import dataclass

import numpy as np
from pyro.distributions import TorchDistribution
from torch import Tensor

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, total
from torchbayes.parameters.block import Block
from torchbayes.priors import Prior

STANDARD_NORMAL = Prior("normal", (0, 1))


@dataclass(frozen=True, eq=False)
class Entries(Block):
    """Independent draws from a prior on all numbers, or on the positive ones. They are a term's details."""

    @classmethod
    def of(cls, name: str, size: int, prior: Prior = STANDARD_NORMAL) -> "Entries":
        return cls(name, tuple(f"{name}[{number}]" for number in range(1, size + 1)), prior, "default", is_detail=True)

    @classmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        return prior

    def constrain(self, x: Value) -> tuple[Value, Value]:
        return (x, 0.0) if math.isinf(self.prior.lower) else (exp(x), total(x))

    def unconstrain(self, value: Floats) -> Floats:
        return value if math.isinf(self.prior.lower) else np.log(value)

    def log_prior(self, value: Value) -> Value:
        return total(self.prior.log_kernel(value)) + self.size * self.prior.log_constant

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return self.prior.sample(rng, (*shape, self.size))

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        return self.prior.quantile(shares)

    def distribution(self, zero: Tensor) -> TorchDistribution:
        return self.prior.distribution(zero).expand(self.shape).to_event(1)
