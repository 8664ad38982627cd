"""The rows that a contrast averages over, and whether the data have seen their like."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchbayes.analysis.cells import Cells, Values, in_words
from torchbayes.analysis.fitted_rows import counted_rows, is_continuous
from torchbayes.errors import DataError
from torchbayes.formula import Encoder, Floats, Integers
from torchbayes.formula.factors import combinations
from torchbayes.formula.functions import columns_in
from torchbayes.formula.terms import Term

Pair = tuple[Values, Values]  # The two sides of a contrast.


class Mixture(NamedTuple):
    """Distinct combinations of some columns, and their shares."""

    rows: dict[str, Integers]  # By column: for each combination, a row to take its value from.
    shares: Floats


class Averaging:
    """A contrast sets the columns that are `given`. The `free` ones take their values from the fitted rows."""

    def __init__(self, encoder: Encoder, given: Sequence[str], free: Sequence[str]) -> None:
        self.encoder, self.given, self.free = encoder, given, free
        self.group_columns = [name for name in given if name not in encoder.predictor_columns]
        self.data, self.weights = counted_rows(encoder)
        self.cells = Cells(self.data)
        self._mixtures: dict[tuple[str, str], Mixture] = {}

    def group_of(self, side: Values) -> str:
        """In words; empty where the contrast names no group."""
        return in_words(_only(side, self.group_columns))

    def mixture(self, side: Values, other: Values) -> Mixture:
        """What one side averages over: all the rows, or a group's own.

        Two groups are compared on the rows of both, so that a difference in what each was shown does not pass for
        one between them. Only what belongs to a group, such as its diet, stays its own.
        """
        groups = self.group_of(side), self.group_of(other)
        if groups not in self._mixtures:
            own, others = self._rows_of(side), self._rows_of(other)
            belongings = self._belongings if groups[0] != groups[1] else []
            shared = [name for name in self.free if name not in belongings]
            self._mixtures[groups] = _crossed(self._mixture(belongings, own), self._mixture(shared, own | others))
        return self._mixtures[groups]

    def table(self, side: Values, mixture: Mixture) -> pd.DataFrame:
        """The mixture's rows, as new data."""
        return pd.DataFrame({name: self.data[name].array[rows] for name, rows in mixture.rows.items()}).assign(**side)

    def rows_in_words(self, pairs: Sequence[Pair]) -> str:
        """Which rows these pairs average over."""
        if not self.group_columns:
            return "the fitted rows"
        if all(self.group_of(one) == self.group_of(other) for one, other in pairs):
            return f"that {':'.join(self.group_columns)}'s own rows"
        return "the rows of both groups" + f", each with its own {', '.join(self._belongings)}" * bool(self._belongings)

    def unseen_cells(self, pairs: Sequence[Pair]) -> list[str]:
        """The combinations of categories that these pairs rest on, and that no row has.

        With many factors most cells of their full table are empty, to no harm. So the given categories are looked
        up together, within each given group, with each free factor in turn, and with those of each interaction.
        """
        sides = ((self._categories(one), other) for pair in pairs for one, other in (pair, pair[::-1]))
        distinct = {(in_words(one), self.group_of(other)): (one, other) for one, other in sides}
        cells = (cell for each in distinct.values() for cell in self._cells_used(*each))
        return list(dict.fromkeys(in_words(cell) for cell in cells if not self.cells.occurs(cell)))

    def _cells_used(self, side: Values, other: Values) -> Iterator[Values]:
        for group in self.group_columns:
            yield _only(side, [group, *self._discrete, *self._constant_within[group]])
        given = _only(side, self._discrete)
        yield given
        factors = [name for name in self.free if name in self._discrete]
        if not (given and factors and self.cells.occurs(given)):
            return
        rows = self.mixture(side, other).rows
        interactions = (
            self._columns(term) for each in self.encoder.formula.predictors for term in each.population.terms
        )
        for columns in [*([*given, name] for name in factors), *interactions]:
            fixed, free = _only(given, columns), {name: self.cells.factor(name) for name in factors if name in columns}
            if fixed and free:
                for codes in combinations([factor.codes[rows[name]] for name, factor in free.items()])[1]:
                    yield fixed | {name: free[name].levels[code] for name, code in zip(free, codes, strict=True)}

    def _categories(self, side: Values) -> Values:
        """The values that name a class of rows. The 0 between the codes -1 and 1 does not; a subject's age does."""
        return {
            name: value
            for name, value in side.items()
            if any(name in names for names in self._constant_within.values())
            or (name in self._discrete and self.cells.occurs({name: value}))
        }

    @cached_property
    def _discrete(self) -> list[str]:
        formulas = self.encoder.formula.predictors
        names = dict.fromkeys(name for each in formulas for name in (*each.population_columns, *each.slope_columns))
        return [name for name in names if name in self.data and not is_continuous(self.encoder, name)]

    @cached_property
    def _constant_within(self) -> dict[str, list[str]]:
        """By given group: itself, and the given columns that never vary within a level of it."""
        return {
            group: [name for name in self.given if self.cells.determine([group], [name])]
            for group in self.group_columns
        }

    @cached_property
    def _belongings(self) -> list[str]:
        """The free columns that are constant within each group, or that name groups nested in it."""
        groupings = (self._columns(group.factors) for each in self.encoder.formula.predictors for group in each.groups)
        nested = {name for each in groupings if self.cells.determine(each, self.group_columns) for name in each}
        return [name for name in self.free if name in nested or self.cells.determine(self.group_columns, [name])]

    def _columns(self, term: Term) -> list[str]:
        return [name for node in term for name in columns_in(node) if name in self.data]

    def _rows_of(self, side: Values) -> np.ndarray:
        rows = self.cells.rows_with(_only(side, self.group_columns))
        if not rows.any():
            raise DataError(
                f"The data have no rows with {self.group_of(side)}. Name a group that was fitted, or leave it out."
            )
        return rows

    def _mixture(self, names: Sequence[str], chosen: np.ndarray) -> Mixture:
        _, first, cells = np.unique(self.cells.numbers(*names)[chosen], return_index=True, return_inverse=True)
        shares = np.bincount(cells, self.weights[chosen])
        return Mixture(dict.fromkeys(names, np.flatnonzero(chosen)[first]), shares / shares.sum())


def _crossed(first: Mixture, second: Mixture) -> Mixture:
    rows = {name: np.repeat(each, len(second.shares)) for name, each in first.rows.items()}
    rows |= {name: np.tile(each, len(first.shares)) for name, each in second.rows.items()}
    return Mixture(rows, np.outer(first.shares, second.shares).ravel())


def _only(values: Values, names: Sequence[str]) -> dict[str, object]:
    return {name: value for name, value in values.items() if name in names}
