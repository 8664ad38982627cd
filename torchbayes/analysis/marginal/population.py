"""The rows that an average is taken over: their weights, and the cells that `by` puts them in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchbayes.analysis.by_row import column_by_row
from torchbayes.analysis.fitted_rows import has_all_predictors, row_counts
from torchbayes.errors import InputError, listing
from torchbayes.formula import Encoder
from torchbayes.formula.factors import factorize, label_of
from torchbayes.formula.tables import Table, as_table
from torchbayes.results import Fit
from torchbayes.results.pooled import check_has_rows

# The draws of every cell are held at once.
MOST_CELLS = 10_000


@dataclass(frozen=True, eq=False)
class Population:
    rows: pd.DataFrame
    shares: Any  # A sparse matrix (cell, row), in which each cell's add up to 1.
    labels: pd.DataFrame  # A row for each cell, and a column for each variable of `by`.
    description: str

    @classmethod
    def of(cls, fit: Fit, by: Any, newdata: Table | None, weights: Any, *, is_changed: bool = False) -> "Population":
        """If a predictor `is_changed`, rows that lack one are left out, since what is imputed would change with it."""
        encoder = fit.program.encoder
        if newdata is None:
            check_has_rows(fit, "Without newdata, an average", "Pass newdata")
        newdata = None if newdata is None else as_table(newdata, "newdata")
        rows = encoder.data if newdata is None else newdata
        is_kept = has_all_predictors(encoder, rows) | (not is_changed)
        description = f"the {is_kept.sum():,} {'fitted rows' if newdata is None else 'rows of the new data'}"
        description += in_known_rows(encoder, rows) * is_changed
        if weights is not None:
            counts = _checked_weights(column_by_row("weights", weights, encoder, newdata))
        else:
            counts = row_counts(encoder) if newdata is None else np.ones(len(rows))
        if (counts != 1).any():
            description += f", weighted by {weights}" if isinstance(weights, str) else ", by their weights"
        columns = [column_by_row("by", each, encoder, newdata) for each in _listed(by, rows)]
        if not is_kept.all():
            rows, counts, columns = rows[is_kept], counts[is_kept], [each[is_kept] for each in columns]
        if not len(counted := np.flatnonzero(counts)):
            raise InputError("Every row lacks a predictor in mi(). Pass rows that have them, as newdata.")
        cells, labels = _cells([each.iloc[counted] for each in columns], len(counted))
        if columns:
            description += f", within each {' and '.join(map(label_of, labels.columns))}"
        shares = counts[counted] / np.bincount(cells, counts[counted])[cells]
        return cls(rows, sparse.csr_array((shares, (cells, counted)), (len(labels), len(rows))), labels, description)


def in_known_rows(encoder: Encoder, rows: pd.DataFrame) -> str:
    """A clause for a caption, if some of the rows lack a predictor."""
    return " that have every predictor" * (not has_all_predictors(encoder, rows).all())


def _listed(by: Any, rows: pd.DataFrame) -> list[Any]:
    """A list of names or of Series is several variables. Any other list is one, with a value for each row."""
    if not isinstance(by, list | tuple):
        return [] if by is None else [by]
    is_short = len(by) < len(rows)  # Then a misspelt name is not taken for a row's value.
    are_names = all(isinstance(each, str) and (is_short or each in rows) for each in by)
    is_several = are_names or all(isinstance(each, pd.Series) for each in by)
    return list(by) if is_several else [by]


def _checked_weights(given: pd.Series) -> np.ndarray:
    weights = pd.to_numeric(given, errors="coerce").to_numpy(float)
    if (is_bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise InputError(
            f"weights must be numbers of 0 or more, and are not in the rows {listing(given.index[is_bad])}."
        )
    if not weights.any():
        raise InputError("Every weight is 0, so there is nothing to average over. Give some rows a positive weight.")
    return weights


def _cells(columns: list[pd.Series], count: int) -> tuple[np.ndarray, pd.DataFrame]:
    """Each row's cell, and the cells' values. They come in the order that a model would give the levels."""
    if not columns:
        return np.zeros(count, np.intp), pd.DataFrame(index=[0])
    codes = pd.DataFrame({number: factorize(each).codes for number, each in enumerate(columns)})
    cells = codes.groupby(list(codes.columns)).ngroup().to_numpy()
    first = np.unique(cells, return_index=True)[1]
    if len(first) > MOST_CELLS:
        raise InputError(f"by makes {len(first):,} cells, and the limit is {MOST_CELLS:,}. Bin it, or use fit.fitted.")
    named = (each.iloc[first].rename("by" if each.name is None else each.name) for each in columns)
    return cells, pd.concat([each.reset_index(drop=True) for each in named], axis=1)
