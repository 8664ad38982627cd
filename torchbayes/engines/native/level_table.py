"""The levels of one stage, in the tiles that `kernels.stage` works through."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import sparse

from torchbayes.coordinates.conditional import Stage
from torchbayes.engines.native.kernels.level_weights import WeightsData
from torchbayes.engines.native.kernels.matrices import DenseColumns, split_matrix
from torchbayes.engines.native.kernels.stage import Tile
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.lanes import WIDTH
from torchbayes.numerics.native import Packed, addresses, zeros

TILE = 512
# A loop over fewer levels than a few vectors hold costs little more than its start.
_LEVELS_WORTH_MERGING = 4 * WIDTH
# Precisions that agree in this many bits differ only by the order in which their rows were added.
_BITS = 46


class LevelTable:
    def __init__(self, stage: Stage, columns: Integers, offsets: Sequence[int], *, merges: bool) -> None:
        """`columns` say where the γ and u that it is coupled to lie, and `offsets` where each predictor's begin.
        `merges` is for a stage that is integrated out, where no level's own effects are wanted."""
        repeats = np.zeros(0)
        if merges and not stage.coupling.shape[1] and stage.shape[1] >= _LEVELS_WORTH_MERGING:
            stage, repeats = merge_levels(stage)
        self.is_merged = len(repeats) > 0
        self._size, num_levels = stage.shape
        self._tiles = [slice(start, min(start + TILE, num_levels)) for start in range(0, num_levels, TILE)]
        # The effects of one tile lie together in the shift, the score and the rows of the coupling.
        numbers = np.arange(len(stage.shift)).reshape(stage.shape)
        order = np.concatenate([numbers[:, tile].ravel() for tile in self._tiles])
        places = np.empty(len(order), np.uint32)
        places[order] = numbers.ravel()
        self._shift = stage.shift[order]
        dense, self._sparse = split_matrix(stage.fixed_coupling, stage.coupling, places)
        for read in (dense.columns, self._sparse.columns):
            read[:] = columns[read]
        self._weights = None
        if weights := stage.weights:
            self._weights = weights.shift, *split_matrix(weights.fixed_coupling, weights.coupling)
            for matrix in self._weights[1:]:
                matrix.columns[:] += offsets[weights.predictor]

        coupling = dense.values.reshape(len(dense.columns), *stage.shape)
        parts = [whole[..., tile] for tile in self._tiles for whole in (stage.precision, coupling)]
        copies = _side_by_side([part.shape for part in parts])
        for copy, part in zip(copies, parts, strict=True):
            copy[:] = part
        self._tile_fields = []
        for tile, precision, own in zip(self._tiles, copies[::2], copies[1::2], strict=True):
            by_column = own.reshape(len(own), self._size * own.shape[2])
            self._tile_fields.append((tile.start, precision, DenseColumns(dense.columns, by_column), repeats[tile]))

    def workspace(self) -> tuple[dict[str, Any], list[Packed]]:
        """One thread's fields of `StageData` that concern the levels, and the structs that they point to."""
        size, score, tiles = self._size, zeros(len(self._shift)), []
        counts = [tile.stop - tile.start for tile in self._tiles]
        # Weighted, factor, w, y and v; then the gradients of M, y and s; the pull and the prior mean.
        # Tiles of one length share them.
        shapes = [(size, size), (size, size), (size,), (size,), (size,), (size, size), (size,), (size,), (2,), (size,)]
        scratch = {count: _side_by_side([(*shape, count) for shape in shapes]) for count in set(counts)}
        for tile, count, fields in zip(self._tiles, counts, self._tile_fields, strict=True):
            part = score[size * tile.start : size * tile.stop]
            precision = zeros(size, size, count) if self._weights else fields[1]
            tiles.append(Packed(Tile(*fields, precision, part, part.reshape(size, count), *scratch[count])))
        found = {"shift": self._shift, "coupling": self._sparse, "tiles": addresses(tiles), "score": score}
        if not self._weights:
            return found | {"level_weights": 0}, tiles
        weights = Packed(WeightsData(*self._weights, *zeros(2, sum(counts))))
        return found | {"level_weights": weights.address}, [*tiles, weights]


def _side_by_side(shapes: Sequence[tuple[int, ...]]) -> list[Floats]:
    """Arrays of zeros in one stretch of memory, which the processor can fetch ahead of their use."""
    starts = [0, *accumulate(-(-math.prod(shape) // WIDTH) * WIDTH for shape in shapes)]
    memory = zeros(starts.pop())
    return [memory[at : at + math.prod(shape)].reshape(shape) for at, shape in zip(starts, shapes, strict=True)]


def merge_levels(stage: Stage) -> tuple[Stage, Floats]:
    """A stage with fewer levels and the same integral, and how many more times its first log |L| count.

    Level j adds |w_j|²/2 - log |L_j|. Among levels with the same precision, L is the same, and w_j is the same
    linear function of d_j, the level's shift and coupling to γ. So Σ |w_j|² depends only on Σ d_j d_j' = D'D = R'R,
    and the rows of R, from a QR factorisation of D, can stand in for the rows of D.
    """
    size, num_levels = stage.shape
    entries = np.column_stack([stage.shift, stage.fixed_coupling]).reshape(size, num_levels, -1)
    width = size * entries.shape[2]
    classes = _alike(stage.precision, more_than=width)
    if not classes:
        return stage, np.zeros(0)
    by_level = entries.transpose(1, 0, 2).reshape(num_levels, width)
    roots = np.stack([np.linalg.qr(by_level[members], mode="r") for members in classes], axis=1)
    is_alone = np.ones(num_levels, bool)
    is_alone[np.concatenate(classes)] = False
    levels = np.concatenate([np.tile([members[0] for members in classes], width), np.flatnonzero(is_alone)])
    rows = np.vstack([roots.reshape(-1, width), by_level[is_alone]]).reshape(len(levels), size, -1)
    merged = rows.transpose(1, 0, 2).reshape(size * len(levels), -1)
    no_coupling = sparse.csc_array((len(merged), 0))
    fewer = Stage(stage.term, stage.start, stage.precision[..., levels], merged[:, 0], merged[:, 1:], no_coupling)
    return fewer, np.array([len(members) - width for members in classes], float)


def _alike(precision: Floats, *, more_than: int) -> list[Integers]:
    """The classes of levels that have the same precision, if they have more than so many members."""
    roots = np.sqrt(np.diagonal(precision).T)
    first, second = np.tril_indices(len(precision))
    # Each entry is rounded at the scale of its row and column, since one that should be zero is all rounding.
    exponents = np.frexp(roots[first] * roots[second])[1] - _BITS
    keys = np.ldexp(np.rint(np.ldexp(precision[first, second], -exponents)), exponents)
    order = np.lexsort(keys)
    edges = np.flatnonzero(np.concatenate([[True], np.diff(keys[:, order]).any(axis=0), [True]]))
    return [order[edges[at] : edges[at + 1]] for at in np.flatnonzero(np.diff(edges) > more_than)]
