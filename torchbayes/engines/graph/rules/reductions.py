"""Rules for operations along axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from torchbayes.engines.graph.rules.elementwise import power, truth
from torchbayes.engines.graph.rules.rule import Rules
from torchbayes.engines.graph.slots import Slots

Axes = int | Sequence[int] | None
_MEAN, _SUM = 1, 2  # Of torch's `reduction`.


def _axes(x: Slots, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.shape))


def total(x: Slots, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    return x.sum(_axes(x, dim))


def _mean(x: Slots, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    summed = total(x, dim)
    return summed / (x.array.size / max(1, summed.array.size))


def _variance(x: Slots, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Slots:
    summed = total(power(x - _mean(x, dim), 2), dim)
    return summed / (x.array.size / summed.array.size - (1 if correction is None else correction))


def _fold(name: str, x: Slots, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    return x.fold(name, _axes(x, dim))


def positions(x: Slots, dim: int) -> Slots:
    return x.lift(np.indices(x.shape, sparse=True)[dim] if x.shape else 0)


def _extreme(name: str, x: Slots, dim: int | None = None, keepdim: bool = False) -> Any:
    """With a dimension, also the first position at which it is reached."""
    extreme = _fold(name, x, dim)
    if dim is None:
        return extreme
    return extreme, x.equals(extreme).select(positions(x, dim), math.inf).fold("minimum", [dim])


def _position_of(name: str, x: Slots, dim: int | None = None, keepdim: bool = False) -> Slots:
    return _extreme(name, x.moved(np.ravel) if dim is None else x, dim or 0)[1]


def _shifted(x: Slots, dim: Axes) -> tuple[Slots, Slots]:
    """Less its largest element, unless that is infinite; and the shift."""
    largest = _fold("maximum", x, dim)
    shift = (largest.apply("abs") < math.inf).select(largest, 0)
    return x - shift, shift


def _log_sum_exp(x: Slots, dim: Axes, keepdim: bool = False) -> Slots:
    shifted, shift = _shifted(x, dim)
    return total(shifted.apply("exp"), dim).apply("log") + shift


def _softmax(x: Slots, dim: int, half_to_float: bool) -> Slots:
    weights = (x - _fold("maximum", x, dim)).apply("exp")
    return weights / total(weights, dim)


def _log_softmax(x: Slots, dim: int, half_to_float: bool) -> Slots:
    shifted = x - _fold("maximum", x, dim)
    return shifted - total(shifted.apply("exp"), dim).apply("log")


def _norm(x: Slots, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Slots:
    if math.isinf(order):
        return _fold("maximum" if order > 0 else "minimum", x.apply("abs"), dim)
    return power(total(power(x.apply("abs"), order), dim), 1 / order) if order else total(truth(x), dim)


def _cross_entropy(x: Slots, y: Slots, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN) -> Slots:
    loss = (1 - y) * x - x.apply("log_sigmoid") * (1 if pos_weight is None else (pos_weight - 1) * y + 1)
    loss = loss if weight is None else loss * weight
    return _mean(loss) if reduction == _MEAN else total(loss) if reduction == _SUM else loss


RULES: Rules = {
    "sum": total,
    "mean": _mean,
    "var": _variance,
    "std": lambda *arguments, **options: _variance(*arguments, **options).apply("sqrt"),
    "prod": partial(_fold, "multiply"),
    "amax": partial(_fold, "maximum"),
    "amin": partial(_fold, "minimum"),
    "any": lambda x, *arguments: _fold("maximum", truth(x), *arguments),
    "all": lambda x, *arguments: _fold("minimum", truth(x), *arguments),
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
    "binary_cross_entropy_with_logits": _cross_entropy,
}
