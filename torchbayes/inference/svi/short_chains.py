"""Judges a guide's draws against short Markov chains on the true posterior.

They estimate the true means and intervals in any dimension (as in Wang, Kasprzak and Huggins 2023), and run only until
the verdict is clear. This module is their schedule, `evidence` keeps their draws, and `decision` says what those show.
"""

from itertools import count
from typing import Protocol

import numpy as np

from torchbayes.inference.svi.decision import SLOW, Decision
from torchbayes.inference.svi.evidence import Evidence, Round
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.svi.guided_chains import GuidedChains
from torchbayes.inference.svi.nuts_chains import NutsChains
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.results.agreement import Limits

_GROWTH = 1.5
# The chains stop at so many times the target's cost, or at their own limit, but not before they have had a few rounds.
_BUDGET, _FEWEST_ROUNDS = 6e10, 3


class ShortChains(Protocol):
    num_chains: int
    most_gradients: int
    most_if_doubtful: int  # Where the guide does not look sound.
    least_prospect: int  # The effective draws that slow chains must be on course for, to be worth their budget.

    @property
    def num_gradients(self) -> int: ...

    def first_length(self, limits: Limits) -> int:
        """The draws in each chain that an exact guide needs."""

    def sample(self, length: int, *, is_slow: bool = False) -> Round:
        """Where they have been slow so far, they may spend more on each draw."""


def judge(target: Target, guide: GuideDraws, *, seed: np.random.SeedSequence, cores: int) -> list[str]:
    """The problems with any guide: none, that it is off, or that it could not be checked."""
    for_chains, for_effects = seed.spawn(2)
    chains = NutsChains(target, guide.first, for_chains, cores)
    return _run(chains, Evidence(target, guide, for_effects, cores), target.cost).problems


def judge_shape(
    target: RegressionTarget,
    shape: Shape,
    *,
    can_refine: bool,
    suspects_tail: bool,
    seed: np.random.SeedSequence,
    cores: int,
) -> Decision:
    """The same for a regression's automatic guide. If it `can_refine`, the chains stop once that is worth while."""
    for_chains, for_effects = seed.spawn(2)
    chains, evidence = GuidedChains(target, shape, for_chains, cores), Evidence(target, None, for_effects, cores)
    return _run(chains, evidence, target.cost, can_refine=can_refine, suspects_tail=suspects_tail)


def _run(
    chains: ShortChains, evidence: Evidence, cost: int, *, can_refine: bool = False, suspects_tail: bool = False
) -> Decision:
    length, total, is_slow = chains.first_length(evidence.limits), 0, False
    for number in count(1):
        evidence.add(chains.sample(length, is_slow=is_slow))
        decision, total = evidence.decide(suspects_tail=suspects_tail), total + length
        most = chains.most_gradients if decision.looks_sound else chains.most_if_doubtful
        has_stalled = decision.ess * chains.most_gradients < chains.least_prospect * chains.num_gradients
        is_spent = _GROWTH * chains.num_gradients > min(most, _BUDGET / cost)
        is_spent |= has_stalled and not decision.has_mixed
        if decision.is_final or (can_refine and decision.wants_refining) or (is_spent and number >= _FEWEST_ROUNDS):
            break
        length = round((_GROWTH - 1) * total)
        # The draws so far are kept: they may be slow just because they found a tail that the next would miss.
        is_slow = number > 1 and decision.ess < SLOW * chains.num_chains * total
    return decision
