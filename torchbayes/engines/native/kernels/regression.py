"""The C functions that join the tape, the stages and the likelihood: the log density, and the group effects."""

from functools import cache
from typing import Any, NamedTuple

from torchbayes.engines.native.density import SIGNATURE
from torchbayes.engines.native.kernels.likelihood import InputData, quadratic_log_likelihood, row_log_likelihood
from torchbayes.engines.native.kernels.stage import StageData, backward, integrate, place
from torchbayes.engines.native.kernels.tape import Tape, run_backward, run_forward
from torchbayes.numerics.native import Words, c_function, compiled, load, matrix_at, vector_at
from torchbayes.numerics.triangular import multiply, multiply_transposed
from torchbayes.numerics.vectors import assign, fill, uniform_to_normal


class RegressionData(NamedTuple):
    size: int
    constant: float
    tape: int  # Its address,
    log_prior: int  # and its slot for the log prior of θ's coordinates.
    inputs: Words  # Addresses, of each `InputData`,
    quadratic: int  # and of either a `Quadratic`
    rows: int  # or a `Rows`. The other is 0.
    finds_gradient: int


def _regression_density(address: int, point_pointer: Any, gradient_pointer: Any) -> float:
    own = load(RegressionData, address)
    tape = load(Tape, own.tape)
    point, gradient = vector_at(point_pointer, own.size), vector_at(gradient_pointer, own.size)
    run_forward(own.tape, point)
    total, tape.gradients[own.log_prior] = own.constant + tape.values[own.log_prior], 1.0
    for k in range(len(own.inputs)):
        _rotate(own.inputs[k], own.tape)
    for k in range(len(own.inputs)):
        stages = load(InputData, own.inputs[k]).stages
        for number in range(len(stages)):
            stage = load(StageData, stages[number])
            if stage.coordinate >= 0:
                noise = matrix_at(point[stage.coordinate :], len(stage.effects), stage.effects.shape[1])
                total += place(stages[number], noise, stage.effects)
            elif not own.finds_gradient:
                total += integrate(stages[number])

    if own.quadratic:
        total += quadratic_log_likelihood(own.quadratic, own.inputs[0], own.tape)
    else:
        total += row_log_likelihood(own.rows, own.finds_gradient)
    if not own.finds_gradient:
        return total

    for k in range(len(own.inputs) - 1, -1, -1):
        stages = load(InputData, own.inputs[k]).stages
        for number in range(len(stages) - 1, -1, -1):
            total += backward(stages[number], point, gradient)
    for k in range(len(own.inputs) - 1, -1, -1):
        _rotate_back(own.inputs[k], own.tape)
    run_backward(own.tape)
    assign(gradient[: tape.num_inputs], 1.0, tape.gradients[1:])
    return total


def _group_effects(address: int, point_pointer: Any, noise_pointer: Any) -> float:
    own = load(RegressionData, address)
    point = vector_at(point_pointer, own.size)
    run_forward(own.tape, point)
    for k in range(len(own.inputs)):
        _rotate(own.inputs[k], own.tape)
    for k in range(len(own.inputs)):
        stages = load(InputData, own.inputs[k]).stages
        for number in range(len(stages)):
            stage = load(StageData, stages[number])
            size, num_levels = len(stage.effects), len(stage.shift) // len(stage.scale)
            if stage.coordinate >= 0:
                noise = matrix_at(point[stage.coordinate :], size, num_levels)
                place(stages[number], noise, stage.effects)
                for i in range(size):
                    assign(noise[i], 1.0, stage.effects[i])
            else:
                draws = vector_at(noise_pointer, len(stage.shift) + len(stage.shift) % 2)
                uniform_to_normal(draws)
                noise = matrix_at(draws, size, num_levels)
                place(stages[number], noise, noise)
    return 0.0


@compiled
def _rotate(address: int, tape_address: int) -> None:
    """Find γ, and clear the gradients."""
    own, values = load(InputData, address), load(Tape, tape_address).values
    fill(own.gradients, 0.0)
    for j in range(len(own.slots)):
        own.changes[j], own.change_gradients[j] = values[own.slots[j]] - own.origin[j], 0.0
    multiply(own.rotation, own.strip_ends, own.changes, own.rotated)
    assign(own.effects[: own.num_fixed], 1.0, own.rotated)


@compiled
def _rotate_back(address: int, tape_address: int) -> None:
    own, gradients = load(InputData, address), load(Tape, tape_address).gradients
    fill(own.rotated, 0.0)
    assign(own.rotated[: own.num_fixed], 1.0, own.gradients)
    # δ is not needed again, so its memory takes the product.
    multiply_transposed(own.rotation, own.strip_ends, own.rotated, own.changes)
    for j in range(len(own.slots)):
        gradients[own.slots[j]] += own.changes[j] + own.change_gradients[j]


@cache
def regression_density() -> Any:
    return c_function(_regression_density, SIGNATURE)


@cache
def group_effects() -> Any:
    """The same signature. The effects replace ε in the point. Those of the stage that is integrated out replace
    the uniform draws, an even number of them, that are passed in place of the gradient."""
    return c_function(_group_effects, SIGNATURE)
