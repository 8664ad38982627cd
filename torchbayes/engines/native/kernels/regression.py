"""The C function that joins the parameters, the stages and the likelihood."""

from functools import cache
from typing import Any, NamedTuple

from torchbayes.engines.native.density import SIGNATURE
from torchbayes.engines.native.kernels.likelihood import InputData, quadratic_log_likelihood, row_log_likelihood
from torchbayes.engines.native.kernels.parameters import Parameters, constrain, finish_gradient
from torchbayes.engines.native.kernels.stage import StageData, backward, place
from torchbayes.numerics.native import Vector, Words, c_function, compiled, load, matrix_at, vector_at
from torchbayes.numerics.vectors import assign, fill, uniform_to_normal


class RegressionData(NamedTuple):
    size: int
    constant: float
    parameters: int  # Addresses, of a `Parameters`,
    inputs: Words  # of each `InputData`,
    quadratic: int  # and of either a `Quadratic`
    rows: int  # or a `Rows`. The other is 0.
    # If set, the function only finds the group effects. They replace ε in the point, and the integrated
    # stage's replace the uniform draws, an even number of them, that are passed in place of the gradient.
    finds_effects: int


def _regression_density(address: int, point_pointer: Any, gradient_pointer: Any) -> float:
    model = load(RegressionData, address)
    parameters = load(Parameters, model.parameters)
    point, gradient = vector_at(point_pointer, model.size), vector_at(gradient_pointer, model.size)
    total = model.constant + constrain(
        model.parameters, point, parameters.gradients if model.finds_effects else gradient
    )
    for k in range(len(model.inputs)):
        linear = load(InputData, model.inputs[k])
        _rotate(model.inputs[k], parameters.values)
        for number in range(len(linear.stages)):
            at = linear.stages[number]
            stage = load(StageData, at)
            size, num_levels = len(stage.scale), len(stage.shift) // len(stage.scale)
            if stage.coordinate >= 0:
                noise = matrix_at(point[stage.coordinate :], size, num_levels)
                total += place(at, noise, stage.effects)
                if model.finds_effects:
                    for i in range(size):
                        assign(noise[i], 1.0, stage.effects[i])
            elif model.finds_effects:
                uniform_to_normal(vector_at(gradient_pointer, len(stage.shift) + len(stage.shift) % 2))
                noise = matrix_at(gradient, size, num_levels)
                place(at, noise, noise)
    if model.finds_effects:
        return 0.0

    if model.quadratic:
        total += quadratic_log_likelihood(model.quadratic, model.inputs[0], model.parameters)
    else:
        total += row_log_likelihood(model.rows)

    for k in range(len(model.inputs)):
        stages = load(InputData, model.inputs[k]).stages
        for number in range(len(stages) - 1, -1, -1):
            total += backward(stages[number], point, gradient)
        _rotate_back(model.inputs[k], parameters.gradients)
    finish_gradient(model.parameters, gradient)
    return total


@compiled
def _rotate(address: int, parameters: Vector) -> None:
    """Find γ, and clear the gradients."""
    own = load(InputData, address)
    fill(own.gradients, 0.0)
    for k in range(len(own.rotation)):
        total = 0.0
        for j in range(len(own.columns)):
            total += own.rotation[k, j] * (parameters[own.columns[j]] - own.origin[j])
        own.effects[k] = total


@compiled
def _rotate_back(address: int, gradients: Vector) -> None:
    own = load(InputData, address)
    for k in range(len(own.rotation)):
        for j in range(len(own.columns)):
            gradients[own.columns[j]] += own.rotation[k, j] * own.gradients[k]


@cache
def regression_density() -> Any:
    return c_function(_regression_density, SIGNATURE)
