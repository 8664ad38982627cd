"""A number that writes vector instructions when it is used in arithmetic, and carries its own derivatives.

Running an ordinary Python function on `Lanes`, inside a Numba intrinsic, leaves straight-line LLVM code
for the function and its gradient (forward mode), on several rows at once. Numba has nothing to type, so
compiling is quick, and a derivative that is known to be zero costs nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

DOUBLE, WORD, _INT = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
# Doubles in one vector. LLVM splits it on a processor whose registers are narrower.
WIDTH = 8
# Products may fuse with sums. Any flag also stops Numba from adding `reassoc`, which would undo the
# compensated sums in `exp` and `log1p`.
_FLAGS = ("contract",)


class Lanes:
    """A vector of doubles, or of truth values. `derivatives[k]` is its derivative by input `k`, unless zero."""

    def __init__(self, builder: ir.IRBuilder, value: Any, derivatives: Mapping[int, Lanes] | None = None) -> None:
        self.builder = builder
        self.value = value
        self.derivatives = derivatives or {}

    @classmethod
    def repeat(cls, builder: ir.IRBuilder, scalar: Any, width: int) -> Lanes:
        """The same run-time scalar in every lane."""
        blank = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
        first = builder.insert_element(blank, scalar, _INT(0))
        return cls(builder, builder.shuffle_vector(first, blank, ir.VectorType(_INT, width)([0] * width)))

    @classmethod
    def at(cls, builder: ir.IRBuilder, pointer: Any, index: Any) -> Lanes:
        """The `WIDTH` doubles from `pointer[index]` on."""
        place = builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(DOUBLE, WIDTH).as_pointer())
        return cls(builder, builder.load(place, align=8))

    @classmethod
    def gather(cls, builder: ir.IRBuilder, pointer: Any, indices: Sequence[Any]) -> Lanes:
        """`pointer[index]`, for each index."""
        result = ir.Constant(ir.VectorType(DOUBLE, len(indices)), ir.Undefined)
        for lane, index in enumerate(indices):
            result = builder.insert_element(result, builder.load(builder.gep(pointer, [index])), _INT(lane))
        return cls(builder, result)

    def add_to(self, pointer: Any, indices: Sequence[Any]) -> None:
        """`pointer[index] += lane`, one lane at a time, since two indices may be equal."""
        for lane, index in enumerate(indices):
            place = self.builder.gep(pointer, [index])
            self.builder.store(self.builder.fadd(self.builder.load(place), self.lane(lane)), place)

    def write(self, pointer: Any, index: Any) -> None:
        """Write every lane, from `pointer[index]` on."""
        place = self.builder.bitcast(self.builder.gep(pointer, [index]), self.value.type.as_pointer())
        self.builder.store(self.value, place, align=8)

    @property
    def width(self) -> int:
        return self.value.type.count

    @property
    def plain(self) -> Lanes:
        """The value without its derivatives."""
        return Lanes(self.builder, self.value)

    def lift(self, number: Lanes | float) -> Lanes:
        """A Python constant as lanes of this width."""
        if isinstance(number, Lanes):
            return number
        return Lanes(self.builder, ir.VectorType(DOUBLE, self.width)([float(number)] * self.width))

    def as_input(self, index: int) -> Lanes:
        """This value, as the input by which `derivatives[index]` differentiates."""
        return Lanes(self.builder, self.value, {index: self.lift(1)})

    def derivative(self, index: int) -> Lanes:
        return self.lift(self.derivatives.get(index, 0))

    def depending_on(self, *sources: tuple[Lanes, Callable[[], Lanes | float]]) -> Lanes:
        """The chain rule. Each source comes with a function that gives the derivative of `self` by it."""
        derivatives: dict[int, Lanes] = {}
        for source, by_source in sources:
            factor = by_source() if source.derivatives else 0
            for index, derivative in source.derivatives.items():
                term = derivative if isinstance(factor, int) and factor == 1 else derivative * factor
                derivatives[index] = derivatives[index] + term if index in derivatives else term
        return Lanes(self.builder, self.value, derivatives)

    def _emit(self, instruction: str, other: Lanes) -> Lanes:
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, other.value, flags=_FLAGS))

    def __add__(self, other: Lanes | float) -> Lanes:
        other = self.lift(other)
        return self._emit("fadd", other).depending_on((self, lambda: 1), (other, lambda: 1))

    def __sub__(self, other: Lanes | float) -> Lanes:
        other = self.lift(other)
        return self._emit("fsub", other).depending_on((self, lambda: 1), (other, lambda: -1))

    def __mul__(self, other: Lanes | float) -> Lanes:
        factor = self.lift(other)
        return self._emit("fmul", factor).depending_on((self, lambda: factor.plain), (factor, lambda: self.plain))

    def __truediv__(self, other: Lanes | float) -> Lanes:
        divisor = self.lift(other)
        ratio = self._emit("fdiv", divisor)
        return ratio.depending_on((self, lambda: 1 / divisor.plain), (divisor, lambda: -ratio * (1 / divisor.plain)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Lanes:
        return self.lift(other) - self

    def __rtruediv__(self, other: float) -> Lanes:
        return self.lift(other) / self

    def __neg__(self) -> Lanes:
        return self * -1

    def __pow__(self, power: int) -> Lanes:
        if power != int(power) or power < 1:
            raise TypeError(f"Portable arithmetic has only whole powers. Write exp({power} * log(x)).")
        return math.prod([self] * (int(power) - 1), start=self)

    def _compare(self, operator: str, other: Any) -> Lanes:
        return Lanes(self.builder, self.builder.fcmp_ordered(operator, self.value, self.lift(other).value))

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._compare("<", other)

    def __le__(self, other: Lanes | float) -> Lanes:
        return self._compare("<=", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._compare(">", other)

    def __ge__(self, other: Lanes | float) -> Lanes:
        return self._compare(">=", other)

    def __eq__(self, other: object) -> Lanes:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: object) -> Lanes:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Lanes) -> Lanes:
        return Lanes(self.builder, self.builder.and_(self.value, other.value))

    def __or__(self, other: Lanes) -> Lanes:
        return Lanes(self.builder, self.builder.or_(self.value, other.value))

    def __invert__(self) -> Lanes:
        return Lanes(self.builder, self.builder.xor(self.value, self.value.type([1] * self.width)))

    def __bool__(self) -> bool:
        raise TypeError("Portable arithmetic cannot branch on a value. Use where().")

    def select(self, if_true: Lanes | float, if_false: Lanes | float) -> Lanes:
        """Choose by these truth values. Derivatives are chosen too, so a NaN not chosen is harmless."""
        first, second = self.lift(if_true), self.lift(if_false)
        indices = sorted({*first.derivatives, *second.derivatives})
        derivatives = {index: self.select(first.derivative(index), second.derivative(index)) for index in indices}
        return Lanes(self.builder, self.builder.select(self.value, first.value, second.value), derivatives)

    def apply(self, intrinsic: str) -> Lanes:
        """One of LLVM's functions of one argument, such as "sqrt", without derivatives."""
        name = f"llvm.{intrinsic}.v{self.width}f64"
        return Lanes(self.builder, _call(self.builder, name, self.value.type, self.value))

    def lane(self, index: int) -> Any:
        return self.builder.extract_element(self.value, _INT(index))

    def sum(self) -> Any:
        """Of all lanes, as a scalar."""
        terms = [self.lane(index) for index in range(self.width)]
        while half := len(terms) // 2:
            terms = list(map(self.builder.fadd, terms[:half], terms[half:]))
        return terms[0]

    @contextmanager
    def if_any(self) -> Iterator[None]:
        """The code written in this block runs only if some lane is true."""
        bits = self.builder.bitcast(self.value, ir.IntType(self.width))
        with self.builder.if_then(self.builder.icmp_unsigned("!=", bits, bits.type(0))):
            yield

    def load(self, pointer: Any) -> Lanes:
        """The doubles from `pointer` on. Memory is read only in the true lanes; the rest are zero."""
        zeros = self.lift(0).value
        pointer = self.builder.bitcast(pointer, zeros.type.as_pointer())
        name = f"llvm.masked.load.v{self.width}f64.p0"
        return Lanes(self.builder, _call(self.builder, name, zeros.type, pointer, _INT(8), self.value, zeros))

    def store(self, pointer: Any, values: Lanes) -> None:
        """Write the lanes that are true."""
        pointer = self.builder.bitcast(pointer, values.value.type.as_pointer())
        name = f"llvm.masked.store.v{self.width}f64.p0"
        _call(self.builder, name, ir.VoidType(), values.value, pointer, _INT(8), self.value)


