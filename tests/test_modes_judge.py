"""The judge of the study of several modes, held to exact answers, and its verdict, held to draws that are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from experiments.modes.cases import brms_priors, opposed_slopes
from experiments.modes.judge import SHARES, judge
from experiments.modes.posterior import Problem, log_densities, parameters, posterior_of
from experiments.modes.verdict import worst_check

# Between the mode that follows the prior and the one that follows the data.
VALLEY = 9.0


def far_prior(distance):
    """The judge's answer; and the mass at each intercept and sigma, on a grid."""
    y = stats.zscore(np.random.default_rng(0).normal(size=30)) + distance
    priors = {"Intercept": "normal(0, 1)", "sigma": "student_t(3, 0, 2.5)"}
    intercept, sigma = np.meshgrid(np.linspace(-4, 16, 2001), np.geomspace(0.3, 60, 801), indexing="ij")
    log_likelihood = -len(y) * (np.log(sigma) + (y.var() + (y.mean() - intercept) ** 2) / (2 * sigma**2))
    log_prior = stats.norm.logpdf(intercept) + stats.t.logpdf(sigma, 3, scale=2.5) + np.log(sigma)
    answer = judge(Problem(pd.DataFrame({"y": y}), "gaussian", (), "", priors))
    return answer, np.stack([intercept.ravel(), sigma.ravel()], 1), special.softmax(log_likelihood + log_prior).ravel()


@pytest.fixture(scope="module")
def two_modes():
    return far_prior(12.15)


def test_the_judge_matches_quadrature_where_two_modes_matter(two_modes):
    answer, points, mass = two_modes
    mean, beyond = mass @ points, mass[points[:, 0] > VALLEY].sum()
    assert 0.1 < beyond < 0.9
    assert answer.is_known
    assert (np.abs(answer.mean - mean) < 4.5 * answer.mean_error).all()
    assert_allclose(answer.sd, np.sqrt(mass @ (points - mean) ** 2), rtol=4.5 / np.sqrt(answer.ess))
    found = 1 - np.interp(VALLEY, answer.quantiles[:, 0], SHARES)
    assert abs(found - beyond) < 4.5 * np.interp(1 - beyond, SHARES, answer.share_errors[:, 0])
    assert len(answer.modes) == 2


@pytest.mark.parametrize("method", ["nuts", "svi"])
@pytest.mark.parametrize(("weight_beyond", "is_wrong"), [(1, False), (0, True), (4, True), (1e9, True)])
def test_the_verdict_passes_exact_draws_and_fails_a_mode_with_the_wrong_mass(
    two_modes, method, weight_beyond, is_wrong
):
    answer, points, mass = two_modes
    mass = mass * np.where(points[:, 0] > VALLEY, weight_beyond, 1)
    draws = np.random.default_rng(0).choice(points, (4, 1000), p=mass / mass.sum())
    assert (worst_check(draws, answer, method, "gaussian").excess > 1) == is_wrong


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_the_verdict_passes_exact_draws_whose_interval_leaps_between_modes(method):
    answer, points, mass = far_prior(12.535)  # The far mode has 2.5% of the mass.
    samples = np.random.default_rng(0).choice(points, (12, 4, 1000), p=mass)
    upper_ends = np.quantile(samples[..., 0], 0.975, axis=(1, 2))
    assert upper_ends.min() < VALLEY < upper_ends.max()
    assert max(worst_check(draws, answer, method, "gaussian") for draws in samples).excess < 1


def share_of_large_sd(problem):
    """By a grid over sigma and the sd. With flat coefficients and equal groups, sums of squares are all that matter."""
    rows = problem.data[["x", "y"]] - problem.data[["x", "y"]].mean()
    between = rows.groupby(problem.data["g"]).transform("mean").to_numpy()
    within, num_groups = rows.to_numpy() - between, problem.data["g"].nunique()
    sigma, sd = np.meshgrid(np.geomspace(0.2, 2, 300), np.geomspace(1e-5, 1e3, 960))
    of_means = sigma**2 + len(rows) / num_groups * sd**2
    (xx, xy), (_, yy) = np.multiply.outer(within.T @ within, sigma**-2) + np.multiply.outer(
        between.T @ between, 1 / of_means
    )
    log_mass = -(len(rows) - num_groups) * np.log(sigma) - (num_groups - 1) / 2 * np.log(of_means)
    log_mass -= (np.log(xx) + yy - xy**2 / xx) / 2
    scale = float(problem.priors["sigma"].split(",")[-1].strip(" )"))
    log_mass += sum(stats.t.logpdf(each, 3, scale=scale) + np.log(each) for each in (sigma, sd))
    return special.softmax(log_mass)[sd > 1].sum()


