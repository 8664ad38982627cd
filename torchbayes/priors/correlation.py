"""The LKJ prior on the Cholesky factor of a correlation matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro.distributions
import torch
from numpy.typing import ArrayLike, NDArray

from torchbayes.numerics.seeding import generator_from_torch


def sample_correlation_cholesky(
    rng: np.random.Generator, dim: int, eta: ArrayLike, size: int | tuple[int, ...]
) -> NDArray[np.float64]:
    """Exact draws, (*size, dim, dim), by the onion method (Lewandowski, Kurowicka and Joe 2009).

    Row i, from 0, points in a uniform direction, and the squared length of its part left of the diagonal is
    Beta(i / 2, eta + (dim - 1 - i) / 2): so it is i normals and the root of a chi-square, scaled to length 1.
    """
    shape = (*np.atleast_1d(size).astype(int), dim)
    degrees = 2 * np.asarray(eta)[..., None] + np.arange(dim)[::-1]
    diagonal = np.sqrt(np.maximum(rng.chisquare(degrees, shape), np.finfo(float).tiny))
    rows = np.tril(rng.standard_normal((*shape, dim)), -1) + diagonal[..., None] * np.eye(dim)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


class LKJCholesky(pyro.distributions.LKJCholesky):
    """Pyro's distribution with exact draws. Its own are biased from three dimensions up."""

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "LKJCholesky":
        return super().expand(batch_shape, self._get_checked_instance(LKJCholesky, _instance))

    def sample(self, sample_shape: Sequence[int] = ()) -> torch.Tensor:
        eta, size = self.concentration.numpy(force=True), (*sample_shape, *self.batch_shape)
        draws = sample_correlation_cholesky(generator_from_torch(), self.dim, eta, size)
        return torch.as_tensor(draws).to(self.concentration)
