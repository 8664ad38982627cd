"""Pyro's ELBO, for many particles at once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor

from torchbayes.engines import NativeDensity
from torchbayes.inference.svi.guide import NOISE_SITE, Guide, Shape
from torchbayes.inference.svi.noise import GROUP
from torchbayes.model import PyroProgram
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
    precision: ClassVar[type] = np.float64  # Of the effects.

    @property
    def shape(self) -> Shape | None:
        """If the guide is one of ours."""
        return self.guide.shape if isinstance(self.guide, Guide) else None

    @property
    def size(self) -> int:
        """Of our guide's noise."""
        assert isinstance(self.guide, Guide)
        return self.guide.size

    def hold(self, noise: Floats) -> Tensor:
        return torch.from_numpy(noise).to(self.device)

    def chunks(self, count: int) -> Iterator[slice]:
        # A lone particle would get no plate from Pyro, and so other shapes.
        step = GROUP * max(1, _CHUNK_SIZE.get(self.device.type, _CHUNK_SIZE["cpu"]) // self.cost // GROUP)
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def for_threads(self, count: int) -> tuple["Particles", int]:
        """Pyro's handlers are the process's, so the chunks take turns."""
        return self, 1

    def loss(self, model: PyroFunction, count: int, noise: Tensor | None) -> Tensor:
        """Minus the ELBO, times the number of particles."""
        elbo = Trace_ELBO(count, max_plate_nesting=self.plate_depth, vectorize_particles=True)
        with _FixedNoise(noise):
            return count * elbo.differentiable_loss(model, self.guide)

    def loss_and_gradient(
        self, model: PyroFunction, count: int, noise: Tensor | None, parameters: Mapping[str, Tensor]
    ) -> Floats:
        """End to end."""
        learnt = list(parameters.values())
        if self.captured and self.captured.model is model:
            return self.captured(noise, learnt).numpy(force=True)
        loss = self.loss(model, count, noise)
        pieces = (loss, *torch.autograd.grad(loss, learnt, materialize_grads=True))
        return torch.cat([each.detach().double().flatten() for each in pieces]).numpy(force=True)

    def effect_gradients(self, model: PyroFunction, flow_noise: Floats, theta: Floats, corrected: Floats) -> Floats:
        """Those of log p, by the effects' corrected noise."""
        assert isinstance(self.guide, Guide)
        shape, noise = self.guide.shape, self.hold(np.hstack([flow_noise, corrected])).requires_grad_()
        bare = replace(self, guide=Guide(Shape(shape.flow, None, shape.move), self.guide.sites))
        (gradients,) = torch.autograd.grad(bare.loss(model, len(noise), noise), noise)
        return -gradients[:, theta.shape[1] :].numpy(force=True) - corrected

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
