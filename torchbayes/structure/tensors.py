"""The stages of q(u | θ) as tensors, and their small algebra. `coordinates` gives the equations."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchbayes.structure.conditional import Conditional, Stage

# A small triangular matrix for each level, as rows of (..., level) tensors. LAPACK, called once for each
# 2 x 2 matrix, is some hundred times slower.
Triangles = list[list[Tensor]]


class StageTensors:
    def __init__(self, stage: Stage, zero: Tensor) -> None:
        self.term, self.shape = stage.term, stage.shape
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

    def score(self, coefficients: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        """b, as (..., coefficient, level)"""
        score = self.shift - coefficients @ self.fixed_coupling
        if earlier:
            score = score - self.coupling(torch.cat(list(earlier), dim=-1))
        return score.unflatten(-1, self.shape)


class JointTensors:
    """All stages but the last as a single level, whose A and b are the Schur complements at this very θ."""

    def __init__(self, conditional: Conditional, zero: Tensor) -> None:
        last = conditional.stages[-1]
        self.size, self.shapes = last.start, [stage.shape for stage in conditional.stages[:-1]]
        self.gram = zero.new_tensor(conditional.gram[: self.size, : self.size].toarray())
        self.fixed_gram = zero.new_tensor(conditional.fixed_gram[: self.size].T)
        self.projection = zero.new_tensor(conditional.projection[: self.size])
        self.coupling = zero.new_tensor(last.coupling.T.toarray()).unflatten(-1, last.shape)

    def draw(
        self, noise: Tensor, coefficients: Tensor, kappa: Tensor, scales: Sequence[Tensor], last: StageTensors
    ) -> tuple[list[Tensor], Tensor]:
        """Each earlier stage's v, and the log Jacobian. `scales` are every stage's Λ."""
        factor, weighted_scale = last.factor(kappa, scales[-1]), kappa * scales[-1].mT
        own_mean = solve(factor, weighted_scale @ last.score(coefficients, [])).flatten(-2)
        for_each_effect = [[entry[..., None, :] for entry in row] for row in factor]
        explained = solve(for_each_effect, torch.einsum("...ab,ebl->...eal", weighted_scale, self.coupling)).flatten(-2)
        precision = kappa * self.gram - explained @ explained.mT
        score = kappa * (self.projection - coefficients @ self.fixed_gram)[..., None] - explained @ own_mean[..., None]

        inner = self._scale_rows(scales, self._scale_rows(scales, precision).mT)
        lower = torch.linalg.cholesky_ex(inner + torch.eye(self.size, dtype=inner.dtype, device=inner.device)).L
        mean = torch.linalg.solve_triangular(lower, self._scale_rows(scales, score), upper=False)
        standard = torch.linalg.solve_triangular(lower.mT, mean + noise[..., None], upper=True)
        pieces = [piece.reshape(*piece.shape[:-2], *shape) for piece, shape in self._by_stage(standard)]
        return pieces, -lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def _scale_rows(self, scales: Sequence[Tensor], matrix: Tensor) -> Tensor:
        """Λ' times a matrix whose rows are effects."""
        scaled = [
            (scale.mT @ piece.reshape(*piece.shape[:-2], shape[0], -1)).reshape(piece.shape)
            for scale, (piece, shape) in zip(scales, self._by_stage(matrix), strict=False)
        ]
        return torch.cat(scaled, dim=-2)

    def _by_stage(self, matrix: Tensor) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        return zip(matrix.split([math.prod(shape) for shape in self.shapes], dim=-2), self.shapes, strict=True)


class _Operator:
    """A sparse matrix that can be batched and traced, which torch's own cannot."""

    def __init__(self, matrix: sparse.csc_array, zero: Tensor) -> None:
        self.num_rows = matrix.shape[0]
        self.dense = zero.new_tensor(matrix.T.toarray()) if matrix.nnz >= 0.01 * math.prod(matrix.shape) else None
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
