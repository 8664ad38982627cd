"""What torch's operations do to slots.

A rule takes the operation's own arguments, with `Slots` for each tensor. Its result needs only the right elements in
the right order, so it can ignore `keepdim`. An operation that has no rule is taken apart by torch's decompositions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchbayes.engines.graph import matrices
from torchbayes.engines.graph.operations import FROM_C, special_function
from torchbayes.engines.graph.slots import Slots
from torchbayes.numerics.arrays import Integers

Axes = int | Sequence[int] | None
_LARGEST_WHOLE_POWER = 8
_MEAN, _SUM = 1, 2  # Of torch's `reduction`.


class NoRule(Exception):
    """Raised by a rule for a form of its operation that it does not cover."""


# These only move numbers, so torch does them to the slots. Each has the positions of the arguments that are moved.
MOVES = {
    **dict.fromkeys(("clone", "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "take", "masked_select", "embedding"), (0,)),
    **dict.fromkeys(("select_backward", "slice_backward", "diagonal_backward", "block_diag"), (0,)),
    **dict.fromkeys(("select_scatter", "slice_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("index_put", "masked_scatter", "constant_pad_nd"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}


# Elementwise.


def _same(name: str) -> Callable[..., Slots]:
    return lambda x, *others: x.apply(name, *others)


def _special(name: str) -> Callable[..., Slots]:
    return lambda x, y=0: x.apply("scipy", y, special_function(name))


def _not(x: Slots) -> Slots:
    return x.equals(0)


def _truth(x: Slots) -> Slots:
    return _not(_not(x))


def _sign(x: Slots) -> Slots:
    return (x > 0) - (x < 0)


def truncated(x: Slots) -> Slots:
    return _sign(x) * x.apply("abs").apply("floor")


def _divide(x: Slots, y: Any, rounding_mode: str | None = None) -> Slots:
    return x / y if rounding_mode is None else truncated(x / y) if rounding_mode == "trunc" else (x / y).apply("floor")


def _power(x: Any, exponent: Any) -> Slots:
    if not isinstance(x, Slots):
        return exponent.lift(x).apply("pow", exponent)
    if isinstance(exponent, Slots):
        slots = exponent.array
        if not (slots.size and exponent.is_constant and (slots == slots.flat[0]).all()):
            return x.apply("pow", exponent)
        x, exponent = x.moved(np.broadcast_to, np.broadcast_shapes(x.shape, slots.shape)), x.steps.values(slots.flat[0])
    if not abs(exponent) <= _LARGEST_WHOLE_POWER or (2 * exponent) % 1:
        return x.apply("pow", exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    whole = math.prod([x] * int(exponent), start=x.lift(np.ones(x.shape)))
    return whole * x.apply("sqrt") if exponent % 1 else whole


def _clamp(x: Slots, low: Any = None, high: Any = None) -> Slots:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _times_log(name: str, x: Any, y: Any) -> Slots:
    x, y = (x, x.lift(y)) if isinstance(x, Slots) else (y.lift(x), y)
    return x.equals(0).select(0, x * y.apply(name))


def _softplus(x: Slots, beta: float = 1, threshold: float = 20) -> Slots:
    return (x * beta > threshold).select(x, -(x * -beta).apply("log_sigmoid") / beta)


def _log_add_exp(x: Slots, y: Slots) -> Slots:
    # Two infinities of one sign have no difference.
    return x.apply("maximum", y) - x.equals(y).select(0, (x - y).apply("abs")).apply("log_sigmoid")


def _polygamma(order: int, x: Slots) -> Slots:
    if order > 1:
        raise NoRule
    return x.apply(("digamma", "trigamma")[order])


def _cross_entropy(x: Slots, y: Slots, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN) -> Slots:
    loss = (1 - y) * x - x.apply("log_sigmoid") * (1 if pos_weight is None else (pos_weight - 1) * y + 1)
    loss = loss if weight is None else loss * weight
    return _mean(loss) if reduction == _MEAN else _sum(loss) if reduction == _SUM else loss


# Along axes.


def _axes(x: Slots, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.shape))


def _sum(x: Slots, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    return x.sum(_axes(x, dim))


def _mean(x: Slots, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    total = _sum(x, dim)
    return total / (x.array.size / max(1, total.array.size))


def _variance(x: Slots, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Slots:
    total = _sum(_power(x - _mean(x, dim), 2), dim)
    return total / (x.array.size / total.array.size - (1 if correction is None else correction))


def _fold(name: str, x: Slots, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    return x.fold(name, _axes(x, dim))


def _positions(x: Slots, dim: int) -> Slots:
    return x.lift(np.indices(x.shape, sparse=True)[dim] if x.shape else 0)


def _extreme(name: str, x: Slots, dim: int | None = None, keepdim: bool = False) -> Any:
    """With a dimension, also the first position at which it is reached."""
    extreme = _fold(name, x, dim)
    if dim is None:
        return extreme
    return extreme, x.equals(extreme).select(_positions(x, dim), math.inf).fold("minimum", [dim])


def _position_of(name: str, x: Slots, dim: int | None = None, keepdim: bool = False) -> Slots:
    return _extreme(name, x.moved(np.ravel) if dim is None else x, dim or 0)[1]


def _shifted(x: Slots, dim: Axes) -> tuple[Slots, Slots]:
    """Less its largest element, unless that is infinite; and the shift."""
    largest = _fold("maximum", x, dim)
    shift = (largest.apply("abs") < math.inf).select(largest, 0)
    return x - shift, shift


def _log_sum_exp(x: Slots, dim: Axes, keepdim: bool = False) -> Slots:
    shifted, shift = _shifted(x, dim)
    return _sum(shifted.apply("exp"), dim).apply("log") + shift


def _softmax(x: Slots, dim: int, half_to_float: bool) -> Slots:
    weights = (x - _fold("maximum", x, dim)).apply("exp")
    return weights / _sum(weights, dim)


def _log_softmax(x: Slots, dim: int, half_to_float: bool) -> Slots:
    shifted = x - _fold("maximum", x, dim)
    return shifted - _sum(shifted.apply("exp"), dim).apply("log")


def _norm(x: Slots, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    if math.isinf(order):
        return _fold("maximum" if order > 0 else "minimum", x.apply("abs"), dim)
    return _power(_sum(_power(x.apply("abs"), order), dim), 1 / order) if order else _sum(_truth(x), dim)


def _sort(x: Slots, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Slots, Slots]:
    """An element's rank is the number that come before it."""
    keys, size = (-x if descending else x).moved(np.moveaxis, dim, -1), x.shape[dim]
    own, other = keys[..., :, None], keys[..., None, :]
    ranks = ((other < own) + other.equals(own).moved(np.tril, -1)).sum([-1])
    order = (ranks.equals(np.arange(size)) * np.arange(size)[:, None]).sum([-2])[..., 0, :].moved(np.moveaxis, -1, dim)
    return _gather(x, dim, order), order


