"""The estimates of `summary.estimates` for many rows of many draws, without sorting all the draws.

A small sorted sample gives each row two cuts that almost surely lie inside its interval. One compiled pass then takes
the moments, and copies out the draws beyond the cuts. Only those are sorted.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.native import Matrix, Packed, WordMatrix, c_function, load
from torchbayes.results.summary import estimates

# An odd stride, since successive draws of NUTS can alternate.
_STRIDE = 25
_BITS = 64
_MARGIN = 3.0  # In sds of the number of sampled draws that lie in a tail.


class _Rows(NamedTuple):
    draws: Matrix  # (row, draw)
    marks: Matrix  # (row, 3): the lower cut, the origin of the moments, and the upper cut.
    sums: Matrix  # (row, 2): of the distances from the origin, and of their squares.
    tails: Matrix  # (row, room): the draws beyond the cuts.
    counts: WordMatrix  # (row, 2): how many lie at or below the lower cut, and at or above the upper one.


def quick_estimates(draws: Floats, prob: float) -> Floats:
    """From (..., draw) to (..., 4). A row whose cuts fail, or that is not finite, is sorted whole."""
    count = draws.shape[-1]
    flat = np.ascontiguousarray(draws, float).reshape(-1, count)
    sample = np.sort(flat[:, ::_STRIDE])
    place, share = divmod((count - 1) * (1 - prob) / 2, 1)
    rank, expected = int(place), (place + 2) / _STRIDE
    cut = math.ceil(expected + _MARGIN * math.sqrt(expected))
    if 4 * cut > sample.shape[1]:
        return estimates(draws, prob)
    marks = np.ascontiguousarray(sample[:, [cut, sample.shape[1] // 2, -1 - cut]])
    tails = np.empty((len(flat), 4 * cut * _STRIDE))
    rows = _Rows(flat, marks, np.empty((len(flat), 2)), tails, np.empty((len(flat), 2), np.int64))
    packed = Packed(rows)
    _kernel().ctypes(packed.address)
    total = rows.counts.sum(axis=1)
    is_good = (rows.counts.min(axis=1) > rank + 1) & (total < tails.shape[1]) & (marks[:, 0] < marks[:, 2])
    is_good &= np.isfinite(rows.sums[:, 1])
    tails[:, : total[is_good].max(initial=0)].sort()
    last = np.where(is_good, total - 1 - rank, 1)[:, None]
    with np.errstate(all="ignore"):
        lower, upper = tails[:, rank : rank + 2], np.take_along_axis(tails, last - [0, 1], axis=1)
        mean = rows.sums[:, 0] / count
        sd = np.sqrt((rows.sums[:, 1] - count * mean * mean) / (count - 1))
        bounds = (each[:, 0] + share * (each[:, 1] - each[:, 0]) for each in (lower, upper))
        table = np.column_stack([marks[:, 1] + mean, sd, *bounds])
    if not is_good.all():
        table[~is_good] = estimates(flat[~is_good], prob)
    return table.reshape(*draws.shape[:-1], 4)


@cache
def _kernel() -> Any:
    def summaries_of_rows(address: int) -> None:
        rows = load(_Rows, address)
        for row in range(len(rows.draws)):
            draws, tails = rows.draws[row], rows.tails[row]
            low, origin, high = rows.marks[row, 0], rows.marks[row, 1], rows.marks[row, 2]
            total, squares = 0.0, 0.0
            for draw in range(len(draws)):
                total += draws[draw] - origin
                squares += (draws[draw] - origin) * (draws[draw] - origin)
            # A branch for each draw could not be predicted, so a word's bits first say which are kept.
            kept, below = np.uint64(0), 0
            for run in range((len(draws) + _BITS - 1) // _BITS):
                some, bits = draws[run * _BITS : (run + 1) * _BITS], np.int64(0)
                for draw in range(len(some)):
                    bits |= np.int64((some[draw] <= low) | (some[draw] >= high)) << draw
                while bits and kept < len(tails):
                    tails[kept] = some[np.uint64(trailing_zeros(bits))]  # type: ignore[call-arg]
                    kept, bits = kept + np.uint64(1), bits & (bits - 1)
            for place in range(len(tails)):
                tails[place] = tails[place] if place < kept else np.inf
                below += tails[place] <= low
            rows.sums[row, 0], rows.sums[row, 1] = total, squares
            rows.counts[row, 0], rows.counts[row, 1] = below, np.int64(kept) - below

    return c_function(summaries_of_rows, types.void(types.int64))
