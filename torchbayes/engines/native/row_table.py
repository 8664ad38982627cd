"""The rows of a regression in the order and layout in which the compiled likelihood reads them.

A block of rows is one stretch of memory, so the next can be fetched while this one is computed. Within a block
the rows come in bundles. A bundle has `WIDTH` slots side by side, and each slot is `depth` rows of one level of
the factor with the most levels. Its effects are then read, and their gradients written, once for a slot and not
once for a row, and levels that are near in memory are near in the table.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from torchbayes.coordinates.inputs import Input, columns_of
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.kernels.likelihood import InputRows, Rows, TermRows
from torchbayes.engines.native.kernels.mixing import Mixing
from torchbayes.engines.native.parameter_tape import ParameterTape
from torchbayes.engines.native.recorded_likelihood import RecordedLikelihood
from torchbayes.engines.native.row_kernel import BLOCK, RowForm, row_kernel
from torchbayes.engines.native.sparse_columns import FEWEST_COLUMNS, SplitColumns, split_columns
from torchbayes.families.family import observed
from torchbayes.formula.design import OBSERVED, Design, is_nested
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.lanes import WIDTH
from torchbayes.numerics.native import Indices, Packed, addresses, zeros

_DEPTHS = (32, 16, 8, 4, 2)  # A bundle of each depth divides a block.
_WINDOW, _STEP_IN_WINDOW = 1024, 397  # An odd step visits every place in the window.
# The intercept's basis vector is constant but for the rounding of a QR factorisation, which grows with the rows.
_BASIS_ROUNDING = 1e-12
# An offset that is within this share of a typical residual from the span of the basis needs no column.
_OFFSET_ROUNDING = 1e-11

_TABLES: WeakKeyDictionary[Input, "RowTable"] = WeakKeyDictionary()


def row_table(structure: Structure) -> "RowTable":
    """One table serves all structures with the same inputs, whatever their q(u | θ)."""
    key = structure.inputs[0]
    if key not in _TABLES:
        _TABLES[key] = RowTable(structure)
    return _TABLES[key]


class RowTable:
    def __init__(self, structure: Structure) -> None:
        design, is_recorded = structure.design, structure.program.sites.is_recorded
        self._order = np.argsort([linear.place for linear in structure.inputs], kind="stable")
        inputs = [structure.inputs[number] for number in self._order]
        terms = [term for linear in inputs for _, term in linear.groups]
        leading = max(terms, key=lambda term: len(term.levels)).index if terms else None
        if leading is not None and len({len(term.levels) for term in terms}) > 1:
            leading = _shuffled_nearby(leading)
        kinds, data = ([(np.arange(design.num_rows), 0)], []) if is_recorded else _kernels_and_data(structure, inputs)
        runs = [(rows, depth, kernel) for own, kernel in kinds for rows, depth in _bundle(own, leading) if len(rows)]
        blocks, order, slots = _cut_into_blocks(runs)
        columns = _Columns()

        def input_fields(linear: Input, split: SplitColumns | None) -> tuple[Any, ...]:
            if split:
                offset, centre, common = linear.offset, np.zeros(len(split.dense)), split.common
                dense, places = columns.add(split.dense), split.dense_places
            else:
                (offset, centre), common = _offset_and_centre(linear), np.zeros(0)
                dense, places = columns.add(linear.basis, _BASIS_ROUNDING), np.arange(len(linear.basis))
            return columns.add([offset])[0], dense, places, centre, common, linear.is_uniform

        def exception_fields(split: SplitColumns) -> Iterator[tuple[Integers, bool, Indices]]:
            """A row's exceptions are looked up as its group effects are."""
            for values, places in zip(split.values, split.places, strict=True):
                yield columns.add([values]), False, places[order].astype(np.uint32)

        def member_fields(index: Integers, matrix: Floats) -> tuple[Integers, bool, Indices]:
            is_by_slot = leading is not None and is_nested(leading, index)
            return columns.add(matrix.T), is_by_slot, index[slots if is_by_slot else order].astype(np.uint32)

        # The leading fields of each struct, which all threads share. A column that is not there is not read.
        response_columns = columns.add(data)
        splits = [_split(linear, structure.design) for linear in inputs]
        self._inputs = list(map(input_fields, inputs, splits))
        self._exceptions = [split and list(exception_fields(split)) for split in splits]
        self._terms = [
            [(list(starmap(member_fields, term.members)), linear.mixings.get(number)) for number, term in linear.groups]
            for linear in inputs
        ]
        (ones,) = columns.add([np.ones(1)])
        self._rows = (blocks, columns.cells(order), len(columns.varying), response_columns, ones)
        self._recorded = RecordedLikelihood(structure, order) if is_recorded else None

    def workspace(self, inputs: list[Packed], recording: ParameterTape, tape: Packed) -> Packed:
        """The `Rows` that work on one thread's `InputData`, each of which keeps its stages."""
        inputs = [inputs[number] for number in self._order]
        values, gradients, packed = zeros(len(inputs), BLOCK), zeros(len(inputs), BLOCK), []
        mixings, recorded, stride = [], None, 0
        if self._recorded:
            (recorded, values, gradients), stride = self._recorded.workspace(recording, tape), BLOCK
        for number, linear in enumerate(inputs):
            terms = []
            for (members, mixing), stage in zip(self._terms[number], linear.keep, strict=True):
                read = stage.struct.effects, stage.struct.gradients
                if mixing is not None:
                    mixed = zeros(*read[0].shape), zeros(*read[0].shape)
                    mixings.append(Packed(Mixing(mixing, *read, *mixed)))
                    read = mixed
                terms += [Packed(TermRows(*fields, *read)) for fields in members]
            coefficients = linear.struct.effects, linear.struct.gradients
            if (exceptions := self._exceptions[number]) is not None:
                coefficients = linear.struct.changes, linear.struct.change_gradients
                terms += [Packed(TermRows(*fields, *(each[None] for each in coefficients))) for fields in exceptions]
            own = InputRows._make(
                (*self._inputs[number], addresses(terms), *coefficients, values[number], gradients[number], stride)
            )
            packed.append(Packed(own, keep=terms))
        rows = Rows(*self._rows, addresses(packed), addresses(mixings), recorded.address if recorded else 0)
        return Packed(rows, keep=(packed, mixings, recorded))


