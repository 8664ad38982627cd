"""Decides which effects or responses are taken together, and moves a pilot into those coordinates."""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components

from torchbayes.coordinates.conditional import Conditional, build_conditional, effects_matrix
from torchbayes.coordinates.inputs import Input
from torchbayes.coordinates.joint import MOST_ROWS, JointBlock, build_block, free_coefficients
from torchbayes.coordinates.stacking import stack_responses
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.density import Geometry
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.modes.search import distance
from torchbayes.inference.pilot.approximator import Approximator, Around, term_scales
from torchbayes.inference.pilot.pilot import (
    Pilot,
    at_mode,
    separate_hills,
    with_effects,
)
from torchbayes.model.group_blocks import FEW_ENOUGH_TO_JOIN
from torchbayes.numerics.roots import triangular_root

# Up to this many levels an sd is so uncertain that the coefficients follow it down a funnel.
_FEW_LEVELS = 10
_LEVELS_PER_SET = 5
# What a block may add to a gradient's cost, beyond doubling it: from the start, and after a bad warm-up.
_BUDGET, LARGEST_BUDGET = 60_000, 3_000_000
_IN_SCALES = 0.7  # Of the distance between two modes.
# Effects of the stages after a block, times its rows, up to which several of them can be integrated out.
_MOST_SOLVED = 2_000_000


def stacked_if_possible(pilots: list[Pilot]) -> list[Pilot]:
    """With several gaussian responses as one. Not where a factor has so few levels that it needs the coefficients in
    its joint block: in a stack they are not simply coordinates."""
    first = pilots[0].structure
    if any(stage.shape[1] <= _FEW_LEVELS for stage in first.stages):
        return pilots
    if not (stack := stack_responses(first.program, first.design, first.inputs)):
        return pilots
    # A tape belongs to its coordinates, so these are a copy.
    bare = Structure(first.program, first.design, (stack.linear,), (None,), replace(first.coordinates), stack=stack)
    approximator, stacked = Approximator(bare), []
    for guess in (pilot.mode.geometry.head(bare.num_globals) for pilot in pilots):
        density = CompiledDensity(approximator.build(Around(guess.centre, bare)))
        stacked.append(at_mode(density, with_effects(guess, density.size)))
    return separate_hills(stacked)


def joined_if_needed(pilots: list[Pilot]) -> list[Pilot]:
    """The pilots of all modes, in the coordinates that a fit starts with.

    A joint block takes over the coefficients' coordinates, so the modes must be told apart by their scales alone.
    """
    structure = pilots[0].structure
    if not needs_joining(structure):
        return pilots

    def by_scales(pilot: Pilot) -> Pilot:
        return replace(pilot, mode=replace(pilot.mode, num_shared=structure.num_scales))

    if any(
        distance(by_scales(first).mode, by_scales(second).mode) < _IN_SCALES * distance(first.mode, second.mode)
        for first, second in combinations(pilots, 2)
    ):
        return pilots
    return separate_hills([by_scales(join(pilot, _BUDGET) or pilot) for pilot in pilots])


def needs_joining(structure: Structure) -> bool:
    """Whether there are scaled terms, or some factor has few levels, or overlaps another.

    Under a likelihood with kinks, several factors do too: differences of its gradient cannot show how they trade off.
    """
    if structure.blocks or (structure.has_kinks and structure.smaller_effects):
        return True
    conditionals = [each for each in structure.conditionals if each]
    return any(stage.shape[1] <= _FEW_LEVELS or not stage.is_separable for stage in structure.stages) or any(
        map(_overlaps, conditionals)
    )


def _overlaps(conditional: Conditional) -> bool:
    """Two factors overlap if the rows fall into many sets that share no level of either, as under nesting."""
    levels = [stage.start + np.arange(stage.shape[1]) for stage in conditional.stages]
    for smaller, larger in combinations(levels, 2):
        both = np.concatenate([smaller, larger])
        if connected_components(conditional.gram[both][:, both], directed=False)[0] > max(
            1, len(smaller) / _LEVELS_PER_SET
        ):
            return True
    return False


