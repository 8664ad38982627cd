"""Fresh draws from a fitted guide. Call everything here inside `isolated_pyro`."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Floats
from torchbayes.inference.elbo import Model, Particles
from torchbayes.inference.guide import Guide, even_normals, fresh_noise
from torchbayes.program.trace_sites import Latent

# Numbers that the model may work through to find log p - log q, and the fewest and most draws that get it.
_RATIO_BUDGET, _RATIO_COUNTS = 12_000_000, (64, 2048)


def draw_sites(
    model: Model, particles: Particles, latents: Sequence[Latent], count: int
) -> Iterator[tuple[dict[str, Tensor], Floats | None]]:
    """In chunks: each site's values and, for as many as are cheap, log p - log q."""
    guide, padded = particles.guide, count + count % 2
    num_ratios = np.clip(_RATIO_BUDGET // particles.cost, *_RATIO_COUNTS)
    if isinstance(guide, Guide):
        even = even_normals(padded, guide.flow.links.shape[1] or 1).to(particles.device)
    for some in particles.chunks(padded):
        size, noise = some.stop - some.start, None
        if isinstance(guide, Guide):
            noise = fresh_noise(size, guide.size, particles.device)
            noise[:, : even.shape[1]] = even[some]
        trace, ratios = particles.trace(model if some.start < num_ratios else None, size, noise)
        kept = slice(count - some.start)
        values = {each.name: trace.nodes[each.name]["value"].reshape(size, *each.shape)[kept] for each in latents}
        yield values, None if ratios is None else ratios[kept]
