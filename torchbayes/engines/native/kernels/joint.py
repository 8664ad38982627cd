"""The joint blocks of `coordinates.joint`, as a C function around the regression's own. With K = L⁻¹ and Ω = Λ⁻¹:

    w = K (κ b + q),   y = w + ε,   g = K' y,   v = Ω u,   log density += log |K| + Σ over levels of log |Ω|

K is built row by row, by bordering, and L is never kept. Rounding in K therefore cannot part the map from its
Jacobian. The way back is that of a stage, with x̄ for the derivative of the log density by x:

    ε̄ = ȳ = K ḡ,   P[i, k] = P[k, i] = -(y[i] ȳ[k] + ȳ[i] w[k] + δ[i, k]) / 2 for i ≥ k,   Q̄ = K' P K

Q lies in a narrow band, and running sums down K give that band of Q̄ in one pass. The gradient by κ needs no more of it,
since tr(Q̄ κ S) = tr P - tr(Q̄ Q).
"""

import math
from functools import cache
from typing import Any, NamedTuple

from numba.core import cgutils

from torchbayes.engines.native.density import SIGNATURE
from torchbayes.engines.native.kernels.dense_strips import border_strip
from torchbayes.engines.native.kernels.scale import (
    ScaleFactor,
    find_kappa,
    read_scale,
    return_kappa_gradient,
    return_scale_gradient,
)
from torchbayes.engines.native.kernels.tape import Tape, run_backward, run_forward
from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total
from torchbayes.numerics.native import (
    Cube,
    Matrix,
    Vector,
    Words,
    c_function,
    call,
    compiled,
    emitted,
    inlined,
    load,
    vector_at,
)
from torchbayes.numerics.vectors import add, assign, dot, fill

_WORTH_A_STRIP = 24


class Joint(NamedTuple):
    density: int  # The regression's C function,
    model: int  # and the address of its `RegressionData`.
    tape: int  # A `Tape` of this struct's own.
    blocks: Words
    # Workspace.
    inner_point: Vector


class Block(NamedTuple):
    tape: int
    sigma: int  # Its slot if κ = 1/σ², or -1 if κ = 1.
    terms: Words
    # Row i of a triangle has entries in the columns from firsts[i] to i. Zeros pad it to whole vectors, from the column
    # lefts[i] on, and it lies between starts[i] and starts[i + 1]. Vectors over the rows are padded likewise.
    firsts: Words
    lefts: Words
    starts: Words
    first_dense: int  # From this row on, which starts a strip of `WIDTH` rows, all have a left of 0.
    gram: Vector
    shift: Vector
    coordinates: Words  # Of each row's ε, or -1 if it has none.
    given: Words  # Slots.
    given_centre: Vector
    coupling: Matrix  # (given, row)
    sds: Words  # The slots of those of the scaled weights, whose rows come just before
    centre: Vector  # the coefficients', which are the last.
    basis: Matrix
    prior_gradient: Vector  # q, for every row.
    # Workspace. A band's [d, i] is the entry [i + d, i]. That of Q starts with the coefficients' part in place.
    band: Matrix
    band_gradient: Matrix
    inverse: Vector  # K
    score: Vector  # κ b
    w: Vector
    y: Vector
    g: Vector  # And later ḡ.
    y_gradient: Vector
    scratch: Matrix  # (3, row)
    strip: Cube  # See `dense_strips`.


class Term(NamedTuple):
    scale: int  # The address of its `ScaleFactor`.
    rows: Words
    coordinate: int
    # Workspace.
    inverse: Matrix  # Ω
    inverse_gradient: Matrix


def _joint_density(address: int, point_pointer: Any, gradient_pointer: Any) -> float:
    own = load(Joint, address)
    point, gradient = vector_at(point_pointer, len(own.inner_point)), vector_at(gradient_pointer, len(own.inner_point))
    total = _place_blocks(address, point, own.inner_point) + call(own.density, (own.model, own.inner_point, gradient))
    for number in range(len(own.blocks)):
        _backward(own.blocks[number], gradient)
    run_backward(own.tape)
    tape = load(Tape, own.tape)
    add(gradient[: tape.num_inputs], 1.0, tape.gradients[1:])
    return total


def _joint_map(address: int, point_pointer: Any, inner_pointer: Any) -> float:
    size = len(load(Joint, address).inner_point)
    return _place_blocks(address, vector_at(point_pointer, size), vector_at(inner_pointer, size))


