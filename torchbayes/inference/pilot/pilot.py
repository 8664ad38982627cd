"""The pilot fit. It finds the posterior's mode and curvature, and the weights that q(u | θ) is built from.

All of this is frozen before any draw is made, so NUTS stays exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from torchbayes.coordinates.level_weights import followers
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.density import Density, Geometry
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.modes.laplace import Mode, find_mode
from torchbayes.inference.modes.search import is_one_hill
from torchbayes.inference.pilot.approximator import Approximator, Around
from torchbayes.inference.pilot.start import cautious_guess, sigma_tilt
from torchbayes.model.likelihood import Known
from torchbayes.numerics.arrays import Floats, Integers

ROUNDS = 8
# The root mean square move of θ, in posterior sds, below which another round is not worth its time.
_SETTLED = 0.5
# With fewer effects than this in the smaller stages, the joint mode is near enough to the mass.
_WORTH_BLURRING = 100
_CLEARLY_WORSE, _FAR_WORSE = 20.0, 1000.0  # In nats.


@dataclass(frozen=True, eq=False)
class Pilot:
    structure: Structure
    density: CompiledDensity
    mode: Mode

    @property
    def geometry(self) -> Geometry:
        """Dense over θ."""
        return self.mode.geometry.with_dense(self.structure.num_globals)


def settling(approximator: Approximator, guess: Geometry, around: Around | None = None) -> Iterator[Pilot]:
    """Alternate between building q(u | θ) at θ and finding the mode in its coordinates. The last pilot is the best."""
    density = CompiledDensity(approximator.build(around or Around(guess.centre, approximator.bare)))
    start = with_effects(guess if around else _with_typical_scales(guess, density.structure), density.size)
    start = start if around and np.isfinite(density(start.centre[None])[0][0]) else _safe_start(density, start)
    yield (pilot := at_mode(density, start))
    starts = [start.centre]
    for _ in range(ROUNDS - 1 if pilot.structure.depends_on_pilot else 0):
        mode, dense = pilot.mode.geometry, slice(pilot.structure.num_dense)
        # Loose parameters can swing to and fro, and so come back every second round.
        if np.sqrt(np.mean(mode.whiten(np.array(starts[-2:]))[:, dense] ** 2, axis=1)).min() < _SETTLED:
            break
        guess = mode.head(pilot.structure.num_globals)
        density = CompiledDensity(approximator.build(Around.of(pilot.density, mode.centre)))
        start = with_effects(guess if around else _with_typical_scales(guess, density.structure), density.size)
        if not np.isfinite(density(start.centre[None])[0][0]):
            # The new q(u | θ) has its mean beyond a wall of the likelihood, so the last one stands.
            break
        starts.append(start.centre)
        yield (pilot := at_mode(density, start))


def with_levels_weighted(approximator: Approximator, pilot: Pilot) -> Pilot:
    """One more round, with `level_weights`. Far from the mode they would pin the means to parabolas that do not fit."""
    if not any(followers(pilot.structure)):
        return pilot
    geometry = pilot.mode.geometry
    density = CompiledDensity(approximator.build(Around.of(pilot.density, geometry.centre), weighs_levels=True))
    start = with_effects(geometry.head(pilot.structure.num_globals), density.size)
    if not np.isfinite(density(start.centre[None])[0][0]):
        return pilot
    weighted = at_mode(density, start)
    return weighted if weighted.mode.log_mass > pilot.mode.log_mass - _CLEARLY_WORSE else pilot


def separate_hills(pilots: list[Pilot]) -> list[Pilot]:
    """The first, and those whose modes a chain would not reach from there."""
    main, *others = pilots
    return [main, *(each for each in others if not is_one_hill((main.density, main.mode), (each.density, each.mode)))]


def at_mode(density: CompiledDensity, start: Geometry) -> Pilot:
    smoothed, tilt = objective(density, start.centre)
    return Pilot(density.structure, density, Mode.of(smoothed, find_mode(smoothed, start, tilt)[0]))


def objective(density: CompiledDensity, start: Floats) -> tuple[Density, Floats]:
    """A density and a tilt whose mode lies near the posterior's mass."""
    return with_scales_held(_blurred_if_worthwhile(density, start), density.structure), sigma_tilt(density.structure)


