"""Judges a guide's draws against short Markov chains on the true posterior.

Pareto k-hat cannot do it: light tails make it large for accurate guides. Nor can importance sampling, whose
weights collapse once there are many group effects. Short chains estimate the true means and intervals in any
dimension (as in Wang, Kasprzak and Huggins 2023), and run only until the verdict is clear.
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
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.model.draws import DeferredEffects
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Gaps, Limits, gaps, limits_for, marginals
from torchbayes.results.diagnostics import varying

_FIRST_DRAWS = (80, 1000)  # In each chain: for the dearest gradients, and for the cheapest.
# Gradients, times the target's cost, that the next round must not pass. Short chains can fail a good guide by
# chance, so an alarm is worth many more.
_BUDGET, _BUDGET_BEFORE_ALARM = 2e9, 6e10
_ROUNDS, _GROWTH = 6, 1.5
_EFFECTS_PER_TERM = 16
# Where Laplace's approximation gives the main mode more than this share, chains of so many draws weigh the modes.
_SURELY_SHARED, _DRAWS_TO_WEIGH = 0.9, 200
# In Monte Carlo errors beyond a limit: surely outside, surely inside, and outside on the final evidence.
_OUTSIDE, _INSIDE, _FINAL = 4.0, -2.5, 0.5
_MAX_R_HAT, _MIN_ESS, _MAX_DIVERGENT_SHARE = 1.05, 100, 0.02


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
    limits = limits_for(target.source.family.name if isinstance(target, RegressionTarget) else None)
    rng, geometry = np.random.default_rng(for_starts), target.geometry
    starts = dispersed_starts(target.density, geometry, CHAINS, rng)
    if not isinstance(target, RegressionTarget):
        # Half of the chains start at the guide, which may be all that is known of the mass. The rest do not.
        geometry = _geometry_of(target, draws)
        starts[: CHAINS // 2] = dispersed_starts(target.density, geometry, CHAINS, rng)[: CHAINS // 2]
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
        moving, length = varying(probe), round((_GROWTH - 1) * probe.shape[1])
        truth = marginals(probe[..., moving], is_markov=True)
        found = gaps(marginals(approximate[..., moving], is_markov=False), truth, limits)
        has_mixed = (truth.r_hat <= _MAX_R_HAT).all() and (truth.ess >= _MIN_ESS).all()
        is_clear = has_mixed and not _INSIDE < found.excess.max() < _OUTSIDE
        would_pass = has_mixed and found.excess.max() <= _FINAL
        if is_clear or _GROWTH * chains.num_gradients * target.cost > (budget if would_pass else _BUDGET_BEFORE_ALARM):
            break
        is_short = is_short and bool(has_mixed or number == 0)

    if has_mixed and found.excess.max() > _FINAL:
        return [_describe(np.array(names, dtype=object)[moving], found, limits)]
    if not has_mixed or np.concatenate(diverging).mean() > _MAX_DIVERGENT_SHARE:
        return [
            "The guide's accuracy is unverified: the short Markov chains that check it did not explore the "
            "posterior reliably. Run fit_nuts, and compare the two with compare_fits."
        ]
    return []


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
        assert isinstance(target, RegressionTarget)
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


def _describe(names: np.ndarray, found: Gaps, limits: Limits) -> str:
    worst = [number for number in np.argsort(-found.excess) if found.excess[number] > _FINAL]
    faults = [
        f"{names[number]} (mean off by {found.shift[number]:+.2f} sd, "
        f"interval {found.width_ratio[number]:.2f} times as wide)"
        for number in worst[:3]
    ]
    others = f" and {len(worst) - 3} more" * (len(worst) > 3)
    return (
        f"The guide does not match the posterior for {', '.join(faults)}{others}; the limits are {limits.shift} sd "
        f"and a factor of {limits.width}. Use fit_nuts."
    )
