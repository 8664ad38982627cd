"""A free rising map of a flow's noise, which mends what the flow's few shapes and few particles leave.

    y = shift + Σ exp(t_k) H_k(ε)
    z = y exp(F φ) + M φ

The H_k add up to ε, and each rises between two knots. They are differences of the ramps (u + √(u² + c²)) / 2, with u
the distance from a knot. φ holds three polynomials in s = y / √(9 + y²) for each earlier coordinate, so the Jacobian is
triangular. s is bounded, since nothing is known of the links further out.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.inference.svi.held import reader
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate, exp, log, sqrt
from torchbayes.numerics.quadrature import normal_nodes

_KNOTS, _SOFTNESS = np.linspace(-3, 3, 7), 0.6
_NUM_FEATURES, _REACH = 3, 3.0


def _orthonormal_polynomials() -> list[list[float]]:
    """Each φ as multiples of 1, s, s² and s³: of mean zero, and orthonormal, for normal noise."""
    nodes, weights = normal_nodes(60)
    powers = np.vander(nodes / np.hypot(_REACH, nodes), 1 + _NUM_FEATURES, increasing=True)
    return np.linalg.inv(np.linalg.cholesky(powers.T * weights @ powers))[1:].tolist()


_FEATURES = _orthonormal_polynomials()


class Warped(NamedTuple):
    """The warp at some particles. Each is (particle, coordinate) unless it says otherwise."""

    ramps: Value  # As (knot, particle, coordinate), and made zero at ε = 0;
    rises: Value  # their slopes;
    radii: Value  # and √(u² + c²).
    y: Value
    slope: Value  # dy/dε
    features: Value  # φ, as (particle, feature and then earlier coordinate).
    log_widening: Value  # F φ
    widening: Value
    z: Value


class Warp(nn.Module):
    knots: Tensor
    shift: Tensor
    log_slopes: Tensor  # t, as (k, 1, coordinate)
    links: Tensor  # As (M or F, column of φ, coordinate)

    def __init__(self, size: int, num_linked: int) -> None:
        """Later coordinates follow so many first ones."""
        super().__init__()
        self.size, self.num_linked = size, num_linked
        self.register_buffer("knots", torch.tensor(_KNOTS[:, None, None]))
        self.register_buffer("shift", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("log_slopes", torch.zeros(len(_KNOTS) + 1, 1, size, dtype=torch.float64))
        self.register_buffer("links", torch.zeros(2, len(_FEATURES) * num_linked, size, dtype=torch.float64))

    @property
    def is_link(self) -> Floats:
        """Ones where M and F may have entries."""
        return np.tile(np.tri(self.size, self.num_linked, -1).T, (len(_FEATURES), 1))

    def forward(self, noise: Value) -> tuple[Value, Value, Callable[[Floats], Floats]]:
        """z and log |dz/dε|; and for arrays the way from a function's gradient by z to that by ε, with log |dz/dε|."""
        at = self.at(noise)

        def by_noise(gradient: Floats) -> Floats:
            (moves, funnels), slopes = reader(noise)(self.links), np.exp(reader(noise)(self.log_slopes))
            curvature = (np.diff(slopes, axis=0) * _SOFTNESS**2 / (2 * at.radii * at.radii * at.radii)).sum(0)
            by_y = gradient * at.widening
            by_features = (gradient @ moves.T + (by_y * at.y + 1) @ funnels.T).reshape(len(noise), len(_FEATURES), -1)
            by_y[:, : self.num_linked] += (by_features * self.feature_slopes(at.y)).sum(1)
            return by_y * at.slope + curvature / at.slope

        return at.z, (log(at.slope) + at.log_widening).sum(-1), by_noise

    def at(self, noise: Value) -> Warped:
        read = reader(noise)
        knots, slopes = read(self.knots), exp(read(self.log_slopes))
        distances, changes = noise - knots, slopes[1:] - slopes[:-1]
        radii = sqrt(distances * distances + _SOFTNESS**2)
        ramps, rises = (noise + radii - sqrt(knots * knots + _SOFTNESS**2)) / 2, (1 + distances / radii) / 2
        y, slope = read(self.shift) + slopes[0] * noise + (changes * ramps).sum(0), slopes[0] + (changes * rises).sum(0)
        first = y[:, : self.num_linked]
        s = first / sqrt(_REACH**2 + first * first)
        features = concatenate([a + s * (b + s * (c + s * d)) for a, b, c, d in _FEATURES])
        move, log_widening = features @ read(self.links)
        widening = exp(log_widening)
        return Warped(ramps, rises, radii, y, slope, features, log_widening, widening, y * widening + move)

    def feature_slopes(self, y: Floats) -> Floats:
        """dφ/dy, as (particle, feature, earlier coordinate)."""
        first = y[:, : self.num_linked]
        radius = np.sqrt(_REACH**2 + first * first)
        s, turn = first / radius, _REACH**2 / (radius * radius * radius)
        return np.stack([(b + s * (2 * c + 3 * d * s)) * turn for _, b, c, d in _FEATURES], axis=1)
