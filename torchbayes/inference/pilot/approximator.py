"""Builds q(u | θ) around a point.

Where the likelihood is not exactly quadratic, each row's is replaced by the parabola with the same expected
gradient and curvature under q. At a fixed point q is the best normal approximation (Opper and Archambeau 2009).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbayes.coordinates.cavities import find_cavities
from torchbayes.coordinates.conditional import Conditional, build_conditional, effects_matrix
from torchbayes.coordinates.global_map import GlobalCoordinates
from torchbayes.coordinates.inputs import Input
from torchbayes.coordinates.joint import MOST_ROWS, build_block, free_coefficients
from torchbayes.coordinates.level_weights import with_level_weights
from torchbayes.coordinates.messages import Expansion, with_messages
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.quadrature import normal_nodes
from torchbayes.parameters import Values

_LONG = 40  # Coordinates of one block.
_SHIFT_STEP = 1e-4  # Of a shift's value, for a derivative by it.
_NODES, _NODE_WEIGHTS = normal_nodes(5)


class Around(NamedTuple):
    """Where to build q(u | θ)."""

    point: Floats  # θ, as the model has it: with no joint block's ε.
    structure: Structure  # With an earlier q, if there is one.
    effects: list[Floats] | None = None  # Each (level, coefficient). By default that q's mean.

    @classmethod
    def of(cls, density: CompiledDensity, point: Floats) -> "Around":
        return cls(density.unjoin(point)[: density.structure.num_globals], density.structure, density.effects_at(point))


def term_scales(structure: Structure, values: Values) -> list[Floats]:
    """Each term's √κ Λ."""
    roots = {number: linear.root_kappa(values) for linear in structure.inputs for number, _ in linear.groups}
    return [roots[number] * term.scale_factor(values) for number, term in enumerate(structure.groups)]


