"""The allow-list: every function that a formula may call, with R's names and arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import poly as orthogonal_polynomials
from scipy import special

from torchbayes.errors import DataError, FormulaError, listing, suggestion, warn
from torchbayes.formula.constants import FALSE, FLAGS, TRUE, entries, flag, written_contrasts
from torchbayes.formula.contrasts import completed, named_matrix
from torchbayes.formula.factors import MAX_DEGREE, Factor, factorize, is_categorical, label_of, match_levels
from torchbayes.formula.interpreter import OPERATORS, Functions, Interpreter, Value, bind, constants, members
from torchbayes.formula.splines import Knots
from torchbayes.formula.syntax import Call, Chain, Name, Node
from torchbayes.numerics.arrays import Floats

MAX_SPLINE_COLUMNS = 200

# What brms and other packages have and this one has not, with the way out.
_UNSUPPORTED = {
    **dict.fromkeys(("te", "ti"), "It is one of mgcv's tensor products that torchbayes lacks."),
    **dict.fromkeys(("gr", "mm"), "It belongs after the bar of a group term, alone, as in (1 | gr(g, by = f))."),
    **dict.fromkeys(("cbind", "mvbind"), "It can only be the whole of a formula's response."),
    **dict.fromkeys(("sar", "fcor", "mmc"), "brms has it, but torchbayes does not."),
    **dict.fromkeys(
        ("me", "mi"),
        "It can be a population-level term or part of an interaction, but not of a group term or function.",
    ),
    **dict.fromkeys(
        ("ar", "ma", "arma", "cosy", "unstr"), "It must be a term of its own in a response's linear formula."
    ),
    **dict.fromkeys(
        ("trials", "se", "weights", "cens", "trunc", "dec", "thres", "subset"),
        "It belongs after the response and a '|'.",
    ),
    "interaction": "Write a:b.",
    "Q": "Put the name in backticks.",
    **dict.fromkeys(
        ("mo", "cs", "s", "t2", "gp", "car"),
        "It must be a term of its own: not in an interaction, a group term or another function.",
    ),
    "Surv": "Write time | cens(censored).",
    "offset": "Add offset(x) to the formula as a term of its own.",
    "c": "A list can only follow %in%, or be a setting such as levels = or knots =.",
}


def _identity(scope: Interpreter, x: Node) -> Value:
    return scope.value(x)


def _elementwise(function: Callable[[Floats], Any]) -> Callable[..., Value]:
    return lambda scope, x: np.asarray(function(scope.floats(x)))


def _pairwise(function: np.ufunc) -> Callable[..., Value]:
    return lambda scope, x, y: np.asarray(function(scope.floats(x), scope.floats(y)))


def _log(scope: Interpreter, x: Node, base: Node | None = None) -> Value:
    return np.asarray(np.log(scope.floats(x)) / (1 if base is None else np.log(scope.constant(base))))


def _round(scope: Interpreter, x: Node, digits: Node | None = None) -> Value:
    places = 0 if digits is None else int(np.clip(scope.constant(digits), -300, 300))
    return np.asarray(np.round(scope.floats(x), places))


def _ifelse(scope: Interpreter, test: Node, yes: Node, no: Node) -> Value:
    chosen, first, second = scope.numbers(test) != 0, scope.value(yes), scope.value(no)
    if isinstance(first, Factor) or isinstance(second, Factor):
        options = scope.factor(yes, first), scope.factor(no, second)
        labels = [np.array(option.levels, dtype=object)[option.codes] for option in options]
        return factorize(pd.Series(np.where(chosen, *labels)))
    numbers = np.where(chosen, scope.floats(yes, first), scope.floats(no, second))
    return numbers.astype(np.result_type(first, second))


def _to_summarise(scope: Interpreter, x: Node) -> Floats:
    return scope.numbers_to_summarise(x, columns_in(x))


def _statistic(name: str, function: Callable[[Floats], Any]) -> Callable[..., Value]:
    def of_training_data(scope: Interpreter, x: Node, *, na_rm: Node = TRUE) -> Value:
        flag(na_rm)  # Missing values are left out either way, where R would make every row missing.
        return np.asarray(scope.learn((name, x), lambda: function(_to_summarise(scope, x))))

    return of_training_data


def _root_mean_square(x: Floats) -> float:
    return np.sqrt(np.square(x).sum() / max(len(x) - 1, 1))


def _standardiser(scope: Interpreter, x: Node, center: Node, scale: Node) -> Callable[[Floats], Floats]:
    def setting(option: Node, default: float, neutral: float) -> float:
        return (default if flag(option) else neutral) if option.text in FLAGS else scope.constant(option)

    def measure() -> tuple[float, float]:
        values = _to_summarise(scope, x)
        # The mean of equal numbers can round away from them, which would hide that there is no spread.
        shift = setting(center, np.clip(values.mean(), values.min(), values.max()), 0)
        spread = setting(scale, _root_mean_square(values - shift), 1)
        if spread == 0 or not np.isfinite(spread):
            raise DataError(f"{x.text!r} cannot be scaled: its spread is {spread}. Leave it out, or unscaled.")
        return shift, spread

    shift, spread = scope.learn(("scale", x, center, scale), measure)
    return lambda values: (values - shift) / spread


def _scale(scope: Interpreter, x: Node, center: Node = TRUE, scale: Node = TRUE) -> Value:
    return _standardiser(scope, x, center, scale)(scope.numbers(x))


def _center(scope: Interpreter, x: Node) -> Value:
    return _scale(scope, x, scale=FALSE)


def _whole(scope: Interpreter, node: Node, what: str, least: int, most: int) -> int:
    if (number := scope.constant(node)) not in range(least, most + 1):
        raise FormulaError(f"{what} must be a whole number from {least} to {most}.")
    return int(number)


def _poly(scope: Interpreter, x: Node, degree: Node | None = None, *, raw: Node = FALSE) -> Value:
    order = 1 if degree is None else _whole(scope, degree, f"The degree of poly({x.text})", 1, MAX_DEGREE)
    if flag(raw):
        return orthogonal_polynomials(scope.numbers(x), order, raw=True)
    # The basis is the same in any units, and in standard ones its recurrence neither cancels nor overflows.
    standardise = _standardiser(scope, x, TRUE, TRUE)
    values = standardise(scope.numbers(x))
    if scope.training and len(np.unique(values)) <= order:
        raise DataError(f"poly() of degree {order} needs more distinct values of {x.text!r}. Lower the degree.")

    def recurrence() -> dict[str, Any]:
        state: dict[str, Any] = {}
        orthogonal_polynomials(standardise(_to_summarise(scope, x)), order, _state=state)
        return state

    return np.asarray(orthogonal_polynomials(values, order, _state=scope.learn(("poly", x, order), recurrence)))


def _knots(
    scope: Interpreter,
    term: str,
    x: Node,
    degree: int,
    least: int,
    df: Node | None,
    knots: Node | None,
    ends: Node | None,
) -> Knots:
    """Of a spline that has `least` columns, and one more for each inner knot."""

    def place() -> Knots:
        values = _to_summarise(scope, x)
        bounds = sorted(map(scope.constant, entries(ends))) if ends else [float(values.min()), float(values.max())]
        if len(bounds) != 2:
            raise FormulaError(f"The Boundary.knots of {term} must be two numbers, as in c(0, 10).")
        width = _whole(scope, df, f"The df of {term}", least, MAX_SPLINE_COLUMNS) if df else least
        if knots is None:
            return Knots.at_quantiles(values, bounds[0], bounds[1], width - least, term).check(degree, term)
        inner = np.array([scope.constant(entry) for entry in entries(knots)])
        if least + len(inner) > MAX_SPLINE_COLUMNS:
            raise FormulaError(f"{term} passes the limit of {MAX_SPLINE_COLUMNS} columns. Give fewer knots.")
        if df and width != least + len(inner):
            raise FormulaError(f"The knots of {term} make df {least + len(inner)}, not {width}. Give df or knots.")
        return Knots(bounds[0], bounds[1], inner).check(degree, term)

    return Knots(*scope.learn(("knots", x, degree, least, df, knots, ends), place))


def _b_splines(
    scope: Interpreter,
    x: Node,
    df: Node | None = None,
    knots: Node | None = None,
    degree: Node | None = None,
    intercept: Node = FALSE,
    Boundary_knots: Node | None = None,
) -> Value:
    term, has_intercept = f"bs({x.text})", flag(intercept)
    order = 3 if degree is None else _whole(scope, degree, f"The degree of {term}", 1, MAX_DEGREE)
    placed = _knots(scope, term, x, order, order + has_intercept, df, knots, Boundary_knots)
    values = scope.numbers(x)
    if (outside := (values < placed.low) | (values > placed.high)).any():
        warn(
            f"{x.text!r} lies beyond the boundary knots of {term}, {placed.low:g} and {placed.high:g}, in "
            f"{scope.rows(outside)}. There the curve is a polynomial that soon runs off; ns() goes on straight."
        )
    return placed.b_splines(values, order, intercept=has_intercept)


def _natural_splines(
    scope: Interpreter,
    x: Node,
    df: Node | None = None,
    knots: Node | None = None,
    intercept: Node = FALSE,
    Boundary_knots: Node | None = None,
) -> Value:
    placed = _knots(scope, f"ns({x.text})", x, 3, 1 + flag(intercept), df, knots, Boundary_knots)
    return placed.natural_splines(scope.numbers(x), intercept=flag(intercept))


def _factor(scope: Interpreter, x: Node, levels: Node | None = None, *, ordered: Node | None = None) -> Factor:
    factor = replace(scope.factor(x), declared=True)
    if not isinstance(factor.contrasts, str):  # As in R, a new factor starts without the old one's matrix.
        factor = replace(factor, contrasts="poly" if factor.ordered else "treatment")
    if ordered is not None:
        factor = replace(factor, ordered=flag(ordered), contrasts="poly" if flag(ordered) else "treatment")
    if levels is None:
        return factor
    listed = constants(levels)
    if len(set(listed.levels)) < len(listed.levels):
        raise FormulaError(f"{levels.text!r} repeats a level. List each once.")
    codes = match_levels(factor, listed, x.text)[factor.codes]
    scope.require(codes >= 0, x.text, factor, f"one of {levels.text}", "List every level.")
    # Only a dropped row gets past that with no level, and any level will do for it.
    return replace(factor, codes=np.maximum(codes, 0), levels=listed.levels, listed=listed.levels).without_unused()


def _as_factor(scope: Interpreter, x: Node, levels: Node | None = None, *, ordered: Node | None = None) -> Factor:
    """As in R, this leaves a factor as it is, contrasts included."""
    factor = _factor(scope, x, levels, ordered=ordered)
    return factor if levels or ordered else scope.with_own_contrasts(x, factor)


def _ordered(scope: Interpreter, x: Node, levels: Node | None = None) -> Factor:
    return _factor(scope, x, levels, ordered=TRUE)


def _relevel(scope: Interpreter, x: Node, ref: Node) -> Factor:
    """As in R, a number is the position of a level, and text is its name."""
    factor = replace(_factor(scope, x, ordered=FALSE), listed=())
    if not scope.training:  # New data need not hold the reference level: they are matched by name.
        return factor
    wanted = members(ref)[0].value if len(members(ref)) == 1 else None
    if isinstance(wanted, float) and factor.is_text and wanted in range(1, len(factor.levels) + 1):
        first = int(wanted) - 1
    elif isinstance(wanted, str | bool) and constants(ref).levels[0] in factor.levels:
        first = factor.levels.index(constants(ref).levels[0])
    else:
        # Among levels that are numbers, 2 could be a position or a name.
        raise DataError(
            f"The reference level of {x.text!r} must be one of {listing(factor.levels, limit=10)}, in "
            f"quotes, not {ref.text}.{suggestion(wanted, factor.levels)}"
        )
    return factor.with_levels([first, *(i for i in range(len(factor.levels)) if i != first)])


def _with_contrasts(
    scope: Interpreter,
    x: Node,
    contr: Node | None = None,
    how_many: Node | None = None,
    *,
    ref: Node | None = None,
    base: Node | None = None,
) -> Factor:
    kind = None if contr is None else written_contrasts(contr)
    reference = ref or base
    if (ref and base) or (reference and kind not in (None, "treatment")):
        raise FormulaError(f"C({x.text}) takes one reference level, and only with treatment contrasts.")
    factor = _factor(scope, x) if reference is None else _relevel(scope, x, reference)
    coding, term, most = kind or factor.contrasts, f"C({x.text})", len(factor.levels) - 1
    if not scope.training or not most:  # New data take the training data's matrix, and one level is refused later.
        return factor
    if how_many or not isinstance(coding, str):
        width = _whole(scope, how_many, f"The number of contrasts in {term}", 1, most) if how_many else most
        matrix = named_matrix(coding, factor.levels) if isinstance(coding, str) else coding
        coding = completed(matrix, factor.levels, width, term)
    return replace(factor, contrasts=coding)


def _as_numeric(scope: Interpreter, x: Node) -> Value:
    """As in R, categories count from 1. Those without rows count too, so that a scale keeps its steps."""
    value = scope.value(x)
    if not isinstance(value, Factor) or (scope.training and not (value.declared and value.is_text)):
        return scope.floats(x, value)

    def scale() -> Factor:
        if isinstance(x, Name) and x.name in scope.data and is_categorical(column := scope.data[x.name]):
            return replace(value.without_rows(), levels=tuple(map(label_of, column.cat.categories)))
        return value.with_listed().without_rows()

    known = scope.learn(("as.numeric", x), scale)
    places = match_levels(value, known, x.text)[value.codes]
    scope.require(places >= 0, x.text, value, f"one of {listing(known.levels, limit=10)}")
    return places + 1.0


_ELEMENTWISE: dict[str, Callable[[Floats], Any]] = {
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "expm1": np.expm1,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceiling": np.ceil,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "atanh": np.arctanh,
    "qlogis": special.logit,
    "plogis": special.expit,
    "qnorm": special.ndtri,
    "pnorm": special.ndtr,
    # Stan's names, which non-linear formulas from brms use.
    "logit": special.logit,
    "inv_logit": special.expit,
    "Phi": special.ndtr,
    "step": lambda x: np.heaviside(x, 1.0),
}

FUNCTIONS: Functions = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "I": _identity,
    "log": _log,
    "round": _round,
    "pmin": _pairwise(np.minimum),
    "pmax": _pairwise(np.maximum),
    "fmin": _pairwise(np.minimum),
    "fmax": _pairwise(np.maximum),
    "pow": _pairwise(np.power),
    "ifelse": _ifelse,
    "as.numeric": _as_numeric,
    "mean": _statistic("mean", np.mean),
    "median": _statistic("median", np.median),
    "sd": _statistic("sd", lambda x: _root_mean_square(x - x.mean())),
    "min": _statistic("min", np.min),
    "max": _statistic("max", np.max),
    "scale": _scale,
    "center": _center,
    "poly": _poly,
    "bs": _b_splines,
    "ns": _natural_splines,
    "factor": _factor,
    "as.factor": _as_factor,
    "ordered": _ordered,
    "as.ordered": _ordered,
    "relevel": _relevel,
    "C": _with_contrasts,
}

# Arguments that are settings, in which a bare word is not a column. Each maps to what checks it.
_SETTINGS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(("raw", "ordered", "na_rm", "intercept"), flag),
    **dict.fromkeys(("levels", "ref"), members),
    "contr": written_contrasts,
}


def columns_in(node: Node) -> list[str]:
    """The names that an expression reads. It is an error if it calls anything outside the allow-list."""
    parts = list(node.children)
    match node:
        case Name():
            return [node.name]
        case Call():
            parts = _data_arguments(node)
        case Chain():
            parts = [node.operands[0]]
            for operator, operand in node.steps:
                if operator not in OPERATORS:
                    raise FormulaError(
                        f"{operator!r} is not supported in {node.text!r}, which is arithmetic. "
                        f"Use {' '.join(sorted(OPERATORS))}."
                    )
                parts.extend(members(operand) if operator == "%in%" else [operand])
    return [name for part in parts for name in columns_in(part)]


def _data_arguments(call: Call) -> list[Node]:
    name = call.function
    if name not in FUNCTIONS:
        plain = name.rpartition(".")[2]  # np.log
        advice = _UNSUPPORTED.get(name) or (
            f"{suggestion(plain, FUNCTIONS)} Compute it as a column first, or use one of: "
            f"{', '.join(sorted(FUNCTIONS, key=str.lower))}."
        )
        raise FormulaError(f"{name}() is not supported in {call.text!r}. {advice.strip()}")
    arguments = []
    for parameter, argument in bind(call, FUNCTIONS[name]).items():
        if parameter in _SETTINGS:
            _SETTINGS[parameter](argument)
        elif parameter in ("knots", "Boundary_knots"):
            arguments.extend(entries(argument))
        elif parameter not in ("center", "scale") or argument.text not in FLAGS:
            arguments.append(argument)
    return arguments