# Indices. Those that depend on the point are compared with every position.


def _gather(x: Slots, dim: int, index: Slots, sparse_grad: bool = False) -> Slots:
    dim %= len(x.shape)
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    choices = x.moved(np.expand_dims, -1).moved(np.swapaxes, dim, -1)
    return index[..., None].equals(np.arange(x.shape[dim])).select(choices, 0).sum([-1])[..., 0]


def _index(x: Slots, indices: Sequence[Slots | None]) -> Slots:
    """By one array of positions."""
    *whole, index = indices
    if any(each is not None for each in whole) or index is None:
        raise NoRule
    dim, flat = len(whole), (index + (index < 0) * x.shape[len(whole)]).moved(np.ravel)
    shape = (*x.shape[:dim], index.array.size, *x.shape[dim + 1 :])
    return _gather(x, dim, flat[(..., *[None] * (len(shape) - dim - 1))].moved(np.broadcast_to, shape))


def _whole_numbers(x: Slots) -> Integers:
    if not x.is_constant:
        raise NoRule
    return x.steps.values(x.array).astype(np.intp)


def _added_at(x: Slots, index: Any, terms: Slots) -> Slots:
    targets = np.arange(x.array.size).reshape(x.shape)[index]
    return x + terms.scatter(targets, x.array.size).moved(np.reshape, x.shape)


def _matches(x: Slots, dim: int, index: Slots, source: Any) -> tuple[Slots, Slots]:
    """Whether each index is each position of x, and the source; both with the indices along a new last axis."""
    source = x.lift(source)
    source = source[tuple(map(slice, index.shape))] if source.shape else source.moved(np.broadcast_to, index.shape)
    index, source = (each[..., None].moved(np.swapaxes, dim % len(x.shape), -1) for each in (index, source))
    return index.equals(_positions(x, dim)[..., None]), source


def _scatter(x: Slots, dim: int, index: Slots, source: Any) -> Slots:
    matches, source = _matches(x, dim, index, source)
    return matches.fold("maximum", [-1]).select(matches.select(source, 0).sum([-1]), x[..., None])


