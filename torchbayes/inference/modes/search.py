"""The search for a density's modes: climb from many starts, and keep the distinct tops that have mass."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import special

from torchbayes.engines.density import Density, Geometry
from torchbayes.inference.modes.laplace import Mode, climb, find_mode, rescale_by_curvature
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import lazily_in_threads

_HELD_STEPS, _HELD_TOLERANCE = 40, 0.05
_FREE_STEPS, _FREE_TOLERANCE = 150, 1e-3
# The places on the line between two tops at which to look for a valley. It can lie very near a narrow top.
_PLACES = np.concatenate([[0], special.expit([-7, -5, -3.5, -2.2, -1, 0, 1, 2.2, 3.5, 5, 7]), [1]])
_FIRST_PLACES = [0, 3, 5, -1]  # Two, and not the middle: between two tops of a periodic density there can be others.
_LEVEL, _SHALLOW_VALLEY, _PASSABLE = 0.01, 0.1, 1.5  # In nats.
_ALIKE = 5.0  # The factor by which two modes may differ in width, and still suit one metric.
# A mode with e⁻¹⁰ of the mass would get one draw in five fits. Laplace's error grows with the dimension.
_NEGLIGIBLE, _DOUBT_PER_DIMENSION = 10.0, 0.5
# The same for a coordinate whose scale is not known, where one mode may be far wider than another.
_DOUBT_PER_UNKNOWN_SCALE = 3.0

_NEIGHBOURS = 4

_STARTS, _MORE_STARTS, _MOST_NEW = 20, 60, 0.3
_SCREENED, _BEST_SCREENED = 512, 4
_MOST_DENSE = 500
_ROUNDS, _MOST_UNSETTLED = 4, 3


@dataclass(frozen=True, eq=False)
class Start:
    point: Floats
    # The coordinates that make this start what it is. They stay put until the others have come to suit them.
    held: Sequence[int] = ()
    frozen: Sequence[int] = ()  # These never move.


def new_tops(
    density: Density,
    starts: Iterable[Start],
    scales: Geometry,
    known: list[Floats],
    tilt: Floats | float = 0.0,
    on_log_scale: int = 0,
    cores: int = 1,
) -> Iterator[tuple[Floats, bool]]:
    """Where each climb ends and whether it had arrived, if it lies apart from those `known`, which it then joins.

    The first `on_log_scale` coordinates take short steps, so as not to leap a valley.
    """
    ascend = partial(climb, density, tilt=tilt, on_log_scale=on_log_scale)

    def climb_from(start: Start) -> tuple[Geometry, bool]:
        local = replace(scales, centre=start.point)
        if len(start.held):
            # In the scales of a far narrower mode, the ground here would look level.
            local, _ = rescale_by_curvature(density, local)
            geometry = local.given([*start.held, *start.frozen])
            local = replace(local, centre=ascend(geometry, steps=_HELD_STEPS, tolerance=_HELD_TOLERANCE)[0].centre)
        return ascend(local.given(start.frozen), steps=_FREE_STEPS, tolerance=_FREE_TOLERANCE)

    # Subsets of the rows can all give one fit.
    distinct = {(each.point.tobytes(), tuple(each.held), tuple(each.frozen)): each for each in starts}
    for geometry, has_arrived in lazily_in_threads(cores, climb_from, list(distinct.values())):
        top = geometry.centre
        if np.isfinite(density(top[None])[0][0]):
            nearest = np.argsort(
                np.linalg.norm(scales.whiten(np.array([top, *known]))[1:] - scales.whiten(top), axis=1)
            )
            if all(_is_apart(density, top, known[number], tilt) for number in nearest[:_NEIGHBOURS]):
                known.append(top)
                yield top, has_arrived


def _is_apart(density: Density, top: Floats, known: Floats, tilt: Floats | float) -> bool:
    """By a valley, or by height: the known point may be a saddle, or the end of an unfinished climb."""

    def heights_at(points: Floats) -> Floats:
        return density(points)[0] + (tilt * points).sum(axis=1)

    line = _line(top, known)
    # Most climbs end at a known top, which is cheaper to show.
    if np.ptp(heights_at(line[_FIRST_PLACES])) < _LEVEL:
        return False
    heights = heights_at(line)
    return heights[0] > heights[-1] + _PASSABLE or _valley_depth(heights) > _SHALLOW_VALLEY


def _line(first: Floats, second: Floats) -> Floats:
    return first + _PLACES[:, None] * (second - first)


def _valley_depth(heights: Floats) -> float:
    heights = np.nan_to_num(heights, nan=-1e300, neginf=-1e300)
    rims = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return float((rims - heights).max())


def is_one_hill(first: tuple[Density, Mode], second: tuple[Density, Mode]) -> bool:
    """Whether two modes are so alike in shape, and their valley so shallow, that a chain moves freely between them.

    Each comes with a density in its own coordinates, which understates the heights far from it. Crossings are as rare
    as the smaller mode's share times e^-depth (Kramers 1940), so the less its mass, the shallower the valley must be.
    """
    heads = [mode.shared for _, mode in (first, second)]
    stretches = np.linalg.svd(heads[0].whitening() @ heads[1].dense_scale, compute_uv=False)
    line, heights = _line(heads[0].centre, heads[1].centre), []
    for density, mode in (first, second):
        points = np.tile(mode.geometry.centre, (len(line), 1))
        points[:, : line.shape[1]] = line
        heights.append(density(points)[0])
    deepest = max(_SHALLOW_VALLEY, _PASSABLE - abs(first[1].log_mass - second[1].log_mass))
    return bool(np.abs(np.log(stretches)).max() < math.log(_ALIKE) and _valley_depth(np.fmax(*heights)) < deepest)


def distance(first: Mode, second: Mode) -> float:
    """In the sds of whichever makes it larger."""
    pairs = ((first.shared, second.shared), (second.shared, first.shared))
    return max(float(np.linalg.norm(own.whiten(other.centre))) for own, other in pairs)


def is_same(first: Mode, second: Mode) -> bool:
    """Whether each lies well within the other."""
    size = len(first.geometry.dense_scale)
    return size > 0 and distance(first, second) < min(4, 0.5 + math.sqrt(size))


def may_matter(mode: Mode, main: Mode) -> bool:
    num_dense, size = len(mode.geometry.dense_scale), len(mode.geometry.centre)
    doubt = _DOUBT_PER_DIMENSION * num_dense if num_dense else _DOUBT_PER_UNKNOWN_SCALE * size
    return mode.log_mass >= main.log_mass - _NEGLIGIBLE - doubt


class Found(NamedTuple):
    modes: list[Mode]  # Those that may matter, the main one first.
    is_complete: bool  # False if the last starts were still finding new modes.


def search_anywhere(density: Density, starts: Iterator[Floats]) -> Found:
    """For a density of which nothing is known.

    No modes are listed unless several were found, since a lone top can lie far from the mass. Nor does the tip of a
    funnel count as a mode.
    """
    unit = Geometry(np.zeros(density.size), np.zeros((0, 0)), np.ones(density.size))
    known: list[Floats] = []
    modes: list[Mode] = []
    tops, num_unsettled = [], 0
    first = list(islice(starts, _STARTS))
    for points in ([*first, *_highest_among(density, first)], islice(starts, _MORE_STARTS)):
        num_before = len(modes)
        for top, has_arrived in new_tops(density, map(Start, points), unit, known):
            tops += [top] * has_arrived
            while tops and len(known) > 1 and num_unsettled < _MOST_UNSETTLED + len(modes):
                mode = _laplace(density, replace(unit, centre=tops.pop()))
                num_unsettled += mode is None
                if mode and not any(is_same(mode, other) for other in modes):
                    modes.append(mode)
            if len(known) > 2 * _MOST_UNSETTLED and not modes:
                break
        if len(modes) < 2:
            return Found([], True)
    modes.sort(key=lambda mode: -mode.log_mass)
    # The share of starts that find a new mode estimates how much is still unexplored (Good 1953).
    is_complete = len(modes) - num_before < _MOST_NEW * _MORE_STARTS
    return Found([mode for mode in modes if may_matter(mode, modes[0])], is_complete)


def _highest_among(density: Density, starts: list[Floats]) -> Floats:
    """The best of many points on lines between the starts. A narrow mode's basin can be too small for a few."""
    rng = np.random.default_rng(0)
    first, second = np.array(starts)[rng.integers(len(starts), size=(2, _SCREENED))]
    points = first + rng.random(first.shape) * (second - first)
    with np.errstate(all="ignore"):
        return points[np.argsort(-np.nan_to_num(density(points)[0], nan=-np.inf))[:_BEST_SCREENED]]


def _laplace(density: Density, top: Geometry) -> Mode | None:
    """None if the curvature does not settle."""
    if density.size > _MOST_DENSE:
        return Mode.of(density, top)
    geometry, has_settled = find_mode(density, top.with_dense(density.size), rounds=_ROUNDS)
    return Mode.of(density, geometry) if has_settled else None
