"""Turns a formula and a table into a design, and new tables into designs that match it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, DataWarning, check_choice, listing, warn
from torchbayes.formula.aliasing import without_aliases
from torchbayes.formula.contrasts import usable_contrasts
from torchbayes.formula.design import CATEGORY_SPECIFIC, THRESHOLD_SETS, Design, Predictor, Special
from torchbayes.formula.dropped import Dropped
from torchbayes.formula.expression import NONLINEAR
from torchbayes.formula.functions import FUNCTIONS, columns_in
from torchbayes.formula.groups import encode_group
from torchbayes.formula.interpreter import CONSTANTS, Interpreter
from torchbayes.formula.latent import encode_latent, encode_noisy
from torchbayes.formula.learned import Learned, State
from torchbayes.formula.matrices import checked_data2, learned_data2
from torchbayes.formula.matrix import MatrixBuilder
from torchbayes.formula.reader import Formula, PredictorFormula
from torchbayes.formula.response import ResponseKind, encode_response, mean_names, threshold_sets
from torchbayes.formula.series import with_series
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
        known: What has been learned of the terms already, from more rows than these.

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
        measurement_columns: What a series and the errors of `me()` read.
        required_columns: Those in which a missing value leaves its row out.
        optional_columns: Those that may have missing values, under `mi()`.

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
        known: State | None = None,
    ) -> None:
        check_choice("response_kind", response_kind, get_args(ResponseKind))
        data = as_table(data, "data")
        self._set_formula(formula, response_kind, data)
        used = select_columns(data, self.used_columns)
        _check_reserved_name(formula, data)
        missing, columns = missing_in(used, self.required_columns)
        check_rows_are_left(missing, columns)
        kept = used[~missing] if columns else used
        dropped = (dropped or Dropped()).and_also(used, missing, columns)
        self.data = own_copy(kept)
        if contrasts := usable_contrasts(kept, self.predictor_columns):
            self.data.attrs["contrasts"] = contrasts

        scope = Interpreter(self.data, FUNCTIONS)
        terms = Interpreter(
            self.data, FUNCTIONS, dropped=dropped.values, contrasts=contrasts, data2=checked_data2(data2)
        )
        terms.state |= known or {}
        self.design = self._design(scope, terms, _FITTED, keep_listed=keep_listed)
        self.learned = Learned(scope.state, terms.state)
        counted = None
        if dropped.values is not None and terms.summarised:
            counted = own_copy(dropped.values[list(terms.summarised)].dropna(how="all"))
        self.dropped = replace(dropped, values=counted)
        warn_of_dropped_rows(missing, columns)

    @classmethod
    def unfitted(cls, formula: Formula, response_kind: ResponseKind, data: pd.DataFrame) -> Self:
        """One that knows only which of the table's columns it reads."""
        encoder = object.__new__(cls)
        encoder._set_formula(formula, response_kind, data)
        return encoder

    @classmethod
    def restored(
        cls, formula: Formula, response_kind: ResponseKind, data: pd.DataFrame, learned: Learned, dropped: Dropped
    ) -> Self:
        """The encoder that had these attributes. It learns nothing: its rows are coded as new ones are."""
        encoder = cls.unfitted(formula, response_kind, data)
        encoder.data, encoder.learned, encoder.dropped = data, learned, dropped
        encoder.design = encoder._encode(data, _FITTED)
        return encoder

    @property
    def parts(self) -> tuple["Encoder", ...]:
        """One for each response."""
        return (self,)

    def also_knowing(self, state: State) -> Self:
        """The encoder of the same rows, with more learned about its terms."""
        return self.relearned(lambda terms: terms | state)

    def relearned(self, change: Callable[[State], State]) -> Self:
        learned = self.learned._replace(terms=change(self.learned.terms))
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
        as_measured: bool = False,
    ) -> Design:
        """The design of other rows, coded as the training rows were. No row is dropped.

        Args:
            response: Also read the response, its weights and its censoring.
            groups: If false, leave out the group terms, and do not read their columns.
            new_levels: With "sample", number a group's unseen levels on from its training levels.
            as_measured: Whether the rows are more data, which have errors of measurement and lie in series. Otherwise
                they are settings of the predictors, each taken alone. Rows that have a response are data.
        """
        check_choice("new_levels", new_levels, ("error", "sample"))
        wanted = _Wanted(response, groups, new_levels == "sample", as_measured or response, False)
        return self._encode(as_table(newdata, "newdata"), wanted)

    def _encode(self, table: pd.DataFrame, wanted: "_Wanted") -> Design:
        needed = self.predictor_columns + self.group_columns if wanted.groups else self._population_columns
        needed += self.measurement_columns * wanted.as_measured
        past = self.formula.response.value_columns if self.formula.series and wanted.as_measured else []
        read = [name for name in needed if name not in self.optional_columns]
        read += self.response_columns * wanted.response
        used = select_columns(table, read + [name for name in (*self.optional_columns, *past) if name in table])
        scope, terms = (Interpreter(used, FUNCTIONS, state) for state in self.learned)
        required = [name for name in needed if name not in self.optional_columns]
        missing, columns = missing_in(used, [*required, *self.observed_columns * wanted.response])
        if columns:
            raise DataError(
                f"The new data have missing values in {listing(columns)} ({scope.rows(missing)}). "
                "Fill them in, or drop those rows."
            )
        return self._design(scope, terms, wanted)

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the design, which can be far larger than the data.
        return self.restored, (self.formula, self.response_kind, self.data, self.learned, self.dropped)

    def _set_formula(self, formula: Formula, response_kind: ResponseKind, data: pd.DataFrame) -> None:
        def columns(*parts: Iterable[str]) -> tuple[str, ...]:
            names = (name for part in parts for name in part)
            return tuple(dict.fromkeys(name for name in names if name in data or name not in CONSTANTS))

        self.formula, self.response_kind = formula, response_kind
        left, right, latents = formula.response, formula.predictors, formula.latents
        plain = columns(*(x.population_columns for x in right), left.predictor_columns)
        self._population_columns = columns(plain, *(columns_in(x.value) for x in latents))
        self.predictor_columns = columns(self._population_columns, *(x.slope_columns for x in right))
        self.group_columns = columns(*(x.group_columns for x in right))
        self.observed_columns = columns(left.observed_columns)
        self.response_columns = columns(self.observed_columns, left.optional_columns, left.upper_columns)
        errors = columns(*(x.columns for x in latents if not x.optional_columns))
        self.measurement_columns = columns(errors, formula.series.columns if formula.series else ())
        self.required_columns = columns(
            self.observed_columns,
            plain,
            *(x.slope_columns for x in right),
            self.group_columns,
            self.measurement_columns,
        )
        optional = columns(left.optional_columns, *(x.optional_columns for x in latents))
        self.optional_columns = tuple(name for name in optional if name not in self.required_columns)
        self.used_columns = columns(self.response_columns, self.predictor_columns, self.required_columns, optional)

    def _design(
        self, scope: Interpreter, term_scope: Interpreter, wanted: "_Wanted", *, keep_listed: bool = True
    ) -> Design:
        formula, builder = self.formula, MatrixBuilder(term_scope)
        left = encode_response(
            formula.response, self.response_kind, scope, observed=wanted.response, keep_listed=keep_listed
        )
        if formula.series and wanted.as_measured:
            left = with_series(left, formula.series, formula.response.value, scope)
        latents = {
            each.label: encode_latent(each, term_scope, are_fitted=wanted.are_fitted, is_exact=not wanted.as_measured)
            for each in formula.latents
        }

        @cache
        def encoded(right: PredictorFormula) -> Predictor:
            names, matrix = builder.build(right.population)
            offset = sum(map(scope.numbers, right.offsets), np.zeros(scope.num_rows))
            terms = [
                encode_group(group, term_scope, builder, wanted.allow_new) for group in right.groups if wanted.groups
            ]
            specials = [each for call in right.specials for each in encode_special(call, term_scope)]
            if right.specific:
                own_names, columns = builder.build(right.specific)
                specials.append(Special(CATEGORY_SPECIFIC, CATEGORY_SPECIFIC, columns, own_names))
            if right.noisy:
                specials.append(encode_noisy(right.noisy, latents, builder, scope.num_rows))
            if right.expression:
                columns = np.reshape(list(map(term_scope.numbers, right.expression.data)), (-1, scope.num_rows)).T
                specials.append(Special(NONLINEAR, NONLINEAR, columns, details=right.expression))
            if right is formula.predictors[0] and (sets := threshold_sets(formula.response, scope)):
                indicators = (sets.codes[:, None] == np.arange(len(sets.levels))).astype(float)
                specials.append(Special(THRESHOLD_SETS, THRESHOLD_SETS, indicators, sets.levels))
            # An ordinal model's thresholds stay beside an expression.
            has_intercept = right.population.has_intercept or bool(right.expression and self.response_kind == "ordinal")
            return Predictor(
                right.parameter,
                *(has_intercept, names, matrix, offset, tuple(terms), tuple(specials)),
                is_mean=False,
                crossed=frozenset(builder.crossed),
                owner=right.owner,
                is_nonlinear=right.is_nonlinear,
                series=right.series,
            )

        # The response's own formula serves every category or component that has none of its own.
        formulas = {right.parameter: right for right in formula.own_predictors}
        shared = formulas.pop("mu")
        means = mean_names(left.levels) if self.response_kind in ("categorical", "columns") else formula.means
        own = [replace(encoded(formulas.pop(name, shared)), parameter=name, role=name, is_mean=True) for name in means]
        foreign = (encoded(right) for right in formula.predictors if right.owner != formula.name)
        predictors = [
            *own,
            *map(encoded, formulas.values()),
            *(replace(each, parameter=each.label) for each in foreign),
        ]
        return Design(
            (replace(left, label=formula.name),),
            without_aliases([*predictors, *latents.values()], term_scope),
            scope.data.index,
        )