def _kernels_and_data(structure: Structure, inputs: list[Input]) -> tuple[list[tuple[Integers, int]], list[Floats]]:
    """The rows of each row kernel with its address, and the columns that the kernels read."""
    family, response = structure.program.family, structure.design.response
    y, bounds = observed(response), family.bounds(response)
    is_censored = np.zeros(len(y), bool) if response.censoring is None else response.censoring != OBSERVED
    lacks_zero = family.has_precise_zero and bounds.start is not None and not bounds.start.any()
    form = RowForm(
        family,
        tuple(linear.is_uniform for linear in inputs),
        tuple(each.parameter for each in structure.design.predictors if not each.is_mean),
        len(structure.design.means),
        has_start=bounds.start is not None and not lacks_zero,
        has_end=bounds.end is not None,
        lacks_zero=lacks_zero,
    )
    kernels = [
        (np.flatnonzero(is_censored == each), row_kernel(replace(form, is_censored=bool(each))).address)
        for each in np.unique(is_censored)
    ]
    data = (response.known, row_weights(response), response.censoring, response.upper, *bounds)
    return kernels, [*(np.zeros(1) if each is None else each for each in data), *np.atleast_2d(y.T)]


class _Columns:
    """Collects the table's columns. Of a constant one, all blocks share a single copy."""

    def __init__(self) -> None:
        self.varying: list[Floats] = []
        self._constants: list[float] = []

    def add(self, columns: Iterable[Floats], tolerance: float = 0.0) -> Integers:
        """Returns their numbers, as `Rows.cells` explains them."""
        numbers = []
        for column in columns:
            low, high = float(column.min()), float(column.max())
            if low == high or high - low <= tolerance * abs(low) < math.inf:
                self._constants.append(column[-1])
                numbers.append(-len(self._constants))
            else:
                numbers.append(len(self.varying))
                self.varying.append(column)
        return np.array(numbers, np.int64)

    def cells(self, order: Integers) -> Floats:
        end = len(order) // BLOCK * len(self.varying)
        cells = zeros(end + len(self._constants), BLOCK)
        for number, column in enumerate(self.varying):
            cells[number : end : len(self.varying)] = column[order].reshape(-1, BLOCK)
        cells[end:].T[:] = self._constants[::-1]
        return cells


