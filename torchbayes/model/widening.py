"""Widens a default prior that would fight the data.

brms's defaults assume data of ordinary size. One is kept unless both of these hold:

- A rough estimate of the parameter lies in the prior's outer tenth, by more than its own error.
- The prior would pull the posterior by over a quarter of its sd. Where the log prior has the gradient g, and the
  posterior the sd s, it moves the mean by about g s². So the pull is g s, with g measured against the wider prior.

The pull is not asked for where the estimate lies in the outer ten-thousandth. A heavy tail has little gradient that
far out, but the prior's bulk can hold a second mode: an intercept near zero, say, with a huge sd of the groups.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from torchbayes.families.moments import Estimate
from torchbayes.priors import Prior

_OUTER_SHARE, _OUTERMOST_SHARE = 0.1, 1e-4
_LARGEST_PULL = 0.25
# Past this, or its reciprocal, a prior's own arithmetic would overflow.
_LARGEST = 1e100


def widened_scale(prior: Prior, estimates: Iterable[Estimate]) -> Prior | None:
    """For a positive parameter: the same kind of prior, with another scale. None to keep the prior."""
    return _widened(prior.truncated(0, math.inf), estimates, lambda value: _stretched(prior, value))


def widened_location(
    prior: Prior, estimates: Iterable[Estimate], spread: Callable[[], float] = lambda: 0.0
) -> Prior | None:
    """For an intercept: the same kind of prior about the estimate, with twice the scale or else the `spread`."""
    *shape, _, scale = prior.arguments

    def moved(value: float) -> Prior:
        return replace(prior, arguments=(*shape, round(value, 1), max(2 * scale, round(spread(), 1))))

    return _widened(prior, estimates, moved)


def _widened(prior: Prior, estimates: Iterable[Estimate], wider_for: Callable[[float], Prior]) -> Prior | None:
    """The prior must fight every estimate. The first sets the width, so that models of one response share it."""
    wider, is_positive = None, prior.lower == 0
    with np.errstate(all="ignore"):
        for value, error in estimates:
            steps = np.array([-error, error])
            ends = value * np.exp(steps) if is_positive else value + steps
            if not (np.abs(ends) < _LARGEST).all() or (is_positive and ends[0] < 1 / _LARGEST):
                return None
            outer_share = min(prior.shares_beside(ends[1])[0], prior.shares_beside(ends[0])[1])
            # An intercept's outer tenth is split between two tails.
            if outer_share > (_OUTER_SHARE if is_positive else _OUTER_SHARE / 2):
                return None
            wider = wider or wider_for(float(value))
            pull = abs(np.diff(prior.log_kernel(ends) - wider.log_kernel(ends)).item()) / 2
            if wider.arguments == prior.arguments or (pull < _LARGEST_PULL and outer_share > _OUTERMOST_SHARE):
                return None
    return wider


def _stretched(prior: Prior, value: float) -> Prior:
    """To a power of ten. A tail that falls exponentially is put ten times further out than the value."""
    *shape, last = prior.arguments
    if prior.kind == "gamma":  # Its last argument is a rate.
        last = min(last, _power_of_ten(0.1 / value, math.floor))
    elif prior.kind == "inv_gamma":  # Its thin tail is the one at zero.
        last = min(last, _power_of_ten(0.1 * value, math.floor))
    else:
        last = max(last, _power_of_ten(value, math.ceil))
    return replace(prior, arguments=(*shape, last))


def _power_of_ten(value: float, rounding: Callable[[float], int]) -> float:
    return float(f"1e{rounding(math.log10(value))}")
