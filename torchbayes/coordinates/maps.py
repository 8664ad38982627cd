"""The map from a sampler's coordinates to the Pyro model's sites, on tensors with any leading shape.

With u = Λ v, where v is the model's standardised site, a stage of q(u | θ) is

    L L' = I + κ Λ' A Λ,   w = L⁻¹ κ Λ' b,   v = L⁻ᵀ (w + ε),   log |dv/dε| = -log |L|

for standard normal ε. This is lme4's form (Bates et al. 2015), which holds as an sd goes to zero.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from torchbayes.coordinates.joint_tensors import JointTensors
from torchbayes.coordinates.knees import KneeTransform
from torchbayes.coordinates.stage_tensors import StageTensors, Sweep
from torchbayes.coordinates.structure import Structure
from torchbayes.model.equations import Values, prior_distribution, scale_factor
from torchbayes.model.sites import Site
from torchbayes.model.transforms import OrderedAround, transform_to


class GlobalCoordinates:
    """θ, unconstrained."""

    def __init__(self, structure: Structure, device: torch.device | str = "cpu") -> None:
        self.sites, self.shear, self.triangles = tuple(structure.program.sites), structure.shear, structure.triangles
        self.zero = torch.zeros((), dtype=torch.float64, device=device)
        self.transforms = [self._transform(site, structure) for site in self.sites]

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each site's value, and the log Jacobian."""
        values, log_jacobian = {}, self.zero
        for triangle in self.triangles:
            points, log_stretch = triangle.to_plain(points)
            log_jacobian = log_jacobian + log_stretch
        pieces = points.split([site.size for site in self.sites], dim=-1)
        for site, transform, piece in zip(self.sites, self.transforms, pieces, strict=True):
            piece = piece if transform.domain.event_dim else piece.squeeze(-1)
            value = values[site.name] = transform(piece)
            if value is not piece:
                log_jacobian = log_jacobian + transform.log_abs_det_jacobian(piece, value)
        if shear := self.shear:
            values[shear.intercept] = values[shear.intercept] + (shear.typical - values[shear.shift]).log()
        return values, log_jacobian.expand(points.shape[:-1])

    def unconstrain(self, values: Values) -> Tensor:
        if shear := self.shear:
            values = {**values, shear.intercept: values[shear.intercept] - (shear.typical - values[shear.shift]).log()}
        pieces = []
        for site, transform in zip(self.sites, self.transforms, strict=True):
            piece = transform.inv(values[site.name])
            pieces.append(piece if transform.domain.event_dim else piece[..., None])
        points = torch.cat(pieces, dim=-1)
        for triangle in self.triangles:
            points = triangle.from_plain(points)
        return points

    def vector(self, values: Values) -> Tensor:
        """The constrained θ that linear predictors read. They never read a correlation, so those are zero."""
        pieces = []
        for site in self.sites:
            value = values[site.name]
            if site.role == "correlation":
                value = value.new_zeros(*value.shape[:-2], site.size)
            pieces.append(value if site.role in ("correlation", "thresholds") else value[..., None])
        return torch.cat(pieces, dim=-1)

    def _transform(self, site: Site, structure: Structure) -> Transform:
        if site.name in structure.knees:
            return KneeTransform(structure.knees[site.name])
        if site.role == "thresholds":
            return OrderedAround(structure.anchor)
        is_matrix = site.role == "correlation"
        support: Any = constraints.corr_cholesky if is_matrix else prior_distribution(site, self.zero).support
        return transform_to(support)


class StructuredCoordinates:
    """θ, and the group effects standardised by q(u | θ)."""

    def __init__(self, structure: Structure, device: torch.device | str = "cpu") -> None:
        self.structure = structure
        self.globals = GlobalCoordinates(structure, device)
        self._blocks = [JointTensors(block, structure.program.sites, self.globals.zero) for block in structure.blocks]
        self.size = structure.num_globals + sum(len(stage.shift) for stage in structure.stages)
        tensor = self.globals.zero.new_tensor
        self._predictors = [
            (
                torch.tensor(linear.columns, device=device),
                tensor(linear.origin),
                tensor(linear.rotation.T),
                structure.scales_by_sigma(linear),
                [StageTensors(stage, self.globals.zero) for stage in conditional.stages],
            )
            for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True)
            if conditional
        ]

    def to(self, device: torch.device | str) -> "StructuredCoordinates":
        is_there = torch.device(device) == self.globals.zero.device
        return self if is_there else StructuredCoordinates(self.structure, device)

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """From (..., size) to every site's value, and the log Jacobian."""
        terms, position = self.structure.program.sites.terms, self.structure.num_globals
        points, of_blocks = self.unjoin(points)
        values, log_jacobian = self.globals.constrain(points[..., :position])
        log_jacobian = log_jacobian + of_blocks
        for sweep in self.sweeps(values):
            for stage in sweep.stages:
                log_jacobian = log_jacobian + sweep.place(points[..., position : (position := position + stage.size)])
                values[terms[stage.term].standard_site] = sweep.standards[-1].mT
        return values, log_jacobian

    def unjoin(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Points with each joint block's coefficients and v in place of its ε, and the log Jacobian."""
        log_jacobian = self.globals.zero
        if self._blocks:
            values, _ = self.globals.constrain(points[..., : self.structure.num_globals])
            for block in self._blocks:
                points, log_stretch = block.place(points, values, self.globals.vector(values))
                log_jacobian = log_jacobian + log_stretch
        return points, log_jacobian

    def join(self, points: Tensor) -> Tensor:
        """The inverse of `unjoin`."""
        values, _ = self.globals.constrain(points[..., : self.structure.num_globals])
        for block in self._blocks:
            points = block.whiten(points, values, self.globals.vector(values))
        return points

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
        terms, pieces = self.structure.program.sites.terms, [self.globals.unconstrain(values)]
        for sweep in self.sweeps(values):
            pieces += [sweep.whiten(values[terms[stage.term].standard_site].mT)[0] for stage in sweep.stages]
        return self.join(torch.cat(pieces, dim=-1))

    def sweeps(self, values: Values) -> list[Sweep]:
        """For each linear predictor that has group terms, at these values of θ."""
        terms = self.structure.program.sites.terms
        return [
            Sweep(
                stages,
                (self.globals.vector(values).index_select(-1, columns) - origin) @ rotation,
                values["sigma"][..., None, None] ** -2 if is_scaled else self.globals.zero + 1,
                [scale_factor(terms[stage.term], values) for stage in stages],
            )
            for columns, origin, rotation, is_scaled, stages in self._predictors
        ]
