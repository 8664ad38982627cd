"""A coordinate t for a group sd, in which its posterior is close to normal.

With levels whose own estimates have precisions a, the likelihood is about ∏ Normal(estimate; 0, sd² + 1/a). That is
regular in log sd only where sd² is well above 1/a. Below, it is regular in the sd itself, and it stays finite at zero,
so in log sd the posterior has a long left tail beside a steep wall, and no one step size suits both. Hence

    sd = high · sinh(low / high · softplus t)

which is exponential in t below the `low` knee, linear between the two, and exponential again above the `high` one.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from torchbayes.numerics.arrays import Floats
from torchbayes.priors import Prior

# The low knee, as a share of the width of the posterior of an sd that is zero. Anything from 0.15 to 0.3 does as well.
_LOW_SHARE = 0.2


@dataclass(frozen=True)
class Knees:
    low: float
    high: float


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
    narrowing = min(1, mode / width)
    return Knees(float(narrowing * _LOW_SHARE * width), float(narrowing * high))


class KneeTransform(Transform):
    """From t to the sd."""

    domain, codomain, bijective = constraints.real, constraints.positive, True

    def __init__(self, knees: Knees) -> None:
        super().__init__()
        self.knees, self.rate = knees, knees.low / knees.high

    def _call(self, x: Tensor) -> Tensor:
        return self.knees.high * (self.rate * _softplus(x)).sinh()

    def _inverse(self, y: Tensor) -> Tensor:
        softplus = (y / self.knees.high).asinh() / self.rate
        return softplus + (-(-softplus).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(self.knees.low) + (self.rate * _softplus(x)).cosh().log() - _softplus(-x)


def _softplus(x: Tensor) -> Tensor:
    """Torch's own is cut off at 20, where it is still 2e-9 from x."""
    return torch.logaddexp(x, torch.zeros_like(x))
