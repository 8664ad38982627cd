"""The log posterior of the study's regressions, with the group effects integrated out. Nothing here is torchbayes's.

A point is, in order and as far as the model has them: the intercept at the predictors' means, the slopes, log sigma,
log(nu - 1), and one to three coordinates of the group effects' covariance (see `_group_scales`).
"""

import re
from dataclasses import dataclass
from math import cosh, exp, inf, lgamma, log, log1p, pi, sinh, sqrt
from typing import NamedTuple

import numpy as np
import pandas as pd
from numba import njit

# In the order of how many parameters each adds. `x` is the first predictor.
GROUP_TERMS = ("", "(1 | g)", "(x || g)", "(x | g)")
FLAT, NORMAL, STUDENT_T, GAMMA, LKJ = range(5)
# Of the integral over a group's effect: the nats below its peak at which it stops, and the most nodes on either side.
_DEPTH, _MAX_NODES = 15.0, 5000


@dataclass(frozen=True)
class Problem:
    """`data` has `y`, the predictors and any `g`. `priors` has text for each of `names`, and `Intercept` is centred."""

    data: pd.DataFrame
    family: str
    predictors: tuple[str, ...]
    group_term: str
    priors: dict[str, str]

    @property
    def formula(self) -> str:
        return "y ~ " + " + ".join(filter(None, [*(self.predictors or ["1"]), self.group_term]))

    @property
    def names(self) -> list[str]:
        of_groups = ["sd_g__Intercept", "sd_g__x", "cor_g__Intercept__x"][: GROUP_TERMS.index(self.group_term)]
        of_family = ["sigma", "nu"] if self.family == "student" else ["sigma"]
        return ["Intercept", *(f"b_{name}" for name in self.predictors), *of_family, *of_groups]


class Posterior(NamedTuple):
    """A problem as arrays. Rows are sorted by group."""

    y: np.ndarray
    design: np.ndarray  # Ones, and the centred predictors.
    means: np.ndarray  # Zero, and the predictors' means.
    bounds: np.ndarray  # Group j has the rows from bounds[j] up to bounds[j + 1].
    is_student: bool
    num_scales: int
    priors: np.ndarray  # For each parameter: kind, location, scale, shape.


def posterior_of(problem: Problem) -> Posterior:
    num_scales = GROUP_TERMS.index(problem.group_term)
    if problem.family == "student" and num_scales > 1:
        raise ValueError("The judge integrates out group slopes only for the gaussian family.")
    data = problem.data.sort_values("g", kind="stable") if num_scales else problem.data
    sizes = np.unique(data["g"], return_counts=True)[1] if num_scales else [len(data)]
    design = np.column_stack([np.ones(len(data)), *(data[name] for name in problem.predictors)])
    means = np.r_[0, design[:, 1:].mean(axis=0)]
    priors = np.array([_read_prior(problem.priors[name]) for name in problem.names], dtype=float)
    y, bounds = np.array(data["y"], dtype=float), np.r_[0, np.cumsum(sizes)]
    return Posterior(y, design - means, means, bounds, problem.family == "student", num_scales, priors)


def _read_prior(text: str) -> tuple[int, float, float, float]:
    name, *arguments = re.findall(r"[^(), ]+", text)
    match [name, *map(float, arguments)]:
        case ["flat"]:
            return FLAT, 0, 1, 0
        case ["normal", location, scale]:
            return NORMAL, location, scale, 0
        case ["student_t", nu, location, scale]:
            return STUDENT_T, location, scale, nu
        case ["cauchy", location, scale]:
            return STUDENT_T, location, scale, 1
        case ["gamma", shape, rate]:
            return GAMMA, 0, 1 / rate, shape
        case ["lkj", eta]:
            return LKJ, 0, 1, eta
    raise ValueError(f"The judge does not know the prior {text!r}.")


