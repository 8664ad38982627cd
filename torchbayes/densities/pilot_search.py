"""The search for a regression's modes, with a pilot fit at each."""

import numpy as np
import torch

from torchbayes.densities.density import Geometry
from torchbayes.densities.pilot import Approximator, Pilot, objective, settle
from torchbayes.densities.proposals import Proposals
from torchbayes.densities.search import is_same, may_matter, new_tops
from torchbayes.densities.start import first_guess
from torchbayes.densities.straightening import straighten
from torchbayes.program import Program
from torchbayes.structure.coordinates import GlobalCoordinates
from torchbayes.structure.inputs import build_inputs
from torchbayes.structure.merging import merge_rows
from torchbayes.structure.model import Structure
from torchbayes.structure.triangles import find_triangles

_MOST_PILOTS = 16
# A top gets no pilot if it is lower than the best by more than this, and so much for each coordinate.
_HOPELESS, _HOPELESS_PER_COORDINATE = 30.0, 3.0


def run_pilots(program: Program) -> list[Pilot]:
    """One for each mode that may matter, the main one first. They share their coordinates for θ."""
    design = merge_rows(program.design, program.family)
    inputs = build_inputs(program, design)
    bare = Structure(program, design, inputs, (None,) * len(inputs), triangles=find_triangles(program))
    approximator = Approximator(bare)
    pilots = _search(approximator, settle(approximator, first_guess(bare)))
    pilots.sort(key=lambda pilot: -pilot.mode.log_mass)
    return straighten([pilot for pilot in pilots if pilot is pilots[0] or may_matter(pilot.mode, pilots[0].mode)])


def _search(approximator: Approximator, first: Pilot) -> list[Pilot]:
    """The climbs are all in the first pilot's coordinates. They suit other modes badly, but they keep the valleys."""
    structure, scales, pilots = first.structure, first.geometry, [first]
    density, tilt = objective(first.density, scales.centre)
    coordinates, count = GlobalCoordinates(structure), structure.num_globals
    at_mode = coordinates.vector(coordinates.constrain(torch.tensor(scales.centre[:count]))[0]).numpy()
    proposals, known = Proposals(structure, density), [scales.centre]

    for starts in (proposals.first(at_mode), proposals.more()):
        tops = [top for top, _ in new_tops(density, starts, scales, known, tilt)]
        heights = density(np.stack(known))[0]
        lowest = np.nanmax(heights) - _HOPELESS - _HOPELESS_PER_COORDINATE * density.size
        for height, top in sorted(zip(heights[len(known) - len(tops) :], tops, strict=True), key=lambda pair: -pair[0]):
            if height > lowest and len(pilots) < _MOST_PILOTS:
                effects = first.effects_at(top)
                pilot = settle(
                    approximator, Geometry(top[:count], scales.dense_scale, np.zeros(0)), (structure, effects)
                )
                if not any(is_same(pilot.mode, other.mode) for other in pilots):
                    pilots.append(pilot)
        if len(pilots) == 1:
            break
    return pilots
