"""Products, factors and solutions for stacks of matrices of slots.

Small ones are spelt out, so that a tall stack of them runs as vectors. Large ones go to BLAS and LAPACK, which take
their matrices column by column, and every argument by its address.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from torchbayes.engines.graph.operations import address_in
from torchbayes.engines.graph.slots import MOST_ROWS, Slots, is_split
from torchbayes.engines.graph.steps import Run, Steps
from torchbayes.numerics.arrays import Integers

_SMALL_PRODUCT = 128  # Multiplications.
_SMALL_ORDER, _SMALL_ORDER_IN_A_STACK = 4, 8


class Result(NamedTuple):
    """A place in the result of the step that makes a call."""

    offset: int = 0


class Call(NamedTuple):
    function: int
    arguments: tuple[Run | Result | int | float | str, ...]


def product(a: Slots, b: Slots) -> Slots:
    sizes = (*a.shape[-2:], b.shape[-1])
    work, longest = math.prod(sizes), max(sizes)
    is_tall = math.prod(a.shape[:-2]) > MOST_ROWS and longest <= _SMALL_ORDER_IN_A_STACK
    if work <= _SMALL_PRODUCT or a.shape[-1] == 1 or is_tall or is_split(work // longest, longest):
        return (a[..., None] * b[..., None, :, :]).sum([-2])[..., 0, :]
    return _for_each(_multiply, a, b)


def cholesky(a: Slots) -> Slots:
    """The lower factor, from the lower triangle. Where there is none, some of its diagonal is not positive."""
    if not _is_small(a):
        return _for_each(_factorise, a).moved(np.tril)
    rest, factor = a, np.zeros(a.shape, np.intp)
    for k in range(a.shape[-1]):
        root = rest[..., :1, 0].apply("sqrt")
        column = rest[..., 1:, 0] / root
        factor[..., k:, k] = np.concatenate([root.array, column.array], axis=-1)
        rest = rest[..., 1:, 1:] - column[..., :, None] * column[..., None, :]
    return a.like(factor)


def solve_triangular(a: Slots, b: Slots, *, upper: bool) -> Slots:
    """x in a x = b"""
    if not _is_small(a):
        return _for_each(lambda steps, a, b: _substitute(steps, a, b, upper), a, b)
    if upper:
        return solve_triangular(a[..., ::-1, ::-1], b[..., ::-1, :], upper=False)[..., ::-1, :]
    rows = []
    for k in range(a.shape[-1]):
        rows.append((row := b[..., :1, :] / a[..., k : k + 1, k : k + 1]).array)
        b = b[..., 1:, :] - a[..., k + 1 :, k : k + 1] * row
    return a.like(np.concatenate(rows, axis=-2))


def solve(a: Slots, b: Slots) -> Slots:
    """x in a x = b, which is not finite if `a` is singular."""
    return _for_each(_solve, a, b)


def signed_log_determinant(a: Slots) -> tuple[Slots, Slots]:
    diagonal, order = _for_each(_diagonal_and_order, a).along(-2)
    swaps = (order[..., :, None] > order[..., None, :]).moved(np.triu).sum([-1])[..., 0] + (diagonal < 0)
    sign = (1 - 2 * swaps.sum([-1]).apply("fmod", 2)) * (1 - diagonal.equals(0)).fold("minimum", [-1])
    return sign[..., 0], diagonal.apply("abs").apply("log").sum([-1])[..., 0]


def _is_small(a: Slots) -> bool:
    is_tall = math.prod(a.shape[:-2]) > MOST_ROWS
    return a.shape[-1] <= (_SMALL_ORDER_IN_A_STACK if is_tall else _SMALL_ORDER)


def _for_each(function: Callable[..., Integers], *stacks: Slots) -> Slots:
    batch = np.broadcast_shapes(*(each.shape[:-2] for each in stacks))
    arrays = [np.broadcast_to(each.array, batch + each.shape[-2:]) for each in stacks]
    results = [function(stacks[0].steps, *(each[place] for each in arrays)) for place in np.ndindex(batch)]
    return stacks[0].like(np.reshape(results, batch + results[0].shape))


def _multiply(steps: Steps, a: Integers, b: Integers) -> Integers:
    (rows, inner), columns = a.shape, b.shape[1]
    if columns > rows:
        return _multiply(steps, b.T, a.T).T
    (first, first_order, first_stride), (second, second_order, second_stride) = _stored(steps, a), _stored(steps, b)
    if columns == 1:
        shape = a.shape if first_order == "N" else a.T.shape
        call = _call("dgemv", first_order, *shape, 1.0, first, first_stride, second, 1, 0.0, Result(), 1)
    else:
        operands = (first, first_stride, second, second_stride)
        call = _call("dgemm", first_order, second_order, rows, columns, inner, 1.0, *operands, 0.0, Result(), rows)
    return _by_columns(_make(steps, rows * columns, rows * inner * columns, call), rows, columns)


def _factorise(steps: Steps, a: Integers) -> Integers:
    # Stored by rows, the lower triangle is LAPACK's upper one.
    (run, order, size), status = _stored(steps, a), Result(a.size)
    call = _call("dpotrf", "L" if order == "N" else "U", size, Result(), size, status)
    factor = _by_columns(_make(steps, a.size + 1, size**3 // 6, _copy(run), call), size, size)
    return factor if order == "N" else factor.T


def _substitute(steps: Steps, a: Integers, b: Integers, upper: bool) -> Integers:
    (triangle, a_order, size), (run, b_order, stride) = _stored(steps, a), _stored(steps, b)
    half, shape = "U" if upper == (a_order == "N") else "L", b.shape if b_order == "N" else b.T.shape
    if b.shape[1] == 1:
        call = _call("dtrsv", half, a_order, "N", size, triangle, size, Result(), 1)
    else:
        # With b stored by rows, it is x' a' = b' that is solved.
        form = ("L" if b_order == "N" else "R", half, "N" if a_order == b_order else "T", "N")
        call = _call("dtrsm", *form, *shape, 1.0, triangle, size, Result(), stride)
    solution = _by_columns(_make(steps, b.size, size * b.size // 2, _copy(run), call), *shape)
    return solution if b_order == "N" else solution.T


def _lu(steps: Steps, a: Integers) -> tuple[Run, Run, str]:
    """The factors and the pivots of `a` or, if the order is "T", of its transpose."""
    run, order, size = _stored(steps, a)
    call = _call("dgetrf", size, size, Result(), size, Result(a.size), Result(a.size + size))
    start = _make(steps, a.size + size + 1, size**3 // 3, _copy(run), call)
    return Run(start, a.size), Run(start + a.size, size), order


def _solve(steps: Steps, a: Integers, b: Integers) -> Integers:
    (factors, pivots, order), size = _lu(steps, a), len(a)
    call = _call("dgetrs", order, *b.shape, factors, size, pivots, Result(), size, Result(b.size))
    return _by_columns(_make(steps, b.size + 1, size * b.size, _copy(steps.run(b.T.ravel())), call), *b.shape)


def _diagonal_and_order(steps: Steps, a: Integers) -> Integers:
    """The diagonal of U, above the order in which pivoting left the rows."""
    (factors, pivots, _), size = _lu(steps, a), len(a)
    call = _call("dlaswp", 1, Result(), size, 1, size, pivots, 1)
    start = _make(steps, size, size, _copy(steps.constants(np.arange(size, dtype=float))), call)
    return np.array([factors.slots[:: size + 1], Run(start, size).slots])


def _stored(steps: Steps, matrix: Integers) -> tuple[Run, str, int]:
    """Its numbers; "N" if they go by columns, or "T" if by rows; and the length of one of those."""
    rows, columns = matrix.shape
    by_columns = matrix.T.ravel()
    if columns == 1 or steps.is_run(by_columns) or (rows >= columns and not steps.is_run(matrix.ravel())):
        return steps.run(by_columns), "N", rows
    return steps.run(matrix.ravel()), "T", columns


def _by_columns(start: int, rows: int, columns: int) -> Integers:
    return Run(start, rows * columns).slots.reshape(columns, rows).T


def _copy(source: Run) -> Call:
    return _call("dcopy", source.length, source, 1, Result(), 1)


def _call(name: str, *arguments: Any) -> Call:
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    return Call(address_in(capsule), arguments)


def _make(steps: Steps, size: int, work: int, *calls: Call) -> int:
    """A step of these calls, which make about `work` multiplications. Returns the first slot of its result."""
    operands = tuple(each for call in calls for each in call.arguments if isinstance(each, Run))
    return steps.add_step("call", operands, size, 0, (calls, work))
