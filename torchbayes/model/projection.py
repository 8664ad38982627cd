"""Least squares on all the columns of a linear predictor, with each level's effects as free coefficients."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from torchbayes.formula.design import GroupTerm, Predictor
from torchbayes.numerics.arrays import Floats


class Block:
    """The span of some columns, within each level of a factor, under weights on the rows."""

    def __init__(self, columns: Floats, weights: Floats, term: GroupTerm | None = None) -> None:
        """Without a `term`, all rows are of one level."""
        if (np.ptp(columns, axis=0) == 0).any(where=columns[0] != 0):
            # Beside an intercept, centring keeps the span, and spares a calendar year its rounding error.
            columns = np.where(np.ptp(columns, axis=0) == 0, columns, columns - columns.mean(axis=0))
        columns = columns * np.sqrt(weights)[:, None]
        rows, width = columns.shape
        if term is None:
            self._matrix, products = columns, (columns.T @ columns)[None]
        else:
            places = term.index[:, None] * width + np.arange(width)
            shape = (rows, len(term.levels) * width)
            self._matrix = sparse.csr_array((columns.ravel(), places.ravel(), np.arange(rows + 1) * width), shape)
            products = (self._matrix.T @ columns).reshape(-1, width, width)
        sizes = np.sqrt(np.einsum("lii->li", products))
        scales = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)[:, :, None]
        values, vectors = np.linalg.eigh(scales * products * scales.swapaxes(1, 2))
        is_spanned = values > 1e-12
        self.rank = int(is_spanned.sum())
        # R with R R' = (X'WX)⁺, by level.
        self._roots = scales * vectors / np.sqrt(np.where(is_spanned, values, np.inf))[:, None, :]

    def project(self, values: Floats) -> Floats:
        """The nearest vector in the span. Both are multiplied by the roots of the weights."""
        sums = (self._matrix.T @ values).reshape(len(self._roots), -1)
        coefficients = np.einsum("lij,lj->li", self._roots, np.einsum("lij,li->lj", self._roots, sums))
        return self._matrix @ coefficients.ravel()


def population_block(predictor: Predictor, weights: Floats) -> Block:
    """With an intercept, which a rough fit can afford whether the model has one or not."""
    return Block(
        np.column_stack([np.ones(len(weights)), predictor.matrix, *(each.matrix for each in predictor.specials)]),
        weights,
    )


def least_squares(blocks: Sequence[Block], values: Floats, weights: Floats) -> Floats:
    """The fitted values, to about four digits.

    With P the sum of the blocks' projections, the fit is the f in their joint span that solves P f = P values.
    Conjugate gradients find it in a few steps, each linear in the rows, however many levels are crossed.
    """
    roots = np.sqrt(weights)

    def summed(vector: Floats) -> Floats:
        return sum((block.project(vector) for block in blocks), np.zeros(len(vector)))

    fitted = summed(roots * values)
    if len(blocks) > 1:
        fitted, _ = cg(LinearOperator((len(values),) * 2, summed, dtype=float), fitted, rtol=1e-4, maxiter=50)
    return fitted / roots
