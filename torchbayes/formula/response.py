"""The left side of a formula, as arrays."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, cast

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, FormulaError, listing
from torchbayes.formula.additions import ResponseFormula
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, OBSERVED, RIGHT_CENSORED, Response
from torchbayes.formula.factors import Factor, is_categorical, number_in
from torchbayes.formula.functions import columns_in
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.syntax import Name, Node
from torchbayes.numerics.arrays import Floats

ResponseKind = Literal["numeric", "binary", "ordinal", "categorical", "columns"]

MAX_CATEGORIES = 1_000

_CENSORING = {"left": LEFT_CENSORED, "none": OBSERVED, "right": RIGHT_CENSORED, "interval": INTERVAL_CENSORED}
_DECISIONS = {"lower": 0, "upper": 1}


def encode_response(
    formula: ResponseFormula, kind: ResponseKind, scope: Interpreter, *, observed: bool, keep_listed: bool
) -> Response:
    """Without `observed`, only what a prediction needs. `keep_listed` is the encoder's."""
    values, levels = None, scope.state.get("categories", ())
    is_seen = scope.is_present(formula.value_columns) if "mi" in formula.additions else None
    if observed and is_seen is not None:
        values = _with_stand_ins(formula.value, scope, is_seen)
    elif observed:
        values, levels = _values(formula, kind, scope, keep_listed)
    is_real = "vreal" in formula.additions
    response = Response(
        formula.value.text,
        values,
        levels,
        trials=_checked(formula.trials, scope, "a whole number of trials, 0 or more", _is_count, whole=True),
        se=_standard_errors(formula, scope, is_seen),
        se_with_sigma=formula.se_with_sigma,
        covariate=_checked(
            formula.covariate, scope, "a whole number", lambda x: (x % 1 == 0) | is_real, whole=not is_real
        ),
    )
    response = _with_bounds(formula, scope, _with_thresholds(formula, scope, response))
    response = replace(response, levels=scope.learn("categories", lambda: response.levels))
    if values is None:
        return response
    weights = _checked(formula.weights, scope, "a weight of 0 or more", lambda x: x >= 0)
    if scope.training and formula.weights and not np.any(weights):
        raise DataError(f"Every weight in {formula.weights.text!r} is 0. Give some rows a positive weight.")
    rule = "a decision (0 or 'lower', 1 or 'upper')"
    decision = None if formula.dec is None else _coded(formula.dec, scope, _DECISIONS, rule)
    response = replace(response, weights=weights, decision=decision)
    if is_seen is not None and not is_seen.all():
        values = np.where(is_seen, values, np.clip(values, response.lb, response.ub))
        weights = is_seen * (1.0 if weights is None else weights)
        response = replace(response, values=values, weights=weights, is_missing=1.0 - is_seen)
    if formula.cens is None:
        return response
    rule = "a censoring code (-1 or 'left', 0 or 'none', 1 or 'right', 2 or 'interval')"
    censoring = _coded(formula.cens, scope, _CENSORING, rule)
    upper = _upper(formula, scope, values, is_bin := censoring == INTERVAL_CENSORED)
    response = replace(response, censoring=censoring, upper=upper)
    response = with_open_ends(response, is_bin & (values == -np.inf), is_bin & (upper == np.inf))
    scope.require_finite(formula.value.text, cast(Floats, response.values))
    return response


def _with_stand_ins(node: Node, scope: Interpreter, is_seen: np.ndarray) -> Floats:
    """Under mi(), a row without a response has no weight, but must still have a value that its family allows."""
    if scope.training and not is_seen.any():
        raise DataError(f"The response {node.text!r} is missing in every row. Check the column.")
    seen = scope.on_rows(is_seen).numbers(node) if is_seen.any() else np.zeros(0)
    values = np.full(scope.num_rows, scope.learn("stand-in", lambda: float(np.quantile(seen, 0.5, method="lower"))))
    values[is_seen] = seen
    return values


def _standard_errors(formula: ResponseFormula, scope: Interpreter, is_seen: np.ndarray | None) -> Floats | None:
    """Under mi(), an error can be 0, and a row that has no response needs none."""
    if formula.se is None or is_seen is None:
        return _checked(formula.se, scope, "a standard error above 0", lambda x: x > 0)
    errors, is_given = np.zeros(scope.num_rows), scope.is_present(columns_in(formula.se))
    if (lacking := is_seen & ~is_given).any() and scope.training:
        raise DataError(f"{formula.se.text!r} is missing in {scope.rows(lacking)}. Fill it in, with 0 for no error.")
    if is_given.any():
        errors[is_given] = _checked(
            formula.se, scope.on_rows(is_given), "a standard error of 0 or more", lambda x: x >= 0
        )
    return errors


def with_open_ends(response: Response, from_start: np.ndarray, to_end: np.ndarray) -> Response:
    """Intervals that have no lower end are left-censored at the upper, and those with no upper end right-censored."""
    if not (is_open := from_start | to_end).any():
        return response
    low, high, censoring = (cast(Floats, each) for each in (response.values, response.upper, response.censoring))
    values = np.where(from_start, high, low)
    censoring = np.select([from_start, to_end], [LEFT_CENSORED, RIGHT_CENSORED], censoring)
    return replace(response, values=values, censoring=censoring, upper=np.where(is_open, values, high))


