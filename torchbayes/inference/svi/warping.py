"""Fits the warp that ends a refinement. Each step has fresh draws, many of them in the tails."""

import numpy as np
from scipy.special import softmax

from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import completed
from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.warp import Warp
from torchbayes.inference.targets import RegressionTarget

_NUM_STEPS, _NUM_DRAWS = 2, 512


@np.errstate(all="ignore")
def warp_guide(target: RegressionTarget, shape: Shape, rng: np.random.Generator, cores: int) -> None:
    flow, density = shape.flow, target.pilot.density
    particles = CompiledParticles(shape, density.size, target.cost, cores)
    flow.warp, stretching = Warp(flow.size), Stretching(flow.size, target.structure.num_scales)
    for _ in range(_NUM_STEPS):
        first, _ = stretching.draw(_NUM_DRAWS, rng)
        pulls = particles.pulls(density, completed(first, density.size, rng))[2]
        flow.warp.step(first, softmax(stretching.log_weights(first)), pulls[:, : flow.size])
    flow.warp.to(flow.centre.device)
