"""The mode of a density, and its curvature there."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from torchbayes.densities.density import Density, Geometry
from torchbayes.formula.design import Floats
from torchbayes.numerics.lbfgs import Iterate, descend

_ROUNDS = 20
_STEPS_PER_ROUND = 60
_NEGLIGIBLE_GAIN = 1e-3
# In whitened units. Wide enough to be clear of rounding error, even where the parameters lie far from 0.
_DIFFERENCE_STEP = 0.05
_WELL_SCALED = 10.0


def find_mode(density: Density, guess: Geometry, tilt: Floats) -> Geometry:
    """The Laplace approximation, in the guess's dense block. The diagonal part keeps its scale.

    Climbing and rescaling by the curvature alternate, so the guess's scales can be far out. `tilt` · x is added to
    the log density, which moves the mode and leaves the curvature alone.
    """
    geometry, _ = rescale_by_curvature(density, guess)
    for _ in range(_ROUNDS):
        geometry, has_arrived = _climb(density, geometry, tilt)
        geometry, was_well_scaled = rescale_by_curvature(density, geometry)
        if has_arrived and was_well_scaled:
            break
    return geometry


def _climb(density: Density, geometry: Geometry, tilt: Floats) -> tuple[Geometry, bool]:
    def objective(whitened: Floats) -> tuple[float, Floats]:
        point = geometry.unwhiten(whitened)
        log_densities, gradients = density(point[None])
        return -log_densities[0] - tilt @ point, -geometry.whiten_gradient(gradients[0] + tilt)

    with np.errstate(all="ignore"):
        steps = list(islice(_until_negligible(descend(objective, np.zeros(density.size))), _STEPS_PER_ROUND))
    return replace(geometry, centre=geometry.unwhiten(steps[-1])), len(steps) < _STEPS_PER_ROUND


def _until_negligible(iterates: Iterator[Iterate]) -> Iterator[Floats]:
    for iterate in iterates:
        yield iterate.point
        if not iterate.expected_gain > _NEGLIGIBLE_GAIN:
            return


def rescale_by_curvature(density: Density, geometry: Geometry) -> tuple[Geometry, bool]:
    """Whiten by the Hessian, from central differences of the gradient."""
    size = len(geometry.dense_scale)
    hessian = np.empty((size, size))
    with np.errstate(all="ignore"):
        for rows in np.array_split(np.arange(size), 1 + size * density.size // 1_000_000):
            steps = np.zeros((len(rows), density.size))
            steps[np.arange(len(rows)), rows] = _DIFFERENCE_STEP
            gradients = geometry.whiten_gradient(density(geometry.unwhiten(np.vstack([-steps, steps])))[1])
            hessian[rows] = (gradients[: len(rows), :size] - gradients[len(rows) :, :size]) / (2 * _DIFFERENCE_STEP)
    if not np.isfinite(hessian).all():
        return replace(geometry, dense_scale=geometry.dense_scale / 10), False
    curvatures, directions = np.linalg.eigh((hessian + hessian.T) / 2)
    # Away from a mode a curvature can be negative or nearly zero; its size still gives a scale.
    curvatures = np.clip(np.abs(curvatures), 1e-3, 1e12)
    was_well_scaled = bool((np.abs(np.log(curvatures)) < np.log(_WELL_SCALED)).all())
    dense_scale = geometry.dense_scale @ (directions / np.sqrt(curvatures)) @ directions.T
    return replace(geometry, dense_scale=dense_scale), was_well_scaled
