"""The global parameters: from unconstrained x to values θ, with their priors and the Jacobian.

The maps are those of `coordinates.coordinates.GlobalCoordinates`, so that both engines share their coordinates.
"""

import math
from typing import NamedTuple

from torchbayes.numerics.native import Matrix, Vector, WordMatrix, Words, compiled, load
from torchbayes.numerics.vectors import assign
from torchbayes.priors import log_kernel_and_gradient

UNBOUNDED, ABOVE, BELOW, BETWEEN, ORDERED, PARTIAL_CORRELATION, KNEES, SHEARED, ANCHORED = range(9)


class Parameters(NamedTuple):
    kinds: Words
    prior_codes: Words
    # (parameter, 2): lower and upper; or the low and high knees; or the position of the shift, and its typical y;
    # or, for the first threshold, the number of gaps between it and the anchor, whose coordinate it has.
    bounds: Matrix
    arguments: Matrix  # (parameter, 3). For a partial correlation z, the first is b in its prior (1 - z²)^(b - 1).
    triangles: WordMatrix  # (triangle, 3): the positions of a `coordinates.triangles.Triangle`,
    triangle_means: Vector  # and its mean.
    # Workspace.
    sides: Matrix  # (triangle, 3): x, y and z; or for a right triangle, c² / a².
    plain: Vector  # The point, with each triangle as its log sds and atanh cor.
    values: Vector
    gradients: Vector  # Of the log density, by θ.
    derivatives: Vector  # dθ/dx


@compiled
def constrain(address: int, point: Vector, gradient: Vector) -> float:
    """Set θ. Returns the log prior and Jacobian, and starts `gradient` and `gradients` with their parts."""
    own = load(Parameters, address)
    assign(own.plain, 1.0, point)
    total = _open_triangles(address)
    for i in range(len(own.kinds)):
        kind, x, lower, upper = own.kinds[i], own.plain[i], own.bounds[i, 0], own.bounds[i, 1]
        value, derivative, gradient[i] = x, 1.0, 0.0
        if kind == PARTIAL_CORRELATION:
            # Under LKJ, the canonical partial correlations are independent and beta (Lewandowski et al. 2009).
            log_derivative = 2 * (math.log(2) - abs(x) - math.log1p(math.exp(-2 * abs(x))))
            own.values[i], own.derivatives[i], own.gradients[i] = math.tanh(x), math.exp(log_derivative), 0.0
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
        elif kind == ANCHORED:
            for gap in range(1, int(lower) + 1):
                value -= math.exp(own.plain[i + gap])
        elif kind != UNBOUNDED:
            derivative = -math.exp(x) if kind == BELOW else math.exp(x)
            value = derivative + (lower if kind == ABOVE else upper if kind == BELOW else own.values[i - 1])
            total += x
            gradient[i] = 1.0
        a, b, c = own.arguments[i, 0], own.arguments[i, 1], own.arguments[i, 2]
        log_prior, own.gradients[i] = log_kernel_and_gradient(own.prior_codes[i], value, a, b, c)
        own.values[i], own.derivatives[i] = value, derivative
        total += log_prior
    return total


@compiled
def _open_triangles(address: int) -> float:
    """Returns the log Jacobian."""
    own, total = load(Parameters, address), 0.0
    for number in range(len(own.triangles)):
        first, second, third = own.triangles[number, 0], own.triangles[number, 1], own.triangles[number, 2]
        if third < 0:
            odds = math.exp(2 * own.plain[second])
            own.sides[number, 0] = 1 / (1 + 1 / odds)
            own.plain[first] -= math.log1p(odds) / 2
            own.plain[second] += own.plain[first] - math.log(abs(own.triangle_means[number]))
            continue
        a, x, odds = math.exp(own.plain[first]), math.exp(own.plain[second]), math.exp(2 * own.plain[third])
        y, z, mean = a / (1 + odds), a / (1 + 1 / odds), own.triangle_means[number]
        own.sides[number, 0], own.sides[number, 1], own.sides[number, 2] = x, y, z
        own.plain[first], own.plain[second] = math.log(x + z), math.log((x + y) / abs(mean))
        own.plain[third] = math.copysign(0.5, mean) * math.log(y * z / (x * (x + a)))
        total += -math.log1p(x / a)
    return total


@compiled
def finish_gradient(address: int, gradient: Vector) -> None:
    """Pull the gradients back, and add the part of the Jacobian's that `constrain` could not."""
    own = load(Parameters, address)
    pull_back(address, gradient)
    for number in range(len(own.triangles)):
        if own.triangles[number, 2] >= 0:
            share = own.sides[number, 0] / (own.sides[number, 0] + own.sides[number, 1] + own.sides[number, 2])
            gradient[own.triangles[number, 0]] += share
            gradient[own.triangles[number, 1]] -= share


@compiled
def pull_back(address: int, gradient: Vector) -> None:
    """Carry the gradients by θ, and what `gradient` holds of those by the plain point, back to x."""
    own = load(Parameters, address)
    for i in range(len(own.kinds) - 1, -1, -1):
        gradient[i] += own.gradients[i] * own.derivatives[i]
        if own.kinds[i] == ORDERED:
            own.gradients[i - 1] += own.gradients[i]
        elif own.kinds[i] == ANCHORED:
            for gap in range(1, int(own.bounds[i, 0]) + 1):
                gradient[i + gap] -= own.gradients[i] * own.derivatives[i + gap]
        elif own.kinds[i] == SHEARED:
            shift = int(own.bounds[i, 0])
            own.gradients[shift] -= own.gradients[i] / (own.bounds[i, 1] - own.values[shift])
    for number in range(len(own.triangles)):
        first, second, third = own.triangles[number, 0], own.triangles[number, 1], own.triangles[number, 2]
        x, y, z = own.sides[number, 0], own.sides[number, 1], own.sides[number, 2]
        if third < 0:
            gradient[first] += gradient[second]
            gradient[second] -= x * gradient[first]
            continue
        by_b, by_c, a = gradient[first] / (x + z), gradient[second] / (x + y), y + z
        by_angle = math.copysign(0.5, own.triangle_means[number]) * gradient[third]
        by_log_y, by_log_z = y * by_c + by_angle, z * by_b + by_angle
        gradient[first] = by_log_y + by_log_z - by_angle * a / (x + a)
        gradient[second] = x * (by_b + by_c) - by_angle * (1 + x / (x + a))
        gradient[third] = 2 * (y * by_log_z - z * by_log_y) / a
