import numpy as np
import pytest

from torchbayes.numerics.orthogonal import gram_root, thin_qr


def columns(likeness, shape=(300, 60)):
    """Columns in very different units, of which the last differs from the first by `likeness`."""
    matrix = np.random.default_rng(0).normal(size=shape)
    matrix[:, -1] = matrix[:, 0] + likeness * matrix[:, -1]
    return matrix * np.logspace(-8, 8, shape[1])


@pytest.mark.parametrize("likeness", [1, 0.05, 1e-3, 1e-7, 0])
@pytest.mark.parametrize("shape", [(300, 60), (50_000, 4)])
def test_the_basis_is_orthonormal_and_gives_back_every_column(likeness, shape):
    matrix = columns(likeness, shape)
    basis, root = thin_qr(matrix)
    np.testing.assert_allclose(basis @ basis.T, np.eye(shape[1]), atol=1e-11)
    np.testing.assert_array_equal(root, np.triu(root))
    sizes = np.abs(matrix).max(axis=0)
    np.testing.assert_allclose(basis.T @ root / sizes, matrix / sizes, atol=1e-13)


def test_cross_products_serve_only_columns_that_are_far_from_collinear():
    assert gram_root(columns(1)) is not None
    assert gram_root(columns(1e-3)) is None
    assert gram_root(columns(1) * 1e-153) is None
    assert gram_root(columns(1) * (np.arange(60) != 7)) is None
