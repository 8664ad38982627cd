"""The mode of a density, and its curvature there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from torchbayes.engines.density import Density, Geometry
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.lbfgs import descend
from torchbayes.numerics.roots import triangular_root

_ROUNDS = 20
_STEPS_PER_ROUND = 60
_NEGLIGIBLE_GAIN = 1e-3
# In whitened units. Wide enough to be clear of rounding error, even where the parameters lie far from 0.
_DIFFERENCE_STEP = 0.05
_WELL_SCALED = 10.0
_LONGEST_LOG_STEP = 0.7
_NUMBERS_AT_ONCE = 1_000_000


@dataclass(frozen=True, eq=False)
class Mode:
    """A mode's Laplace approximation."""

    geometry: Geometry
    log_mass: float
    # The leading coordinates that all modes of the posterior have in common; by default those of the dense block.
    num_shared: int | None = None

    @property
    def shared(self) -> Geometry:
        """Its marginal in those coordinates."""
        if self.num_shared is None:
            return self.geometry.head()
        own = slice(self.num_shared)
        return Geometry(self.geometry.centre[own], triangular_root(self.geometry.dense_scale[own]), np.zeros(0))

    @classmethod
    def of(cls, density: Density, geometry: Geometry) -> "Mode":
        """Z ≈ p(centre) (2π)^(size / 2) |T|"""
        height = density(geometry.centre[None])[0][0]
        log_mass = height + geometry.log_volume + density.size / 2 * math.log(2 * math.pi)
        return cls(geometry, float(np.nan_to_num(log_mass, nan=-np.inf)))


def find_mode(
    density: Density, guess: Geometry, tilt: Floats | float = 0.0, *, rounds: int = _ROUNDS
) -> tuple[Geometry, bool]:
    """The Laplace approximation, in the guess's dense block, and whether it has settled. The diagonal keeps its scale.

    Climbing and rescaling by the curvature alternate, so the guess's scales can be far out. `tilt` · x is added to
    the log density, which moves the mode and leaves the curvature alone.
    """
    geometry, _ = rescale_by_curvature(density, guess)
    for _ in range(rounds):
        geometry, has_arrived = climb(density, geometry, tilt)
        geometry, was_well_scaled = rescale_by_curvature(density, geometry)
        if has_arrived and was_well_scaled:
            return geometry, True
    return geometry, False


def climb(
    density: Density,
    geometry: Geometry,
    tilt: Floats | float = 0.0,
    *,
    steps: int = _STEPS_PER_ROUND,
    tolerance: float = _NEGLIGIBLE_GAIN,
    on_log_scale: int = 0,
) -> tuple[Geometry, bool]:
    """The geometry with its centre moved uphill, and whether less than `tolerance` nats were left to gain.

    The first `on_log_scale` coordinates move by at most `_LONGEST_LOG_STEP` at a time.
    """
    rows = geometry.dense_scale[:on_log_scale]

    def longest(direction: Floats) -> float:
        return _LONGEST_LOG_STEP / np.abs(rows @ direction[: rows.shape[1]]).max(initial=1e-300)

    def objective(whitened: Floats) -> tuple[float, Floats]:
        point = geometry.unwhiten(whitened)
        log_densities, gradients = density(point[None])
        return -log_densities[0] - (tilt * point).sum(), -geometry.whiten_gradient(gradients[0] + tilt)

    with np.errstate(all="ignore"):
        for number, iterate in enumerate(descend(objective, np.zeros(density.size), longest), start=1):
            # The first gain is guessed from the geometry alone, with nothing known of the curvature.
            if number == steps or not iterate.expected_gain > tolerance * (number > 1):
                break
    return replace(geometry, centre=geometry.unwhiten(iterate.point)), number < steps


def rescale_by_curvature(density: Density, geometry: Geometry) -> tuple[Geometry, bool]:
    """Whiten by the Hessian. Also whether it was nearly white already."""
    size = len(geometry.dense_scale)
    hessian = times_hessian(density, geometry, np.eye(size), slice(size), slice(size))
    if not np.isfinite(hessian).all():
        return replace(geometry, dense_scale=geometry.dense_scale / 10), False
    curvatures, directions = positive_spectrum(hessian)
    was_well_scaled = bool((np.abs(np.log(curvatures)) < np.log(_WELL_SCALED)).all())
    dense_scale = geometry.dense_scale @ (directions / np.sqrt(curvatures)) @ directions.T
    return replace(geometry, dense_scale=dense_scale), was_well_scaled


def times_hessian(
    density: Callable[[Floats], tuple[Floats, Floats]],
    geometry: Geometry,
    vectors: Floats,
    rows: slice,
    columns: slice,
    step: float = _DIFFERENCE_STEP,
) -> Floats:
    """Vectors times a block of the Hessian of minus the log density, whitened, by central differences at the centre."""
    size, products = len(geometry.centre), []
    for some in np.array_split(vectors, min(len(vectors), 1 + len(vectors) * size // _NUMBERS_AT_ONCE)):
        steps = np.zeros((len(some), size))
        steps[:, rows] = step * some
        with np.errstate(all="ignore"):
            steps = geometry.stretch(steps)
            changes = density(geometry.centre - steps)[1] - density(geometry.centre + steps)[1]
            products.append(geometry.whiten_gradient(changes)[:, columns] / (2 * step))
    return np.vstack(products)


def positive_spectrum(hessian: Floats) -> tuple[Floats, Floats]:
    """Away from a mode a curvature can be negative or nearly zero; its size still gives a scale."""
    curvatures, directions = np.linalg.eigh((hessian + hessian.T) / 2)
    return np.clip(np.abs(curvatures), 1e-3, 1e12), directions
