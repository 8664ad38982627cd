"""A Pyro guide made of a flow and a change of coordinates, and the noise that drives it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from torchbayes.inference.flow import Flow
from torchbayes.program.trace_sites import Latent

# From (particle, size) to each site's value and the log Jacobian.
Constrain = Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]
NOISE_SITE = "_noise"
# Later Sobol coordinates are strongly dependent in pairs, which a flow would learn. They get a Latin hypercube.
_MOST_SOBOL = 4


class Guide(nn.Module):
    """Draws standard normal noise, shapes it by the flow, and maps the result to the sites.

    For a regression the flow's coordinates are θ and the noise that `constrain` turns into q(u | θ).
    The parameters live in this module and not in Pyro's global store, so two guides never share any.
    """

    def __init__(self, flow: Flow, constrain: Constrain, latents: Sequence[Latent]) -> None:
        super().__init__()
        self.flow, self.constrain, self.latents = flow, constrain, tuple(latents)
        self.size = flow.size

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        zero = self.flow.centre.new_zeros(())
        standard_normal = dist.Normal(zero, zero + 1).expand([self.size]).to_event(1)
        noise = pyro.sample(NOISE_SITE, standard_normal, infer={"is_auxiliary": True})
        batch = noise.shape[:-1]
        points, flow_jacobian = self.flow(noise.reshape(-1, self.size))
        values, log_jacobian = self.constrain(points)
        pyro.factor("_jacobian", -(flow_jacobian + log_jacobian).reshape(batch), has_rsample=True)

        plates = {each for latent in self.latents for each in latent.plates}
        opened = {each: pyro.plate(*each[:2], dim=each[2], device=str(zero.device)) for each in sorted(plates)}
        result = {}
        for latent in self.latents:
            outer = batch[: max(0, len(batch) - len(latent.shape) + latent.event_dims)]
            value = values[latent.name].reshape((*outer, *latent.shape))
            with ExitStack() as stack:
                for each in latent.plates:
                    stack.enter_context(opened[each])
                result[latent.name] = pyro.sample(latent.name, dist.Delta(value, event_dim=latent.event_dims))
        return result


def even_normals(count: int, size: int) -> Tensor:
    """Standard normal draws, in random order, that cover the space more evenly than independent ones."""
    seed, num_sobol = int(torch.randint(2**31, ())), min(size, _MOST_SOBOL)
    sobol = torch.quasirandom.SobolEngine(num_sobol, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    strata = torch.rand(size - num_sobol, count).argsort().T
    latin = (strata + torch.rand(strata.shape, dtype=torch.float64)) / count
    shares = torch.cat([sobol[torch.randperm(count)], latin], dim=1)
    return torch.special.ndtri(shares.clamp(2**-31, 1 - 2**-31))


def balanced_noise(count: int, num_whitened: int, size: int) -> Tensor:
    """Fixed particles for the ELBO: mirrored pairs of unit variance, uncorrelated with the first coordinates.

    With these moments exact, the ELBO is exact for a normal posterior from very few particles.
    """
    half = even_normals(count // 2, size)
    head = torch.linalg.qr(half[:, :num_whitened]).Q
    half = torch.cat([head, half[:, num_whitened:] - head @ (head.T @ half[:, num_whitened:])], dim=1)
    half /= half.square().mean(dim=0).sqrt()
    return torch.stack([half, -half], dim=1).flatten(0, 1)
