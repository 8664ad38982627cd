"""Elementary and special functions of `Lanes`, without branches or calls, to about 1e-14.

The C library's functions take one number at a time, and would stop a loop from being vectorised.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import chebyshev
from scipy import special

from torchbayes.numerics.lanes import WORD, Lanes, Total, look_up

# log(2) in two parts. The first has 32 bits, so that its product with any exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10
_PI_HIGH, _PI_LOW = float.fromhex("0x1.921fb544p+1"), 1.2154201013012384e-10  # Likewise.
# Adding this rounds to a whole number, and leaves that number in the lowest bits.
_ROUNDER = 1.5 * 2.0**52
_MANTISSA_BITS, _BIAS = 52, 1023
# B(2k) / (2k (2k - 1)), of Stirling's series (DLMF 5.11.1).
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 8
_ERFCX_CENTRE = 3.75
_BESSEL_SERIES_TO = 8
_LOG_FACTORIALS = [math.lgamma(n + 1) for n in range(512)]


def _polynomial(x: Lanes, coefficients: Sequence[Any]) -> Lanes:
    """Σ coefficients[k] xᵏ by Estrin's scheme, whose products do not wait for each other as Horner's do."""
    if len(coefficients) == 1:
        return x.lift(coefficients[0])
    pairs = [low + x * high for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    return _polynomial(x * x, [*pairs, *coefficients[2 * len(pairs) :]])


@cache
def _interpolant(function: Callable[[Any], Any], degree: int) -> list[float]:
    """Coefficients of the polynomial that meets `function` at the Chebyshev points of [-1, 1]."""
    points = chebyshev.chebpts1(4 * degree)
    return chebyshev.cheb2poly(chebyshev.chebfit(points, function(points), degree)).tolist()


def _words(like: Lanes, number: int) -> Any:
    return ir.VectorType(WORD, like.width)([number] * like.width)


def _bits(x: Lanes) -> Any:
    return x.builder.bitcast(x.value, ir.VectorType(WORD, x.width))


def _from_bits(like: Lanes, bits: Any) -> Lanes:
    return Lanes(like.builder, like.builder.bitcast(bits, like.value.type))


def _power_of_two(exponent: Lanes) -> Lanes:
    biased = _bits(exponent + (_ROUNDER + _BIAS))
    return _from_bits(exponent, exponent.builder.shl(biased, _words(exponent, _MANTISSA_BITS)))


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """k and expm1(r), where x = k log(2) + r and |r| ≤ log(2) / 2."""
    k = (x * (1 / math.log(2)) + _ROUNDER) - _ROUNDER
    r = (x - k * _LOG_2_HIGH) - k * _LOG_2_LOW
    return k, r + r * r * _polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])


def _within_range(x: Lanes) -> Lanes:
    return (x < -746).select(-746, (x > 710).select(710, x.plain))


def _exp_of_negative(x: Lanes) -> Lanes:
    """Quicker than `exp`, since it rounds subnormal results to zero."""
    k, fraction = _reduce(x)
    scale = _power_of_two(k)
    return (x < -708).select(0, scale * fraction + scale)


def exp(x: Lanes) -> Lanes:
    k, fraction = _reduce(_within_range(x))
    # Two factors, since 2ᵏ alone overflows or underflows a little before the result does.
    half = (k * 0.5 + _ROUNDER) - _ROUNDER
    result = (1 + fraction) * _power_of_two(half) * _power_of_two(k - half)
    return result.depending_on((x, lambda: result))


def expm1(x: Lanes) -> Lanes:
    k, fraction = _reduce(_within_range(x))
    power, scale = exp(x.plain), _power_of_two(k)
    result = (k.apply("fabs") < 2).select(scale * fraction + (scale - 1), power - 1)
    return result.depending_on((x, lambda: power))


def _log_of_normal(x: Lanes) -> Lanes:
    """For finite x above 2⁻¹⁰²²: x = 2ᵏ m with √½ ≤ m < √2, and log(m) = 2 artanh((m - 1) / (m + 1))."""
    builder, shift = x.builder, _words(x, _MANTISSA_BITS)
    k = builder.ashr(builder.sub(_bits(x), _bits(x.lift(math.sqrt(0.5)))), shift)
    mantissa = _from_bits(x, builder.sub(_bits(x), builder.shl(k, shift)))
    exponent = _from_bits(x, builder.add(k, _bits(x.lift(_ROUNDER)))) - _ROUNDER
    return exponent * math.log(2) + _twice_artanh((mantissa - 1) / (mantissa + 1))


def _twice_artanh(s: Lanes) -> Lanes:
    """For |s| ≤ 0.172."""
    return s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(10)])


def _log1p_of_small(x: Lanes) -> Lanes:
    """For 0 ≤ x ≤ 1: as above with m = 1 + x or half of that, but without rounding 1 + x."""
    halved = x > math.sqrt(2) - 1
    s = halved.select(x - 1, x) / (x + halved.select(3, 2))
    return halved.select(math.log(2), 0) + _twice_artanh(s)


def log(x: Lanes) -> Lanes:
    value = x.plain
    subnormal = value < 2.0**-1022
    regular = _log_of_normal(subnormal.select(value * 2.0**54, value)) - subnormal.select(54 * math.log(2), 0)
    edge = (value == 0).select(-math.inf, (value < 0).select(math.nan, value))
    return ((value > 0) & (value < math.inf)).select(regular, edge).depending_on((x, lambda: 1 / value))


def log1p(x: Lanes) -> Lanes:
    value = x.plain
    total = 1 + value
    rounded_away = (value.apply("fabs") < 1).select((value - (total - 1)) * (1 / total), 0)
    return (log(total) + rounded_away).depending_on((x, lambda: 1 / total))


def sqrt(x: Lanes) -> Lanes:
    root = x.apply("sqrt")
    return root.depending_on((x, lambda: 0.5 / root))


def log_sigmoid(x: Lanes) -> Lanes:
    odds = _exp_of_negative(-x.apply("fabs"))
    result = (x < 0).select(x.plain, 0) - _log1p_of_small(odds)
    return result.depending_on((x, lambda: (x < 0).select(1, odds) / (1 + odds)))


def lgamma(x: Lanes) -> Lanes:
    """For x ≥ 0: Stirling's series, after Γ(x) = Γ(x + 8) / (x (x + 1) ... (x + 7)) for small x."""
    small = x < _STIRLING_FROM
    product = math.prod((x + n for n in range(1, _STIRLING_FROM)), start=x)
    z = small.select(x + _STIRLING_FROM, x)
    inverse = 1 / z
    series = inverse * _polynomial(inverse * inverse, _STIRLING) + 0.5 * (math.log(2 * math.pi) - 1)
    log_z = _log_of_normal(z.plain).depending_on((z, lambda: inverse.plain))
    return (x < 0).select(math.nan, (z - 0.5) * (log_z - 1) + series - log(small.select(product, 1)))


