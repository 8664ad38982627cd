"""Ties the stages of one factor in several formulas together. `outlook` says what is made of that.

They are tied by their prior under (1 | p | g), and by the likelihood where their predictors make up for each other, as
the parameters of a curve or the logits of several categories do. With W the rows' curvature in two predictors, and η°
the other one's value where the parabolas were found, a stage's b then gains

    -Z' W (X γ + Z u - η°)

in the other's γ and u. That is used only among predictors that have no other stage.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from torchbayes.coordinates.conditional import Conditional, Message, Parabola
from torchbayes.coordinates.inputs import Input
from torchbayes.formula.design import GroupTerm
from torchbayes.numerics.arrays import Floats
from torchbayes.terms import GroupBlock

# Two predictors are left apart unless the partial correlation of their values in a level is this large on average.
_WORTH_COUPLING = 0.3


class Expansion(NamedTuple):
    """Of the log-likelihood, in one linear predictor."""

    linear: Input
    conditional: Conditional | None
    fitted: Floats  # η°, less its offset.
    kappa: float
    curvatures: Mapping[int, Floats]  # W, in it and each predictor, by their numbers. Without stages it may have none.


def with_messages(
    expansions: Mapping[int, Expansion], groups: Sequence[GroupBlock], scales: Sequence[Floats]
) -> dict[int, Conditional]:
    """The conditionals, by the numbers of their predictors. `scales` are each term's √κ Λ."""
    coupled, conditionals = _coupled(expansions), {}
    ties = {term: {groups.index(block) for block in (*group.earlier, group)} for term, group in enumerate(groups)}
    for number, parabolas in coupled.items():
        terms = {term for other in (number, *parabolas) for term, _ in expansions[other].linear.groups}
        ties[expansions[number].linear.groups[0][0]] |= terms
    for first, second in permutations(list(ties) * 2, 2):
        if ties[first] & ties[second]:
            ties[first] = ties[second] = ties[first] | ties[second]
    for number, (_, conditional, _, kappa, _) in expansions.items():
        if not conditional:
            continue
        stages = list(conditional.stages)
        if tied := [at for at, stage in enumerate(stages) if len(ties[stage.term]) > 1 or number in coupled]:
            marginals = conditional.marginal_parabolas(scales)
            for at in tied:
                parabolas = {number: marginals[at], **coupled.get(number, {})}
                stages[at] = replace(stages[at], message=Message(frozenset(ties[stages[at].term]), kappa, parabolas))
        conditionals[number] = replace(conditional, stages=tuple(stages))
    return conditionals


def _coupled(expansions: Mapping[int, Expansion]) -> dict[int, dict[int, Parabola]]:
    """For each predictor of one stage, what each of the others adds to it, over its κ."""
    terms = {number: each.linear.groups[0][1] for number, each in expansions.items() if len(each.linear.groups) == 1}
    terms = {number: term for number, term in terms.items() if replace(term, shared_as=None).is_plain}
    bare = [number for number, each in expansions.items() if not each.conditional]
    weights: dict[tuple[int, int], Floats] = {}
    for first, second in combinations(terms, 2):
        if np.array_equal(terms[first].index, terms[second].index):
            mean = (expansions[first].curvatures[second] + expansions[second].curvatures[first]) / 2
            if _is_strong(terms[first], mean, *(expansions[each].curvatures[each] for each in (first, second))):
                weights[first, second] = weights[second, first] = mean
    for number, term in terms.items():
        own = expansions[number].curvatures
        for other in bare:
            if other in expansions[other].curvatures and _is_strong(
                term, own[other], own[number], expansions[other].curvatures[other]
            ):
                weights[number, other] = own[other]
    found: dict[int, dict[int, Parabola]] = {}
    for (number, other), weight in weights.items():
        parabola = _parabola(terms[number], weight / expansions[number].kappa, expansions[other], terms.get(other))
        found.setdefault(number, {})[other] = parabola
    return _made_positive(found, expansions, terms)


def _is_strong(term: GroupTerm, mixed: Floats, first: Floats, second: Floats) -> bool:
    both, *own = (np.bincount(term.index, each) for each in (mixed, first, second))
    return bool(abs(np.mean(both / np.sqrt(own[0] * own[1]).clip(min=1e-300))) > _WORTH_COUPLING)


def _parabola(term: GroupTerm, weights: Floats, other: Expansion, its_term: GroupTerm | None) -> Parabola:
    rows, shape = np.arange(len(weights)), (len(term.levels), len(weights))
    weighted = sparse.vstack([sparse.csr_array((weights * each, (term.index, rows)), shape) for each in term.matrix.T])
    columns = its_term.matrix if its_term else np.zeros((len(weights), 0))
    precision = (weighted @ columns).reshape(len(term.coefficients), len(term.levels), columns.shape[1])
    return Parabola(precision.swapaxes(1, 2), weighted @ other.fitted, weighted @ other.linear.basis.T)


def _made_positive(
    found: dict[int, dict[int, Parabola]], expansions: Mapping[int, Expansion], terms: Mapping[int, GroupTerm]
) -> dict[int, dict[int, Parabola]]:
    """Away from a level's top its joint curvature can be negative. Its coupling is then shrunk until it is not."""
    shrunk = {}
    for number, own in found.items():
        members = [each for each in found if np.array_equal(terms[each].index, terms[number].index)]
        roots = {each: _inverse_root(expansions[each]) for each in members}

        def whitened(first: int, second: int, roots: Mapping[int, Floats] = roots) -> Floats:
            if second not in found[first]:
                return np.zeros((*roots[first].shape[:2], roots[second].shape[1]))
            return (
                roots[first]
                @ (expansions[first].kappa * found[first][second].precision.transpose(2, 0, 1))
                @ roots[second].mT
            )

        lowest = np.linalg.eigvalsh(np.block([[whitened(i, j) for j in members] for i in members]))[:, 0]
        shares = 1 / (-lowest).clip(min=1)
        by_effect = np.tile(shares, len(terms[number].coefficients))
        shrunk[number] = {
            other: Parabola(shares * each.precision, by_effect * each.shift, by_effect[:, None] * each.fixed_coupling)
            for other, each in own.items()
        }
    return shrunk


def _inverse_root(expansion: Expansion) -> Floats:
    """R with R κ A R' = I, as (level, coefficient, coefficient). A ridge covers what a level's rows say nothing of."""
    assert expansion.conditional
    blocks = expansion.kappa * expansion.conditional.stages[0].precision.transpose(2, 0, 1)
    ridge = np.diag(1e-9 * np.diagonal(blocks.mean(axis=0)) + 1e-150)
    return np.linalg.inv(np.linalg.cholesky(blocks + ridge))
