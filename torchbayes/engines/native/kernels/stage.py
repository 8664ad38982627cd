"""One stage of q(u | θ), and its gradient. For each level, with Λ = diag(sd) × the correlations' factor:

    L L' = M = I + κ Λ' A Λ,   w = L⁻¹ κ Λ' b
    standardised:    y = w + ε,  v = L⁻ᵀ y,  u = Λ v,   log density += -|v|²/2 - log |L|
    integrated out:                                     log density += +|w|²/2 - log |L|

Writing x̄ for the derivative of the log density by x, the way back is

    standardised:    v̄ = Λ' ū - v,   ε̄ = ȳ = L⁻¹ v̄,   s̄ = L⁻ᵀ ȳ
    integrated out:  y = w,   ȳ = w / 2,   s̄ = L⁻ᵀ w
    P[i, k] = P[k, i] = -(y[i] ȳ[k] + ȳ[i] w[k] + δ[i, k]) / 2 for i ≥ k,   M̄ = L⁻ᵀ P L⁻¹
    Λ̄ = ū v' + κ b s̄' + 2 κ A Λ M̄,   b̄ = κ Λ s̄

Where the effects have a prior mean m from an earlier formula's, b - A m takes the place of b, u = m + Λ v, and
m̄ = ū - A b̄. Later formulas' coefficients come first (see `coordinates.outlook`). They have no ε, no u, and no part in
the log density, and so no v̄ and no δ.

Where a level has a weight k (see `coordinates.level_weights`), k A and k b take the place of A and b. Both M - I and
L w are then in proportion to k, so the derivative by log k is -(ε' ȳ + tr δ) / 2 - tr M̄.

P comes from the derivative of a Cholesky factor (Murray 2016, arXiv 1602.07527). Levels are the last
dimension of every array, so each scalar step of this small algebra is one vectorised loop. They are taken
in tiles, so that the many arrays of those steps stay in the cache.
"""

import math
from typing import Any, NamedTuple

from numba.core import cgutils

from torchbayes.engines.native.kernels import matrices
from torchbayes.engines.native.kernels.level_weights import WeightsData, find_weights, return_weight_gradients
from torchbayes.engines.native.kernels.matrices import DenseColumns, SparseColumns
from torchbayes.engines.native.kernels.scale import (
    find_kappa,
    read_scale,
    return_kappa_gradient,
    return_scale_gradient,
    row_length,
)
from torchbayes.engines.native.kernels.tape import Tape
from torchbayes.numerics import elementary
from torchbayes.numerics.lanes import DOUBLE, WIDTH, Lanes, Total, strides
from torchbayes.numerics.native import Cube, Matrix, Vector, WordMatrix, Words, compiled, emitted, load, matrix_at
from torchbayes.numerics.special import log_gamma_ratio
from torchbayes.numerics.vectors import add, assign, dot, fill, multiply, subtract_product

# A lane multiplies 16 reciprocal pivots before it takes a logarithm. They would have to be under 1e-19 to underflow.
_PIVOTS_PER_LOG = 16 * WIDTH


class StageData(NamedTuple):
    tape: int  # The address of the `Tape`.
    scale_factor: int  # And of the `ScaleFactor`.
    sigma: int  # Its slot if κ = 1/σ², or -1 if κ = 1.
    df: int  # Its slot if v has a Student prior, or else -1.
    num_later: int  # Of its coefficients, those of later formulas.
    coordinate: int  # Where ε starts in the point, or -1 if the stage is integrated out.
    shift: Vector  # By tile, then coefficient, then level, as are the rows of the coupling and the score.
    coupling: SparseColumns  # Its dense columns are in the tiles.
    tiles: Words  # The address of each `Tile`.
    level_weights: int  # The address of their `WeightsData`, or 0 if there are none.
    # Workspace. All the linear predictors' γ and sampled u, with their gradients; and this stage's part of
    # each, which is empty if it is integrated out.
    all_effects: Vector
    all_gradients: Vector
    effects: Matrix
    gradients: Matrix
    score: Vector  # b, and later b̄.
    scale: Matrix  # The `ScaleFactor`'s Λ and its gradient.
    scale_gradient: Matrix
    # Under (1 | p | g): the slots of its loadings on the earlier formulas' v; and all those formulas' v and v̄.
    earlier: WordMatrix
    standards: Matrix
    standard_gradients: Matrix


