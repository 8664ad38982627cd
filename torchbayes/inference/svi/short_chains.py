"""Judges a guide's draws against short Markov chains on the true posterior.

They estimate the true means and intervals in any dimension (as in Wang, Kasprzak and Huggins 2023), and run only until
the verdict is clear. This module is their schedule, `evidence` keeps their draws, and `decision` says what those show.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np

from torchbayes.engines import Geometry
from torchbayes.inference.nuts.chains import Chains, NutsOptions, dispersed_starts
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.svi.decision import SLOW, WORTH_REFINING
from torchbayes.inference.svi.evidence import Evidence
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.numerics.arrays import Floats

# The first round's draws in each chain, times the square of the limit on the log width. An exact guide needs so many.
_FIRST_DRAWS, _GROWTH = 8.0, 1.5
# The chains stop at so many gradients, or so many times the target's cost, but not before they have had a few rounds.
_MOST_GRADIENTS, _BUDGET, _FEWEST_ROUNDS = 200_000, 6e10, 3
_CAREFUL = 0.9  # The acceptance rate of NUTS, which takes over where quarter turns are slow.
# NUTS goes on for half a turn, which takes x to near -x: good for a mean, but no news of |x|. A quarter turn gives an
# independent draw. A little more suits the coordinates that are wider than the metric has them.
_QUARTER_TURN = 1.7


def judge(
    target: Target,
    guide: GuideDraws,
    *,
    seed: np.random.SeedSequence,
    cores: int,
    refine: Callable[[], GuideDraws] | None = None,
    suspects_tail: bool = False,
) -> list[str]:
    """The problems with a guide: none, that it is off, or that it could not be checked.

    `refine` improves the guide. It is called once at most, where that is likely to be quicker than longer chains.
    """
    for_starts, for_chains, for_effects = seed.spawn(3)
    evidence = Evidence(target, guide, for_effects, cores, suspects_tail=suspects_tail)
    if not evidence.is_finite:
        return ["Some of the guide's draws are not finite. Use fit_nuts."]
    geometry, starts = _starts(target, guide, np.random.default_rng(for_starts))
    chains = Chains(target.density, geometry, starts, NutsOptions(0.8, 9, cores), seed=for_chains)
    # Quarter turns rely on the pilot's scales.
    is_short = isinstance(target, RegressionTarget)
    chains.warm_up(target.shortest_warmup if is_short else target.default_warmup // 2, 2 if is_short else None)
    length, total = math.ceil(_FIRST_DRAWS / math.log(evidence.limits.width) ** 2), 0
    for number in count(1):
        evidence.add(chains.sample_turns(length, _QUARTER_TURN) if is_short else chains.sample(length))
        decision, total = evidence.decide(), total + length
        if refine and decision.problems and decision.least_error > WORTH_REFINING:
            evidence.turn_to(refine())
            decision, refine = evidence.decide(), None
        is_spent = _GROWTH * chains.num_gradients > min(_MOST_GRADIENTS, _BUDGET / target.cost)
        if decision.is_final or (is_spent and number >= _FEWEST_ROUNDS):
            break
        length = round((_GROWTH - 1) * total)
        if is_short and number > 1 and decision.ess < SLOW * CHAINS * total:
            # The draws so far are kept: they may be slow just because they found a tail that the next would miss.
            chains.options, is_short = replace(chains.options, target_accept=_CAREFUL), False
            chains.warm_up(target.default_warmup // 2)
    return decision.problems


def _starts(target: Target, guide: GuideDraws, rng: np.random.Generator) -> tuple[Geometry, Floats]:
    """The chains' first scales and points. Half of the chains start around the guide, and the rest do not."""
    starts = dispersed_starts(target.density, target.geometry, CHAINS, rng)
    geometry = guide.geometry if isinstance(target, RegressionTarget) else _geometry_of(target, guide.first)
    if geometry:
        starts[: CHAINS // 2] = dispersed_starts(target.density, geometry, CHAINS // 2, rng)
    return geometry or target.geometry, starts


def _geometry_of(target: Target, draws: Draws) -> Geometry:
    points = target.points(draws.first(200))[0]
    spread = np.where(points.std(axis=0) > 0, points.std(axis=0), 0.1)
    return Geometry(points.mean(axis=0), np.zeros((0, 0)), spread).with_dense(len(target.geometry.dense_scale))
