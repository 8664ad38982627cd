"""Evaluates an expression on the columns of a table, with no functions but those that it is handed."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import cache
from inspect import Signature, signature
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from torchbayes.errors import DataError, FormulaError, listing, suggestion
from torchbayes.formula.contrasts import StoredContrasts, with_stored_contrasts
from torchbayes.formula.factors import Factor, factorize, label_of, match_levels, stray_cells
from torchbayes.formula.learned import State, key_text
from torchbayes.formula.syntax import Call, Chain, Literal, Name, Node, Unary
from torchbayes.numerics.arrays import Floats

# Arrays hold floats or booleans: (row,), () for a constant, or (row, column) from poly() or a spline.
Value = np.ndarray | Factor
# A function gets the interpreter, then its arguments as trees.
Functions = Mapping[str, Callable[..., Value]]
T = TypeVar("T")

CONSTANTS = {"pi": np.pi}  # A column of the same name comes first.
MAX_RANGE = 1_000

# NumPy's kinds, and pandas's words for what an object column holds.
_NOT_PLAIN_NUMBERS = ("m", "M", "c", "date", "datetime", "timedelta", "time", "complex")

_ARITHMETIC: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_TESTS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    ">": np.greater,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "&": np.logical_and,
    "|": np.logical_or,
}
OPERATORS = frozenset({*_ARITHMETIC, *_TESTS, "%in%"})


@cache
def _signature(function: Callable[..., object]) -> Signature:
    """Of the arguments that a formula gives, which are all but the first."""
    return Signature(list(signature(function).parameters.values())[1:])


def bind(call: Call, function: Callable[..., object]) -> dict[str, Node]:
    """A call's arguments by the names of the function's parameters; R's `na.rm` is `na_rm`."""
    expected = _signature(function)
    keywords = {name.replace(".", "_"): value for name, value in call.keywords}
    try:
        if len(keywords) < len(call.keywords):
            raise TypeError("an argument is given twice")
        return expected.bind(*call.arguments, **keywords).arguments
    except TypeError as error:
        usage = ", ".join(expected.parameters).replace("_", ".")
        raise FormulaError(f"In {call.text!r}: {error}. The form is {call.function}({usage}).") from None


def members(node: Node) -> tuple[Literal, ...]:
    """The constants in `c(...)` or in a range such as `1:5`, or a constant on its own."""
    is_list = isinstance(node, Call) and node.function == "c" and node.arguments and not node.keywords
    return tuple(member for part in (node.children if is_list else (node,)) for member in _expanded(part))


def _expanded(node: Node) -> list[Literal]:
    if not (isinstance(node, Chain) and node.operators == (":",)):
        return [_literal(node)]
    first, last = (_literal(end).value for end in node.operands)
    if not (isinstance(first, float) and isinstance(last, float) and abs(last - first) < MAX_RANGE):
        raise FormulaError(f"{node.text!r} must be a range of at most {MAX_RANGE:,} numbers, such as 1:5.")
    values = (first + (step if last > first else -step) for step in range(int(abs(last - first)) + 1))
    return [Literal(label_of(value), value) for value in values]


def _literal(node: Node) -> Literal:
    match node:
        case Literal():
            return node
        case Unary(operator="-", operand=Literal(value=float(value))):
            return Literal(node.text, -value)
    raise FormulaError(f"Expected a constant such as 2 or 'a' (text goes in quotes), not {node.text!r}.")


def constants(node: Node) -> Factor:
    """The members of `c(...)` as levels."""
    values = [member.value for member in members(node)]
    return Factor(np.arange(len(values)), tuple(map(label_of, values)), is_text=isinstance(values[0], str))


