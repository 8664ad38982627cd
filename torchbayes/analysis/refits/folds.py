"""Which observations are held out together."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from torchbayes.analysis.by_row import values_by_row
from torchbayes.analysis.fitted_rows import whole_weights
from torchbayes.errors import InputError, check_choice, check_count
from torchbayes.formula.factors import factorize
from torchbayes.formula.terms import term_name
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results.observations import Observations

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
    """At random, and as for the repeated rows where the weights are counts. Series are held out whole."""
    if (series := _series(program)) is not None:
        if not series.any():
            raise InputError("kfold holds out whole series, and this model has only one. Use loo.")
        numbers = _deal(series.max() + 1, k, "series", rng)[series]
        return _whole_rows(program, numbers, _name_of_series(program))
    weights = Observations(program).counts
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
    terms = {term.group: term.index for term, _ in program.groups if not term.is_latent}
    if isinstance(group, str):
        try:
            check_choice("group", group, list(dict.fromkeys([*terms, *map(str, data.columns)])))
        except InputError as error:
            raise InputError(f"{error} For another column, pass its Series as group= or folds=.") from None
    if isinstance(group, str) and any(term.others for term, _ in program.groups if term.group == group):
        raise InputError(f"A row has several levels of {group}, so those cannot be held out whole. Name one column.")
    if isinstance(group, str) and group in terms:
        name, codes = group, _levels(program, group)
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
    terms = sorted(
        (term for term, _ in program.groups if not (term.others or term.is_latent)), key=lambda term: len(term.levels)
    )
    whole = (
        term.group
        for term in terms
        if _are_groups(program, levels := _levels(program, term.group)) and _lie_within(levels, numbers)
    )
    return _whole_rows(program, numbers, next(whole, _name_of_series(program)))


def _by_row(program: Program, option: str, given: Any) -> pd.Series:
    return values_by_row(option, given, program.design.row_labels, dropped=program.encoder.dropped_positions)


def _whole_rows(program: Program, numbers: Integers, held_out_groups: str | None) -> Folds:
    if (series := _series(program)) is not None and not _lie_within(series, numbers):
        raise InputError(
            "These folds split a series, whose rows depend on each other. Leave out group and folds, so that whole "
            "series are held out."
        )
    return Folds(np.arange(len(numbers)), numbers, Observations(program).counts, held_out_groups)


def _levels(program: Program, group: str) -> Integers:
    """Each row's, by any response that has the row. One that has no level is a level of its own."""
    absent = {each.label: each.is_outside for each in program.design.responses}
    labels = np.arange(program.design.num_rows).astype(object)
    for rows in program.design.predictors:
        for term in (term for term in rows.groups if term.group == group):
            own = slice(None) if (is_outside := absent[rows.owner]) is None else is_outside == 0
            labels[own] = np.array(term.levels, object)[term.index[own]]
    return pd.factorize(labels)[0]


def _series(program: Program) -> Integers | None:
    """By row, a number that it shares with all that any response's series tie it to, in order of appearance."""
    every = [each.series for each in program.design.responses if each.series is not None]
    if not every:
        return None
    rows = np.arange(program.design.num_rows)
    firsts = np.concatenate([pd.Series(rows).groupby(each).transform("first") for each in every])
    links = sparse.coo_array((np.ones(len(firsts)), (np.tile(rows, len(every)), firsts)), (len(rows), len(rows)))
    return pd.factorize(csgraph.connected_components(links, directed=False)[1])[0]


def _name_of_series(program: Program) -> str | None:
    every = (part.series for part in program.encoder.formula.parts if part.series)
    return " and ".join(dict.fromkeys(term_name(each.factors) for each in every)) or None


def _lie_within(units: Integers, folds: Integers) -> bool:
    return bool((pd.Series(folds).groupby(units).nunique() == 1).all())


def _are_groups(program: Program, levels: Integers) -> bool:
    """Levels of one observation each are only rows by another name."""
    repeats = whole_weights(Observations(program).counts)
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
