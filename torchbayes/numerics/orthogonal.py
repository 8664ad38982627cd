"""The QR factorisation of a tall matrix, by the quickest way that keeps its digits."""

import numpy as np
from scipy.linalg import lapack

from torchbayes.numerics.arrays import Floats

# Q's orthogonality loses about as many digits as this has.
_LARGEST_INFLATION = 1000.0
_SHORTEST = 1e-140  # The squares in a shorter column lose digits to underflow.
# Within both of these, reflections take next to no time.
_FEW_COLUMNS, _FEW_ENTRIES = 32, 100_000


def gram_root(matrix: Floats) -> Floats | None:
    """R with R' R = X' X, by Cholesky. None unless X is large, and its columns far from collinear in any units."""
    if matrix.shape[1] <= _FEW_COLUMNS and matrix.size <= _FEW_ENTRIES:
        return None
    gram = matrix.T @ matrix
    lengths = np.sqrt(gram.diagonal())
    if not (np.isfinite(lengths).all() and (lengths > _SHORTEST).all()):
        return None
    root, failure = lapack.dpotrf(gram / np.outer(lengths, lengths))
    # The rows of R⁻¹ have the squared lengths that regression calls variance inflation factors.
    is_safe = not failure and np.square(lapack.dtrtri(root)[0]).sum(axis=1).max() < _LARGEST_INFLATION
    return root * lengths if is_safe else None


def thin_qr(matrix: Floats) -> tuple[Floats, Floats]:
    """Q' and R. From the cross-products where they are safe, which is several times as quick as reflections."""
    root = gram_root(matrix)
    if root is None:
        basis, root = np.linalg.qr(matrix)
        return basis.T, root
    return lapack.dtrtri(root)[0].T @ matrix.T, root
