"""Rules for operations on each element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchbayes.engines.graph.operations import FROM_C, special_function
from torchbayes.engines.graph.rules.rule import NoRule, Rules
from torchbayes.engines.graph.slots import Slots

_LARGEST_WHOLE_POWER = 8


def _same(name: str) -> Callable[..., Slots]:
    return lambda x, *others: x.apply(name, *others)


def _special(name: str) -> Callable[..., Slots]:
    return lambda x, y=0: x.apply("scipy", y, special_function(name))


def is_false(x: Slots) -> Slots:
    return x.equals(0)


def truth(x: Slots) -> Slots:
    return is_false(is_false(x))


def _sign(x: Slots) -> Slots:
    return (x > 0) - (x < 0)


def truncated(x: Slots) -> Slots:
    return _sign(x) * x.apply("abs").apply("floor")


def _divide(x: Slots, y: Any, rounding_mode: str | None = None) -> Slots:
    return x / y if rounding_mode is None else truncated(x / y) if rounding_mode == "trunc" else (x / y).apply("floor")


def power(x: Any, exponent: Any) -> Slots:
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
        return 1 / power(x, -exponent)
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


RULES: Rules = {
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
    "pow": power,
    "rsqrt": lambda x: power(x, -0.5),
    "exp2": lambda x: power(2.0, x),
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
    "lt": _same("less"),
    "le": _same("less_equal"),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": _same("equal"),
    "ne": lambda x, y: is_false(x.equals(y)),
    "isnan": lambda x: is_false(x.equals(x)),
    "isinf": lambda x: x.apply("abs").equals(math.inf),
    "logical_not": is_false,
    "logical_and": lambda x, y: x.select(truth(y), 0),
    "logical_or": lambda x, y: x.select(1, truth(y)),
    "logical_xor": lambda x, y: is_false(is_false(x).equals(is_false(y))),
    "where": _same("where"),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "fill": lambda x, value: x.lift(value),
    "zero": lambda x: x.lift(0),
    "copy": lambda x, source, non_blocking=False: source,
    "_to_copy": lambda x, **options: x,
}
