"""The search for a regression's modes, with a pilot fit at each."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from torchbayes.coordinates.inputs import build_inputs
from torchbayes.coordinates.merging import merge_rows
from torchbayes.coordinates.structure import Structure
from torchbayes.coordinates.triangles import find_triangles
from torchbayes.engines.density import Density, Geometry
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.modes.search import Start, distance, is_same, may_matter, new_tops
from torchbayes.inference.pilot.approximator import Approximator, Around, plain_coordinates
from torchbayes.inference.pilot.curves import Curves, curves_from_priors
from torchbayes.inference.pilot.non_centred import non_centred_scales
from torchbayes.inference.pilot.pilot import (
    ROUNDS,
    Pilot,
    objective,
    separate_hills,
    settling,
    with_levels_weighted,
    with_scales_held,
)
from torchbayes.inference.pilot.proposals import Proposals
from torchbayes.inference.pilot.start import first_guess
from torchbayes.inference.pilot.straightening import straighten
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats

_SUBSETS, _MORE_SUBSETS, _MOST_PILOTS = 5, 12, 24
_CLEARLY_BETTER = 1.0  # In nats.
# Under this cost a climb is mostly Python's own work. Each holds some sixty points, so not too many may run at once.
_WORTH_THREADS, _MOST_THREADS = 20_000, 8
_BACK = 1.0  # In posterior sds.
# A top gets no pilot if it is lower than the best by more than this, and so much for each coordinate.
_HOPELESS, _HOPELESS_PER_COORDINATE = 30.0, 3.0


def run_pilots(program: Program, cores: int = 1) -> list[Pilot]:
    """One for each mode that may matter, the main one first. They share their coordinates for θ."""
    design = merge_rows(program)
    curves = dict(curves_from_priors(program))
    inputs = build_inputs(program, design, {key: each for own in curves.values() for key, each in own.rough.items()})
    plain = plain_coordinates(program, inputs)
    coordinates = replace(plain, triangles=find_triangles(program, plain.positions))
    bare = Structure(program, design, inputs, (None,) * len(inputs), coordinates)
    approximator = Approximator(bare)
    pilots = _search(approximator, _last(settling(approximator, first_guess(bare))), curves, cores)
    pilots.sort(key=lambda pilot: -pilot.mode.log_mass)
    pilots = separate_hills([each for each in pilots if each is pilots[0] or may_matter(each.mode, pilots[0].mode)])
    return straighten([with_levels_weighted(approximator, each) for each in pilots])


def _search(approximator: Approximator, first: Pilot, curves: Mapping[str, Curves], cores: int) -> list[Pilot]:
    pilots, proposals = [first], Proposals(first, curves)
    at_first = first.mode.geometry
    threads = min(cores, _MOST_THREADS) if first.structure.cost > _WORTH_THREADS else 1
    own = _Ground(first.density, at_first, *objective(first.density, at_first.centre), [at_first.centre])
    for_subsets = own
    if first.structure.stages and proposals.has_subsets:
        # The first pilot's q(u | θ) would drag the effects after the very rows that a subset's fit gives up on.
        plain = CompiledDensity(first.structure.non_centred())
        scales = non_centred_scales(first, {name: proposals.base[name] for name in proposals.covariances})
        for_subsets = _Ground(plain, scales, with_scales_held(plain, plain.structure), 0.0, [])

    def explore(ground: _Ground, starts: Iterable[Start]) -> None:
        for top in ground.promising_tops(starts, threads)[: _MOST_PILOTS - len(pilots)]:
            guess = replace(at_first, centre=top).head(first.structure.num_globals)
            around = Around.of(ground.compiled, top)._replace(structure=first.structure)
            if not (pilot := _rival(settling(approximator, guess, around), pilots)):
                continue
            twin = next((other for other in pilots if is_same(pilot.mode, other.mode)), None)
            if twin is None:
                pilots.append(pilot)
            elif pilot.mode.log_mass > twin.mode.log_mass + _CLEARLY_BETTER:
                # The two differ in their effects.
                pilots[pilots.index(twin)] = pilot

    explore(own, proposals.of_terms_and_priors())
    explore(for_subsets, proposals.of_subsets(for_subsets.density, _SUBSETS))
    if len(separate_hills(pilots)) > 1:
        # A posterior that has shown a second mode may have a third.
        explore(own, proposals.of_single_sds())
        explore(for_subsets, proposals.of_subsets(for_subsets.density, _MORE_SUBSETS))
    return pilots


def _last(rounds: Iterator[Pilot]) -> Pilot:
    return deque(rounds, maxlen=1).pop()


def _rival(rounds: Iterator[Pilot], known: list[Pilot]) -> Pilot | None:
    """The last, unless they come back to a known mode and are no better, run away from it, or stay hopelessly below it.

    They can run away from a top at which the effects fit some rows exactly.
    """
    pilot, best = None, max(each.mode.log_mass for each in known)
    lowest = best - _HOPELESS - _HOPELESS_PER_COORDINATE * known[0].structure.num_globals
    for following in rounds:
        mode, height = following.mode, following.mode.log_mass
        if any(distance(mode, each.mode) < _BACK and height < each.mode.log_mass + _CLEARLY_BETTER for each in known):
            return None
        if pilot:
            before = pilot.mode.log_mass
            if height < min(before, best) - _HOPELESS or height + ROUNDS * max(height - before, 0) < lowest:
                return None
        pilot = following
    return pilot


@dataclass(frozen=True, eq=False)
class _Ground:
    """Coordinates in which to climb. They suit most modes badly, but they keep the valleys between them."""

    compiled: CompiledDensity
    scales: Geometry
    density: Density
    tilt: Floats | float
    known: list[Floats]

    def promising_tops(self, starts: Iterable[Start], cores: int) -> list[Floats]:
        """The highest first."""
        on_log_scale = self.compiled.structure.num_scales
        found = new_tops(self.density, starts, self.scales, self.known, self.tilt, on_log_scale, cores)
        if not (tops := [top for top, _ in found]):
            return []
        heights = self.density(np.stack(self.known))[0]
        own, lowest = (
            heights[-len(tops) :],
            np.nanmax(heights) - _HOPELESS - _HOPELESS_PER_COORDINATE * self.density.size,
        )
        return [tops[number] for number in np.argsort(-own) if own[number] > lowest]
