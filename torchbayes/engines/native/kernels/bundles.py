"""Vector loops over one block of rows, which are laid out as `native.row_table` describes.

They work on whole vectors, so every array must reach to the next multiple of `WIDTH` rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import cgutils

from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total, indices_at
from torchbayes.numerics.native import emitted

BLOCK = 256  # Rows.


@emitted
def add_effects(builder: Any, count: Any, depth: Any, values: Any, column: Any, effects: Any, levels: Any) -> None:
    """values[row] += column[row] × effects[level of the row's slot]"""
    with _bundles(builder, count, depth, levels) as (start, slots):
        effect = Lanes.gather(builder, effects, slots)
        with _layers(builder, start, depth) as row:
            (Lanes.at(builder, values, row) + effect * Lanes.at(builder, column, row)).write(values, row)


@emitted
def add_gradients(builder: Any, count: Any, depth: Any, gradients: Any, column: Any, totals: Any, levels: Any) -> None:
    """totals[level of the row's slot] += column[row] × gradients[row]"""
    with _bundles(builder, count, depth, levels) as (start, slots):
        total = Total(Lanes.repeat(builder, DOUBLE(0), WIDTH))
        with _layers(builder, start, depth) as row:
            total.add(Lanes.at(builder, gradients, row) * Lanes.at(builder, column, row))
        total.read().add_to(totals, slots)


@contextmanager
def _bundles(builder: Any, count: Any, depth: Any, levels: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Write a loop over the bundles. Gives the first row of each, and the levels of its slots."""
    with cgutils.for_range_slice(builder, WORD(0), count, builder.mul(depth, WORD(WIDTH))) as (start, number):
        yield start, indices_at(builder, levels, builder.mul(number, WORD(WIDTH)))


@contextmanager
def _layers(builder: Any, start: Any, depth: Any) -> Iterator[Any]:
    """Write a loop down a bundle. Gives the first row of each vector."""
    with cgutils.for_range(builder, depth) as loop:
        yield builder.add(start, builder.mul(loop.index, WORD(WIDTH)))
