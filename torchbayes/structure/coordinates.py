"""The map from a sampler's coordinates to the Pyro model's sites, on tensors with any leading shape.

With u = Λ v, where v is the model's standardised site, a stage of q(u | θ) is

    L L' = I + κ Λ' A Λ,   w = L⁻¹ κ Λ' b,   v = L⁻ᵀ (w + ε),   log |dv/dε| = -log |L|

for standard normal ε. This is lme4's form (Bates et al. 2015), which holds as an sd goes to zero.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import constraints

from torchbayes.program.equations import prior_distribution, scale_factor
from torchbayes.program.sites import Sites
from torchbayes.program.transforms import transform_to
from torchbayes.structure.conditional import Stage
from torchbayes.structure.model import Structure

Values = Mapping[str, Tensor]
# A small triangular matrix for each level, as rows of (..., level) tensors. LAPACK, called once for each
# 2 x 2 matrix, is some hundred times slower.
Triangles = list[list[Tensor]]


class GlobalCoordinates:
    """θ, unconstrained."""

    def __init__(self, sites: Sites, device: torch.device | str = "cpu") -> None:
        self.sites = tuple(sites)
        self.zero = torch.zeros((), dtype=torch.float64, device=device)
        self.transforms = [
            transform_to(
                constraints.corr_cholesky
                if site.role == "correlation"
                else prior_distribution(site, self.zero).support
            )
            for site in self.sites
        ]

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each site's value, and the log Jacobian."""
        values, log_jacobian = {}, self.zero
        pieces = points.split([site.size for site in self.sites], dim=-1)
        for site, transform, piece in zip(self.sites, self.transforms, pieces, strict=True):
            piece = piece if transform.domain.event_dim else piece.squeeze(-1)
            value = values[site.name] = transform(piece)
            if value is not piece:
                log_jacobian = log_jacobian + transform.log_abs_det_jacobian(piece, value)
        return values, log_jacobian.expand(points.shape[:-1])

    def unconstrain(self, values: Values) -> Tensor:
        pieces = []
        for site, transform in zip(self.sites, self.transforms, strict=True):
            piece = transform.inv(values[site.name])
            pieces.append(piece if transform.domain.event_dim else piece[..., None])
        return torch.cat(pieces, dim=-1)

    def vector(self, values: Values) -> Tensor:
        """The constrained θ that linear predictors read. They never read a correlation, so those are zero."""
        pieces = []
        for site in self.sites:
            value = values[site.name]
            if site.role == "correlation":
                value = value.new_zeros(*value.shape[:-2], site.size)
            pieces.append(value if site.role in ("correlation", "thresholds") else value[..., None])
        return torch.cat(pieces, dim=-1)


