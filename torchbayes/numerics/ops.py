"""The portable operations. Arithmetic over these runs on torch tensors, NumPy arrays and compiled `Lanes`.

That of a model's parameters also runs on the nodes of a `tape`, which has steps for only some, and none for `where`.

Such code never branches on a value: it calls `where`. Torch sends a zero gradient down the side that was not
chosen, and 0 · ∞ is NaN, so both sides must be finite. Clamp their arguments with `minimum` and `maximum`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import special

from torchbayes.numerics import elementary, lanes, tape
from torchbayes.numerics.lanes import Lanes

# A tensor, an array, a float or `Lanes`.
Value: TypeAlias = Any
Operation: TypeAlias = Callable[[Value], Value]

_TERMS_IN_MEMORY = 2**20


def _portable(on_tensors: Operation, on_arrays: Operation, on_lanes: Operation) -> Operation:
    def operation(x: Value) -> Value:
        if isinstance(x, torch.Tensor):
            return on_tensors(x)
        if isinstance(x, Lanes):
            return on_lanes(x)
        return tape.record(on_lanes, on_arrays, x) if tape.is_recorded(x) else on_arrays(x)

    return operation


def _log_ndtr_of_tensor(x: torch.Tensor) -> torch.Tensor:
    # Torch's own has no rule for vmap, and its gradient cancels far to the left.
    t = absolute(x) * math.sqrt(0.5)
    scaled_tail, exponent = 0.5 * torch.special.erfcx(t), -t * t
    return torch.where(x < 0, scaled_tail.log() + exponent, torch.log1p(-scaled_tail * exponent.exp()))


exp = _portable(torch.exp, np.exp, elementary.exp)
expm1 = _portable(torch.expm1, np.expm1, elementary.expm1)
log = _portable(torch.log, np.log, elementary.log)
log1p = _portable(torch.log1p, np.log1p, elementary.log1p)
sqrt = _portable(torch.sqrt, np.sqrt, elementary.sqrt)
log_sigmoid = _portable(torch.nn.functional.logsigmoid, special.log_expit, elementary.log_sigmoid)
tanh = _portable(torch.tanh, np.tanh, elementary.tanh)
log_ndtr = _portable(_log_ndtr_of_tensor, special.log_ndtr, elementary.log_ndtr)
sin = _portable(torch.sin, np.sin, elementary.sin)
cos = _portable(torch.cos, np.cos, elementary.cos)
arctan = _portable(torch.atan, np.arctan, elementary.arctan)
# These four are for x ≥ 0.
i0e = _portable(torch.special.i0e, special.i0e, elementary.i0e)
lgamma = _portable(torch.lgamma, special.gammaln, elementary.lgamma)
erfcx = _portable(torch.special.erfcx, special.erfcx, elementary.erfcx)
arccot = _portable(lambda x: torch.atan2(torch.ones_like(x), x), lambda x: np.arctan2(1, x), elementary.arccot)
# For whole numbers that are data.
log_factorial = _portable(lambda n: lgamma(n + 1), lambda n: lgamma(n + 1), elementary.log_factorial)
# The same value, which derivatives do not pass through.
detach = _portable(torch.detach, lambda x: x, lambda x: x.plain)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    """At most one side may be a Python number, since torch would give two of them its default precision."""
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, if_true, if_false)
    if isinstance(condition, Lanes):
        return condition.select(if_true, if_false)
    return np.where(condition, if_true, if_false)


def minimum(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.clamp(max=limit) if isinstance(x, torch.Tensor) else where(x > limit, limit, x)


def maximum(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.clamp(min=limit) if isinstance(x, torch.Tensor) else where(x < limit, limit, x)


def absolute(x: Value) -> Value:
    """|x| with derivative 1 at zero, so that a smooth function pieced together at zero keeps its gradient."""
    return tape.record(elementary.absolute, abs, x) if tape.is_recorded(x) else where(x < 0, -x, x)


def like(x: Value, numbers: np.ndarray) -> Value:
    """An array of constants, as what can be combined with x."""
    if not isinstance(x, torch.Tensor):
        return numbers
    # Under vmap, x.new_tensor fails on any device but the CPU.
    return torch.tensor(np.ascontiguousarray(numbers), dtype=x.dtype, device=x.device)


def total(x: Value) -> Value:
    """The sum over the last dimension. On a tape it is made by halves, whose steps can run a vector at a time."""
    while tape.is_recorded(x) and (half := x.shape[-1] // 2) > 1:
        x = np.concatenate([x[..., :half] + x[..., half : 2 * half], x[..., 2 * half :]], axis=-1)
    return x.sum(-1)


def stack(values: Sequence[Value], axis: int = -1) -> Value:
    """Along a new dimension, after broadcasting. This and the next two are not for `Lanes`."""
    if isinstance(values[0], torch.Tensor):
        return torch.stack(torch.broadcast_tensors(*values), dim=axis)
    shapes = {np.shape(each) for each in values}
    return np.stack(
        values if len(shapes) == 1 else [np.broadcast_to(each, np.broadcast_shapes(*shapes)) for each in values], axis
    )


def concatenate(values: Sequence[Value], axis: int = -1) -> Value:
    if len(values) == 1:
        return values[0]
    return torch.cat(list(values), dim=axis) if isinstance(values[0], torch.Tensor) else np.concatenate(values, axis)


def pad(x: Value, *, before: int = 0, after: int = 0, value: float = 0.0) -> Value:
    """Along the last dimension."""
    if not (before or after):
        return x
    if isinstance(x, torch.Tensor):
        return torch.nn.functional.pad(x, (before, after), value=value)
    padded = np.full((*x.shape[:-1], before + x.shape[-1] + after), value, x.dtype)
    padded[..., before : before + x.shape[-1]] = x
    return padded


def weighted_sum(function: Operation, scale: Value, nodes: Sequence[float], weights: Sequence[float]) -> Value:
    """Σ weight · function(scale · node). `scale` has the shape of the result."""
    if isinstance(scale, Lanes):
        return lanes.weighted_sum(function, scale, nodes, weights)
    if isinstance(scale, torch.Tensor):
        rule: Value = torch.tensor([nodes, weights], dtype=scale.dtype, device=scale.device)
        size = scale.numel()
    else:
        rule, size = np.array([nodes, weights]), scale.size
    rule = rule.reshape(2, -1, *[1] * scale.ndim)
    step = max(1, _TERMS_IN_MEMORY // max(1, size))
    parts = (rule[:, start : start + step] for start in range(0, len(nodes), step))
    return sum((function(scale * part[0]) * part[1]).sum(0) for part in parts)
