"""The mean of log(1 - θ x) for many tails x and a grid of θ each, which is most of the work of Pareto smoothing.

Compiled code takes one logarithm for the product of a run of factors.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.native import Matrix, Packed, Words, c_function, load

_WORTH_COMPILING = 500_000  # Logarithms.
_RUN = 64


class _Tails(NamedTuple):
    grid: Matrix  # (row, θ)
    excess: Matrix  # (row, place): zeros, and then the tail.
    lengths: Words
    sums: Matrix  # (row, θ)


def mean_logs(grid: Floats, excess: Floats, lengths: Integers) -> Floats:
    """(row, θ). Each row of `excess` ends in a tail of its length, and has zeros before that."""
    sums = np.full(grid.shape, np.nan)
    if grid.size * excess.shape[1] >= _WORTH_COMPILING:
        packed = Packed(
            _Tails(np.ascontiguousarray(grid), np.ascontiguousarray(excess), lengths.astype(np.int64), sums)
        )
        _kernel().ctypes(packed.address)
    is_left = ~np.isfinite(sums).all(axis=1)  # The products of a very heavy tail overflow.
    sums[is_left] = np.log1p(-grid[is_left, :, None] * excess[is_left, None, :]).sum(axis=-1)
    return sums / lengths[:, None]


@cache
def _kernel() -> Any:
    def pareto_profiles(address: int) -> None:
        tails = load(_Tails, address)
        end = tails.excess.shape[1]
        for row in range(len(tails.grid)):
            for column in range(tails.grid.shape[1]):
                theta, total = tails.grid[row, column], 0.0
                for stop in range(end, end - tails.lengths[row], -_RUN):
                    run, product = tails.excess[row, max(stop - _RUN, 0) : stop], 1.0
                    for place in range(len(run)):
                        product *= 1 - theta * run[place]
                    total += math.log(product)
                tails.sums[row, column] = total

    return c_function(pareto_profiles, types.void(types.int64))