class StructuredCoordinates:
    """θ, and the group effects standardised by q(u | θ)."""

    def __init__(self, structure: Structure, device: torch.device | str = "cpu") -> None:
        self.structure = structure
        self.globals = GlobalCoordinates(structure.program.sites, device)
        self.size = structure.num_globals + sum(len(stage.shift) for stage in structure.stages)
        tensor = self.globals.zero.new_tensor
        self._predictors = [
            (
                torch.tensor(linear.columns, device=device),
                tensor(linear.origin),
                tensor(linear.rotation.T),
                linear.parameter == "mu" and structure.is_scaled_by_sigma,
                [_StageTensors(stage, self.globals.zero) for stage in conditional.stages],
            )
            for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True)
            if conditional
        ]

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """From (..., size) to every site's value, and the log Jacobian."""
        values, log_jacobian = self.globals.constrain(points[..., : self.structure.num_globals])
        sites, _, log_scale = self._sweep(values, points[..., self.structure.num_globals :])
        return values | sites, log_jacobian + log_scale

    def constrain_sampled(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The same for NUTS's coordinates, with the stage that is integrated out at its mean.

        p(θ) = p(θ, u) / q(u | θ) at any u, and 1/q at the mean is the Jacobian times √(2π) for each effect.
        """
        missing = self.size - self.structure.num_sampled
        values, log_jacobian = self.constrain(torch.nn.functional.pad(points, (0, missing)))
        return values, log_jacobian + 0.5 * missing * math.log(2 * math.pi)

    def constrain_sites(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The same for points that hold, after θ, the model's standardised sites themselves."""
        terms = self.structure.program.terms
        sizes = [len(term.levels) * len(term.coefficients) for term, _ in terms]
        head, *rest = points.split([self.structure.num_globals, *sizes], dim=-1)
        values, log_jacobian = self.globals.constrain(head)
        for (term, sites), piece in zip(terms, rest, strict=True):
            values[sites.standard_site] = piece.unflatten(-1, (len(term.levels), -1))
        return values, log_jacobian

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of `constrain`."""
        return torch.cat([self.globals.unconstrain(values), *self._sweep(values, None)[1]], dim=-1)

    def _sweep(self, values: Values, noise: Tensor | None) -> tuple[dict[str, Tensor], list[Tensor], Tensor]:
        """Go through the stages, finding the sites from the noise or, with none, the noise from the sites."""
        terms = self.structure.program.sites.terms
        sites, noises, log_scale, position = {}, [], self.globals.zero, 0
        for columns, origin, rotation, is_scaled, stages in self._predictors:
            coefficients = (self.globals.vector(values).index_select(-1, columns) - origin) @ rotation
            kappa = values["sigma"][..., None, None] ** -2 if is_scaled else self.globals.zero + 1
            effects: list[Tensor] = []
            for stage in stages:
                name, size = terms[stage.term].standard_site, math.prod(stage.shape)
                scale = scale_factor(terms[stage.term], values)
                factor = stage.factor(kappa, scale)
                mean = _solve(factor, (kappa * scale.mT) @ stage.score(coefficients, effects))
                log_scale = log_scale - sum(row[-1].log().sum(-1) for row in factor)
                if noise is None:
                    standard = values[name].mT
                    noises.append((_multiply_transposed(factor, standard) - mean).flatten(-2))
                else:
                    own_noise = noise[..., position : position + size].unflatten(-1, stage.shape)
                    standard = _solve_transposed(factor, mean + own_noise)
                sites[name], position = standard.mT, position + size
                if stage is not stages[-1]:
                    effects.append((scale @ standard).flatten(-2))
        return sites, noises, log_scale


class _StageTensors:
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


class _Operator:
    """A sparse matrix that can be batched and traced, which torch's own cannot."""

    def __init__(self, matrix: sparse.csc_array, zero: Tensor) -> None:
        self.num_rows = matrix.shape[0]
        self.dense = (
            zero.new_tensor(matrix.T.toarray()) if matrix.nnz >= 0.01 * math.prod(matrix.shape) else None
        )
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
        return vectors.new_zeros(*shape[:-1], self.num_rows).scatter_add(
            -1, self.rows.expand(shape), products
        )


def _solve(factor: Triangles, vectors: Tensor) -> Tensor:
    """L⁻¹ x, for x of shape (..., coefficient, level)."""
    solved: list[Tensor] = []
    for row, rest in zip(factor, vectors.unbind(-2), strict=True):
        for entry, known in zip(row, solved, strict=False):
            rest = rest - entry * known
        solved.append(rest / row[-1])
    return torch.stack(solved, dim=-2)


def _solve_transposed(factor: Triangles, vectors: Tensor) -> Tensor:
    """L⁻ᵀ x"""
    solved = list(vectors.unbind(-2))
    for i in reversed(range(len(factor))):
        solved[i] = solved[i] / factor[i][i]
        for j in range(i):
            solved[j] = solved[j] - factor[i][j] * solved[i]
    return torch.stack(solved, dim=-2)


def _multiply_transposed(factor: Triangles, vectors: Tensor) -> Tensor:
    """L' x"""
    size = len(factor)
    rows = [sum(factor[i][j] * vectors[..., i, :] for i in range(j, size)) for j in range(size)]
    return torch.stack(rows, dim=-2)  # type: ignore[arg-type]
