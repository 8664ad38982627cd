"""One stage of q(u | θ), and its gradient. For each level, with Λ = diag(sd) × the correlations' factor:

    L L' = M = I + κ Λ' A Λ,   w = L⁻¹ κ Λ' b
    standardised:    y = w + ε,  v = L⁻ᵀ y,  u = Λ v,   log density += -|v|²/2 - log |L|
    integrated out:                                     log density += +|w|²/2 - log |L|

Writing x̄ for the derivative of the log density by x, the way back is

    standardised:    v̄ = Λ' ū - v,   ε̄ = ȳ = L⁻¹ v̄,   s̄ = L⁻ᵀ ȳ
    integrated out:  y = w,   ȳ = w / 2,   s̄ = L⁻ᵀ w
    P[i, k] = P[k, i] = -(y[i] ȳ[k] + ȳ[i] w[k] + δ[i, k]) / 2 for i ≥ k,   M̄ = L⁻ᵀ P L⁻¹
    Λ̄ = ū v' + κ b s̄' + 2 κ A Λ M̄,   b̄ = κ Λ s̄

where P comes from the derivative of a Cholesky factor (Murray 2016, arXiv 1602.07527). Levels are the last
dimension of every array, so each scalar step of this small algebra is one vectorised loop.
"""

import math
from typing import NamedTuple

from torchbayes.densities.kernels.matrices import SplitMatrix, subtract_matrix_product, subtract_transposed_product
from torchbayes.densities.kernels.parameters import Parameters
from torchbayes.numerics.native import Cube, Matrix, Vector, Words, compiled, load
from torchbayes.numerics.vectors import add, assign, dot, fill, multiply, subtract_product

# Reciprocal pivots multiplied before one logarithm is taken. They would have to be under 1e-19 to underflow.
_PIVOTS_PER_LOG = 16


class StageData(NamedTuple):
    parameters: int  # The address of the `Parameters`.
    sds: Words  # Positions in θ.
    partials: Words  # (coefficient × coefficient): the position of each partial correlation, or -1.
    sigma: int  # Its position if κ = 1/σ², or -1 if κ = 1.
    coordinate: int  # Where ε starts in the point, or -1 if the stage is integrated out.
    precision: Cube
    shift: Vector
    coupling: SplitMatrix
    # Workspace. The linear predictor's γ and u, end to end, with their slopes; and this stage's part of each.
    all_effects: Vector
    all_slopes: Vector
    effects: Matrix
    slopes: Matrix
    scale: Matrix  # Λ
    scale_slope: Matrix
    remainders: Matrix  # What is left of each row of the correlations' factor, at each column.
    flat_score: Vector  # b, and later b̄,
    score: Matrix  # and the same memory by coefficient.
    weighted: Cube  # The transpose of A Λ.
    factor: Cube  # L, with reciprocals on its diagonal.
    inner_slope: Cube  # P, then M̄.
    w: Matrix
    y: Matrix
    v: Matrix
    y_slope: Matrix
    s_slope: Matrix


@compiled
def condition(address: int) -> float:
    """Find Λ, L and w. Returns -log |L|."""
    own = load(StageData, address)
    size, kappa = len(own.sds), _kappa(address)
    _build_scale(address)
    assign(own.flat_score, 1.0, own.shift)
    subtract_matrix_product(own.flat_score, own.coupling, own.all_effects)
    for i in range(size):
        _combine(own.w[i], kappa, own.scale, i, own.score)
        for b in range(size):
            _combine(own.weighted[b, i], 1.0, own.scale, b, own.precision[i])

    log_determinant = 0.0
    for i in range(size):
        for j in range(i + 1):
            entry = own.factor[i, j]
            _combine(entry, kappa, own.scale, i, own.weighted[j])
            for k in range(j):
                subtract_product(entry, own.factor[i, k], own.factor[j, k])
            if j < i:
                multiply(entry, own.factor[j, j])
            else:
                log_determinant += _invert_pivots(entry)
    _solve(own.factor, own.w)
    return -log_determinant


@compiled
def place(address: int, noise: Vector) -> float:
    """After `condition`, find the effects from ε. Returns -|v|²/2."""
    own = load(StageData, address)
    size, num_levels = own.w.shape
    for i in range(size):
        assign(own.y[i], 1.0, own.w[i])
        add(own.y[i], 1.0, noise[i * num_levels :])
        assign(own.v[i], 1.0, own.y[i])
    _solve_transposed(own.factor, own.v)
    total = 0.0
    for i in range(size):
        _transform(own.effects[i], 1.0, own.scale[i, : i + 1], own.v)
        total -= 0.5 * dot(own.v[i], own.v[i])
    return total


@compiled
def integrate(address: int) -> float:
    """After `condition`, integrate the effects out. Returns |w|²/2."""
    own = load(StageData, address)
    total = 0.0
    for i in range(len(own.w)):
        total += 0.5 * dot(own.w[i], own.w[i])
    return total


