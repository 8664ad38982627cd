"""The log-likelihood and its slopes: row by row, or from cross-products where it is exactly quadratic."""

import math
from typing import NamedTuple

from torchbayes.densities.kernels.matrices import SplitMatrix, subtract_matrix_product
from torchbayes.densities.kernels.parameters import Parameters
from torchbayes.densities.kernels.stage import StageData
from torchbayes.densities.row_kernel import BLOCK
from torchbayes.numerics.native import Matrix, Vector, Words, call, compiled, load
from torchbayes.numerics.vectors import add, assign, dot


class InputData(NamedTuple):
    """See `structure.inputs.Input`."""

    columns: Words
    origin: Vector
    rotation: Matrix
    basis: Matrix
    offset: Vector
    is_logarithm: int
    floor: float
    stages: Words
    # Workspace: γ and then each stage's u, and the slopes of the log density by them.
    effects: Vector
    slopes: Vector


class Rows(NamedTuple):
    kernel: int  # From `row_kernel`, for the rows before `num_observed`,
    censored_kernel: int  # and for the rest.
    num_observed: int
    y: Vector
    known: Vector
    weights: Vector
    censoring: Vector
    upper: Vector
    # Workspace: (input, BLOCK).
    values: Matrix
    slopes: Matrix


class Quadratic(NamedTuple):
    """Σ w (t - D g)² = squares - 2 g' projection + g' gram g, where g is γ and the effects that are sampled."""

    gram: SplitMatrix
    projection: Vector
    squares: float
    total_weight: float
    sigma: int  # Its position in θ, or -1 where the standard errors are known.


@compiled
def quadratic_log_likelihood(address: int, input_address: int, parameters_address: int) -> float:
    own, linear = load(Quadratic, address), load(InputData, input_address)
    parameters = load(Parameters, parameters_address)
    sigma = parameters.values[own.sigma] if own.sigma >= 0 else 1.0
    kappa, slopes = 1 / (sigma * sigma), linear.slopes[: len(own.projection)]
    assign(slopes, 1.0, own.projection)
    subtract_matrix_product(slopes, own.gram, linear.effects)
    squares = own.squares - dot(own.projection, linear.effects) - dot(slopes, linear.effects)
    assign(slopes, kappa, slopes)
    if own.sigma >= 0:
        parameters.slopes[own.sigma] += (kappa * squares - own.total_weight) / sigma
    return -own.total_weight * math.log(sigma) - 0.5 * kappa * squares


@compiled
def row_log_likelihood(address: int, inputs: Words) -> float:
    """In blocks that stay in the cache between the way forward and the way back."""
    own = load(Rows, address)
    total, start = 0.0, 0
    while start < len(own.y):
        is_censored = start >= own.num_observed
        count = min(BLOCK, (len(own.y) if is_censored else own.num_observed) - start)
        for k in range(len(inputs)):
            _gather(inputs[k], start, own.values[k, :count])
        total += call(
            own.censored_kernel if is_censored else own.kernel,
            (
                count,
                own.y[start:],
                own.known[start:],
                own.weights[start:],
                own.censoring[start:],
                own.upper[start:],
                own.values,
                own.slopes,
            ),
        )
        for k in range(len(inputs)):
            _scatter(inputs[k], start, own.values[k, :count], own.slopes[k, :count])
        start += count
    return total


@compiled
def _gather(address: int, start: int, values: Vector) -> None:
    own = load(InputData, address)
    assign(values, 1.0, own.offset[start:])
    for k in range(len(own.basis)):
        add(values, own.effects[k], own.basis[k, start:])
    for number in range(len(own.stages)):
        stage = load(StageData, own.stages[number])
        index = stage.row_levels[start:]
        for k in range(len(stage.matrix)):
            effects, column = stage.effects[k], stage.matrix[k, start:]
            for i in range(len(values)):
                values[i] += effects[index[i]] * column[i]
    if own.is_logarithm:
        for i in range(len(values)):
            values[i] = own.floor + math.exp(values[i])


@compiled
def _scatter(address: int, start: int, values: Vector, slopes: Vector) -> None:
    own = load(InputData, address)
    if own.is_logarithm:
        for i in range(len(slopes)):
            slopes[i] *= values[i] - own.floor
    for k in range(len(own.basis)):
        own.slopes[k] += dot(slopes, own.basis[k, start:])
    for number in range(len(own.stages)):
        stage = load(StageData, own.stages[number])
        index = stage.row_levels[start:]
        for k in range(len(stage.matrix)):
            effect_slopes, column = stage.slopes[k], stage.matrix[k, start:]
            for i in range(len(slopes)):
                effect_slopes[index[i]] += slopes[i] * column[i]
