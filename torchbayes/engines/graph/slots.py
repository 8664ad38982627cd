"""Arithmetic on arrays of slots, with NumPy's broadcasting. It is cut into steps on single numbers and on runs.

A result may lie in memory in any order, since only its slots say where. So the longest axis is always the one that
runs, and an array of a few long rows gets a step for each row. Its operands then seldom need gathering.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from torchbayes.engines.graph.steps import ONE, ZERO, Operand, Run, Steps
from torchbayes.numerics.arrays import Integers

# Up to this many numbers are quicker one at a time than in a loop.
FEW = 9
MOST_ROWS = 32


class Slots:
    """An array of numbers that are not yet known."""

    __slots__ = ("array", "steps")
    __array_ufunc__ = None

    def __init__(self, steps: Steps, array: Any) -> None:
        self.steps, self.array = steps, np.asarray(array)

    @classmethod
    def of(cls, steps: Steps, values: Any) -> "Slots":
        """Constants."""
        if isinstance(values, int | float):
            return cls(steps, steps.number(float(values)))
        values = np.asarray(values)
        distinct = values[tuple(slice(None) if stride else slice(1) for stride in values.strides)]
        if distinct.size <= FEW:
            slots = np.array([steps.number(float(each)) for each in distinct.flat], np.intp).reshape(distinct.shape)
        elif (distinct == distinct.flat[0]).all():
            slots = np.array(steps.number(float(distinct.flat[0])))
        else:
            slots = steps.constants(distinct.ravel()).slots.reshape(distinct.shape)
        return cls(steps, slots if slots.shape == values.shape else np.broadcast_to(slots, values.shape))

    def lift(self, other: Any) -> "Slots":
        return other if isinstance(other, Slots) else Slots.of(self.steps, other)

    def like(self, array: Any) -> "Slots":
        return Slots(self.steps, array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_constant(self) -> bool:
        return bool((self.array <= 0).all())

    # Moves.

    def moved(self, move: Callable[..., Any], *arguments: Any) -> "Slots":
        """By a NumPy function that does no arithmetic."""
        return self.like(move(self.array, *arguments))

    def __getitem__(self, index: Any) -> "Slots":
        return self.like(self.array[index])

    @property
    def transposed(self) -> "Slots":
        return self.moved(np.swapaxes, -1, -2)

    def along(self, axis: int) -> list["Slots"]:
        return [self.like(each) for each in np.moveaxis(np.atleast_1d(self.array), axis, 0)]

    # Elementwise.

    def apply(self, name: str, *others: Any) -> "Slots":
        """One of the `OPERATIONS`, with this as its first operand."""
        return self.like(_elementwise(self.steps, name, [self.array, *(self.lift(each).array for each in others)]))

    def _reversed(self, name: str, other: Any) -> "Slots":
        return self.lift(other).apply(name, self)

    __add__ = __radd__ = partialmethod(apply, "add")
    __mul__ = __rmul__ = partialmethod(apply, "multiply")
    __sub__, __rsub__ = partialmethod(apply, "subtract"), partialmethod(_reversed, "subtract")
    __truediv__, __rtruediv__ = partialmethod(apply, "divide"), partialmethod(_reversed, "divide")
    __lt__, __gt__ = partialmethod(apply, "less"), partialmethod(_reversed, "less")
    __le__, __ge__ = partialmethod(apply, "less_equal"), partialmethod(_reversed, "less_equal")
    equals, select = partialmethod(apply, "equal"), partialmethod(apply, "where")

    def __neg__(self) -> "Slots":
        return self * -1

    # Along axes. Each keeps the number of dimensions.

    def sum(self, axes: Sequence[int]) -> "Slots":
        terms, shape = self._by_result(axes)
        count, length = terms.shape
        if not terms.size:
            return self.like(np.zeros(shape, np.intp))
        if length <= FEW or is_split(length, count):
            totals = reduce(Slots.__add__, self.like(terms).along(1)).array
        elif count <= MOST_ROWS:
            totals = np.array([_total(self.steps, row) for row in terms])
        else:
            totals = self.like(terms).scatter(np.arange(count)[:, None], count).array
        return self.like(totals.reshape(shape))

    def fold(self, name: str, axes: Sequence[int]) -> "Slots":
        """By an associative operation, halving the terms each time."""
        terms, shape = self._by_result(axes)
        if not terms.shape[1]:
            return self.like(np.full(shape, ZERO if name == "maximum" else ONE))
        while half := terms.shape[1] // 2:
            pairs = _elementwise(self.steps, name, [terms[:, :half], terms[:, half : 2 * half]])
            terms = np.hstack([pairs, terms[:, 2 * half :]])
        return self.like(terms.reshape(shape))

    def accumulate(self, name: str, axis: int) -> "Slots":
        moved = np.moveaxis(np.atleast_1d(self.array), axis, -1)
        result, length = np.array(moved), moved.shape[-1]
        if name == "add" and length > FEW and length * length > moved.size:
            for row in np.ndindex(moved.shape[:-1]):
                start = self.steps.add_step("cumsum", (self.steps.run(moved[row]),), length, length)
                result[row] = Run(start, length).slots
        else:
            for place in range(1, length):
                result[..., place] = _elementwise(self.steps, name, [result[..., place - 1], moved[..., place]])
        return self.like(np.moveaxis(result, -1, axis).reshape(self.shape))

    def scatter(self, targets: Integers, size: int) -> "Slots":
        """A vector of this size: at each place, the sum of the elements that have it as their target."""
        slots, targets = (each.ravel() for each in np.broadcast_arrays(self.array, targets))
        slots, targets, steps = slots[slots != ZERO], targets[slots != ZERO], self.steps
        result = np.zeros(size, np.intp)
        if len(slots) <= FEW:
            for slot, target in zip(slots.tolist(), targets.tolist(), strict=True):
                result[target] = steps.apply("add", int(result[target]), slot)
            return self.like(result)
        for piece in _by_owner(steps, slots):
            reached, places = np.unique(targets[piece], return_inverse=True)
            sums = slots[piece][np.argsort(places)] if len(reached) == len(piece) else None
            if sums is None:
                terms, factor = steps.factored(steps.operand(slots[piece]))
                start = steps.add_step("scatter", (terms,), len(reached), len(piece), places)
                sums = (self.like(Run(start, len(reached)).slots) * self.like(factor)).array
            result[reached] = _elementwise(steps, "add", [result[reached], sums])
        return self.like(result)

    def _by_result(self, axes: Sequence[int]) -> tuple[Integers, tuple[int, ...]]:
        """As (result, term), and the results' shape."""
        axes = sorted({axis % self.array.ndim for axis in axes}) if self.array.ndim else []
        kept = [axis for axis in range(self.array.ndim) if axis not in axes]
        shape = tuple(size if axis in kept else 1 for axis, size in enumerate(self.shape))
        length = math.prod(self.shape[axis] for axis in axes)
        return self.array.transpose(kept + axes).reshape(math.prod(shape), length), shape


