"""A matrix that is dense in some columns and sparse in the rest, for compiled code."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from torchbayes.numerics.native import Indices, Matrix, Vector, compiled
from torchbayes.numerics.vectors import add, dot

# A vectorised dense entry costs about this share of a sparse one.
_DENSE_FILL = 0.125


class SplitMatrix(NamedTuple):
    dense_columns: Indices
    dense: Matrix  # (column, row)
    sparse_columns: Indices
    starts: Indices  # Compressed by column.
    rows: Indices
    values: Vector


def split_matrix(left: np.ndarray, right: sparse.csc_array) -> SplitMatrix:
    """The matrix whose columns are those of `left` and then those of `right`."""
    is_dense = np.diff(right.indptr) >= _DENSE_FILL * right.shape[0]
    full, thin = np.flatnonzero(is_dense), np.flatnonzero(~is_dense)
    rest = right[:, thin]
    return SplitMatrix(
        np.concatenate([np.arange(left.shape[1]), left.shape[1] + full]).astype(np.uint32),
        np.ascontiguousarray(np.vstack([left.T, right[:, full].toarray().T])),
        (left.shape[1] + thin).astype(np.uint32),
        rest.indptr.astype(np.uint32),
        rest.indices.astype(np.uint32),
        rest.data.astype(float),
    )


@compiled
def subtract_matrix_product(target: Vector, matrix: SplitMatrix, vector: Vector) -> None:
    """target -= M vector"""
    for number in range(len(matrix.dense_columns)):
        add(target, -vector[matrix.dense_columns[number]], matrix.dense[number])
    for number in range(len(matrix.sparse_columns)):
        weight = vector[matrix.sparse_columns[number]]
        for entry in range(matrix.starts[number], matrix.starts[number + 1]):
            target[matrix.rows[entry]] -= weight * matrix.values[entry]


@compiled
def subtract_transposed_product(target: Vector, matrix: SplitMatrix, vector: Vector) -> None:
    """target -= M' vector"""
    for number in range(len(matrix.dense_columns)):
        target[matrix.dense_columns[number]] -= dot(matrix.dense[number], vector)
    for number in range(len(matrix.sparse_columns)):
        total = 0.0
        for entry in range(matrix.starts[number], matrix.starts[number + 1]):
            total += matrix.values[entry] * vector[matrix.rows[entry]]
        target[matrix.sparse_columns[number]] -= total
