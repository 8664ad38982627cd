"""The same sums over the same rows, at several settings of some columns."""

from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.formula.design import Design
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results import prediction

_DRAWS_TO_PROBE = 8
_ROUNDING = 1e-11


class SumsBySetting:
    """`Expectation.sums` under fixed weights.

    A setting often multiplies every row's expectation by one factor, as under a log link without interactions, or adds
    one amount to it. Its sums then follow from those of the first setting and from a single row. Where the terms are
    linear, that is so in every draw or in almost none, so a few draws tell.
    """

    def __init__(self, asked: Expectation, weights: Any) -> None:
        self._asked, self._weights = asked, weights
        self._first: tuple[Floats, Floats, Floats] | None = None

    def __call__(self, rows: pd.DataFrame) -> Floats:
        asked = self._asked
        is_large = len(rows) * len(asked.chosen) >= prediction.WORTH_COMPILING
        sites = asked.fit.program.sites
        if not (is_large and sites.is_linear) or sites.is_recorded or asked.per_trial or asked.categories:
            return asked.sums(rows, self._weights)
        design = asked.design(rows)
        probe = self._expected(design, asked.chosen[:: max(1, len(asked.chosen) // _DRAWS_TO_PROBE)])
        one_row = self._expected(design.take(slice(1)), asked.chosen)
        if self._first is not None and (found := self._from_first(self._first, probe, one_row)) is not None:
            return found
        sums = asked.sums(rows, self._weights)
        self._first = self._first or (sums, probe, one_row)
        return sums

    def _expected(self, design: Design, chosen: Integers) -> Floats:
        asked, fit = self._asked, self._asked.fit
        pieces = prediction.Pieces(fit.program, fit.posterior, design, chosen=chosen, seed=asked.seed)
        return prediction.join(pieces.map(lambda piece: piece.expected(asked.scale, asked.parameter)), design.num_rows)

    def _from_first(self, first: tuple[Floats, Floats, Floats], probe: Floats, one_row: Floats) -> Floats | None:
        sums, first_probe, first_row = first
        with np.errstate(all="ignore"):
            if _is_same_in_each_row(probe / first_probe):
                found = sums * (one_row / first_row)
            elif _is_same_in_each_row(probe - first_probe):
                found = sums + (one_row - first_row) * np.ravel(self._weights.sum(axis=1))
            else:
                return None
        return found if np.isfinite(found).all() and first_row.all() else None


def _is_same_in_each_row(values: Floats) -> bool:
    return bool((np.ptp(values, axis=1) <= _ROUNDING * np.abs(values[:, 0])).all())
