"""Fresh draws from a fitted guide. Call what takes `Particles` inside `isolated_pyro`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchbayes.inference.svi.compiled_elbo import cached_chunks
from torchbayes.inference.svi.elbo import Particles
from torchbayes.inference.svi.fixed_elbo import AnyParticles
from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import completed, even_normals, fresh_noise
from torchbayes.model import Draws
from torchbayes.model.trace_sites import Latent
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import in_threads, serial_torch

# The work that may go into finding log p - log q, in the units of `Target.cost`; and the fewest and most draws for it.
_RATIO_BUDGET, _RATIO_COUNTS = 5_000_000, (64, 512)
_NUMBERS_PER_TASK, _FEWEST_PER_TASK = 500_000, 16


class GuideDraws(NamedTuple):
    """Draws to judge a guide by. Later batches are made only if they are read."""

    first: Draws
    more_values: Iterator[Floats]  # Of the global parameters alone.

    @classmethod
    def of(cls, draws: Draws) -> "GuideDraws":
        return cls(draws, iter(()))


def draw_log_ratios(model: Any, particles: AnyParticles, cost: int, rng: np.random.Generator) -> Floats:
    """log p - log q, at as many draws as are cheap."""
    count = int(np.clip(_RATIO_BUDGET // cost, *_RATIO_COUNTS))
    return np.concatenate([particles.log_ratios(model, size, noise) for size, noise in _noise(particles, count, rng)])


def draw_sites(
    particles: Particles, latents: Sequence[Latent], count: int, rng: np.random.Generator
) -> Iterator[dict[str, Tensor]]:
    """Each site's values, in chunks."""
    for size, noise in _noise(particles, count, rng):
        nodes = particles.trace(size, noise).nodes
        yield {each.name: nodes[each.name]["value"].reshape(size, *each.shape)[:count] for each in latents}
        count -= size


def _noise(particles: AnyParticles, count: int, rng: np.random.Generator) -> Iterator[tuple[int, Any]]:
    """Chunks of particles, an even number in all, with their noise if the guide is one of ours."""
    shape, padded = particles.shape, count + count % 2
    even = _even_noise(shape.flow, padded, rng) if shape else None
    for some in particles.chunks(padded):
        noise = None if even is None else particles.hold(completed(even[some], particles.size, rng).astype(float))
        yield some.stop - some.start, noise


def _even_noise(flow: Flow, count: int, rng: np.random.Generator) -> Floats:
    """For the first coordinates, to which the others are linked."""
    return even_normals(count, flow.num_linked or 1, rng)


class PointDraws:
    """Draws of a guide's points on the CPU. The flow's coordinates are drawn now, and the rest are fixed now.

    So the effects can be worked out at any later time, even if a user has gone on to train the flow.
    """

    def __init__(self, shape: Shape, size: int, count: int, rng: np.random.Generator) -> None:
        self._shape, self._size, flow = shape, size, shape.flow
        self.first, even = np.empty((count, flow.size)), _even_noise(flow, count, rng)
        for some in cached_chunks(count, flow.size):
            self.first[some] = flow(completed(even[some], flow.size, rng).astype(float))[0]
        self._starts = range(0, count, max(_FEWEST_PER_TASK, _NUMBERS_PER_TASK // size))
        self._seeds = rng.integers(2**62, size=len(self._starts)).tolist()

    def whole(self, cores: int) -> Floats:
        if self._size == self.first.shape[1]:
            return self.first
        points = np.empty((len(self.first), self._size))

        def fill(start: int, seed: int) -> None:
            own, first = (each[start : start + self._starts.step] for each in (points, self.first))
            rng = np.random.default_rng(seed)
            with serial_torch():
                for some in cached_chunks(len(own), self._size, fewest_groups=2):
                    noise = fresh_noise(some.stop - some.start, self._size - first.shape[1], rng)
                    own[some] = self._shape.points(first[some], noise)

        in_threads(cores, fill, self._starts, self._seeds)
        return points
