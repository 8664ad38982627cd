"""Splits a posterior with several modes into parts that have one each.

With t_k a Student density at mode k, weighted by that mode's Laplace mass, the shares r_k = t_k / Σ t are smooth and
add up to one. So p = Σ p r_k exactly, however rough the t_k are. Each part p r_k can be sampled in the coordinates and
metric that suit it, and its integral is its weight in the mixture (umbrella sampling: Torrie and Valleau 1977).
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from torchbayes.engines.density import Density
from torchbayes.engines.native.density import SIGNATURE, NativeDensity
from torchbayes.inference.modes.laplace import Mode
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.native import Cube, Matrix, Packed, Vector, c_function, call, load, vector_at, zeros
from torchbayes.numerics.vectors import add, assign, dot, fill

# With normal tails, a share would fall like a wall between two modes. With very heavy ones, a part would have mass at
# the other modes, which its chains could not reach.
_DEGREES = 16


def part_of(density: Density, modes: Sequence[Mode], number: int) -> Density:
    """p r_k"""
    if isinstance(density, NativeDensity):
        return Share(modes, number, density)
    return _Product(density, Share(modes, number))


class Share(NativeDensity):
    """r_k, times a density if one is given. It depends on the coordinates that the modes share."""

    def __init__(self, modes: Sequence[Mode], number: int, density: NativeDensity | None = None) -> None:
        heads = [mode.shared for mode in modes]
        self.size, self.address = len(modes[number].geometry.centre), _compiled_part().address
        self._density, self._number = density, number
        self._fields = (
            np.stack([head.centre for head in heads]),
            np.array([head.whitening() for head in heads], order="C"),
            np.array([mode.log_mass - head.log_volume for mode, head in zip(modes, heads, strict=True)]),
        )

    def workspace(self) -> Packed:
        inner, shape = self._density and self._density.workspace(), self._fields[0].shape
        addresses = (self._density.address, inner.address) if self._density and inner else (0, 0)
        scratch = zeros(shape[1]), zeros(shape[0]), zeros(*shape)
        return Packed(_Part(*addresses, self.size, self._number, *self._fields, *scratch), keep=inner)


class _Product(Density):
    def __init__(self, *factors: Density) -> None:
        self.factors, self.size = factors, factors[0].size

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        with np.errstate(invalid="ignore"):
            log_densities, gradients = map(sum, zip(*(factor(points) for factor in self.factors), strict=True))
        return log_densities, gradients  # type: ignore[return-value]


class _Part(NamedTuple):
    density: int  # A C function, or 0 for none,
    workspace: int  # and its first argument.
    size: int
    number: int
    centres: Matrix
    whitenings: Cube
    log_weights: Vector
    # Workspace.
    gap: Vector
    log_students: Vector  # log t, for each mode,
    gradients: Matrix  # and its gradient.


def _part_of_a_posterior(address: int, point_pointer: Any, gradient_pointer: Any) -> float:
    own = load(_Part, address)
    point, gradient = vector_at(point_pointer, own.size), vector_at(gradient_pointer, own.size)
    fill(gradient, 0.0)
    log_density = call(own.density, (own.workspace, point, gradient)) if own.density else 0.0
    power, largest, total = _DEGREES + len(own.gap), -math.inf, 0.0
    for k in range(len(own.centres)):
        assign(own.gap, -1.0, own.centres[k])
        add(own.gap, 1.0, point)
        fill(own.gradients[k], 0.0)
        spread = float(_DEGREES)
        for i in range(len(own.gap)):
            whitened = dot(own.gap, own.whitenings[k, i])
            spread += whitened * whitened
            add(own.gradients[k], whitened, own.whitenings[k, i])
        assign(own.gradients[k], -power / spread, own.gradients[k])
        own.log_students[k] = own.log_weights[k] - power / 2 * math.log(spread)
        largest = max(largest, own.log_students[k])
    for k in range(len(own.centres)):
        total += math.exp(own.log_students[k] - largest)
    for k in range(len(own.centres)):
        share = math.exp(own.log_students[k] - largest) / total
        add(gradient[: len(own.gap)], (k == own.number) - share, own.gradients[k])
    return log_density + own.log_students[own.number] - largest - math.log(total)


@cache
def _compiled_part() -> Any:
    return c_function(_part_of_a_posterior, SIGNATURE)
