"""Lets a guide draw the smaller grouping factors together, from their exact conditional at each θ.

That costs the cube of their size. A guide gains accuracy by it; NUTS, which is exact anyway, would only lose time.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchbayes.structure.conditional import Conditional
from torchbayes.structure.coordinates import StructuredCoordinates
from torchbayes.structure.tensors import Sweep, solve


class JointMove:
    """Takes independent noise for the stages before the last to the ε that gives their joint draw."""

    def __init__(self, coordinates: StructuredCoordinates) -> None:
        self.coordinates, structure = coordinates, coordinates.structure
        pairs = zip(structure.smaller_spans, filter(None, structure.conditionals), strict=True)
        self._blocks = {
            number: (own, _Block(conditional, coordinates.globals.zero))
            for number, (own, conditional) in enumerate(pairs)
            if own.stop > own.start
        }

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The moved points, and the log Jacobian. Points that hold θ alone are left as they are."""
        if points.shape[1] == self.coordinates.structure.num_globals:
            return points, points.new_zeros(())
        values, _ = self.coordinates.globals.constrain(points[:, : self.coordinates.structure.num_globals])
        sweeps, log_jacobian = self.coordinates.sweeps(values), points.new_zeros(())
        for number, (own, block) in self._blocks.items():
            standards, log_scale = block.draw(points[:, own], sweeps[number])
            noises, log_scales = zip(*map(sweeps[number].whiten, standards), strict=True)
            points = torch.cat([points[:, : own.start], *noises, points[:, own.stop :]], dim=1)
            log_jacobian = log_jacobian + log_scale - sum(log_scales)
        return points, log_jacobian


class _Block:
    """All stages but the last as a single level, whose A and b are the Schur complements at this very θ."""

    def __init__(self, conditional: Conditional, zero: Tensor) -> None:
        last = conditional.stages[-1]
        self.size, self.shapes = last.start, [stage.shape for stage in conditional.stages[:-1]]
        self.gram = zero.new_tensor(conditional.gram[: self.size, : self.size].toarray())
        self.fixed_gram = zero.new_tensor(conditional.fixed_gram[: self.size].T)
        self.projection = zero.new_tensor(conditional.projection[: self.size])
        self.coupling = zero.new_tensor(last.coupling.T.toarray()).unflatten(-1, last.shape)

    def draw(self, noise: Tensor, sweep: Sweep) -> tuple[list[Tensor], Tensor]:
        """Each earlier stage's v, and the log Jacobian."""
        last, coefficients, kappa, scales = sweep.stages[-1], sweep.coefficients, sweep.kappa, sweep.scales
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
