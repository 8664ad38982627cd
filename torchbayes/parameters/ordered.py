"""An increasing vector, such as an ordinal model's thresholds."""

import math
from dataclasses import dataclass

import numpy as np
from pyro.distributions import constraints
from scipy import special
from torch import Tensor

from torchbayes.errors import PriorError
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, pad
from torchbayes.parameters.block import Block
from torchbayes.parameters.scalar import Scalar
from torchbayes.priors import Prior


@dataclass(frozen=True, eq=False)
class Ordered(Block):
    """Independent draws from the prior, sorted. Its coordinates are the entry at `anchor`, and the logs of the gaps.

    The anchor should be an entry that the data fix well, or the others would have to bend around it.
    """

    anchor: int = 0

    support = constraints.ordered_vector

    @property
    def prior_text(self) -> str:
        return f"{self.prior}, sorted" if self.prior.proper else str(self.prior)

    @property
    def is_movable(self) -> bool:
        return True

    @classmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        if not Scalar.suited(prior, key, size).is_unbounded:
            raise PriorError(f"Thresholds need an unbounded prior, such as 'normal(0, 5)', not {prior}.")
        return prior

    def constrain(self, x: Value) -> tuple[Value, Value]:
        rises = pad(exp(x[..., 1:]).cumsum(-1), before=1)
        return x[..., :1] - rises[..., self.anchor, None] + rises, x[..., 1:].sum(-1)

    def unconstrain(self, value: Floats) -> Floats:
        return np.concatenate([value[..., self.anchor, None], np.log(np.diff(value))], axis=-1)

    def log_prior(self, value: Value) -> Value:
        """Each of the size! orders of the draws gives the same vector."""
        return self.prior.log_kernel(value).sum(-1) + self.size * self.prior.log_constant + math.lgamma(self.size + 1)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return np.sort(self.prior.sample(rng, (*shape, self.size)))

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        """The k-th of n sorted uniforms is Beta(k, n + 1 - k)."""
        return self.prior.quantile(special.betaincinv(number + 1, self.size - number, shares))

    def nearest_allowed(self, value: Floats) -> Floats:
        return np.sort(value)

    def sample(self, shape: tuple[int, ...], zero: Tensor) -> Tensor:
        # Through the scalar's distribution, which knows what Pyro may have of a flat prior.
        return self.prior.distribution(zero).sample((*shape, self.size)).sort().values
