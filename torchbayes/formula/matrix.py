"""Terms as columns of numbers, with the coding, order and names of R's `model.matrix`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np

from torchbayes.errors import DataError, listing
from torchbayes.formula.contrasts import contrast_names, named_matrix
from torchbayes.formula.factors import MAX_DEGREE, ContrastMatrix, Factor
from torchbayes.formula.interpreter import Interpreter, Value
from torchbayes.formula.syntax import Node
from torchbayes.formula.terms import INTERCEPT, Terms, term_name
from torchbayes.numerics.arrays import Floats

MAX_COLUMNS = 5_000
MAX_CELLS = 500_000_000  # 4 GB


def check_size(num_columns: int, num_rows: int, culprit: str) -> None:
    if num_columns > MAX_COLUMNS or num_columns * num_rows > MAX_CELLS:
        raise DataError(
            f"With {culprit!r} the design passes the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} "
            f"cells, on {num_rows:,} rows. Use fewer terms, and write a factor that has many "
            "levels as a group term: (1 | g)."
        )


def row_products(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Every product of one column from each (row, column). The first block's column varies fastest."""
    columns = blocks[0]
    with np.errstate(all="ignore"):
        for block in blocks[1:]:
            columns = (block[:, :, None] * columns[:, None, :]).reshape(len(block), block.shape[1] * columns.shape[1])
    return columns


@dataclass(frozen=True, eq=False)
class _Block:
    """The columns that one variable brings to one term."""

    name: str
    value: Value
    contrasts: str | ContrastMatrix | None = None  # None for numbers, and where each level gets a column.

    @property
    def width(self) -> int:
        if isinstance(self.contrasts, ContrastMatrix):
            return len(self.contrasts.names)
        if isinstance(self.value, Factor):
            return len(self.value.levels) - bool(self.contrasts)
        return prod(self.value.shape[1:])

    def names(self) -> list[str]:
        if not isinstance(self.value, Factor):
            return [self.name] if self.width == 1 else [f"{self.name}{i + 1}" for i in range(self.width)]
        if isinstance(self.contrasts, ContrastMatrix):
            suffixes = self.contrasts.names
        else:
            suffixes = contrast_names(self.contrasts, self.value.levels) if self.contrasts else self.value.levels
        return [self.name + suffix for suffix in suffixes]

    def columns(self) -> np.ndarray:
        if not isinstance(self.value, Factor):
            return self.value.reshape(len(self.value), -1)
        if isinstance(self.contrasts, ContrastMatrix):
            return self.contrasts.values[self.value.codes]
        if self.contrasts and self.contrasts != "treatment":
            return named_matrix(self.contrasts, self.value.levels).values[self.value.codes]
        return self.value.codes[:, None] == np.arange(len(self.value.levels))[-self.width :]


