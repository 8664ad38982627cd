"""Ties the stages of one factor in several formulas together. `outlook` says what is made of that.

They are tied by their prior under (1 | p | g), and by the likelihood where their predictors make up for each other, as
the parameters of a curve or the logits of several categories do. With W the rows' curvature in two predictors, and η°
the other one's value where the parabolas were found, a stage's b then gains

    -Z' W (X γ + Z u - η°)

in the other's γ and u. The other may have no effects at all, as a constant `ndt` has none. Where it has, the two are
coupled only if neither has another stage.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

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
    curvatures: Mapping[int, Floats]  # W, in it and each that it may be coupled to, by number. A shift has none.
    matrix: sparse.csr_array | None = None  # Z, if it has a conditional.


def with_messages(
    expansions: Mapping[int, Expansion], groups: Sequence[GroupBlock], scales: Sequence[Floats]
) -> dict[int, Conditional]:
    """The conditionals, by the numbers of their predictors. `scales` are each term's √κ Λ."""
    coupled, links = _among_single_stages(expansions), np.zeros((len(groups), len(groups)), bool)
    for term, group in enumerate(groups):
        links[term, list(map(groups.index, group.earlier))] = True
    for number, parabolas in coupled.items():
        terms = [term for each in (number, *parabolas) for term, _ in expansions[each].linear.groups]
        links[terms[0], terms] = True
    ties, conditionals = csgraph.connected_components(links, directed=False)[1], {}
    for number, own in expansions.items():
        if not (conditional := own.conditional):
            continue
        stages, of_bare = list(conditional.stages), _of_bare_predictors(number, expansions, scales)
        if tied := [at for at, stage in enumerate(stages) if of_bare or (ties == ties[stage.term]).sum() > 1]:
            marginals = conditional.marginal_parabolas(scales)
            for at in tied:
                parabolas = {number: marginals[at], **coupled.get(number, {}), **{k: each[at] for k, each in of_bare}}
                stages[at] = replace(stages[at], message=Message(int(ties[stages[at].term]), own.kappa, parabolas))
        conditionals[number] = replace(conditional, stages=tuple(stages))
    return conditionals


def _of_bare_predictors(
    number: int, expansions: Mapping[int, Expansion], scales: Sequence[Floats]
) -> list[tuple[int, list[Parabola]]]:
    """What each predictor that has no effects adds to each stage of this one, over its κ."""
    own, found = expansions[number], []
    for other, weights in own.curvatures.items() if own.linear.groups and not own.linear.mixings else ():
        theirs, last = expansions[other], own.linear.groups[-1][1]
        if theirs.linear.groups:
            continue
        if not theirs.curvatures or _is_strong(last, weights, own.curvatures[number], theirs.curvatures[other]):
            assert own.conditional
            assert own.matrix is not None
            columns = np.vstack([theirs.fitted, theirs.linear.basis]) * weights / own.kappa
            found.append((other, own.conditional.parabolas_for(own.matrix.T @ columns.T, scales)))
    return found


def _among_single_stages(expansions: Mapping[int, Expansion]) -> dict[int, dict[int, Parabola]]:
    """For each predictor of one stage, what each of the others of that factor adds to it, over its κ."""
    terms = {number: each.linear.groups[0][1] for number, each in expansions.items() if len(each.linear.groups) == 1}
    terms = {number: term for number, term in terms.items() if replace(term, shared_as=None).is_plain}
    found: dict[int, dict[int, Parabola]] = {}
    for number, other in permutations(terms, 2):
        own, theirs, term = expansions[number], expansions[other], terms[number]
        if other in own.curvatures and _have_same_levels(term, terms[other]):
            weights = (own.curvatures[other] + theirs.curvatures[number]) / 2  # So that the two agree.
            if _is_strong(term, weights, own.curvatures[number], theirs.curvatures[other]):
                found.setdefault(number, {})[other] = _parabola(term, weights / own.kappa, theirs, terms[other])
    by_factor = {number: [k for k in found if _have_same_levels(terms[k], terms[number])] for number in found}
    shares = {own: _positive_shares(own, found, expansions) for own in set(map(tuple, by_factor.values()))}
    return {
        number: {other: _shrunk(each, shares[tuple(by_factor[number])]) for other, each in parabolas.items()}
        for number, parabolas in found.items()
    }


def _have_same_levels(first: GroupTerm, second: GroupTerm) -> bool:
    return len(first.levels) == len(second.levels) and np.array_equal(first.index, second.index)


def _is_strong(term: GroupTerm, mixed: Floats, first: Floats, second: Floats) -> bool:
    """Correlations that change sign from level to level are mostly their residuals' noise, and are let cancel."""
    both, *own = (np.bincount(term.index, each) for each in (mixed, first, second))
    return bool(abs(np.mean(both / np.sqrt(own[0] * own[1]).clip(min=1e-300))) > _WORTH_COUPLING)


def _parabola(term: GroupTerm, weights: Floats, other: Expansion, its_term: GroupTerm) -> Parabola:
    rows, shape = np.arange(len(weights)), (len(term.levels), len(weights))
    weighted = sparse.vstack([sparse.csr_array((weights * each, (term.index, rows)), shape) for each in term.matrix.T])
    precision = (weighted @ its_term.matrix).reshape(len(term.coefficients), len(term.levels), -1)
    return Parabola(precision.swapaxes(1, 2), weighted @ other.fitted, weighted @ other.linear.basis.T)


def _positive_shares(
    members: Sequence[int], coupled: Mapping[int, Mapping[int, Parabola]], expansions: Mapping[int, Expansion]
) -> Floats:
    """Away from its top a level's joint curvature can be negative. With this share of its coupling, it is not."""
    roots = {number: _inverse_root(expansions[number]) for number in members}

    def whitened(first: int, second: int) -> Floats:
        if second not in coupled[first]:
            return np.zeros((*roots[first].shape[:2], roots[second].shape[1]))
        blocks = expansions[first].kappa * coupled[first][second].precision.transpose(2, 0, 1)
        return roots[first] @ blocks @ roots[second].mT

    lowest = np.linalg.eigvalsh(np.block([[whitened(first, second) for second in members] for first in members]))[:, 0]
    return 1 / (-lowest).clip(min=1)


def _shrunk(parabola: Parabola, shares: Floats) -> Parabola:
    precision, shift, fixed_coupling = parabola
    by_effect = np.tile(shares, len(precision))
    return Parabola(shares * precision, by_effect * shift, by_effect[:, None] * fixed_coupling)


def _inverse_root(expansion: Expansion) -> Floats:
    """R with R κ A R' = I, as (level, coefficient, coefficient). A ridge covers what a level's rows say nothing of."""
    assert expansion.conditional
    blocks = expansion.kappa * expansion.conditional.stages[0].precision.transpose(2, 0, 1)
    ridge = np.diag(1e-9 * np.diagonal(blocks.mean(axis=0)) + 1e-150)
    return np.linalg.inv(np.linalg.cholesky(blocks + ridge))
