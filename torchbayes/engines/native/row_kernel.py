"""The compiled log-likelihood of a block of rows, and its gradient, from a family's definition."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchbayes.engines.native.kernels.bundles import BLOCK
from torchbayes.errors import InputError
from torchbayes.families import Family, Row, is_built_in
from torchbayes.families.intervals import Bounds, Cuts, log_censored
from torchbayes.formula.design import INTERVAL_CENSORED, OBSERVED
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total, prefetch, strides
from torchbayes.numerics.native import c_function

_SIGNATURE = types.float64(types.int64, types.int64, types.CPointer(types.int64), *[types.CPointer(types.float64)] * 4)
# The columns of data that a kernel is given. Those of the response's values follow them.
COLUMNS = ("known", "weights", "censoring", "upper", "start", "end")


@dataclass(frozen=True)
class RowForm:
    """All that a kernel's code depends on. Its inputs are the means, and then what `Row.auxiliary` holds."""

    family: Family
    # For each input: whether it is the same in every row. What depends on those alone is computed once for a block.
    is_uniform: tuple[bool, ...]
    modelled: tuple[str, ...] = ()  # The auxiliary parameters whose inputs are linear predictors.
    num_means: int = 1
    is_censored: bool = False
    has_start: bool = False  # See `Bounds`.
    has_end: bool = False
    # In place of a start: a count that cannot be zero, whose mass then needs no quadrature.
    lacks_zero: bool = False

    def row(self, inputs: list[Lanes], known: Lanes) -> Row:
        family, etas, others = self.family, tuple(inputs[: self.num_means]), inputs[self.num_means :]
        for number, each in enumerate(family.auxiliary):
            if each.name in self.modelled:
                others[number] = each.input_from_eta(family.link_of(each.name), others[number])
        return Row(etas if family.has_several_means else etas[0], tuple(others), known)


_FORMS: dict[str, RowForm] = {}


def row_kernel(form: RowForm) -> Any:
    """The C function `double f(n, m, *columns, *varying, *constant, *inputs, *gradients)`.

    For n ≤ BLOCK rows it returns Σ weights[i] · log p(y[i] | inputs[:, i]), and writes the derivative by
    inputs[k, i] to gradients[k, i]. Both are (input, BLOCK). Of a uniform input it reads only the first entry, and
    writes `WIDTH` parts of the sum. A row of weight zero counts for nothing, even where its density is zero.

    `columns` say where the data are: in a line of BLOCK doubles after `varying` or, if negative, before `constant`.
    While it computes, and the memory would be idle, it brings the second m lines after `varying` into the cache.
    """
    # The cache watches the package's own source.
    key = repr(form) if is_built_in(form.family) else _digest_of_code(form)
    _FORMS[key] = form
    return _compiled(key, f"the_{'censored_' * form.is_censored}{form.family.name}_{form.family.link.name}_likelihood")


def run_kernel(
    form: RowForm, y: Floats, data: Mapping[str, Floats | float], inputs: Sequence[Floats | float]
) -> tuple[float, Floats]:
    """The sum and the gradients of up to BLOCK rows. `data` has the `COLUMNS` that the form reads.

    Whatever the kernel should not read is NaN, and so is whatever it does not write.
    """
    table, given, gradients = (np.full((size, BLOCK), np.nan) for size in (len(COLUMNS) + 1, len(inputs), len(inputs)))
    for line, values in zip((*table, *given), (*(data.get(name, np.nan) for name in COLUMNS), y, *inputs), strict=True):
        line[: len(y)] = values
    arrays = (np.arange(len(table), dtype=np.int64), table, table, given, gradients)
    pointers = [each.ctypes.data_as(ctypes.POINTER(np.ctypeslib.as_ctypes_type(each.dtype))) for each in arrays]
    return row_kernel(form).ctypes(len(y), 2, *pointers), gradients


@cache
def _compiled(key: str, name: str) -> Any:
    def kernel(n: int, m: int, columns: Any, varying: Any, constant: Any, inputs: Any, gradients: Any) -> Any:
        return _sum_rows(key, (n, m, columns, varying, constant, inputs, gradients))  # type: ignore[call-arg]

    kernel.__name__ = kernel.__qualname__ = "".join(each if each.isascii() and each.isalnum() else "_" for each in name)
    return c_function(kernel, _SIGNATURE)


