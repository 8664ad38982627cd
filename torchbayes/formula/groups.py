"""Group terms: which level each row has, and the columns that its effects multiply."""

import numpy as np

from torchbayes.errors import DataError, FormulaError, listing
from torchbayes.formula.design import GroupTerm
from torchbayes.formula.factors import Factor, combinations, match_levels
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.matrix import MatrixBuilder, repeated
from torchbayes.formula.reader import GroupFormula
from torchbayes.numerics.arrays import Integers

# Of the training data: each level's label, the factors, and the levels' codes in those as (factor, level).
_Levels = tuple[tuple[str, ...], tuple[Factor, ...], Integers]


def encode_group(group: GroupFormula, scope: Interpreter, builder: MatrixBuilder, allow_new: bool) -> GroupTerm:
    key, factors = ("group", *group.factors), [scope.factor(node) for node in group.factors]
    if scope.training:
        for node, factor in zip(group.factors, factors, strict=True):
            scope.refuse_spoilt_numbers(node, factor, are_labels=True)
        index, found = combinations([factor.codes for factor in factors])
        levels = scope.learn(key, lambda: _training_levels(group, factors, found))
    else:
        levels = scope.recall(key)
        index = _index(group, factors, levels, scope, allow_new)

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
    return GroupTerm(group.name, levels[0], tuple(coefficients), tuple(blocks), index, np.hstack(columns))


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
    for node, factor, known in zip(group.factors, factors, known_factors, strict=True):
        matched = match_levels(factor, known, node.text)
        codes.append(np.where(matched < 0, len(known.levels) + np.arange(len(matched)), matched)[factor.codes])
    index, found = combinations(codes)
    position = dict(zip(zip(*known_codes.tolist(), strict=True), range(len(labels)), strict=True))
    positions = np.array([position.get(combination, -1) for combination in found], dtype=np.intp)
    unseen = positions < 0
    if unseen.any() and not allow_new:
        _, own = combinations([factor.codes[unseen[index]] for factor in factors])
        new = [":".join(_parts(factors, combination)) for combination in own]
        raise DataError(
            f"Group {group.name!r} has levels that the model never saw: {listing(new)} "
            f"({scope.rows(unseen[index])}). Pass new_levels='sample' to draw effects for them, or "
            "groups=False to leave group effects out."
        )
    positions[unseen] = len(labels) + np.arange(unseen.sum())
    return positions[index]
