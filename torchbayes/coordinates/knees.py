"""A coordinate t for a group sd, in which its posterior is close to normal.

With levels whose own estimates have precisions a, the likelihood is about ∏ Normal(estimate; 0, sd² + 1/a). That is
regular in log sd only where sd² is well above 1/a. Below, it is regular in the sd itself, and it stays finite at zero,
so in log sd the posterior has a long left tail beside a steep wall, and no one step size suits both. Hence

    u = high · sinh(low / high · softplus t)

which is exponential in t below the `low` knee, linear between the two, and exponential again above the `high` one.

With few levels u is the sd. With many, the likelihood has a top or a shoulder well below 1/a, and is about normal in
sd² there. So u = sd + sd² / (2 bend), which is in proportion to sd² above the `bend`.
"""

import math
from dataclasses import dataclass

import numpy as np

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, expm1, log, sqrt
from torchbayes.numerics.special import LOG_2, softplus
from torchbayes.priors import Prior

# The low knee, as a share of the width of the posterior of an sd that is zero. Anything from 0.15 to 0.3 does as well.
_LOW_SHARE = 0.2
# With over so many levels' worth of information: the bend, and the low knee in u, as shares of that width. With fewer,
# a bend would lie within the sd's long upper tail, and make that harder to follow.
_MANY_LEVELS, _BEND_SHARE, _LOW_SHARE_IF_BENT = 30, 0.4, 1.0
# These bring a truncated normal nearest to a whole one, wherever its bound lies within four sds of its centre.
_LOW_SHARE_OF_COEFFICIENT, _HIGH_SHARE_OF_COEFFICIENT = 0.5, 2.0


@dataclass(frozen=True)
class Knees:
    low: float
    high: float
    # For a coefficient that has one bound: that, and the side of it that the coefficient is on.
    bound: float = 0.0
    side: float = 1.0
    bend: float = math.inf

    def constrain(self, x: Value) -> tuple[Value, Value]:
        """From t, as (..., 1), to the sd and the log Jacobian, in portable arithmetic."""
        soft = softplus(x[..., 0])
        angle = self.low / self.high * soft
        rise, log_cosh = expm1(angle), angle + softplus(-2 * angle) - LOG_2
        u, log_jacobian = self.high / 2 * rise * (1 + 1 / (1 + rise)), math.log(self.low) + log_cosh + x[..., 0] - soft
        if self.bend < math.inf:
            slope = sqrt(1 + u * (2 / self.bend))  # du / dsd
            u, log_jacobian = 2 * u / (1 + slope), log_jacobian - log(slope)
        return self.bound + self.side * u, log_jacobian

    def unconstrain(self, sd: Floats) -> Floats:
        distance = self.side * (sd - self.bound)
        soft = np.arcsinh(distance * (1 + distance / (2 * self.bend)) / self.high) * self.high / self.low
        return (soft + np.log(-np.expm1(-soft)))[..., None]


def find_knees(precisions: Floats, prior: Prior, mode: float) -> Knees | None:
    """From each level's a, and the sd at the mode of its logarithm. None if it has other bounds, or there is no a.

    The information about sd² at zero is Σ a² / 2, so the posterior there is about (Σ a²)^(-1/4) wide. A
    mode below that shows a prior that is narrower still.
    """
    largest = precisions.max()
    if (prior.lower, prior.upper) != (0, math.inf) or not (0 < largest < math.inf and 0 < mode < math.inf):
        return None
    shares, smallest_error = precisions / largest, largest**-0.5
    width = smallest_error * (shares @ shares) ** -0.25
    high = smallest_error * np.sqrt(shares.sum() / (shares @ shares))
    has_many_levels, narrowing = (high / width) ** 4 > _MANY_LEVELS, min(1, mode / width)
    width, high = float(narrowing * width), float(narrowing * high)
    if not has_many_levels:
        return Knees(_LOW_SHARE * width, high)
    bend = _BEND_SHARE * width
    return Knees(_LOW_SHARE_IF_BENT * width, high * (1 + high / (2 * bend)), bend=bend)


def knees_of_coefficient(prior: Prior, mode: float, log_spread: float) -> Knees | None:
    """One with a single bound has the same long tail and wall. `log_spread` is the sd of its log distance from that."""
    if math.isfinite(prior.lower) == math.isfinite(prior.upper):
        return None
    bound, side = (prior.lower, 1.0) if math.isfinite(prior.lower) else (prior.upper, -1.0)
    distance = side * (mode - bound)
    width = distance * min(log_spread, 1)
    return (
        Knees(_LOW_SHARE_OF_COEFFICIENT * width, _HIGH_SHARE_OF_COEFFICIENT * distance, bound, side)
        if 0 < width < math.inf
        else None
    )
