"""The syntax of special terms: functions that stand as a term of their own, and bring parameters of their own.

Each gives the columns that its class in `terms` works on.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from torchbayes.errors import DataError
from torchbayes.formula.areas import encode_car, read_car
from torchbayes.formula.bases import BASES, ProcessColumns, SmoothColumns, read_basis
from torchbayes.formula.design import Special
from torchbayes.formula.factors import Factor
from torchbayes.formula.interpreter import Interpreter, bind
from torchbayes.formula.syntax import Call, Node
from torchbayes.numerics.arrays import Floats

MAX_STEPS = 100


def _monotonic(scope: Interpreter, x: Node) -> Floats:
    """For each step from one category to the next, whether a row has passed it. New data may lie part of the way."""
    value = scope.value(x)
    if scope.learn(("is factor", x), lambda: isinstance(value, Factor)):
        factor = scope.factor(x, value)
        if scope.training and not factor.ordered:
            raise DataError(
                f"mo({x.text}) needs whole numbers or ordered categories, and these have no order. "
                f"Write mo(ordered({x.source}, levels = c(...))), from the lowest to the highest."
            )
        numbers = scope.aligned(x, factor).codes.astype(float)
    else:
        numbers = scope.numbers(x, value)
    if scope.training:
        scope.require(numbers == np.round(numbers), x.text, numbers, "whole numbers", "Round it, or leave out mo().")
    low, high = scope.learn(("range", x), lambda: (float(numbers.min()), float(numbers.max())))
    if not 2 <= high - low <= MAX_STEPS:
        raise DataError(
            f"mo({x.text}) needs 3 to {MAX_STEPS + 1} categories, and has {high - low + 1:,.0f}. "
            "Use it as an ordinary predictor."
        )
    is_inside = (low <= numbers) & (numbers <= high)
    scope.require(is_inside, x.text, numbers, f"from {low:g} to {high:g}", "mo() says nothing beyond the fitted range.")
    return np.clip(numbers[:, None] - np.arange(low, high), 0, 1)


SPECIALS: dict[str, Callable[..., Floats]] = {"mo": _monotonic}


def is_special(call: Call) -> bool:
    return call.function in (*SPECIALS, *BASES, "car")


def data_arguments(call: Call) -> list[Node]:
    """Those that read columns. Finding them checks the call."""
    if call.function in BASES:
        return list(read_basis(call).inputs.data_arguments)
    if call.function == "car":
        return [read_car(None, **bind(call, read_car))[1]]
    return list(bind(call, SPECIALS[call.function]).values())


def encode_special(call: Call, scope: Interpreter) -> list[Special]:
    """A call can make several terms, as a smooth does for each level of `by` and each penalty."""
    if call.function in BASES:
        return [each for columns in read_basis(call).encode(scope) for each in _of_basis(columns)]
    if call.function == "car":
        return [encode_car(*read_car(None, **bind(call, read_car)), scope)]
    arguments = bind(call, SPECIALS[call.function])
    label = f"{call.function}({','.join(argument.text for argument in arguments.values())})"
    return [Special(call.function, label, SPECIALS[call.function](scope, **arguments))]


def _of_basis(columns: SmoothColumns | ProcessColumns) -> Iterator[Special]:
    if isinstance(columns, ProcessColumns):
        yield Special("gp", columns.label, columns.matrix, details=replace(columns, matrix=columns.matrix[:0].copy()))
        return
    if columns.unpenalised.shape[1]:
        yield Special("unpenalised", columns.label, columns.unpenalised)
    for number, matrix in enumerate(columns.penalised, start=1):
        yield Special("penalised", f"{columns.label}_{number}", matrix)
