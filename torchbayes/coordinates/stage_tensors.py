"""The stages of q(u | θ) as tensors, and their small algebra. `maps` gives the equations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchbayes.coordinates.conditional import LevelWeights
from torchbayes.coordinates.outlook import Outlook

# A small triangular matrix for each level, as rows of (..., level) tensors. LAPACK, called once for each
# 2 x 2 matrix, is some hundred times slower.
Triangles = list[list[Tensor]]
# Entries up to which a matrix that is mostly zeros may be stored whole, for its quicker products.
_SMALL_MATRIX = 4_000_000


class StageTensors:
    """`shape` and `size` are the stage's own. The rest have the later formulas' coefficients first."""

    def __init__(self, outlook: Outlook, zero: Tensor) -> None:
        self.outlook, stage = outlook, outlook.as_one()
        self.term, self.shape, self.size = stage.term, outlook.own.shape, len(outlook.own.shift)
        self.precision = zero.new_tensor(stage.precision).flatten(0, 1)
        self.shift, self.fixed_coupling = (
            zero.new_tensor(stage.shift),
            zero.new_tensor(stage.fixed_coupling.T),
        )
        self.coupling = _Operator(stage.coupling, zero)
        self.weights = stage.weights and _LevelWeights(stage.weights, zero)

    def factor(self, kappa: Tensor, scale: Tensor, weights: Tensor | None) -> Triangles:
        """L, given any k."""
        size = scale.shape[-1]
        pairs = torch.einsum("...ia,...jb->...abij", kappa * scale, scale).flatten(-2).flatten(-3, -2)
        entries = (pairs @ self.precision if weights is None else pairs @ self.precision * weights).unbind(-2)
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
        return (self.precision.unflatten(0, (effects.shape[-2], -1)) * effects[..., None, :, :]).sum(-2)

    def score(self, coefficients: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        """b, as (..., coefficient, level)"""
        score = self.shift - coefficients @ self.fixed_coupling
        if earlier:
            score = score - self.coupling(torch.cat(list(earlier), dim=-1))
        return score.unflatten(-1, (-1, self.shape[1]))


@dataclass(eq=False)
class Sweep:
    """A pass through one linear predictor's stages, at given θ. Each step takes the next stage."""

    stages: Sequence[StageTensors]
    coefficients: Sequence[Tensor]  # For each stage, the γ that it is coupled to.
    kappa: Tensor
    scales: Sequence[Tensor]  # Each stage's Λ, as in `Outlook.loadings`.
    # For each stage, what gives the prior mean of its effects, if they are correlated with an earlier formula's.
    prior_means: Sequence[Callable[[], Tensor] | None]
    # And what gives the effects of the earlier formulas that it is coupled to.
    others: Sequence[Sequence[Callable[[], Tensor]]]
    # The γ of the dispersion that its levels follow, if any, and what gives each of that one's stages' effects.
    dispersion: tuple[Tensor, Sequence[Callable[[], Tensor]]] | None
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
        number = len(self.standards)
        stage, scale = self.stages[number], self.scales[number]
        weights = stage.weights(*self.dispersion) if stage.weights and self.dispersion else None
        factor = stage.factor(self.kappa, scale, weights)
        earlier = [*map(self._effects, range(number)), *(each().mT for each in self.others[number])]
        score = stage.score(self.coefficients[number], [each.flatten(-2) for each in earlier])
        if prior_mean := self.prior_means[number]:
            score = score - stage.times(prior_mean())
        first, score = stage.outlook.num_later, score if weights is None else score * weights
        mean = solve(factor, (self.kappa * scale.mT) @ score)[..., first:, :]
        factor = [row[first:] for row in factor[first:]]
        return stage, factor, mean, -sum(row[-1].log().sum(-1) for row in factor)  # type: ignore[return-value]

    def _effects(self, number: int) -> Tensor:
        """u, of a stage that has been taken."""
        first, prior_mean = self.stages[number].outlook.num_later, self.prior_means[number]
        own = self.scales[number][..., first:, first:] @ self.standards[number]
        return own + prior_mean()[..., first:, :] if prior_mean else own


class _LevelWeights:
    def __init__(self, weights: LevelWeights, zero: Tensor) -> None:
        self.shift, self.fixed_coupling = zero.new_tensor(weights.shift), zero.new_tensor(weights.fixed_coupling.T)
        self.coupling = _Operator(weights.coupling, zero)

    def __call__(self, coefficients: Tensor, effects: Sequence[Callable[[], Tensor]]) -> Tensor:
        """k, as (..., 1, level)"""
        of_effects = self.coupling(torch.cat([each().mT.flatten(-2) for each in effects], dim=-1))
        return (self.shift - coefficients @ self.fixed_coupling - of_effects).exp()[..., None, :]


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