@compiled
def _place_blocks(address: int, point: Vector, inner_point: Vector) -> float:
    """Returns the log Jacobian, but for the constant of the coefficients' basis."""
    own, total = load(Joint, address), 0.0
    run_forward(own.tape, point)
    assign(inner_point, 1.0, point)
    for number in range(len(own.blocks)):
        terms = load(Block, own.blocks[number]).terms
        for term in range(len(terms)):
            _set_precision(own.blocks[number], terms[term])
        _set_scaled_precision(own.blocks[number])
        _factorise(own.blocks[number])
        total += _place(own.blocks[number], inner_point)
        for term in range(len(terms)):
            total += _standardise(own.blocks[number], terms[term], inner_point)
    return total


@compiled
def _set_precision(block_address: int, address: int) -> None:
    """Find Ω, and put Ω' Ω into Q for each level."""
    own, band = load(Term, address), load(Block, block_address).band
    read_scale(own.scale)
    scale, inverse, size = load(ScaleFactor, own.scale).scale, own.inverse, len(own.inverse)
    for i in range(size):
        fill(inverse[i], 0.0)
        inverse[i, i] = 1 / scale[i, i]
        for k in range(i):
            add(inverse[i], -scale[i, k] / scale[i, i], inverse[k])
    for i in range(size):
        for j in range(i + 1):
            entry = 0.0
            for k in range(i, size):
                entry += inverse[k, i] * inverse[k, j]
            for level in range(len(own.rows)):
                band[i - j, own.rows[level] + j] = entry


@inlined
def _first_scaled(address: int) -> int:
    own = load(Block, address)
    return len(own.firsts) - len(own.centre) - len(own.sds)


@compiled
def _set_scaled_precision(address: int) -> None:
    own, first = load(Block, address), _first_scaled(address)
    for k in range(len(own.sds)):
        own.band[0, first + k] = load(Tape, own.tape).values[own.sds[k]] ** -2


@compiled
def _factorise(address: int) -> None:
    """With h the next row of κ S + Q, that of L is l = K h, and that of K is (-l' K, 1) / √(h[i] - l' l)."""
    own = load(Block, address)
    entries, sums = own.scratch[0], own.scratch[1]
    for i in range(len(own.firsts)):
        row, left, top, lane = own.inverse[own.starts[i] : own.starts[i + 1]], own.lefts[i], i & -WIDTH, i % WIDTH
        # The rows of K from `first_dense` to `top` are taken for a whole strip of new rows at once.
        is_by_strip = top - own.first_dense >= _WORTH_A_STRIP
        if is_by_strip and not lane:
            for other in range(min(WIDTH, len(own.firsts) - top)):
                _read_row(address, top + other, entries)
                for j in range(top):
                    own.strip[0, j, other] = entries[j]
            border_strip(own.first_dense, top, own.starts, own.inverse, own.strip[0], own.strip[1])
        _read_row(address, i, entries)
        fill(sums[left : left + len(row)], 0.0)
        squares, first = 0.0, own.firsts[i]
        if is_by_strip:
            for j in range(top):
                sums[j] = own.strip[1, j, lane]
            squares = own.strip[1, top, lane]
            squares += _border(first, own.first_dense, own.starts, own.lefts, own.inverse, entries, sums)
            first = top
        squares += _border(first, i, own.starts, own.lefts, own.inverse, entries, sums)
        sums[i] = -1.0
        assign(row, -1 / math.sqrt(entries[i] - squares), sums[left:])


@inlined
def _read_row(address: int, i: int, entries: Vector) -> None:
    """Of κ S + Q."""
    own = load(Block, address)
    gram = own.gram[own.starts[i] : own.starts[i + 1]]
    assign(entries[own.lefts[i] : own.lefts[i] + len(gram)], find_kappa(own.tape, own.sigma), gram)
    for distance in range(min(len(own.band), i + 1 - own.firsts[i])):
        entries[i - distance] += own.band[distance, i - distance]


