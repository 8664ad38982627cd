"""`ar()`, `ma()`, `arma()`, `cosy()` and `unstr()`: which series each row belongs to, and where in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, FormulaError
from torchbayes.formula.constants import FALSE, flag
from torchbayes.formula.design import Response
from torchbayes.formula.factors import combinations
from torchbayes.formula.functions import columns_in
from torchbayes.formula.interpreter import Interpreter, bind
from torchbayes.formula.syntax import Call, Chain, Literal, Name, Node
from torchbayes.numerics.arrays import Floats

MOST_LAGS, MOST_TIMES = 50, 30
_ONE = Literal("1", 1.0)


@dataclass(frozen=True)
class SeriesFormula:
    kind: str  # "arma", "cosy" or "unstr"
    time: Node | None
    factors: tuple[Node, ...]  # Each combination of their levels is one series.
    p: int = 0
    q: int = 0
    is_covariance: bool = True  # If not, each row is regressed on the residuals before it.
    text: str = ""

    @property
    def columns(self) -> list[str]:
        return [name for node in (self.time, *self.factors) if node is not None for name in columns_in(node)]


def _given(node: Node | None) -> Node | None:
    return None if node is None or node.text == "NA" else node


def _of_kind(kind: str, time: Node | None = None, gr: Node | None = None) -> SeriesFormula:
    gr = _given(gr)
    factors = gr.operands if isinstance(gr, Chain) and set(gr.operators) == {":"} else (gr,) if gr else ()
    return SeriesFormula(kind, _given(time), factors)


def _lags(node: Node) -> int:
    if not (isinstance(node, Literal) and node.value in range(MOST_LAGS + 1)):
        raise FormulaError(f"The order of a series must be a whole number from 0 to {MOST_LAGS}, not {node.text!r}.")
    return int(node.value)


def _arma(
    _: None, time: Node | None = None, gr: Node | None = None, p: Node = _ONE, q: Node = _ONE, cov: Node = FALSE
) -> SeriesFormula:
    series = replace(_of_kind("arma", time, gr), p=_lags(p), q=_lags(q), is_covariance=flag(cov))
    if not series.p + series.q:
        raise FormulaError("A series needs p or q of at least 1. Raise one, or remove the term.")
    if series.is_covariance and max(series.p, series.q) > 1:
        raise FormulaError("With cov = TRUE, p and q can be at most 1. Write cov = FALSE for more lags.")
    return series


_NONE = Literal("0", 0.0)
# The arguments have brms's names.
SERIES: dict[str, Callable[..., SeriesFormula]] = {
    "arma": _arma,
    "ar": lambda _, time=None, gr=None, p=_ONE, cov=FALSE: _arma(_, time, gr, p, _NONE, cov),
    "ma": lambda _, time=None, gr=None, q=_ONE, cov=FALSE: _arma(_, time, gr, _NONE, q, cov),
    "cosy": lambda _, time=None, gr=None: _of_kind("cosy", time, gr),
    "unstr": lambda _, time, gr: _of_kind("unstr", time, gr),
}


def read_series(call: Call) -> SeriesFormula:
    series = SERIES[call.function](None, **bind(call, SERIES[call.function]))
    if series.kind == "unstr" and not (series.time and series.factors):
        raise FormulaError(f"{call.text!r} needs both a time and a group, as in unstr(time = visit, gr = patient).")
    _ = series.columns  # Listing them checks every expression.
    return replace(series, text=call.text)


def with_series(response: Response, formula: SeriesFormula, value: Node, scope: Interpreter) -> Response:
    """Without a `time`, the rows are taken in the order of the table. `value` is the response's expression."""
    codes = [scope.factor(node).codes for node in formula.factors]
    series = combinations(codes)[0] if codes else np.zeros(scope.num_rows)
    time = np.arange(scope.num_rows, dtype=float) if formula.time is None else _times(formula, formula.time, scope)
    if formula.time and (repeated := pd.DataFrame({"series": series, "time": time}).duplicated(keep=False)).any():
        within = "Correct them, or add to gr = what tells those rows apart" if codes else "Name the series by gr ="
        raise DataError(
            f"In {formula.text}, {formula.time.text!r} repeats within a series ({scope.rows(repeated.to_numpy())}), "
            f"so the rows have no order. {within}."
        )
    if scope.training and np.bincount(series.astype(np.intp)).max() < 2:
        raise DataError(f"In {formula.text}, every series has one row, so nothing is correlated. Check gr =.")
    past = np.full(scope.num_rows, np.nan) if response.values is None else None
    if past is not None and (is_known := scope.is_present(columns_in(value))).any():
        past[is_known] = scope.on_rows(is_known).numbers(value)
    times = scope.recall(("times", formula.time)).levels if formula.kind == "unstr" else ()
    return replace(response, series=series.astype(float), time=time, past=past, times=times)


def _times(formula: SeriesFormula, node: Node, scope: Interpreter) -> Floats:
    if formula.kind == "unstr":
        factor = scope.aligned(node, scope.factor(node), key="times")
        if len(factor.levels) > MOST_TIMES:
            raise DataError(
                f"unstr() takes up to {MOST_TIMES} times, and {node.text!r} has {len(factor.levels):,}. "
                "Use ar() or cosy(), which have fewer parameters."
            )
        return factor.codes.astype(float)
    column = scope.data.get(node.name) if isinstance(node, Name) else None
    if column is not None and pd.api.types.infer_dtype(column).startswith(("date", "time", "period")):
        return pd.factorize(column, sort=True)[0].astype(float)
    value = scope.value(node)
    if isinstance(value, np.ndarray):
        return scope.numbers(node, value)
    scope.refuse_spoilt_numbers(node, value)
    if formula.kind == "arma" and not value.declared:
        raise DataError(
            f"The times {node.text!r} are text, whose alphabetical order need not be theirs. Convert them to numbers "
            f"or dates, or write ordered({node.source}, levels = c(...))."
        )
    return scope.aligned(node, value, key="times").codes.astype(float)