def log_factorial(n: Lanes) -> Lanes:
    """For counts in the data, so without derivatives. Nearly all are small enough to look up."""
    listed = (n >= 0) & (n < len(_LOG_FACTORIALS))
    result = Total(n)
    result.add(listed.select(look_up(_LOG_FACTORIALS, listed.select(n, 0)), 0))
    with (~listed).if_any():
        result.add(listed.select(0, lgamma(n + 1)))
    return result.read()


def _flattened_erfcx(t: Any) -> Any:
    x = _ERFCX_CENTRE * (1 + t) / (1 - t)
    return (1 + 2 * x) * special.erfcx(x)


def erfcx(x: Lanes) -> Lanes:
    """For x ≥ 0: (1 + 2x) erfcx(x) is smooth in (x - 3.75) / (x + 3.75) (Shepherd and Laframboise 1981)."""
    t = 1 - 2 * _ERFCX_CENTRE / (x + _ERFCX_CENTRE)
    return _polynomial(t, _interpolant(_flattened_erfcx, 24)) / (1 + 2 * x)


def log_ndtr(x: Lanes) -> Lanes:
    """From Φ(-|x|) = exp(-x² / 2) erfcx(|x| / √2) / 2."""
    scaled_tail = 0.5 * erfcx(x.apply("fabs") * math.sqrt(0.5))
    exponent = -0.5 * x.plain * x.plain
    height = _exp_of_negative(exponent)
    tail = scaled_tail * height
    # One logarithm serves both sides. On the right, what rounding took from 1 - tail is given back.
    inner = (x > 0).select(1 - tail, scaled_tail)
    inverse = 1 / inner
    result = log(inner) + (x > 0).select((1 - inner - tail) * inverse, exponent)
    ratio = (x > 0).select(height, 1) * inverse
    return result.depending_on((x, lambda: ratio * (1 / math.sqrt(2 * math.pi))))