def _split(linear: Input, design: Design) -> SplitColumns | None:
    """The orthonormal basis is dense, so sparse columns are taken as they are: basis' γ = X δ."""
    if not linear.terms or len(linear.origin) < FEWEST_COLUMNS:
        return None
    rows = next(each for each in design.predictors if each.parameter == linear.parameter)
    return split_columns(columns_of(linear.terms, rows))


def _offset_and_centre(linear: Input) -> tuple[Floats, Floats]:
    """Write the offset as a column plus basis' centre, with a column of zeros if that loses no digits."""
    centre = linear.rotation @ linear.origin
    if np.abs(linear.offset - centre @ linear.basis).max() <= _OFFSET_ROUNDING * linear.unit:
        return np.zeros(1), centre
    return linear.offset, np.zeros(len(centre))


def _shuffled_nearby(levels: Integers) -> Integers:
    """Renumber the levels within windows that fit in the cache.

    Neighbours often share a level of another factor, and each update of that level's gradient would have to wait
    for the one before.
    """
    return (levels & -_WINDOW) | (levels.astype(np.int64) * _STEP_IN_WINDOW & (_WINDOW - 1))


def _bundle(rows: Integers, levels: Integers | None) -> Iterator[tuple[Integers, int]]:
    """The rows in their new order, in runs of one depth. Each run but the last fills whole blocks."""
    if levels is not None and len(rows) >= BLOCK:
        own = levels[rows].astype(np.int64)
        # One sort of both halves of a word is several times as quick as a stable argsort.
        both = np.sort(own << 32 | rows)
        rows, left = both & (2**32 - 1), np.bincount(own)
        ends = np.cumsum(left)
        for depth in _DEPTHS:
            # Each level gives as many slots as it can, until what remains would not fill a block.
            slot_ends = np.cumsum(left // depth)
            total = slot_ends[-1] - slot_ends[-1] % (BLOCK // depth)
            if total:
                counts = np.minimum(slot_ends, total)
                counts[1:] -= counts[:-1].copy()
                firsts = _ranges(ends - left, counts, depth)
                left -= depth * counts
                yield rows[firsts.reshape(-1, 1, WIDTH) + np.arange(depth)[:, None]].ravel(), depth
        rows = rows[_ranges(ends - left, left, 1)]
    yield rows, 1


def _ranges(starts: Integers, counts: Integers, step: int) -> Integers:
    """`count` numbers from each start, end to end."""
    return np.repeat(starts - step * (np.cumsum(counts) - counts), counts) + step * np.arange(counts.sum())


def _cut_into_blocks(runs: list[tuple[Integers, int, int]]) -> tuple[Integers, Integers, Integers]:
    """`Rows.blocks`, every block's rows, and the first row of every slot. Short blocks are padded with row 0."""
    blocks, order, slots, num_slots = [], [], [], 0
    for rows, depth, kernel in runs:
        blocks += [
            (kernel, min(BLOCK, len(rows) - start), depth, num_slots + start // depth)
            for start in range(0, len(rows), BLOCK)
        ]
        order.append(np.concatenate([rows, np.zeros(-len(rows) % BLOCK, rows.dtype)]))
        slots.append(order[-1].reshape(-1, depth, WIDTH)[:, 0].ravel())
        num_slots += len(slots[-1])
    return np.array(blocks, np.int64), np.concatenate(order), np.concatenate(slots)