class Total:
    """A sum, without derivatives, that lasts across the branches and loops of the code being written."""

    def __init__(self, like: Lanes) -> None:
        self._builder = like.builder
        self._slot = cgutils.alloca_once_value(like.builder, like.lift(0).value)

    def add(self, term: Lanes) -> None:
        self._builder.store((self.read() + term.plain).value, self._slot)

    def read(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))


@contextmanager
def strides(builder: ir.IRBuilder, count: Any, width: int) -> Iterator[tuple[Any, Lanes]]:
    """Write a loop over `count` items, `width` at a time. Gives the first index and the live lanes."""
    with cgutils.for_range_slice(builder, WORD(0), count, WORD(width)) as (start, _):
        left = Lanes.repeat(builder, builder.sub(count, start), width).value
        yield start, Lanes(builder, builder.icmp_signed("<", left.type(list(range(width))), left))


def weighted_sum(
    function: Callable[[Lanes], Lanes], scale: Lanes, nodes: Sequence[float], weights: Sequence[float]
) -> Lanes:
    """Σ weight · function(scale · node), as a loop, which compiles far sooner than its terms written out."""
    builder = scale.builder
    table = _table(builder, [*nodes, *weights])
    # Which derivatives need a sum is known only once the body is written, so the block before it stays open.
    total, before, start = Total(scale), builder.block, builder.append_basic_block()
    builder.position_at_end(start)

    def entry(index: Any) -> Lanes:
        return Lanes.repeat(builder, builder.load(builder.gep(table, [WORD(0), index])), scale.width)

    with cgutils.for_range(builder, WORD(len(nodes))) as loop:
        term = function(scale * entry(loop.index)) * entry(builder.add(loop.index, WORD(len(nodes))))
        with builder.goto_block(before):
            derivatives = {index: Total(scale) for index in term.derivatives}
            builder.branch(start)
        total.add(term)
        for index, derivative in derivatives.items():
            derivative.add(term.derivatives[index])
    return Lanes(builder, total.read().value, {index: derivative.read() for index, derivative in derivatives.items()})


