"""Both tails of the standard distributions on the log scale: portable, and differentiable in every argument.

The incomplete gamma and beta functions are integrated by one fixed rule, scaled to the integrand's width. A
continued fraction would need ever more terms as the shape grows, and a long graph in torch.
"""

import math
from typing import NamedTuple

from torchbayes.numerics import ops
from torchbayes.numerics.ops import Value, exp, expm1, lgamma, log, log1p, log_sigmoid, sqrt, where
from torchbayes.numerics.special import HALF_LOG_2_PI, LOG_2, NEGLIGIBLE_LOG, log1m_exp, log_beta

# The trapezoid rule after s = exp(u - exp(-u)), for integrands on (0, ∞) that decay at least exponentially
# (Takahasi and Mori 1974).
_STEP = 1 / 8
_GRID = [_STEP * index for index in range(-28, 36)]
_NODES = [math.exp(u - math.exp(-u)) for u in _GRID]
_WEIGHTS = [_STEP * node * (1 + math.exp(-u)) for u, node in zip(_GRID, _NODES, strict=True)]
_LARGEST_EXPONENT = 700.0


class Tails(NamedTuple):
    """log P(X ≤ x) and log P(X > x)."""

    below: Value
    above: Value

    def mirrored(self) -> "Tails":
        return Tails(self.above, self.below)


def other_tail(log_tail: Value) -> Value:
    """Rounding can lift a tail just above one, as under a vanishing shape."""
    return log1m_exp(ops.minimum(log_tail, -1e-300))


def from_one_tail(log_tail: Value, is_below: Value) -> Tails:
    other = other_tail(log_tail)
    return Tails(where(is_below, log_tail, other), where(is_below, other, log_tail))


def log_between(start: Tails, end: Tails, wanted: Value = True) -> Value:
    """log P(start < X ≤ end), from the side where it does not cancel. Arbitrary if not wanted."""
    on_left = end.below < start.above
    larger, smaller = where(on_left, end.below, start.above), where(on_left, start.below, end.above)
    return larger + log1m_exp(smaller - larger if wanted is True else where(wanted, smaller - larger, -1.0))


def normal_tails(z: Value) -> Tails:
    return Tails(ops.log_ndtr(z), ops.log_ndtr(-z))


def logistic_tails(z: Value) -> Tails:
    return Tails(log_sigmoid(z), log_sigmoid(-z))


def laplace_tails(z: Value) -> Tails:
    return from_one_tail(-ops.absolute(z) - LOG_2, z < 0)


def gumbel_tails(z: Value) -> Tails:
    """Of the logarithm of a standard exponential."""
    hazard = exp(ops.minimum(z, _LARGEST_EXPONENT))
    below = log1m_exp(-ops.maximum(hazard, math.exp(NEGLIGIBLE_LOG - 1)))
    return Tails(where(z < NEGLIGIBLE_LOG, z, below), -hazard)


def cauchy_tails(z: Value) -> Tails:
    return from_one_tail(log(ops.arccot(ops.absolute(z)) * (1 / math.pi)), z < 0)


def student_tails(nu: Value, z: Value) -> Tails:
    """P(T > |z|) = I(ν / (ν + z²); ν / 2, 1 / 2) / 2."""
    # The nudge keeps log(z) finite at zero, where a clamp would lose the gradient.
    log_odds = log(nu) - 2 * log(ops.absolute(z) + 1e-100)
    return from_one_tail(beta_tails(0.5 * nu, 0.5, log_odds).below - LOG_2, z < 0)


def _integral(log_integrand: ops.Operation, slope: Value, curvature: Value) -> Value:
    """∫ exp(log_integrand(s)) ds over s > 0, given the size of its first two derivatives at zero."""
    width = ops.detach(1 / sqrt(slope * slope + curvature))
    return width * ops.weighted_sum(lambda s: exp(log_integrand(s)), width, _NODES, _WEIGHTS)


def skew_normal_tails(alpha: Value, z: Value) -> Tails:
    """Of the density 2 φ(z) Φ(α z). With Q = 2 ∫ φ(t) Φ(-|α| t) dt from |z| on, the tail beyond z is Q on the short
    side, and 2 Φ(-|z|) - Q on the long one. Q is at most Φ(-|z|), so that does not cancel."""
    size, slant = ops.absolute(z), ops.absolute(alpha)
    edge = ops.log_ndtr(-slant * size)
    integral = _integral(
        lambda s: ops.log_ndtr(-slant * (size + s)) - edge - s * (size + 0.5 * s),
        size * (1 + slant * slant) + slant,
        1 + slant * slant,
    )
    short = LOG_2 - HALF_LOG_2_PI - 0.5 * z * z + edge + log(integral)
    twice_normal = LOG_2 + ops.log_ndtr(-size)
    is_short = ((z < 0) & (alpha >= 0)) | ((z >= 0) & (alpha < 0))
    return from_one_tail(where(is_short, short, twice_normal + log1m_exp(short - twice_normal)), z < 0)


def gamma_tails(shape: Value, log_x: Value) -> Tails:
    """Of Gamma(a, 1). With t = x exp(±s) in the integrals, and one integration by parts for small a:

    P(X ≤ x) = xᵃ e⁻ˣ / Γ(a + 1) · (1 + x ∫ exp(-(a + 1) s - x expm1(-s)) ds), used for x < a + 1;
    P(X > x) = xᵃ e⁻ˣ / Γ(a) · ∫ exp(a s - x expm1(s)) ds.
    """
    x = exp(log_x)
    is_below = x < shape + 1
    power = where(is_below, shape + 1, shape)

    def log_integrand(s: Value) -> Value:
        step = where(is_below, -s, s)
        return power * step - x * expm1(step)

    integral = _integral(log_integrand, power - x, x)
    factor = where(is_below, (1 + x * integral) / shape, integral)
    return from_one_tail(shape * log_x - x - lgamma(shape) + log(factor), is_below)


def beta_tails(first: Value, second: Value, log_odds: Value) -> Tails:
    """Of Beta(a, b), at the x whose odds are r = x / (1 - x). As for the gamma, with t = x exp(-s):

    P(X ≤ x) = xᵃ (1 - x)ᵇ / (a B(a, b)) · (1 + (a + b) r ∫ exp(-(a + 1) s) (1 - r expm1(-s))ᵇ⁻¹ ds),
    used for r < (a + 1) / (b + 1). Beyond that, it gives the lower tail of 1 - X.
    """
    is_below = log_odds < log((first + 1) / (second + 1))
    a, b = where(is_below, first, second), where(is_below, second, first)
    log_odds = where(is_below, log_odds, -log_odds)
    odds = exp(log_odds)
    integral = _integral(
        lambda s: (b - 1) * log1p(-odds * expm1(-s)) - (a + 1) * s,
        a + 1 - (b - 1) * odds,
        (b + 1) * odds * (1 + odds),
    )
    leading = a * log_sigmoid(log_odds) + b * log_sigmoid(-log_odds) - log(a) - log_beta(a, b)
    return from_one_tail(leading + log1p((a + b) * odds * integral), is_below)
