"""A list of steps, each of which makes one number or a run of them. It is simplified as it grows.

Every number has a *slot*. Those from 1 up are the inputs and then the steps' results, and each is written once. A
constant's slot is minus its place in a pool, and slot 0 holds zero. So whatever only moves numbers about, or pads them
with zeros, can be done to their slots instead, and leaves no step.
"""

import hashlib
import operator
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from torchbayes.numerics.arrays import Floats, Integers

ZERO, ONE = 0, -1
_FOLDED = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


class Run(NamedTuple):
    """Adjacent results of one step, or adjacent constants."""

    start: int
    length: int

    @property
    def slots(self) -> Integers:
        return self.start + np.arange(self.length) * (1 if self.start > 0 else -1)


# Beside a run, a single slot stands for the same number at every place.
Operand = int | Run


class Step(NamedTuple):
    """Its kind is one of the elementwise `OPERATIONS`, or

    input      the point
    gather     the numbers in the slots `detail`
    dot        the sum of its two operands' product
    scatter    result[detail[i]] += operand[i]
    cumsum     its operand's running total
    call       the `detail`, which are calls to BLAS and LAPACK
    unknown    an operation that has no rule; `detail` says which
    """

    kind: str
    operands: tuple[Operand, ...]
    start: int
    size: int  # Of its result.
    length: int  # Of its loop; 0 if it has none.
    detail: Any = None


