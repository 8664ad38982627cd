"""Lets the effects of a mean follow a dispersion that differs by level, as in `sigma ~ (1 | g)`.

The lower a level's sigma, the more closely its rows fix its mean. So the two form a funnel, which curvatures that are
frozen at the pilot's sigma would leave in every level. The dispersion's effects are therefore placed first, and level
j's A and b are then multiplied by k_j, with

    log k_j = Σ W_i s_i (η_i - η°_i) / Σ W_i    over its rows

Here η is the dispersion's linear predictor, η° its value where the rows' curvatures W were found, and s = d log W / dη.
Under a gaussian likelihood with one log sigma for each level, the mean's conditional is then exact.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy import sparse

from torchbayes.coordinates.conditional import Conditional, LevelWeights
from torchbayes.coordinates.inputs import Input
from torchbayes.coordinates.messages import Expansion
from torchbayes.coordinates.structure import Structure
from torchbayes.formula.design import GroupTerm, is_nested
from torchbayes.model.likelihood import Modelled
from torchbayes.numerics.arrays import Floats


class Follower(NamedTuple):
    """A stage of a mean whose levels can be weighted."""

    mean: int  # The numbers of its input,
    stage: int  # of the stage among that one's,
    dispersion: int  # and of the dispersion's input.
    parameter: Modelled


def followers(structure: Structure) -> Iterator[Follower]:
    leading = {each.parameter for each in structure.program.sites.predictors if each.leads}
    for leader, dispersion in enumerate(structure.inputs):
        if dispersion.parameter not in leading:
            continue
        rows, likelihood, _ = structure.outcome_of(dispersion)
        for number, mean in enumerate(structure.inputs):
            if mean.is_scaled and structure.outcome_of(mean)[1] is likelihood:
                stages = (at for at, (_, term) in enumerate(mean.groups) if _lies_within(term, dispersion))
                yield from (Follower(number, at, leader, cast(Modelled, likelihood.named[rows.role])) for at in stages)


def with_level_weights(
    conditionals: Mapping[int, Conditional], expansions: Mapping[int, Expansion], structure: Structure
) -> dict[int, Conditional]:
    """The conditionals were built from the expansions. Both are by the numbers of the inputs."""
    found = dict(conditionals)
    for each in followers(structure):
        stages = list(found[each.mean].stages)
        stages[each.stage] = replace(stages[each.stage], weights=_weights(each, expansions))
        found[each.mean] = replace(found[each.mean], stages=tuple(stages))
    return found


def _lies_within(term: GroupTerm, dispersion: Input) -> bool:
    """Whether each of its levels lies within one of the dispersion's. Otherwise their weights mostly average out."""
    if term.others or term.covariance is not None or dispersion.mixings:
        return False
    return any(not own.others and is_nested(term.index, own.index) for _, own in dispersion.groups)


def _weights(follower: Follower, expansions: Mapping[int, Expansion]) -> LevelWeights:
    mean, dispersion = expansions[follower.mean], expansions[follower.dispersion]
    (_, term), curvatures = mean.linear.groups[follower.stage], mean.curvatures[follower.mean]
    slopes = _slopes(follower.parameter, dispersion.linear.offset + dispersion.fitted)
    totals = np.bincount(term.index, curvatures, len(term.levels)).clip(min=1e-300)
    entries, rows = -curvatures * slopes / totals[term.index], np.arange(len(curvatures))
    by_level = sparse.csr_array((entries, (term.index, rows)), (len(totals), len(rows)))
    couplings = by_level @ dispersion.linear.basis.T, sparse.csc_array(by_level @ dispersion.matrix)
    return LevelWeights(follower.dispersion, by_level @ dispersion.fitted, *couplings)


@torch.enable_grad()
def _slopes(parameter: Modelled, eta: Floats) -> Floats:
    """s"""
    at = torch.tensor(eta, requires_grad=True)
    (slopes,) = torch.autograd.grad(parameter.link.log_mean(at).sum(), at)
    return parameter.definition.precision_power * slopes.nan_to_num(0, 0, 0).numpy()
