"""Link functions, by brms's names. All but `forward` is portable arithmetic on the linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from torchbayes.numerics import ops, tails
from torchbayes.numerics.ops import Operation, Value, exp, log, log1p, where
from torchbayes.numerics.special import log_softplus, softplus
from torchbayes.numerics.tails import Tails

# Stan's Phi_approx is the logistic function of a cubic with these coefficients.
_LINEAR, _CUBIC = 1.5976, 0.07056


@dataclass(frozen=True, repr=False)
class Link:
    name: str
    forward: Callable[[Any], Any]  # From the mean to the linear predictor, in NumPy.
    mean: Operation
    log_mean: Operation  # NaN where the mean is negative.
    # For a mean that is a probability p: log(p) and log(1 - p). One is NaN where p is outside [0, 1].
    log_tails: Callable[[Value], Tails]
    limits: tuple[float, float] | None  # Of the mean at -∞ and +∞, if it rises all the way between.
    symmetric: bool = False  # Whether mean(-eta) = 1 - mean(eta).

    def log_odds(self, eta: Value) -> Value:
        if self.name == "logit":
            return eta
        log_p, log_q = self.log_tails(eta)
        return log_p - log_q

    def __repr__(self) -> str:
        return f"Link({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Link:
    return LINKS[name]


def _general(
    name: str,
    forward: Callable[[Any], Any],
    mean: Operation,
    limits: tuple[float, float] | None,
    log_mean: Operation | None = None,
) -> Link:
    logarithm = log_mean or (lambda eta: log(mean(eta)))
    return Link(name, forward, mean, logarithm, lambda eta: Tails(logarithm(eta), log1p(-mean(eta))), limits)


def _probability(
    name: str,
    forward: Callable[[Any], Any],
    log_tails: Callable[[Value], Tails],
    log_mean: Operation | None = None,
) -> Link:
    """A distribution function as the mean. A symmetric one gives its cheaper `log_mean` as well."""
    logarithm = log_mean or (lambda eta: log_tails(eta).below)
    return Link(name, forward, lambda eta: exp(logarithm(eta)), logarithm, log_tails, (0, 1), log_mean is not None)


def _softplus_inverse(mean: Any) -> Any:
    return mean + np.log(-np.expm1(-mean))


def _squareplus(eta: Value) -> Value:
    """(eta + √(eta² + 4)) / 2, whose values at ±eta are reciprocals."""
    larger = 0.5 * (ops.absolute(eta) + ops.sqrt(eta * eta + 4))
    return where(eta < 0, 1 / larger, larger)


def _cubic(eta: Value) -> Value:
    return eta * (_LINEAR + _CUBIC * eta * eta)


def _cubic_root(value: Any) -> Any:
    scale = math.sqrt(4 * _LINEAR / (3 * _CUBIC))
    return scale * np.sinh(np.arcsinh(3 * value / (_LINEAR * scale)) / 3)


def _softit_tails(eta: Value) -> Tails:
    """The odds are softplus(eta)."""
    return tails.logistic_tails(log_softplus(eta))


LINKS: dict[str, Link] = {
    link.name: link
    for link in (
        _general("identity", lambda mean: mean, lambda eta: eta, (-math.inf, math.inf)),
        _general("log", np.log, exp, (0, math.inf), lambda eta: eta),
        _general("inverse", lambda mean: 1 / mean, lambda eta: 1 / eta, None),
        _general("sqrt", np.sqrt, lambda eta: eta * eta, None),
        _general("softplus", _softplus_inverse, softplus, (0, math.inf), log_softplus),
        _general("squareplus", lambda mean: np.where(mean > 0, mean - 1 / mean, np.nan), _squareplus, (0, math.inf)),
        _general("logm1", lambda mean: np.log(mean - 1), lambda eta: 1 + exp(eta), (1, math.inf)),
        _general("tan_half", lambda mean: np.tan(mean / 2), lambda eta: 2 * ops.arctan(eta), (-math.pi, math.pi)),
        _probability("logit", special.logit, tails.logistic_tails, ops.log_sigmoid),
        _probability("probit", special.ndtri, tails.normal_tails, ops.log_ndtr),
        _probability(
            "probit_approx",
            lambda mean: _cubic_root(special.logit(mean)),
            lambda eta: tails.logistic_tails(_cubic(eta)),
            lambda eta: ops.log_sigmoid(_cubic(eta)),
        ),
        _probability("cloglog", lambda mean: np.log(-np.log1p(-mean)), tails.gumbel_tails),
        _probability("cauchit", lambda mean: -1 / np.tan(np.pi * mean), tails.cauchy_tails),
        _probability("softit", lambda mean: _softplus_inverse(mean / (1 - mean)), _softit_tails),
    )
}


def rescaled(link: Link, name: str, start: float, unit: float) -> Link:
    """Its mean is `start` plus `unit` times the link's."""
    low, high = link.limits or (-math.inf, math.inf)
    return _general(
        name,
        lambda mean: link.forward((mean - start) / unit),
        lambda eta: start + unit * link.mean(eta),
        (start + unit * low, start + unit * high),
    )


POSITIVE_LINKS = ("log", "identity", "softplus", "squareplus")
PROBABILITY_LINKS = ("logit", "probit", "probit_approx", "cloglog", "cauchit", "softit")
CONCAVE_PROBABILITY_LINKS = ("logit", "probit", "cloglog")  # Their distributions are log-concave.
