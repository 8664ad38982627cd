import numba
import numpy as np
import pytest

from torchbayes.numerics.vectors import uniform_to_normal


@numba.njit
def transform(draws):
    uniform_to_normal(draws)


@pytest.mark.parametrize("pairs", [3, 8, 1001])
def test_normals_are_those_of_box_and_muller(pairs):
    first, second = np.random.default_rng(0).random((2, pairs))
    first[:3], second[:3] = [0, 1 - 2**-53, 1 - 2**-53], [0.3, 0, 1 - 2**-53]
    draws = np.concatenate([first, second, [123.0]])
    transform(draws[:-1])
    radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * (second - 0.5)
    np.testing.assert_allclose(draws, [*radius * np.sin(angle), *radius * np.cos(angle), 123], rtol=0, atol=1e-13)