def look_up(numbers: Sequence[float], positions: Lanes) -> Lanes:
    """The numbers at these positions, which must all be valid."""
    builder = positions.builder
    table, indices = _table(builder, numbers), builder.fptosi(positions.value, ir.VectorType(_INT, positions.width))
    each = [builder.extract_element(indices, _INT(lane)) for lane in range(positions.width)]
    return Lanes.gather(builder, builder.gep(table, [WORD(0), WORD(0)]), each)


def indices_at(builder: ir.IRBuilder, pointer: Any, start: Any) -> list[Any]:
    """The `WIDTH` unsigned numbers from `pointer[start]` on."""
    first = builder.gep(pointer, [start])
    return [builder.zext(builder.load(builder.gep(first, [WORD(lane)])), WORD) for lane in range(WIDTH)]


def prefetch(builder: ir.IRBuilder, pointer: Any) -> None:
    """Ask for a cache line that will soon be read. The address need not be valid."""
    place = builder.bitcast(pointer, DOUBLE.as_pointer())
    for_reading, into_every_cache, as_data = _INT(0), _INT(3), _INT(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, for_reading, into_every_cache, as_data)


def _table(builder: ir.IRBuilder, numbers: Sequence[float]) -> Any:
    array = ir.ArrayType(DOUBLE, len(numbers))(list(numbers))
    return cgutils.global_constant(builder.module, builder.module.get_unique_name("table"), array)


def _call(builder: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
