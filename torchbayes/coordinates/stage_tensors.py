"""The stages of q(u | θ) as tensors, and their small algebra. `maps` gives the equations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchbayes.coordinates.conditional import Stage

# A small triangular matrix for each level, as rows of (..., level) tensors. LAPACK, called once for each
# 2 x 2 matrix, is some hundred times slower.
Triangles = list[list[Tensor]]
# Entries up to which a matrix that is mostly zeros may be stored whole, for its quicker products.
_SMALL_MATRIX = 4_000_000


class StageTensors:
    def __init__(self, stage: Stage, zero: Tensor) -> None:
        self.term, self.shape, self.size = stage.term, stage.shape, len(stage.shift)
        self.precision = zero.new_tensor(stage.precision).flatten(0, 1)
        self.shift, self.fixed_coupling = (
            zero.new_tensor(stage.shift),
            zero.new_tensor(stage.fixed_coupling.T),
        )
        self.coupling = _Operator(stage.coupling, zero)

    def factor(self, kappa: Tensor, scale: Tensor) -> Triangles:
        """L"""
        size = self.shape[0]
        pairs = torch.einsum("...ia,...jb->...abij", kappa * scale, scale).flatten(-2).flatten(-3, -2)
        entries = (pairs @ self.precision).unbind(-2)
        factor: Triangles = []
        for i in range(size):
            factor.append([])
            for j in range(i + 1):
                rest = entries[i * size + j]
                for k in range(j):
                    rest = rest - factor[i][k] * factor[j][k]
                factor[i].append((rest + 1).sqrt() if i == j else rest / factor[j][j])
        return factor

    def times(self, effects: Tensor) -> Tensor:
        """A u, for u as (..., coefficient, level)."""
        return (self.precision.unflatten(0, (self.shape[0], -1)) * effects[..., None, :, :]).sum(-2)

    def score(self, coefficients: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        """b, as (..., coefficient, level)"""
        score = self.shift - coefficients @ self.fixed_coupling
        if earlier:
            score = score - self.coupling(torch.cat(list(earlier), dim=-1))
        return score.unflatten(-1, self.shape)


@dataclass(eq=False)
class Sweep:
    """A pass through one linear predictor's stages, at given θ. Each step takes the next stage."""

    stages: Sequence[StageTensors]
    coefficients: Tensor  # γ
    kappa: Tensor
    scales: Sequence[Tensor]  # Each stage's Λ.
    # For each stage, what gives the prior mean of its effects, if they are correlated with an earlier formula's.
    prior_means: Sequence[Callable[[], Tensor] | None]
    standards: list[Tensor] = field(default_factory=list)  # v, for the stages taken so far.

    def place(self, noise: Tensor) -> Tensor:
        """Find v from ε. Returns log |dv/dε|."""
        stage, factor, mean, log_scale = self._condition()
        self.standards.append(solve_transposed(factor, mean + noise.unflatten(-1, stage.shape)))
        return log_scale

    def whiten(self, standard: Tensor) -> tuple[Tensor, Tensor]:
        """Find ε from v. Returns it, and log |dv/dε|."""
        _, factor, mean, log_scale = self._condition()
        self.standards.append(standard)
        return (multiply_transposed(factor, standard) - mean).flatten(-2), log_scale

    def _condition(self) -> tuple[StageTensors, Triangles, Tensor, Tensor]:
        """The next stage, with its L, w and -log |L|."""
        stage, scale = self.stages[len(self.standards)], self.scales[len(self.standards)]
        *taken, own = (each() if each else None for each in self.prior_means[: len(self.standards) + 1])
        earlier = [
            (each @ standard if mean is None else each @ standard + mean).flatten(-2)
            for each, standard, mean in zip(self.scales, self.standards, taken, strict=False)
        ]
        factor, score = stage.factor(self.kappa, scale), stage.score(self.coefficients, earlier)
        mean = solve(factor, (self.kappa * scale.mT) @ (score if own is None else score - stage.times(own)))
        return stage, factor, mean, -sum(row[-1].log().sum(-1) for row in factor)  # type: ignore[return-value]


class _Operator:
    """A sparse matrix that can be batched and traced, which torch's own cannot."""

    def __init__(self, matrix: sparse.csc_array, zero: Tensor) -> None:
        self.num_rows = matrix.shape[0]
        is_dense = math.prod(matrix.shape) <= min(100 * matrix.nnz, max(_SMALL_MATRIX, 4 * matrix.nnz))
        self.dense = zero.new_tensor(matrix.T.toarray()) if is_dense else None
        if self.dense is None:
            entries = matrix.tocoo()
            self.rows, self.columns = (
                torch.tensor(each.astype(np.int64), device=zero.device) for each in entries.coords
            )
            self.values = zero.new_tensor(entries.data)

    def __call__(self, vectors: Tensor) -> Tensor:
        if self.dense is not None:
            return vectors @ self.dense
        shape = (*vectors.shape[:-1], -1)
        products = vectors.gather(-1, self.columns.expand(shape)) * self.values
        return vectors.new_zeros(*shape[:-1], self.num_rows).scatter_add(-1, self.rows.expand(shape), products)


def solve(factor: Triangles, vectors: Tensor) -> Tensor:
    """L⁻¹ x, for x of shape (..., coefficient, level)."""
    solved: list[Tensor] = []
    for row, rest in zip(factor, vectors.unbind(-2), strict=True):
        for entry, known in zip(row, solved, strict=False):
            rest = rest - entry * known
        solved.append(rest / row[-1])
    return torch.stack(solved, dim=-2)


def solve_transposed(factor: Triangles, vectors: Tensor) -> Tensor:
    """L⁻ᵀ x"""
    solved = list(vectors.unbind(-2))
    for i in reversed(range(len(factor))):
        solved[i] = solved[i] / factor[i][i]
        for j in range(i):
            solved[j] = solved[j] - factor[i][j] * solved[i]
    return torch.stack(solved, dim=-2)


def multiply_transposed(factor: Triangles, vectors: Tensor) -> Tensor:
    """L' x"""
    size = len(factor)
    rows = [sum(factor[i][j] * vectors[..., i, :] for i in range(j, size)) for j in range(size)]
    return torch.stack(rows, dim=-2)  # type: ignore[arg-type]
