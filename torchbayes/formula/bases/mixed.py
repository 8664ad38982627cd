"""A penalised basis as a mixed model: free columns, and columns whose coefficients are independent normals.

With the penalty S = U Λ U', the columns X U Λ^(−1/2) have the identity for a penalty, and those for Λ = 0 have none
(Wood 2004, "Stable and efficient multiple smoothing parameter estimation", JASA 99, appendix). The sizes of both
are conventions. Those here are the ones that brms takes from mgcv, so that a prior means the same in either.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from torchbayes.formula.bases.margins import Penalised
from torchbayes.numerics.arrays import Floats

_NEGLIGIBLE = 1e-6


class Split(NamedTuple):
    """Each multiplies the basis's columns on the right."""

    penalised: Floats
    free: Floats


def largest_row_sum(*blocks: Floats) -> float:
    return float(np.max(sum(np.abs(block).sum(axis=1) for block in blocks)))


def centring(columns: Floats) -> Floats:
    """An orthonormal basis of the coefficients whose function sums to zero over the rows."""
    return linalg.qr(columns.mean(axis=0)[:, None])[0][:, 1:]


def split_smooth(basis: Penalised, multiplier: Floats, *, is_centred: bool) -> Split:
    """For `s()`. The free columns are sized on the rows times `multiplier`, which is the first copy's."""
    columns, penalty, nullity = basis
    penalty = penalty * largest_row_sum(columns) ** 2 / np.linalg.norm(penalty, 1)
    allowed = centring(columns) if is_centred else np.eye(len(penalty))
    columns, penalty = columns @ allowed, allowed.T @ penalty @ allowed
    penalised, free = _diagonalised(penalty, nullity - is_centred)
    # With one penalised function, a thin plate's penalty is diagonal already, and mgcv leaves its columns alone.
    if np.abs(penalty.ravel()[1:]).max(initial=0) > 1e-12 * penalty[0, 0]:
        sizes = _relative_sizes(columns * multiplier[:, None], penalised, free)
        overall = _relative_sizes(columns, penalised, free)
        free = free / np.where(sizes > _NEGLIGIBLE * overall, sizes, overall)  # One level's rows can miss a column.
    return Split(allowed @ penalised, allowed @ free)


def split_margin(basis: Penalised) -> Split:
    """For a margin of `t2()`: each part has a mean square of one, and the first free column is constant."""
    columns, penalty, nullity = basis
    penalised, free = _diagonalised(penalty, nullity)
    free = free / _relative_sizes(columns, penalised, free)
    free = free @ _oriented(linalg.eigh(np.atleast_2d(np.cov(columns @ free, rowvar=False)))[1])
    return Split(*(part / np.sqrt(np.square(columns @ part).mean()) for part in (penalised, free)))


def _diagonalised(penalty: Floats, nullity: int) -> Split:
    """Raises LinAlgError where rounding hides the difference between the penalised functions and the free ones."""
    values, vectors = linalg.eigh(penalty)
    if values[nullity] <= 10 * np.finfo(float).eps * values[-1]:
        raise np.linalg.LinAlgError("the penalty has lost rank")
    penalised = _oriented(vectors[:, nullity:]) / np.sqrt(values[nullity:])
    return Split(penalised[:, ::-1], _echelon(vectors[:, :nullity]))


def _echelon(vectors: Floats) -> Floats:
    """The orthonormal basis of the same space in which each vector starts with more zeros than the one before.

    Any basis of a null space would do for an eigensolver. This one does not depend on rounding, and is the one that
    a reduction to tridiagonal form leaves, and so mgcv's.
    """
    vectors = vectors.copy()
    for done in range(vectors.shape[1]):
        rest = vectors[:, done:]
        leading = rest[np.argmax(np.linalg.norm(rest, axis=1) > _NEGLIGIBLE)]
        rest[:] = rest @ linalg.qr(leading[:, None])[0]
    return _oriented(vectors)


def _oriented(vectors: Floats) -> Floats:
    """With the last entry of each that is not negligible made positive, so that a free line rises."""
    last = len(vectors) - 1 - np.argmax(np.abs(vectors[::-1]) > _NEGLIGIBLE, axis=0)
    return vectors * np.sign(vectors[last, np.arange(vectors.shape[1])])


def _relative_sizes(columns: Floats, penalised: Floats, free: Floats) -> Floats:
    """The root mean square of each free column, over that of all the penalised ones."""
    gram = columns.T @ columns
    free_squares, penalised_squares = ((gram @ part * part).sum(axis=0) for part in (free, penalised))
    return np.sqrt(np.abs(free_squares) / penalised_squares.mean())
