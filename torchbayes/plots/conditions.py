"""What `effects` draws: the expected response as one or two columns vary, and the rest are held."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.cells import Cells
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.reference_grid import level_columns, typical_value
from torchbayes.errors import InputError, listing
from torchbayes.formula import Floats, Integers
from torchbayes.plots.bands import Varied
from torchbayes.plots.window import LARGEST
from torchbayes.results.summary import interval_bounds

MAX_LEVELS = 100
_DRAWS_FOR_A_BAND, _DRAWS_FOR_A_LINE = 4000, 400


class Conditions:
    """A grouping factor's effects enter once all its columns have values, from `at` or from the plot."""

    def __init__(self, typical: Expectation, at: Mapping[str, Any]) -> None:
        self._typical, self._at, self._encoder = typical, at, typical.fit.program.encoder
        self._cells = Cells(self._encoder.data)
        self._columns = level_columns(self._encoder)
        # Beside its levels, a group term can read a `by` or the weights of its members.
        settings = set(self._encoder.group_columns).difference(*self._columns.values())
        self._held_for_groups = {column: typical_value(self._encoder, column) for column in settings}
        self.held = {column: typical_value(self._encoder, column) for column in self._encoder.predictor_columns}
        self.held.update(at)
        groups = (group for predictor in self._encoder.formula.predictors for group in predictor.groups)
        self._with_members = {group.name for group in groups if group.options.members}

    def kept(self, x: Varied, hue: Varied) -> list[str]:
        """The grouping factors whose effects enter."""
        named = {*self._at, x.column, hue.column}
        only_groups = named.intersection(chain(*self._columns.values())) - set(self._encoder.predictor_columns)
        kept = [name for name, own in self._columns.items() if only_groups.intersection(own) and set(own) <= named]
        if unused := only_groups.difference(*(self._columns[name] for name in kept)):
            raise InputError(f"{listing(unused)} names a group only with other columns. Give those too, in `at`.")
        return kept

    def bands(self, x: Varied, hue: Varied, prob: float) -> Floats:
        """The lower bound, median and upper bound: (3, hue, x), and then category if the response has them."""
        kept = self.kept(x, hue)
        rows = pd.DataFrame([{**self.held, hue.column: h, x.column: v} for h, v in product(hue.values, x.values)])
        for columns in (self._columns[name] for name in kept):
            firsts = [self._cells.rows_with(group).argmax() for group in rows[columns].to_dict("records")]
            rows = self._with_own_values(rows, columns, np.array(firsts), {*self._at, x.column, hue.column})
        draws = self._draws(rows, kept, _DRAWS_FOR_A_BAND)
        lower, upper = interval_bounds(draws, prob)
        bands = np.stack([lower, np.median(draws, axis=-1), upper])
        return bands.reshape(3, len(hue.values), len(x.values), *bands.shape[2:])

    def levels(self, factor: str, x: Varied, hue: Varied) -> tuple[Floats, Integers]:
        """The medians of some of a factor's levels, as (line, x), and each line's number among the hues or categories.

        A level has a line for each hue, unless the hue is constant within it. Under `mm()`, it is every member.
        """
        columns = self._columns[factor]
        columns, members = (columns[:1], columns[1:]) if factor in self._with_members else (columns, [])
        firsts = np.unique(self._cells.numbers(*columns), return_index=True)[1]
        firsts = firsts[:: math.ceil(len(firsts) / MAX_LEVELS)]
        is_own = hue.column is not None and self._cells.determine(columns, [hue.column])
        own = hue.numbers_of(self._encoder.data.iloc[firsts])
        pairs = zip(firsts[own >= 0], own[own >= 0], strict=True) if is_own else product(firsts, range(len(hue.values)))
        sources, numbers = np.array(list(pairs), np.intp).reshape(-1, 2).T
        if not len(sources):
            return np.zeros((0, len(x.values))), numbers
        rows = pd.DataFrame([{**self.held, hue.column: hue.values[h], x.column: v} for h in numbers for v in x.values])
        fixed = {x.column, *self._at} - {*columns, hue.column}
        rows = self._with_own_values(rows, columns, sources.repeat(len(x.values)), fixed)
        rows = rows.assign(**dict.fromkeys(members, rows[columns[0]]))
        medians = np.median(self._draws(rows, [factor, *self.kept(x, hue)], _DRAWS_FOR_A_LINE), axis=-1)
        if medians.ndim == 1:
            return medians.reshape(len(numbers), -1), numbers
        by_category = medians.reshape(len(numbers), len(x.values), -1).swapaxes(1, 2)
        return by_category.reshape(-1, len(x.values)), np.tile(np.arange(medians.shape[1]), len(numbers))

    def _with_own_values(
        self, rows: pd.DataFrame, columns: list[str], sources: Integers, fixed: set[Any]
    ) -> pd.DataFrame:
        """Each row takes from a fitted one all that is constant within the groups that these columns name."""
        names = (name for name in [*self._encoder.predictor_columns, *columns] if name not in fixed)
        own = (name for name in names if self._cells.determine(columns, [name]))
        return rows.assign(**{name: self._encoder.data[name].array[sources] for name in own})

    def _draws(self, rows: pd.DataFrame, kept: list[str], most: int) -> Floats:
        """With the draws last."""
        chosen = self._typical.chosen[:: math.ceil(len(self._typical.chosen) / most)]
        rows = rows.assign(**{name: value for name, value in self._held_for_groups.items() if name not in rows})
        draws = replace(self._typical, kept=list(dict.fromkeys(kept)), chosen=chosen).of_rows(rows)
        return np.moveaxis(np.clip(draws, -LARGEST, LARGEST), 0, -1)
