"""Runs any `Schedule`. It is compiled once, and never for a model.

A loop takes its steps a tile at a time, so that what one step leaves for the next stays in the processor's first cache,
and the choice of a step is made once for hundreds of numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from torchbayes.engines.graph.operations import ARITIES, OPERATIONS
from torchbayes.engines.native.density import SIGNATURE
from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total, indices_at, strides
from torchbayes.numerics.native import Indices, Vector, WordMatrix, c_function, emitted, load, vector_at

TILE = 512
CODES = {kind: code for code, kind in enumerate([*OPERATIONS, "gather", "dot", "scatter", "cumsum"])}
SINGLES, LOOP, CALLS = range(3)
# How a step of a loop finds an array: it is one number for all places, or holds just this tile, or all of them.
NUMBER, TILED, WHOLE = range(3)
MOST_ARGUMENTS = 13


class Program(NamedTuple):
    """For one thread. Arrays have room to be read and written up to a whole number of vectors."""

    memory: Vector  # It starts with the point.
    size: int  # Of the point.
    # Kind, first row, end; and a loop's length, or the place in memory of the first single's result.
    groups: WordMatrix
    singles: Indices  # For each, its code and its three operands' places. Results lie side by side.
    # Code; then the address and the layout of the result, and of three operands. Indices are an operand, and so
    # are the bytes in a scatter's result.
    loops: WordMatrix
    calls: WordMatrix  # A function, and the addresses of its arguments.
    value: int  # The place of the number to return,
    outputs: Indices  # and of those to write.


def _traced_models(address: int, point_pointer: Any, output_pointer: Any) -> float:
    own = load(Program, address)
    memory, point = own.memory, vector_at(point_pointer, own.size)
    for i in range(own.size):
        memory[i] = point[i]
    for group in own.groups:
        kind, first, end = group[0], group[1], group[2]
        if kind == SINGLES:
            _run_singles(memory, own.singles, first, end, group[3])
        elif kind == LOOP:
            for offset in range(0, group[3], TILE):
                for row in range(first, end):
                    _run_on_tile(memory, own.loops[row], offset, min(TILE, group[3] - offset))
        else:
            for row in range(first, end):
                _call(own.calls[row])
    outputs = vector_at(output_pointer, len(own.outputs))
    for i in range(len(outputs)):
        outputs[i] = memory[own.outputs[i]]
    return memory[own.value]


@cache
def executor() -> Any:
    """A C function of a density's `SIGNATURE`, whose workspace is a `Program`."""
    return c_function(_traced_models, SIGNATURE)


@emitted
def _run_singles(builder: Any, memory: Any, singles: Any, first: Any, end: Any, place: Any) -> None:
    results = builder.gep(memory, [builder.sub(place, first)])
    with cgutils.for_range_slice(builder, first, end, WORD(1)) as (number, _):
        row = builder.gep(singles, [builder.mul(number, WORD(4))])
        with _switch(builder, _word(builder, row, 0)) as case:
            for name, function in OPERATIONS.items():
                with case(CODES[name]):
                    operands = (
                        Lanes.gather(builder, memory, [_word(builder, row, 1 + k)]) for k in range(ARITIES[name])
                    )
                    builder.store(function(*operands).lane(0), builder.gep(results, [number]))


class _Array:
    """A result or an operand of a step in a loop, from the start of the tile on."""

    def __init__(self, builder: Any, row: Any, number: int, offset: Any) -> None:
        self.builder, layout = builder, _word(builder, row, 2 + 2 * number)
        self.first = builder.inttoptr(_word(builder, row, 1 + 2 * number), DOUBLE.as_pointer())
        self.indices = builder.gep(builder.bitcast(self.first, ir.IntType(32).as_pointer()), [offset])
        is_whole, is_number = (builder.icmp_signed("==", layout, WORD(each)) for each in (WHOLE, NUMBER))
        self.start = builder.gep(self.first, [builder.select(is_whole, offset, WORD(0))])
        # One number is read as a vector of copies that never moves on, so that a step needs only one loop.
        copies = cgutils.alloca_once(builder, ir.VectorType(DOUBLE, WIDTH))
        with builder.if_then(is_number):
            builder.store(Lanes.repeat(builder, builder.load(self.first), WIDTH).value, copies)
        self._source = builder.select(is_number, builder.bitcast(copies, DOUBLE.as_pointer()), self.start)
        self._mask = builder.select(is_number, WORD(0), WORD(-1))

    def vector(self, index: Any) -> Lanes:
        return Lanes.at(self.builder, self._source, self.builder.and_(index, self._mask))

    def number(self, index: Any) -> Any:
        return self.builder.load(self.builder.gep(self._source, [self.builder.and_(index, self._mask)]))


