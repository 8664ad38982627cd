"""Reads a hypothesis such as `b_a - b_b > 0`, in the arithmetic of formulas. Nothing else is evaluated."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchbayes.errors import FormulaError, InputError, listing, suggestion
from torchbayes.formula.functions import FUNCTIONS
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.syntax import Call, Chain, Literal, Name, Node, Unary, parse, without_parentheses
from torchbayes.numerics.arrays import Floats

MAX_LENGTH = 5_000
RELATIONS: dict[str, np.ufunc] = {
    "<": np.less,
    ">": np.greater,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "==": np.equal,
}
_OPERATORS = frozenset("+-*/^")
# Those that work draw by draw: `mean` or `scale` would mix the draws.
_FUNCTION_NAMES = "abs exp expm1 log log10 log1p log2 plogis pmax pmin pnorm qlogis qnorm sqrt"
_FUNCTIONS = {name: FUNCTIONS[name] for name in _FUNCTION_NAMES.split()}
_NUMBER = re.compile(r"[0-9.]+")
_EXAMPLE = "Write one comparison with <, > or =, such as 'b_x > 0' or 'b_x - b_z = 0'."


@dataclass(frozen=True)
class Claim:
    left: Node
    relation: str
    right: Node
    names: tuple[str, ...]

    def difference(self, draws_of: Callable[[str], Floats]) -> Floats:
        """The left side less the right, in each draw."""
        columns = {name: draws_of(name) for name in self.names}
        if len({len(each) for each in columns.values()}) > 1:
            raise InputError(f"{listing(self.names)} differ in length. Derive them from the same draws.")
        scope = Interpreter(pd.DataFrame(columns), _FUNCTIONS)
        with np.errstate(all="ignore"):
            difference = scope.floats(self.left) - scope.floats(self.right)
        if count := int((~np.isfinite(difference)).sum()):
            raise InputError(
                f"The hypothesis is not finite in {count:,} of {difference.size:,} draws. Look for "
                "a division by zero, or the log or root of a negative number."
            )
        return difference


def read_claim(text: str, known: Collection[str]) -> Claim:
    """
    >>> read_claim("b_km/h / 2 > b_log(x)", ["b_km/h", "b_log(x)", "sigma"]).names
    ('b_km/h', 'b_log(x)')
    """
    if not isinstance(text, str):
        raise InputError(f"A hypothesis must be text, not a {type(text).__name__}. {_EXAMPLE}")
    if len(text) > MAX_LENGTH:
        raise FormulaError(
            f"The hypothesis has {len(text):,} characters; the limit is {MAX_LENGTH:,}. "
            "Derive the quantity from fit.draws(), and test that."
        )
    tree = without_parentheses(parse(_quoted(text, known)))
    if not (isinstance(tree, Chain) and len(tree.operators) == 1 and tree.operators[0] in RELATIONS):
        raise FormulaError(f"Cannot read {text!r} as a hypothesis. {_EXAMPLE}")
    left, right = tree.operands
    names = tuple(dict.fromkeys([*_names(left), *_names(right)]))
    if not names:
        raise FormulaError(f"{text!r} names no parameter. {_EXAMPLE}")
    for name in names:
        if name not in known:
            raise FormulaError(
                f"There is no parameter {name!r}.{suggestion(name, known)} Choose from {listing(known, 20)}."
            )
    return Claim(left, tree.operators[0], right, names)


def _quoted(text: str, known: Collection[str]) -> str:
    """Put bare names in backticks, the longest first, so that `b_a:b` is not read as `b_a`; and = as ==."""
    present = sorted((name for name in known if name and name in text), key=len, reverse=True)
    names = "|".join(re.escape(name) for name in present if not _NUMBER.fullmatch(name)) or "(?!)"

    def replacement(match: re.Match[str]) -> str:
        if match["name"]:
            return "`" + re.sub(r"([\\`])", r"\\\1", match["name"]) + "`"
        return "==" if match[0] == "=" else match[0]

    return re.sub(rf"`(?:[^`\\]|\\.)+`|(?<![\w.])(?P<name>{names})(?![\w.])|[<>=!]?=", replacement, text)


def _names(node: Node) -> list[str]:
    """It is an error if the expression holds anything outside the allow-list."""
    match node:
        case Name():
            return [node.name]
        case Literal(value=float()) | Unary(operator="+" | "-" | "("):
            is_allowed = True
        case Chain():
            is_allowed = _OPERATORS.issuperset(node.operators)
        case Call():
            is_allowed = node.function in _FUNCTIONS
        case _:
            is_allowed = False
    if not is_allowed:
        raise FormulaError(
            f"{node.text!r} is neither a parameter nor supported arithmetic. Use the names in fit.draws(), "
            f"numbers, + - * / ^ and the functions {', '.join(_FUNCTIONS)}."
        )
    return [name for child in node.children for name in _names(child)]