@emitted
def _border(builder: Any, first: Any, end: Any, starts: Any, lefts: Any, inverse: Any, entries: Any, sums: Any) -> Any:
    """Over these rows of K: l = K entries, and sums += l' K. Returns l' l."""
    zero = Lanes.repeat(builder, DOUBLE(0), WIDTH)
    squares = Total(zero)
    with cgutils.for_range_slice(builder, first, end, WORD(1)) as (row, _):
        start, left = (builder.load(builder.gep(each, [row])) for each in (starts, lefts))
        length = builder.sub(builder.load(builder.gep(starts, [builder.add(row, WORD(1))])), start)
        own, entry, total = builder.gep(inverse, [start]), builder.gep(entries, [left]), builder.gep(sums, [left])
        product = Total(zero)
        with cgutils.for_range_slice(builder, WORD(0), length, WORD(WIDTH)) as (at, _):
            product.add(Lanes.at(builder, own, at) * Lanes.at(builder, entry, at))
        lower = Lanes.repeat(builder, product.read().sum(), WIDTH)
        squares.add(lower * lower)
        with cgutils.for_range_slice(builder, WORD(0), length, WORD(WIDTH)) as (at, _):
            (Lanes.at(builder, total, at) + lower * Lanes.at(builder, own, at)).write(total, at)
    return squares.read().lane(0)


@compiled
def _multiply(address: int, vector: Vector, product: Vector) -> None:
    """product = K vector"""
    own = load(Block, address)
    for i in range(len(own.firsts)):
        product[i] = dot(own.inverse[own.starts[i] : own.starts[i + 1]], vector[own.lefts[i] :])


@compiled
def _place(address: int, point: Vector) -> float:
    """Find g from the point's ε, and put z and the coefficients there. Returns log |K| over the ε, less Σ log sd."""
    own, total = load(Block, address), 0.0
    values, kappa = load(Tape, own.tape).values, find_kappa(own.tape, own.sigma)
    assign(own.score, kappa, own.shift)
    for k in range(len(own.given)):
        add(own.score, -kappa * (values[own.given[k]] - own.given_centre[k]), own.coupling[k])
    assign(own.y, 1.0, own.score)
    add(own.y, 1.0, own.prior_gradient)
    _multiply(address, own.y, own.w)
    fill(own.g, 0.0)
    for i in range(len(own.firsts)):
        row, left = own.inverse[own.starts[i] : own.starts[i + 1]], own.lefts[i]
        own.y[i] = own.w[i]
        if own.coordinates[i] >= 0:
            own.y[i] += point[own.coordinates[i]]
            total += math.log(row[i - left])
        add(own.g[left : left + len(row)], own.y[i], row)
    first = _first_scaled(address)
    for k in range(len(own.sds)):
        point[own.coordinates[first + k]] = own.g[first + k] / values[own.sds[k]]
        total -= math.log(values[own.sds[k]])
    first += len(own.sds)
    for k in range(len(own.centre)):
        point[own.coordinates[first + k]] = own.centre[k] + dot(own.basis[k], own.g[first:])
    return total


@compiled
def _standardise(block_address: int, address: int, point: Vector) -> float:
    """Put a term's v into the point. Returns its log |dv/du|."""
    own, g, total = load(Term, address), load(Block, block_address).g, 0.0
    count = len(own.rows)
    for i in range(len(own.inverse) if own.coordinate >= 0 else 0):
        total += count * math.log(own.inverse[i, i])
        for level in range(count):
            point[own.coordinate + i * count + level] = dot(own.inverse[i, : i + 1], g[own.rows[level] :])
    return total


@compiled
def _backward(address: int, gradient: Vector) -> None:
    """Turn the gradient by the coefficients, z and v into ε̄, and add to the gradients of θ."""
    own = load(Block, address)
    for term in range(len(own.terms)):
        _back_to_effects(address, own.terms[term], gradient)
    tape, scaled = load(Tape, own.tape), _first_scaled(address)
    for k in range(len(own.sds)):
        sd, standard_gradient = tape.values[own.sds[k]], gradient[own.coordinates[scaled + k]]
        tape.gradients[own.sds[k]] -= (standard_gradient * own.g[scaled + k] / sd + 1) / sd
        own.g[scaled + k] = standard_gradient / sd
    first = scaled + len(own.sds)
    fill(own.g[first:], 0.0)
    for k in range(len(own.centre)):
        add(own.g[first : len(own.firsts)], gradient[own.coordinates[first + k]], own.basis[k])
    _multiply(address, own.g, own.y_gradient)
    for i in range(len(own.firsts)):
        if own.coordinates[i] >= 0:
            gradient[own.coordinates[i]] = own.y_gradient[i]

    log_kappa_gradient = _find_band_gradient(address)
    score_gradient, kappa = own.scratch[0], find_kappa(own.tape, own.sigma)
    for k in range(len(own.given)):
        tape.gradients[own.given[k]] -= kappa * dot(own.coupling[k], score_gradient)
    for k in range(len(own.sds)):
        precision_gradient = own.band[0, scaled + k] * own.band_gradient[0, scaled + k]
        tape.gradients[own.sds[k]] -= 2 * precision_gradient / tape.values[own.sds[k]]
    for distance in range(len(own.band)):
        log_kappa_gradient -= (2 if distance else 1) * dot(own.band[distance], own.band_gradient[distance])
    return_kappa_gradient(own.tape, own.sigma, log_kappa_gradient + dot(own.score, score_gradient))
    for term in range(len(own.terms)):
        _back_to_scale(address, own.terms[term])