def with_scales_held(density: Density, structure: Structure) -> Density:
    """See `_with_typical_scales`."""
    for cavities in structure.coordinates.cavities:
        density = _Held(density, structure.coordinates.positions[cavities.term.local.name])
    return density


class _Held(Density):
    """A density on which a climb leaves some coordinates of the diagonal part alone."""

    def __init__(self, density: Density, held: Integers) -> None:
        self.density, self.size, self.held = density, density.size, held

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        heights, gradients = self.density(points)
        gradients[:, self.held] = 0
        return heights, gradients


def _with_typical_scales(guess: Geometry, structure: Structure) -> Geometry:
    """At their joint mode, hundreds of local scales fit the noise too. So they are held at a draw from their posterior,
    while the rest climb, as in stochastic EM (Celeux and Diebolt 1985)."""
    centre, coordinates = guess.centre.copy(), structure.coordinates
    for cavities in coordinates.cavities:
        local, shares = cavities.term.local, np.random.default_rng(0).random(cavities.term.standard.size)
        scales = cavities.typical_scales(coordinates.constrain(centre)[0], shares)
        centre[coordinates.positions[local.name]] = local.unconstrain(scales)
    return replace(guess, centre=centre)


def _safe_start(density: CompiledDensity, start: Geometry) -> Geometry:
    """The first parabolas know nothing of the groups. Their top can lie beyond a wall, or far up an exponential."""
    cautious = cautious_guess(density.structure, start.centre)
    height, cautious_height = density(np.stack([start.centre, cautious]))[0]
    is_bad = not np.isfinite(height) or height < cautious_height - _FAR_WORSE
    return replace(start, centre=cautious) if is_bad else start


class _Blurred(Density):
    """The mean of a log density at two points, which lie one sd either way in each of some effects.

    Where q(u | θ) is inexact, the spread of ε changes with θ. The joint mode is blind to that, and with J levels lies
    a multiple of √J posterior sds from the mass. The mean over ε ± r has the gradient by θ of the mean over all of q:
    exactly for each effect's own curvature, and with random signs in r the cross terms nearly cancel (as in
    Hutchinson's 1990 estimate of a trace). The |r|² / 2 that a standard normal loses in height is given back.
    """

    def __init__(self, density: Density, effects: list[int]) -> None:
        self.density, self.size, self.offset = density, density.size, np.zeros(density.size)
        self.offset[effects] = np.random.default_rng(0).choice([-1.0, 1.0], len(effects))

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        above, below = self.density(points + self.offset), self.density(points - self.offset)
        with np.errstate(invalid="ignore"):  # Far out, the two gradients can be infinite in opposite ways.
            return (above[0] + below[0] + self.offset @ self.offset) / 2, (above[1] + below[1]) / 2


def _blurred_if_worthwhile(density: CompiledDensity, start: Floats) -> Density:
    structure = density.structure
    if structure.stages and _can_scale_effects(structure) and not structure.is_exact:
        # At the joint mode each effect overfits its rows, and whatever scales their weight runs off to match.
        effects = list(range(structure.num_globals, density.size))
    elif len(effects := structure.smaller_effects) < _WORTH_BLURRING:
        return density
    blurred = _Blurred(density, effects)
    # Under a link with a wall, such as the identity for a positive mean, one sd can be too far.
    return blurred if np.isfinite(blurred(start[None])[0][0]) else density


def _can_scale_effects(structure: Structure) -> bool:
    """A dispersion can, such as gamma's shape. So can a non-linear parameter, such as an item's discrimination."""
    if any(rows.is_nonlinear for rows in structure.design.predictors):
        return True
    parameters = (each for likelihood in structure.program.sites.likelihoods for each in likelihood.named.values())
    return any(not each.definition.is_separate and not isinstance(each, Known) for each in parameters)


def with_effects(geometry: Geometry, size: int) -> Geometry:
    centre = np.concatenate([geometry.centre, np.zeros(size - len(geometry.centre))])
    return Geometry(centre, geometry.dense_scale, np.ones(size - len(geometry.dense_scale)))
