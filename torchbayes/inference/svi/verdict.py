"""Judges a guide's draws against short Markov chains on the true posterior.

Pareto k-hat cannot do it: light tails make it large for accurate guides. Nor can importance sampling, whose
weights collapse once there are many group effects. Short chains estimate the true means and intervals in any
dimension (as in Wang, Kasprzak and Huggins 2023), and run only until the verdict is clear.
This module is their schedule, and `decision` says what each round shows.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from torchbayes.engines import Geometry
from torchbayes.inference.nuts.chains import Chains, NutsOptions, dispersed_starts
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.nuts.several_modes import (
    LEAST_SHARE,
    can_mix,
    describe_roughly,
    has_one_mode,
    laplace_shares,
    weigh,
)
from torchbayes.inference.svi.decision import decide
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws, Program
from torchbayes.model.draws import DeferredEffects
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import limits_for

_FIRST_DRAWS = (80, 1000)  # In each chain: for the dearest gradients, and for the cheapest.
# Gradients, times the target's cost, that the next round must not pass. Short chains can fail a good guide by
# chance, so an alarm is worth many more.
_BUDGET, _BUDGET_BEFORE_ALARM = 2e9, 6e10
_ROUNDS, _GROWTH = 6, 1.5
_EFFECTS_PER_TERM = 16
# Where Laplace's approximation gives the main mode more than this share, chains of so many draws weigh the modes.
_SURELY_SHARED, _DRAWS_TO_WEIGH = 0.9, 200


def other_modes(targets: Sequence[Target], *, seed: np.random.SeedSequence, cores: int) -> list[str]:
    """A problem, if modes beside the main one have mass. A guide covers only one."""
    if has_one_mode(targets):
        return []
    if can_mix(targets) and laplace_shares(targets)[0] > _SURELY_SHARED:
        mixture = weigh(targets, _DRAWS_TO_WEIGH, seed=seed, cores=cores)
        if mixture.shares[0] > 1 - LEAST_SHARE:
            return []
        description = mixture.description
    else:
        description = describe_roughly(targets)
    return [
        f"The posterior has several modes, and a guide covers only one. They hold about {description}. Use fit_nuts."
    ]


def judge(target: Target, draws: Draws, *, seed: np.random.SeedSequence, cores: int) -> list[str]:
    """The problems with these draws: none, that they are off, or that they could not be checked."""
    for_starts, for_chains, for_effects = seed.spawn(3)
    # Deferred effects come from their exact conditional, and with so many levels θ is nearly fixed for each.
    watched = partial(_watched, target, with_effects=not isinstance(draws.effects, DeferredEffects))
    names, approximate = watched(draws)
    if not np.isfinite(approximate).all():
        return ["Some of the guide's draws are not finite. Use fit_nuts."]
    limits = limits_for(
        source.family.name if isinstance(source := target.source, Program) and not source.sites.is_recorded else None
    )
    geometry, starts = _starts(target, draws, np.random.default_rng(for_starts))
    chains = Chains(target.density, geometry, starts, NutsOptions(0.85, 9, cores), seed=for_chains)
    affordable = _BUDGET / 1000 / target.cost
    chains.warm_up(int(np.clip(affordable, target.shortest_warmup, target.default_warmup)))
    length = int(np.clip(affordable, *_FIRST_DRAWS))
    # Short trees give about twice as much for each gradient. But they rely on the pilot's scales, so they are only
    # for dear gradients, and are given up if two rounds of them do not mix.
    is_short = isinstance(target, RegressionTarget) and affordable < _FIRST_DRAWS[0]
    length, budget = (2 * length, _BUDGET / 2) if is_short else (length, _BUDGET)

    kept, diverging = [], []
    for number, round_seed in enumerate(for_effects.spawn(_ROUNDS)):
        run = chains.sample(length, _quarter_turn_depth(chains.step_size) if is_short else None)
        kept.append(watched(target.draws(run.points, seed=round_seed, cores=cores))[1])
        diverging.append(run.statistics["diverging"].ravel())
        probe = np.concatenate(kept, axis=1)
        decision = decide(names, approximate, probe, np.concatenate(diverging), limits)
        allowed = budget if decision.is_within_limits else _BUDGET_BEFORE_ALARM
        if decision.is_clear or _GROWTH * chains.num_gradients * target.cost > allowed:
            break
        length = round((_GROWTH - 1) * probe.shape[1])
        is_short = is_short and (decision.has_mixed or number == 0)
    return decision.problems


def _starts(target: Target, draws: Draws, rng: np.random.Generator) -> tuple[Geometry, Floats]:
    """The chains' first scales and points."""
    geometry = target.geometry
    starts = dispersed_starts(target.density, geometry, CHAINS, rng)
    if not isinstance(target, RegressionTarget):
        # Half of the chains start at the guide, which may be all that is known of the mass. The rest do not.
        geometry = _geometry_of(target, draws)
        starts[: CHAINS // 2] = dispersed_starts(target.density, geometry, CHAINS, rng)[: CHAINS // 2]
    return geometry, starts


def _quarter_turn_depth(step_size: float) -> int:
    """The depth of tree at which a chain learns most, for each gradient, about the width of a standard normal.

    NUTS goes on for half a turn, which takes x to near -x: good for a mean, but no news of |x|. A quarter turn gives an
    independent draw. A tree of depth d moves 2^(d - 1) steps on average, and this makes that one to two radians.
    """
    return 1 + max(0, math.ceil(-math.log2(step_size)))


def _watched(target: Target, draws: Draws, *, with_effects: bool) -> tuple[list[str], Floats]:
    """Every global parameter, and an even spread of each term's effects."""
    names, blocks = list(draws.names), [draws.values]
    for number, effects in enumerate(draws.effects if with_effects else ()):
        assert isinstance(target.source, Program)
        every = target.source.effect_names(number)
        chosen = np.unique(np.linspace(0, len(every) - 1, _EFFECTS_PER_TERM).astype(int))
        coefficients, levels = np.divmod(chosen, effects.shape[2])
        names += [every[each] for each in chosen]
        blocks.append(effects[:, :, levels, coefficients])
    return names, np.concatenate(blocks, axis=-1)


def _geometry_of(target: Target, draws: Draws) -> Geometry:
    points = target.points(draws.first(200))[0]
    spread = np.where(points.std(axis=0) > 0, points.std(axis=0), 0.1)
    return Geometry(points.mean(axis=0), np.zeros((0, 0)), spread).with_dense(len(target.geometry.dense_scale))