class Approximator:
    """Builds q(u | θ) for one model, at any θ."""

    def __init__(self, structure: Structure) -> None:
        self.bare = replace(structure, conditionals=(None,) * len(structure.inputs))
        self._matrices = {
            linear: effects_matrix(linear)
            for linear in structure.inputs
            if linear.groups or linear.wide or _has_block(linear)
        }
        if self._matrices and not structure.is_exact:
            self._equations = structure.program.equations(structure.design)

    def build(self, around: Around, *, weighs_levels: bool = False) -> Structure:
        """One step towards the best q. Only near it may a mean's levels be given `level_weights`."""
        bare, (point, previous, effects) = self.bare, around
        if not self._matrices:
            return bare
        values, _ = previous.coordinates.constrain(point)
        scales = term_scales(bare, values)

        if bare.is_exact:
            (weights, target, *_), linear = bare.squares, bare.inputs[0]
            conditionals = {
                linear: build_conditional(linear, self._matrices[linear], weights, weights * target, scales)
            }
        else:
            expansions = self._expansions(previous, values, scales, effects)
            found = with_messages(expansions, bare.groups, scales)
            found = with_level_weights(found, expansions, bare) if weighs_levels else found
            conditionals = {bare.inputs[number]: conditional for number, conditional in found.items()}
        blocks = (
            build_block(
                conditional,
                free_coefficients(linear, previous.coordinates, point, only_scaled=True),
                values,
                scales,
            )
            for linear, conditional in conditionals.items()
            if _has_block(linear)
        )
        cavities = tuple(
            find_cavities(linear, conditional, values, scales)
            for linear, conditional in conditionals.items()
            if linear.wide
        )
        return replace(
            bare,
            conditionals=tuple(map(conditionals.get, bare.inputs)),
            coordinates=replace(bare.coordinates, cavities=cavities) if cavities else bare.coordinates,
            blocks=tuple(blocks),
        )

    def _expansions(
        self, previous: Structure, values: Values, scales: list[Floats], effects: list[Floats] | None
    ) -> dict[int, Expansion]:
        """Of the predictors that have a conditional, and of the means, non-linear parameters and shift beside them."""
        bare, expansions = self.bare, {}
        own = {number: linear for number, linear in enumerate(bare.inputs) if linear.parameter}
        fitted = {
            k: self._fitted(linear, previous.conditionals[k], values, scales, effects) for k, linear in own.items()
        }
        etas = {rows.parameter: torch.tensor(rows.offset) for rows in bare.design.predictors}
        etas |= {str(linear.parameter): torch.tensor(linear.offset + fitted[k]) for k, linear in own.items()}
        tensors = {name: torch.tensor(value) for name, value in values.items()}
        # The curvature between a mean and a family's other parameters changes too much with those to be frozen.
        of_means = {k: each for k, each in own.items() if bare.outcome_of(each)[0].is_of_location}
        shifts = {k: linear.shift for k, linear in enumerate(bare.inputs) if linear.shift and values[linear.shift] > 0}
        for k in shifts:
            expansions[k] = Expansion(
                bare.inputs[k], None, self._fitted(bare.inputs[k], None, values, scales, None), 1.0, {}
            )
        for number, linear in own.items():
            if not (linear in self._matrices or (number in of_means and len(of_means) > 1)):
                continue
            kappa, conditional = linear.root_kappa(values) ** 2, None
            spread = _row_spread(linear, previous.conditionals[number], scales, kappa**0.5)
            others = of_means if number in of_means else {number: linear}
            gradient, curvatures = self._expected_derivatives(tensors, etas, others, number, spread)
            for k, shift in shifts.items() if linear.groups else ():
                # Downwards, since above the smallest response there is a wall.
                step, lower = _SHIFT_STEP * float(values[shift]), {shift: (1 - _SHIFT_STEP) * tensors[shift]}
                moved = self._expected_derivatives(tensors | lower, etas, {number: linear}, number, spread)[0]
                curvatures[k] = (moved - gradient) / step
            if linear in self._matrices:
                parabola = curvatures[number] / kappa, (curvatures[number] * fitted[number] + gradient) / kappa
                conditional = build_conditional(linear, self._matrices[linear], *parabola, scales)
            expansions[number] = Expansion(
                linear, conditional, fitted[number], kappa, curvatures, self._matrices.get(linear)
            )
        return expansions

    def _fitted(
        self,
        linear: Input,
        conditional: Conditional | None,
        values: Values,
        scales: list[Floats],
        effects: list[Floats] | None,
    ) -> Floats:
        """The linear predictor, less its offset."""
        coefficients = linear.coefficients(values)
        fitted = coefficients @ linear.basis
        if conditional is None or not conditional.stages:
            return fitted
        if effects is None:
            return fitted + self._matrices[linear] @ conditional.means(coefficients, scales)
        return fitted + self._matrices[linear] @ np.concatenate([effects[k].T.ravel() for k, _ in linear.groups])

    def _expected_derivatives(
        self, values: dict[str, Tensor], etas: dict[str, Tensor], inputs: Mapping[int, Input], own: int, spread: Floats
    ) -> tuple[Floats, dict[int, Floats]]:
        """E[ℓ'] by the input `own`, and -E[ℓ''] by it and each of these.

        They are by Gauss-Hermite quadrature, using Stein's E[ℓ''] = E[ℓ' ε] / spread. All rows move at once. So where
        they are dependent, each gets its row's sum of the Hessian, which is the curvature that an effect shared by
        those rows meets.
        """
        names, place = [str(linear.parameter) for linear in inputs.values()], list(inputs).index(own)
        gradient, curvatures = np.zeros(len(spread)), np.zeros((len(names), len(spread)))
        for node, weight in zip(_NODES, _NODE_WEIGHTS, strict=True):
            with torch.enable_grad():
                moved = [etas[name] + torch.from_numpy(node * spread * (name == names[place])) for name in names]
                at = {name: eta.requires_grad_() for name, eta in zip(names, moved, strict=True)}
                total = self._equations.log_likelihood(values, etas | at).sum()
                gradients = torch.stack(torch.autograd.grad(total, moved, materialize_grads=True)).numpy()
            gradient += weight * gradients[place]
            curvatures -= weight * node * gradients / spread
        # A row that leaves the link's range says nothing, and an outlier under a heavy tail adds no precision.
        is_valid = np.isfinite(gradient) & np.isfinite(curvatures[place])
        curvatures = np.where(is_valid & np.isfinite(curvatures), curvatures, 0)
        curvatures[place] = np.maximum(curvatures[place], 0)
        return np.where(is_valid, gradient, 0), dict(zip(inputs, curvatures, strict=True))


def plain_coordinates(program: Program, inputs: Sequence[Input]) -> GlobalCoordinates:
    """Each block's own, with the long ones of the terms that will be standardised moved to the end."""
    terms = [term for linear in inputs for term in (linear.wide, *linear.scaled * _has_block(linear)) if term]
    long = [block for term in terms for block in term.blocks if block.size > _LONG]
    blocks = (*(block for block in program.sites if block not in long), *long)
    return GlobalCoordinates(blocks, num_diagonal=sum(block.size for block in long))


def _has_block(linear: Input) -> bool:
    """Scaled terms are standardised from the start, if that can be afforded: their joint mode is far from the mass."""
    return 0 < len(linear.origin) - linear.num_unscaled <= MOST_ROWS


def _row_spread(linear: Input, conditional: Conditional | None, scales: list[Floats], root_kappa: float) -> Floats:
    """The sd of each row's linear predictor under q, given θ."""
    variance = np.full(len(linear.offset), (1e-3 * linear.unit) ** 2)
    for stage, (_, term) in zip(conditional.stages if conditional else (), linear.groups, strict=False):
        covariances = stage.covariances(scales[stage.term]) / root_kappa**2
        if stage.mixing is not None:
            covariances = np.tensordot(stage.mixing**2, covariances, 1)
        for (index, matrix), (a, b) in product(term.members, np.ndindex(*covariances.shape[1:])):
            variance += matrix[:, a] * covariances[index, a, b] * matrix[:, b]
    return np.sqrt(np.abs(variance))