class Tile(NamedTuple):
    start: int  # Its first level.
    unweighted: Cube  # A
    coupling: DenseColumns
    repeats: Vector  # How many more times the log |L| of each of its first levels counts.
    # Workspace.
    precision: Cube  # k A, or A itself if there are no weights.
    flat_score: Vector  # Its part of the stage's,
    score: Matrix  # and the same memory by coefficient.
    weighted: Cube  # The transpose of A Λ.
    factor: Cube  # L, with reciprocals on its diagonal.
    w: Matrix
    y: Matrix
    v: Matrix
    inner_gradient: Cube  # P, then M̄.
    y_gradient: Matrix
    s_gradient: Matrix
    pull: Matrix  # (2, level): minus the gradient of a Student prior by v, over v; and its gradient by df.
    prior_mean: Matrix  # m, and later m̄.


@compiled
def place(address: int, noise: Matrix, effects: Matrix) -> float:
    """Find the effects from ε, which they may overwrite. Returns -|v|²/2 - log |L|."""
    tiles, total = load(StageData, address).tiles, 0.0
    _prepare(address)
    for number in range(len(tiles)):
        total += _condition(address, tiles[number])
        total += _place(address, tiles[number], noise, effects)
    return total


@compiled
def integrate(address: int) -> float:
    """|w|²/2 - log |L|, for a stage that is integrated out, where no gradient is wanted."""
    tiles, total = load(StageData, address).tiles, 0.0
    _prepare(address)
    for number in range(len(tiles)):
        total += _integrate(address, tiles[number])
    return total


@compiled
def backward(address: int, point: Vector, gradient: Vector) -> float:
    """Carry ū back to ε, θ, and the gradients of γ and the earlier stages.

    A stage that is integrated out has no ū to wait for, so each tile goes forward here too, and back while it
    is in the cache. Returns |w|²/2 - log |L| for such a stage, and otherwise zero.
    """
    own = load(StageData, address)
    is_integrated, total, log_kappa_gradient = own.coordinate < 0, 0.0, 0.0
    if is_integrated:
        _prepare(address)
    for i in range(len(own.scale)):
        fill(own.scale_gradient[i], 0.0)
    for number in range(len(own.tiles)):
        tile = own.tiles[number]
        if is_integrated:
            total += _integrate(address, tile)
            _start_back_from_integral(tile)
        else:
            if len(own.tiles) > 1:
                # Tiles share their scratch memory: this is quicker than fetching a copy from outside the cache.
                _factorise(address, tile)
                _standardise(tile, matrix_at(point[own.coordinate :], len(own.gradients), own.gradients.shape[1]))
            _start_back_from_effects(address, tile, gradient)
        log_kappa_gradient += _finish_back(address, tile)
        _back_to_earlier(address, tile)
        _back_through_coupling(address, tile)
    if own.level_weights:
        return_weight_gradients(own.level_weights, own.all_gradients)
    matrices.subtract_transposed_sparse_product(own.all_gradients, own.coupling, own.score)
    return_kappa_gradient(own.tape, own.sigma, log_kappa_gradient)
    return_scale_gradient(own.scale_factor)
    return total


@compiled
def _prepare(address: int) -> None:
    """Find Λ, k, and the part of b that is not found by tile."""
    own = load(StageData, address)
    if own.level_weights:
        find_weights(own.level_weights, own.all_effects)
    read_scale(own.scale_factor)
    assign(own.score, 1.0, own.shift)
    matrices.subtract_sparse_product(own.score, own.coupling, own.all_effects)


