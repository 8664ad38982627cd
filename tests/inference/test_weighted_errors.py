"""A guide's errors from importance weights, on plain arrays. The guide is a standard normal."""

import numpy as np
import pytest
from scipy import stats

from torchbayes.inference.svi.weighted_errors import normalised_weights, weighted_errors
from torchbayes.results.agreement import LIMITS

UNITS = np.array([LIMITS.shift, np.log(LIMITS.width)])


def errors(mean, sd, count, seed=0, *, noise=0.0, transform=lambda x: x):
    """The posterior is normal. `noise` is the sd of what other coordinates add to the log ratios."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 1.5, count)
    of_guide = stats.norm.logpdf(x)
    log_ratios = stats.norm.logpdf(x, mean, sd) - of_guide + rng.normal(0, noise, count)
    weights = normalised_weights(of_guide - stats.norm.logpdf(x, 0, 1.5), log_ratios)
    sizes, doubts = weighted_errors(transform(x)[:, None], *weights, LIMITS)
    return sizes[:, 0], doubts[:, 0]


def test_an_exact_guide_has_no_error_and_no_doubt_however_few_the_draws():
    np.testing.assert_allclose(errors(0, 1, 100), 0, atol=1e-12)


@pytest.mark.parametrize(("mean", "sd"), [(0.3, 1), (0, 1.25), (-0.2, 0.8)])
def test_the_errors_are_the_exact_ones(mean, sd):
    sizes, doubts = errors(mean, sd, 100_000)
    assert (np.abs(sizes - np.abs([mean / sd, np.log(sd)]) / UNITS) < 4 * doubts).all()
    assert doubts.max() < 0.02


@pytest.mark.parametrize("noise", [0, 0.7])
def test_the_doubts_are_the_spread_of_the_estimates(noise):
    sizes, doubts = np.array([errors(0.3, 1.25, 2000, seed, noise=noise) for seed in range(200)]).swapaxes(0, 1)
    # An sd of 200 estimates is known to 5%. The doubts have a floor, so they may be the larger.
    ratios = doubts.mean(axis=0) / sizes.std(axis=0)
    assert ((ratios > 0.8) & (ratios < 1.6)).all()


def test_the_width_of_a_skewed_quantity_is_near_that_of_its_interval():
    ends = stats.norm.ppf([0.025, 0.975])
    exact = np.log(np.ptp(np.exp(1.15 * ends / 2)) / np.ptp(np.exp(ends / 2))) / UNITS[1]
    assert errors(0, 1.15, 200_000, transform=lambda x: np.exp(x / 2))[0][1] == pytest.approx(exact, rel=0.06)


def test_a_quantity_with_no_mean_is_judged_by_a_winsorised_one():
    sizes, doubts = errors(0.3, 1, 100_000, transform=lambda x: np.exp(x**3))
    assert 10 * doubts[0] < sizes[0] < 1


def test_a_constant_has_no_error_and_an_overflow_an_infinite_one():
    assert not np.any(errors(0.3, 1, 500, transform=np.ones_like))
    assert np.isinf(errors(0.3, 1, 500, transform=lambda x: np.where(x > 1, np.inf, x))).all()


def test_the_posterior_has_no_mass_where_its_density_is_not_a_number():
    of_guide, of_posterior = normalised_weights(np.zeros(4), np.array([np.nan, -np.inf, 5, 5]))
    np.testing.assert_allclose([of_guide, of_posterior], [[0.25] * 4, [0, 0, 0.5, 0.5]])
