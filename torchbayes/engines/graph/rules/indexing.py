"""Rules for moves and indices. An index that depends on the point is compared with every position."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbayes.engines.graph.rules.reductions import positions
from torchbayes.engines.graph.rules.rule import NoRule, Rules
from torchbayes.engines.graph.slots import Slots
from torchbayes.numerics.arrays import Integers

_MOST_PAIRS = 10_000_000  # Of an index and a position. Past this, torch is the quicker.
# These only move numbers, so torch does them to the slots. Each has the positions of the arguments that are moved.
MOVES = {
    **dict.fromkeys(("clone", "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "take", "masked_select", "embedding"), (0,)),
    **dict.fromkeys(("select_backward", "slice_backward", "diagonal_backward", "block_diag"), (0,)),
    **dict.fromkeys(("select_scatter", "slice_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("index_put", "masked_scatter", "constant_pad_nd"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}


def _check_pairs(count: int) -> None:
    if count > _MOST_PAIRS:
        raise NoRule


def _gather(x: Slots, dim: int, index: Slots, sparse_grad: bool = False) -> Slots:
    dim %= len(x.shape)
    _check_pairs(index.array.size * x.shape[dim])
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
    _check_pairs(index.array.size * x.shape[dim])
    source = x.lift(source)
    source = source[tuple(map(slice, index.shape))] if source.shape else source.moved(np.broadcast_to, index.shape)
    index, source = (each[..., None].moved(np.swapaxes, dim % len(x.shape), -1) for each in (index, source))
    return index.equals(positions(x, dim)[..., None]), source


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


def _sort(x: Slots, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Slots, Slots]:
    """An element's rank is the number that come before it."""
    _check_pairs(x.array.size * x.shape[dim])
    keys, size = (-x if descending else x).moved(np.moveaxis, dim, -1), x.shape[dim]
    own, other = keys[..., :, None], keys[..., None, :]
    ranks = ((other < own) + other.equals(own).moved(np.tril, -1)).sum([-1])
    order = (ranks.equals(np.arange(size)) * np.arange(size)[:, None]).sum([-2])[..., 0, :].moved(np.moveaxis, -1, dim)
    return _gather(x, dim, order), order


RULES: Rules = {
    "sort": _sort,
    "gather": _gather,
    "index": _index,
    "index_select": lambda x, dim, index: _index(x, [*[None] * (dim % len(x.shape)), index]),
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_add": _index_add,
    "index_put": _index_put,
    "unfold_backward": _unfold_backward,
}
