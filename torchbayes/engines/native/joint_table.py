"""The joint blocks of a structure, as `kernels.joint` reads them."""

import numpy as np

from torchbayes.coordinates.joint import JointBlock
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.kernels.joint import Block, Joint, Term
from torchbayes.engines.native.parameter_tape import ParameterTape
from torchbayes.numerics.arrays import Integers
from torchbayes.numerics.lanes import WIDTH
from torchbayes.numerics.native import Packed, addresses, zeros


class JointTable:
    def __init__(self, structure: Structure) -> None:
        owns = [block.coefficients for block in structure.blocks]
        fixed = {int(at): float(centre) for own in owns for at, centre in zip(own.positions, own.centre, strict=True)}
        self._structure, self._recording = structure, ParameterTape(structure, fixed)

    def workspace(self, density: int, regression: Packed) -> Packed:
        """One thread's `Joint`, around the regression's C function and that thread's `RegressionData`."""
        structure, tape = self._structure, self._recording.workspace()
        slots = dict(zip((linear.parameter for linear in structure.inputs), self._recording.weight_slots, strict=True))
        blocks = [
            _pack_block(block, self._recording, tape, slots[block.coefficients.linear.parameter], sd_slots)
            for block, sd_slots in zip(structure.blocks, self._recording.sd_slots, strict=True)
        ]
        joint = Joint(density, regression.address, tape.address, addresses(blocks), zeros(structure.num_sampled))
        return Packed(joint, keep=(regression, tape, blocks))


def _pack_block(
    block: JointBlock, recording: ParameterTape, tape: Packed, slots: Integers, sd_slots: Integers
) -> Packed:
    own, size = block.coefficients, len(block.shift)
    num_effects, first_free = size - len(own.all_positions), size - len(own.positions)
    coordinates, terms = np.concatenate([np.full(num_effects, -1), own.all_positions]), []
    for each in block.terms:
        if each.coordinate >= 0:
            rows = (each.rows + np.arange(each.size)[:, None]).ravel()
            coordinates[rows] = each.coordinate + np.arange(len(rows))
        loadings = recording.loading_slots[each.term]
        scale = recording.scale_workspace(loadings[:, -len(loadings) :], tape)
        scratch = zeros(each.size, each.size), zeros(each.size, each.size)
        terms.append(Packed(Term(scale.address, each.rows, each.coordinate, *scratch), keep=scale))

    lefts, rights = block.firsts & -WIDTH, (np.arange(size) | (WIDTH - 1)) + 1
    columns, padding = np.arange(rights[-1]), (0, rights[-1] - size)
    is_stored = (columns >= lefts[:, None]) & (columns < rights[:, None])
    gram = np.pad(np.tril(block.gram), ((0, 0), padding))[is_stored]
    band = zeros(max((each.size for each in block.terms), default=1), len(columns))
    band[0, first_free:size] = own.precision
    packed = Block(
        tape.address,
        recording.slot_of(own.linear.sigma),
        addresses(terms),
        block.firsts,
        lefts,
        np.concatenate([[0], np.cumsum(rights - lefts)]),
        (np.flatnonzero(lefts).max(initial=-1) | (WIDTH - 1)) + 1,
        gram,
        np.pad(block.shift, padding),
        coordinates,
        slots[own.given],
        own.given_centre,
        np.ascontiguousarray(np.pad(block.coupling.T, ((0, 0), padding))),
        sd_slots,
        own.centre,
        np.ascontiguousarray(own.basis),
        np.pad(own.gradient, (first_free, padding[1])),
        band,
        zeros(*band.shape),
        zeros(len(gram)),
        **{name: zeros(len(columns)) for name in ("score", "w", "y", "g", "y_gradient")},
        scratch=zeros(3, len(columns)),
        strip=zeros(2, len(columns), WIDTH),
    )
    return Packed(packed, keep=terms)
