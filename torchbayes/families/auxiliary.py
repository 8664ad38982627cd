"""The families' parameters beside the mean, with brms's default priors and rough estimates."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import brentq

from torchbayes.families import moments
from torchbayes.families.family import Family, observed
from torchbayes.families.moments import Estimate, Residuals
from torchbayes.families.parameter import Auxiliary
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.priors import Prior

_WEIBULL_SPREAD = math.pi / math.sqrt(6)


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


def _initial_trials_phi(family: Family, response: Response) -> float:
    """From variance = n p (1 - p) (n + phi) / (1 + phi)."""
    y, n = observed(response), np.maximum(response.known, 1)
    p = (moments.mean(y, response.weights) + 0.5) / (moments.mean(n, response.weights) + 1)
    excess = moments.mean((y - n * p) ** 2 / (n * p * (1 - p)), response.weights) - 1
    return float(np.clip((moments.mean(n, response.weights) - 1) / max(excess, 1e-9) - 1, 1, 50))


def _initial_weibull_shape(family: Family, response: Response) -> float:
    """log(y) has the sd π / (√6 shape)."""
    return _moderate(_WEIBULL_SPREAD / _spread(np.log(observed(response)), response))


def _estimate_weibull_shape(fit: Residuals) -> Estimate:
    """For a large shape, the coefficient of variation is the sd of log(y)."""
    return Estimate(_WEIBULL_SPREAD / np.sqrt(fit.dispersion(fit.mu**2)), fit.log_sd_error)


def _initial_kappa(family: Family, response: Response) -> float:
    """From the length r of the mean direction, as r (2 - r²) / (1 - r²) (Banerjee et al. 2005)."""
    length = abs(np.average(np.exp(1j * observed(response)), weights=response.weights))
    return _moderate(length * (2 - length**2) / max(1 - length**2, 1e-9))


def _separation(times: Floats, weights: Floats | None) -> float:
    """With no drift or bias, a decision takes a quarter of the squared separation, on average."""
    return 2 * math.sqrt(moments.mean(times, weights) - 0.8 * times.min())


def _initial_share(is_event: Callable[[Floats], np.ndarray], part: float = 1.0) -> Callable[[Family, Response], float]:
    def initial(family: Family, response: Response) -> float:
        return part * float(np.clip(moments.mean(is_event(observed(response)), response.weights), 0.02, 0.98))

    return initial


def _smallest(response: Response) -> float:
    return float(observed(response).min())


def _probability(name: str, initial: float | Callable[[Family, Response], float], **options: Any) -> Auxiliary:
    return Auxiliary(name, "beta(1, 1)", "logistic(0, 1)", initial, upper=1, **options)


def _ndt_intercept_prior(family: Family, response: Response) -> Prior:
    """brms leaves this flat. No posterior then exists, since the likelihood levels off as ndt falls to zero."""
    return Prior("normal", (round(float(family.link_of("ndt").forward(_smallest(response))), 1), 2.5))


_VAGUE_GAMMA = "gamma(0.01, 0.01)"

SIGMA = Auxiliary(
    "sigma",
    lambda family, response: family.scaled_prior(response, "identity"),
    lambda family, response: family.scaled_prior(response, family.link_of("sigma").name),
    _initial_sigma,
    estimate=_estimate_sigma,
    precision_power=-2,
)
STUDENT_SIGMA = replace(SIGMA, initial=_initial_robust_sigma)
# Under a kink, or beside a `beta`, a level's curvature follows sigma too loosely to be worth weighting by it.
LOOSE_SIGMA = replace(SIGMA, precision_power=0)
LAPLACE_SIGMA = replace(LOOSE_SIGMA, initial=lambda family, response: _initial_robust_sigma(family, response) / 3)
NU = Auxiliary("nu", "gamma(2, 0.1)", "normal(2.7, 0.8)", 8.0, lower=1.0)
GAMMA_SHAPE = Auxiliary(
    "shape",
    _VAGUE_GAMMA,
    initial=_initial_gamma_shape,
    estimate=_estimate_gamma_shape,
    is_precision=True,
    precision_power=1,
)
WEIBULL_SHAPE = replace(
    GAMMA_SHAPE, initial=_initial_weibull_shape, estimate=_estimate_weibull_shape, precision_power=2
)
COUNT_SHAPE = Auxiliary("shape", "inv_gamma(0.4, 0.3)", initial=_initial_count_shape, estimate=_estimate_count_shape)
PHI = Auxiliary("phi", _VAGUE_GAMMA, initial=_initial_phi, estimate=_estimate_phi, is_precision=True, precision_power=1)
TRIALS_PHI = Auxiliary("phi", _VAGUE_GAMMA, initial=_initial_trials_phi)
BETA = Auxiliary(
    "beta",
    "gamma(1, 0.1)",
    "normal(1.7, 1.3)",
    lambda family, response: _initial_sigma(family, response) / 2,
    estimate=_estimate_beta,
)
NDT = Auxiliary(
    "ndt",
    lambda family, response: Prior("uniform", (0, _smallest(response))),
    _ndt_intercept_prior,
    lambda family, response: _smallest(response) / 2,
    upper=_smallest,
    is_shift=True,
)
# The likelihood is flat in alpha at zero, whatever the data, so a climb from there goes nowhere.
ALPHA = Auxiliary("alpha", "normal(0, 4)", "normal(0, 4)", 1.0, lower=-math.inf, other_starts=(-4.0, 4.0))
KAPPA = Auxiliary("kappa", "gamma(2, 0.01)", "normal(5, 0.8)", _initial_kappa, precision_power=1)
QUANTILE = _probability("quantile", 0.5, other_starts=(0.1, 0.9))
DISC = Auxiliary("disc", "lognormal(0, 1)", "normal(0, 1)", 1.0, fixed=1.0, precision_power=2)

BS = Auxiliary(
    "bs",
    "gamma(1, 1)",
    "normal(-0.6, 1.3)",
    lambda family, response: _separation(observed(response), response.weights),
    estimate=lambda fit: Estimate(_separation(fit.y, fit.weights), fit.log_sd_error / 2),
)
DECISION_NDT = replace(NDT, initial=lambda family, response: 0.8 * _smallest(response), is_shift=False)
BIAS = _probability("bias", 0.5)

# Zeros can be put down to the inflation, or to a low mean.
ZI = _probability("zi", _initial_share(lambda y: y == 0, 0.5), as_log_odds=True, other_starts=(0.01, 0.8))
HU = _probability("hu", _initial_share(lambda y: y == 0), as_log_odds=True, is_separate=True)
ZOI = replace(HU, name="zoi", initial=_initial_share(lambda y: (y == 0) | (y == 1)))
COI = replace(HU, name="coi", initial=0.5)
