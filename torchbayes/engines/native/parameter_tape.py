"""Records the way from θ's coordinates to all that the kernels need of θ: its log prior, weights and scales.

The arithmetic is that of the blocks and terms themselves, which the Pyro model runs too.
"""

from weakref import WeakKeyDictionary

import numpy as np

from torchbayes.coordinates.global_map import GlobalCoordinates
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.kernels.scale import ScaleFactor
from torchbayes.engines.native.kernels.tape import tape_workspace
from torchbayes.numerics.native import Packed, zeros
from torchbayes.numerics.tape import Recorder

_TAPES: WeakKeyDictionary[GlobalCoordinates, "ParameterTape"] = WeakKeyDictionary()


class ParameterTape:
    """Attributes ending in `slot` or `slots` say where the tape leaves each result."""

    def __init__(self, structure: Structure, fixed: dict[int, float] | None = None) -> None:
        """With some coordinates `fixed`, it is the tape of a joint block, which has no use for the prior."""
        sites, recorder = structure.program.sites, Recorder(structure.num_globals)
        points = recorder.inputs
        points[0, list(fixed or ())] = list((fixed or {}).values())
        values, log_prior = structure.coordinates.constrain(points)
        log_prior = sum((block.log_prior(values[block.name]) for block in sites), log_prior) if fixed is None else 0.0
        scales = [group.scale_factor(values) for group in sites.groups]
        weights = [linear.weights(values) for linear in structure.inputs]
        self.steps, slots = recorder.finish([log_prior, values.get("sigma", 0.0), *scales, *weights])
        self.log_prior_slot, self.sigma_slot = int(slots[0][0]), int(slots[1][0]) if "sigma" in values else -1
        self._scale_slots = [own.reshape(scale.shape[1:]) for own, scale in zip(slots[2:], scales, strict=False)]
        self.weight_slots = slots[2 + len(scales) :]

    @classmethod
    def of(cls, structure: Structure) -> "ParameterTape":
        """One tape serves all structures with the same coordinates, whatever their q(u | θ) and their rows."""
        if structure.coordinates not in _TAPES:
            _TAPES[structure.coordinates] = cls(structure)
        return _TAPES[structure.coordinates]

    def workspace(self) -> Packed:
        """One thread's `Tape`."""
        return tape_workspace(self.steps)

    def scale_workspace(self, group_number: int, tape: Packed) -> Packed:
        """One thread's `ScaleFactor`."""
        slots = np.ascontiguousarray(self._scale_slots[group_number])
        return Packed(ScaleFactor(tape.address, slots, zeros(*slots.shape), zeros(*slots.shape)))
