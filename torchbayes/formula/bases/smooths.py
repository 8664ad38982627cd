"""`s()` and `t2()`, as the columns that brms calls Xs and Zs.

As in brms, no constraint ties one smooth to another: under `s(x) + s(x, z)` both have a free column for x.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from math import prod

import numpy as np

from torchbayes.errors import DataError, FormulaError
from torchbayes.formula.bases.inputs import MAX_BASIS, MAX_VARIABLES, Copies, Inputs, for_each, whole_numbers, words
from torchbayes.formula.bases.margins import Margin, RandomMargin, SplineMargin, read_margin
from torchbayes.formula.bases.mixed import centring, largest_row_sum, split_margin, split_smooth
from torchbayes.formula.constants import FALSE, flag
from torchbayes.formula.factors import Factor
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.matrix import check_size, row_products
from torchbayes.formula.syntax import Call, Node
from torchbayes.numerics.arrays import Floats

MAX_ORDER = 6

_Parts = tuple[Floats, list[Floats]]  # The unpenalised columns, and the penalised ones.


@dataclass(frozen=True, eq=False)
class SmoothColumns:
    """One smooth, or one level of its `by`: unpenalised @ b + Σᵢ sdsᵢ penalised[i] @ zᵢ, with z standard normal."""

    label: str  # "s(times)", "s(Time):factor(Diet)2", "s(x):z"
    level: str | None  # Of a factor `by`. The columns are zero in the rows of other levels.
    unpenalised: Floats  # (row, column); there may be no columns.
    penalised: tuple[Floats, ...]  # Each (row, column). Empty under `fx = TRUE`.


@dataclass(frozen=True)
class SmoothCall:
    inputs: Inputs
    margins: tuple[Margin, ...]

    def encode(self, scope: Interpreter) -> tuple[SmoothColumns, ...]:
        text = self.inputs.call.text
        copies = self.inputs.copies(scope, has_reference=True)
        check_size(len(copies) * prod(margin.width(scope) for margin in self.margins), scope.num_rows, text)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                free, penalised = self._parts(scope, copies)
        except np.linalg.LinAlgError:
            raise DataError(
                f"The values in {text!r} are spaced too unevenly for that many basis functions. "
                "Lower k, or transform the variable, as with log()."
            ) from None
        for block in (free, *penalised):
            scope.require_finite(text, block.sum(axis=1))
        return tuple(
            SmoothColumns(label, level, free * by[:, None], tuple(block * by[:, None] for block in penalised))
            for label, level, by in copies
        )

    def _parts(self, scope: Interpreter, copies: Copies) -> _Parts:
        raise NotImplementedError

    def _is_centred(self, scope: Interpreter, copies: Copies) -> bool:
        """A smooth sums to zero, to stay apart from the intercept. One that multiplies a varying number need not."""
        by = copies.by
        return scope.learn(("is centred", self.inputs.call), lambda: isinstance(by, Factor) or bool(np.ptp(by) == 0))


@dataclass(frozen=True)
class _Single(SmoothCall):
    is_fixed: bool

    def _parts(self, scope: Interpreter, copies: Copies) -> _Parts:
        (margin,), key = self.margins, ("mixed form", self.inputs.call)
        if isinstance(margin, RandomMargin):
            columns = margin.columns(scope)
            return columns[:, :0], [columns / scope.learn(key, lambda: largest_row_sum(columns))]
        basis, is_centred = margin.penalised(scope), self._is_centred(scope, copies)
        if self.is_fixed:
            return basis.columns @ scope.learn(
                key, lambda: centring(basis.columns)
            ) if is_centred else basis.columns, []
        penalised, free = scope.learn(key, lambda: split_smooth(basis, copies[0].multiplier, is_centred=is_centred))
        return basis.columns @ free, [basis.columns @ penalised]


@dataclass(frozen=True)
class _Tensor(SmoothCall):
    """Each margin has a penalised part and a free one. Every product of parts has its own sds, but for that of the
    free ones (Wood, Scheipl and Faraway 2013, "Straightforward intermediate rank tensor product smoothing in mixed
    models", Statistics and Computing 23).
    """

    is_full: bool  # Each free column is a part of its own.

    def _parts(self, scope: Interpreter, copies: Copies) -> _Parts:
        call, margins = self.inputs.call, [self._margin_parts(scope, margin) for margin in self.margins]
        penalised, free = [], np.empty((scope.num_rows, 0))
        for backwards in product(*(enumerate(parts) for parts in reversed(margins))):
            positions, parts = zip(*backwards, strict=True)
            if 0 in positions:
                penalised.append(row_products(parts))
            else:
                free = np.hstack([free, row_products(parts)])
        size = scope.learn(("size", call), lambda: largest_row_sum(free, *penalised))
        if free.size and self._is_centred(scope, copies):
            free = free @ scope.learn(("centring", call), lambda: centring(free))
        return free, [block / size for block in penalised]

    def _margin_parts(self, scope: Interpreter, margin: Margin) -> list[Floats]:
        """The penalised one first."""
        key = ("margin", self.inputs.call, margin.variables)
        if isinstance(margin, RandomMargin):
            columns = margin.columns(scope)
            return [columns / scope.learn(key, lambda: float(np.sqrt(np.square(columns).mean())))]
        basis = margin.penalised(scope)
        penalised, free = (basis.columns @ part for part in scope.learn(key, lambda: split_margin(basis)))
        return [penalised, *np.hsplit(free, free.shape[1] if self.is_full else 1)]


def read_s(
    call: Call,
    *variables: Node,
    k: Node | None = None,
    bs: Node | None = None,
    by: Node | None = None,
    m: Node | None = None,
    fx: Node = FALSE,
) -> SmoothCall:
    inputs = Inputs(call, variables, by)
    (kind,) = for_each(call, "bs", words(bs) if bs else ["tp"], 1)
    (size,), (order,) = _counts(call, "k", k, MAX_BASIS, 1), _counts(call, "m", m, MAX_ORDER, 1)
    if kind == "re" and flag(fx):
        raise FormulaError(f"In {call.text!r}, bs = 're' cannot go with fx = TRUE. Use an ordinary predictor.")
    return _Single(inputs, (read_margin(inputs, variables, kind, size, order),), flag(fx))


def read_t2(
    call: Call,
    *variables: Node,
    k: Node | None = None,
    bs: Node | None = None,
    by: Node | None = None,
    m: Node | None = None,
    d: Node | None = None,
    full: Node = FALSE,
) -> SmoothCall:
    inputs = Inputs(call, variables, by)
    dimensions = whole_numbers(call, "d", d, MAX_VARIABLES) if d else [1] * len(variables)
    if sum(dimensions) != len(variables):
        raise FormulaError(f"In {call.text!r}, d must add up to the number of variables, {len(variables)}.")
    groups = [variables[start:end] for start, end in pairwise(accumulate(dimensions, initial=0))]
    kinds = for_each(call, "bs", words(bs), len(groups)) if bs else ["cr" if n == 1 else "tp" for n in dimensions]
    sizes, orders = _counts(call, "k", k, MAX_BASIS, len(groups)), _counts(call, "m", m, MAX_ORDER, len(groups))
    margins = tuple(
        read_margin(inputs, group, kind, size or 5 ** len(group), order)
        for group, kind, size, order in zip(groups, kinds, sizes, orders, strict=True)
    )
    if (total := prod(margin.size for margin in margins if isinstance(margin, SplineMargin))) > MAX_BASIS:
        raise FormulaError(
            f"{call.text!r} has {total:,} basis functions, the product of its margins' k; "
            f"the limit is {MAX_BASIS:,}. Lower k."
        )
    return _Tensor(inputs, margins, flag(full))


def _counts(call: Call, name: str, node: Node | None, largest: int, count: int) -> list[int | None]:
    return for_each(call, name, whole_numbers(call, name, node, largest) if node else [None], count)
