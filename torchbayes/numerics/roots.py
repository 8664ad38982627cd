"""Square roots of covariance matrices."""

import numpy as np
from numpy.typing import NDArray


def triangular_root(root: NDArray[np.float64]) -> NDArray[np.float64]:
    """The lower triangular L with L L' = root root'. Unlike a Cholesky factorisation, this squares nothing."""
    triangle = np.asarray(np.linalg.qr(root.T, mode="r")).T
    return triangle * np.sign(np.diag(triangle))