def _elementwise(steps: Steps, name: str, operands: list[Any]) -> Integers:
    shape = operands[0].shape
    if any(each.shape != shape for each in operands):
        shape = np.broadcast(*operands).shape
        operands = [each if each.shape == shape else _spread(each, shape) for each in operands]
    if operands[0].size <= FEW:
        places = zip(*(each.ravel().tolist() for each in operands), strict=True)
        return np.array([steps.apply(name, *each) for each in places], np.intp).reshape(shape)

    # Distributions broadcast their parameters before they use them, so that one scale would have many logarithms.
    distinct = tuple(slice(1 if all(_repeats(each, axis) for each in operands) else None) for axis in range(len(shape)))
    if operands[0][distinct].shape != shape:
        return _spread(_elementwise(steps, name, [each[distinct] for each in operands]), shape)

    # The gradient of an element or a slice is padded with zeros.
    if name in ("add", "multiply"):
        is_needed = (operands[0] != ZERO) & (operands[1] != ZERO)
        if 2 * np.count_nonzero(is_needed) <= is_needed.size:
            result = (operands[0] + operands[1]) * (name == "add")
            result[is_needed] = _elementwise(steps, name, [each[is_needed] for each in operands])
            return result

    order = np.argsort(shape, kind="stable")
    length = max(shape) if is_split(operands[0].size // max(shape), max(shape)) else operands[0].size
    rows = zip(*(each.transpose(order).reshape(-1, length) for each in operands), strict=True)
    result = np.array([_slots_of(steps.apply(name, *map(steps.operand, row)), length) for row in rows])
    return result.reshape(sorted(shape)).transpose(np.argsort(order))


def _spread(slots: Integers, shape: tuple[int, ...]) -> Integers:
    # For a small array, filling one is the quicker.
    return np.full(shape, slots) if math.prod(shape) < 1000 else np.broadcast_to(slots, shape)


def is_split(rows: int, length: int) -> bool:
    """Whether so many rows of this length each get steps of their own."""
    return rows <= min(MOST_ROWS, length // 8)


def _repeats(slots: Integers, axis: int) -> bool:
    if slots.shape[axis] == 1 or not slots.strides[axis]:
        return True
    moved = slots.swapaxes(0, axis)
    return bool(moved[0].flat[0] == moved[-1].flat[0] and (moved == moved[0]).all())


def _slots_of(operand: Operand, length: int) -> Integers:
    return operand.slots if isinstance(operand, Run) else np.full(length, operand)


def _total(steps: Steps, slots: Integers) -> int:
    slots, total = slots[slots != ZERO], ZERO
    for piece in _by_owner(steps, slots):
        own = slots[piece]
        for term in own.tolist() if len(own) <= FEW else [steps.total(steps.operand(own), len(own))]:
            total = steps.apply("add", total, term)  # type: ignore[assignment]
    return total


def _by_owner(steps: Steps, slots: Integers) -> Iterator[Integers]:
    """The places of the slots, in the order of memory: step by step if few steps made them, and else all at once."""
    order = np.argsort(slots, kind="stable")
    ordered, edges = slots[order], [0]
    while edges[-1] < len(slots):
        if len(edges) > MOST_ROWS + 1:
            return iter([order])
        following = steps.owner(int(ordered[edges[-1]])) + 1
        edges.append(
            int(ordered.searchsorted(steps.starts[following])) if following < len(steps.starts) else len(slots)
        )
    return (order[start:end] for start, end in pairwise(edges))
