"""Products with an upper triangular matrix U, for compiled code.

The rows are taken in strips, so that each load of the vector serves a whole strip. `ends` says where each strip's
entries end, so a part of U that is diagonal costs next to nothing.
"""

from typing import Any

import numpy as np

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.lanes import WIDTH, WORD, Lanes, Total, strides
from torchbayes.numerics.native import Matrix, Vector, Words, emitted, inlined


def strip_ends(upper: Floats) -> Words:
    """For each whole strip of rows, the column after its last entry that is not zero."""
    size = len(upper)
    count = size // WIDTH
    is_used = upper[: count * WIDTH].reshape(count, WIDTH, size).any(axis=1)
    return (is_used * np.arange(1, size + 1)).max(axis=1, initial=0)


@inlined
def multiply(upper: Matrix, ends: Words, vector: Vector, product: Vector) -> None:
    """product = U vector, in as many leading elements as U has rows."""
    size = len(upper)
    for strip in range(len(ends)):
        _strip_times(strip * WIDTH, ends[strip], size, upper, vector, product)
    for row in range(len(ends) * WIDTH, size):
        total = 0.0
        for column in range(row, size):
            total += upper[row, column] * vector[column]
        product[row] = total


@inlined
def multiply_transposed(upper: Matrix, ends: Words, vector: Vector, product: Vector) -> None:
    """product = U' vector, likewise."""
    size = len(upper)
    for column in range(size):
        product[column] = 0.0
    # The two products take turns. Going opposite ways, each starts on what the other has left in the cache.
    for strip in range(len(ends) - 1, -1, -1):
        _add_times_strip(strip * WIDTH, ends[strip], size, upper, vector, product)
    for row in range(len(ends) * WIDTH, size):
        for column in range(row, size):
            product[column] += upper[row, column] * vector[row]


@emitted
def _strip_times(builder: Any, first: Any, end: Any, size: Any, upper: Any, vector: Any, product: Any) -> None:
    rows, vector = _strip(builder, first, size, upper), builder.gep(vector, [first])
    totals = [Total(Lanes.at(builder, vector, WORD(0))) for _ in rows]
    with strides(builder, builder.sub(end, first), WIDTH) as (start, live):
        values = live.load(builder.gep(vector, [start]))
        for row, total in zip(rows, totals, strict=True):
            total.add(live.load(builder.gep(row, [start])) * values)
    for number, total in enumerate(totals):
        builder.store(total.read().sum(), builder.gep(product, [builder.add(first, WORD(number))]))


@emitted
def _add_times_strip(builder: Any, first: Any, end: Any, size: Any, upper: Any, vector: Any, product: Any) -> None:
    rows, (vector, product) = _strip(builder, first, size, upper), (builder.gep(v, [first]) for v in (vector, product))
    weights = [Lanes.repeat(builder, builder.load(builder.gep(vector, [WORD(k)])), WIDTH) for k in range(WIDTH)]
    with strides(builder, builder.sub(end, first), WIDTH) as (start, live):
        place = builder.gep(product, [start])
        terms = [live.load(builder.gep(row, [start])) * weight for row, weight in zip(rows, weights, strict=True)]
        live.store(place, sum(terms[1:], start=terms[0]) + live.load(place))


def _strip(builder: Any, first: Any, size: Any, upper: Any) -> list[Any]:
    """Pointers into the rows from `first` on, at the column `first`."""
    corner = builder.gep(upper, [builder.add(builder.mul(first, size), first)])
    return [builder.gep(corner, [builder.mul(size, WORD(k))]) for k in range(WIDTH)]
