"""The closed set of elementwise steps. Each is a function of `Lanes`, so it serves one number and a vector alike.

A truth value is 0 or 1. Where the regressions' tape has the same step, it is the same function.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from torchbayes.numerics import elementary
from torchbayes.numerics.lanes import DOUBLE, WORD, Lanes, Total

# B(2k) / 2k, of the digamma function's asymptotic series (DLMF 5.11.2).
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_SERIES_FROM = 10


def _each_lane(function: Any, *operands: Lanes) -> Lanes:
    builder, result = operands[0].builder, operands[0].value
    for lane in range(operands[0].width):
        value = builder.call(function, [each.lane(lane) for each in operands])
        result = builder.insert_element(result, value, ir.IntType(32)(lane))
    return Lanes(builder, result)


def _from_c(name: str, *operands: Lanes) -> Lanes:
    kind = ir.FunctionType(DOUBLE, [DOUBLE] * len(operands))
    return _each_lane(cgutils.get_or_insert_function(operands[0].builder.module, kind, name), *operands)


def _from_scipy(x: Lanes, y: Lanes, address: Lanes) -> Lanes:
    """The function at `special_function`'s address. One of one argument ignores y."""
    builder, kind = x.builder, ir.FunctionType(DOUBLE, [DOUBLE, DOUBLE])
    return _each_lane(builder.inttoptr(builder.fptoui(address.lane(0), WORD), kind.as_pointer()), x, y)


def _reflected(function: Callable[[Lanes], Lanes], reflect: Callable[[Lanes, Lanes], Lanes], x: Lanes) -> Lanes:
    """A function of x ≥ 0, extended by `reflect(πx, f(1 - x))` (DLMF 5.5.3 and 5.5.4)."""
    is_negative, result = x < 0, Total(x)
    value = function(is_negative.select(1 - x, x))
    result.add(is_negative.select(0, value))
    with is_negative.if_any():
        result.add(is_negative.select(reflect(math.pi * (x - x.apply("rint")), value), 0))
    return result.read()


def _digamma(x: Lanes) -> Lanes:
    """For x ≥ 0: the series, after ψ(x) = ψ(x + 10) - Σ 1 / (x + n) for small x."""
    is_small = x < _SERIES_FROM
    z = is_small.select(x + _SERIES_FROM, x)
    inverse, series = 1 / z, x.lift(0)
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * (inverse * inverse)
    # The terms for n and 9 - n share a division.
    pairs = ((2 * x + (_SERIES_FROM - 1)) / ((x + n) * (x + (_SERIES_FROM - 1 - n))) for n in range(_SERIES_FROM // 2))
    return elementary.log(z) - 0.5 * inverse - series - is_small.select(sum(pairs, x.lift(0)), 0)


def _trigamma(x: Lanes) -> Lanes:
    return _digamma(x.as_input(0)).derivative(0)


def _sine(x: Lanes) -> Lanes:
    return _from_c("sin", x)


def _keeping_nan(is_first: Lanes, x: Lanes, y: Lanes) -> Lanes:
    return (is_first | ~(x == x)).select(x, y)


def _of_one(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: _from_c(name, x)


OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "multiply_add": lambda x, y, z: x * y + z,
    "where": lambda condition, x, y: (condition == 0).select(y, x),
    "less": lambda x, y: (x < y).select(1, 0),
    "less_equal": lambda x, y: (x <= y).select(1, 0),
    "equal": lambda x, y: (x == y).select(1, 0),
    "maximum": lambda x, y: _keeping_nan(x > y, x, y),
    "minimum": lambda x, y: _keeping_nan(x < y, x, y),
    "abs": lambda x: x.apply("fabs"),
    "floor": lambda x: x.apply("floor"),
    "round": lambda x: x.apply("rint"),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "sqrt": elementary.sqrt,
    "tanh": elementary.tanh,
    "log_sigmoid": elementary.log_sigmoid,
    "sigmoid": lambda x: 1 / (1 + elementary.exp(-x)),
    "lgamma": lambda x: _reflected(
        elementary.lgamma, lambda t, f: elementary.log(math.pi / _sine(t).apply("fabs")) - f, x
    ),
    "digamma": lambda x: _reflected(_digamma, lambda t, f: f - math.pi / _from_c("tan", t), x),
    "trigamma": lambda x: _reflected(_trigamma, lambda t, f: math.pi**2 / (_sine(t) * _sine(t)) - f, x),
    "scipy": _from_scipy,
    "pow": lambda x, y: _from_c("pow", x, y),
    "atan2": lambda x, y: _from_c("atan2", x, y),
    "fmod": lambda x, y: _from_c("fmod", x, y),
}
FROM_C = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc")
OPERATIONS |= {name: _of_one(name) for name in FROM_C}
ARITIES = {name: len(signature(function).parameters) for name, function in OPERATIONS.items()}


@cache
def special_function(name: str) -> int:
    """The address of one of SciPy's special functions, for doubles."""
    from scipy.special import cython_special

    # A function of several types has a numbered version for each.
    versions = (cython_special.__pyx_capi__.get(each) for each in (name, f"__pyx_fuse_0{name}", f"__pyx_fuse_1{name}"))
    return next(address_in(each) for each in versions if each and _capsule_name(each).startswith(b"double (double"))


def address_in(capsule: object) -> int:
    """Of a function that a Cython module exports."""
    return _capsule_pointer(capsule, _capsule_name(capsule))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
