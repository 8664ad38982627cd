"""A correlation matrix, held as its Cholesky factor L, under the LKJ prior (Lewandowski, Kurowicka and Joe 2009)."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special
from torch import Tensor
from torch.distributions import constraints

from torchbayes.errors import PriorError
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.correlations import correlation_factor
from torchbayes.numerics.ops import Value, log, stack
from torchbayes.parameters.block import Block
from torchbayes.priors import Prior


@dataclass(frozen=True, eq=False)
class Correlation(Block):
    """Its parameters are the pairs below the diagonal, row by row. Its coordinates are atanh of the partial ones."""

    rows: tuple[int, ...] = ()  # Each variable's row of L, if they are in another order.

    support = constraints.corr_cholesky

    @property
    def dimension(self) -> int:
        return math.isqrt(2 * self.size) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dimension, self.dimension

    @classmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        if prior.kind != "lkj":
            raise PriorError(f"The prior for {key!r} must be an LKJ prior, such as 'lkj(2)', not {prior}.")
        return prior

    def constrain(self, x: Value) -> tuple[Value, Value]:
        return correlation_factor(x, self.dimension)

    def unconstrain(self, value: Floats) -> Floats:
        # sinh x = z / √(1 - z²), which is an entry over the length of the rest of its row.
        lengths = np.sqrt(np.cumsum(value[..., ::-1] ** 2, axis=-1)[..., ::-1])
        rows, columns = np.tril_indices(self.dimension, -1)
        return np.arcsinh(value[..., rows, columns] / lengths[..., rows, columns + 1])

    def log_prior(self, value: Value) -> Value:
        """p(L) ∝ ∏ L[i, i]^(dimension - i - 3 + 2 η), with i from 0."""
        powers = [self.dimension - i - 3 + 2 * self._eta for i in range(1, self.dimension)]
        return sum(power * log(value[..., i, i]) for i, power in enumerate(powers, start=1)) + self._log_constant

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        """By the onion method. Pyro's own draws are biased from three dimensions up.

        Row i points in a uniform direction, and the squared length of its part left of the diagonal is
        Beta(i / 2, η + (dimension - 1 - i) / 2): so it is i normals and the root of a chi-square, scaled to length 1.
        """
        size = self.dimension
        squares = rng.chisquare(2 * self._eta + np.arange(size)[::-1], (*shape, size))
        diagonal = np.sqrt(np.maximum(squares, np.finfo(float).tiny))
        rows = np.tril(rng.standard_normal((*shape, size, size)), -1) + diagonal[..., None] * np.eye(size)
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        """(r + 1) / 2 is Beta(a, a), with a = η - 1 + dimension / 2."""
        shape = self._eta - 1 + self.dimension / 2
        return 2 * special.betaincinv(shape, shape, shares) - 1

    @property
    def coordinate_variances(self) -> Floats:
        """Under the prior. Twice a coordinate is the log odds of a Beta(b, b)."""
        return special.polygamma(1, self._shapes) / 2

    def reported(self, value: Value) -> Value:
        return stack([(value[..., i, :] * value[..., j, :]).sum(-1) for i, j in self._pairs])

    def derived(self, value: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.parameter_names, self.reported(value).unbind(-1), strict=True))

    def from_reported(self, parameters: Floats) -> Floats:
        rows, columns = np.array(self._pairs).T
        # A correlation can round to 1, which would leave the matrix singular.
        matrix = np.tile((1 + 1e-14) * np.eye(self.dimension), (*parameters.shape[:-1], 1, 1))
        matrix[..., rows, columns] = matrix[..., columns, rows] = parameters
        return np.asarray(np.linalg.cholesky(matrix), float)

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        """Each parameter's two rows of L."""
        rows = self.rows or range(self.dimension)
        return [(rows[i], rows[j]) for i in range(self.dimension) for j in range(i)]

    @property
    def _eta(self) -> float:
        return self.prior.arguments[0]

    @property
    def _shapes(self) -> Floats:
        """The partial correlations z are independent, with densities ∝ (1 - z²)^(b - 1). These are the b."""
        return self._eta + (self.dimension - 2 - np.tril_indices(self.dimension, -1)[1]) / 2

    @cached_property
    def _log_constant(self) -> float:
        b = self._shapes
        return float(-(special.betaln(b, b) + (2 * b - 1) * math.log(2)).sum())