def _scatter_add(x: Slots, dim: int, index: Slots, source: Slots) -> Slots:
    if not index.is_constant:
        matches, source = _matches(x, dim, index, source)
        return x + matches.select(source, 0).sum([-1])[..., 0]
    places = list(np.indices(index.shape, sparse=True))
    places[dim] = _whole_numbers(index)
    return _added_at(x, tuple(places), source[tuple(map(slice, index.shape))])


def _index_add(x: Slots, dim: int, index: Slots, source: Slots, alpha: float = 1) -> Slots:
    return _added_at(x, (*[slice(None)] * (dim % len(x.shape)), _whole_numbers(index)), source * alpha)


def _index_put(x: Slots, indices: Sequence[Any], values: Slots, accumulate: bool = False) -> Slots:
    """The recorder passes a constant index as an array, and marks a mask that varies by putting it in a tuple."""
    if not any(isinstance(each, Slots | tuple) for each in indices):
        return _added_at(x, tuple(slice(None) if each is None else each for each in indices), values)
    (index, *others) = indices
    if isinstance(index, tuple) and not others and values.array.size == 1:
        mask, value = index[0][(..., *[None] * (len(x.shape) - len(index[0].shape)))], values.moved(np.reshape, ())
        return mask.select(x + value if accumulate else value, x)
    if isinstance(index, Slots) and not others and accumulate:
        terms = values.moved(np.broadcast_to, index.shape + x.shape[1:]).moved(np.reshape, (-1, *x.shape[1:]))
        flat = (index + (index < 0) * x.shape[0]).moved(np.reshape, (-1, *[1] * (len(x.shape) - 1)))
        return _scatter_add(x, 0, flat.moved(np.broadcast_to, terms.shape), terms)
    raise NoRule


def _unfold_backward(gradient: Slots, sizes: Sequence[int], dim: int, size: int, step: int) -> Slots:
    places = np.arange(math.prod(sizes)).reshape(sizes)
    windows = np.lib.stride_tricks.sliding_window_view(places, size, dim)
    return gradient.scatter(windows[(*[slice(None)] * (dim % len(sizes)), slice(None, None, step))], places.size)


# Matrices. In place of LU factors stands the matrix itself, since only a solution will be asked of them.


def _plus(x: Slots, product: Slots, beta: float = 1, alpha: float = 1) -> Slots:
    return x * beta + product * alpha


def _times_vector(a: Slots, x: Slots) -> Slots:
    return matrices.product(a, x[:, None])[:, 0]


def _cholesky(a: Slots, upper: bool = False, check_errors: bool = False) -> tuple[Slots, Slots]:
    factor = matrices.cholesky(a.transposed if upper else a)
    has_failed = _not(factor.moved(np.diagonal, 0, -2, -1).fold("minimum", [-1]) > 0)
    return factor.transposed if upper else factor, has_failed


def _solve_triangular(a: Slots, b: Slots, upper: bool, left: bool = True, unitriangular: bool = False) -> Slots:
    if not left:
        return _solve_triangular(a.transposed, b.transposed, not upper, True, unitriangular).transposed
    if unitriangular:
        a = a.like(np.where(np.eye(a.shape[-1], dtype=bool), a.lift(1).array, a.array))
    return matrices.solve_triangular(a, b, upper=upper)


def _cholesky_solve(b: Slots, factor: Slots, upper: bool = False) -> Slots:
    lower = factor.transposed if upper else factor
    return matrices.solve_triangular(lower.transposed, matrices.solve_triangular(lower, b, upper=False), upper=True)


def _solve(a: Slots, b: Slots, left: bool = True) -> Slots:
    if len(b.shape) == 1 or b.shape == a.shape[:-1]:
        return matrices.solve(a, b[..., None])[..., 0]
    return matrices.solve(a, b) if left else matrices.solve(a.transposed, b.transposed).transposed


def _lu_solve(a: Slots, pivots: Slots, b: Slots, left: bool = True, adjoint: bool = False) -> Slots:
    if pivots.is_constant:  # They are then true factors.
        raise NoRule
    a = a.transposed if adjoint == left else a
    return matrices.solve(a, b) if left else matrices.solve(a, b.transposed).transposed


def _identity(a: Slots) -> Slots:
    return a.lift(np.eye(a.shape[-1]))


def _is_singular(a: Slots) -> Slots:
    return _not(matrices.signed_log_determinant(a)[1] > -math.inf)


def _determinant(a: Slots) -> tuple[Slots, Slots, None]:
    sign, log_size = matrices.signed_log_determinant(a)
    return sign * log_size.apply("exp"), a, None


