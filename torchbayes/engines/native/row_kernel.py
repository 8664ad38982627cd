"""The compiled log-likelihood of a block of rows, and its gradient, from a family's definition."""

from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchbayes.families import Family, get_family
from torchbayes.families.distribution import Row, log_censored
from torchbayes.formula.design import INTERVAL_CENSORED, OBSERVED
from torchbayes.numerics.lanes import DOUBLE, WIDTH, WORD, Lanes, Total, prefetch, strides
from torchbayes.numerics.native import c_function

BLOCK = 256
_SIGNATURE = types.float64(types.int64, *[types.CPointer(types.float64)] * 8, types.int64)


@cache
def row_kernel(family: Family, *, censored: bool) -> Any:
    """The C function `double f(n, *y, *known, *weights, *censoring, *upper, *inputs, *gradients, *next, m)`.

    For n ≤ BLOCK rows it returns Σ weights[i] · log p(y[i] | inputs[:, i]), and writes the derivative by
    inputs[k, i] to gradients[k, i] for k < family.num_inputs. Both are (3, BLOCK); the inputs are eta and the
    auxiliary parameters. Nothing past row n is touched, and `censoring` and `upper` are read only if
    `censored`. A row of weight zero counts for nothing, even where its density is zero.

    While it computes, and the memory would be idle, it brings the (m, BLOCK) doubles at `next` into the cache.
    """
    # Numba's cache tells closures apart by their pickled contents, so these are plain constants.
    name, link = family.name, family.link.name

    def kernel(
        n: int,
        y: Any,
        known: Any,
        weights: Any,
        censoring: Any,
        upper: Any,
        inputs: Any,
        gradients: Any,
        at: Any,
        m: int,
    ) -> Any:
        arguments = (n, at, m, y, known, weights, censoring, upper, inputs, gradients)
        return _sum_rows(name, link, censored, arguments)  # type: ignore[call-arg]

    # A name of its own gives each kernel its own cache files, which processes can then write side by side.
    kernel.__name__ = kernel.__qualname__ = f"the_{'censored_' * censored}{name}_{link}_likelihood"
    return c_function(kernel, _SIGNATURE)


@intrinsic(prefer_literal=True)
def _sum_rows(typing_context: Any, name: Any, link: Any, censored: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        family = get_family(name.literal_value, link.literal_value)
        unpacked = (builder.extract_value(values[3], index) for index in range(len(arguments)))
        return _write_loop(builder, family, censored.literal_value, *unpacked)

    return types.float64(name, link, censored, arguments), generate


def _write_loop(builder: Any, family: Family, censored: bool, count: Any, ahead: Any, m: Any, *pointers: Any) -> Any:
    total = Total(Lanes.repeat(builder, DOUBLE(0), WIDTH))
    with strides(builder, count, WIDTH) as (start, live):
        # A vector is as long as a cache line, so m lines for each vector of rows cover the next block in order.
        share = builder.gep(ahead, [builder.mul(start, m)])
        with cgutils.for_range(builder, m) as line:
            prefetch(builder, builder.gep(share, [builder.mul(line.index, WORD(WIDTH))]))
        *columns, inputs, gradients = (builder.gep(pointer, [start]) for pointer in pointers)
        y, known, weights = map(live.load, columns[:3])
        offsets = [[WORD(index * BLOCK)] for index in range(family.num_inputs)]
        eta, *auxiliary = (
            live.load(builder.gep(inputs, offset)).as_input(index) for index, offset in enumerate(offsets)
        )
        row = Row(eta, tuple(auxiliary), known)

        def add(rows: Lanes, log_likelihood: Lanes) -> None:
            # Lanes past the last row were loaded with weight zero.
            term = (rows & ~(weights == 0)).select(weights * log_likelihood, 0)
            total.add(term)
            for index, offset in enumerate(offsets):
                rows.store(builder.gep(gradients, offset), term.derivative(index))

        if censored:
            censoring, upper = map(live.load, columns[3:])
            exact, interval = censoring == OBSERVED, censoring == INTERVAL_CENSORED
            add(live & exact, family.log_density(y, row))
            for rows, end in ((~exact & ~interval, None), (interval, upper)):
                with rows.if_any():
                    add(rows, log_censored(family, y, row, censoring, end))
        else:
            add(live, family.log_density(y, row))
    return total.read().sum()
