"""The families' parameters beside the mean, with brms's default priors and rough estimates."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from torchbayes.families import moments
from torchbayes.families.family import Auxiliary, Family, observed
from torchbayes.families.moments import Estimate, Residuals
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.priors import Prior, parse_prior


def _always(text: str) -> Callable[[Family, Response], Prior]:
    return lambda family, response: parse_prior(text)


def _spread(values: Floats, response: Response) -> float:
    """Above zero, even for a constant."""
    return math.sqrt(moments.variance(values, response.weights)) or 1.0


def _initial_sigma(family: Family, response: Response) -> float:
    return _spread(family.rough_mu(response), response)


def _initial_robust_sigma(family: Family, response: Response) -> float:
    return moments.median_absolute_deviation(observed(response), response.weights) or _initial_sigma(family, response)


def _moderate(value: float) -> float:
    return float(np.clip(value, 0.1, 1e6))


def _initial_gamma_shape(family: Family, response: Response) -> float:
    y = observed(response)
    return _moderate((moments.mean(y, response.weights) / _spread(y, response)) ** 2)


def _initial_count_shape(family: Family, response: Response) -> float:
    """From variance = mean + mean² / shape, short of the flat region where the counts look Poisson."""
    y = observed(response) + 0.1
    mean = moments.mean(y, response.weights)
    return _moderate(mean**2 / max(moments.variance(y, response.weights) - mean, mean / 2))


def _initial_phi(family: Family, response: Response) -> float:
    y = observed(response)
    mean = moments.mean(y, response.weights)
    return _moderate(mean * (1 - mean) / _spread(y, response) ** 2 - 1)


def _estimate_sigma(fit: Residuals) -> Estimate:
    return Estimate(np.sqrt(fit.dispersion()), fit.log_sd_error)


def _estimate_gamma_shape(fit: Residuals) -> Estimate:
    return Estimate(1 / fit.dispersion(fit.mu**2), 2 * fit.log_sd_error)


def _estimate_phi(fit: Residuals) -> Estimate:
    return Estimate(1 / fit.dispersion(fit.mu * (1 - fit.mu)) - 1, 2 * fit.log_sd_error)


def _estimate_beta(fit: Residuals) -> Estimate:
    """From skewness = 2 (beta / sd)³, at one standard error up: residuals that look normal still allow a beta."""
    sd, noise = np.sqrt(fit.dispersion()), math.sqrt(6 / fit.freedom)
    skewness = moments.mean(((fit.y - fit.mu) / sd) ** 3, fit.weights)
    upper = max(skewness, 0) + noise
    return Estimate(sd * min(upper / 2, 1) ** (1 / 3), max(noise / upper / 3, 2 * fit.log_sd_error))


def _estimate_count_shape(fit: Residuals) -> Estimate:
    """Only a shape below 1, which shows in the zeros: P(0) = (1 + mu / shape)^-shape. At one standard error up."""
    total, zeros = fit.weights.sum(), fit.weights @ (fit.y == 0)
    fewer_zeros = zeros - math.sqrt(zeros * max(1 - zeros / total, 0))

    def excess(log_shape: float) -> float:
        shape = math.exp(log_shape)
        return fit.weights @ np.exp(-shape * np.log1p(fit.mu / shape)) - fewer_zeros

    if not excess(0) < 0 < excess(-20):
        return Estimate(math.nan, math.nan)
    return Estimate(math.exp(brentq(excess, -20, 0, xtol=0.01)), 1 / np.sqrt(total - zeros))


def _smallest(response: Response) -> float:
    return float(observed(response).min())


_VAGUE_GAMMA, _WIDE_ON_LOG_SCALE = _always("gamma(0.01, 0.01)"), _always("student_t(3, 0, 2.5)")

SIGMA = Auxiliary(
    "sigma",
    lambda family, response: family.scaled_prior(response, "identity"),
    lambda family, response: family.scaled_prior(response, "log"),
    _initial_sigma,
    estimate=_estimate_sigma,
)
STUDENT_SIGMA = replace(SIGMA, initial=_initial_robust_sigma)
NU = Auxiliary("nu", _always("gamma(2, 0.1)"), _always("normal(2.7, 0.8)"), lambda family, response: 8.0, lower=1.0)
GAMMA_SHAPE = Auxiliary(
    "shape", _VAGUE_GAMMA, _WIDE_ON_LOG_SCALE, _initial_gamma_shape, estimate=_estimate_gamma_shape, is_precision=True
)
COUNT_SHAPE = Auxiliary(
    "shape", _always("inv_gamma(0.4, 0.3)"), _WIDE_ON_LOG_SCALE, _initial_count_shape, estimate=_estimate_count_shape
)
PHI = Auxiliary("phi", _VAGUE_GAMMA, _WIDE_ON_LOG_SCALE, _initial_phi, estimate=_estimate_phi, is_precision=True)
BETA = Auxiliary(
    "beta",
    _always("gamma(1, 0.1)"),
    _always("normal(1.7, 1.3)"),
    lambda family, response: _initial_sigma(family, response) / 2,
    estimate=_estimate_beta,
)
NDT = Auxiliary(
    "ndt",
    lambda family, response: Prior("uniform", (0, _smallest(response))),
    # brms leaves this flat. No posterior then exists, since the likelihood levels off as ndt falls to zero.
    lambda family, response: Prior("normal", (round(math.log(_smallest(response)), 1), 2.5)),
    lambda family, response: _smallest(response) / 2,
    upper=_smallest,
    is_shift=True,
)
