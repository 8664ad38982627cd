"""Pyro's ELBO for one of our guides on a compiled density, worked out on arrays.

Pyro's handlers and torch's autograd take longer over one evaluation than a small model's density takes over a thousand
particles. This gives the same value and gradient, and the tests hold it to `Particles`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.engines import NativeDensity
from torchbayes.inference.svi.flow import Adjoint
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import GROUP
from torchbayes.numerics.arrays import Floats

# Numbers in a chunk of particles, so that its arrays stay in the processor's cache.
_CHUNK_SIZE = 16_000
_WORTH_THREADS = 2_000_000  # In the units of `Target.cost`.


def cached_chunks(count: int, size: int, fewest_groups: int = 1) -> Iterator[slice]:
    step = GROUP * max(fewest_groups, _CHUNK_SIZE // size // GROUP)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@dataclass(frozen=True, eq=False)
class CompiledParticles:
    """Its model is a density, and its noise is for that density's coordinates alone."""

    shape: Shape
    size: int
    cost: int  # Of one gradient.
    cores: int

    def chunks(self, count: int) -> Iterator[slice]:
        return cached_chunks(count, self.size)

    def hold(self, noise: Floats) -> Floats:
        return noise

    def loss_and_gradient(
        self, model: NativeDensity, count: int, noise: Floats, parameters: Mapping[str, Tensor]
    ) -> Floats:
        log_ratios, gradients, adjoint = self._evaluate(model, noise)
        by_name = adjoint(gradients)
        return -np.concatenate([[log_ratios.sum()], *(by_name[name].ravel() for name in parameters)])

    def log_ratios(self, model: NativeDensity, count: int, noise: Floats) -> Floats:
        return self._evaluate(model, noise)[0]

    def weigh(self, model: NativeDensity, flow_noise: Floats, rest: Floats) -> tuple[Floats, Floats]:
        """The points and their log ratios. The effects are worked out in their noise's precision."""
        theta, log_jacobians, _ = self.shape.flow(flow_noise)
        points = np.empty((len(theta), self.size))
        for some in cached_chunks(len(theta), self.size // 2 + 1):
            points[some], of_effects = self.shape.points_with_jacobian(theta[some], rest[some])
            log_jacobians[some] += of_effects
        return points, self._density(model, points)[0] + log_jacobians - _log_normal(flow_noise) - _log_normal(rest)

    def effect_gradients(self, model: NativeDensity, flow_noise: Floats, theta: Floats, corrected: Floats) -> Floats:
        gradients = self._density(model, self.shape.place(theta, corrected))[1][:, theta.shape[1] :]
        if self.shape.move:
            self.shape.move.pull_back(gradients)
        return gradients

    def _evaluate(self, model: NativeDensity, noise: Floats) -> tuple[Floats, Floats, Adjoint]:
        points, log_jacobians, adjoint = self.shape(noise)
        log_densities, gradients = self._density(model, points)
        return log_densities + log_jacobians - _log_normal(noise), gradients, adjoint

    def _density(self, model: NativeDensity, points: Floats) -> tuple[Floats, Floats]:
        return model(points, self.cores if len(points) * self.cost > _WORTH_THREADS else 1)


def _log_normal(noise: Floats) -> Floats:
    return -(np.vecdot(noise, noise, dtype=float) + noise.shape[1] * math.log(2 * math.pi)) / 2