def join(pilot: Pilot, budget: float) -> Pilot | None:
    """The pilot with the largest joint blocks that the budget allows. None if there are none."""
    structure, point = pilot.structure, pilot.mode.geometry.centre[: pilot.structure.num_globals]
    values, _ = structure.coordinates.constrain(point)
    scales = term_scales(structure, values)

    earlier = {block.coefficients.linear: block for block in structure.blocks}
    blocks, conditionals, start = [], list(structure.conditionals), structure.num_globals
    for number, (linear, of_groups) in enumerate(zip(structure.inputs, structure.conditionals, strict=True)):
        if not (conditional := of_groups or _of_coefficients_alone(structure, linear)):
            continue
        if linear.wide and not (linear.groups or linear.scaled):
            continue  # Its other coefficients are few, and a block would read every weight to place them.
        coefficients = free_coefficients(linear, structure.coordinates, point)
        for num_members, eliminates_last in _plans(conditional, len(coefficients.all_positions), linear in earlier):
            # A block would not allow for what its members' effects take from those of another formula.
            if any(structure.groups[stage.term].earlier for stage in conditional.stages[:num_members]):
                continue
            block = build_block(
                conditional,
                coefficients,
                values,
                scales,
                num_members=num_members,
                eliminates_last=eliminates_last,
                start=start,
            )
            if block.cost <= budget + structure.cost:
                blocks.append(block)
                conditionals[number] = of_groups and of_groups.non_centred(num_members)
                break
        else:
            blocks += [earlier[linear]] if linear in earlier else []
        start += len(conditional.projection)
    if not blocks:
        return None
    density = CompiledDensity(replace(structure, conditionals=tuple(conditionals), blocks=tuple(blocks)))
    guess = _carried_over(pilot.mode.geometry, blocks)
    return at_mode(density, guess) if np.isfinite(density(guess.centre[None])[0][0]) else None


def _of_coefficients_alone(structure: Structure, linear: Input) -> Conditional | None:
    """With about as many coefficients as rows, sigma ranges so widely that they follow it down a funnel."""
    if not (structure.is_exact and linear.sigma):
        return None
    weights, target, *_ = structure.squares
    return build_conditional(linear, effects_matrix(linear), weights, weights * target, [])


def _plans(conditional: Conditional, num_coefficients: int, has_scaled: bool) -> list[tuple[int, bool]]:
    """The number of member stages and whether the last is eliminated, from the best to the cheapest."""
    alone = [(0, False)] * (0 < num_coefficients <= MOST_ROWS)
    if not conditional.stages:
        return alone
    *smaller, last = conditional.stages
    total, plans = len(conditional.projection), []
    if not last.is_separable and total + num_coefficients <= MOST_ROWS:
        plans.append((len(conditional.stages), False))
    if last.is_separable and last.shape[1] <= FEW_ENOUGH_TO_JOIN and total + num_coefficients <= MOST_ROWS:
        plans += [(len(smaller), True)] if smaller or num_coefficients else []
    for count in range(len(smaller), 0, -1):
        rows = smaller[count - 1].effects.stop + num_coefficients
        if rows <= MOST_ROWS and (count == len(smaller) or rows * total <= _MOST_SOLVED):
            plans.append((count, False))
    return plans + alone * has_scaled


def _carried_over(geometry: Geometry, blocks: list[JointBlock]) -> Geometry:
    """The blocks' ε are standard normal, and the rest of θ keeps its marginal."""
    centre, size = geometry.centre.copy(), len(geometry.dense_scale)
    own = np.concatenate([block.coefficients.all_positions for block in blocks])
    centre[own] = 0
    for term in (term for block in blocks for term in block.terms if term.coordinate >= 0):
        centre[term.coordinate :][: term.size * len(term.rows)] = 0
    rest, dense_scale = np.setdiff1d(np.arange(size), own), np.eye(size)
    dense_scale[np.ix_(rest, rest)] = triangular_root(geometry.dense_scale[rest])
    return Geometry(centre, dense_scale, geometry.scale)
