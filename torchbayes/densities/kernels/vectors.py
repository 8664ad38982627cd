"""Loops short and plain enough to vectorise, and a matrix that is dense in some columns and sparse in the rest."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from torchbayes.numerics.native import Indices, Matrix, Vector, compiled

# A vectorised dense entry costs about this share of a sparse one.
_DENSE_FILL = 0.125


@compiled
def fill(target: Vector, value: float) -> None:
    for i in range(len(target)):
        target[i] = value


@compiled
def assign(target: Vector, weight: float, source: Vector) -> None:
    for i in range(len(target)):
        target[i] = weight * source[i]


@compiled
def add(target: Vector, weight: float, source: Vector) -> None:
    for i in range(len(target)):
        target[i] += weight * source[i]


@compiled
def subtract_product(target: Vector, a: Vector, b: Vector) -> None:
    for i in range(len(target)):
        target[i] -= a[i] * b[i]


@compiled
def multiply(target: Vector, factors: Vector) -> None:
    for i in range(len(target)):
        target[i] *= factors[i]


@compiled
def dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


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
