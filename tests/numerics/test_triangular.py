import numba
import numpy as np
import pytest

from torchbayes.numerics.triangular import multiply, multiply_transposed, strip_ends


@numba.njit
def both(upper, ends, vector, product, transposed):
    multiply(upper, ends, vector, product)
    multiply_transposed(upper, ends, vector, transposed)


@pytest.mark.parametrize(("size", "full"), [(0, 0), (1, 1), (7, 7), (8, 8), (9, 9), (43, 43), (43, 13), (40, 0)])
def test_products_are_numpys_and_touch_nothing_beyond_the_matrix(size, full):
    rng = np.random.default_rng(0)
    upper = np.diag(rng.normal(size=size))
    upper[:full, :full] = np.triu(rng.normal(size=(full, full)))
    vector, found = np.append(rng.normal(size=size), np.full(9, np.nan)), np.ones((2, size + 9))
    both(upper, strip_ends(upper), vector, *found)
    np.testing.assert_allclose(found[:, :size], [upper @ vector[:size], vector[:size] @ upper], atol=1e-13)
    assert (found[:, size:] == 1).all()


def test_a_diagonal_part_is_skipped():
    upper = np.eye(35)
    upper[2, 12] = 1
    assert strip_ends(upper).tolist() == [13, 16, 24, 32]
