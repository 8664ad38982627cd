"""The covariance kernels of `gp()`, by their spectral densities (Rasmussen and Williams 2006, section 4.2.1).

In D variables with length scales ℓ, and with q = Σ (ℓ_d ω_d)², the density S(ω) is sdgp² Π ℓ_d times

    (2π)^(D/2) exp(−q / 2)                                            for exp_quad,
    (2π/ν)^(D/2) Γ(ν + D/2) / Γ(ν) · (1 + q / 2ν)^(−ν − D/2)          for a Matérn kernel of smoothness ν.
"""

import math
from collections.abc import Sequence

from torchbayes.numerics import ops
from torchbayes.numerics.ops import Value

SMOOTHNESS = {"exp_quad": math.inf, "matern52": 2.5, "matern32": 1.5, "exponential": 0.5, "matern12": 0.5}


def log_spectral_density(kernel: str, frequencies: Sequence[Value], sdgp: Value, lscales: Sequence[Value]) -> Value:
    """log S, in portable arithmetic. A basis function's coefficient has the standard deviation √S.

    Args:
        frequencies: For each variable, (basis function,).
        sdgp: (..., 1), or anything else that broadcasts with a frequency.
        lscales: Like `sdgp`: one for each variable, or one for all.
    """
    half, nu = len(frequencies) / 2, SMOOTHNESS[kernel]
    if len(lscales) == 1:
        q = lscales[0] * lscales[0] * sum(each * each for each in frequencies)
        log_volume = len(frequencies) * ops.log(lscales[0])
    else:
        q = sum(lscale * lscale * (each * each) for lscale, each in zip(lscales, frequencies, strict=True))
        log_volume = sum(map(ops.log, lscales))
    log_scale = 2 * ops.log(sdgp) + log_volume
    if math.isinf(nu):
        return log_scale + half * math.log(2 * math.pi) - 0.5 * q
    constant = half * math.log(2 * math.pi / nu) + math.lgamma(nu + half) - math.lgamma(nu)
    return log_scale + constant - (nu + half) * ops.log1p(q * (0.5 / nu))