@emitted
def _run_on_tile(builder: Any, memory: Any, row: Any, offset: Any, count: Any) -> None:
    result, *operands = (_Array(builder, row, number, offset) for number in range(4))
    is_first = builder.icmp_signed("==", offset, WORD(0))
    with _switch(builder, _word(builder, row, 0)) as case:
        for name, function in OPERATIONS.items():
            with case(CODES[name]), strides(builder, count, WIDTH) as (index, _):
                function(*(each.vector(index) for each in operands[: ARITIES[name]])).write(result.start, index)
        with case(CODES["gather"]), strides(builder, count, WIDTH) as (index, _):
            Lanes.gather(builder, memory, indices_at(builder, operands[0].indices, index)).write(result.start, index)
        with case(CODES["dot"]):
            _dot(builder, result.first, operands, count, is_first)
        with case(CODES["scatter"]):
            with builder.if_then(is_first):
                cgutils.memset(builder, result.first, _word(builder, row, 7), 0)
            _scatter(builder, result.first, operands[0], operands[1].indices, count)
        with case(CODES["cumsum"]):
            before = builder.load(builder.gep(result.start, [builder.select(is_first, WORD(0), WORD(-1))]))
            total = cgutils.alloca_once_value(builder, builder.select(is_first, DOUBLE(0), before))
            with cgutils.for_range(builder, count) as loop:
                builder.store(builder.fadd(builder.load(total), operands[0].number(loop.index)), total)
                builder.store(builder.load(total), builder.gep(result.start, [loop.index]))


def _dot(builder: Any, result: Any, operands: Sequence[_Array], count: Any, is_first: Any) -> None:
    """Four sums take turns, so that none waits for its own last addition."""
    (x, y, _), block = operands, 4 * WIDTH
    totals, whole = [Total(x.vector(WORD(0))) for _ in range(4)], builder.and_(count, WORD(-block))
    with cgutils.for_range_slice(builder, WORD(0), whole, WORD(block)) as (start, _):
        for number, total in enumerate(totals):
            index = builder.add(start, WORD(number * WIDTH))
            total.add(x.vector(index) * y.vector(index))
    with strides(builder, builder.sub(count, whole), WIDTH) as (start, live):
        index = builder.add(whole, start)
        totals[0].add(live.select(x.vector(index) * y.vector(index), 0))
    first, second, third, fourth = (total.read() for total in totals)
    before = builder.select(is_first, DOUBLE(0), builder.load(result))
    builder.store(builder.fadd(before, ((first + second) + (third + fourth)).sum()), result)


def _scatter(builder: Any, result: Any, terms: _Array, targets: Any, count: Any) -> None:
    """Rows are often sorted by group. A vector with one target is added at once, and not in eight steps that wait."""
    whole = builder.and_(count, WORD(-WIDTH))
    with cgutils.for_range_slice(builder, WORD(0), whole, WORD(WIDTH)) as (start, _):
        indices, values = indices_at(builder, targets, start), terms.vector(start)
        kind = ir.VectorType(ir.IntType(32), WIDTH)
        packed = builder.load(builder.bitcast(builder.gep(targets, [start]), kind.as_pointer()), align=4)
        are_equal = builder.icmp_unsigned("==", packed, builder.shuffle_vector(packed, packed, kind([0] * WIDTH)))
        bits = builder.bitcast(are_equal, ir.IntType(WIDTH))
        with builder.if_else(builder.icmp_unsigned("==", bits, bits.type(-1))) as (same, different):
            with same:
                Lanes.repeat(builder, values.sum(), 1).add_to(result, indices[:1])
            with different:
                values.add_to(result, indices)
    with cgutils.for_range_slice(builder, whole, count, WORD(1)) as (index, _):
        Lanes.repeat(builder, terms.number(index), 1).add_to(result, [_word(builder, targets, index)])


@emitted
def _call(builder: Any, row: Any) -> None:
    """In C, a function may be handed more arguments than it takes."""
    function, *arguments = (_word(builder, row, k) for k in range(1 + MOST_ARGUMENTS))
    kind = ir.FunctionType(ir.VoidType(), [WORD] * MOST_ARGUMENTS)
    builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


def _word(builder: Any, pointer: Any, index: Any) -> Any:
    value = builder.load(builder.gep(pointer, [WORD(index) if isinstance(index, int) else index]))
    return value if value.type == WORD else builder.zext(value, WORD)


@contextmanager
def _switch(builder: Any, code: Any) -> Iterator[Callable[[int], Any]]:
    """Gives `case`. The code written inside `with case(number)` runs if `code` is that number."""
    never, end = builder.append_basic_block(), builder.append_basic_block()
    switch = builder.switch(code, never)

    @contextmanager
    def case(number: int) -> Iterator[None]:
        switch.add_case(WORD(number), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield
        builder.branch(end)

    builder.position_at_end(never)
    builder.unreachable()
    yield case
    builder.position_at_end(end)
