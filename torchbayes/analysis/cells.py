"""The fitted rows as a table of cells: which combinations of values occur, and in which rows."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.fitted_rows import counted_rows, is_continuous
from torchbayes.errors import DiagnosticWarning, listing, warn
from torchbayes.formula import Encoder, Integers
from torchbayes.formula.aliasing import has_aliases
from torchbayes.formula.factors import combinations, factorize, label_of, match_levels
from torchbayes.formula.functions import columns_in

Values = Mapping[Any, Any]  # By column.


class Cells:
    """Values are matched as the levels of new data are, so that 16, 16.0 and "16" are one."""

    def __init__(self, data: pd.DataFrame) -> None:
        self.data = data
        self.factor = cache(lambda name: factorize(data[name]))
        self.numbers = cache(self._numbers)
        self._codes = cache(lambda name: {level: code for code, level in enumerate(self.factor(name).levels)})
        self._seen = cache(lambda *names: set(combinations([self.factor(name).codes for name in names])[1]))

    def occurs(self, values: Values) -> bool:
        return not values or tuple(self._code(*each) for each in values.items()) in self._seen(*values)

    def rows_with(self, values: Values) -> np.ndarray:
        rows = np.ones(len(self.data), bool)
        for name, value in values.items():
            rows &= self.factor(name).codes == self._code(name, value)
        return rows

    def determine(self, names: Sequence[str], others: Sequence[str]) -> bool:
        """Whether the other columns are constant within each cell of these."""
        return bool(self.numbers(*names, *others).max() == self.numbers(*names).max())

    def _numbers(self, *names: str) -> Integers:
        """Each row's cell of these columns, from 0."""
        if not names:
            return np.zeros(len(self.data), np.intp)
        return (
            self.data.groupby(list(dict.fromkeys(names)), observed=True, sort=False, dropna=False).ngroup().to_numpy()
        )

    def _code(self, name: str, value: Any) -> int:
        """-1 for a value that the column never has."""
        if (code := self._codes(name).get(label_of(value))) is not None:
            return code
        return int(match_levels(factorize(pd.Series([value], name=name)), self.factor(name), name)[0])


def warn_of_unseen_cells(encoder: Encoder, tables: Iterable[pd.DataFrame], changed: str | None = None) -> list[str]:
    """Warn if the tables have a cell of an interaction that the data lack. Returns a clause that says so, or none.

    Only interactions of the column that was `changed` count, if one was.
    """
    data = counted_rows(encoder)[0]
    is_factor, cells = cache(lambda name: name in data and not is_continuous(encoder, name)), Cells(data)
    terms = (term for each in encoder.formula.predictors for term in each.population.terms)
    read = (list(dict.fromkeys(name for node in term for name in columns_in(node))) for term in terms)
    factors = (list(filter(is_factor, names)) for names in read if len(names) > 1 and changed in (None, *names))
    interactions = [names for names in factors if len(names) > 1 and changed in (None, *names)]
    used = (
        cell for table in tables for names in interactions for cell in table[names].drop_duplicates().to_dict("records")
    )
    # A value that its column never has, such as the 0 between the codes -1 and 1, names no cell.
    empty = (
        cell for cell in used if not cells.occurs(cell) and all(cells.occurs(dict([each])) for each in cell.items())
    )
    if not (unseen := list(dict.fromkeys(map(in_words, empty)))):
        return []
    if has_aliases(encoder.learned.terms):  # The encoder has warned already.
        return [f"the data have no rows with {listing(unseen, 3)}, so any result that needs them is NaN"]
    objection = f"data have no rows with {listing(unseen, 3)}, so this rests there on the model's form and priors alone"
    warn(f"The {objection}. Leave those levels out.", DiagnosticWarning)
    return [f"the {objection}"]


def in_words(values: Values) -> str:
    """
    >>> in_words({"dose": 2.0, "arm": "B"})
    'dose = 2, arm = B'
    """
    return ", ".join(f"{name} = {label_of(value)}" for name, value in values.items())
