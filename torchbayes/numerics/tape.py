"""Records portable arithmetic as a list of scalar steps, which `engines.native.kernels.tape` runs and differentiates.

A `Node` stands for a number that is not yet known. In a NumPy array of objects it gets indexing, broadcasting, sums
and products for free, and all that only moves numbers about leaves no trace on the tape. Nor do constants: a node is
scale × (slot + shift), so that adding one or multiplying by one records nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from torchbayes.numerics import elementary
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.lanes import Lanes

# The closed set of steps. Each is a function of `Lanes`, which also gives its derivatives.
BINARY = (Lanes.__add__, Lanes.__mul__, Lanes.__truediv__)
UNARY = (
    *(elementary.exp, elementary.expm1, elementary.log, elementary.log1p, elementary.sqrt),
    *(elementary.log_sigmoid, elementary.tanh, elementary.absolute),
)
_ADD, _MULTIPLY, _DIVIDE = range(len(BINARY))
_SHORTEST_RUN = 24


class Steps(NamedTuple):
    """Slot 0 holds zero. The inputs follow it, and then the result of each step."""

    num_inputs: int
    codes: Integers  # Into BINARY + UNARY.
    operands: Integers  # (step, 2)
    constants: Floats  # (4, step): the scale and the shift of each operand.
    # The steps at which runs start and end, by turns. A run's steps have one code and do not depend on each other, and
    # each operand stays or moves on by one slot. So they can be taken a vector at a time.
    runs: Integers


class Node:
    __slots__ = ("recorder", "scale", "shift", "slot")

    def __init__(self, recorder: "Recorder", slot: int, scale: float = 1.0, shift: float = 0.0) -> None:
        self.recorder, self.slot, self.scale, self.shift = recorder, slot, scale, shift

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Node):
            return self.recorder.step(_ADD, self, other)
        if isinstance(other, np.ndarray):
            return NotImplemented
        return Node(self.recorder, self.slot, self.scale, self.shift + other / self.scale)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Node):
            return self.recorder.step(_MULTIPLY, self, other)
        if isinstance(other, np.ndarray):
            return NotImplemented
        return Node(self.recorder, self.slot, self.scale * other, self.shift) if other else 0.0

    def __truediv__(self, other: Any) -> Any:
        return self.recorder.step(_DIVIDE, self, other) if isinstance(other, Node) else self * (1 / other)

    def __rtruediv__(self, other: float) -> "Node":
        return self.recorder.step(_DIVIDE, self.recorder.constant(other), self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Node":
        return self * -1.0

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other


class Recorder:
    def __init__(self, num_inputs: int) -> None:
        self.num_inputs = num_inputs
        self._steps: list[tuple[int, Node, Node]] = []
        self._slots: dict[tuple[float, ...], int] = {}
        # With a leading dimension, so that a scalar is still an array.
        self.inputs = np.array([[Node(self, 1 + number) for number in range(num_inputs)]], dtype=object)

    def constant(self, value: float) -> Node:
        return Node(self, 0, 1.0, float(value))

    def step(self, code: int, first: Node, second: Node) -> Node:
        """One that has been recorded before is not made again."""
        key = code, first.slot, first.scale, first.shift, second.slot, second.scale, second.shift
        if (slot := self._slots.get(key)) is None:
            self._steps.append((code, first, second))
            slot = self._slots[key] = self.num_inputs + len(self._steps)
        return Node(self, slot)

    def finish(self, outputs: Iterable[Any]) -> tuple[Steps, list[Integers]]:
        """The steps that the outputs need, and for each output the slots of its numbers, flattened."""
        slots = [[self._slot(each) for each in np.ravel(output)] for output in outputs]
        first = 1 + self.num_inputs
        is_needed = [True] * first + [False] * len(self._steps)
        for slot in (slot for output in slots for slot in output):
            is_needed[slot] = True
        for number in reversed(range(len(self._steps))):
            if is_needed[first + number]:
                _, a, b = self._steps[number]
                is_needed[a.slot] = is_needed[b.slot] = True
        kept = [step for step, needed in zip(self._steps, is_needed[first:], strict=True) if needed]
        renumbered = np.cumsum(is_needed) - 1
        codes = np.array([code for code, _, _ in kept], np.intp)
        operands = renumbered[np.array([(a.slot, b.slot) for _, a, b in kept], np.intp).reshape(-1, 2)]
        constants = np.array([(a.scale, a.shift, b.scale, b.shift) for _, a, b in kept], float).reshape(-1, 4)
        steps = Steps(self.num_inputs, codes, operands, constants.T.copy(), _find_runs(codes, operands, first))
        return steps, [renumbered[np.array(output, np.intp)] for output in slots]

    def _slot(self, number: Node | float) -> int:
        node = number if isinstance(number, Node) else self.constant(number)
        return (node if (node.scale, node.shift) == (1, 0) else self.step(_ADD, node, self.constant(0))).slot


def _find_runs(codes: Integers, operands: Integers, first_slot: int) -> Integers:
    moves = np.diff(np.column_stack([codes, operands]), axis=0)
    ends = np.flatnonzero((moves[1:] != moves[:-1]).any(axis=1)) + 1
    starts, ends = np.r_[0, ends], np.r_[ends, len(moves)]
    is_long, runs = ends - starts >= _SHORTEST_RUN, [0]
    for start, last in zip(starts[is_long], ends[is_long], strict=True):
        if not moves[start, 0] and set(moves[start, 1:]) <= {0, 1} and operands[last].max() < first_slot + start:
            runs += [max(start, runs[-1]), last + 1]
    return np.array(runs[1:], np.intp)


def is_recorded(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def record(on_lanes: Callable[[Lanes], Lanes], on_numbers: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    """A function of each element, which is a node or a number."""
    if on_lanes not in UNARY:
        raise TypeError(f"The tape has no step for {on_lanes.__name__}. Add it to tape.UNARY.")
    code = len(BINARY) + UNARY.index(on_lanes)
    results = [each.recorder.step(code, each, each) if isinstance(each, Node) else on_numbers(each) for each in x.flat]
    return np.array(results, dtype=object).reshape(x.shape)
