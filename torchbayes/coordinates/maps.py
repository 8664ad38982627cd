"""The map from a sampler's coordinates to the Pyro model's sites, on tensors with any leading shape.

With u = Λ v, where v is the model's standardised site, a stage of q(u | θ) is

    L L' = I + κ Λ' A Λ,   w = L⁻¹ κ Λ' b,   v = L⁻ᵀ (w + ε),   log |dv/dε| = -log |L|

for standard normal ε. This is lme4's form (Bates et al. 2015), which holds as an sd goes to zero.
"""

import math
from functools import partial

import torch
from torch import Tensor

from torchbayes.coordinates.joint_tensors import JointTensors
from torchbayes.coordinates.stage_tensors import StageTensors, Sweep
from torchbayes.coordinates.structure import Structure
from torchbayes.numerics.ops import concatenate
from torchbayes.parameters import Values
from torchbayes.terms import GroupBlock


class StructuredCoordinates:
    """θ, and the group effects standardised by q(u | θ)."""

    def __init__(self, structure: Structure, device: torch.device | str = "cpu") -> None:
        self.structure = structure
        self.globals, self.zero = structure.coordinates, torch.zeros((), dtype=torch.float64, device=device)
        self._blocks = [JointTensors(block, structure, self.zero) for block in structure.blocks]
        self.size = structure.num_globals + sum(len(stage.shift) for stage in structure.stages)
        self._stages = [
            (linear, [StageTensors(structure.outlooks[stage], self.zero) for stage in conditional.stages])
            for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True)
            if conditional
        ]
        read = {number: structure.inputs[number] for each in structure.outlooks.values() for number in each.num_fixed}
        self._rotations = {
            number: (linear, self.zero.new_tensor(linear.origin), self.zero.new_tensor(linear.rotation.T))
            for number, linear in read.items()
        }

    def to(self, device: torch.device | str) -> "StructuredCoordinates":
        is_there = torch.device(device) == self.zero.device
        return self if is_there else StructuredCoordinates(self.structure, device)

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """From (..., size) to every site's value, and the log Jacobian."""
        terms, position = self.structure.groups, self.structure.num_globals
        points, of_blocks = self.unjoin(points)
        values, log_jacobian = self.globals.constrain(points[..., :position])
        log_jacobian = log_jacobian + of_blocks
        for sweep in self.sweeps(values):
            for stage in sweep.stages:
                log_jacobian = log_jacobian + sweep.place(points[..., position : (position := position + stage.size)])
                parts = terms[stage.term].parts
                pieces = sweep.standards[-1].mT.split([len(part.sds) for part in parts], dim=-1)
                values.update(zip((part.standard_site for part in parts), pieces, strict=True))
        return values, log_jacobian

    def unjoin(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Points with each joint block's coefficients and v in place of its ε, and the log Jacobian."""
        log_jacobian = points.new_zeros(points.shape[:-1])
        for block in self._blocks:
            points, log_stretch = block.place(points)
            log_jacobian = log_jacobian + log_stretch
        return points, log_jacobian

    def join(self, points: Tensor) -> Tensor:
        """The inverse of `unjoin`."""
        for block in self._blocks:
            points = block.whiten(points)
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
        terms = self.structure.program.groups
        sizes = [term.num_effects for term, _ in terms]
        head, *rest = points.split([self.structure.num_globals, *sizes], dim=-1)
        values, log_jacobian = self.globals.constrain(head)
        for (term, sites), piece in zip(terms, rest, strict=True):
            values[sites.standard_site] = piece.unflatten(-1, (len(term.levels), -1))
        return values, log_jacobian + points.new_zeros(points.shape[:-1])

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of `constrain`, on the CPU."""
        terms, pieces = self.structure.groups, [torch.from_numpy(self.globals.unconstrain(values))]
        for sweep in self.sweeps(values):
            for stage in sweep.stages:
                standard = torch.cat([values[part.standard_site] for part in terms[stage.term].parts], dim=-1)
                pieces.append(sweep.whiten(standard.mT)[0])
        return self.join(torch.cat(pieces, dim=-1))

    def sweeps(self, values: Values) -> list[Sweep]:
        """For each linear predictor that has group terms, at these values of θ. A block's z must be among them before
        those that read it are reached."""
        terms, sweeps = self.structure.groups, []
        of_groups = [term.loadings(values) for term in terms]
        effects = [partial(term.effects, values, own) for term, own in zip(terms, of_groups, strict=True)]
        batch = of_groups[0].shape[:-2] if terms else ()
        gammas = {
            number: (linear.weights(values) - origin) @ rotation if len(origin) else origin.expand(*batch, 0)
            for number, (linear, origin, rotation) in self._rotations.items()
        }
        for linear, stages in self._stages:
            coefficients, scales, prior_means, others, dispersion = [], [], [], [], None
            for outlook in (stage.outlook for stage in stages):
                (on_earlier, scale), own = outlook.loadings(terms, of_groups), terms[outlook.own.term]
                coefficients.append(concatenate([gammas[number] for number in outlook.num_fixed]))
                scales.append(scale)
                prior_means.append(partial(_prior_mean, own, values, on_earlier) if own.earlier else None)
                others.append([effects[stage.term] for stage in outlook.earlier.values()])
                if weights := outlook.own.weights:
                    its_groups = self.structure.inputs[weights.predictor].groups
                    dispersion = gammas[weights.predictor], [effects[number] for number, _ in its_groups]
            kappa = values[linear.sigma][..., None, None] ** -2 if linear.sigma else self.zero + 1
            sweeps.append(Sweep(stages, coefficients, kappa, scales, prior_means, others, dispersion))
        return sweeps


def _prior_mean(group: GroupBlock, values: Values, loadings: Tensor) -> Tensor:
    return group.from_earlier(values, loadings).mT
