"""The kinds of prior, each defined once in portable arithmetic, with Stan's names and arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchbayes.numerics import tails
from torchbayes.numerics.ops import Value, absolute, lgamma, log, log1p, log_sigmoid
from torchbayes.numerics.special import HALF_LOG_2_PI, LOG_2, log1m_exp, log_beta, log_gamma_ratio
from torchbayes.numerics.tails import Tails

# Arguments with other names must be positive.
SIGNED_ARGUMENTS = frozenset({"mu", "lower", "upper", "value"})
# These may be zero too, for false or for absent.
OPTIONAL_ARGUMENTS = frozenset({"autoscale", "par_ratio"})


@dataclass(frozen=True)
class Formulas:
    """A proper density. Each function takes the prior's arguments last."""

    log_kernel: Callable[..., Value]  # Of x: the terms of the log density that depend on it.
    log_normaliser: Callable[..., Value]  # The other terms.
    log_tails: Callable[..., Tails]  # Of x.
    # Of the module `scipy.stats`, which is slow to import: a distribution and its arguments. Freezing one is slow too.
    in_scipy: Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class Kind:
    arguments: tuple[str, ...]
    formulas: Formulas | None
    support: Callable[..., tuple[float, float]] = lambda *arguments: (-math.inf, math.inf)
    # For a prior on a whole block, whose class in `parameters` has its density: what that holds, and the key for it.
    block_class: tuple[str, str] | None = None
    is_repeated: bool = False  # Whether its one argument can be given for each entry of the block.
    defaults: dict[str, float] = field(default_factory=dict)  # Of the arguments that can be left out.


def _positive(*arguments: float) -> tuple[float, float]:
    return 0.0, math.inf


def _location_scale(
    log_kernel: Callable[[Value], Value],
    constant: float,
    log_tails: Callable[[Value], Tails],
    scipy_name: str,
) -> Kind:
    formulas = Formulas(
        lambda x, mu, sigma: log_kernel((x - mu) / sigma),
        lambda mu, sigma: constant - log(sigma),
        lambda x, mu, sigma: log_tails((x - mu) / sigma),
        lambda stats, mu, sigma: (getattr(stats, scipy_name), mu, sigma),
    )
    return Kind(("mu", "sigma"), formulas)


def _shrinkage(**defaults: float) -> Kind:
    """`terms.shrinkage` has their densities."""
    return Kind(tuple(defaults), None, block_class=("all the plain coefficients of a formula", "b"), defaults=defaults)


def _square(x: Value) -> Value:
    return x * x


_STUDENT = Formulas(
    lambda x, nu, mu, sigma: -0.5 * (nu + 1) * log1p(_square((x - mu) / sigma) / nu),
    lambda nu, mu, sigma: log_gamma_ratio(nu / 2, 0.5) - 0.5 * log(nu * math.pi) - log(sigma),
    lambda x, nu, mu, sigma: tails.student_tails(nu, (x - mu) / sigma),
    lambda stats, nu, mu, sigma: (stats.t, nu, mu, sigma),
)
_EXPONENTIAL = Formulas(
    lambda x, rate: -rate * x,
    log,
    lambda x, rate: Tails(log1m_exp(-rate * x), -rate * x),
    lambda stats, rate: (stats.expon, 0, 1 / rate),
)
_GAMMA = Formulas(
    lambda x, shape, rate: (shape - 1) * log(x) - rate * x,
    lambda shape, rate: shape * log(rate) - lgamma(shape),
    lambda x, shape, rate: tails.gamma_tails(shape, log(rate) + log(x)),
    lambda stats, shape, rate: (stats.gamma, shape, 0, 1 / rate),
)
_INVERSE_GAMMA = Formulas(
    lambda x, shape, scale: -(shape + 1) * log(x) - scale / x,
    _GAMMA.log_normaliser,
    lambda x, shape, scale: tails.gamma_tails(shape, log(scale) - log(x)).mirrored(),
    lambda stats, shape, scale: (stats.invgamma, shape, 0, scale),
)
_LOGNORMAL = Formulas(
    lambda x, mu, sigma: -0.5 * _square((log(x) - mu) / sigma) - log(x),
    lambda mu, sigma: -HALF_LOG_2_PI - log(sigma),
    lambda x, mu, sigma: tails.normal_tails((log(x) - mu) / sigma),
    lambda stats, mu, sigma: (stats.lognorm, sigma, 0, math.exp(mu)),
)
_UNIFORM = Formulas(
    lambda x, lower, upper: 0 * x,
    lambda lower, upper: -log(upper - lower),
    lambda x, lower, upper: Tails(log((x - lower) / (upper - lower)), log((upper - x) / (upper - lower))),
    lambda stats, lower, upper: (stats.uniform, lower, upper - lower),
)
_BETA = Formulas(
    lambda x, alpha, beta: (alpha - 1) * log(x) + (beta - 1) * log1p(-x),
    lambda alpha, beta: -log_beta(alpha, beta),
    lambda x, alpha, beta: tails.beta_tails(alpha, beta, log(x) - log1p(-x)),
    lambda stats, alpha, beta: (stats.beta, alpha, beta),
)

KINDS: dict[str, Kind] = {
    "flat": Kind((), None),
    "constant": Kind(("value",), None),
    "normal": _location_scale(lambda z: -0.5 * z * z, -HALF_LOG_2_PI, tails.normal_tails, "norm"),
    "student_t": Kind(("nu", "mu", "sigma"), _STUDENT),
    "cauchy": _location_scale(lambda z: -log1p(z * z), -math.log(math.pi), tails.cauchy_tails, "cauchy"),
    "double_exponential": _location_scale(lambda z: -absolute(z), -LOG_2, tails.laplace_tails, "laplace"),
    "logistic": _location_scale(lambda z: 2 * log_sigmoid(z) - z, 0.0, tails.logistic_tails, "logistic"),
    "exponential": Kind(("rate",), _EXPONENTIAL, _positive),
    "gamma": Kind(("shape", "rate"), _GAMMA, _positive),
    "inv_gamma": Kind(("shape", "scale"), _INVERSE_GAMMA, _positive),
    "lognormal": Kind(("mu", "sigma"), _LOGNORMAL, _positive),
    "uniform": Kind(("lower", "upper"), _UNIFORM, lambda lower, upper: (lower, upper)),
    "beta": Kind(("alpha", "beta"), _BETA, lambda alpha, beta: (0.0, 1.0)),
    "lkj": Kind(("eta",), None, lambda eta: (-1.0, 1.0), ("correlations", "cor")),
    "dirichlet": Kind(("alpha",), None, lambda *alphas: (0.0, 1.0), ("a simplex", "simo"), is_repeated=True),
    "horseshoe": _shrinkage(df=1, scale_global=1, df_global=1, scale_slab=2, df_slab=4, par_ratio=0, autoscale=1),
    "R2D2": _shrinkage(mean_R2=0.5, prec_R2=2, cons_D2=0.5, autoscale=1),
}
