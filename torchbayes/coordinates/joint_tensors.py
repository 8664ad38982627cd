"""A joint block on tensors, with any leading shape. `joint` gives the equations."""

import numpy as np
import torch
from torch import Tensor

from torchbayes.coordinates.joint import JointBlock
from torchbayes.coordinates.structure import Structure


class JointTensors:
    """Maps between points that hold the block's ε, and points that hold its coefficients and each member's v."""

    def __init__(self, block: JointBlock, structure: Structure, zero: Tensor) -> None:
        own, size = block.coefficients, len(block.shift)
        self.globals, self.linear = structure.coordinates, own.linear
        self.own, num_effects = own, size - len(own.all_positions)
        self.terms = [structure.groups[each.term] for each in block.terms]
        self.members = [each for each in block.terms if each.coordinate >= 0]

        def index(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.int64, device=zero.device)

        # The rows that have an ε, by term, coefficient and level, and the coordinates that hold it.
        effects = [(each.rows + np.arange(each.size)[:, None]).ravel() for each in self.members]
        spans = [each.coordinate + np.arange(len(rows)) for each, rows in zip(self.members, effects, strict=True)]
        self.sizes = [*map(len, effects), len(own.scaled_positions), len(own.positions)]
        self.rows = index(np.concatenate([*effects, np.arange(num_effects, size)]))
        self.coordinates = index(np.concatenate([*spans, own.all_positions]))

        # Q, as each entry's place among zero, the entries of the terms' Σ⁻¹ and the scaled weights' precisions.
        sources, count = np.zeros((size, size), np.intp), 1
        for each in block.terms:
            for a, b in np.ndindex(each.size, each.size):
                sources[each.rows + a, each.rows + b], count = count, count + 1
        scaled = num_effects + np.arange(len(own.scaled_positions))
        sources[scaled, scaled] = count + np.arange(len(scaled))
        self.positions = index(own.positions)
        self.sources, self.given = index(sources.ravel()), index(own.given)
        tensor = zero.new_tensor
        self.fixed_precision = tensor(np.diag(np.pad(own.precision, (size - len(own.positions), 0))))
        self.gradient = tensor(np.pad(own.gradient, (size - len(own.positions), 0)))
        self.gram, self.shift, self.coupling = tensor(block.gram), tensor(block.shift), tensor(block.coupling.T)
        self.given_centre, self.centre, self.basis = tensor(own.given_centre), tensor(own.centre), tensor(own.basis.T)
        self.inverse_basis = tensor(np.linalg.inv(own.basis.T))
        self.log_volume = own.log_volume

    def place(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """From ε, with the log Jacobian."""
        lower, mean, _, inverses, sds = self._factorise(points)
        noise = _put(torch.zeros_like(mean), self.rows, _take(points, self.coordinates))
        joint = torch.linalg.solve_triangular(lower.mT, (mean + noise)[..., None], upper=True)[..., 0]
        *effects, weights, coefficients = _take(joint, self.rows).split(self.sizes, dim=-1)
        log_jacobian = self.log_volume - _take(lower.diagonal(dim1=-2, dim2=-1), self.rows).log().sum(-1)
        pieces = []
        for term, inverse, own in zip(self.members, inverses, effects, strict=False):
            pieces.append((inverse @ own.unflatten(-1, (term.size, -1))).flatten(-2))
            log_jacobian = log_jacobian + len(term.rows) * inverse.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        pieces += [weights / sds, self.centre + coefficients @ self.basis]
        return _put(points, self.coordinates, torch.cat(pieces, dim=-1)), log_jacobian - sds.log().sum(-1)

    def whiten(self, points: Tensor) -> Tensor:
        """The inverse of `place`."""
        lower, mean, scales, _, sds = self._factorise(points)
        *standards, scaled, coefficients = _take(points, self.coordinates).split(self.sizes, dim=-1)
        pieces = [
            (scale @ own.unflatten(-1, (term.size, -1))).flatten(-2)
            for term, scale, own in zip(self.members, scales, standards, strict=False)
        ]
        pieces += [scaled * sds, (coefficients - self.centre) @ self.inverse_basis]
        joint = _put(torch.zeros_like(mean), self.rows, torch.cat(pieces, dim=-1))
        return _put(points, self.coordinates, _take((joint[..., None, :] @ lower)[..., 0, :] - mean, self.rows))

    def _factorise(self, points: Tensor) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor], Tensor]:
        """L, L⁻¹ (κ b + q), each group's Λ and Λ⁻¹, and the sds of the scaled weights."""
        values, _ = self.globals.constrain(_put(points, self.positions, self.centre.expand(*points.shape[:-1], -1)))
        scales = [sites.scale_factor(values) for sites in self.terms]
        inverses, entries = [], [points.new_zeros(*points.shape[:-1], 1)]
        for scale in scales:
            identity = torch.eye(scale.shape[-1], dtype=scale.dtype, device=scale.device)
            inverses.append(torch.linalg.solve_triangular(scale, identity, upper=False))
            entries.append((inverses[-1].mT @ inverses[-1]).flatten(-2))
        sds = self.own.scaled_sds(values) if self.linear.scaled else points[..., :0]
        entries.append(sds**-2)
        prior = self.fixed_precision + _take(torch.cat(entries, dim=-1), self.sources).unflatten(-1, self.gram.shape)
        kappa = values[self.linear.sigma][..., None] ** -2 if self.linear.sigma else entries[0] + 1
        lower = torch.linalg.cholesky_ex(kappa[..., None] * self.gram + prior).L
        score = self.shift
        if len(self.given):
            score = score - (_take(self.linear.weights(values), self.given) - self.given_centre) @ self.coupling
        mean = torch.linalg.solve_triangular(lower, (kappa * score + self.gradient)[..., None], upper=False)[..., 0]
        return lower, mean, scales, inverses, sds


def _take(vectors: Tensor, places: Tensor) -> Tensor:
    return vectors.gather(-1, places.expand(*vectors.shape[:-1], -1))


def _put(vectors: Tensor, places: Tensor, entries: Tensor) -> Tensor:
    return vectors.scatter(-1, places.expand(*vectors.shape[:-1], -1), entries)
