"""The rows of a table that a model leaves out for missing values."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from torchbayes.numerics.arrays import Integers


@dataclass(frozen=True, eq=False)
class Dropped:
    count: int = 0
    # Where they were in the table. A file of format 1 does not say, which leaves this empty.
    positions: Integers = field(default_factory=lambda: np.empty(0, np.intp))
    columns: tuple[str, ...] = ()  # Those that had the missing values.
    values: pd.DataFrame | None = None  # Of the rows, as far as summaries can need them.

    def and_also(self, rest: pd.DataFrame, missing: np.ndarray, columns: tuple[str, ...]) -> "Dropped":
        """These, and the rows of the `rest` of the table that have values `missing` in `columns`."""
        if not missing.any():
            return self
        positions = self.positions
        if len(positions) == self.count:
            positions = np.union1d(positions, np.delete(np.arange(len(rest) + self.count), positions)[missing])
        values = rest[missing] if self.values is None else pd.concat([self.values, rest[missing]])
        return Dropped(self.count + int(missing.sum()), positions, tuple(dict.fromkeys(self.columns + columns)), values)