class Interpreter:
    """Expressions on one table.

    What is learnt from the training data (a mean, the levels of a factor) is kept in `state`. Hand that
    to the interpreter of new data, which then reads it and learns nothing.

    Training can also draw on the rows that were `dropped` for missing values, which summaries count, and on
    the `contrasts` that are stored for columns, and on the matrices in `data2`.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        functions: Functions,
        state: State | None = None,
        *,
        dropped: pd.DataFrame | None = None,
        contrasts: StoredContrasts | None = None,
        data2: Mapping[str, object] | None = None,
    ) -> None:
        self.data, self.data2 = data, data2 or {}
        self.num_rows = len(data)
        self.training = state is None
        self.state = {} if state is None else state
        self.summarised: dict[str, None] = {}  # The columns whose dropped rows have been counted.
        self._functions, self._dropped, self._contrasts = functions, dropped, contrasts or {}
        self._allows_infinity = False

    def on_rows(self, mask: np.ndarray) -> "Interpreter":
        """The same interpreter, on part of the table."""
        part = copy(self)
        part.data, part.num_rows = self.data[mask], int(mask.sum())
        return part

    def is_present(self, names: Iterable[str]) -> np.ndarray:
        """By row, whether all these columns have a value. One that the table lacks has none."""
        wanted = [name for name in names if name in self.data or name not in CONSTANTS]
        return self.data.reindex(columns=list(dict.fromkeys(wanted))).notna().all(axis=1).to_numpy()

    def learn(self, key: Hashable, compute: Callable[[], T]) -> T:
        """What `compute` gave on the training data. A saved fit stores it, so it must be a value that `State` allows.

        The key is a word, or a tuple of a word and the expressions and numbers that the result depends on.
        """
        if self.training and (text := key_text(key)) not in self.state:
            self.state[text] = compute()
        return self.recall(key)

    def recall(self, key: Hashable) -> Any:
        """What was learned under this key."""
        if (text := key_text(key)) not in self.state:
            raise DataError(f"The model has not learned {text} from its data, and cannot code rows without it.")
        return self.state[text]

    def value(self, node: Node) -> Value:
        """Numbers may be NaN or infinite here, since `ifelse` can still discard them."""
        with np.errstate(all="ignore"):
            match node:
                case Literal(value=str()):
                    return replace(constants(node), codes=np.zeros(self.num_rows, dtype=np.intp))
                case Literal():
                    return np.asarray(node.value)
                case Name():
                    return self._column(node)
                case Unary(operator="("):
                    return self.value(node.operand)
                case Unary(operator="!"):
                    return self.numbers(node.operand) == 0
                case Unary():
                    return self.floats(node.operand) * (-1 if node.operator == "-" else 1)
                case Chain() if OPERATORS.issuperset(node.operators):
                    return self._chain(node)
                case Call() if node.function in self._functions:
                    function = self._functions[node.function]
                    return function(self, **bind(node, function))
        known = suggestion(node.function, self._functions) if isinstance(node, Call) else ""
        raise FormulaError(f"{node.text!r} uses a function or operator that is not supported.{known}")

    def floats(self, node: Node, value: Value | None = None) -> Floats:
        """One number, or one for each row. Pass `value` where the node has been evaluated already."""
        value = self.value(node) if value is None else value
        if isinstance(value, Factor):
            self.refuse_spoilt_numbers(node, value)
            raise DataError(
                f"{node.text!r} must be numbers here, but is text or categories: {listing(value.levels)}. "
                "Convert it to numbers, or use another column."
            )
        if value.ndim > 1:
            raise FormulaError(f"{node.text!r} has several columns, so it can only be a term of its own.")
        return value.astype(np.float64, copy=False)

    def numbers(self, node: Node, value: Value | None = None) -> Floats:
        """A finite number for each row."""
        numbers = np.broadcast_to(self.floats(node, value), self.num_rows).copy()
        self.require_finite(node.text, numbers)
        return numbers

    def numbers_to_summarise(self, node: Node, columns: Iterable[str]) -> Floats:
        """`numbers`, and then those of the dropped rows in which the node, a function of `columns`, is finite."""
        kept = self.numbers(node)
        names = [name for name in dict.fromkeys(columns) if name in self.data]
        if self._dropped is None or not all(name in self._dropped for name in names):
            return kept
        rows = self._dropped[names]
        for name in rows.columns[rows.dtypes == np.dtype(object)]:
            if not factorize(self.data[name]).is_text:  # A stray word among numbers counts as missing.
                rows = rows.assign(**{name: pd.to_numeric(rows[name], errors="coerce")})
        rows = rows.dropna()
        if rows.empty:
            return kept
        self.summarised.update(dict.fromkeys(rows.columns))
        more = _Lenient(rows, self._functions, self.state).numbers(node)
        return np.concatenate([kept, more[np.isfinite(more)]])

    def bounds(self, node: Node) -> Floats:
        """A number for each row, which may be infinite."""
        unbounded = copy(self)
        unbounded._allows_infinity = True
        return unbounded.numbers(node)

    def constant(self, node: Node) -> float:
        number = self.floats(node)
        if number.ndim or not np.isfinite(number):
            raise FormulaError(f"Expected one finite number, not {node.text!r}.")
        return float(number)

    def factor(self, node: Node, value: Value | None = None) -> Factor:
        """Any value as categories."""
        if isinstance(node, Name) and node.name in self.data:
            # Not by way of floats, which would merge identifiers above 2⁵³.
            factor = value if isinstance(value, Factor) else factorize(self.data[node.name])
            if not factor.is_text:
                finite = np.array([level not in ("inf", "-inf") for level in factor.levels])
                self.require(finite[factor.codes], node.name, factor, "finite")
            return factor
        value = self.value(node) if value is None else value
        if isinstance(value, Factor):
            return value
        return factorize(pd.Series(self.numbers(node, value).astype(value.dtype)))

    def with_own_contrasts(self, node: Node, factor: Factor) -> Factor:
        """With the contrasts that are stored for it, if the node is a column."""
        return with_stored_contrasts(factor, node.name, self._contrasts) if isinstance(node, Name) else factor

    def aligned(self, node: Node, factor: Factor, *, key: str = "levels") -> Factor:
        """The factor with the levels and contrasts that it had in training, and no others."""
        known = self.learn((key, node), factor.without_rows)
        found = match_levels(factor, known, node.text)
        codes = found[factor.codes]
        if (codes < 0).any():
            unseen = [factor.levels[i] for i in np.unique(factor.codes[codes < 0])]
            raise DataError(
                f"{node.text!r} has levels that the model never saw: {listing(unseen)} "
                f"({self.rows(codes < 0)}). Use {listing(known.levels, limit=10)}, or drop those rows."
            )
        return replace(known, codes=codes)

    def rows(self, mask: np.ndarray) -> str:
        """The first of these rows, by their labels."""
        labels = self.data.index[mask]
        return f"row{'s' if len(labels) > 1 else ''} {listing(labels)}"

    def require(self, holds: np.ndarray, name: str, values: Floats | Factor, rule: str, advice: str = "") -> None:
        """Raise an error with the first rows and values for which a rule does not hold."""
        if holds.all():
            return
        if isinstance(values, Factor):
            found: list[Any] = [values.levels[code] for code in pd.unique(values.codes[~holds])]
        else:
            found = [int(x) if x.is_integer() and abs(x) < 1e15 else x for x in pd.unique(values[~holds])[:5]]
        raise DataError(
            f"{name!r} must be {rule}, but is {listing(found)} in {self.rows(~holds)}. "
            f"{advice or 'Correct or drop those rows.'}"
        )

    def require_finite(self, name: str, values: Floats) -> None:
        self.require(~np.isnan(values) if self._allows_infinity else np.isfinite(values), name, values, "finite")

    def refuse_spoilt_numbers(self, node: Node, factor: Factor, *, are_labels: bool = False) -> None:
        """Text that is mostly numbers was read wrongly, and is not meant as one category for each number."""
        if factor.declared or (stray := stray_cells(factor, are_labels=are_labels)) is None:
            return
        advice = (
            "Convert it with pandas.to_numeric(..., errors='coerce'), or write "
            f"factor({node.source}) if these are categories."
        )
        self.require(~stray, node.text, factor, "a number in every row", advice)
        raise DataError(f"{node.text!r} holds numbers as text: {listing(factor.levels)}. {advice}")

    def _column(self, node: Name) -> Value:
        if node.name not in self.data:
            if node.name in CONSTANTS:
                return np.asarray(CONSTANTS[node.name])
            raise DataError(f"There is no {node.name!r}.{suggestion(node.name, map(str, self.data.columns))}")
        column = self.data[node.name]
        holds = infer_dtype(column) if column.dtype == object else column.dtype.kind
        if holds in ("b", "boolean"):
            return column.to_numpy(dtype=bool)
        if holds in _NOT_PLAIN_NUMBERS or isinstance(column.dtype, pd.PeriodDtype):
            raise DataError(
                f"Column {node.name!r} holds dates, times or complex values ({column.dtype}). Convert it "
                f"to plain numbers, such as days since the start, or write factor({node.source})."
            )
        if holds not in ("i", "u", "f", "integer", "floating"):
            factor = factorize(column)
            if factor.is_text or factor.declared:
                return factor
        numbers = column.to_numpy(dtype=np.float64, na_value=np.nan)
        self.require_finite(node.name, numbers)
        return numbers

    def _chain(self, chain: Chain) -> Value:
        node = chain.operands[0]
        value = self.value(node)
        for operator, right in chain.steps:
            if operator in _ARITHMETIC:
                value = np.asarray(_ARITHMETIC[operator](self.floats(node, value), self.floats(right)))
            elif operator == "%in%":
                value = self._is_among(node, self.factor(node, value), right)
            else:
                value = self._test(node, value, operator, right)
            node = chain
        return value

    def _test(self, left: Node, first: Value, operator: str, right: Node) -> np.ndarray:
        second = self.value(right)
        if operator not in ("==", "!=") or not (isinstance(first, Factor) or isinstance(second, Factor)):
            return _TESTS[operator](self.numbers(left, first), self.numbers(right, second))
        first, second = self.factor(left, first), self.factor(right, second)
        if isinstance(right, Literal):
            same = self._is_among(left, first, right)
        elif isinstance(left, Literal):
            same = self._is_among(right, second, left)
        else:
            same = match_levels(first, second, left.text)[first.codes] == second.codes
        return same if operator == "==" else ~same

    def _is_among(self, node: Node, factor: Factor, wanted: Node) -> np.ndarray:
        levels = constants(wanted)
        found = match_levels(factor, levels, node.text)
        if self.training and factor.is_text and (found < 0).all():
            raise DataError(
                f"{node.text!r} is never {wanted.text}.{suggestion(levels.levels[0], factor.levels)} "
                f"Its levels are {listing(factor.levels)}."
            )
        return found[factor.codes] >= 0


class _Lenient(Interpreter):
    """For rows that are not in the model, whose values cannot be in error."""

    def require(self, holds: np.ndarray, name: str, values: Floats | Factor, rule: str, advice: str = "") -> None:
        pass