def test_the_judge_weighs_the_slope_within_groups_against_the_one_between_them():
    problem = opposed_slopes(np.random.default_rng(0), dial=0.19).problem
    problem = replace(problem, priors=brms_priors(problem) | {"Intercept": "flat"})
    answer, exact = judge(problem), share_of_large_sd(problem)
    assert 0.1 < exact < 0.9
    found = 1 - np.interp(1, answer.quantiles[:, -1], SHARES)
    assert abs(found - exact) < 4.5 * np.interp(1 - exact, SHARES, answer.share_errors[:, -1])


PRIORS = {
    "Intercept": ("cauchy(1, 3)", stats.cauchy(1, 3)),
    "b_x": ("normal(0.5, 2)", stats.norm(0.5, 2)),
    "sigma": ("student_t(3, 0, 2.5)", stats.t(3, 0, 2.5)),
    "nu": ("gamma(2, 0.1)", stats.gamma(2, scale=10)),
    "sd_g__Intercept": ("normal(0, 5)", stats.norm(0, 5)),
    "sd_g__x": ("cauchy(0, 1)", stats.cauchy()),
    "cor_g__Intercept__x": ("lkj(2)", stats.beta(2, 2, loc=-1, scale=2)),
}


def plain_log_posterior(problem, named):
    x, y, g = problem.data[["x", "y", "g"]].to_numpy().T
    residuals = y - named["Intercept"] - named["b_x"] * x
    s0, s1, rho = (named.get(name, 0) for name in ("sd_g__Intercept", "sd_g__x", "cor_g__Intercept__x"))
    centred = named | {"Intercept": named["Intercept"] + named["b_x"] * x.mean()}
    total = sum(PRIORS[name][1].logpdf(value) for name, value in centred.items())
    if problem.family == "gaussian":
        shared = s0**2 + rho * s0 * s1 * np.add.outer(x, x) + s1**2 * np.outer(x, x)
        covariance = np.equal.outer(g, g) * shared + named["sigma"] ** 2 * np.eye(len(y))
        return total + stats.multivariate_normal.logpdf(residuals, cov=covariance)
    noise = stats.t(named["nu"], scale=named["sigma"])
    if not problem.group_term:
        return total + noise.logpdf(residuals).sum()
    effects = np.linspace(-100, 100, 8001)
    for group in np.unique(g):
        likelihood = noise.pdf(residuals[g == group, None] - effects).prod(axis=0)
        total += np.log(integrate.simpson(likelihood * stats.norm.pdf(effects, scale=s0), x=effects))
    return total


@pytest.mark.parametrize(
    ("family", "term"),
    [("gaussian", term) for term in ("", "(1 | g)", "(x || g)", "(x | g)")] + [("student", ""), ("student", "(1 | g)")],
)
def test_the_judges_density_is_the_plain_one_times_its_jacobian(family, term):
    rng = np.random.default_rng(1)
    # Some rows lie far off, so that the integrand of a student group has two peaks.
    y = rng.normal(size=20) + 25 * (rng.random(20) < 0.4)
    data = pd.DataFrame({"y": y, "x": rng.normal(40, 2, 20), "g": np.arange(20) % 4})
    problem = Problem(data, family, ("x",), term, {name: text for name, (text, _) in PRIORS.items()})
    posterior, nudges = posterior_of(problem), 1e-5 * np.eye(len(problem.names))
    points, plain = rng.normal(0.5, 1, (8, len(nudges))), []
    for point, values in zip(points, parameters(posterior, points), strict=True):
        jacobian = (parameters(posterior, point + nudges) - parameters(posterior, point - nudges)) / 2e-5
        named = dict(zip(problem.names, values, strict=True))
        plain.append(plain_log_posterior(problem, named) + np.linalg.slogdet(jacobian)[1])
    assert np.ptp(log_densities(posterior, points) - plain) < 1e-4