@compiled
def _condition(stage_address: int, address: int) -> float:
    """Find b, L and w. Returns -log |L|."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    matrices.subtract_dense_product(own.flat_score, own.coupling, stage.all_effects)
    for i in range(len(own.w) if stage.level_weights else 0):
        weights = load(WeightsData, stage.level_weights).weights[own.start :]
        multiply(own.score[i], weights)
        for a in range(len(own.w)):
            assign(own.precision[i, a], 1.0, own.unweighted[i, a])
            multiply(own.precision[i, a], weights)
    _subtract_prior_mean(stage_address, address)
    return _factorise(stage_address, address)


@compiled
def _subtract_prior_mean(stage_address: int, address: int) -> None:
    stage, own = load(StageData, stage_address), load(Tile, address)
    for i in range(len(own.w) if stage.earlier.size else 0):
        fill(own.prior_mean[i], 0.0)
        for k in range(stage.earlier.shape[1]):
            add(own.prior_mean[i], load(Tape, stage.tape).values[stage.earlier[i, k]], stage.standards[k, own.start :])
        for a in range(len(own.w)):
            subtract_product(own.score[a], own.precision[a, i], own.prior_mean[i])


@compiled
def _back_to_earlier(stage_address: int, address: int) -> None:
    stage, own = load(StageData, stage_address), load(Tile, address)
    tape, (size, count) = load(Tape, stage.tape), own.w.shape
    for i in range(size if stage.earlier.size else 0):
        if i < stage.num_later:
            fill(own.prior_mean[i], 0.0)
        else:
            assign(own.prior_mean[i], 1.0, stage.gradients[i - stage.num_later, own.start :])
        for a in range(size):
            subtract_product(own.prior_mean[i], own.precision[a, i], own.score[a])
        for k in range(stage.earlier.shape[1]):
            tape.gradients[stage.earlier[i, k]] += dot(own.prior_mean[i], stage.standards[k, own.start :])
            add(stage.standard_gradients[k, own.start :][:count], tape.values[stage.earlier[i, k]], own.prior_mean[i])


@compiled
def _back_through_coupling(stage_address: int, address: int) -> None:
    """From b̄ to the gradients by log k, and by the dense columns that b is coupled to."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    if stage.level_weights:
        levels, (size, count) = load(WeightsData, stage.level_weights), own.w.shape
        gradients = levels.gradients[own.start :][:count]
        fill(gradients, -0.5 * (size - stage.num_later))
        for i in range(size):
            y, w, y_gradient, inner_gradient = own.y[i], own.w[i], own.y_gradient[i], own.inner_gradient[i, i]
            for level in range(count):
                gradients[level] -= 0.5 * ((y[level] - w[level]) * y_gradient[level] + inner_gradient[level])
            multiply(own.score[i], levels.weights[own.start :])
    matrices.subtract_transposed_dense_product(stage.all_gradients, own.coupling, own.flat_score)


@compiled
def _factorise(stage_address: int, address: int) -> float:
    """Given b, find L and w. Returns -log |L|."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    size, kappa = len(own.w), find_kappa(stage.tape, stage.sigma)
    for i in range(size):
        _combine(own.w[i], kappa, stage.scale, i, own.score, 0)
        for b in range(size):
            _combine(own.weighted[b, i], 1.0, stage.scale, b, own.precision[i], 0)

    log_determinant = 0.0
    for i in range(size):
        for j in range(i + 1):
            entry = own.factor[i, j]
            _combine(entry, kappa, stage.scale, i, own.weighted[j], 0)
            for k in range(j):
                subtract_product(entry, own.factor[i, k], own.factor[j, k])
            if j < i:
                multiply(entry, own.factor[j, j])
            else:
                for start in range(0, len(entry), _PIVOTS_PER_LOG):
                    of_pivots = _invert_pivots(min(_PIVOTS_PER_LOG, len(entry) - start), entry[start:])
                    log_determinant += of_pivots if i >= stage.num_later else 0.0
                for level in range(len(own.repeats)):
                    log_determinant -= own.repeats[level] * math.log(entry[level])
    _solve(own.factor, own.w)
    return -log_determinant


@compiled
def _standardise(address: int, noise: Matrix) -> None:
    """Find y and v."""
    own = load(Tile, address)
    first = len(own.w) - len(noise)
    for i in range(len(own.w)):
        assign(own.y[i], 1.0, own.w[i])
        if i >= first:
            add(own.y[i], 1.0, noise[i - first, own.start :])
        assign(own.v[i], 1.0, own.y[i])
    _solve_transposed(own.factor, own.v)


@compiled
def _place(stage_address: int, address: int, noise: Matrix, effects: Matrix) -> float:
    """Find y, v and u. Returns v's log prior, but for a normal's constant."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    size, count = own.w.shape
    _standardise(address, noise)
    total = 0.0
    for number, i in enumerate(range(stage.num_later, size)):
        _transform(effects[number, own.start : own.start + count], 1.0, stage.scale[i, : i + 1], own.v)
        total -= 0.5 * dot(own.v[i], own.v[i])
        if stage.earlier.size:
            add(effects[number, own.start : own.start + count], 1.0, own.prior_mean[i])
        if stage.standards.size:
            assign(stage.standards[stage.earlier.shape[1] + number, own.start :][:count], 1.0, own.v[i])
            fill(stage.standard_gradients[stage.earlier.shape[1] + number, own.start :][:count], 0.0)
    return total if stage.df < 0 else _student_prior(stage_address, address)


