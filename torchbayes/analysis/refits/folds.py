"""Which observations are held out together."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.by_row import values_by_row
from torchbayes.analysis.fitted_rows import whole_weights
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import InputError, check_choice, check_count
from torchbayes.formula.factors import factorize
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers

_USUAL_FOLDS = 10
_MOST_TO_SHUFFLE = 10_000_000


@dataclass(frozen=True, eq=False)
class Folds:
    """Entry i puts `weights[i]` of the row `rows[i]` into the fold `numbers[i]`.

    A row has several entries where its weight counts repeats, and those fall in different folds.
    """

    rows: Integers
    numbers: Integers
    weights: Floats
    held_out_groups: str | None = None

    def by_row(self, num_rows: int) -> Integers:
        """Each row's fold; -1 where it has several, or none."""
        numbers = np.full(num_rows, -1, np.intp)
        numbers[self.rows] = self.numbers
        return np.where(np.bincount(self.rows, minlength=num_rows) == 1, numbers, -1)


def folds_of_rows(program: Program, k: int | None, rng: np.random.Generator) -> Folds:
    """At random, and as for the repeated rows where the weights are counts."""
    weights = row_weights(program.design.response)
    repeats = whole_weights(weights)
    if repeats is None:
        return _whole_rows(program, _deal(len(weights), k, "rows", rng), None)
    total = int(repeats.sum())
    if total > max(_MOST_TO_SHUFFLE, len(repeats)):
        k = _checked(k, total, "rows")
        counts = rng.multinomial(repeats, np.full(k, 1 / k))
        rows, numbers = np.nonzero(counts)
        return Folds(rows, numbers, counts[rows, numbers].astype(float))
    dealt = _deal(total, k, "rows", rng)
    pairs, counts = np.unique(np.repeat(np.arange(len(repeats)), repeats) * total + dealt, return_counts=True)
    return Folds(*np.divmod(pairs, total), weights=counts.astype(float))


def folds_of_groups(program: Program, k: int | None, group: Any, data: pd.DataFrame, rng: np.random.Generator) -> Folds:
    """`group` names a grouping factor or a column of `data`, or has a value for each row."""
    terms = {term.group: term.index for term, _ in program.groups}
    if isinstance(group, str):
        try:
            check_choice("group", group, list(dict.fromkeys([*terms, *map(str, data.columns)])))
        except InputError as error:
            raise InputError(f"{error} For another column, pass its Series as group= or folds=.") from None
    if isinstance(group, str) and any(term.others for term, _ in program.groups if term.group == group):
        raise InputError(f"A row has several levels of {group}, so those cannot be held out whole. Name one column.")
    if isinstance(group, str) and group in terms:
        name, codes = group, terms[group]
    else:
        if isinstance(group, str):
            group = (program.encoder.data if group in program.encoder.data else data)[group]
        values = _by_row(program, "group", group)
        name, codes = "group" if values.name is None else str(values.name), factorize(values).codes
    # Numbered by first appearance, so that all models of these rows get the same folds.
    levels, distinct = pd.factorize(codes)
    numbers = _deal(len(distinct), k, f"levels of {name!r}", rng)[levels]
    return _whole_rows(program, numbers, name if _are_groups(program, levels) else None)


def given_folds(program: Program, folds: Any) -> Folds:
    """The user's labels. They may hold out a grouping factor's levels whole, without saying so."""
    numbers, distinct = pd.factorize(_by_row(program, "folds", folds), sort=True)
    if len(distinct) < 2:
        raise InputError("folds must have at least two different labels.")
    terms = sorted((term for term, _ in program.groups if not term.others), key=lambda term: len(term.levels))
    whole = (
        term.group
        for term in terms
        if _are_groups(program, term.index) and (pd.Series(numbers).groupby(term.index).nunique() == 1).all()
    )
    return _whole_rows(program, numbers, next(whole, None))


def _by_row(program: Program, option: str, given: Any) -> pd.Series:
    return values_by_row(option, given, program.design.row_labels, dropped=program.encoder.dropped_positions)


def _whole_rows(program: Program, numbers: Integers, held_out_groups: str | None) -> Folds:
    return Folds(np.arange(len(numbers)), numbers, row_weights(program.design.response), held_out_groups)


def _are_groups(program: Program, levels: Integers) -> bool:
    """Levels of one observation each are only rows by another name."""
    repeats = whole_weights(row_weights(program.design.response))
    return bool(np.bincount(levels, repeats).max() > 1)


def _deal(count: int, k: int | None, kind: str, rng: np.random.Generator) -> Integers:
    k = _checked(k, count, kind)
    return rng.permutation(count) % k


def _checked(k: int | None, count: int, kind: str) -> int:
    k = max(2, min(_USUAL_FOLDS, count)) if k is None else k
    check_count("k", k, minimum=2)
    if k > count:
        raise InputError(f"{k} folds need as many {kind}, but the model has {count}. Ask for fewer.")
    return k
