"""A free rising map of each coordinate of a flow's noise, which mends the marginals that its few shapes leave.

    z = shift + Σ exp(t_k) H_k(ε)

The H_k add up to ε, and each rises between two knots. They are differences of the ramps (u + √(u² + c²)) / 2, with u
the distance from a knot.

It is fitted by Newton's steps on the ELBO. With δ = log p - log q, a parameter that moves ε by v gains E[v ∂δ/∂ε], and
near the top the curvature is Fisher's, F = E[v v' + v̇ v̇']. The error of that gradient vanishes with δ (Roeder, Wu and
Duvenaud 2017). So weighted draws that reach far out can place the tails, where few of the flow's own particles lie.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from torchbayes.inference.svi.held import reader
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, log, sqrt

_KNOTS, _SOFTNESS = np.linspace(-2, 2, 5), 0.6
# F holds only nearby, so no t_k moves further than this in a step. One wild draw must not drown the rest.
_LONGEST_STEP, _LARGEST_PULL = 0.7, 5.0


class Warp(nn.Module):
    knots: Tensor
    shift: Tensor
    log_slopes: Tensor  # t, as (k, 1, coordinate)

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.tensor(_KNOTS[:, None, None]))
        self.register_buffer("shift", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("log_slopes", torch.zeros(len(_KNOTS) + 1, 1, size, dtype=torch.float64))

    def forward(self, noise: Value) -> tuple[Value, Value, Callable[[Floats], Floats]]:
        """z and log |dz/dε|; and for arrays the way from a function's gradient by z to that by ε, with log |dz/dε|."""
        read = reader(noise)
        slopes, (ramps, rises, radii) = exp(read(self.log_slopes)), self._ramps(noise)
        changes = slopes[1:] - slopes[:-1]
        slope = slopes[0] + (changes * rises).sum(0)

        def by_noise(gradient: Floats) -> Floats:
            return gradient * slope + (changes * _SOFTNESS**2 / (2 * radii * radii * radii)).sum(0) / slope

        return read(self.shift) + slopes[0] * noise + (changes * ramps).sum(0), log(slope).sum(-1), by_noise

    def step(self, noise: Floats, weights: Floats, pulls: Floats) -> None:
        """On the CPU. The weights make the noise standard normal, and add up to 1. `pulls` are ∂δ/∂ε."""
        log_slopes, (ramps, rises, _) = self.log_slopes.numpy(), self._ramps(noise)
        ones = np.ones((1, *noise.shape))
        values, slopes = (
            -np.diff(each, axis=0, prepend=first, append=0) * np.exp(log_slopes)
            for first, each in ((noise[None], ramps), (ones, rises))
        )
        # v and v̇, as (coordinate, parameter, draw).
        moves, stretches = (
            (np.vstack(each) / slopes.sum(axis=0)).transpose(2, 0, 1) for each in ([ones, values], [0 * ones, slopes])
        )
        roots = np.linalg.inv(np.linalg.cholesky(moves * weights @ moves.mT + stretches * weights @ stretches.mT))
        terms = roots @ moves * (weights * np.nan_to_num(pulls.T).clip(-_LARGEST_PULL, _LARGEST_PULL))[:, None]
        gradients = terms.sum(axis=-1)
        # Each coordinate takes the share of its step that is not noise (James and Stein 1961).
        rates = 1 - (terms**2).sum(axis=(1, 2)) / np.vecdot(gradients, gradients).clip(min=1e-300)
        steps = (roots.mT @ gradients[..., None])[..., 0].T * rates.clip(min=0)
        steps *= _LONGEST_STEP / np.abs(steps).max(axis=0).clip(min=_LONGEST_STEP)
        self.shift.numpy()[:] += steps[0]
        log_slopes += steps[1:, None]

    def _ramps(self, noise: Value) -> tuple[Value, Value, Value]:
        """As (knot, particle, coordinate): the ramps, which are made zero at ε = 0; their slopes; and √(u² + c²)."""
        knots = reader(noise)(self.knots)
        distances = noise - knots
        radii = sqrt(distances * distances + _SOFTNESS**2)
        return (noise + radii - sqrt(knots * knots + _SOFTNESS**2)) / 2, (1 + distances / radii) / 2, radii