def _digest_of_code(form: RowForm) -> str:
    """Of the instructions themselves, which show an edit to a user's class, or to anything that it calls or reads."""
    kind = ir.FunctionType(DOUBLE, [WORD, WORD, WORD.as_pointer(), *[DOUBLE.as_pointer()] * 4])
    function = ir.Function(ir.Module(), kind, "rows")
    builder = ir.IRBuilder(function.append_basic_block())
    try:
        builder.ret(_write_loop(builder, form, *function.args))
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The formulas of the family {form.family.name!r} cannot be compiled: {error} They may use only + - * /, "
            "comparisons and the functions of torchbayes.numerics, and not those of torch, NumPy or math."
        ) from error
    return hashlib.sha256(str(function.module).encode()).hexdigest()


@intrinsic(prefer_literal=True)
def _sum_rows(typing_context: Any, key: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _write_loop(builder, _FORMS[key.literal_value], *cgutils.unpack_tuple(builder, values[1]))

    return types.float64(key, arguments), generate


def _write_loop(
    builder: Any,
    form: RowForm,
    count: Any,
    m: Any,
    columns: Any,
    varying: Any,
    constant: Any,
    inputs: Any,
    gradients: Any,
) -> Any:
    def line(base: Any, number: Any) -> Any:
        return builder.gep(base, [builder.mul(number, WORD(BLOCK))])

    def column(place: int) -> Any:
        number = builder.load(builder.gep(columns, [WORD(place)]))
        return line(builder.select(builder.icmp_signed("<", number, WORD(0)), constant, varying), number)

    family, zero = form.family, Lanes.repeat(builder, DOUBLE(0), WIDTH)
    data = [column(place) for place in range(len(COLUMNS) + (form.num_means + 1 if family.has_columns else 1))]
    numbers = range(len(form.is_uniform))
    uniform = {
        k: Lanes.repeat(builder, builder.load(line(inputs, WORD(k))), WIDTH) for k in numbers if form.is_uniform[k]
    }
    total, sums = Total(zero), {k: Total(zero) for k in uniform}

    with strides(builder, count, WIDTH) as (start, live):
        # A vector is as long as a cache line, so m lines for each vector of rows cover the next block in order.
        share = builder.gep(line(varying, m), [builder.mul(start, m)])
        with cgutils.for_range(builder, m) as ahead:
            prefetch(builder, builder.gep(share, [builder.mul(ahead.index, WORD(WIDTH))]))

        def read(pointer: Any) -> Lanes:
            return live.load(builder.gep(pointer, [start]))

        known, weights, censoring, upper, first, last, *values = map(read, data)
        y = tuple(values) if family.has_columns else values[0]
        row = form.row(
            [(uniform[k] if k in uniform else read(line(inputs, WORD(k)))).as_input(k) for k in numbers], known
        )
        cuts = Cuts.of(family, row, Bounds(first if form.has_start else None, last if form.has_end else None))
        if form.lacks_zero:
            cuts = cuts._replace(start=family.tails_at_zero(row))
        log_mass = cuts.log_mass()

        def add(rows: Lanes, log_likelihood: Lanes) -> None:
            # Lanes past the last row were loaded with weight zero.
            term = (rows & (weights != 0)).select(weights * (log_likelihood - log_mass), 0)
            total.add(term)
            for k in numbers:
                if k in sums:
                    sums[k].add(term.derivative(k))
                else:
                    rows.store(builder.gep(line(gradients, WORD(k)), [start]), term.derivative(k))

        if form.is_censored:
            exact, interval = censoring == OBSERVED, censoring == INTERVAL_CENSORED
            with (live & exact).if_any():
                add(live & exact, family.log_density(y, row))
            with (~exact).if_any():
                here = family.log_tails(y, row)
                add(~exact & ~interval, log_censored(here, censoring, None, cuts))
                with interval.if_any():
                    add(interval, log_censored(here, censoring, family.log_tails(upper, row), cuts))
        else:
            add(live, family.log_density(y, row))
    for k, own in sums.items():
        own.read().write(gradients, WORD(k * BLOCK))
    return total.read().sum()
