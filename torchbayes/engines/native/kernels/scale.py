"""A group term's Λ = diag(sd) × the Cholesky factor of its correlations, and the way back from its gradient."""

import math
from typing import NamedTuple

from torchbayes.engines.native.kernels.parameters import Parameters
from torchbayes.numerics.native import Matrix, Vector, Words, compiled, inlined, load


class ScaleFactor(NamedTuple):
    parameters: int  # The address of the `Parameters`.
    sds: Words  # Positions in θ.
    partials: Words  # (coefficient × coefficient): the position of each partial correlation, or -1.
    # Workspace.
    scale: Matrix  # Λ
    gradient: Matrix
    remainders: Matrix  # What is left of each row of the correlations' factor, at each column.


@compiled
def build_scale(address: int) -> None:
    """Λ[i, j] = sd[i] z[i, j] ∏ √(1 - z[i, k]²) over k < j, from the partial correlations z, with z[i, i] = 1."""
    own = load(ScaleFactor, address)
    parameters, size = load(Parameters, own.parameters), len(own.sds)
    for i in range(size):
        remainder = parameters.values[own.sds[i]]
        for j in range(i):
            at = own.partials[i * size + j]
            own.remainders[i, j], own.scale[i, j] = remainder, 0.0
            if at >= 0:
                own.scale[i, j] = parameters.values[at] * remainder
                remainder *= math.sqrt(parameters.derivatives[at])
        own.scale[i, i] = remainder


@compiled
def scale_backward(address: int, gradient: Vector) -> None:
    own = load(ScaleFactor, address)
    parameters, size = load(Parameters, own.parameters), len(own.sds)
    for i in range(size):
        later = own.gradient[i, i] * own.scale[i, i]
        for j in range(i - 1, -1, -1):
            at = own.partials[i * size + j]
            if at >= 0:
                parameters.gradients[at] += own.gradient[i, j] * own.remainders[i, j]
                gradient[at] -= parameters.values[at] * later
                later += own.gradient[i, j] * own.scale[i, j]
        parameters.gradients[own.sds[i]] += later / parameters.values[own.sds[i]]


@inlined
def find_kappa(address: int, sigma: int) -> float:
    """1/σ², given the address of the `Parameters` and σ's position there; or 1 if that is -1."""
    return 1.0 if sigma < 0 else 1 / load(Parameters, address).values[sigma] ** 2


@inlined
def kappa_backward(address: int, sigma: int, log_kappa_gradient: float) -> None:
    parameters = load(Parameters, address)
    if sigma >= 0:
        parameters.gradients[sigma] -= 2 * log_kappa_gradient / parameters.values[sigma]
