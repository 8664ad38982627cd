"""Turns a formula and a table into a design, and new tables into designs that match it."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, DataWarning, check_choice, listing, suggestion, warn
from torchbayes.formula.contrasts import usable_contrasts
from torchbayes.formula.design import Design, Predictor
from torchbayes.formula.functions import FUNCTIONS
from torchbayes.formula.groups import encode_group
from torchbayes.formula.interpreter import CONSTANTS, Interpreter
from torchbayes.formula.matrix import MatrixBuilder
from torchbayes.formula.reader import Formula
from torchbayes.formula.response import ResponseKind, encode_response
from torchbayes.formula.specials import encode_special
from torchbayes.formula.syntax import Name
from torchbayes.formula.terms import INTERCEPT


class Encoder:
    """A formula, fitted to its training data: their levels, means and categories.

    As in brms, summaries in the terms, such as `scale(x)`, count the rows that are dropped for missing values.
    Those in the response, its additions and the offsets count only the kept rows.

    Args:
        keep_listed: Whether an ordinal response keeps categories that the formula lists and no row has.
        dropped_values: To rebuild an encoder from its `data`, its attribute of this name.

    Attributes:
        design: The kept rows as arrays.
        data: A copy of the used columns and the kept rows, with their index labels. Its `attrs` hold the
            stored contrasts that apply.
        dropped_rows: How many rows were left out for missing values.
        dropped_positions: Where those rows were in the table; empty if a saved file does not say.
        dropped_columns: The columns that those values were in.
        dropped_values: The dropped rows of the columns that summaries read; None if they read none.
        predictor_columns: What terms, group slopes, offsets, `trials()` and `se()` read.
        group_columns: What the grouping factors read.
        response_columns: What the response, `weights()` and `cens()` read.

    >>> from torchbayes.formula import parse_formula
    >>> data = pd.DataFrame({"y": [1.0, 2.0, 4.0], "x": [10, 20, 30]})
    >>> encoder = Encoder(parse_formula("y ~ scale(x)"), data, response_kind="numeric")
    >>> encoder.encode(pd.DataFrame({"x": [40]})).predictors[0].matrix
    array([[2.]])
    """

    def __init__(
        self,
        formula: Formula,
        data: pd.DataFrame,
        *,
        response_kind: ResponseKind,
        keep_listed: bool = True,
        dropped_values: pd.DataFrame | None = None,
    ) -> None:
        check_choice("response_kind", response_kind, get_args(ResponseKind))
        _check_table(data, "data")
        self.formula = formula
        self.response_kind = response_kind
        self.keep_listed = keep_listed

        def columns(*parts: Iterable[str]) -> tuple[str, ...]:
            names = (name for part in parts for name in part)
            return tuple(dict.fromkeys(name for name in names if name in data or name not in CONSTANTS))

        left, right = formula.response, formula.predictors
        self._population_columns = columns(*(x.population_columns for x in right), left.predictor_columns)
        self.predictor_columns = columns(self._population_columns, *(x.slope_columns for x in right))
        self.group_columns = columns(*(x.group_columns for x in right))
        self._observed_columns = columns(left.observed_columns)
        self.response_columns = columns(self._observed_columns, left.upper_columns)

        used = _select(data, columns(self.response_columns, self.predictor_columns, self.group_columns))
        _check_reserved_name(formula, data)
        complete = columns(self._observed_columns, self.predictor_columns, self.group_columns)
        missing, self.dropped_columns = _missing(used, complete)
        self.dropped_rows, self.dropped_positions = int(missing.sum()), np.flatnonzero(missing)
        if missing.all():
            raise DataError(
                f"No rows are left: each has a missing value in {listing(self.dropped_columns)}. "
                "Fill them in, or leave the emptiest column out of the formula."
            )
        kept, dropped = (used[~missing], used[missing]) if self.dropped_rows else (used, dropped_values)
        self.data = _own_copy(kept)
        if contrasts := usable_contrasts(kept, self.predictor_columns):
            self.data.attrs["contrasts"] = contrasts

        scope = Interpreter(self.data, FUNCTIONS)
        terms = Interpreter(self.data, FUNCTIONS, dropped=dropped, contrasts=contrasts)
        self.design = self._design(scope, terms, response=True, groups=True, allow_new=False)
        self._states = scope.state, terms.state
        self.dropped_values = None
        if dropped is not None and terms.summarised:
            self.dropped_values = _own_copy(dropped[list(terms.summarised)].dropna(how="all"))
        if self.dropped_rows:
            warn(
                f"Dropped {self.dropped_rows:,} of {len(data):,} rows for missing values in "
                f"{listing(self.dropped_columns, limit=20)}.",
                DataWarning,
            )

    def encode(
        self,
        newdata: pd.DataFrame,
        *,
        response: bool = False,
        groups: bool = True,
        new_levels: Literal["error", "sample"] = "error",
    ) -> Design:
        """The design of other rows, coded as the training rows were. No row is dropped.

        Args:
            response: Also read the response, its weights and its censoring.
            groups: If false, leave out the group terms, and do not read their columns.
            new_levels: With "sample", number a group's unseen levels on from its training levels.
        """
        check_choice("new_levels", new_levels, ("error", "sample"))
        _check_table(newdata, "newdata")
        needed = self.predictor_columns + self.group_columns if groups else self._population_columns
        used = _select(newdata, needed + self.response_columns if response else needed)
        scope, terms = (Interpreter(used, FUNCTIONS, state) for state in self._states)
        missing, columns = _missing(used, needed + self._observed_columns if response else needed)
        if columns:
            raise DataError(
                f"The new data have missing values in {listing(columns)} ({scope.rows(missing)}). "
                "Fill them in, or drop those rows."
            )
        return self._design(scope, terms, response=response, groups=groups, allow_new=new_levels == "sample")

    def data_with_dropped(self) -> pd.DataFrame:
        """`data` and then `dropped_values`, so that another model of this table gets the same summaries."""
        if self.dropped_values is None:
            return self.data
        # Gaps would turn whole numbers into floats, which merges long identifiers.
        nullable = {name: column.convert_dtypes() for name, column in self.data.items() if column.dtype.kind in "biu"}
        table = pd.concat([self.data.assign(**nullable), self.dropped_values])
        table.attrs = self.data.attrs
        return table

    def __getstate__(self) -> tuple[Any, ...]:
        options = {name: getattr(self, name) for name in ("response_kind", "keep_listed", "dropped_values")}
        return self.formula, self.data, options, self.dropped_rows, self.dropped_positions, self.dropped_columns

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        formula, data, options, *dropped = state
        vars(self).update(vars(Encoder(formula, data, **options)))
        self.dropped_rows, self.dropped_positions, self.dropped_columns = dropped

    def _design(
        self, scope: Interpreter, term_scope: Interpreter, *, response: bool, groups: bool, allow_new: bool
    ) -> Design:
        left = encode_response(
            self.formula.response, self.response_kind, scope, observed=response, keep_listed=self.keep_listed
        )
        builder = MatrixBuilder(term_scope)
        predictors = []
        for right in self.formula.predictors:
            names, matrix = builder.build(right.population)
            offset = sum(map(scope.numbers, right.offsets), np.zeros(scope.num_rows))
            terms = tuple(encode_group(group, term_scope, builder, allow_new) for group in right.groups if groups)
            specials = tuple(encode_special(call, term_scope) for call in right.specials)
            has_intercept = right.population.has_intercept
            predictors.append(Predictor(right.parameter, has_intercept, names, matrix, offset, terms, specials))
        return Design(left, tuple(predictors), scope.data.index)


def _check_table(data: object, argument: str) -> None:
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"{argument} must be a pandas DataFrame, not {type(data).__name__}. Convert it first.")
    if not len(data):
        raise DataError(f"{argument} has no rows. Check the filter or the file that it came from.")
    if isinstance(data.columns, pd.MultiIndex):
        raise DataError(f"The columns of {argument} have several levels of names. Give each one plain name.")


def _select(data: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if name not in data:
            present = [str(column) for column in data.columns]
            advice = suggestion(name, present)
            if name in data.index.names:
                advice = " It is in the index: call reset_index() first."
            elif quoted := [x for x in present if name in x and Name(x, x).source != x]:
                advice = f" Did you mean `{quoted[0]}`? Such a name needs backticks."
            elif name in present:
                advice = " Column names must be strings: call rename(columns=str) first."
            raise DataError(f"The data have no column {name!r}.{advice} The columns are {listing(present, limit=20)}.")
    used = data[wanted]
    if used.columns.has_duplicates:
        twice = used.columns[used.columns.duplicated()].unique()
        raise DataError(f"The data have more than one column named {listing(twice)}. Rename or drop the others.")
    return used


def _check_reserved_name(formula: Formula, data: pd.DataFrame) -> None:
    if INTERCEPT.name not in data or not any(INTERCEPT in x.population.variables for x in formula.predictors):
        return
    if not data[[INTERCEPT.name]].isin([1]).all(axis=None):
        raise DataError("'Intercept' in a formula is a column of ones, but the data have another. Rename it.")


def _missing(data: pd.DataFrame, names: Iterable[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """The rows and the columns that have missing values."""
    rows, columns = np.zeros(len(data), dtype=bool), []
    for name in dict.fromkeys(names):
        if (gaps := np.asarray(pd.isna(data[name].array))).any():
            rows |= gaps
            columns.append(name)
    return rows, tuple(columns)


def _own_copy(data: pd.DataFrame) -> pd.DataFrame:
    own = data.copy(deep=True)
    own.index = data.index.copy(deep=True)  # A deep copy of a frame still shares its index's memory.
    own.attrs = {}
    return own
