"""Positive shares that add up to one, under a Dirichlet prior."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special
from torch.distributions import constraints

from torchbayes.errors import PriorError
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, like, log, log_sigmoid, pad, total
from torchbayes.parameters.block import Block
from torchbayes.priors import Prior


@dataclass(frozen=True, eq=False)
class Simplex(Block):
    """Each coordinate is the logit of one share, out of what the earlier ones have left (stick-breaking)."""

    support = constraints.simplex

    @property
    def size(self) -> int:
        return len(self.parameter_names) - 1

    @classmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        if prior.kind != "dirichlet" or len(prior.arguments) not in (1, size):
            raise PriorError(
                f"The prior for {key!r} must be a Dirichlet prior with one argument or with {size}, such as "
                f"'dirichlet(1)', not {prior}."
            )
        return prior

    def constrain(self, x: Value) -> tuple[Value, Value]:
        log_taken = log_sigmoid(x)
        log_left = pad((log_taken - x).cumsum(-1), before=1)
        log_shares = pad(log_taken, after=1) + log_left
        return exp(log_shares), total(log_shares)

    def unconstrain(self, value: Floats) -> Floats:
        later = np.cumsum(value[..., :0:-1], axis=-1)[..., ::-1]
        return np.log(value[..., :-1] / later)

    def log_prior(self, value: Value) -> Value:
        alphas = self._alphas
        constant = math.lgamma(sum(alphas)) - sum(map(math.lgamma, alphas))
        return total(like(value, np.array(alphas) - 1) * log(value)) + constant

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return np.maximum(rng.dirichlet(self._alphas, shape), np.finfo(float).tiny)

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        own = self._alphas[number]
        return special.betaincinv(own, sum(self._alphas) - own, shares)

    @property
    def _alphas(self) -> tuple[float, ...]:
        return self.prior.arguments * (len(self.parameter_names) // len(self.prior.arguments))
