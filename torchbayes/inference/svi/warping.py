"""Fits a guide's warp by Rényi's ELBO (Li and Turner 2016), which is Pyro's `RenyiELBO` with many particles:

    L = log E[(p / q)^(1 - α)] / (1 - α)

At α = 1 this is the usual ELBO, which steers clear of any θ where the rest of the guide fits badly: if log p / q has a
variance s² given θ, the best q(θ) is p(θ) exp(-α s² / 2). Such θ lie in the tails. So the usual ELBO cuts those, and a
small α gives them back.

L has α times the gradient that the usual ELBO has on draws weighted by (p / q)^(1 - α), and α times the curvature. So
Newton's steps for the two differ only in those weights.
"""

import numpy as np

from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import completed
from torchbayes.inference.svi.ridges import ridge_coordinates
from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.warp import Warp
from torchbayes.inference.svi.warp_steps import step_warp
from torchbayes.inference.svi.weighted_errors import normalised_weights
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats

_NUM_STEPS = 3
# A draw has few stretched coordinates. So a step takes so many draws for each, as far as this much work affords, in the
# units of `Target.cost`, and within these bounds.
_DRAWS_PER_COORDINATE, _WORK, _COUNTS = 32, 20_000_000, (512, 1024)
# A step takes the first α whose weights leave this share of the effective draws.
ALPHAS, _LEAST_SHARE = (0.1, 0.3, 0.5, 0.75, 1.0), 0.15


@np.errstate(all="ignore")
def warp_guide(target: RegressionTarget, shape: Shape, effort: int, rng: np.random.Generator, cores: int) -> None:
    """Each step has fresh draws, in proportion to the effort, and many of them in the tails."""
    flow, density = shape.flow, target.pilot.density
    particles = CompiledParticles(shape, density.size, target.cost, cores)
    flow.warp = warp = (flow.warp or Warp(flow.size, flow.num_linked)).cpu()
    stretching = Stretching(flow.size, ridge_coordinates(target))
    count = effort * int(np.clip(min(_DRAWS_PER_COORDINATE * flow.size, _WORK // target.cost), *_COUNTS))
    for _ in range(_NUM_STEPS):
        first, _ = stretching.draw(count, rng)
        _, log_ratios, pulls = particles.pulls(density, completed(first, density.size, rng))
        step_warp(warp, first, renyi_weights(stretching.log_weights(first), log_ratios), pulls[:, : flow.size])
    warp.to(flow.centre.device)


def renyi_weights(log_weights: Floats, log_ratios: Floats) -> Floats:
    """`log_weights` make the draws the guide's. With thousands of effects, p / q can be too uneven for a small α."""
    for alpha in ALPHAS:
        of_guide, weights = normalised_weights(log_weights, (1 - alpha) * log_ratios)
        if of_guide @ of_guide > _LEAST_SHARE * weights @ weights:
            return weights
    return of_guide