@compiled
def _back_to_effects(block_address: int, address: int, gradient: Vector) -> None:
    """Start Ω̄ with v̄ u' and the gradient of log |Ω|, and replace u by ū = Ω' v̄."""
    own, g = load(Term, address), load(Block, block_address).g
    size, count, is_member = len(own.inverse), len(own.rows), own.coordinate >= 0
    for i in range(size):
        fill(own.inverse_gradient[i], 0.0)
        own.inverse_gradient[i, i] = is_member * count / own.inverse[i, i]
    for level in range(count):
        for j in range(size):
            at, total = own.rows[level] + j, 0.0
            for i in range(j, size if is_member else 0):
                standard_gradient = gradient[own.coordinate + i * count + level]
                own.inverse_gradient[i, j] += standard_gradient * g[at]
                total += standard_gradient * own.inverse[i, j]
            g[at] = total


@compiled
def _find_band_gradient(address: int) -> float:
    """Q̄'s band. Returns tr P, and leaves K' ȳ in the first row of the scratch.

    Q̄ = -Σ (k t' + t k') / 2 over the rows k of K, where t = y[i] Σ ȳ k + ȳ[i] Σ w k + δ k / 2, and those sums run
    over the earlier rows and half of this one.
    """
    own, trace = load(Block, address), 0.0
    fill(own.scratch[0], 0.0)
    fill(own.scratch[1], 0.0)
    for distance in range(len(own.band)):
        fill(own.band_gradient[distance], 0.0)
    for i in range(len(own.firsts)):
        row, left = own.inverse[own.starts[i] : own.starts[i + 1]], own.lefts[i]
        y, y_gradient, w = own.y[i], own.y_gradient[i], own.w[i]
        diagonal = (y * y_gradient + y_gradient * w + (own.coordinates[i] >= 0)) / 2
        trace -= diagonal
        by_gradient, by_mean, partner = own.scratch[0, left:], own.scratch[1, left:], own.scratch[2]
        for j in range(len(row)):
            partner[j] = y * by_gradient[j] + y_gradient * by_mean[j] + diagonal * row[j]
            by_gradient[j] += y_gradient * row[j]
            by_mean[j] += w * row[j]
        for distance in range(len(own.band)):
            gradient, later_row, later_partner = own.band_gradient[distance, left:], row[distance:], partner[distance:]
            for j in range(len(later_row)):
                gradient[j] -= (row[j] * later_partner[j] + partner[j] * later_row[j]) / 2
    return trace


@compiled
def _back_to_scale(block_address: int, address: int) -> None:
    """Ω̄ += 2 Ω Q̄ over the levels, and Λ̄ = -Ω' Ω̄ Ω'."""
    own, band_gradient = load(Term, address), load(Block, block_address).band_gradient
    size, gradient = len(own.inverse), load(ScaleFactor, own.scale).gradient
    for k in range(size):
        for j in range(size):
            entry = 0.0
            for level in range(len(own.rows)):
                entry += band_gradient[abs(k - j), own.rows[level] + min(k, j)]
            for i in range(max(k, j), size):
                own.inverse_gradient[i, j] += 2 * own.inverse[i, k] * entry
    for i in range(size):
        for j in range(i + 1):
            gradient[i, j] = 0.0
            for k in range(i, size):
                gradient[i, j] -= own.inverse[k, i] * dot(own.inverse[j, : j + 1], own.inverse_gradient[k])
    return_scale_gradient(own.scale)


@cache
def joint_density() -> Any:
    return c_function(_joint_density, SIGNATURE)


@cache
def joint_map() -> Any:
    """The same signature, with the regression's own point written in place of the gradient."""
    return c_function(_joint_map, SIGNATURE)
