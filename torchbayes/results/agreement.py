"""How far one set of draws lies from another, and how much of that could be Monte Carlo error."""

from typing import NamedTuple

import numpy as np

from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results.convergence import convergence


class Limits(NamedTuple):
    shift: float  # Of the mean, in reference sds.
    width: float  # The factor, either way, on the width of the 95% interval.


# The guide's group effects are exact for a gaussian or lognormal model, so more is asked of it there.
STRICT_LIMITS, LIMITS = Limits(0.15, 1.15), Limits(0.30, 1.25)


def limits_for(model: object) -> Limits:
    """The strict ones are for a `Program` with one response whose rows have that family's own density."""
    if isinstance(model, Program) and not model.sites.is_recorded and model.family.name in ("gaussian", "lognormal"):
        return STRICT_LIMITS
    return LIMITS


class Marginals(NamedTuple):
    """Of each parameter, with the Monte Carlo errors of the mean and of the log width."""

    mean: Floats
    sd: Floats
    width: Floats
    mean_error: Floats
    log_width_error: Floats
    r_hat: Floats
    ess: Floats


def marginals(draws: Floats, *, is_markov: bool) -> Marginals:
    """`draws` are (chain, draw, parameter)."""
    by_parameter = np.ascontiguousarray(np.moveaxis(draws, -1, 0))
    ordered = np.sort(by_parameter.reshape(len(by_parameter), -1), axis=1)
    count, ones = ordered.shape[1], np.ones(len(ordered))
    r_hat, bulk, tail = convergence(by_parameter) if is_markov else (ones, count * ones, count * ones)

    def quantile(shares: Floats) -> Floats:
        places = np.rint(np.clip(np.nan_to_num(shares), 0, 1) * (count - 1)).astype(int)
        return ordered[np.arange(len(ordered)), places]

    # The share of draws below a quantile has a binomial error, which the quantile function carries over.
    spread = np.sqrt(0.025 * 0.975 / tail)
    errors = [(quantile(share + spread) - quantile(share - spread)) / 2 for share in (0.025, 0.975)]
    width, sd = quantile(0.975 * ones) - quantile(0.025 * ones), ordered.std(axis=1)
    with np.errstate(all="ignore"):
        return Marginals(
            ordered.mean(axis=1),
            sd,
            width,
            sd / np.sqrt(bulk),
            np.hypot(*errors) / width,
            r_hat,
            np.minimum(bulk, tail),
        )


class Gaps(NamedTuple):
    """By parameter."""

    shift: Floats
    width_ratio: Floats
    # How many Monte Carlo errors the worse of the two lies outside its limit; negative inside. Never NaN.
    excess: Floats


def gaps(approximate: Marginals, reference: Marginals, limits: Limits) -> Gaps:
    with np.errstate(all="ignore"):
        shift, ratio = (approximate.mean - reference.mean) / reference.sd, approximate.width / reference.width
        shift_error = np.hypot(approximate.mean_error, reference.mean_error) / reference.sd
        ratio_error = np.hypot(approximate.log_width_error, reference.log_width_error)
        # A quantity with few values, such as an indicator, can have the very same width in both, or none.
        ratio = np.where(approximate.width == reference.width, 1.0, ratio)
        excess = np.fmax(
            (np.abs(shift) - limits.shift) / shift_error,
            (np.abs(np.log(ratio)) - np.log(limits.width)) / ratio_error,
        )
    return Gaps(shift, ratio, np.where(np.isnan(excess), np.inf, excess))
