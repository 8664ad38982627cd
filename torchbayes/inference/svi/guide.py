"""A Pyro guide made of a flow and a change of coordinates, and the noise that drives it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from torchbayes.inference.svi.corrections import Corrections
from torchbayes.inference.svi.flow import Flow
from torchbayes.model.trace_sites import Latent

# From (particle, coordinate) to other points, or to each site's value; and the log Jacobian.
Move = Callable[[Tensor], tuple[Tensor, Tensor]]
ToSites = Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]
NOISE_SITE = "_noise"
# Later Sobol coordinates are strongly dependent in pairs, which a flow would learn. They get a Latin hypercube.
_MOST_SOBOL = 4


class Guide(nn.Module):
    """Draws standard normal noise, shapes its first coordinates by the flow and the moves, and maps it to the sites.

    For a regression the coordinates are θ and the noise that `to_sites` turns into q(u | θ).
    The parameters live in this module and not in Pyro's global store, so two guides never share any.
    """

    def __init__(
        self,
        flow: Flow,
        to_sites: ToSites,
        latents: Sequence[Latent],
        moves: Sequence[Move] = (),
        corrections: Corrections | None = None,
    ) -> None:
        super().__init__()
        self.flow, self.to_sites, self.latents, self.moves = flow, to_sites, tuple(latents), tuple(moves)
        self.corrections = corrections
        self.size = sum(latent.size for latent in latents)

    def shape(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """From noise, (particle, size), to points, and the log Jacobian."""
        noise, log_jacobian = self.corrections(noise) if self.corrections else (noise, noise.new_zeros(()))
        first, flow_jacobian = self.flow(noise[:, : self.flow.size])
        first, move_jacobian = self.move(first)
        return torch.cat([first, noise[:, self.flow.size :]], dim=-1), log_jacobian + flow_jacobian + move_jacobian

    def move(self, points: Tensor) -> tuple[Tensor, Tensor]:
        log_jacobian = points.new_zeros(())
        for move in self.moves:
            points, log_stretch = move(points)
            log_jacobian = log_jacobian + log_stretch
        return points, log_jacobian

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        zero = self.flow.centre.new_zeros(())
        standard_normal = dist.Normal(zero, zero + 1).expand([self.size]).to_event(1)
        noise = pyro.sample(NOISE_SITE, standard_normal, infer={"is_auxiliary": True})
        batch = noise.shape[:-1]
        points, shape_jacobian = self.shape(noise.reshape(-1, self.size))
        values, log_jacobian = self.to_sites(points)
        pyro.factor("_jacobian", -(shape_jacobian + log_jacobian).reshape(batch), has_rsample=True)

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


def fresh_noise(count: int, size: int, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Drawn in single precision, which torch does several times as fast."""
    return torch.randn(count, size, dtype=torch.float32, device=device, generator=generator).double()


def even_normals(count: int, size: int) -> Tensor:
    """Standard normal draws, in random order, that cover the space more evenly than independent ones."""
    seed, num_sobol = int(torch.randint(2**31, ())), min(size, _MOST_SOBOL)
    sobol = torch.quasirandom.SobolEngine(num_sobol, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    shares = torch.cat([sobol[torch.randperm(count)], _latin(count, size - num_sobol)], dim=1)
    return torch.special.ndtri(shares.clamp(2**-31, 1 - 2**-31))


def balanced_noise(count: int, num_whitened: int, num_learnt: int, size: int) -> Tensor:
    """Fixed particles for the ELBO, in mirrored pairs. `count` is a multiple of 4.

    The coordinates that the flow learns have unit variance, and are uncorrelated with the first `num_whitened`.
    With these moments exact, the ELBO is exact for a normal posterior from very few particles.

    Forcing those moments bends the higher ones, and over thousands of group effects that bias would add up. So the
    other coordinates are true normal draws. Both of a pair get the same, and the next pair their mirror image.
    """
    half = even_normals(count // 2, num_learnt)
    head = torch.linalg.qr(half[:, :num_whitened]).Q
    half = torch.cat([head, half[:, num_whitened:] - head @ (head.T @ half[:, num_whitened:])], dim=1)
    half /= half.square().mean(dim=0).sqrt()
    # One draw from each stratum of |ε|.
    sizes = torch.special.ndtri((1 - _latin(count // 4, size - num_learnt) / 2).clamp(max=1 - 2**-31))
    rest = _mirrored(sizes * (2 * torch.randint(2, sizes.shape) - 1))
    return torch.cat([_mirrored(half), rest.repeat_interleave(2, dim=0)], dim=1)


def _mirrored(noise: Tensor) -> Tensor:
    return torch.stack([noise, -noise], dim=1).flatten(0, 1)


def _latin(count: int, size: int) -> Tensor:
    """Uniform draws, (count, size), with one in each of a coordinate's `count` equal parts."""
    strata = torch.rand(size, count).argsort().T
    return (strata + torch.rand(strata.shape, dtype=torch.float64)) / count