def box_muller(first: Lanes, second: Lanes) -> tuple[Lanes, Lanes]:
    """Two independent standard normals from two uniforms on [0, 1) (Box and Muller 1958).

    They are r sin 2φ and r cos 2φ, with r² = -2 log(1 - first), and |φ| ≤ π / 2, where Taylor's series are short.
    """
    radius, angle = sqrt(-2 * _log_of_normal(1 - first)), math.pi * (second - 0.5)
    sine, cosine = _sine_and_cosine_of_small(angle)
    return 2 * radius * sine * cosine, radius * (cosine - sine) * (cosine + sine)


def _sine_and_cosine_of_small(angle: Lanes) -> tuple[Lanes, Lanes]:
    """For |angle| ≤ π / 2."""
    cosine, sinc = (
        _polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + odd) for n in range(11)]) for odd in (0, 1)
    )
    return angle * sinc, cosine


def _sine_and_cosine(x: Lanes) -> tuple[Lanes, Lanes]:
    """For |x| up to about a million. Each half turn changes both signs."""
    half_turns = (x * (1 / math.pi) + _ROUNDER) - _ROUNDER
    sign = (half_turns == 2 * ((half_turns * 0.5 + _ROUNDER) - _ROUNDER)).select(1, -1)
    sine, cosine = _sine_and_cosine_of_small((x - half_turns * _PI_HIGH) - half_turns * _PI_LOW)
    return sign * sine, sign * cosine


def sin(x: Lanes) -> Lanes:
    sine, cosine = _sine_and_cosine(x.plain)
    return sine.depending_on((x, lambda: cosine))


def cos(x: Lanes) -> Lanes:
    sine, cosine = _sine_and_cosine(x.plain)
    return cosine.depending_on((x, lambda: -sine))


def _flattened_arctan(t: Any) -> Any:
    x = np.sqrt((1 + t) / 2)
    return np.arctan(x) / x


def _smaller_angle(size: Lanes) -> Lanes:
    """arctan(t), where t is the smaller of `size` and its reciprocal. arctan(t) / t is smooth in t²."""
    t = (size < 1).select(size, 1 / size)
    return t * _polynomial(2 * t * t - 1, _interpolant(_flattened_arctan, 20))


def arccot(x: Lanes) -> Lanes:
    """For x ≥ 0."""
    value, angle = x.plain, _smaller_angle(x.plain)
    return (value < 1).select(math.pi / 2 - angle, angle).depending_on((x, lambda: -1 / (1 + value * value)))


def arctan(x: Lanes) -> Lanes:
    size = x.apply("fabs")
    angle = _smaller_angle(size)
    angle = (size < 1).select(angle, math.pi / 2 - angle)
    return (x < 0).select(-angle, angle).depending_on((x, lambda: 1 / (1 + size * size)))


def _flattened_i0e(t: Any) -> Any:
    x = 2 * _BESSEL_SERIES_TO / (1 + t)
    return np.sqrt(x) * special.i0e(x)


def i0e(x: Lanes) -> Lanes:
    """exp(-x) I₀(x) for x ≥ 0: by the power series (DLMF 10.25.2), and further out √x times it is smooth in 1 / x."""
    series = exp(-x) * _polynomial(0.25 * x * x, [math.factorial(n) ** -2 for n in range(24)])
    far = _polynomial(2 * _BESSEL_SERIES_TO / x - 1, _interpolant(_flattened_i0e, 20)) / sqrt(x)
    return (x < _BESSEL_SERIES_TO).select(series, far)


def tanh(x: Lanes) -> Lanes:
    drop = expm1(-2 * x.plain.apply("fabs"))
    size = -drop / (2 + drop)
    return (x < 0).select(-size, size).depending_on((x, lambda: 1 - size * size))


def absolute(x: Lanes) -> Lanes:
    return (x < 0).select(-x, x)
