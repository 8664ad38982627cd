"""The global parameters: from unconstrained x to values θ, with their priors and the Jacobian.

The maps are those of `structure.coordinates.GlobalCoordinates`, so that both engines share their coordinates.
"""

import math
from typing import NamedTuple

from torchbayes.numerics.native import Matrix, Vector, Words, compiled, load
from torchbayes.priors import log_kernel_and_slope

UNBOUNDED, ABOVE, BELOW, BETWEEN, ORDERED, PARTIAL_CORRELATION, KNEES, SHEARED = range(8)


class Parameters(NamedTuple):
    kinds: Words
    prior_codes: Words
    # (parameter, 2): lower and upper; or the low and high knees; or the position of the shift, and its typical y.
    bounds: Matrix
    arguments: Matrix  # (parameter, 3). For a partial correlation z, the first is b in its prior (1 - z²)^(b - 1).
    # Workspace.
    values: Vector
    slopes: Vector  # Of the log density, by θ.
    derivatives: Vector  # dθ/dx


@compiled
def constrain(address: int, point: Vector, gradient: Vector) -> float:
    """Set θ. Returns the log prior and Jacobian, and starts `gradient` and `slopes` with their parts."""
    own = load(Parameters, address)
    total = 0.0
    for i in range(len(own.kinds)):
        kind, x, lower, upper = own.kinds[i], point[i], own.bounds[i, 0], own.bounds[i, 1]
        value, derivative, gradient[i] = x, 1.0, 0.0
        if kind == PARTIAL_CORRELATION:
            # Under LKJ, the canonical partial correlations are independent and beta (Lewandowski et al. 2009).
            log_derivative = 2 * (math.log(2) - abs(x) - math.log1p(math.exp(-2 * abs(x))))
            own.values[i], own.derivatives[i], own.slopes[i] = math.tanh(x), math.exp(log_derivative), 0.0
            total += own.arguments[i, 0] * log_derivative
            gradient[i] = -2 * own.arguments[i, 0] * own.values[i]
            continue
        if kind == BETWEEN:
            share, rest = 1 / (1 + math.exp(-x)), 1 / (1 + math.exp(x))
            value, derivative = lower + (upper - lower) * share, (upper - lower) * share * rest
            total += math.log(derivative)
            gradient[i] = rest - share
        elif kind == KNEES:
            softplus, rate = max(x, 0.0) + math.log1p(math.exp(-abs(x))), lower / upper
            share = math.exp(x - softplus)
            value, derivative = upper * math.sinh(rate * softplus), lower * math.cosh(rate * softplus) * share
            total += math.log(derivative)
            gradient[i] = 1 - share + rate * share * math.tanh(rate * softplus)
        elif kind == SHEARED:
            value = x + math.log(upper - own.values[int(lower)])
        elif kind != UNBOUNDED:
            derivative = -math.exp(x) if kind == BELOW else math.exp(x)
            value = derivative + (lower if kind == ABOVE else upper if kind == BELOW else own.values[i - 1])
            total += x
            gradient[i] = 1.0
        a, b, c = own.arguments[i, 0], own.arguments[i, 1], own.arguments[i, 2]
        log_prior, own.slopes[i] = log_kernel_and_slope(own.prior_codes[i], value, a, b, c)
        own.values[i], own.derivatives[i] = value, derivative
        total += log_prior
    return total


@compiled
def finish_gradient(address: int, gradient: Vector) -> None:
    """Carry the slopes by θ back to x."""
    own = load(Parameters, address)
    for i in range(len(own.kinds) - 1, -1, -1):
        gradient[i] += own.slopes[i] * own.derivatives[i]
        if own.kinds[i] == ORDERED:
            own.slopes[i - 1] += own.slopes[i]
        elif own.kinds[i] == SHEARED:
            shift = int(own.bounds[i, 0])
            own.slopes[shift] -= own.slopes[i] / (own.bounds[i, 1] - own.values[shift])