@njit(cache=True, error_model="numpy")
def _log_prior(prior, value):
    """Up to a constant, which is all that truncation changes."""
    kind, z, shape = prior[0], (value - prior[1]) / prior[2], prior[3]
    if kind == NORMAL:
        return -z * z / 2
    if kind == STUDENT_T:
        return -(shape + 1) / 2 * log1p(z * z / shape)
    if kind == GAMMA:
        return (shape - 1) * log(z) - z
    if kind == LKJ and shape != 1:
        return (shape - 1) * log1p(-z * z)
    return 0.0


@njit(cache=True, error_model="numpy")
def _group_scales(coordinates, mean):
    """The intercepts' sd s₀, the slopes' sd s₁, their correlation ρ, and the log Jacobian.

    Where the predictor's mean m is large, the data fix the groups' sd a at m, and that is a thin, bent sheet in
    (s₀, s₁, ρ). With k = log(s₀ / m s₁), a² = s₀ m s₁ (4 sinh²(k / 2) + 2 (1 + ρ)). So the coordinates are log a,
    asinh(k / √(1 + ρ)) and atanh ρ. The map from (log s₀, log s₁) to (log a, k) keeps volumes.
    """
    if len(coordinates) == 1:
        return exp(coordinates[0]), 0.0, 0.0, coordinates[0]
    z = coordinates[2] if len(coordinates) == 3 else 0.0
    one_plus_rho = 2 / (1 + exp(-2 * z))
    k = sqrt(one_plus_rho) * sinh(coordinates[1])
    size = exp(coordinates[0]) / sqrt(4 * sinh(k / 2) ** 2 + 2 * one_plus_rho)
    s0, s1 = size * exp(k / 2), size * exp(-k / 2) / abs(mean)
    return s0, s1, one_plus_rho - 1, log(s0 * s1 * sqrt(one_plus_rho) * cosh(coordinates[1]) / cosh(z) ** 2)


@njit(cache=True, error_model="numpy")
def _constrain(posterior, point):
    """The parameters, in the order of `Problem.names`, and the log Jacobian."""
    values, at = point.copy(), posterior.design.shape[1]
    values[at], log_jacobian = exp(point[at]), point[at]
    if posterior.is_student:
        values[at + 1] = 1 + exp(point[at + 1])
        log_jacobian += point[at + 1]
    if posterior.num_scales:
        first = len(point) - posterior.num_scales
        scales = _group_scales(point[first:], posterior.means[1] if posterior.num_scales > 1 else 0.0)
        for number in range(posterior.num_scales):
            values[first + number] = scales[number]
        log_jacobian += scales[3]
    return values, log_jacobian


@njit(cache=True, error_model="numpy")
def _gaussian_group(residuals, x, at_mean, shared, slope):
    """log N(r | 0, I + A A'), up to a constant, where A has the columns `at_mean` and `shared` + `slope` x.

    A touches only v, the parts of r along the group's own mean and slope, and in that basis it is the triangle B.
    The determinant and the quadratic form of I + B B' are sums of squares, so that huge sds lose nothing to rounding.
    """
    root, x_mean, r_mean = sqrt(len(x)), x.mean(), residuals.mean()
    xx = xr = rr = 0.0
    for row, r in enumerate(residuals):
        xx, xr, rr = xx + (x[row] - x_mean) ** 2, xr + (x[row] - x_mean) * (r - r_mean), rr + (r - r_mean) ** 2
    v1, v2 = root * r_mean, xr / sqrt(xx) if xx > 0 else 0.0
    b11, b12, b22 = root * at_mean, root * (shared + slope * x_mean), sqrt(xx) * slope
    determinant = (1 + b11**2) * (1 + b22**2) + b12**2
    quadratic = (v1**2 + v2**2 * (1 + b11**2) + (v1 * b22 - v2 * b12) ** 2) / determinant
    return -(log(determinant) + quadratic + max(rr - v2**2, 0.0)) / 2


