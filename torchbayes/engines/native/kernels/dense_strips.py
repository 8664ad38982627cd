"""The bordering of `joint`, for `WIDTH` new rows at once, where the rows of K are dense.

Each new row has a lane. So no sum runs across lanes, and each vector that is loaded serves a whole strip of K's rows.
"""

from typing import Any

from numba.core import cgutils

from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total
from torchbayes.numerics.native import emitted


@emitted
def border_strip(builder: Any, first: Any, end: Any, starts: Any, inverse: Any, entries: Any, sums: Any) -> None:
    """Over these rows of K: l = K entries, and sums = l' K. Both are (column, lane), and l' l goes after the sums."""
    zero, width = Lanes.repeat(builder, DOUBLE(0), WIDTH), WORD(WIDTH)

    def entry(row: Any, column: Any) -> Lanes:
        return Lanes.repeat(builder, builder.load(builder.gep(row, [column])), WIDTH)

    with cgutils.for_range(builder, end) as loop:
        zero.write(sums, builder.mul(loop.index, width))
    squares = Total(zero)
    with cgutils.for_range_slice(builder, first, end, width) as (top, _):
        numbers = (builder.add(top, WORD(k)) for k in range(WIDTH))
        rows = [builder.gep(inverse, [builder.load(builder.gep(starts, [number]))]) for number in numbers]
        length, products = builder.add(top, width), [Total(zero) for _ in rows]
        with cgutils.for_range(builder, length) as loop:
            column = Lanes.at(builder, entries, builder.mul(loop.index, width))
            for row, product in zip(rows, products, strict=True):
                product.add(entry(row, loop.index) * column)
        lowers = [product.read() for product in products]
        for lower in lowers:
            squares.add(lower * lower)
        with cgutils.for_range(builder, length) as loop:
            at = builder.mul(loop.index, width)
            terms = (entry(row, loop.index) * lower for row, lower in zip(rows, lowers, strict=True))
            sum(terms, start=Lanes.at(builder, sums, at)).write(sums, at)
    squares.read().write(sums, builder.mul(end, width))
