"""The ELBO on fixed particles, as a plain function of a guide's parameters.

With the particles fixed the ELBO is smooth and deterministic, so a quasi-Newton method reaches its top in a few
steps and knows when it is there (Giordano, Ingram and Broderick 2024; Burroni, Domke and Sheldon 2024).
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.elbo import Particles
from torchbayes.inference.svi.flow import CURVATURES
from torchbayes.model.pyro_state import seed_torch
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import lazily_in_threads

AnyParticles = Particles | CompiledParticles
# The penalty's k, and its d times the root of the number of particles.
_SHRINKAGE, _CHANCE_SIZE = 2.5, 0.16


class FixedElbo:
    """Minus the ELBO, and its gradient."""

    def __init__(self, particles: AnyParticles, parameters: Mapping[str, Tensor], count: int, noise: Any) -> None:
        self.particles, self.parameters, self.count, self.noise = particles, parameters, count, noise

    def read(self) -> Floats:
        return np.concatenate([each.numpy(force=True).ravel() for each in self.parameters.values()], dtype=float)

    def write(self, vector: Floats) -> None:
        start = 0
        for parameter in self.parameters.values():
            piece = vector[start : (start := start + parameter.numel())]
            parameter.detach().copy_(torch.from_numpy(piece.reshape(parameter.shape)))

    def __call__(self, model: Any, vector: Floats) -> tuple[float, Floats]:
        self.write(vector)
        particles, threads = self.particles.for_threads(self.count)

        def of_chunk(some: slice) -> Floats:
            noise: Any = None if self.noise is None else self.noise[some]
            return particles.loss_and_gradient(model, some.stop - some.start, noise, self.parameters)

        total = sum(lazily_in_threads(threads, of_chunk, list(particles.chunks(self.count))), np.zeros(1 + len(vector)))
        return float(total[0] / self.count), total[1:] / self.count


class ReseededElbo(FixedElbo):
    """For anyone's guide, which draws the same particles from the same seed."""

    def __init__(self, particles: Particles, parameters: Collection[Tensor], count: int) -> None:
        super().__init__(particles, {str(number): each for number, each in enumerate(parameters)}, count, None)
        self._seed, self._device = int(torch.randint(2**31, (), device="cpu")), particles.device

    def __call__(self, model: Any, vector: Floats) -> tuple[float, Floats]:
        seed_torch(self._seed, self._device)
        return super().__call__(model, vector)


class FlowElbo(FixedElbo):
    """For some parameters of a flow, each in the unit in which the ELBO's curvature is about 1.

    Even a normal posterior would seem skewed and bent to a few particles. That gradient is known, and is taken away
    as a control variate. So the flow stays at the pilot's normal where that is enough.

    From such a start, few pairs of coordinates need coupling, but hundreds would each fit a little of the particles'
    noise. Those that are `sparse` pay k d (√(d² + c²) - d) for a value c, which is a smooth lasso (Tibshirani 1996). It
    divides a small value by 1 + k, and takes only k d from a large one.
    """

    def __init__(
        self, particles: AnyParticles, names: Collection[str], noise: Floats, sparse: Collection[str] = ()
    ) -> None:
        assert particles.shape
        self.shape = particles.shape
        flow = self.shape.flow
        super().__init__(
            particles, {name: flow.get_parameter(name) for name in names}, len(noise), particles.hold(noise)
        )
        errors = flow.errors_of_particles(noise[:, : flow.size])
        self._units = np.concatenate([np.full(errors[name].size, CURVATURES[name] ** -0.5) for name in names])
        self._control = self._units * np.concatenate([errors[name].ravel() for name in names])
        self._shrinkage = np.concatenate([np.full(errors[name].size, _SHRINKAGE * (name in sparse)) for name in names])

    def read(self) -> Floats:
        return super().read() / self._units

    def write(self, vector: Floats) -> None:
        super().write(vector * self._units)

    def __call__(self, model: Any, vector: Floats) -> tuple[float, Floats]:
        loss, gradient = super().__call__(model, vector)
        variance = _CHANCE_SIZE**2 / self.count
        roots = np.sqrt(1 + vector**2 / variance)
        loss += float(self._control @ vector + variance * self._shrinkage @ (roots - 1))
        return loss, gradient * self._units + self._control + self._shrinkage * vector / roots
