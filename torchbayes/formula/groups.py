"""Group terms: which level each row has, and the columns that its effects multiply."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from torchbayes.errors import DataError, FormulaError, listing
from torchbayes.formula.design import GroupTerm
from torchbayes.formula.factors import Factor, combinations, factorize, match_levels, number_in
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.learned import key_text
from torchbayes.formula.matrices import matrix_of_levels
from torchbayes.formula.matrix import MatrixBuilder, repeated
from torchbayes.formula.reader import GroupFormula
from torchbayes.formula.syntax import Node
from torchbayes.numerics.arrays import Floats, Integers

# Of the training data: each level's label, the factors, and the levels' codes in those as (factor, level).
_Levels = tuple[tuple[str, ...], tuple[Factor, ...], Integers]


MAX_COEFFICIENTS_BY = 40


def encode_group(group: GroupFormula, scope: Interpreter, builder: MatrixBuilder, allow_new: bool) -> GroupTerm:
    options = group.options
    labels, indices = _levels_and_indices(group, scope, allow_new)
    coefficients, blocks, matrix = _columns(group, scope, builder)
    first, *others = (
        (index, matrix if weight is None else matrix * weight[:, None])
        for index, weight in zip(indices, _weights(group, scope), strict=True)
    )
    term = GroupTerm(
        group.name,
        labels,
        coefficients,
        blocks,
        *first,
        tuple(others),
        is_student=options.is_student,
        shared_as=options.shared_as,
    )
    if options.cov:
        return replace(term, covariance=_covariance(options.cov, term, scope))
    return _by_levels(options.by, term, scope) if options.by else term


def learn_levels(group: GroupFormula, scope: Interpreter) -> None:
    _levels_and_indices(group, scope, allow_new=False)


def _levels_and_indices(
    group: GroupFormula, scope: Interpreter, allow_new: bool
) -> tuple[tuple[str, ...], list[Integers]]:
    """An index for each member. The members of mm() share their levels, so their rows are taken end to end."""
    nodes = group.options.members or group.factors
    key, factors = ("members" if group.options.members else "group", *nodes), [scope.factor(node) for node in nodes]
    if scope.training:
        for node, factor in zip(nodes, factors, strict=True):
            scope.refuse_spoilt_numbers(node, factor, are_labels=True)
    factors = [_end_to_end(factors)] if group.options.members else factors
    # Responses that share effects, but not their rows, are given the levels of all the rows.
    if scope.training and not (group.options.shared_as and key_text(key) in scope.state):
        index, found = combinations([factor.codes for factor in factors])
        levels = scope.learn(key, lambda: _training_levels(group, factors, found))
    else:
        levels = scope.recall(key)
        index = _index(group, factors, levels, scope, allow_new)
    return levels[0], list(index.reshape(-1, scope.num_rows))


def _end_to_end(factors: list[Factor]) -> Factor:
    labels = pd.Series(np.concatenate([np.array(factor.levels, dtype=object)[factor.codes] for factor in factors]))
    are_numbers = not any(each.is_text for each in factors) and all(
        number_in(level) is not None for each in factors for level in each.levels
    )
    return factorize(pd.to_numeric(labels) if are_numbers else labels)


def _weights(group: GroupFormula, scope: Interpreter) -> Sequence[Floats | None]:
    options = group.options
    if not options.weights:
        return [np.full(scope.num_rows, 1 / len(options.members))] * len(options.members) if options.members else [None]
    weights = np.stack([scope.numbers(node) for node in options.weights])
    if not options.is_scaled:
        return list(weights)
    advice = "Correct those rows, or write scale = FALSE to take the weights as they are."
    for node, own in zip(options.weights, weights, strict=True):
        scope.require(own >= 0, node.text, own, "a weight of 0 or more", advice)
    totals = weights.sum(axis=0)
    scope.require(totals > 0, " + ".join(node.text for node in options.weights), totals, "above 0", advice)
    return list(weights / totals)


def _covariance(node: Node, term: GroupTerm, scope: Interpreter) -> Floats:
    if (unseen := np.any([index >= len(term.levels) for index, _ in term.members], axis=0)).any():
        raise DataError(
            f"Group {term.group!r} has levels that the model never saw ({scope.rows(unseen)}), and under cov = their "
            "effects cannot be drawn apart from the others. Leave it out of groups, or refit with those levels in "
            "rows of weight 0."
        )
    matrix = matrix_of_levels(node, term.levels, term.group, scope)
    if scope.training and lapack.dpotrf(matrix)[1]:
        raise DataError(
            f"The matrix {node.text!r} is not positive definite on the levels of {term.group!r}: its smallest "
            f"eigenvalue is {np.linalg.eigvalsh(matrix)[0]:.3g}. Pass covariances and not distances, or add a little "
            "to its diagonal."
        )
    return matrix


def _by_levels(node: Node, term: GroupTerm, scope: Interpreter) -> GroupTerm:
    by = scope.aligned(node, scope.factor(node))
    if len(by.levels) * len(term.coefficients) > MAX_COEFFICIENTS_BY:
        raise DataError(
            f"Group {term.group!r} would have {len(by.levels) * len(term.coefficients):,} sds by {node.text!r}, and "
            f"the limit is {MAX_COEFFICIENTS_BY}. Join some of that factor's levels."
        )

    firsts = pd.Series(by.codes).groupby(term.index).first()
    copies = scope.learn(("by", node, term.group), firsts.to_numpy)
    expected = np.where(term.index < len(copies), copies.take(term.index, mode="clip"), firsts[term.index].to_numpy())
    # In new data a fitted level keeps its effects, also where a comparison gives it another value of `by`.
    is_settled = (term.index < len(copies)) & (not scope.training)
    rule = f"the same in all rows of a level of {term.group!r}"
    scope.require(is_settled | (by.codes == expected), node.text, by, rule)
    return replace(
        term,
        coefficients=tuple(f"{name}:{node.text}{level}" for level in by.levels for name in term.coefficients),
        blocks=term.blocks * len(by.levels),
        matrix=np.hstack([term.matrix * (expected == number)[:, None] for number in range(len(by.levels))]),
        copy_of_level=copies,
        reported_coefficients=term.coefficients,
    )


def _columns(
    group: GroupFormula, scope: Interpreter, builder: MatrixBuilder
) -> tuple[tuple[str, ...], tuple[int, ...], Floats]:
    coefficients: list[str] = []
    blocks, columns = [], []
    for slopes in group.slopes:
        names, matrix = builder.build(slopes.terms)
        if slopes.terms.has_intercept:
            names = ("Intercept", *names)
            columns.append(np.ones((scope.num_rows, 1)))
        coefficients += names
        columns.append(matrix)
        blocks += [len(names)] if slopes.correlated else [1] * len(names)
    if twice := repeated(coefficients):
        raise FormulaError(
            f"Group {group.name!r} has {listing(twice)} in more than one term. Join the terms, as in "
            "(x + z | g), or leave out the later intercepts, as in (x | g) + (0 + z | g)."
        )
    return tuple(coefficients), (len(coefficients),) if group.options.shared_as else tuple(blocks), np.hstack(columns)


def _training_levels(group: GroupFormula, factors: list[Factor], found: list[tuple[int, ...]]) -> _Levels:
    parts = [_parts(factors, codes) for codes in found]
    labels = [":".join(level) for level in parts]
    if len(set(labels)) < len(labels):
        # ("a:b", "c") and ("a", "b:c") are different levels.
        labels = [":".join(repr(part) if ":" in part or "'" in part else part for part in level) for level in parts]
    if len(labels) < 2:
        raise DataError(
            f"Group {group.name!r} has only one level, {labels[0]!r}, so nothing varies across it. "
            "Remove its term from the formula."
        )
    return tuple(labels), tuple(factor.without_rows() for factor in factors), np.array(found, dtype=np.intp).T


def _parts(factors: list[Factor], codes: tuple[int, ...]) -> list[str]:
    return [factor.levels[code] for factor, code in zip(factors, codes, strict=True)]


def _index(
    group: GroupFormula, factors: list[Factor], levels: _Levels, scope: Interpreter, allow_new: bool
) -> Integers:
    labels, known_factors, known_codes = levels
    codes = []
    for name, factor, known in zip(
        [node.text for node in group.factors] or [group.name], factors, known_factors, strict=True
    ):
        matched = match_levels(factor, known, name)
        codes.append(np.where(matched < 0, len(known.levels) + np.arange(len(matched)), matched)[factor.codes])
    index, found = combinations(codes)
    position = dict(zip(zip(*known_codes.tolist(), strict=True), range(len(labels)), strict=True))
    positions = np.array([position.get(combination, -1) for combination in found], dtype=np.intp)
    unseen = positions < 0
    if unseen.any() and not allow_new:
        _, own = combinations([factor.codes[unseen[index]] for factor in factors])
        rows = np.logical_or.reduce(unseen[index].reshape(-1, scope.num_rows))
        new = [":".join(_parts(factors, combination)) for combination in own]
        raise DataError(
            f"Group {group.name!r} has levels that the model never saw: {listing(new)} "
            f"({scope.rows(rows)}). Pass new_levels='sample' to draw effects for them, or "
            "groups=False to leave group effects out."
        )
    positions[unseen] = len(labels) + np.arange(unseen.sum())
    return positions[index]