RULES: dict[str, Callable[..., Any]] = {
    **{name: _same(name) for name in (*FROM_C, "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "abs")},
    **{name: _same(name) for name in ("floor", "round", "lgamma", "digamma", "maximum", "minimum", "atan2", "fmod")},
    **{f"special_{name}": _special(name) for name in ("erfcx", "log_ndtr", "ndtri", "i0e", "i1e", "i1", "entr")},
    "i0": _special("i0"),
    "erfinv": _special("erfinv"),
    "igamma": _special("gammainc"),
    "igammac": _special("gammaincc"),
    "polygamma": _polygamma,
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else y * alpha),
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": _same("multiply"),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda x, y: x - _divide(x, y, "floor") * y,
    "neg": Slots.__neg__,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "rsqrt": lambda x: _power(x, -0.5),
    "exp2": lambda x: _power(2.0, x),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "hypot": lambda x, y: (x * x + y * y).apply("sqrt"),
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -(-x).apply("floor"),
    "trunc": truncated,
    "clamp": lambda x, min=None, max=None: _clamp(x, min, max),
    "clamp_min": _same("maximum"),
    "clamp_max": _same("minimum"),
    "relu": lambda x: x.apply("maximum", 0),
    "xlogy": partial(_times_log, "log"),
    "special_xlog1py": partial(_times_log, "log1p"),
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, threshold: (x * beta > threshold).select(
        g, g * (x * beta).apply("sigmoid")
    ),
    "log_sigmoid_forward": lambda x: (x.apply("log_sigmoid"), None),
    "log_sigmoid_backward": lambda g, x, buffer: g * (-x).apply("sigmoid"),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "logaddexp": _log_add_exp,
    "binary_cross_entropy_with_logits": _cross_entropy,
    "lt": _same("less"),
    "le": _same("less_equal"),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": _same("equal"),
    "ne": lambda x, y: _not(x.equals(y)),
    "isnan": lambda x: _not(x.equals(x)),
    "isinf": lambda x: x.apply("abs").equals(math.inf),
    "logical_not": _not,
    "logical_and": lambda x, y: x.select(_truth(y), 0),
    "logical_or": lambda x, y: x.select(1, _truth(y)),
    "logical_xor": lambda x, y: _not(_not(x).equals(_not(y))),
    "where": _same("where"),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "fill": lambda x, value: x.lift(value),
    "zero": lambda x: x.lift(0),
    "copy": lambda x, source, non_blocking=False: source,
    "_to_copy": lambda x, **options: x,
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": lambda *arguments, **options: _variance(*arguments, **options).apply("sqrt"),
    "prod": partial(_fold, "multiply"),
    "amax": partial(_fold, "maximum"),
    "amin": partial(_fold, "minimum"),
    "any": lambda x, *arguments: _fold("maximum", _truth(x), *arguments),
    "all": lambda x, *arguments: _fold("minimum", _truth(x), *arguments),
    "max": partial(_extreme, "maximum"),
    "min": partial(_extreme, "minimum"),
    "argmax": partial(_position_of, "maximum"),
    "argmin": partial(_position_of, "minimum"),
    "logsumexp": _log_sum_exp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, dim, dtype=None: x.accumulate("add", dim),
    "cumprod": lambda x, dim, dtype=None: x.accumulate("multiply", dim),
    "sort": _sort,
    "gather": _gather,
    "index": _index,
    "index_select": lambda x, dim, index: _index(x, [*[None] * (dim % len(x.shape)), index]),
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_add": _index_add,
    "index_put": _index_put,
    "unfold_backward": _unfold_backward,
    "dot": lambda x, y: _sum(x * y),
    "mv": _times_vector,
    "mm": matrices.product,
    "bmm": matrices.product,
    "addmv": lambda x, a, b, **weights: _plus(x, _times_vector(a, b), **weights),
    "addmm": lambda x, a, b, **weights: _plus(x, matrices.product(a, b), **weights),
    "baddbmm": lambda x, a, b, **weights: _plus(x, matrices.product(a, b), **weights),
    "trace": lambda a: _sum(a.moved(np.diagonal)),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper),
    "_linalg_solve_ex": lambda a, b, left=True, check_errors=False: (_solve(a, b, left), a, None, _is_singular(a)),
    "linalg_lu_solve": _lu_solve,
    "linalg_inv_ex": lambda a, check_errors=False: (matrices.solve(a, _identity(a)), _is_singular(a)),
    "_linalg_slogdet": lambda a: (*matrices.signed_log_determinant(a), a, None),
    "_linalg_det": _determinant,
}
