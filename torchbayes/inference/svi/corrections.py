"""Corrections to the normal conditional of group effects that are too many for a flow to learn.

An effect that rests on a few binary or count rows is skewed. Ignoring that costs the ELBO a little for each level, and
the cost varies with θ, so with J levels it pulls θ aside by a multiple of √J posterior sds. Here each effect's noise ε
becomes ε + Σ c f, with coefficients c of its own. With r = √(4 + ε²), the features f are

    1,  ε,  r,  ε / r                   a shift, a scale, a skew and the tails
    ε_b,  r_b - E r,  ε ε_b / r_b       a link, a bend and a funnel, for each earlier coefficient b of the same level

So many c would overfit fixed particles. They take stochastic natural-gradient steps on the ELBO instead:

    c += rate × F⁻¹ mean(e f),    F = E[f fᵀ + (df/dε) (df/dε)ᵀ],    e = d(log p - log q) / dε

where F is the Fisher information at c = 0. A step's error vanishes with e as the guide nears the posterior (Roeder,
Wu and Duvenaud 2017), so a few particles are enough for any number of levels.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
_WEIGHTS /= _WEIGHTS.sum()
_RADII = np.sqrt(4 + _NODES**2)
_MEAN_RADIUS = float(_WEIGHTS @ _RADII)
# F holds only near c = 0, so no step moves an effect's density further than this, in sds.
_LONGEST_STEP = 0.5
# The map's derivative stays above this, so that it is one to one.
_LEAST_SLOPE = 0.1


class _Noise(NamedTuple):
    """Of one coefficient, as (particle, level)."""

    value: Tensor  # ε
    radius: Tensor  # r
    sine: Tensor  # ε / r


class Corrections(nn.Module):
    def __init__(self, start: int, shapes: Sequence[tuple[int, int]]) -> None:
        """The coordinates from `start` on are the effects of stages with these shapes: (coefficient, level)."""
        super().__init__()
        self.start, self.shapes = start, tuple(shapes)
        self.columns = nn.ModuleList(_Column(number, levels) for size, levels in shapes for number in range(size))

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """From (particle, coordinate) to the corrected noise, and the log Jacobian."""
        pieces, log_jacobian = [noise[:, : self.start]], noise.new_zeros(())
        for column, (earlier, own) in zip(self.columns, self._by_column(noise), strict=True):
            corrected, derivative = column(earlier, own)
            pieces.append(corrected)
            log_jacobian = log_jacobian + derivative.log().sum(-1)
        return torch.cat(pieces, dim=-1), log_jacobian

    def step(self, chunks: Iterable[tuple[Tensor, Tensor]], rate: float) -> None:
        """Each chunk is the noise of some fresh particles, and their e."""
        columns = cast(Sequence[_Column], self.columns)
        sums, count = [torch.zeros_like(column.coefficients) for column in columns], 0
        for noise, errors in chunks:
            # A particle that the model rules out says nothing of the way to go.
            by_column = self._split(errors.nan_to_num(0, 0, 0))
            for total, (earlier, own), error in zip(sums, self._by_column(noise), by_column, strict=True):
                total += torch.stack([(error * feature).sum(0) for feature in _features(earlier, own)])
            count += len(noise)
        for column, total in zip(columns, sums, strict=True):
            column.step(total / count, rate)

    def _split(self, values: Tensor) -> Sequence[Tensor]:
        return values[:, self.start :].split([levels for size, levels in self.shapes for _ in range(size)], dim=-1)

    def _by_column(self, noise: Tensor) -> Iterator[tuple[list[_Noise], _Noise]]:
        """Each coefficient's noise, after that of the earlier ones of its stage."""
        values = iter(self._split(noise))
        for size, _ in self.shapes:
            earlier: list[_Noise] = []
            for _, value in zip(range(size), values, strict=False):
                radius = (4 + value * value).sqrt()
                yield earlier, (own := _Noise(value, radius, value / radius))
                earlier = [*earlier, own]


class _Column(nn.Module):
    """The c of one coefficient of a stage, as (feature, level)."""

    coefficients: Tensor
    inverse_information: Tensor

    def __init__(self, num_earlier: int, num_levels: int) -> None:
        super().__init__()
        information = _information(num_earlier)
        self.register_buffer("inverse_information", torch.tensor(np.linalg.inv(information)))
        self.register_buffer("coefficients", torch.zeros(len(information), num_levels, dtype=torch.float64))

    def forward(self, earlier: list[_Noise], own: _Noise) -> tuple[Tensor, Tensor]:
        """ε + Σ c f, and its derivative by ε."""
        shift, scale, skew, tails, *others = self.coefficients
        rest, stretch = shift.addcmul(skew, own.radius).addcmul(tails, own.sine), 1 + scale
        for other, link, bend, funnel in zip(earlier, others[::3], others[1::3], others[2::3], strict=True):
            rest = rest.addcmul(link, other.value).addcmul(bend, other.radius - _MEAN_RADIUS)
            stretch = stretch.addcmul(funnel, other.sine)
        return rest.addcmul(stretch, own.value), stretch.addcmul(skew, own.sine).addcdiv(4 * tails, own.radius**3)

    def step(self, gradient: Tensor, rate: float) -> None:
        step = self.inverse_information @ gradient
        self.coefficients += step * (_LONGEST_STEP / (step * gradient).sum(0).sqrt()).clamp(max=rate)
        # The most that can be taken from the derivative, since |ε / r| < 1 and 0 < 4 / r³ ≤ 1/2.
        _, scale, skew, tails, *others = self.coefficients
        loss = skew.abs() + sum(funnel.abs() for funnel in others[2::3]) - scale - tails.clamp(max=0) / 2
        self.coefficients[1:] *= (1 - _LEAST_SLOPE) / loss.clamp(min=1 - _LEAST_SLOPE)


def _features(earlier: list[_Noise], own: _Noise) -> Iterator[Tensor | float]:
    yield from (1, *own)
    for other in earlier:
        yield from (other.value, other.radius - _MEAN_RADIUS, own.value * other.sine)


def _information(num_earlier: int) -> np.ndarray:
    """F, by quadrature."""
    ones, sines = np.ones(len(_NODES)), _NODES / _RADII
    values, derivatives = np.array([ones, _NODES, _RADII, sines]), np.array([0 * ones, ones, sines, 4 / _RADII**3])
    own = (values * _WEIGHTS) @ values.T + (derivatives * _WEIGHTS) @ derivatives.T
    return block_diag(own, *[1, _WEIGHTS @ (_RADII - _MEAN_RADIUS) ** 2, 2 * _WEIGHTS @ sines**2] * num_earlier)
