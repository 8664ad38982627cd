"""The families' parameters beside the mean, with brms's default priors."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchbayes.families.defaults import median_absolute_deviation
from torchbayes.families.family import Auxiliary, Family, observed
from torchbayes.formula.design import Floats, Response
from torchbayes.priors import Prior, parse_prior


def _always(text: str) -> Callable[[Family, Response], Prior]:
    return lambda family, response: parse_prior(text)


def _spread(values: Floats) -> float:
    """Above zero, even for a constant."""
    return float(np.std(values)) or 1.0


def _initial_sigma(family: Family, response: Response) -> float:
    return _spread(family.rough_mu(response))


def _initial_robust_sigma(family: Family, response: Response) -> float:
    return median_absolute_deviation(observed(response)) or _initial_sigma(family, response)


def _moderate(value: float) -> float:
    return float(np.clip(value, 0.1, 1e6))


def _initial_gamma_shape(family: Family, response: Response) -> float:
    y = observed(response)
    return _moderate((y.mean() / _spread(y)) ** 2)


def _initial_count_shape(family: Family, response: Response) -> float:
    """From variance = mean + mean² / shape, short of the flat region where the counts look Poisson."""
    y = observed(response) + 0.1
    return _moderate(y.mean() ** 2 / max(y.var() - y.mean(), y.mean() / 2))


def _initial_phi(family: Family, response: Response) -> float:
    y = observed(response)
    return _moderate(y.mean() * (1 - y.mean()) / _spread(y) ** 2 - 1)


def _smallest(response: Response) -> float:
    return float(observed(response).min())


_VAGUE_GAMMA, _WIDE_ON_LOG_SCALE = _always("gamma(0.01, 0.01)"), _always("student_t(3, 0, 2.5)")

SIGMA = Auxiliary(
    "sigma",
    lambda family, response: family.scaled_prior(response, "identity"),
    lambda family, response: family.scaled_prior(response, "log"),
    _initial_sigma,
)
STUDENT_SIGMA = replace(SIGMA, initial=_initial_robust_sigma)
NU = Auxiliary("nu", _always("gamma(2, 0.1)"), _always("normal(2.7, 0.8)"), lambda family, response: 8.0, lower=1.0)
GAMMA_SHAPE = Auxiliary("shape", _VAGUE_GAMMA, _WIDE_ON_LOG_SCALE, _initial_gamma_shape)
COUNT_SHAPE = Auxiliary("shape", _always("inv_gamma(0.4, 0.3)"), _WIDE_ON_LOG_SCALE, _initial_count_shape)
PHI = Auxiliary("phi", _VAGUE_GAMMA, _WIDE_ON_LOG_SCALE, _initial_phi)
BETA = Auxiliary(
    "beta",
    _always("gamma(1, 0.1)"),
    _always("normal(1.7, 1.3)"),
    lambda family, response: _initial_sigma(family, response) / 2,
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
