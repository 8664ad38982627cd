"""Runs the steps of a `numerics.tape` forwards, and carries a gradient back through them.

The way forward notes each step's two derivatives, so the way back is the same for all steps, and has no branch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchbayes.numerics.lanes import DOUBLE, WORD, Lanes
from torchbayes.numerics.native import Matrix, Packed, Vector, WordMatrix, Words, compiled, load, zeros
from torchbayes.numerics.tape import BINARY, UNARY, Steps
from torchbayes.numerics.vectors import assign, fill


class Tape(NamedTuple):
    num_inputs: int
    codes: Words
    operands: WordMatrix
    constants: Matrix
    # Workspace.
    values: Vector  # By slot.
    gradients: Vector  # Of the log density, by each slot. Whoever reads a value adds to this.
    derivatives: Matrix  # (step, 2)


def tape_workspace(steps: Steps) -> Packed:
    """For one thread."""
    num_slots = 1 + steps.num_inputs + len(steps.codes)
    return Packed(Tape(*steps, zeros(num_slots), zeros(num_slots), zeros(len(steps.codes), 2)))


@compiled
def run_forward(address: int, point: Vector) -> None:
    """Fill the slots from the point's leading coordinates, and clear their gradients."""
    own = load(Tape, address)
    values, first = own.values, 1 + own.num_inputs
    assign(values[1:first], 1.0, point)
    fill(own.gradients, 0.0)
    for step in range(len(own.codes)):
        constants = own.constants[step]
        a = constants[0] * (values[own.operands[step, 0]] + constants[1])
        b = constants[2] * (values[own.operands[step, 1]] + constants[3])
        values[first + step], by_a, by_b = _step(own.codes[step], a, b)
        own.derivatives[step, 0], own.derivatives[step, 1] = constants[0] * by_a, constants[2] * by_b


@compiled
def run_backward(address: int) -> None:
    """The inputs' gradients are then in their slots."""
    own = load(Tape, address)
    gradients, first = own.gradients, 1 + own.num_inputs
    for step in range(len(own.codes) - 1, -1, -1):
        gradient = gradients[first + step]
        gradients[own.operands[step, 0]] += gradient * own.derivatives[step, 0]
        gradients[own.operands[step, 1]] += gradient * own.derivatives[step, 1]


@intrinsic
def _evaluate(typing_context: Any, code: Any, a: Any, b: Any) -> Any:
    """One step's result, and its derivatives by a and by b."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [Lanes.repeat(builder, value, 1).as_input(index) for index, value in enumerate(values[1:])]
        places, end = [cgutils.alloca_once_value(builder, DOUBLE(0)) for _ in range(3)], builder.append_basic_block()
        switch = builder.switch(values[0], end)
        for number, function in enumerate((*BINARY, *UNARY)):
            switch.add_case(WORD(number), case := builder.append_basic_block())
            builder.position_at_end(case)
            result = function(*operands[: 2 if function in BINARY else 1])  # type: ignore[operator]
            for place, part in zip(places, (result, result.derivative(0), result.derivative(1)), strict=True):
                builder.store(part.lane(0), place)
            builder.branch(end)
        builder.position_at_end(end)
        return context.make_tuple(builder, signature.return_type, [builder.load(place) for place in places])

    return types.UniTuple(types.float64, 3)(types.int64, types.float64, types.float64), generate


# As its caller sees it: Numba supplies the typing context.
_step: Callable[[int, float, float], tuple[float, float, float]] = _evaluate  # type: ignore[assignment]
