"""A likelihood that no row kernel covers, run natively from a record of the Pyro model's own arithmetic.

Several responses, non-linear formulas, series and noisy predictors are thus each written once, on tensors. The record
is a function of the linear predictors and a few blocks, so all that surrounds it stays as in any other regression.
"""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from torchbayes.coordinates.structure import Structure
from torchbayes.engines.graph.density import GraphDensity
from torchbayes.engines.native.kernels.likelihood import Recorded
from torchbayes.engines.native.parameter_tape import ParameterTape
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.native import Packed, zeros

_NEAR = 0.01  # How far from the rough fit the record is made and checked, in units of a residual.


class RecordedLikelihood:
    """Its point is each input's rows, in the order and with the padding of the row table, and then the blocks."""

    def __init__(self, structure: Structure, order: Integers) -> None:
        program, num_rows = structure.program, structure.design.num_rows
        design = structure.design.take(order[:num_rows])
        equations = program.equations(design.without_groups())
        self._blocks, self._shape = program.sites.recorded_blocks, (len(structure.inputs), len(order))
        ends = list(accumulate((math.prod(block.shape) for block in self._blocks), initial=math.prod(self._shape)))
        offsets = {rows.parameter: torch.tensor(rows.offset) for rows in design.predictors}

        def log_likelihood(point: Tensor) -> tuple[Tensor, Tensor]:
            sizes = [*[num_rows, len(order) - num_rows] * len(structure.inputs), *np.diff(ends)]
            pieces = point.split(sizes)
            etas = offsets | {
                str(each.parameter): own for each, own in zip(structure.inputs, pieces[::2], strict=False)
            }
            own = pieces[2 * len(structure.inputs) :]
            values = {block.name: each.reshape(block.shape) for block, each in zip(self._blocks, own, strict=True)}
            return equations.log_likelihood(values, etas).sum(), point[:0]

        def valid(noise: Tensor) -> Tensor:
            lines = noise[: ends[0]].reshape(self._shape)
            near = [
                torch.tensor(each.offset[order]) + _NEAR * each.unit * line
                for each, line in zip(structure.inputs, lines, strict=True)
            ]
            own = (
                block.constrain(0.3 * noise[at : at + block.size])[0]
                for block, at in zip(self._blocks, ends, strict=False)
            )
            return torch.cat([*near, *(each.flatten() for each in own)])

        self._graph = GraphDensity(log_likelihood, ends[-1], valid)

    def workspace(self, recording: ParameterTape, tape: Packed) -> tuple[Packed, Floats, Floats]:
        """One thread's `Recorded`, and the values and gradients of the inputs within it, as (input, row)."""
        slots = np.concatenate([np.zeros(0, np.intp), *(recording.block_slots[block.name] for block in self._blocks)])
        point, gradient, memory = zeros(self._graph.size), zeros(self._graph.size), self._graph.workspace()
        packed = Packed(
            Recorded(self._graph.address, memory.address, tape.address, slots, point, gradient), keep=memory
        )
        return packed, *(each[: math.prod(self._shape)].reshape(self._shape) for each in (point, gradient))  # type: ignore[return-value]
