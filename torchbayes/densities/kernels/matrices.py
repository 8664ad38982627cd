"""A matrix that is dense in some columns and sparse in the rest, for compiled code."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from torchbayes.numerics.native import Indices, Matrix, Vector, inlined
from torchbayes.numerics.vectors import add, dot

# A vectorised dense entry costs about this share of a sparse one.
_DENSE_FILL = 0.125


class DenseColumns(NamedTuple):
    columns: Indices
    values: Matrix  # (column, row)


class SparseColumns(NamedTuple):
    columns: Indices
    starts: Indices
    rows: Indices
    values: Vector


def split_matrix(left: np.ndarray, right: sparse.csc_array) -> tuple[DenseColumns, SparseColumns]:
    """The matrix whose columns are those of `left` and then those of `right`."""
    is_dense = np.diff(right.indptr) >= _DENSE_FILL * right.shape[0]
    full, thin = np.flatnonzero(is_dense), np.flatnonzero(~is_dense)
    rest = right[:, thin] if len(full) else right
    dense = DenseColumns(
        np.concatenate([np.arange(left.shape[1]), left.shape[1] + full]).astype(np.uint32),
        np.ascontiguousarray(np.vstack([left.T, right[:, full].toarray().T]) if len(full) else left.T),
    )
    columns, starts, rows = (each.astype(np.uint32) for each in (left.shape[1] + thin, rest.indptr, rest.indices))
    return dense, SparseColumns(columns, starts, rows, rest.data.astype(float))


@inlined
def subtract_dense_product(target: Vector, matrix: DenseColumns, vector: Vector) -> None:
    """target -= M vector"""
    for number in range(len(matrix.columns)):
        add(target, -vector[matrix.columns[number]], matrix.values[number])


@inlined
def subtract_sparse_product(target: Vector, matrix: SparseColumns, vector: Vector) -> None:
    for number in range(len(matrix.columns)):
        weight = vector[matrix.columns[number]]
        for entry in range(matrix.starts[number], matrix.starts[number + 1]):
            target[matrix.rows[entry]] -= weight * matrix.values[entry]


@inlined
def subtract_transposed_dense_product(target: Vector, matrix: DenseColumns, vector: Vector) -> None:
    """target -= M' vector"""
    for number in range(len(matrix.columns)):
        target[matrix.columns[number]] -= dot(matrix.values[number], vector)


@inlined
def subtract_transposed_sparse_product(target: Vector, matrix: SparseColumns, vector: Vector) -> None:
    for number in range(len(matrix.columns)):
        total = 0.0
        for entry in range(matrix.starts[number], matrix.starts[number + 1]):
            total += matrix.values[entry] * vector[matrix.rows[entry]]
        target[matrix.columns[number]] -= total