@njit(cache=True, error_model="numpy")
def _student_group(residuals, nu, sd):
    """log ∫ N(u | 0, sd) ∏ (1 + (r - u)² / nu)^(-(nu + 1) / 2) du, up to a constant, by the trapezoid rule.

    The integrand can have a peak at every row, so the step suits the narrowest peak possible. The nodes run out from
    zero, and skip what is too low to count, which a bound on the slope shows. The normal density and the factors of the
    rows already passed can only fall, which bounds all that is left.
    """
    power, inverse = (nu + 1) / 2, 1 / nu
    step = 1.1 / sqrt(1 / sd**2 + len(residuals) * (nu + 1) / nu)
    steepest_rise = step * len(residuals) * power / sqrt(nu)
    middle, product = residuals.mean(), 1.0
    for r in residuals:
        product *= 1 + (r - middle) ** 2 * inverse
    peak, total = -((middle / sd) ** 2) / 2 - power * log(product), 0.0
    for direction in (1, -1):
        node = 0.0 if direction == 1 else 1.0
        for _ in range(_MAX_NODES):
            u, product, passed = direction * node * step, 1.0, 1.0
            for r in residuals:
                factor = 1 + (r - u) ** 2 * inverse
                product *= factor
                passed *= factor if direction * (u - r) > 0 else 1.0
            normal = -((u / sd) ** 2) / 2
            height = normal - power * log(product)
            if height > peak:
                peak, total = height, total * exp(peak - height) + 1
            elif height > peak - _DEPTH:
                total += exp(height - peak)
            elif normal - power * log(passed) < peak - _DEPTH:
                break
            else:
                node += np.floor((peak - _DEPTH - height) / steepest_rise)
            node += 1
        else:  # The effect is uncertain by thousands of sigmas, which is far beyond any data set here.
            return -inf
    return peak + log(total * step / sd)


@njit(cache=True, error_model="numpy")
def log_density(posterior, point):
    """Up to a constant."""
    values, total = _constrain(posterior, point)
    for number, value in enumerate(values):
        total += _log_prior(posterior.priors[number], value)
    if not np.isfinite(total):
        return -inf
    design, bounds = posterior.design, posterior.bounds
    num_rows, num_coefs = design.shape
    sigma, residuals = values[num_coefs], posterior.y.copy()
    for row in range(num_rows):
        for column in range(num_coefs):
            residuals[row] -= design[row, column] * values[column]
        residuals[row] /= sigma
    total -= num_rows * log(sigma)
    scales = np.zeros(3)
    scales[: posterior.num_scales] = values[len(values) - posterior.num_scales :]
    s0, s1, rho = scales[0] / sigma, scales[1] / sigma, scales[2]

    if posterior.is_student:
        nu = values[num_coefs + 1]
        total += num_rows * (lgamma((nu + 1) / 2) - lgamma(nu / 2) - log(pi * nu) / 2)
        if posterior.num_scales:
            for group in range(len(bounds) - 1):
                total += _student_group(residuals[bounds[group] : bounds[group + 1]], nu, s0)
        else:
            for r in residuals:
                total -= (nu + 1) / 2 * log(1 + r * r / nu)
    else:
        column = 1 if posterior.num_scales > 1 else 0
        at_mean, shared = s0 * sqrt((1 - rho) * (1 + rho)), rho * s0 + posterior.means[column] * s1
        for group in range(len(bounds) - 1):
            rows = slice(bounds[group], bounds[group + 1])
            total += _gaussian_group(residuals[rows], design[rows, column], at_mean, shared, s1)
    return total if np.isfinite(total) else -inf


@njit(cache=True)
def log_densities(posterior, points):
    return np.array([log_density(posterior, point) for point in points])


@njit(cache=True)
def parameters(posterior, points):
    """As a fit reports them: the intercept is the one where the predictors are zero."""
    values = np.empty_like(points)
    for number, point in enumerate(points):
        values[number] = _constrain(posterior, point)[0]
        values[number, 0] -= (posterior.means * point[: len(posterior.means)]).sum()
    return values
