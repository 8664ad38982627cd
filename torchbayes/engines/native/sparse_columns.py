"""Finds the columns of a design that hold one value in nearly every row, as those of a factor with many levels do."""

from typing import NamedTuple

import numpy as np

from torchbayes.numerics.arrays import Floats, Integers

FEWEST_COLUMNS = 16
_COST_OF_LOOKUP = 5  # In dense columns.
_ROWS_FOR_MEDIAN = 101


class SplitColumns(NamedTuple):
    """X δ = dense' δ[dense_places] + common · δ + Σₖ values[k] δ[places[k]]

    The sum runs over a row's exceptions to the common values, padded with zeros (the ELLPACK format).
    """

    dense: Floats  # (column, row)
    dense_places: Integers
    common: Floats  # For each column of X, and zero for the dense ones.
    values: Floats  # (exception, row)
    places: Integers


def split_columns(matrix: Floats) -> SplitColumns | None:
    """None unless that form is at least twice as quick as the dense one."""
    num_rows, num_columns = matrix.shape
    common = np.median(matrix[np.linspace(0, num_rows - 1, _ROWS_FOR_MEDIAN).astype(np.intp)], axis=0)
    is_exception = matrix != common
    is_dense = is_exception.mean(axis=0) > 1 / _COST_OF_LOOKUP
    is_exception[:, is_dense], common[is_dense] = False, 0
    counts = is_exception.sum(axis=1)
    if is_dense.sum() + _COST_OF_LOOKUP * counts.max() > num_columns / 2:
        return None
    rows, columns = np.nonzero(is_exception)
    ranks = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    values, places = np.zeros((counts.max(), num_rows)), np.zeros((counts.max(), num_rows), np.intp)
    values[ranks, rows], places[ranks, rows] = matrix[rows, columns] - common[columns], columns
    return SplitColumns(matrix[:, is_dense].T, np.flatnonzero(is_dense), common, values, places)
