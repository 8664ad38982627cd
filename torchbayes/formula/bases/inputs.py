"""What smooths and Gaussian processes share: their variables, their `by`, and the reading of their options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, FormulaError, listing
from torchbayes.formula.constants import numbers_in
from torchbayes.formula.factors import Factor, combinations
from torchbayes.formula.functions import columns_in
from torchbayes.formula.interpreter import Interpreter, members
from torchbayes.formula.syntax import Call, Name, Node
from torchbayes.numerics.arrays import Floats, Integers

MAX_BASIS = 1_000  # Functions, for each level of `by`.
MAX_VARIABLES = 10

_SPACE_OUTSIDE_QUOTES = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`)|\s+""")


class Copy(NamedTuple):
    """One of the functions that `by` makes of a term."""

    label: str
    level: str | None  # Of a factor `by`.
    multiplier: Floats  # (row,): ones, the numbers in `by`, or whether the row has the level.

    @property
    def rows(self) -> np.ndarray:
        """Which rows it is a function on."""
        return (self.multiplier != 0) | (self.level is None)


@dataclass(frozen=True)
class Inputs:
    call: Call
    variables: tuple[Node, ...]
    by: Node | None

    def __post_init__(self) -> None:
        if not 1 <= len(set(self.variables)) == len(self.variables) <= MAX_VARIABLES:
            raise FormulaError(
                f"{self.call.text!r} needs 1 to {MAX_VARIABLES} different variables, as in {self.call.function}(x, z)."
            )
        for node in self.data_arguments:
            if not columns_in(node):
                raise FormulaError(
                    f"In {self.call.text!r}, {node.text} is not a variable. Give options by name, as in k = 5, "
                    "and columns without quotes."
                )

    @property
    def data_arguments(self) -> tuple[Node, ...]:
        """The arguments that read columns. The others are settings."""
        return self.variables if self.by is None else (*self.variables, self.by)

    @property
    def label(self) -> str:
        """Without options or spaces, and without `by`."""
        return f"{self.call.function}({','.join(map(_compact, self.variables))})"

    def copies(self, scope: Interpreter, *, has_reference: bool) -> "Copies":
        """With `has_reference`, the first level of an ordered factor gets no copy."""
        if self.by is None:
            return Copies(self.label, np.ones(scope.num_rows))
        by = numbers_or_factor(scope, self.by)
        skipped = int(has_reference and isinstance(by, Factor) and by.ordered)
        if scope.training and isinstance(by, Factor) and len(by.levels) < 2:
            raise DataError(f"{self.by.text!r} has only one level. Remove by = from {self.call.text!r}.")
        if scope.training and not isinstance(by, Factor) and not by.any():
            raise DataError(f"{self.by.text!r} is 0 in every row, and so is {self.call.text!r}. Remove the term.")
        return Copies(f"{self.label}:{_compact(self.by)}", by, skipped)

    def points(self, scope: Interpreter, variables: Sequence[Node], advice: str = "") -> Floats:
        """(row, variable)"""
        columns = []
        for node in variables:
            value = scope.value(node)
            if isinstance(value, Factor):
                scope.refuse_spoilt_numbers(node, value)
                raise DataError(
                    f"{self.call.text!r} needs numbers, but {node.text!r} is text or categories: "
                    f"{listing(value.levels)}. For a curve in each category, write "
                    f"{self.call.function}(x, by = {node.source}){advice}."
                )
            columns.append(scope.numbers(node, value))
        return np.column_stack(columns)


@dataclass(frozen=True, eq=False)
class Copies(Sequence[Copy]):
    """Each is made on demand, so that a factor with too many levels can be refused first."""

    label: str
    by: Floats | Factor
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.by.levels) - self.skipped if isinstance(self.by, Factor) else 1

    def __getitem__(self, index: int) -> Copy:  # type: ignore[override]
        code = range(self.skipped, self.skipped + len(self))[index]
        if not isinstance(self.by, Factor):
            return Copy(self.label, None, self.by)
        return Copy(self.label + self.by.levels[code], self.by.levels[code], (self.by.codes == code).astype(float))


def _compact(node: Node) -> str:
    return node.text if isinstance(node, Name) else _SPACE_OUTSIDE_QUOTES.sub(lambda match: match[1] or "", node.text)


def numbers_or_factor(scope: Interpreter, node: Node) -> Floats | Factor:
    """As the training data had it. Booleans are a factor."""
    value = scope.value(node)
    if not scope.learn(("is categorical", node), lambda: isinstance(value, Factor) or value.dtype == bool):
        return scope.numbers(node, value)
    factor = scope.factor(node, value)
    if scope.training:
        scope.refuse_spoilt_numbers(node, factor)
    # Under a key of its own: the same column as an ordinary term has contrasts too.
    return scope.aligned(node, factor, key="categories")


def distinct_rows(points: Floats) -> tuple[Floats, Integers]:
    """Sorted, with the position of each row among them."""
    index, examples = combinations([pd.factorize(column, sort=True)[0] for column in points.T])
    distinct = np.empty((len(examples), points.shape[1]))
    distinct[index] = points
    return distinct, index


def spread_over(count: int, size: int) -> Integers:
    """At most `size` positions below `count`, one from each of as many equal runs.

    The place within a run follows the golden ratio, since a fixed stride can miss most lines of a sorted grid.
    """
    if count <= size:
        return np.arange(count)
    edges = np.arange(size + 1) * count // size
    return edges[:-1] + (np.arange(size) * (np.sqrt(5) - 1) / 2 % 1 * np.diff(edges)).astype(np.intp)


def whole_numbers(call: Call, name: str, node: Node, largest: int) -> list[int]:
    numbers = numbers_in(node)
    if not all(number.is_integer() and 1 <= number <= largest for number in numbers):
        raise FormulaError(f"In {call.text!r}, {name} must be a whole number from 1 to {largest:,}, not {node.text}.")
    return [int(number) for number in numbers]


def words(node: Node) -> list[str]:
    return [str(member.value) for member in members(node)]


def for_each(call: Call, name: str, values: list, count: int) -> list:
    """One value serves all."""
    if len(values) not in (1, count):
        expected = "one value" if count == 1 else f"one value or {count}"
        raise FormulaError(f"In {call.text!r}, {name} takes {expected}, not {len(values)}.")
    return values * (count // len(values))