class _Wanted(NamedTuple):
    """See `Encoder.encode`."""

    response: bool
    groups: bool
    allow_new: bool
    as_measured: bool
    are_fitted: bool  # Whether they are the rows whose unknown values the fit has drawn.


_FITTED = _Wanted(response=True, groups=True, allow_new=False, as_measured=True, are_fitted=True)


def check_rows_are_left(missing: np.ndarray, columns: tuple[str, ...]) -> None:
    if missing.all():
        raise DataError(
            f"No rows are left: each has a missing value in {listing(columns)}. "
            "Fill them in, or leave the emptiest column out of the formula."
        )


def warn_of_dropped_rows(missing: np.ndarray, columns: tuple[str, ...]) -> None:
    if columns:
        warn(
            f"Dropped {missing.sum():,} of {len(missing):,} rows for missing values in {listing(columns, limit=20)}.",
            DataWarning,
        )


def _check_reserved_name(formula: Formula, data: pd.DataFrame) -> None:
    if INTERCEPT.name not in data or not any(INTERCEPT in x.population.variables for x in formula.predictors):
        return
    if not data[[INTERCEPT.name]].isin([1]).all(axis=None):
        raise DataError("'Intercept' in a formula is a column of ones, but the data have another. Rename it.")


def own_copy(data: pd.DataFrame) -> pd.DataFrame:
    own = data.copy(deep=True)
    own.index = data.index.copy(deep=True)  # A deep copy of a frame still shares its index's memory.
    own.attrs = {}
    return own
