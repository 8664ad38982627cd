"""A matrix that is dense in some columns and sparse in the rest, for compiled code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils
from scipy import sparse

from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total, indices_at, prefetch
from torchbayes.numerics.native import Indices, Matrix, Vector, Words, emitted, inlined, zeros
from torchbayes.numerics.vectors import add, dot

# A vectorised dense entry costs about this share of a sparse one.
_DENSE_FILL = 0.125
# Sparse entries are taken in bands of this many rows, whose part of a vector stays in the nearest cache.
_BAND = 4096
# Sparse entries are fetched from memory this many before their use.
_AHEAD = 512


class DenseColumns(NamedTuple):
    columns: Indices
    values: Matrix  # (column, row)


class SparseColumns(NamedTuple):
    """A column's entries in one band are a run. A bundle is `WIDTH` runs side by side, padded to one length."""

    columns: Indices  # Of each run.
    starts: Words  # Of each bundle's entries, and the end of the last.
    rows: Indices
    values: Vector


def split_matrix(
    left: np.ndarray, right: sparse.csc_array, places: np.ndarray | None = None
) -> tuple[DenseColumns, SparseColumns]:
    """The matrix whose columns are those of `left` and then those of `right`. `places` renumbers the sparse rows."""
    counts = np.diff(right.indptr)
    is_dense = counts >= _DENSE_FILL * right.shape[0]
    full = np.flatnonzero(is_dense)
    dense = DenseColumns(
        np.concatenate([np.arange(left.shape[1]), left.shape[1] + full]).astype(np.uint32),
        np.ascontiguousarray(np.vstack([left.T, right[:, full].toarray().T]) if len(full) else left.T),
    )
    is_sparse = np.repeat(~is_dense, counts)
    rows, columns = right.indices[is_sparse], np.repeat(left.shape[1] + np.flatnonzero(~is_dense), counts[~is_dense])
    return dense, _bundle(rows if places is None else places[rows], columns, right.data[is_sparse])


def _bundle(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> SparseColumns:
    """From entries that are sorted by column."""
    if not len(rows):
        return SparseColumns(np.zeros(0, np.uint32), np.zeros(1, np.int64), np.zeros(0, np.uint32), np.zeros(0))
    bands = (rows // _BAND).astype(np.uint16)
    if bands.any():
        order = np.argsort(bands, kind="stable")
        rows, columns, values, bands = rows[order], columns[order], values[order], bands[order]
    firsts = np.flatnonzero(np.concatenate([[True], (columns[1:] != columns[:-1]) | (bands[1:] != bands[:-1])]))
    lengths = np.diff(firsts, append=len(rows))
    # Runs of about the same length need little padding, and the end of their loop is foreseen.
    ranks = np.empty_like(firsts)
    ranks[np.lexsort((lengths, bands[firsts]))] = np.arange(len(firsts))
    run_columns, run_lengths = np.zeros((2, len(firsts) + -len(firsts) % WIDTH), np.uint32)
    run_columns[ranks], run_lengths[ranks] = columns[firsts], lengths
    starts = WIDTH * np.concatenate([[0], np.cumsum(run_lengths.reshape(-1, WIDTH).max(axis=1), dtype=np.int64)])
    at = np.repeat(starts[ranks // WIDTH] + ranks % WIDTH - WIDTH * firsts, lengths) + WIDTH * np.arange(len(rows))
    # The padding adds zero to many rows, since additions to a single one would wait for each other.
    padded_rows, padded_values = np.resize(rows, starts[-1]).astype(np.uint32), zeros(starts[-1])
    padded_rows[at], padded_values[at] = rows, values
    return SparseColumns(run_columns, starts, padded_rows, padded_values)


@inlined
def subtract_dense_product(target: Vector, matrix: DenseColumns, vector: Vector) -> None:
    """target -= M vector"""
    for number in range(len(matrix.columns)):
        add(target, -vector[matrix.columns[number]], matrix.values[number])


@inlined
def subtract_sparse_product(target: Vector, matrix: SparseColumns, vector: Vector) -> None:
    _subtract_products(
        target, vector, len(matrix.starts) - 1, matrix.columns, matrix.starts, matrix.rows, matrix.values
    )


@inlined
def subtract_transposed_dense_product(target: Vector, matrix: DenseColumns, vector: Vector) -> None:
    """target -= M' vector"""
    for number in range(len(matrix.columns)):
        target[matrix.columns[number]] -= dot(matrix.values[number], vector)


@inlined
def subtract_transposed_sparse_product(target: Vector, matrix: SparseColumns, vector: Vector) -> None:
    _subtract_transposed_products(
        target, vector, len(matrix.starts) - 1, matrix.columns, matrix.starts, matrix.rows, matrix.values
    )


@emitted
def _subtract_products(
    builder: Any, target: Any, vector: Any, count: Any, columns: Any, starts: Any, rows: Any, values: Any
) -> None:
    with cgutils.for_range(builder, count) as bundle:
        weights = -Lanes.gather(builder, vector, indices_at(builder, columns, builder.mul(bundle.index, WORD(WIDTH))))
        with _entries(builder, starts, bundle.index, rows, values) as at:
            (weights * Lanes.at(builder, values, at)).add_to(target, indices_at(builder, rows, at))


@emitted
def _subtract_transposed_products(
    builder: Any, target: Any, vector: Any, count: Any, columns: Any, starts: Any, rows: Any, values: Any
) -> None:
    with cgutils.for_range(builder, count) as bundle:
        total = Total(Lanes.repeat(builder, DOUBLE(0), WIDTH))
        with _entries(builder, starts, bundle.index, rows, values) as at:
            total.add(Lanes.at(builder, values, at) * Lanes.gather(builder, vector, indices_at(builder, rows, at)))
        (-total.read()).add_to(target, indices_at(builder, columns, builder.mul(bundle.index, WORD(WIDTH))))


@contextmanager
def _entries(builder: Any, starts: Any, bundle: Any, *streams: Any) -> Iterator[Any]:
    """Write a loop down a bundle. Gives the first entry of each vector."""
    start, stop = (builder.load(builder.gep(starts, [builder.add(bundle, WORD(step))])) for step in (0, 1))
    with cgutils.for_range_slice(builder, start, stop, WORD(WIDTH)) as (at, _):
        for stream in streams:
            prefetch(builder, builder.gep(stream, [builder.add(at, WORD(_AHEAD))]))
        yield at
