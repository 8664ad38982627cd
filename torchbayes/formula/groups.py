"""Group terms: which level each row has, and the columns that its effects multiply."""

from dataclasses import dataclass

import numpy as np

from torchbayes.errors import DataError, FormulaError, listing
from torchbayes.formula.design import GroupTerm
from torchbayes.formula.factors import Factor, combinations, match_levels
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.matrix import MatrixBuilder, repeated
from torchbayes.formula.reader import GroupFormula
from torchbayes.numerics.arrays import Integers


@dataclass(frozen=True, eq=False)
class _Levels:
    """The levels of a grouping factor in the training data."""

    labels: tuple[str, ...]
    factors: list[Factor]
    positions: dict[tuple[int, ...], int]  # By the codes of the factors.


def encode_group(group: GroupFormula, scope: Interpreter, builder: MatrixBuilder, allow_new: bool) -> GroupTerm:
    factors = [scope.factor(node) for node in group.factors]
    if scope.training:
        for node, factor in zip(group.factors, factors, strict=True):
            scope.refuse_spoilt_numbers(node, factor, are_labels=True)
        index, found = combinations([factor.codes for factor in factors])
        levels = scope.learn(("group", group.factors), lambda: _training_levels(group, factors, found))
    else:
        levels = scope.state["group", group.factors]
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
    return GroupTerm(group.name, levels.labels, tuple(coefficients), tuple(blocks), index, np.hstack(columns))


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
    return _Levels(tuple(labels), factors, {codes: i for i, codes in enumerate(found)})


def _parts(factors: list[Factor], codes: tuple[int, ...]) -> list[str]:
    return [factor.levels[code] for factor, code in zip(factors, codes, strict=True)]


def _index(
    group: GroupFormula, factors: list[Factor], levels: _Levels, scope: Interpreter, allow_new: bool
) -> Integers:
    codes = []
    for node, factor, known in zip(group.factors, factors, levels.factors, strict=True):
        matched = match_levels(factor, known, node.text)
        codes.append(np.where(matched < 0, len(known.levels) + np.arange(len(matched)), matched)[factor.codes])
    index, found = combinations(codes)
    positions = np.array([levels.positions.get(combination, -1) for combination in found], dtype=np.intp)
    unseen = positions < 0
    if unseen.any() and not allow_new:
        _, own = combinations([factor.codes[unseen[index]] for factor in factors])
        labels = [":".join(_parts(factors, combination)) for combination in own]
        raise DataError(
            f"Group {group.name!r} has levels that the model never saw: {listing(labels)} "
            f"({scope.rows(unseen[index])}). Pass new_levels='sample' to draw effects for them, or "
            "groups=False to leave group effects out."
        )
    positions[unseen] = len(levels.labels) + np.arange(unseen.sum())
    return positions[index]