@compiled
def _student_prior(stage_address: int, address: int) -> float:
    """Also finds the tile's `pull`."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    fill(own.pull[0], 0.0)
    for i in range(len(own.v)):
        subtract_product(own.pull[0], own.v[i], own.v[i])
    df = load(Tape, stage.tape).values[stage.df]
    return _sum_student(own.pull.shape[1], df, float(len(own.v)), own.pull[0], own.pull[1])


@emitted
def _sum_student(builder: Any, count: Any, df: Any, size: Any, squares: Any, by_df: Any) -> Any:
    """`squares` hold -|v|², and are replaced by twice the derivative by that."""
    half_df, half_size = (0.5 * Lanes.repeat(builder, df, WIDTH).as_input(0), 0.5 * Lanes.repeat(builder, size, WIDTH))
    constant, total = log_gamma_ratio(half_df, half_size) - half_size * elementary.log(half_df), Total(half_size)
    with strides(builder, count, WIDTH) as (start, live):
        own = live.load(builder.gep(squares, [start])).as_input(1)
        term = constant - (half_df + half_size) * elementary.log1p(own * (-0.5 / half_df))
        total.add(live.select(term, 0))
        live.store(builder.gep(squares, [start]), 2 * term.derivative(1))
        live.store(builder.gep(by_df, [start]), term.derivative(0))
    return total.read().sum()


@compiled
def _integrate(stage_address: int, address: int) -> float:
    w, total = load(Tile, address).w, _condition(stage_address, address)
    for i in range(len(w)):
        total += 0.5 * dot(w[i], w[i])
    return total


@compiled
def _start_back_from_integral(address: int) -> None:
    """Find ȳ, L' s̄ and 2 M̄."""
    own = load(Tile, address)
    for i in range(len(own.w)):
        assign(own.y_gradient[i], 0.5, own.w[i])
        assign(own.s_gradient[i], 1.0, own.w[i])
    _find_inner_gradient(address, own.w, 0)


