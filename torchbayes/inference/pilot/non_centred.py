"""Scales for a climb in non-centred coordinates, where the group covariances are frozen.

Given the rest, a level's z has the precision M = I + κ Λ' A Λ. Scaling by its diagonal alone would leave a long ridge
for each coefficient, along which that rises and all its effects fall. So z also follows the coefficients as its
conditional mean does, by M⁻¹ κ Λ' db.
"""

from dataclasses import dataclass

import numpy as np

from torchbayes.engines.density import Geometry
from torchbayes.inference.pilot.approximator import term_scales
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.inference.pilot.start import point_of
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values

_STEP = 1e-2  # In posterior sds.


@dataclass(frozen=True, eq=False)
class _Following(Geometry):
    """Its diagonal part also moves with the dense block. Of `Geometry`'s ways, it has only those that a climb takes."""

    derivatives: Floats  # (dense coordinate, later coordinate)

    def stretch(self, whitened: Floats) -> Floats:
        moves, size = super().stretch(whitened), len(self.dense_scale)
        moves[..., size:] += moves[..., :size] @ self.derivatives
        return moves

    def whiten_gradient(self, gradients: Floats) -> Floats:
        head, tail = self._split(gradients)
        return super().whiten_gradient(np.concatenate([head + tail @ self.derivatives.T, tail], axis=-1))


def non_centred_scales(pilot: Pilot, covariances: Values) -> Geometry:
    """`covariances` are the values of the blocks that are frozen."""
    structure, geometry = pilot.structure, pilot.mode.geometry
    size, coordinates, sds = len(geometry.dense_scale), structure.coordinates, geometry.sds
    values = coordinates.constrain(geometry.centre)[0]
    roots = term_scales(structure, coordinates.constrain(point_of(structure, {**values, **covariances}))[0])
    # The scales among θ range so widely that a straight line would lead the effects astray.
    steps = np.eye(size, coordinates.size)[structure.num_scales :] * _STEP * sds[: coordinates.size]
    moved = coordinates.constrain(geometry.centre[: coordinates.size] + steps)[0]
    derivatives, end = np.zeros((size, len(sds))), coordinates.size
    for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True):
        if not (conditional and conditional.stages):
            continue
        changes = np.zeros((len(linear.basis), len(steps)))
        if linear.terms:
            changes = linear.rotation @ (linear.weights(moved) - linear.weights(values)).T / steps.sum(axis=1)
        for stage, scores in zip(conditional.stages, conditional.score_changes(changes, roots), strict=True):
            root, own = roots[stage.term], slice(end, end := end + len(stage.shift))
            inner = np.eye(len(root)) + root.T @ stage.precision.T @ root
            sds[own] = inner.T.diagonal().T.ravel() ** -0.5
            by_level = scores.reshape(*stage.shape, len(steps)).swapaxes(0, 1)
            of_standard = np.linalg.solve(inner, linear.root_kappa(values) * root.T @ by_level)
            derivatives[size - len(steps) :, own] = of_standard.transpose(2, 1, 0).reshape(len(steps), len(stage.shift))
    return _Following(geometry.centre, geometry.dense_scale, sds[size:], derivatives[:, size:])
