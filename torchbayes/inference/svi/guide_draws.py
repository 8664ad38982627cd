"""Fresh draws from a fitted guide. Call these functions inside `isolated_pyro`."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbayes.inference.svi.elbo import Particles, PyroFunction
from torchbayes.inference.svi.guide import Guide, even_normals, fresh_noise
from torchbayes.model.trace_sites import Latent
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import in_threads, serial_torch

# Numbers that the model may work through to find log p - log q, and the fewest and most draws that get it.
_RATIO_BUDGET, _RATIO_COUNTS = 3_000_000, (64, 2048)


def draw_log_ratios(model: PyroFunction, particles: Particles) -> Floats:
    """log p - log q, at as many draws as are cheap."""
    count = int(np.clip(_RATIO_BUDGET // particles.cost, *_RATIO_COUNTS))
    return np.concatenate([particles.log_ratios(model, size, noise) for size, noise in _noise(particles, count)])


def draw_sites(particles: Particles, latents: Sequence[Latent], count: int) -> Iterator[dict[str, Tensor]]:
    """Each site's values, in chunks."""
    for size, noise in _noise(particles, count):
        nodes = particles.trace(size, noise).nodes
        yield {each.name: nodes[each.name]["value"].reshape(size, *each.shape)[:count] for each in latents}
        count -= size


def _noise(particles: Particles, count: int) -> Iterator[tuple[int, Tensor | None]]:
    """Chunks of an even number of particles, `count` at least, with their noise if the guide is one of ours."""
    guide, padded = particles.guide, count + count % 2
    even = _even_noise(guide, padded).to(particles.device) if isinstance(guide, Guide) else None
    for some in particles.chunks(padded):
        size, noise = some.stop - some.start, None
        if even is not None:
            noise = fresh_noise(size, guide.size, particles.device)  # type: ignore[attr-defined]
            noise[:, : even.shape[1]] = even[some]
        yield size, noise


def _even_noise(guide: Guide, count: int) -> Tensor:
    """For the first coordinates, to which the others are linked."""
    return even_normals(count, guide.flow.links.shape[1] or 1)


class PointDraws:
    """Draws of a guide's points on the CPU. They are fixed when this is made, and can be worked out at any time after.

    The linked coordinates depend on no others, so they can be had alone.
    """

    def __init__(self, particles: Particles, count: int) -> None:
        assert isinstance(particles.guide, Guide)
        guide = particles.guide
        # With a copy of the flow, since a user may go on to train the guide.
        self._guide = Guide(deepcopy(guide.flow), guide.to_sites, guide.latents, guide.moves, guide.corrections)
        self._linked_noise, self._chunks = _even_noise(guide, count), list(particles.chunks(count))
        self._seeds = torch.randint(2**62, (len(self._chunks),)).tolist()

    @torch.no_grad()
    def linked(self) -> Floats:
        flow, width = self._guide.flow, self._linked_noise.shape[1]
        points = flow(pad(self._linked_noise, (0, flow.num_learnt - width)))[0][:, :width]
        return self._guide.move(points)[0].numpy()

    def whole(self, cores: int) -> Floats:
        points = np.empty((len(self._linked_noise), self._guide.size))

        def fill(some: slice, seed: int) -> None:
            with torch.no_grad(), serial_torch():
                generator, linked = torch.Generator().manual_seed(seed), self._linked_noise[some]
                noise = fresh_noise(len(linked), self._guide.size, linked.device, generator)
                noise[:, : linked.shape[1]] = linked
                points[some] = self._guide.shape(noise)[0].numpy()

        in_threads(cores, fill, self._chunks, self._seeds)
        return points
