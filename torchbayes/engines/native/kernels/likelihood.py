"""The log-likelihood and its gradients: row by row, or from cross-products where it is exactly quadratic."""

import math
from typing import NamedTuple

from torchbayes.engines.native.kernels.bundles import BLOCK, add_effects, add_gradients
from torchbayes.engines.native.kernels.matrices import (
    DenseColumns,
    SparseColumns,
    subtract_dense_product,
    subtract_sparse_product,
)
from torchbayes.engines.native.kernels.mixing import mix, mix_back
from torchbayes.engines.native.kernels.tape import Tape
from torchbayes.numerics.lanes import WIDTH
from torchbayes.numerics.native import Indices, Matrix, Vector, WordMatrix, Words, call, compiled, inlined, load
from torchbayes.numerics.vectors import add, assign, dot, fill


class InputData(NamedTuple):
    """See `coordinates.inputs.Input`."""

    slots: Words  # Of its weights, on the tape.
    origin: Vector
    rotation: Matrix  # Square: with more weights than rows, its last rows are zero.
    strip_ends: Words
    num_fixed: int  # The length of γ.
    stages: Words
    # Workspace over the weights: δ = weights - origin, the gradients by δ that do not pass through γ, and scratch.
    changes: Vector
    change_gradients: Vector
    rotated: Vector
    # Workspace: γ and then each sampled stage's u, and the gradients of the log density by them.
    effects: Vector
    gradients: Vector


class Rows(NamedTuple):
    """See `native.row_table`."""

    blocks: WordMatrix  # For each: the address of its `row_kernel`, its number of rows, depth, and first slot.
    # (line, BLOCK): each block's varying columns, which are numbered from 0 up, and last the constant columns,
    # which are numbered from -1 down.
    cells: Matrix
    num_varying: int
    response: Words  # The columns that a `row_kernel` reads,
    ones: int  # and one of ones.
    inputs: Words  # The address of each `InputRows`,
    mixings: Words  # and of each `Mixing`.
    recorded: int  # The address of a `Recorded` that takes the place of the row kernels, or 0.


class Recorded(NamedTuple):
    """See `native.recorded_likelihood`."""

    function: int  # Of a density's signature,
    workspace: int  # with this workspace.
    tape: int
    slots: Words  # Of the numbers that end the point.
    # Workspace. Each input's lines for all the blocks lie in them.
    point: Vector
    gradient: Vector


class InputRows(NamedTuple):
    offset: int  # A column,
    columns: Words  # and the dense ones,
    places: Words  # with the place of each one's coefficient,
    centre: Vector  # and what is added to that.
    common: Vector  # See `SplitColumns`. Empty where all columns are dense.
    is_uniform: int  # If so, one vector stands for all the rows.
    terms: Words  # The address of each `TermRows`.
    # Workspace: γ or δ with its gradients, and this input's line of the row kernel's.
    coefficients: Vector
    gradients: Vector
    row_values: Vector
    row_gradients: Vector
    stride: int  # From one block's line to the next, or 0 if all blocks use the same.


class TermRows(NamedTuple):
    columns: Words  # One for each coefficient.
    is_by_slot: int
    levels: Indices  # For each slot, or else for each row.
    # Workspace: those of the `StageData`, or else δ and its gradients.
    effects: Matrix
    gradients: Matrix


class Quadratic(NamedTuple):
    """Σ w (t - D g)² = squares - 2 g' projection + g' gram g, where g is γ and the effects that are sampled."""

    num_orthonormal: int  # The gram matrix is the sum of an identity of this size, and the next two.
    dense_gram: DenseColumns
    sparse_gram: SparseColumns
    projection: Vector
    squares: float
    total_weight: float
    sigma: int  # Its slot, or -1 where the standard errors are known.


@compiled
def quadratic_log_likelihood(address: int, input_address: int, tape_address: int) -> float:
    own, linear = load(Quadratic, address), load(InputData, input_address)
    tape = load(Tape, tape_address)
    sigma = tape.values[own.sigma] if own.sigma >= 0 else 1.0
    kappa, gradients = 1 / (sigma * sigma), linear.gradients
    assign(gradients, 1.0, own.projection)
    add(gradients[: own.num_orthonormal], -1.0, linear.effects)
    subtract_dense_product(gradients, own.dense_gram, linear.effects)
    subtract_sparse_product(gradients, own.sparse_gram, linear.effects)
    squares = own.squares - dot(own.projection, linear.effects) - dot(gradients, linear.effects)
    assign(gradients, kappa, gradients)
    if own.sigma >= 0:
        tape.gradients[own.sigma] += (kappa * squares - own.total_weight) / sigma
    return -own.total_weight * math.log(sigma) - 0.5 * kappa * squares


