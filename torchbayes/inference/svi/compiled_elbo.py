"""Pyro's ELBO for one of our guides on a compiled density, worked out on arrays.

Pyro's handlers and torch's autograd take longer over one evaluation than a small model's density takes over a thousand
particles. This gives the same value and gradient, and the tests hold it to `Particles`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from torchbayes.engines import NativeDensity
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.svi.flow import Adjoint
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import GROUP
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import in_threads

# Numbers in a chunk of particles, so that its arrays stay in the processor's cache.
_CHUNK_SIZE = 32_000
_WORTH_A_THREAD = 1_000_000  # In the units of `Target.cost`.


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
    precision: ClassVar[type] = np.float32  # Of the effects.

    def chunks(self, count: int) -> Iterator[slice]:
        return cached_chunks(count, self.size)

    def for_threads(self, count: int) -> tuple["CompiledParticles", int]:
        """These particles with one thread's share of the cores, and the threads to share so many particles' chunks."""
        chunks = list(self.chunks(count))
        # The guide's own arithmetic holds Python's lock, so threads gain only where a chunk's density takes longer.
        threads = min(self.cores, len(chunks)) if self._cores_for(chunks[0].stop) > 1 else 1
        return replace(self, cores=self.cores // threads), threads

    def hold(self, noise: Floats) -> Floats:
        return noise.astype(self.precision, copy=False) if self.size > self.shape.flow.size else noise

    def loss_and_gradient(
        self, model: NativeDensity, count: int, noise: Floats, parameters: Mapping[str, Tensor]
    ) -> Floats:
        log_ratios, _, gradients, adjoint = self._evaluate(model, noise)
        by_name = adjoint.by_parameters(gradients)
        return -np.concatenate([[log_ratios.sum()], *(by_name[name].ravel() for name in parameters)])

    def log_ratios(self, model: NativeDensity, count: int, noise: Floats) -> Floats:
        return self._evaluate(model, noise)[0]

    def points(self, noise: Floats) -> tuple[Floats, Floats]:
        """With the guide's log density at each."""
        points, log_densities = np.empty(noise.shape), _log_normal(noise)
        _, threads = self.for_threads(len(noise))

        def fill(some: slice) -> None:
            points[some], log_jacobians, _ = self.shape(noise[some])
            log_densities[some] -= log_jacobians

        in_threads(threads, fill, list(self.chunks(len(noise))))
        return points, log_densities

    def weigh(self, model: CompiledDensity, noise: Floats) -> tuple[Floats, Floats]:
        """The unjoined points, and their log ratios."""
        points, of_guide = self.points(noise)
        of_model, unjoined = model.without_gradients(points, self._cores_for(len(points)))
        return unjoined, of_model - of_guide

    def pulls(self, model: NativeDensity, noise: Floats) -> tuple[Floats, Floats, Floats]:
        """The points, their log ratios, and the gradients of those by the noise."""
        points, log_ratios, pulls = np.empty(noise.shape), np.empty(len(noise)), np.empty_like(noise)
        particles, threads = self.for_threads(len(noise))

        def fill(some: slice) -> None:
            log_ratios[some], points[some], gradients, adjoint = particles._evaluate(model, noise[some])
            pulls[some] = adjoint.by_noise(gradients) + noise[some]

        in_threads(threads, fill, list(self.chunks(len(noise))))
        return points, log_ratios, pulls

    def effect_gradients(self, model: NativeDensity, flow_noise: Floats, theta: Floats, corrected: Floats) -> Floats:
        of_all = self._density(model, self.shape.place(theta, corrected))[1]
        gradients = of_all[:, theta.shape[1] :].astype(corrected.dtype)
        if self.shape.move:
            self.shape.move.pull_back(gradients)
        return gradients

    def _evaluate(self, model: NativeDensity, noise: Floats) -> tuple[Floats, Floats, Floats, Adjoint]:
        """The log ratios, the points, the density's gradients there, and the way back."""
        points, log_jacobians, adjoint = self.shape(noise)
        log_densities, gradients = self._density(model, points)
        return log_densities + log_jacobians - _log_normal(noise), points, gradients, adjoint

    def _density(self, model: NativeDensity, points: Floats) -> tuple[Floats, Floats]:
        return model(points, self._cores_for(len(points)))

    def _cores_for(self, count: int) -> int:
        return max(1, min(self.cores, count * self.cost // _WORTH_A_THREAD))


def _log_normal(noise: Floats) -> Floats:
    return -(np.vecdot(noise, noise, dtype=float) + noise.shape[1] * math.log(2 * math.pi)) / 2