class MatrixBuilder:
    """Builds the matrices of one design, and holds them all to one limit on size."""

    def __init__(self, scope: Interpreter) -> None:
        self._scope = scope
        self._variables: dict[Node, Value] = {}
        self._num_held = 0  # Columns of the variables.
        self._num_columns = 0  # Columns of the matrices.
        self.crossed: set[str] = set()  # The names of the columns so far that come from an interaction with a factor.
        self.widths: list[int] = []  # The number of columns of each term that was last built.

    def give(self, variables: dict[Node, Value]) -> None:
        """Values for these variables, which are then not evaluated."""
        self._variables |= variables

    def build(self, terms: Terms) -> tuple[tuple[str, ...], Floats]:
        """Names and columns, without the intercept's."""
        before = self._num_columns + terms.has_intercept
        layout = self._layout(terms)
        self.widths = [prod(block.width for block in blocks) for blocks in layout]
        names: list[str] = []
        matrix = np.empty((self._scope.num_rows, self._num_columns - before))
        for blocks in layout:
            # The first variable varies fastest.
            start = len(names)
            names += (":".join(parts[::-1]) for parts in product(*(block.names() for block in blocks[::-1])))
            matrix[:, start : len(names)] = row_products([block.columns() for block in blocks])
            if len(blocks) > 1 and any(isinstance(block.value, Factor) for block in blocks):
                self.crossed.update(names[start:])
        for column in np.flatnonzero(~np.isfinite(matrix).all(axis=0)):
            self._scope.require_finite(names[column], matrix[:, column])
        if clashes := repeated(names + ["Intercept"] * terms.has_intercept):
            raise DataError(f"Two coefficients would both be named {listing(clashes)}. Rename a column or a level.")
        return tuple(names), matrix

    def _reserve(self, num_columns: int, culprit: str) -> None:
        """Count columns towards the limit, before they are made."""
        self._num_columns += num_columns
        self._check_size(self._num_columns, culprit)

    def _layout(self, terms: Terms) -> list[list[_Block]]:
        """R's rule (Chambers and Hastie 1992, section 2.4.1).

        A factor gets contrasts if the rest of its term lies within an earlier term, and otherwise a column
        for each level. Without an intercept, the first factor stands in for it.
        """
        self._reserve(terms.has_intercept, INTERCEPT.name)
        if terms.terms:  # Each term takes a column at least, which is known before any is evaluated.
            self._check_size(self._num_columns + len(terms.terms), term_name(terms.terms[-1]))
        bits = {variable: 1 << i for i, variable in enumerate(terms.variables)}
        needs_intercept = not terms.has_intercept and (INTERCEPT,) not in terms.terms
        layout, earlier = [], {0}
        for term in terms.terms:
            blocks, mask = [], sum(bits[variable] for variable in term)
            for variable in term:
                block = _Block(variable.text, self._variable(variable))
                if isinstance(block.value, Factor):
                    rest = mask - bits[variable]
                    if not needs_intercept and (rest in earlier or any(rest & ~other == 0 for other in earlier)):
                        block = replace(block, contrasts=block.value.contrasts)
                    needs_intercept = False
                blocks.append(block)
            self._reserve(prod(block.width for block in blocks), term_name(term))
            layout.append(blocks)
            earlier.add(mask)
        return layout

    def _variable(self, node: Node) -> Value:
        if node not in self._variables:
            value = self._variables[node] = self._evaluate(node)
            self._num_held += 1 if isinstance(value, Factor) else prod(value.shape[1:])
            self._check_size(self._num_held, node.text)
        return self._variables[node]

    def _evaluate(self, node: Node) -> Value:
        scope = self._scope
        if node == INTERCEPT:
            return np.ones(scope.num_rows)
        value = scope.value(node)
        # New data are read as the training data were, whatever their own types.
        if not scope.learn(("is factor", node), lambda: isinstance(value, Factor) or value.dtype == bool):
            return value if isinstance(value, np.ndarray) and value.ndim == 2 else scope.numbers(node, value)
        if isinstance(value, np.ndarray) and value.dtype == bool:
            factor = Factor(scope.numbers(node, value).astype(np.intp), ("FALSE", "TRUE"))
        else:
            factor = scope.with_own_contrasts(node, scope.factor(node, value))
        if scope.training:
            self._check_levels(node, factor)
        return scope.aligned(node, factor)

    def _check_levels(self, node: Node, factor: Factor) -> None:
        self._scope.refuse_spoilt_numbers(node, factor)
        if len(factor.levels) < 2:
            raise DataError(f"{node.text!r} has only one level, {factor.levels[0]!r}. Remove it from the formula.")
        if factor.contrasts == "poly" and len(factor.levels) > MAX_DEGREE + 1:
            raise DataError(
                f"{node.text!r} has {len(factor.levels):,} ordered levels; polynomial contrasts allow "
                f"{MAX_DEGREE + 1}. Write C({node.source}, treatment), or use it as a number."
            )

    def _check_size(self, num_columns: int, culprit: str) -> None:
        check_size(num_columns, self._scope.num_rows, culprit)


def repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
