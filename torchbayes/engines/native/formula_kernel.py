"""A family's formulas as vector code, for every pair of a draw and a row.

Torch makes a pass through memory for each operation of a formula, and its gamma functions take one number at a time.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from torchbayes.families import Family, Row, is_built_in
from torchbayes.families.ordinal import Cumulative
from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, strides
from torchbayes.numerics.native import c_function
from torchbayes.numerics.tails import Tails

_NUM_RESULTS = {"mean": 1, "log_density": 1, "log_tails": 2}


class CompiledFormulas:
    """Stands in for a family in its distribution. Tensors are (draw, row), and are best stored row by row."""

    def __init__(self, family: Family) -> None:
        self._family = family

    def __getattr__(self, name: str) -> Any:
        return getattr(self._family, name)

    def mean(self, row: Row) -> Tensor:
        if type(self._family) is Cumulative:  # Its probabilities call `log_density`, which is then the compiled one.
            return Cumulative.probabilities(cast(Cumulative, self), row)
        found = None if self._family.has_categories else self._run("mean", (), row)
        return found[0] if found else self._family.mean(row)

    def log_density(self, y: Tensor | tuple[Tensor, ...], row: Row) -> Tensor:
        found = self._run("log_density", y if isinstance(y, tuple) else (y,), row)
        return found[0] if found else self._family.log_density(y, row)

    def log_tails(self, y: Tensor, row: Row) -> Tails:
        found = self._run("log_tails", (y,), row)
        return Tails(*found) if found else self._family.log_tails(y, row)

    def _run(self, method: str, values: Sequence[Tensor], row: Row) -> list[Tensor] | None:
        """None for a formula that is not portable arithmetic."""
        inputs = [
            np.ascontiguousarray(np.atleast_2d(each).T, float)
            for each in (*values, *row.etas, *row.auxiliary, row.known)
        ]
        form = _Form(self._family, method, len(values), len(row.etas), tuple(each.shape[1] > 1 for each in inputs))
        if (kernel := _kernel(form)) is None:
            return None
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        results = [np.empty(shape) for _ in range(_NUM_RESULTS[method])]
        table = np.array([(each.ctypes.data, each.strides[0] * (len(each) > 1)) for each in inputs + results], np.int64)
        kernel.ctypes(*shape, table.ctypes.data)
        return [torch.from_numpy(each.T) for each in results]


@dataclass(frozen=True)
class _Form:
    """All that a kernel's code depends on. Its inputs are the response's values, and then what a `Row` holds."""

    family: Family
    method: str
    num_values: int
    num_means: int
    differs_by_draw: tuple[bool, ...]  # For each input.

    def evaluate(self, inputs: list[Lanes]) -> list[Lanes]:
        family, values, (*rest, known) = self.family, inputs[: self.num_values], inputs[self.num_values :]
        etas, auxiliary = tuple(rest[: self.num_means]), tuple(rest[self.num_means :])
        row = Row(etas if family.has_several_means else etas[0], auxiliary, known)
        result = getattr(family, self.method)(*([tuple(values)] if family.has_columns else values), row)
        return [known.lift(each) for each in (result if isinstance(result, Tails) else [result])]


_FORMS: dict[str, _Form] = {}


def _kernel(form: _Form) -> Any:
    """The C function `f(num_rows, num_draws, table)`.

    The table has each input's and each result's address, and the bytes from one of its rows to the next.
    """
    # A user's class can be edited, and what it reads can change, while it stays equal to itself.
    key = _digest_of_built_in(form) if is_built_in(form.family) else _digest(form)
    if key is None:
        return None
    _FORMS[key] = form
    name = "".join(each if each.isascii() and each.isalnum() else "_" for each in form.family.name)
    return _compiled(key, f"the_{name}_{form.method}")


def _digest(form: _Form) -> str | None:
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [WORD] * 3), "formula")
    try:
        _write_loops(ir.IRBuilder(function.append_basic_block()), form, *function.args)
    except (TypeError, AttributeError, ValueError, RuntimeError):
        return None
    return hashlib.sha256(str(function.module).encode()).hexdigest()


_digest_of_built_in: Callable[[_Form], str | None] = cache(_digest)


@cache
def _compiled(key: str, name: str) -> Any:
    def kernel(num_rows: int, num_draws: int, table: int) -> None:
        _fill(key, (num_rows, num_draws, table))  # type: ignore[call-arg]

    kernel.__name__ = kernel.__qualname__ = name
    return c_function(kernel, types.void(types.int64, types.int64, types.int64))


@intrinsic(prefer_literal=True)
def _fill(typing_context: Any, key: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _write_loops(builder, _FORMS[key.literal_value], *cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(key, arguments), generate


def _write_loops(builder: Any, form: _Form, num_rows: Any, num_draws: Any, address: Any) -> None:
    table, count = builder.inttoptr(address, WORD.as_pointer()), len(form.differs_by_draw)
    with cgutils.for_range(builder, num_rows) as row:

        def line(number: int) -> Any:
            first, step = (builder.load(builder.gep(table, [WORD(2 * number + each)])) for each in (0, 1))
            return builder.inttoptr(builder.add(first, builder.mul(row.index, step)), DOUBLE.as_pointer())

        lines = [line(number) for number in range(count + _NUM_RESULTS[form.method])]
        uniform = {
            k: Lanes.repeat(builder, builder.load(lines[k]), WIDTH) for k in range(count) if not form.differs_by_draw[k]
        }
        with strides(builder, num_draws, WIDTH) as (start, live):
            inputs = [uniform[k] if k in uniform else live.load(builder.gep(lines[k], [start])) for k in range(count)]
            for pointer, result in zip(lines[count:], form.evaluate(inputs), strict=True):
                live.store(builder.gep(pointer, [start]), result)
