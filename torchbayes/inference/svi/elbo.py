"""Pyro's ELBO on fixed particles, as a plain function of a guide's parameters.

With the particles fixed the ELBO is smooth and deterministic, so a quasi-Newton method reaches its top in tens
of steps and knows when it is there (Giordano, Ingram and Broderick 2024; Burroni, Domke and Sheldon 2024).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor

from torchbayes.engines import NativeDensity
from torchbayes.inference.svi.guide import NOISE_SITE, Guide
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import seed_torch
from torchbayes.model.trace_sites import Latent
from torchbayes.numerics.arrays import Floats

PyroFunction = Callable[[], object]
# Particles go through the model a few at a time: about this many numbers in any one tensor.
_CHUNK_SIZE = {"cpu": 1_000_000, "cuda": 64_000_000}


@dataclass(frozen=True, eq=False)
class Particles:
    """A way to run a guide and a model on many particles at once."""

    guide: Callable[[], object]
    plate_depth: int
    cost: int  # Numbers in the largest tensors, for one particle.
    device: torch.device
    captured: Any = None  # A `CapturedLoss`, which is used for its own model.

    def chunks(self, count: int) -> Iterator[slice]:
        # A lone particle would get no plate from Pyro, and so other shapes.
        step = max(2, _CHUNK_SIZE.get(self.device.type, _CHUNK_SIZE["cpu"]) // self.cost // 2 * 2)
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def loss(self, model: PyroFunction, count: int, noise: Tensor | None) -> Tensor:
        """Minus the ELBO, times the number of particles."""
        elbo = Trace_ELBO(count, max_plate_nesting=self.plate_depth, vectorize_particles=True)
        with _FixedNoise(noise):
            return count * elbo.differentiable_loss(model, self.guide)

    @torch.no_grad()
    def trace(self, count: int, noise: Tensor | None) -> Any:
        """The guide's."""
        return self._trace(count, noise)

    @torch.no_grad()
    def log_ratios(self, model: PyroFunction, count: int, noise: Tensor | None) -> Floats:
        """log p - log q for each particle."""
        return self.differentiable_ratios(model, count, noise).numpy(force=True)

    def differentiable_ratios(self, model: PyroFunction, count: int, noise: Tensor | None) -> Tensor:
        """Unlike Pyro's ELBO, this reads no value, so it can be traced."""
        guide_trace = self._trace(count, noise)
        model_trace = poutine.trace(poutine.replay(self._plate(count)(model), guide_trace)).get_trace()
        return _log_density(model_trace, count) - _log_density(guide_trace, count)

    def _trace(self, count: int, noise: Tensor | None) -> Any:
        with _FixedNoise(noise):
            return poutine.trace(self._plate(count)(self.guide)).get_trace()

    def _plate(self, count: int) -> Any:
        return pyro.plate("particles", count, dim=-self.plate_depth - 1, device=str(self.device))


class FixedElbo:
    """Minus the ELBO. Particles are fixed by `noise` for our guides, and by reseeding for anyone else's."""

    def __init__(self, particles: Particles, parameters: Sequence[Tensor], count: int, noise: Tensor | None) -> None:
        self.particles, self.parameters, self.count, self.noise = particles, list(parameters), count, noise
        self._seed = int(torch.randint(2**31, (), device="cpu"))

    def read(self) -> Floats:
        return _flatten(self.parameters).numpy(force=True)

    def write(self, vector: Floats) -> None:
        pieces = torch.from_numpy(vector).to(self.particles.device).split([each.numel() for each in self.parameters])
        with torch.no_grad():
            for parameter, piece in zip(self.parameters, pieces, strict=True):
                parameter.copy_(piece.reshape(parameter.shape))

    def __call__(self, model: PyroFunction, vector: Floats) -> tuple[float, Floats]:
        self.write(vector)
        if self.noise is None:
            seed_torch(self._seed, self.particles.device)
        chunks = (self._of_chunk(model, some) for some in self.particles.chunks(self.count))
        total = reduce(torch.add, chunks).numpy(force=True)
        return float(total[0]), total[1:]

    def _of_chunk(self, model: PyroFunction, some: slice) -> Tensor:
        """Its share of the loss, followed by the gradient."""
        noise, captured = None if self.noise is None else self.noise[some], self.particles.captured
        if captured and captured.model is model:
            return captured(noise, self.parameters) / self.count
        loss = self.particles.loss(model, some.stop - some.start, noise) / self.count
        return _flatten([loss, *torch.autograd.grad(loss, self.parameters, materialize_grads=True)])


class BroadcastModel:
    """A user's model, made fit for a plate of particles.

    Few models broadcast as Pyro's vectorised ELBO needs (`X @ beta` does not), and one that does not can give
    a wrong number with no error. This one has the same sites, and maps the model's own density over them.
    """

    def __init__(self, program: PyroProgram, log_joint: Callable[[Tensor], Tensor] | None = None) -> None:
        """`log_joint` stands in for the program's. It takes the latents' values end to end, a row for each particle."""
        self.program, self.log_joint = program, log_joint

    def __call__(self) -> None:
        program = self.program
        values = {}
        for latent in program.latents:
            zeros = torch.zeros(latent.shape, dtype=torch.float64, device=program.device)
            placeholder = dist.Delta(zeros, event_dim=latent.event_dims).mask(False)
            values[latent.name] = pyro.sample(latent.name, placeholder).reshape(-1, *latent.shape)
        if self.log_joint:
            joint = self.log_joint(torch.cat([each.reshape(len(each), -1) for each in values.values()], dim=1).double())
        else:
            joint = program.batched(program.log_joint)(values)
        pyro.factor("_joint", joint.reshape(-1, *[1] * program.plate_depth))


class DensityModel:
    """A compiled density as a Pyro model. Its one site is the density's point."""

    def __init__(self, density: NativeDensity, cores: int) -> None:
        self.density, self.cores, shape = density, cores, torch.Size([density.size])
        self.site = Latent("point", shape, shape, event_dims=1, plates=(), is_scale=False)

    def __call__(self) -> None:
        placeholder = dist.Delta(torch.zeros(self.site.shape, dtype=torch.float64), event_dim=1).mask(False)
        pyro.factor("_joint", log_densities(self.density, pyro.sample(self.site.name, placeholder), cores=self.cores))

    def guide_like(self, guide: Guide) -> Guide:
        """A guide of this model, which shares its parameters with one whose first coordinates are the density's."""
        return Guide(
            guide.flow,
            lambda points: ({self.site.name: points}, points.new_zeros(len(points))),
            [self.site],
            guide.moves,
            guide.corrections,
        )


def log_densities(density: NativeDensity, points: Tensor, *, cores: int) -> Tensor:
    """From (particle, coordinate), as a tensor that has the density's gradient."""
    values, gradients = map(torch.from_numpy, density(points.numpy(force=True), cores))
    # The second term is zero.
    return values + torch.linalg.vecdot(gradients, points - points.detach())


class _FixedNoise(Messenger):
    def __init__(self, noise: Tensor | None) -> None:
        self.noise = noise

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] == NOISE_SITE and self.noise is not None:
            msg["value"] = self.noise.reshape(msg["fn"].shape())


def _log_density(trace: Any, count: int) -> Tensor:
    trace = poutine.util.prune_subsample_sites(trace)
    trace.compute_log_prob()
    terms = (site["log_prob"] for site in trace.nodes.values() if site["type"] == "sample")
    return sum(term.reshape(count, -1).sum(-1, dtype=torch.float64) for term in terms)  # type: ignore[return-value]


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().double().flatten() for each in tensors])
