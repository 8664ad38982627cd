"""Turns a formula and a table into a design, and new tables into designs that match it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, DataWarning, check_choice, listing, warn
from torchbayes.formula.aliasing import without_aliases
from torchbayes.formula.contrasts import usable_contrasts
from torchbayes.formula.design import CATEGORY_SPECIFIC, THRESHOLD_SETS, Design, Predictor, Special
from torchbayes.formula.dropped import Dropped
from torchbayes.formula.functions import FUNCTIONS
from torchbayes.formula.groups import encode_group
from torchbayes.formula.interpreter import CONSTANTS, Interpreter
from torchbayes.formula.learned import Learned, State
from torchbayes.formula.matrices import checked_data2, learned_data2
from torchbayes.formula.matrix import MatrixBuilder
from torchbayes.formula.reader import Formula, PredictorFormula
from torchbayes.formula.response import ResponseKind, encode_response, mean_names, threshold_sets
from torchbayes.formula.specials import encode_special
from torchbayes.formula.tables import as_table, missing_in, select_columns
from torchbayes.formula.terms import INTERCEPT
from torchbayes.numerics.arrays import Integers


class Encoder:
    """A formula, fitted to its training data: their levels, means and categories.

    As in brms, summaries in the terms, such as `scale(x)`, count the rows that are dropped for missing values.
    Those in the response, its additions and the offsets count only the kept rows.

    Args:
        keep_listed: Whether an ordinal response keeps categories that the formula lists and no row has.
        dropped: Where `data` are the kept rows of another encoder, the rows that it left out.
        data2: The labelled matrices that `gr(cov = )` and `car()` name.

    Attributes:
        design: The kept rows as arrays.
        data: A copy of the used columns and the kept rows, with their index labels. Its `attrs` hold the
            stored contrasts that apply.
        learned: All that the formula took from the data, and that codes any other rows.
        dropped: The rows that were left out for missing values, with the values that summaries read.
        predictor_columns: What terms, group slopes, offsets, `trials()` and `se()` read.
        group_columns: What the grouping factors read.
        response_columns: What the response, `weights()` and `cens()` read.
        observed_columns: Those of them that every row must have, which leaves out the upper ends of intervals.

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
        dropped: Dropped | None = None,
        data2: Mapping[str, object] | None = None,
    ) -> None:
        check_choice("response_kind", response_kind, get_args(ResponseKind))
        data = as_table(data, "data")
        self._set_formula(formula, response_kind, data)
        used = select_columns(data, self.response_columns + self.predictor_columns + self.group_columns)
        _check_reserved_name(formula, data)
        missing, columns = missing_in(used, self.observed_columns + self.predictor_columns + self.group_columns)
        if missing.all():
            raise DataError(
                f"No rows are left: each has a missing value in {listing(columns)}. "
                "Fill them in, or leave the emptiest column out of the formula."
            )
        kept = used[~missing] if columns else used
        dropped = (dropped or Dropped()).and_also(used, missing, columns)
        self.data = _own_copy(kept)
        if contrasts := usable_contrasts(kept, self.predictor_columns):
            self.data.attrs["contrasts"] = contrasts

        scope = Interpreter(self.data, FUNCTIONS)
        terms = Interpreter(
            self.data, FUNCTIONS, dropped=dropped.values, contrasts=contrasts, data2=checked_data2(data2)
        )
        self.design = self._design(scope, terms, keep_listed=keep_listed)
        self.learned = Learned(scope.state, terms.state)
        counted = None
        if dropped.values is not None and terms.summarised:
            counted = _own_copy(dropped.values[list(terms.summarised)].dropna(how="all"))
        self.dropped = replace(dropped, values=counted)
        if columns:
            warn(
                f"Dropped {missing.sum():,} of {len(data):,} rows for missing values in {listing(columns, limit=20)}.",
                DataWarning,
            )

    @classmethod
    def restored(
        cls, formula: Formula, response_kind: ResponseKind, data: pd.DataFrame, learned: Learned, dropped: Dropped
    ) -> Self:
        """The encoder that had these attributes. It learns nothing: its rows are coded as new ones are."""
        encoder = object.__new__(cls)
        encoder._set_formula(formula, response_kind, data)
        encoder.data, encoder.learned, encoder.dropped = data, learned, dropped
        encoder.design = encoder.encode(data, response=True)
        return encoder

    def also_knowing(self, state: State) -> Self:
        """The encoder of the same rows, with more learned about its terms."""
        learned = self.learned._replace(terms=self.learned.terms | state)
        return self.restored(self.formula, self.response_kind, self.data, learned, self.dropped)

    @property
    def data2(self) -> dict[str, pd.DataFrame]:
        return learned_data2(self.learned.terms)

    @property
    def dropped_rows(self) -> int:
        return self.dropped.count

    @property
    def dropped_positions(self) -> Integers:
        return self.dropped.positions

    @property
    def dropped_columns(self) -> tuple[str, ...]:
        return self.dropped.columns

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
        needed = self.predictor_columns + self.group_columns if groups else self._population_columns
        used = select_columns(as_table(newdata, "newdata"), needed + self.response_columns if response else needed)
        scope, terms = (Interpreter(used, FUNCTIONS, state) for state in self.learned)
        missing, columns = missing_in(used, needed + self.observed_columns if response else needed)
        if columns:
            raise DataError(
                f"The new data have missing values in {listing(columns)} ({scope.rows(missing)}). "
                "Fill them in, or drop those rows."
            )
        return self._design(scope, terms, response=response, groups=groups, allow_new=new_levels == "sample")

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the design, which can be far larger than the data.
        return self.restored, (self.formula, self.response_kind, self.data, self.learned, self.dropped)

    def _set_formula(self, formula: Formula, response_kind: ResponseKind, data: pd.DataFrame) -> None:
        def columns(*parts: Iterable[str]) -> tuple[str, ...]:
            names = (name for part in parts for name in part)
            return tuple(dict.fromkeys(name for name in names if name in data or name not in CONSTANTS))

        self.formula, self.response_kind = formula, response_kind
        left, right = formula.response, formula.predictors
        self._population_columns = columns(*(x.population_columns for x in right), left.predictor_columns)
        self.predictor_columns = columns(self._population_columns, *(x.slope_columns for x in right))
        self.group_columns = columns(*(x.group_columns for x in right))
        self.observed_columns = columns(left.observed_columns)
        self.response_columns = columns(self.observed_columns, left.upper_columns)

    def _design(
        self,
        scope: Interpreter,
        term_scope: Interpreter,
        *,
        response: bool = True,
        groups: bool = True,
        allow_new: bool = False,
        keep_listed: bool = True,
    ) -> Design:
        left = encode_response(
            self.formula.response, self.response_kind, scope, observed=response, keep_listed=keep_listed
        )
        builder = MatrixBuilder(term_scope)

        @cache
        def encoded(right: PredictorFormula) -> Predictor:
            names, matrix = builder.build(right.population)
            offset = sum(map(scope.numbers, right.offsets), np.zeros(scope.num_rows))
            terms = tuple(encode_group(group, term_scope, builder, allow_new) for group in right.groups if groups)
            specials = [each for call in right.specials for each in encode_special(call, term_scope)]
            if right.specific:
                own_names, columns = builder.build(right.specific)
                specials.append(Special(CATEGORY_SPECIFIC, CATEGORY_SPECIFIC, columns, own_names))
            if right.parameter == "mu" and (sets := threshold_sets(self.formula.response, scope)):
                indicators = (sets.codes[:, None] == np.arange(len(sets.levels))).astype(float)
                specials.append(Special(THRESHOLD_SETS, THRESHOLD_SETS, indicators, sets.levels))
            has_intercept, crossed = right.population.has_intercept, frozenset(builder.crossed)
            return Predictor(
                right.parameter, has_intercept, names, matrix, offset, terms, tuple(specials), False, crossed
            )

        # The response's own formula serves every category that has none of its own.
        formulas = {right.parameter: right for right in self.formula.predictors}
        shared = formulas.pop("mu")
        means = mean_names(left.levels) if self.response_kind in ("categorical", "columns") else ["mu"]
        predictors = [replace(encoded(formulas.pop(name, shared)), parameter=name, is_mean=True) for name in means]
        return Design(
            left, without_aliases([*predictors, *map(encoded, formulas.values())], term_scope), scope.data.index
        )


def _check_reserved_name(formula: Formula, data: pd.DataFrame) -> None:
    if INTERCEPT.name not in data or not any(INTERCEPT in x.population.variables for x in formula.predictors):
        return
    if not data[[INTERCEPT.name]].isin([1]).all(axis=None):
        raise DataError("'Intercept' in a formula is a column of ones, but the data have another. Rename it.")


def _own_copy(data: pd.DataFrame) -> pd.DataFrame:
    own = data.copy(deep=True)
    own.index = data.index.copy(deep=True)  # A deep copy of a frame still shares its index's memory.
    own.attrs = {}
    return own