@compiled
def _start_back_from_effects(stage_address: int, address: int, gradient: Vector) -> None:
    """Find ε̄ = ȳ, L' s̄ and 2 M̄, and add ū v' to Λ̄."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    (size, count), num_levels = own.w.shape, stage.gradients.shape[1]
    if stage.df >= 0:
        _student_prior(stage_address, address)
        for level in range(count):
            load(Tape, stage.tape).gradients[stage.df] += own.pull[1, level]
    for i in range(stage.num_later):
        fill(own.y_gradient[i], 0.0)
    for number, i in enumerate(range(stage.num_later, size)):
        _combine(own.y_gradient[i], 1.0, stage.scale, i, stage.gradients, own.start)
        if stage.standards.size:
            add(own.y_gradient[i], 1.0, stage.standard_gradients[stage.earlier.shape[1] + number, own.start :])
        if stage.df >= 0:
            subtract_product(own.y_gradient[i], own.pull[0], own.v[i])
        else:
            add(own.y_gradient[i], -1.0, own.v[i])
        for j in range(stage.num_later, i + 1):
            stage.scale_gradient[i, j] += dot(own.v[j], stage.gradients[number, own.start :])
    _solve(own.factor, own.y_gradient)
    for i in range(size):
        assign(own.s_gradient[i], 1.0, own.y_gradient[i])
    for number, i in enumerate(range(stage.num_later, size)):
        assign(gradient[stage.coordinate + number * num_levels + own.start :][:count], 1.0, own.y_gradient[i])
    _find_inner_gradient(address, own.y, stage.num_later)


@compiled
def _finish_back(stage_address: int, address: int) -> float:
    """Find s̄ and b̄, and add to Λ̄. Returns the gradient by log κ."""
    stage, own = load(StageData, stage_address), load(Tile, address)
    size, kappa, log_kappa_gradient = len(own.w), find_kappa(stage.tape, stage.sigma), 0.0
    _solve_transposed(own.factor, own.s_gradient)
    for i in range(size):
        for j in range(row_length(stage.scale_factor, i)):
            through_score, through_inner = kappa * dot(own.score[i], own.s_gradient[j]), 0.0
            for a in range(size):
                through_inner += kappa * dot(own.weighted[a, i], own.inner_gradient[a, j])
            stage.scale_gradient[i, j] += through_score + through_inner
            log_kappa_gradient += (through_score + 0.5 * through_inner) * stage.scale[i, j]
    for i in range(size):
        _transform(own.score[i], kappa, stage.scale[i, : row_length(stage.scale_factor, i)], own.s_gradient)
    return log_kappa_gradient


@compiled
def _find_inner_gradient(address: int, y: Matrix, num_later: int) -> None:
    """2 M̄"""
    own = load(Tile, address)
    size, gradient = len(own.w), own.inner_gradient
    for i in range(size):
        for k in range(i + 1):
            fill(gradient[i, k], -1.0 if i == k >= num_later else 0.0)
            subtract_product(gradient[i, k], y[i], own.y_gradient[k])
            subtract_product(gradient[i, k], own.y_gradient[i], own.w[k])
            if k < i:
                assign(gradient[k, i], 1.0, gradient[i, k])
        add(gradient[i, i, : len(own.repeats)], -1.0, own.repeats)
    for i in range(size):
        _solve_transposed(own.factor, gradient[i])
    for i in range(size):
        for k in range(i):
            below, above = gradient[i, k], gradient[k, i]
            for level in range(len(below)):
                below[level], above[level] = above[level], below[level]
    for i in range(size):
        _solve_transposed(own.factor, gradient[i])


@compiled
def _combine(target: Vector, weight: float, scale: Matrix, column: int, rows: Matrix, start: int) -> None:
    """target = weight × (Λ' rows)[column, start:]. Where there are too few rows, the first are taken to be zero."""
    first = len(scale) - len(rows)
    assign(target, weight * scale[column, column], rows[column - first, start:])
    for i in range(first, len(scale)):
        if i != column and scale[i, column] != 0:
            add(target, weight * scale[i, column], rows[i - first, start:])


@compiled
def _transform(target: Vector, weight: float, scale_row: Vector, rows: Matrix) -> None:
    """target = weight × one row of Λ × rows"""
    assign(target, weight * scale_row[0], rows[0])
    for j in range(1, len(scale_row)):
        add(target, weight * scale_row[j], rows[j])


@emitted
def _invert_pivots(builder: Any, count: Any, entries: Any) -> Any:
    """Replace each x by 1/√(1 + x). Returns Σ log √(1 + x)."""
    one = Lanes.repeat(builder, DOUBLE(1), WIDTH)
    product = cgutils.alloca_once_value(builder, one.value)
    with strides(builder, count, WIDTH) as (start, live):
        at = builder.gep(entries, [start])
        inverse = 1 / elementary.sqrt(1 + live.load(at))
        live.store(at, inverse)
        builder.store((Lanes(builder, builder.load(product)) * inverse).value, product)
    return (-elementary.log(Lanes(builder, builder.load(product)))).sum()


@compiled
def _solve(factor: Cube, rows: Matrix) -> None:
    """rows = L⁻¹ rows"""
    for i in range(len(rows)):
        for j in range(i):
            subtract_product(rows[i], factor[i, j], rows[j])
        multiply(rows[i], factor[i, i])


@compiled
def _solve_transposed(factor: Cube, rows: Matrix) -> None:
    """rows = L⁻ᵀ rows"""
    for i in range(len(rows) - 1, -1, -1):
        for j in range(i + 1, len(rows)):
            subtract_product(rows[i], factor[j, i], rows[j])
        multiply(rows[i], factor[i, i])
