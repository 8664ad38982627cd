"""Portable functions on the log scale that plain formulas would get wrong by cancellation or overflow."""

import math
from collections.abc import Sequence
from functools import reduce

from torchbayes.numerics.ops import (
    Value,
    detach,
    exp,
    expm1,
    lgamma,
    log,
    log1p,
    log_sigmoid,
    maximum,
    minimum,
    where,
)

LOG_2 = math.log(2)
HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)
# Below this, exp(x) vanishes beside 1.
NEGLIGIBLE_LOG = -37.0
_LARGE_SHAPE = 1000.0


def softplus(x: Value) -> Value:
    """log(1 + exp(x))."""
    return -log_sigmoid(-x)


def log_softplus(x: Value) -> Value:
    return where(x < NEGLIGIBLE_LOG, x, log(softplus(maximum(x, NEGLIGIBLE_LOG))))


def log_add_exp(a: Value, b: Value) -> Value:
    return where(a > b, a, b) + softplus(where(a > b, b - a, a - b))


def log_sum_exp(values: Sequence[Value]) -> Value:
    largest = detach(reduce(lambda a, b: where(a > b, a, b), values))
    return largest + log(sum(exp(each - largest) for each in values))


def log1m_exp(x: Value) -> Value:
    """log(1 - exp(x)), for x ≤ 0 (Mächler 2012)."""
    near_zero = x > -LOG_2
    return where(near_zero, log(-expm1(x)), log1p(-exp(minimum(x, -LOG_2))))


def log_gamma_ratio(a: Value, n: Value) -> Value:
    """log Γ(a + n) - log Γ(a). For large a the two cancel, so their Stirling series are subtracted."""
    large = maximum(a, _LARGE_SHAPE)
    leading = (large + n - 0.5) * log1p(n / large) + n * (log(large) - 1)
    series = leading + _stirling_remainder(large + n) - _stirling_remainder(large)
    return where(a > _LARGE_SHAPE, series, lgamma(a + n) - lgamma(a))


def _stirling_remainder(x: Value) -> Value:
    inverse = 1 / x
    return inverse * (1 / 12 - inverse * inverse * (1 / 360))


def log_beta(a: Value, b: Value) -> Value:
    smaller, larger = where(a < b, a, b), where(a < b, b, a)
    return lgamma(smaller) - log_gamma_ratio(larger, smaller)