def whole_if_near(values: Floats) -> Floats:
    """The tolerance covers arithmetic in single precision.

    >>> whole_if_near(np.array([0.29 * 100, 2.001])).tolist()
    [29.0, 2.001]
    """
    whole = values.round() + 0.0  # Never -0.
    return np.where(np.abs(values - whole) <= np.clip(1e-6 * np.abs(whole), 1e-9, 0.01), whole, values)


def mean_names(levels: tuple[str, ...]) -> list[str]:
    """Of the linear predictors of the categories after the first. As in brms, they keep only letters and digits.

    >>> mean_names(("none", "very good", "<5", "5"))
    ['muverygood', 'mu<5', 'mu5']
    """
    plain = [re.sub(r"[\W_]", "", level) for level in levels[1:]]
    return [
        f"mu{own if own and plain.count(own) == 1 else level}" for own, level in zip(plain, levels[1:], strict=True)
    ]


def threshold_sets(formula: ResponseFormula, scope: Interpreter) -> Factor | None:
    return None if formula.thres_by is None else scope.aligned(formula.thres_by, scope.factor(formula.thres_by))


def _values(
    formula: ResponseFormula, kind: ResponseKind, scope: Interpreter, keep_listed: bool
) -> tuple[Floats, tuple[str, ...]]:
    node = formula.value
    if bool(formula.parts) != (kind == "columns"):
        raise FormulaError(
            f"{node.text!r} has several columns, which only the multinomial and dirichlet families take. "
            "For successes and failures, write successes | trials(n)."
            if formula.parts
            else f"This family needs a column for each category. Write cbind(a, b, c) in place of {node.text!r}."
        )
    if kind == "columns":
        return np.column_stack([scope.numbers(part) for _, part in formula.parts]), tuple(dict(formula.parts))
    if kind == "numeric":
        return scope.numbers(node) if formula.upper is None else scope.bounds(node), ()
    if kind == "binary":
        return _binary(node, scope)
    return _categories(node, kind, scope, keep_listed, _most_thresholds(formula, scope) if scope.training else 0)


def _most_thresholds(formula: ResponseFormula, scope: Interpreter) -> int:
    rule = f"a whole number of thresholds from 1 to {MAX_CATEGORIES - 1}"
    counts = _checked(formula.thres, scope, rule, lambda x: _is_count(x - 1) & (x < MAX_CATEGORIES), whole=True)
    return 0 if counts is None else int(counts.max())


def _with_thresholds(formula: ResponseFormula, scope: Interpreter, response: Response) -> Response:
    """Each set has the thresholds that thres() gives it, or else as many as its highest category needs."""
    if formula.thres is None and formula.thres_by is None:
        return response
    sets = threshold_sets(formula, scope)
    codes = np.zeros(scope.num_rows, np.intp) if sets is None else sets.codes

    def count_categories() -> Floats:
        by_row = pd.Series(response.values if formula.thres is None else scope.numbers(formula.thres).round() + 1)
        counts = np.maximum(by_row.groupby(codes).max().to_numpy(), 2)
        if formula.thres is not None:
            scope.require(
                counts[codes] == by_row.to_numpy(),
                formula.thres.text,
                by_row.to_numpy() - 1,
                "the same in all rows that share thresholds",
            )
            if counts.max() > len(response.levels):
                raise DataError(
                    f"{response.name!r} has {len(response.levels)} categories, too few for {counts.max() - 1:g} "
                    "thresholds. List them all, as in ordered(y, levels = c(...))."
                )
        return counts

    counts = scope.learn("numbers of categories", count_categories)
    return replace(response, num_categories=counts[codes], threshold_set=codes.astype(float))


def _with_bounds(formula: ResponseFormula, scope: Interpreter, response: Response) -> Response:
    lb, ub = (None if node is None else scope.bounds(node) for node in (formula.lb, formula.ub))
    if formula.lb and formula.ub and lb is not None and ub is not None:
        scope.require(lb < ub, formula.lb.text, lb, f"below the upper bound {formula.ub.text!r}")
    return replace(response, lb=lb, ub=ub)


def _is_count(x: Floats) -> np.ndarray:
    return (x >= 0) & (x == np.floor(x))


def _checked(
    node: Node | None, scope: Interpreter, rule: str, holds: Callable[[Floats], np.ndarray], *, whole: bool = False
) -> Floats | None:
    if node is None:
        return None
    values = whole_if_near(scope.numbers(node)) if whole else scope.numbers(node)
    scope.require(holds(values), node.text, values, rule)
    return values


def _spelt_numbers(factor: Factor) -> Floats | None:
    """The numbers that the levels spell, by row, if they all do."""
    numbers = [number_in(level) for level in factor.levels]
    return None if None in numbers else np.array(numbers, dtype=np.float64)[factor.codes]


