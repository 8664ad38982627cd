"""Runs the steps of a `numerics.tape` forwards, and carries a gradient back through them.

The way forward notes each step's two derivatives, so the way back is the same for all steps, and has no branch.
Long runs of like steps go to a function of their own, which only a model that has some needs compiled.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, strides
from torchbayes.numerics.native import (
    Matrix,
    Packed,
    Vector,
    WordMatrix,
    Words,
    c_function,
    call,
    compiled,
    emitted,
    inlined,
    load,
    zeros,
)
from torchbayes.numerics.tape import BINARY, UNARY, Steps
from torchbayes.numerics.vectors import assign, dot, fill

_NUM_BINARY = len(BINARY)


class Tape(NamedTuple):
    num_inputs: int
    codes: Words
    operands: WordMatrix
    constants: Matrix
    runs: Words
    take_run: int  # A C function.
    # Workspace.
    values: Vector  # By slot.
    gradients: Vector  # Of the log density, by each slot. Whoever reads a value adds to this.
    derivatives: Matrix  # (2, step)


def tape_workspace(steps: Steps) -> Packed:
    """For one thread."""
    num_slots = 1 + steps.num_inputs + len(steps.codes)
    take_run = _run_function().address if len(steps.runs) else 0
    return Packed(Tape(*steps, take_run, zeros(num_slots), zeros(num_slots), zeros(2, len(steps.codes))))


@compiled
def run_forward(address: int, point: Vector) -> None:
    """Fill the slots from the point's leading coordinates, and clear their gradients."""
    own = load(Tape, address)
    values, constants, first = own.values, own.constants, 1 + own.num_inputs
    assign(values[1:first], 1.0, point)
    fill(own.gradients, 0.0)
    for part in range(len(own.runs) + 1):
        start, end = _ends(address, part)
        if part % 2:
            call(own.take_run, (address, start, end, 1))
            continue
        for step in range(start, end):
            a = constants[0, step] * (values[own.operands[step, 0]] + constants[1, step])
            b = constants[2, step] * (values[own.operands[step, 1]] + constants[3, step])
            values[first + step], by_a, by_b = _step(own.codes[step], a, b)
            own.derivatives[0, step], own.derivatives[1, step] = constants[0, step] * by_a, constants[2, step] * by_b


@compiled
def run_backward(address: int) -> None:
    """The inputs' gradients are then in their slots."""
    own = load(Tape, address)
    gradients, first = own.gradients, 1 + own.num_inputs
    for part in range(len(own.runs), -1, -1):
        start, end = _ends(address, part)
        if part % 2:
            call(own.take_run, (address, start, end, 0))
            continue
        for step in range(end - 1, start - 1, -1):
            gradient = gradients[first + step]
            gradients[own.operands[step, 0]] += gradient * own.derivatives[0, step]
            gradients[own.operands[step, 1]] += gradient * own.derivatives[1, step]


@inlined
def _ends(address: int, part: int) -> tuple[int, int]:
    """Of a part of the steps. The odd parts are the runs."""
    own = load(Tape, address)
    return own.runs[part - 1] if part else 0, own.runs[part] if part < len(own.runs) else len(own.codes)


def _take_run(address: int, start: int, end: int, is_forward: int) -> float:
    own = load(Tape, address)
    first, num_operands = 1 + own.num_inputs + start, 2 if own.codes[start] < _NUM_BINARY else 1
    gradients = own.gradients[first : first + end - start]
    for k in range(num_operands):
        slot, derivatives = own.operands[start, k], own.derivatives[k, start:end]
        stays = own.operands[start + 1, k] == slot
        if is_forward:
            # The operands wait where their derivatives will be.
            values, scales, shifts = own.values[slot:], own.constants[2 * k, start:], own.constants[2 * k + 1, start:]
            for i in range(len(derivatives) if stays else 0):
                derivatives[i] = scales[i] * (values[0] + shifts[i])
            for i in range(0 if stays else len(derivatives)):
                derivatives[i] = scales[i] * (values[i] + shifts[i])
        elif stays:
            own.gradients[slot] += dot(gradients, derivatives)
        else:
            targets = own.gradients[slot:]
            for i in range(len(gradients)):
                targets[i] += gradients[i] * derivatives[i]
    if is_forward:
        operands, scales = own.derivatives, own.constants
        _evaluate_run(
            own.codes[start],
            end - start,
            own.values[first:],
            operands[0, start:],
            operands[1, start:],
            scales[0, start:],
            scales[2, start:],
        )
    return 0.0


@cache
def _run_function() -> Any:
    return c_function(_take_run, types.float64(*[types.int64] * 4))


@emitted
def _evaluate_run(builder: Any, code: Any, count: Any, results: Any, *arrays: Any) -> None:
    """The arrays are the two operands, which their derivatives replace, and then their scales."""
    for function, num_operands in _cases(builder, code):
        with strides(builder, count, WIDTH) as (start, live):
            places = [builder.gep(each, [start]) for each in arrays]
            result = function(*(live.load(places[k]).as_input(k) for k in range(num_operands)))
            live.store(builder.gep(results, [start]), result)
            for k in range(num_operands):
                live.store(places[k], result.derivative(k).plain * live.load(places[2 + k]))


def _cases(builder: Any, code: Any) -> Iterator[tuple[Any, int]]:
    """Each step's function and its number of operands. What is written meanwhile runs if the code is that step's."""
    end = builder.append_basic_block()
    switch = builder.switch(code, end)
    for number, function in enumerate((*BINARY, *UNARY)):
        switch.add_case(WORD(number), case := builder.append_basic_block())
        builder.position_at_end(case)
        yield function, 2 if function in BINARY else 1
        builder.branch(end)
    builder.position_at_end(end)


@intrinsic
def _evaluate(typing_context: Any, code: Any, a: Any, b: Any) -> Any:
    """One step's result, and its derivatives by a and by b."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [Lanes.repeat(builder, value, 1).as_input(index) for index, value in enumerate(values[1:])]
        places = [cgutils.alloca_once_value(builder, DOUBLE(0)) for _ in range(3)]
        for function, num_operands in _cases(builder, values[0]):
            result = function(*operands[:num_operands])
            for place, part in zip(places, (result, result.derivative(0), result.derivative(1)), strict=True):
                builder.store(part.lane(0), place)
        return context.make_tuple(builder, signature.return_type, [builder.load(place) for place in places])

    return types.UniTuple(types.float64, 3)(types.int64, types.float64, types.float64), generate


# As its caller sees it: Numba supplies the typing context.
_step: Callable[[int, float, float], tuple[float, float, float]] = _evaluate  # type: ignore[assignment]
