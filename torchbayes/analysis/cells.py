"""The fitted rows as a table of cells: which combinations of values occur, and in which rows."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.formula import Integers
from torchbayes.formula.factors import combinations, factorize, label_of, match_levels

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
        return self.data.groupby(list(dict.fromkeys(names)), observed=True, sort=False).ngroup().to_numpy()

    def _code(self, name: str, value: Any) -> int:
        """-1 for a value that the column never has."""
        if isinstance(value, float) and self.data[name].dtype == np.float32:
            value = np.float32(value)
        if (code := self._codes(name).get(label_of(value))) is not None:
            return code
        return int(match_levels(factorize(pd.Series([value], name=name)), self.factor(name), name)[0])


def in_words(values: Values) -> str:
    """
    >>> in_words({"dose": 2.0, "arm": "B"})
    'dose = 2, arm = B'
    """
    return ", ".join(f"{name} = {label_of(value)}" for name, value in values.items())
