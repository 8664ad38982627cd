"""What a family says of each of its parameters beside the mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchbayes.families.links import LINKS, POSITIVE_LINKS, PROBABILITY_LINKS, Link, rescaled
from torchbayes.families.moments import Estimate, Residuals
from torchbayes.formula.design import Response
from torchbayes.numerics.ops import Value, log, log1p, where
from torchbayes.priors import Prior, parse_prior

# Text, or a function of the family and the response.
DefaultPrior = str | Callable[[Any, Response], Prior]

_LINKS_BY_BOUNDS = {
    (0, math.inf): POSITIVE_LINKS,
    (1, math.inf): ("logm1", "identity"),
    (0, 1): (*PROBABILITY_LINKS, "identity"),
    (-math.inf, math.inf): ("identity", "log", "softplus", "squareplus"),
}


@dataclass(frozen=True)
class Auxiliary:
    """A parameter beside the mean. It is positive unless its bounds say otherwise, and they choose its links.

    >>> Auxiliary("share", "beta(2, 2)", upper=1).links[0]
    'logit'
    """

    name: str
    default_prior: DefaultPrior
    default_intercept_prior: DefaultPrior = "student_t(3, 0, 2.5)"  # Under a formula.
    # A rough value to start from, or a function of the family and the response. By default the prior's median.
    initial: float | Callable[[Any, Response], float] | None = None
    lower: float = 0.0
    upper: float | Callable[[Response], float] = math.inf
    is_shift: bool = False  # Whether mu is the mean of log(y - this).
    # What the data say of it, so that a default prior can be widened where it would fight them.
    estimate: Callable[[Residuals], Estimate] | None = None
    is_precision: bool = False  # Whether its default fights small residuals, and not large ones.
    fixed: float | None = None  # Its value, unless it is given a formula.
    as_log_odds: bool = False  # Whether the family gets it so, which keeps the digits of a probability near 1.
    other_starts: tuple[float, ...] = ()  # Values near which the posterior may have other modes.
    is_separate: bool = False  # Whether the likelihood is a Bernoulli factor in it, times one that is free of it.
    # For a dispersion: the information about mu goes roughly as this power of it. Zero if that levels off.
    precision_power: float = 0.0

    @property
    def links(self) -> tuple[str, ...]:
        """The default first."""
        return _LINKS_BY_BOUNDS.get(self._range) or (self.default_link.name, "identity")

    @property
    def default_link(self) -> Link:
        """Its values fill the parameter's range."""
        low, high = self._range
        if self._range in _LINKS_BY_BOUNDS:
            return LINKS[_LINKS_BY_BOUNDS[self._range][0]]
        if math.isfinite(high - low):
            return rescaled(LINKS["logit"], "scaled_logit", low, high - low)
        return rescaled(LINKS["log"], "shifted_log", *((low, 1) if math.isfinite(low) else (high, -1)))

    def bounds(self, response: Response) -> tuple[float, float]:
        return self.lower, self.upper(response) if callable(self.upper) else self.upper

    def prior(self, family: Any, response: Response) -> Prior:
        return _resolved(self.default_prior, family, response)

    def intercept_prior(self, family: Any, response: Response, link: Link) -> Prior:
        """Under the identity link, the intercept is a value of the parameter."""
        default = self.default_prior if link.name == "identity" else self.default_intercept_prior
        return _resolved(default, family, response)

    def start(self, family: Any, response: Response) -> float:
        if self.initial is None:
            prior = self.prior(family, response).truncated(*self.bounds(response))
            return prior.quantile(0.5) if prior.proper else float(self.default_link.mean(np.float64(0)))
        return self.initial(family, response) if callable(self.initial) else self.initial

    def from_eta(self, link: Link, eta: Value) -> Value:
        """NaN where the link gives a value out of range."""
        value, (low, high) = link.mean(eta), self._range
        if link.limits and low <= min(link.limits) and max(link.limits) <= high:
            return value
        return where((value > low) & (value < high), value, math.nan)

    def as_input(self, value: Value) -> Value:
        """As the family's formulas get it."""
        return log(value) - log1p(-value) if self.as_log_odds else value

    def input_from_eta(self, link: Link, eta: Value) -> Value:
        return link.log_odds(eta) if self.as_log_odds else self.from_eta(link, eta)

    @property
    def _range(self) -> tuple[float, float]:
        """A bound that the response sets is left to the likelihood, which is zero beyond it."""
        return self.lower, math.inf if callable(self.upper) else self.upper


def _resolved(default: DefaultPrior, family: Any, response: Response) -> Prior:
    return default(family, response) if callable(default) else parse_prior(default)