@compiled
def row_log_likelihood(address: int, finds_gradient: int) -> float:
    """In blocks that stay in the cache between the way forward and the way back."""
    own = load(Rows, address)
    first, total = load(InputRows, own.inputs[0]), 0.0
    for k in range(len(own.mixings)):
        mix(own.mixings[k])
    for block in range(len(own.blocks)):
        for k in range(len(own.inputs)):
            _gather(address, block, own.inputs[k])
        if own.recorded:
            continue
        ahead = own.num_varying if block + 1 < len(own.blocks) else 0
        varying, constant = own.cells[_line(address, block, 0) :], own.cells[len(own.cells) :]
        total += call(
            own.blocks[block, 0],
            (own.blocks[block, 1], ahead, own.response, varying, constant, first.row_values, first.row_gradients),
        )
        for k in range(len(own.inputs) if finds_gradient else 0):
            _scatter(address, block, own.inputs[k])
    if own.recorded:
        total = _run_recorded(own.recorded)
        for block in range(len(own.blocks) if finds_gradient else 0):
            for k in range(len(own.inputs)):
                _scatter(address, block, own.inputs[k])
    for k in range(len(own.mixings) if finds_gradient else 0):
        mix_back(own.mixings[k])
    return total


@inlined
def _run_recorded(address: int) -> float:
    own = load(Recorded, address)
    tape, first = load(Tape, own.tape), len(own.point) - len(own.slots)
    for j in range(len(own.slots)):
        own.point[first + j] = tape.values[own.slots[j]]
    total = call(own.function, (own.workspace, own.point, own.gradient))
    for j in range(len(own.slots)):
        tape.gradients[own.slots[j]] += own.gradient[first + j]
    return total


@inlined
def _line(address: int, block: int, column: int) -> int:
    return column if column < 0 else block * load(Rows, address).num_varying + column


@inlined
def _depth_and_start(address: int, block: int, is_by_slot: int) -> tuple[int, int]:
    """How many rows share each entry of a term's `levels`, and where this block's entries start."""
    blocks = load(Rows, address).blocks
    return (blocks[block, 2], blocks[block, 3]) if is_by_slot else (1, block * BLOCK)


@compiled
def _gather(address: int, block: int, input_address: int) -> None:
    own, rows = load(InputRows, input_address), load(Rows, address)
    count = WIDTH if own.is_uniform else rows.blocks[block, 1]
    values = own.row_values[own.stride * block :][: (count + WIDTH - 1) & -WIDTH]
    assign(values, 1.0, rows.cells[_line(address, block, own.offset)])
    for k in range(len(own.columns)):
        coefficient = own.centre[k] + own.coefficients[own.places[k]]
        add(values, coefficient, rows.cells[_line(address, block, own.columns[k])])
    if len(own.common):
        add(values, dot(own.common, own.coefficients), rows.cells[_line(address, block, rows.ones)])
    for number in range(len(own.terms)):
        term = load(TermRows, own.terms[number])
        depth, start = _depth_and_start(address, block, term.is_by_slot)
        for k in range(len(term.columns)):
            column = rows.cells[_line(address, block, term.columns[k])]
            add_effects(count, depth, values, column, term.effects[k], term.levels[start:])


@compiled
def _scatter(address: int, block: int, input_address: int) -> None:
    own, rows = load(InputRows, input_address), load(Rows, address)
    count = WIDTH if own.is_uniform else rows.blocks[block, 1]
    gradients = own.row_gradients[own.stride * block :][: (count + WIDTH - 1) & -WIDTH]
    fill(gradients[count:], 0.0)
    for k in range(len(own.columns)):
        own.gradients[own.places[k]] += dot(gradients, rows.cells[_line(address, block, own.columns[k])])
    if len(own.common):
        add(own.gradients, dot(gradients, rows.cells[_line(address, block, rows.ones)]), own.common)
    for number in range(len(own.terms)):
        term = load(TermRows, own.terms[number])
        depth, start = _depth_and_start(address, block, term.is_by_slot)
        for k in range(len(term.columns)):
            column = rows.cells[_line(address, block, term.columns[k])]
            add_gradients(count, depth, gradients, column, term.gradients[k], term.levels[start:])
