"""The search for a density's modes: climb from many starts, and keep the distinct tops that have mass."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from torchbayes.densities.density import Density, Geometry
from torchbayes.densities.mode import Mode, climb, find_mode
from torchbayes.formula.design import Floats

_HELD_STEPS, _HELD_TOLERANCE = 20, 0.5
_FREE_STEPS, _FREE_TOLERANCE = 150, 1e-3
# The places on the line between two tops at which to look for a valley. It can lie very near a narrow top.
_PLACES = np.concatenate([[0], special.expit([-7, -5, -3.5, -2.2, -1, 0, 1, 2.2, 3.5, 5, 7]), [1]])
_SHALLOW_VALLEY, _PASSABLE = 0.1, 1.5  # In nats.
_ALIKE = 5.0  # The factor by which two modes may differ in width, and still suit one metric.
# A mode with e⁻¹⁰ of the mass would get one draw in five fits. Laplace's error grows with the dimension.
_NEGLIGIBLE, _DOUBT_PER_DIMENSION = 10.0, 0.5
# The same for a coordinate whose scale is not known, where one mode may be far wider than another.
_DOUBT_PER_UNKNOWN_SCALE = 3.0

_STARTS, _MORE_STARTS = 20, 60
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
) -> Iterator[tuple[Floats, bool]]:
    """Where each climb ends and whether it had arrived, if a valley parts it from all `known`, which it then joins.

    The first `on_log_scale` coordinates take short steps, so as not to leap a valley.
    """
    ascend = partial(climb, density, tilt=tilt, on_log_scale=on_log_scale)
    for start in starts:
        point = start.point
        if len(start.held):
            geometry = replace(scales.given([*start.held, *start.frozen]), centre=point)
            point = ascend(geometry, steps=_HELD_STEPS, tolerance=_HELD_TOLERANCE)[0].centre
        geometry = replace(scales.given(start.frozen), centre=point)
        top, has_arrived = ascend(geometry, steps=_FREE_STEPS, tolerance=_FREE_TOLERANCE)
        is_possible = np.isfinite(density(top.centre[None])[0][0])
        if is_possible and all(_has_valley(density, top.centre, other, tilt) for other in known):
            known.append(top.centre)
            yield top.centre, has_arrived


def _has_valley(density: Density, first: Floats, second: Floats, tilt: Floats | float) -> bool:
    points = _line(first, second)
    return _valley_depth(density(points)[0] + (tilt * points).sum(axis=1)) > _SHALLOW_VALLEY


def _line(first: Floats, second: Floats) -> Floats:
    return first + _PLACES[:, None] * (second - first)


def _valley_depth(heights: Floats) -> float:
    heights = np.nan_to_num(heights, nan=-1e300, neginf=-1e300)
    rims = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return float((rims - heights).max())


def is_one_hill(first: tuple[Density, Mode], second: tuple[Density, Mode]) -> bool:
    """Whether two modes are so alike in shape, and their valley so shallow, that a chain moves freely between them.

    Each comes with a density in its own coordinates, which understates the heights far from it.
    """
    heads = [mode.geometry.head() for _, mode in (first, second)]
    stretches = np.linalg.svd(heads[0].whitening() @ heads[1].dense_scale, compute_uv=False)
    line, heights = _line(heads[0].centre, heads[1].centre), []
    for density, mode in (first, second):
        points = np.tile(mode.geometry.centre, (len(line), 1))
        points[:, : line.shape[1]] = line
        heights.append(density(points)[0])
    return bool(np.abs(np.log(stretches)).max() < math.log(_ALIKE) and _valley_depth(np.fmax(*heights)) < _PASSABLE)


def is_same(first: Mode, second: Mode) -> bool:
    """Whether each lies well within the other."""
    size = len(first.geometry.dense_scale)
    distances = [
        np.linalg.norm(own.geometry.head().whiten(other.geometry.centre[:size]))
        for own, other in ((first, second), (second, first))
    ]
    return bool(size and max(distances) < min(4, 0.5 + math.sqrt(size)))


def may_matter(mode: Mode, main: Mode) -> bool:
    num_dense, size = len(mode.geometry.dense_scale), len(mode.geometry.centre)
    doubt = _DOUBT_PER_DIMENSION * num_dense if num_dense else _DOUBT_PER_UNKNOWN_SCALE * size
    return mode.log_mass >= main.log_mass - _NEGLIGIBLE - doubt


def search_anywhere(density: Density, starts: Iterator[Floats]) -> list[Mode]:
    """For a density of which nothing is known: its modes that may matter, the main one first.

    The list is empty unless several modes were found, since a lone top can lie far from the mass. Nor does the tip of a
    funnel count as a mode.
    """
    size, known, tops = density.size, [], []  # type: ignore[var-annotated]
    unit = Geometry(np.zeros(size), np.zeros((0, 0)), np.ones(size))
    modes: list[Mode] = []
    num_unsettled = 0
    for count in (_STARTS, _MORE_STARTS):
        chosen = (Start(point) for _, point in zip(range(count), starts, strict=False))
        for top, has_arrived in new_tops(density, chosen, unit, known):
            tops += [top] if has_arrived else []
            while tops and len(known) > 1 and num_unsettled < _MOST_UNSETTLED:
                geometry, has_settled = replace(unit, centre=tops.pop()), True
                if size <= _MOST_DENSE:
                    geometry, has_settled = find_mode(density, geometry.with_dense(size), rounds=_ROUNDS)
                mode = Mode.of(density, geometry)
                num_unsettled += not has_settled
                if has_settled and not any(is_same(mode, other) for other in modes):
                    modes.append(mode)
            if len(known) - len(modes) > 2 * _MOST_UNSETTLED and not modes:
                return []
        if len(modes) < 2:
            return []
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if may_matter(mode, modes[0])]
