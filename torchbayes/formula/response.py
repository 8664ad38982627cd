"""The left side of a formula: the response, and `trials()`, `se()`, `weights()` and `cens()` after it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from torchbayes.errors import DataError, FormulaError, listing, suggestion
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, OBSERVED, RIGHT_CENSORED, Response
from torchbayes.formula.factors import Factor, is_categorical, number_in
from torchbayes.formula.functions import FALSE, columns_in, flag
from torchbayes.formula.interpreter import Interpreter, bind
from torchbayes.formula.syntax import Call, Chain, Name, Node, without_parentheses
from torchbayes.formula.terms import is_bar
from torchbayes.numerics.arrays import Floats

ResponseKind = Literal["numeric", "binary", "ordinal"]

MAX_CATEGORIES = 1_000

_CENSORING = {"left": LEFT_CENSORED, "none": OBSERVED, "right": RIGHT_CENSORED, "interval": INTERVAL_CENSORED}


@dataclass(frozen=True)
class ResponseFormula:
    value: Node
    trials: Node | None = None
    se: Node | None = None
    se_with_sigma: bool = False
    weights: Node | None = None
    cens: Node | None = None
    upper: Node | None = None

    @property
    def observed_columns(self) -> list[str]:
        """What only a likelihood reads, less the upper ends of intervals."""
        return _columns(self.value, self.weights, self.cens)

    @property
    def upper_columns(self) -> list[str]:
        return _columns(self.upper)

    @property
    def predictor_columns(self) -> list[str]:
        """What a prediction reads too."""
        return _columns(self.trials, self.se)


def _columns(*nodes: Node | None) -> list[str]:
    return [name for node in nodes if node is not None for name in columns_in(node)]


def _with_se(response: ResponseFormula, x: Node, sigma: Node = FALSE) -> ResponseFormula:
    return replace(response, se=x, se_with_sigma=flag(sigma))


def _with_cens(response: ResponseFormula, x: Node, y2: Node | None = None) -> ResponseFormula:
    return replace(response, cens=x, upper=y2)


# The arguments have brms's names.
_ADDITIONS: dict[str, Callable[..., ResponseFormula]] = {
    "trials": lambda response, x: replace(response, trials=x),
    "se": _with_se,
    "weights": lambda response, x: replace(response, weights=x),
    "cens": _with_cens,
}


def read_response(node: Node) -> ResponseFormula:
    value, additions = node, []
    if isinstance(node, Chain) and is_bar(node):
        if node.operators != ("|",):
            raise FormulaError(f"In {node.text!r}, use one '|', as in y | trials(n) + weights(w).")
        value, rest = node.operands
        additions = list(rest.operands) if isinstance(rest, Chain) and set(rest.operators) == {"+"} else [rest]
    response = ResponseFormula(without_parentheses(value))
    for addition in additions:
        name = addition.function.removeprefix("resp_") if isinstance(addition, Call) else addition.text
        if not isinstance(addition, Call) or name not in _ADDITIONS:
            raise FormulaError(
                f"{addition.text!r} is not supported after the response.{suggestion(name, _ADDITIONS)} "
                "Use trials(n), se(s), weights(w) or cens(c), joined by '+'."
            )
        if getattr(response, name):
            raise FormulaError(f"{name}() is given twice in {node.text!r}. Keep one.")
        response = _ADDITIONS[name](response, **bind(addition, _ADDITIONS[name]))
    _columns(response.trials, response.se, response.weights, response.cens, response.upper)
    if not columns_in(response.value):
        raise FormulaError(f"The response {value.text!r} names no column. Put a name in backticks, not quotes.")
    return response


def encode_response(
    formula: ResponseFormula, kind: ResponseKind, scope: Interpreter, *, observed: bool, keep_listed: bool
) -> Response:
    """Without `observed`, only what a prediction needs. `keep_listed` is the encoder's."""
    values, levels = None, scope.state.get("categories", ())
    if observed:
        if kind == "numeric":
            values = scope.numbers(formula.value)
        elif kind == "binary":
            values, levels = _binary(formula.value, scope)
        else:
            values, levels = _ordinal(formula.value, scope, keep_listed)
    response = Response(
        formula.value.text,
        values,
        scope.learn("categories", lambda: levels),
        trials=_checked(formula.trials, scope, "a whole number of trials, 0 or more", _is_count),
        se=_checked(formula.se, scope, "a standard error above 0", lambda x: x > 0),
        se_with_sigma=formula.se_with_sigma,
    )
    if values is None:
        return response
    weights = _checked(formula.weights, scope, "a weight of 0 or more", lambda x: x >= 0)
    if scope.training and formula.weights and not np.any(weights):
        raise DataError(f"Every weight in {formula.weights.text!r} is 0. Give some rows a positive weight.")
    if formula.cens is None:
        return replace(response, weights=weights)
    censoring = _censoring(formula.cens, scope)
    upper = _upper(formula, scope, values, censoring == INTERVAL_CENSORED)
    return replace(response, weights=weights, censoring=censoring, upper=upper)


def _is_count(x: Floats) -> np.ndarray:
    return (x >= 0) & (x == np.floor(x))


def _checked(node: Node | None, scope: Interpreter, rule: str, holds: Callable[[Floats], np.ndarray]) -> Floats | None:
    if node is None:
        return None
    values = scope.numbers(node)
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
    numbers = scope.numbers(node, numbers)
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


def _ordinal(node: Node, scope: Interpreter, keep_listed: bool) -> tuple[Floats, tuple[str, ...]]:
    value = scope.value(node)
    if not scope.training:
        factor = scope.factor(node, value)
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
        numbers = scope.numbers(node, value)
        holds = _is_count(numbers - 1) & (numbers <= MAX_CATEGORIES)
        advice = f"Recode it, or write ordered({node.source}) to take its values as the categories."
        scope.require(holds, node.text, numbers, f"a whole number from 1 to {MAX_CATEGORIES:,}", advice)
        factor = Factor(numbers.astype(np.intp) - 1, tuple(map(str, range(1, int(numbers.max()) + 1))))
    factor = scope.aligned(node, factor)
    if not 2 <= len(factor.levels) <= MAX_CATEGORIES:
        raise DataError(
            f"An ordinal response needs 2 to {MAX_CATEGORIES:,} categories, but {node.text!r} has "
            f"{len(factor.levels):,}. Check the column, or choose another family."
        )
    return factor.codes.astype(np.float64) + 1, factor.levels


def _censoring(node: Node, scope: Interpreter) -> Floats:
    factor = scope.factor(node)
    known = [_CENSORING.get(level.strip().lower(), number_in(level)) for level in factor.levels]
    codes = np.array([code if code in _CENSORING.values() else np.nan for code in known], dtype=np.float64)
    rule = "a censoring code (-1 or 'left', 0 or 'none', 1 or 'right', 2 or 'interval')"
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
    upper[interval] = intervals.numbers(formula.upper)
    rule = f"above {formula.value.text!r} in an interval"
    scope.require((upper > values) | ~interval, formula.upper.text, upper, rule)
    return upper
