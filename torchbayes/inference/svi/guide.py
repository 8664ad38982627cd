"""A Pyro guide made of a flow and a change of coordinates."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from torchbayes.coordinates.maps import StructuredCoordinates
from torchbayes.coordinates.structure import Structure
from torchbayes.inference.svi.corrections import Corrections
from torchbayes.inference.svi.flow import Adjoint, Flow
from torchbayes.inference.svi.held import as_doubles, in_precision_of, reader
from torchbayes.inference.svi.low_rank import LowRankMove
from torchbayes.model import PyroProgram
from torchbayes.model.trace_sites import Latent
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate

# From (particle, coordinate) to each site's value, and the log Jacobian.
ToSites = Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]
NOISE_SITE = "_noise"


class Shape(nn.Module):
    """From standard normal noise to points, on tensors or arrays.

    The flow makes the first coordinates, which for a regression are θ. The rest are the noise that q(u | θ) turns into
    effects. Those that neither the corrections nor the move reach are left as they are, and may be left out.
    """

    def __init__(self, flow: Flow, corrections: Corrections | None = None, move: LowRankMove | None = None) -> None:
        super().__init__()
        self.flow, self.corrections, self.move = flow, corrections, move

    def forward(self, noise: Value) -> tuple[Value, Value, Adjoint]:
        """From (particle, coordinate) to points, and the log Jacobian. The adjoint overwrites its gradient."""
        count, move = self.flow.size, self.move
        (theta, log_jacobian, of_flow), effects = self.flow(as_doubles(noise[:, :count])), noise[:, count:]
        if corrected := self.corrections and self.corrections(theta, effects):
            effects, log_jacobian = self.with_corrected(effects, corrected.value), log_jacobian + corrected.log_stretch

        def by_theta_and_corrected(gradient: Floats) -> tuple[Floats, Floats]:
            by_theta, by_effects = gradient[:, :count], in_precision_of(noise, gradient[:, count:])
            if move:
                by_theta += move.pull_back(by_effects)
            return by_theta + corrected.by_theta(by_effects) if corrected else by_theta, by_effects

        def by_noise(gradient: Floats) -> Floats:
            by_theta, by_effects = by_theta_and_corrected(gradient)
            by_effects = self.with_corrected(by_effects, corrected.by_noise(by_effects)) if corrected else by_effects
            return np.hstack([of_flow.by_noise(by_theta), by_effects], dtype=noise.dtype)

        adjoint = Adjoint(lambda gradient: of_flow.by_parameters(by_theta_and_corrected(gradient)[0]), by_noise)
        return self.place(theta, effects), log_jacobian + (reader(theta)(move.log_jacobian) if move else 0.0), adjoint

    def points(self, theta: Floats, effects: Floats) -> Floats:
        """From θ and the effects' noise, with no Jacobian."""
        if corrections := self.corrections:
            shaped = corrections.shape(corrections.context(theta)[0], effects)
            effects = self.with_corrected(effects, concatenate([each.value for each in shaped]))
        return self.place(theta, effects)

    def place(self, theta: Value, corrected: Value) -> Value:
        return concatenate([theta, self.move(theta, corrected) if self.move else corrected])

    def narrow(self) -> None:
        """Halve every spread, and the effects' distance from their normal conditional's mean."""
        self.flow.narrow()
        for column in self.corrections or ():
            log_weights = column.shapes[1:, 0] - math.log(2)
            column.shapes /= 2
            column.links /= 2
            column.shapes[1:, 0] = log_weights

    @staticmethod
    def with_corrected(effects: Value, corrected: Value) -> Value:
        width = corrected.shape[1]
        return corrected if width == effects.shape[1] else concatenate([corrected, effects[:, width:]])


class Sites:
    """Where a guide's points go: the model's latent variables, and the way to their values."""

    def __init__(self, latents: Sequence[Latent], constrain: ToSites) -> None:
        self.latents, self.constrain = tuple(latents), constrain


class StructuredSites(Sites):
    """Those of a regression, found when they are first needed: to trace its Pyro model takes as long as a small fit."""

    def __init__(self, structure: Structure, device: torch.device) -> None:
        self._structure, self._device = structure, device

    @cached_property
    def latents(self) -> tuple[Latent, ...]:  # type: ignore[override]
        equations = self._structure.program.equations(self._structure.design, self._device)
        with poutine.block():  # The guide may be running under a trace.
            return PyroProgram(equations, self._device).latents

    @cached_property
    def constrain(self) -> ToSites:  # type: ignore[override]
        return StructuredCoordinates(self._structure, self._device).constrain


class Guide(nn.Module):
    """Draws standard normal noise, shapes it into points, and maps those to the sites.

    The parameters live in this module and not in Pyro's global store, so two guides never share any.
    """

    def __init__(self, shape: Shape, sites: Sites) -> None:
        super().__init__()
        self.shape, self.sites = shape, sites

    @property
    def size(self) -> int:
        return sum(latent.size for latent in self.sites.latents)

    @property
    def flow(self) -> Flow:
        return self.shape.flow

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        zero = self.flow.centre.new_zeros(())
        standard_normal = dist.Normal(zero, zero + 1).expand([self.size]).to_event(1)
        noise = pyro.sample(NOISE_SITE, standard_normal, infer={"is_auxiliary": True})
        batch = noise.shape[:-1]
        points, shape_jacobian, _ = self.shape(noise.reshape(-1, self.size))
        values, log_jacobian = self.sites.constrain(points)
        pyro.factor("_jacobian", -(shape_jacobian + log_jacobian).reshape(batch), has_rsample=True)

        plates = {each for latent in self.sites.latents for each in latent.plates}
        opened = {each: pyro.plate(*each[:2], dim=each[2], device=str(zero.device)) for each in sorted(plates)}
        result = {}
        for latent in self.sites.latents:
            outer = batch[: max(0, len(batch) - len(latent.shape) + latent.event_dims)]
            value = values[latent.name].reshape((*outer, *latent.shape))
            with ExitStack() as stack:
                for each in latent.plates:
                    stack.enter_context(opened[each])
                result[latent.name] = pyro.sample(latent.name, dist.Delta(value, event_dim=latent.event_dims))
        return result