def _binary(node: Node, scope: Interpreter) -> tuple[Floats, tuple[str, ...]]:
    value = scope.value(node)
    if scope.state.get("categories"):
        factor = scope.aligned(node, _with_declared_pair(node, scope.factor(node, value), scope))
        return factor.codes.astype(np.float64), factor.levels
    numbers = _spelt_numbers(value) if isinstance(value, Factor) else value
    if isinstance(value, Factor) and numbers is None and scope.training:
        factor = scope.aligned(node, _two_levels(node, value, scope))
        return factor.codes.astype(np.float64), factor.levels
    numbers = whole_if_near(scope.numbers(node, numbers))
    advice = f"Say which value is the event, as in I({node.source} == {numbers.max():g}), or recode it."
    scope.require((numbers == 0) | (numbers == 1), node.text, numbers, "0 or 1 in a binary model", advice)
    return numbers, ()


def _with_declared_pair(node: Node, factor: Factor, scope: Interpreter) -> Factor:
    """Two declared categories say which is the event, even where only one of them occurs."""
    column = scope.data.get(node.name) if isinstance(node, Name) else None
    if len(factor.listed) == 2:
        return factor.with_listed()
    if column is not None and is_categorical(column) and len(column.cat.categories) == 2:
        codes = column.cat.codes.to_numpy(dtype=np.intp)
        return replace(factor, codes=codes, levels=tuple(map(str, column.cat.categories)))
    return factor


def _two_levels(node: Node, factor: Factor, scope: Interpreter) -> Factor:
    scope.refuse_spoilt_numbers(node, factor)
    factor = _with_declared_pair(node, factor, scope)
    if len(factor.levels) != 2 or len({level.strip().casefold() for level in factor.levels}) != 2:
        raise DataError(
            f"A binary response needs two different levels, but {node.text!r} has {listing(factor.levels)}. "
            "Correct the spellings, or recode it as 0 and 1."
        )
    return factor


def _categories(
    node: Node, kind: ResponseKind, scope: Interpreter, keep_listed: bool, num_thresholds: int
) -> tuple[Floats, tuple[str, ...]]:
    value = scope.value(node)
    if not scope.training:
        factor = scope.factor(node, value)
    elif kind == "categorical":
        factor = scope.factor(node, value)
        scope.refuse_spoilt_numbers(node, factor, are_labels=True)
        factor = factor.with_listed()
    elif isinstance(value, Factor):
        if not (value.ordered or value.listed):
            scope.refuse_spoilt_numbers(node, value)
            rows = scope.rows(np.ones(scope.num_rows, dtype=bool))
            raise DataError(
                f"The ordinal response {node.text!r} has levels in no order: {listing(value.levels)} "
                f"({rows}). Use pandas.Categorical(..., ordered=True), or whole numbers from 1."
            )
        factor = value.with_listed() if keep_listed else value
    else:
        numbers = whole_if_near(scope.numbers(node, value))
        holds = _is_count(numbers - 1) & (numbers <= MAX_CATEGORIES)
        advice = f"Recode it, or write ordered({node.source}) to take its values as the categories."
        scope.require(holds, node.text, numbers, f"a whole number from 1 to {MAX_CATEGORIES:,}", advice)
        count = max(int(numbers.max()), num_thresholds + 1)
        factor = Factor(numbers.astype(np.intp) - 1, tuple(map(str, range(1, count + 1))))
    factor = scope.aligned(node, factor)
    if not 2 <= len(factor.levels) <= MAX_CATEGORIES:
        raise DataError(
            f"{'An' if kind == 'ordinal' else 'A'} {kind} response needs 2 to {MAX_CATEGORIES:,} categories, but "
            f"{node.text!r} has {len(factor.levels):,}. Check the column, or choose another family."
        )
    return factor.codes.astype(np.float64) + 1, factor.levels


def _coded(node: Node, scope: Interpreter, words: dict[str, int], rule: str) -> Floats:
    """From the codes, or the words for them."""
    factor = scope.factor(node)
    known = [words.get(level.strip().lower(), number_in(level)) for level in factor.levels]
    codes = np.array([code if code in words.values() else np.nan for code in known], dtype=np.float64)
    scope.require(~np.isnan(codes)[factor.codes], node.text, factor, rule)
    return codes[factor.codes]


def _upper(formula: ResponseFormula, scope: Interpreter, values: Floats, interval: np.ndarray) -> Floats:
    upper = values.copy()
    if not interval.any():
        return upper
    if formula.upper is None:
        raise DataError(
            f"Interval-censored values of {formula.value.text!r} ({scope.rows(interval)}) need upper ends. "
            "Give their column as the second argument: cens(censored, upper)."
        )
    # Only intervals have an upper end: other rows may hold anything, or nothing.
    intervals = scope.on_rows(interval)
    missing = intervals.data.filter(formula.upper_columns).isna().any(axis=1).to_numpy()
    if missing.any():
        raise DataError(
            f"{formula.upper.text!r} is missing in the interval-censored {intervals.rows(missing)}. "
            "Fill it in, or mark those rows as right-censored."
        )
    upper[interval] = intervals.bounds(formula.upper)
    rule = f"above {formula.value.text!r} in an interval"
    scope.require((upper > values) | ~interval, formula.upper.text, upper, rule)
    return upper