class Steps:
    def __init__(self, num_inputs: int) -> None:
        self.steps = [Step("input", (), 1, num_inputs, 0)]
        self.starts = [1]
        self._pool, self._pool_size = np.array([0.0, 1.0]), 2
        self._numbers: dict[float, int] = {0.0: ZERO, 1.0: ONE}
        self._known: dict[Any, Any] = {}  # Equal steps, and equal runs of constants, are made once.
        self._makers: dict[Operand, Step] = {}

    # Constants.

    def number(self, value: float) -> int:
        if (slot := self._numbers.get(value)) is None:
            slot = self._numbers[value] = self._to_pool(np.array([value], float))
        return slot

    def constants(self, values: Floats) -> Run:
        values = np.ascontiguousarray(values, float)
        if (key := _digest("constants", values)) not in self._known:
            self._known[key] = Run(self._to_pool(values), len(values))
        return self._known[key]

    def values(self, slots: Any) -> Any:
        """Of constants."""
        return self._pool[-slots]

    def values_in(self, run: Run) -> Floats:
        return self._pool[-run.start : run.length - run.start]

    def _to_pool(self, values: Floats) -> int:
        start, self._pool_size = self._pool_size, self._pool_size + len(values)
        if self._pool_size > len(self._pool):
            self._pool = np.concatenate([self._pool[:start], np.empty(2 * self._pool_size - start)])
        self._pool[start : self._pool_size] = values
        return -start

    # From slots to operands.

    def owner(self, slot: int) -> int:
        """The number of the step that makes it."""
        return bisect_right(self.starts, slot) - 1

    def operand(self, slots: Integers) -> Operand:
        return int(slots[0]) if slots[0] == slots[-1] and (slots == slots[0]).all() else self.run(slots)

    def run(self, slots: Integers) -> Run:
        """The same numbers side by side, which they are gathered to be only if need be."""
        if self.is_run(slots):
            return Run(int(slots[0]), len(slots))
        if (slots <= 0).all():
            return self.constants(self.values(slots))
        return Run(self.add_step("gather", (), len(slots), len(slots), np.array(slots)), len(slots))

    def is_run(self, slots: Integers) -> bool:
        first, last = int(slots[0]), int(slots[-1])
        fits = first > 0 and last - first == len(slots) - 1 and self.owner(first) == self.owner(last)
        return fits and bool((np.diff(slots) == 1).all())

    # Steps.

    def add_step(self, kind: str, operands: tuple[Operand, ...], size: int, length: int, detail: Any = None) -> int:
        """Returns the first slot of its result."""
        key = (kind, operands, size, length, _digest(kind, detail) if isinstance(detail, np.ndarray) else detail)
        if (start := self._known.get(key)) is None or kind == "unknown":
            start = self._known[key] = self.starts[-1] + self.steps[-1].size
            self.steps.append(step := Step(kind, operands, start, size, length, detail))
            self.starts.append(start)
            self._makers[Run(start, size) if length == size else start] = step
        return start

    def apply(self, name: str, *operands: Operand) -> Operand:
        """An elementwise operation."""
        if (simpler := self._simplified(name, operands)) is not None:
            return simpler
        return self._elementwise(name, *operands)

    def total(self, operand: Operand, length: int) -> int:
        """The sum of so many elements. Whatever is the same in every term is taken outside it."""
        if not isinstance(operand, Run):
            return self._single("multiply", operand, self.number(length))
        if operand.start <= 0:
            return self.number(float(self.values_in(operand).sum()))
        kind, parts = self._made_by(operand)
        if kind == "multiply":
            return self._dot(*parts)
        if kind in ("add", "subtract") and not all(map(_is_made, parts)):
            return self._single(kind, *(self.total(part, length) for part in parts))
        if kind == "multiply_add" and not _is_made(parts[2]):
            return self._single("add", self._dot(*parts[:2]), self.total(parts[2], length))
        return self.add_step("dot", (operand, ONE), 1, length)

    def factored(self, operand: Operand) -> tuple[Operand, int]:
        """A run, or one, and the number that multiplies it."""
        if not isinstance(operand, Run):
            return ONE, operand
        kind, parts = self._made_by(operand)
        return (parts[0], parts[1]) if kind == "multiply" and not isinstance(parts[1], Run) else (operand, ONE)

    def _dot(self, first: Operand, second: Operand) -> int:
        assert isinstance(first, Run)
        if isinstance(second, Run):
            return self.add_step("dot", (first, second), 1, first.length)
        return self._single("multiply", self.total(first, first.length), second)

    def _single(self, name: str, *operands: int) -> int:
        return self.apply(name, *operands)  # type: ignore[return-value]

    def _elementwise(self, name: str, *operands: Operand) -> Operand:
        for each in operands:
            if isinstance(each, Run):
                return Run(self.add_step(name, operands, each.length, each.length), each.length)
        return self.add_step(name, operands, 1, 0)

    def _made_by(self, operand: Operand) -> tuple[str, tuple[Any, ...]]:
        step = self._makers.get(operand)
        return (step.kind, step.operands) if step else ("", ())

    def _simplified(self, name: str, operands: tuple[Operand, ...]) -> Operand | None:
        if name == "where":
            condition, if_true, if_false = operands
            if isinstance(condition, int) and condition <= 0:
                return if_true if self.values(condition) else if_false
            return if_true if if_true == if_false else None
        if name not in _FOLDED:
            return None
        a, b = operands
        if isinstance(a, int) and isinstance(b, int) and a <= 0 and b <= 0:
            with np.errstate(all="ignore"):
                return self.number(float(_FOLDED[name](self.values(a), self.values(b))))
        return self._sum(name, a, b) if name in ("add", "subtract") else self._product(name, a, b)

    def _sum(self, name: str, a: Operand, b: Operand) -> Operand | None:
        if b == ZERO:
            return a
        if a == ZERO:
            return b if name == "add" else self.apply("multiply", b, self.number(-1.0))
        if a == b and name == "add":
            return self.apply("multiply", a, self.number(2.0))
        if isinstance(a, Run) and isinstance(b, Run) and (one := self.factored(a))[0] == (other := self.factored(b))[0]:
            return self.apply("multiply", one[0], self.apply(name, one[1], other[1]))
        for product, term in [(b, a), (a, b)] if name == "add" else [(b, a)]:
            kind, parts = self._made_by(product)
            # A product of two numbers is better worked out once than for each element of a run.
            if kind == "multiply" and (isinstance(product, Run) or not isinstance(term, Run)):
                if name == "add":
                    return self._elementwise("multiply_add", *parts, term)
                if isinstance(parts[1], int) and (parts[1] <= 0 or isinstance(product, Run)):
                    return self._elementwise("multiply_add", parts[0], self.apply(name, ZERO, parts[1]), term)
        return None

    def _product(self, name: str, a: Operand, b: Operand) -> Operand | None:
        """Numbers that multiply or divide a run are put off to the last, where they often leave it altogether."""
        if b == ONE:
            return a
        if a == ZERO or (b == ZERO and name == "multiply"):
            return ZERO
        if a == ONE and name == "multiply":
            return b
        if not (isinstance(a, Run) or isinstance(b, Run)):
            # In a fixed order, with a constant last.
            return self._elementwise(name, max(a, b), min(a, b)) if name == "multiply" else None
        (first, first_factor), (second, second_factor) = self.factored(a), self.factored(b)
        if second == ONE:
            core = first
        elif name == "divide":
            core = self._elementwise(name, first, second)
        else:
            core = second if first == ONE else self._elementwise(name, *sorted((first, second)))
        factor = self.apply(name, first_factor, second_factor)
        return core if factor == ONE else self._elementwise("multiply", core, factor)


def _is_made(operand: Operand) -> bool:
    return isinstance(operand, Run) and operand.start > 0


def _digest(kind: str, array: np.ndarray) -> tuple[str, bytes]:
    return kind, hashlib.sha256(np.ascontiguousarray(array).data).digest()
