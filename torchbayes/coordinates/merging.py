"""Fewer rows with the same likelihood."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from torchbayes.families import Family
from torchbayes.families.family import observed
from torchbayes.formula.design import Design, Response
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers

# With more distinct rows than this share, merging is not worth its cost.
_WORTHWHILE = 0.9


def merge_rows(program: Program) -> Design:
    """A design whose weighted log-likelihood equals the program's, at every value of the parameters.

    Rows are merged only if every term says what it reads of a row.

    The order is shuffled: where neighbours share a group, each update of that group's gradient has to wait for the
    one before.
    """
    if program.sites.is_recorded:
        return program.design
    design, family, likelihood = program.design, program.family, program.sites.likelihood
    response, pairs = design.response, zip(program.sites.predictors, design.predictors, strict=True)
    of_terms = [term.row_data(rows) for predictor, rows in pairs for term in predictor.terms]
    declared = [columns for columns in of_terms if columns is not None]
    if len(declared) < len(of_terms):
        return design
    values, weights = observed(response), row_weights(response)
    is_normal, offsets = likelihood.is_normal(response), [rows.offset for rows in design.predictors]
    cells = _cells(
        chain(*declared, offsets, likelihood.row_data(response), [] if is_normal else np.atleast_2d(values.T)),
        design.num_rows,
    )
    if cells is None:
        rows = np.arange(design.num_rows)
    elif is_normal:
        rows, values, weights = _two_points(cells, values, weights, family)
    else:
        rows = _one_row_of_each(cells)
        values, weights = values[rows], _sum_by(cells, weights)

    order = np.random.default_rng(0).permutation(np.flatnonzero(weights > 0))
    merged = replace(design, row_labels=pd.RangeIndex(design.num_rows)).take(rows[order])
    kept_weights = None if (weights[order] == 1).all() else weights[order]
    return merged.with_response(replace(merged.response, values=values[order], weights=kept_weights))


def row_weights(response: Response) -> Floats:
    return np.ones(len(observed(response))) if response.weights is None else response.weights


def _two_points(cells: Integers, values: Floats, weights: Floats, family: Family) -> tuple[Integers, Floats, Floats]:
    """A normal likelihood sees only a cell's weight, mean and variance. Two rows at mean ± sd have the same."""
    assert family.to_gaussian is not None
    assert family.from_gaussian is not None
    rows, totals = _one_row_of_each(cells), _sum_by(cells, weights)
    shares = weights / np.where(totals > 0, totals, 1)[cells]
    first = family.to_gaussian(values[rows])
    deviations = family.to_gaussian(values) - first[cells]
    means = _sum_by(cells, shares * deviations)
    sds = np.sqrt(_sum_by(cells, shares * (deviations - means[cells]) ** 2))
    varies = sds > 0
    totals[varies] /= 2
    points = np.concatenate([first + (means + sds), (first + (means - sds))[varies]])
    return (
        np.concatenate([rows, rows[varies]]),
        family.from_gaussian(points),
        np.concatenate([totals, totals[varies]]),
    )


def _cells(columns: Iterator[np.ndarray], num_rows: int) -> Integers | None:
    """Numbers the distinct rows. None if nearly all are distinct."""
    cells = np.zeros(num_rows, np.intp)
    for column in columns:
        if column.min() < column.max():
            codes, distinct = pd.factorize(column)
            cells, distinct = pd.factorize(cells * len(distinct) + codes)
            if len(distinct) > _WORTHWHILE * num_rows:
                return None
    return cells


def _sum_by(cells: Integers, values: Floats) -> Floats:
    return np.bincount(cells, values).astype(float, copy=False)


def _one_row_of_each(cells: Integers) -> Integers:
    rows = np.empty(cells.max() + 1, np.intp)
    rows[cells] = np.arange(len(cells))
    return rows