@compiled
def backward(address: int, gradient: Vector) -> None:
    """Carry ū back to ε, θ, and the slopes of γ and the earlier stages."""
    own = load(StageData, address)
    size, num_levels = own.w.shape
    kappa, is_integrated = _kappa(address), own.coordinate < 0
    y = own.w if is_integrated else own.y
    for i in range(size):
        if is_integrated:
            assign(own.y_slope[i], 0.5, own.w[i])
        else:
            _combine(own.y_slope[i], 1.0, own.scale, i, own.slopes)
            add(own.y_slope[i], -1.0, own.v[i])
    if not is_integrated:
        _solve(own.factor, own.y_slope)
    for i in range(size):
        assign(own.s_slope[i], 2.0 if is_integrated else 1.0, own.y_slope[i])
        if not is_integrated:
            assign(gradient[own.coordinate + i * num_levels :][:num_levels], 1.0, own.y_slope[i])
    _solve_transposed(own.factor, own.s_slope)
    _find_inner_slope(address, y)

    log_kappa_slope = 0.0
    for i in range(size):
        for j in range(i + 1):
            through_score, through_inner = kappa * dot(own.score[i], own.s_slope[j]), 0.0
            for a in range(size):
                through_inner += kappa * dot(own.weighted[a, i], own.inner_slope[a, j])
            direct = 0.0 if is_integrated else dot(own.slopes[i], own.v[j])
            own.scale_slope[i, j] = direct + through_score + through_inner
            log_kappa_slope += (through_score + 0.5 * through_inner) * own.scale[i, j]
    for i in range(size):
        _transform(own.score[i], kappa, own.scale[i, : i + 1], own.s_slope)
    subtract_transposed_product(own.all_slopes, own.coupling, own.flat_score)

    parameters = load(Parameters, own.parameters)
    if own.sigma >= 0:
        parameters.slopes[own.sigma] -= 2 * log_kappa_slope / parameters.values[own.sigma]
    _scale_backward(address, gradient)


@compiled
def _find_inner_slope(address: int, y: Matrix) -> None:
    """2 M̄"""
    own = load(StageData, address)
    size, slope = len(own.sds), own.inner_slope
    for i in range(size):
        for k in range(i + 1):
            fill(slope[i, k], -1.0 if i == k else 0.0)
            subtract_product(slope[i, k], y[i], own.y_slope[k])
            subtract_product(slope[i, k], own.y_slope[i], own.w[k])
            if k < i:
                assign(slope[k, i], 1.0, slope[i, k])
    for i in range(size):
        _solve_transposed(own.factor, slope[i])
    for i in range(size):
        for k in range(i):
            below, above = slope[i, k], slope[k, i]
            for level in range(len(below)):
                below[level], above[level] = above[level], below[level]
    for i in range(size):
        _solve_transposed(own.factor, slope[i])


@compiled
def _kappa(address: int) -> float:
    own = load(StageData, address)
    if own.sigma < 0:
        return 1.0
    sigma = load(Parameters, own.parameters).values[own.sigma]
    return 1 / (sigma * sigma)


@compiled
def _build_scale(address: int) -> None:
    """Λ[i, j] = sd[i] z[i, j] ∏ √(1 - z[i, k]²) over k < j, from the partial correlations z, with z[i, i] = 1."""
    own = load(StageData, address)
    parameters, size = load(Parameters, own.parameters), len(own.sds)
    for i in range(size):
        remainder = parameters.values[own.sds[i]]
        for j in range(i):
            at = own.partials[i * size + j]
            own.remainders[i, j], own.scale[i, j] = remainder, 0.0
            if at >= 0:
                own.scale[i, j] = parameters.values[at] * remainder
                remainder *= math.sqrt(parameters.derivatives[at])
        own.scale[i, i] = remainder


@compiled
def _scale_backward(address: int, gradient: Vector) -> None:
    own = load(StageData, address)
    parameters, size = load(Parameters, own.parameters), len(own.sds)
    for i in range(size):
        later = own.scale_slope[i, i] * own.scale[i, i]
        for j in range(i - 1, -1, -1):
            at = own.partials[i * size + j]
            if at >= 0:
                parameters.slopes[at] += own.scale_slope[i, j] * own.remainders[i, j]
                gradient[at] -= parameters.values[at] * later
                later += own.scale_slope[i, j] * own.scale[i, j]
        parameters.slopes[own.sds[i]] += later / parameters.values[own.sds[i]]


@compiled
def _combine(target: Vector, weight: float, scale: Matrix, column: int, rows: Matrix) -> None:
    """target = weight × (Λ' rows)[column]"""
    assign(target, weight * scale[column, column], rows[column])
    for i in range(column + 1, len(scale)):
        add(target, weight * scale[i, column], rows[i])


@compiled
def _transform(target: Vector, weight: float, scale_row: Vector, rows: Matrix) -> None:
    """target = weight × one row of Λ × rows"""
    assign(target, weight * scale_row[0], rows[0])
    for j in range(1, len(scale_row)):
        add(target, weight * scale_row[j], rows[j])


@compiled
def _invert_pivots(entries: Vector) -> float:
    """Replace each x by 1/√(1 + x). Returns Σ log √(1 + x)."""
    for level in range(len(entries)):
        entries[level] = 1 / math.sqrt(1 + entries[level])
    total = 0.0
    for start in range(0, len(entries), _PIVOTS_PER_LOG):
        some, product = entries[start : start + _PIVOTS_PER_LOG], 1.0
        for level in range(len(some)):
            product *= some[level]
        total -= math.log(product)
    return total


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
