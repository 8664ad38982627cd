import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from torchbayes.results.pareto_smoothing import smooth_weights


def pareto_log_ratios(k, count):
    """Even quantiles of ratios whose tail has exactly this shape."""
    return -k * np.log((np.arange(count) + 0.5) / count)


def test_the_shape_of_a_pareto_tail_is_recovered():
    ratios = np.stack([pareto_log_ratios(k, 4000) for k in (0.2, 0.5, 1.0)])
    before = ratios.copy()
    weights, k = smooth_weights(ratios)
    assert_allclose(k, [0.2, 0.5, 1.0], atol=0.04)
    assert_allclose(special.logsumexp(weights, axis=1), 0, atol=1e-12)
    assert_allclose(weights, special.log_softmax(ratios, axis=1), atol=0.15)
    assert_array_equal(ratios, before)


@pytest.mark.parametrize(
    ("count", "expected_k", "expected_largest"),
    [(103, [1.01586438] * 2, [-1.90576809] * 2), (4000, [0.41939566, 0.43083794], [-4.18942695, -4.18960983])],
)
def test_against_loo_in_r(count, expected_k, expected_largest):
    """From `psis(ratios, r_eff)` of loo 2.9.0, with an r_eff of 1 and of 0.3."""
    number = np.arange(1, count + 1)
    ratios = 2 * np.sin(number**2) * np.cos(number) + special.ndtri((number * 37 % count + 0.5) / count)
    weights, k = smooth_weights(np.stack([ratios, ratios]), np.array([1, 0.3]))
    assert_allclose([k, weights.max(axis=1)], [expected_k, expected_largest], atol=1e-6)


def test_a_tiny_ratio_stays_tiny():
    """It may multiply a density that is as large as it is small."""
    ratios = np.r_[-1e5, pareto_log_ratios(0.3, 1000)]
    assert smooth_weights(ratios[None])[0][0, 0] < -1e5


def test_ratios_with_no_tail_to_fit():
    ratios = np.zeros((4, 1000))
    ratios[1:, 0] = 1e4, np.inf, np.nan
    weights, k = smooth_weights(ratios)
    assert_allclose(weights[0], -np.log(1000))
    assert k[0] < 0
    assert (k[1:] > 0.7).all()
    assert smooth_weights(np.arange(10.0)[None])[1] == np.inf
