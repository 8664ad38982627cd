"""Records the way from θ's coordinates to all that the kernels need of θ: its log prior, weights and scales.

The arithmetic is that of the blocks and terms themselves, which the Pyro model runs too.
"""

from weakref import WeakKeyDictionary

import numpy as np

from torchbayes.coordinates.global_map import GlobalCoordinates
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.kernels.scale import ScaleFactor
from torchbayes.engines.native.kernels.tape import tape_workspace
from torchbayes.numerics.arrays import Integers
from torchbayes.numerics.native import Packed, zeros
from torchbayes.numerics.tape import Recorder

_TAPES: WeakKeyDictionary[GlobalCoordinates, "ParameterTape"] = WeakKeyDictionary()


class ParameterTape:
    """Attributes ending in `slot` or `slots` say where the tape leaves each result, or are -1 if there is none."""

    def __init__(self, structure: Structure, fixed: dict[int, float] | None = None) -> None:
        """With some coordinates `fixed`, it is the tape of a joint block, which has no use for the prior."""
        sites, recorder = structure.program.sites, Recorder(structure.num_globals)
        points = recorder.inputs
        points[0, list(fixed or ())] = list((fixed or {}).values())
        values, log_prior = structure.coordinates.constrain(points)
        log_prior = sum((block.log_prior(values[block.name]) for block in sites), log_prior) if fixed is None else 0.0
        if structure.stack and fixed is None:
            log_prior = log_prior + structure.stack.log_jacobian(values)
        scales = [group.loadings(values) for group in structure.groups]
        weights = [linear.weights(values) for linear in structure.inputs]
        sds = [block.coefficients.scaled_sds(values) for block in (structure.blocks if fixed is not None else ())]
        if fixed is not None:
            # Those of the scaled terms come last, and the block finds them itself.
            weights = [own[..., : linear.num_unscaled] for own, linear in zip(weights, structure.inputs, strict=True)]
        blocks = [*(sites.recorded_blocks if sites.is_recorded else sites.family_blocks)]
        blocks += [group.df for group in sites.groups if group.df]
        named = [np.ravel(values[block.name]) for block in blocks]
        self.steps, slots = recorder.finish([log_prior, np.concatenate([[], *named]), *scales, *weights, *sds])
        self.log_prior_slot = int(slots[0][0])
        own = np.split(slots[1], np.cumsum([len(each) for each in named], dtype=np.intp))
        self.block_slots = {block.name: at for block, at in zip(blocks, own, strict=False)}
        self.loading_slots = [own.reshape(scale.shape[1:]) for own, scale in zip(slots[2:], scales, strict=False)]
        self.weight_slots, self.sd_slots = slots[2 + len(scales) :][: len(weights)], slots[len(slots) - len(sds) :]

    @classmethod
    def of(cls, structure: Structure) -> "ParameterTape":
        """One tape serves all structures with the same coordinates, whatever their q(u | θ) and their rows."""
        if structure.coordinates not in _TAPES:
            _TAPES[structure.coordinates] = cls(structure)
        return _TAPES[structure.coordinates]

    def slot_of(self, name: str | None) -> int:
        """Of a block of one number."""
        return int(self.block_slots[name][0]) if name else -1

    def workspace(self) -> Packed:
        """One thread's `Tape`."""
        return tape_workspace(self.steps)

    def scale_workspace(self, slots: Integers, tape: Packed, num_full: int = 0) -> Packed:
        """One thread's `ScaleFactor`, for a Λ that lies in these slots."""
        own = np.ascontiguousarray(slots)
        return Packed(ScaleFactor(tape.address, own, num_full, zeros(*own.shape), zeros(*own.shape)))
