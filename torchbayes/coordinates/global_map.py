"""The map from unconstrained coordinates to the global parameters θ, in portable arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from torchbayes.coordinates.cavities import Cavities
from torchbayes.coordinates.correlations import CorrelationMap
from torchbayes.coordinates.knees import Knees
from torchbayes.coordinates.triangles import Triangle
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, log
from torchbayes.parameters import Block, Values


@dataclass(frozen=True)
class Shear:
    """intercept = its coordinate + log(typical - shift), which follows the narrow, curved ridge between the two."""

    intercept: str  # The names of two blocks.
    shift: str
    typical: float


@dataclass(frozen=True, eq=False)
class GlobalCoordinates:
    """Each block's own coordinates, but where others bring the posterior closer to a normal one."""

    blocks: tuple[Block, ...]
    triangles: tuple[Triangle, ...] = ()
    knees: Mapping[str, Knees] = field(default_factory=dict)  # By the name of an sd.
    correlations: Mapping[str, CorrelationMap] = field(default_factory=dict)  # By the name of the block.
    shear: Shear | None = None
    cavities: tuple[Cavities, ...] = ()
    # The last so many coordinates are long runs that hardly depend on the rest. As with group effects, the pilot
    # measures no curvature in them.
    num_diagonal: int = 0

    @cached_property
    def positions(self) -> dict[str, Integers]:
        """Where each block's coordinates lie, by its name."""
        ends = np.cumsum([block.size for block in self.blocks])
        return {block.name: np.arange(end - block.size, end) for block, end in zip(self.blocks, ends, strict=True)}

    @cached_property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def constrain(self, points: Value) -> tuple[dict[str, Value], Value]:
        """Each block's value, and the log Jacobian, which may be a plain zero. Later coordinates are ignored."""
        values: dict[str, Value] = {}
        points, terms, start = points[..., : self.size], [], 0
        for triangle in self.triangles:
            points, log_jacobian = triangle.to_plain(points)
            terms.append(log_jacobian)
        for block in self.blocks:
            own = points[..., start : (start := start + block.size)]
            if correlations := self.correlations.get(block.name):
                values[block.name], log_jacobian = correlations.constrain(own, values)
            else:
                values[block.name], log_jacobian = self.knees.get(block.name, block).constrain(own)
            terms.append(log_jacobian)
        if shear := self.shear:
            values[shear.intercept] = values[shear.intercept] + log(shear.typical - values[shear.shift])
        for cavities in self.cavities:
            values[cavities.term.standard.name], log_jacobian = cavities.place(values)
            terms.append(log_jacobian)
        varying = [term for term in terms if type(term) is not float]
        return values, sum(varying[1:], varying[0]) if varying else 0.0

    def unconstrain(self, values: Values) -> Floats:
        """From arrays, or tensors on the CPU, with any leading shapes that broadcast. NaN outside the bounds."""
        arrays = {block.name: np.asarray(values[block.name], float) for block in self.blocks}
        with np.errstate(all="ignore"):
            arrays |= {cavities.term.standard.name: cavities.whiten(arrays) for cavities in self.cavities}
            if shear := self.shear:
                arrays[shear.intercept] = arrays[shear.intercept] - np.log(shear.typical - arrays[shear.shift])
            pieces = [self._unconstrain_block(block, arrays) for block in self.blocks]
            points = np.empty((*np.broadcast_shapes(*{piece.shape[:-1] for piece in pieces}), self.size))
            for at, piece in zip(self.positions.values(), pieces, strict=True):
                points[..., slice(at[0], at[-1] + 1) if len(at) else at] = piece
            for triangle in self.triangles:
                triangle.from_plain(points)
        return points

    def _unconstrain_block(self, block: Block, values: Values) -> Floats:
        if correlations := self.correlations.get(block.name):
            return correlations.unconstrain(values)
        return self.knees.get(block.name, block).unconstrain(values[block.name])
