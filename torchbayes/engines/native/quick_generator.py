"""Poisson and gamma draws in vector code. NumPy makes them one at a time, at several times the cost."""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import types

from torchbayes.numerics.elementary import box_muller
from torchbayes.numerics.lanes import DOUBLE, WIDTH, Lanes, strides
from torchbayes.numerics.native import c_function, emitted
from torchbayes.numerics.ops import exp, log, sqrt

# The steps grow with the rate. Above this, NumPy's rejection sampler is quicker.
_LARGEST_RATE = 100.0
# Past this count the tail is far below the rounding of its sum, which a uniform number may never reach.
_MOST_STEPS = 256
_STEPS_AT_ONCE = 8
# Above this, the terms of the test of a gamma draw cancel.
_LARGEST_SHAPE = 1e6


class QuickGenerator(np.random.Generator):
    """Gives what any generator does, from the same distributions."""

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        if size is not None or np.ndim(lam) == 0:
            return super().poisson(lam, size)
        rates = np.ascontiguousarray(lam, float)
        counts = self.random(rates.shape)
        _poisson_kernel().ctypes(rates.size, rates.ctypes.data, counts.ctypes.data)
        left = np.flatnonzero(np.isnan(counts))
        counts.flat[left] = super().poisson(rates.flat[left])
        return counts

    def standard_gamma(self, shape: Any, size: Any = None, *others: Any, **options: Any) -> Any:
        if size is not None or others or options or np.ndim(shape) == 0:
            return super().standard_gamma(shape, size, *others, **options)
        shapes = np.ascontiguousarray(shape, float)
        draws, more = self.random(shapes.shape), self.random((2, shapes.size))
        _gamma_kernel().ctypes(shapes.size, *(each.ctypes.data for each in (shapes, draws, *more)))
        left = np.flatnonzero(np.isnan(draws))
        draws.flat[left] = super().standard_gamma(shapes.flat[left])
        return draws


@cache
def _poisson_kernel() -> Any:
    def poisson_draws(count: int, rates: int, uniforms: int) -> None:
        _invert_poisson(count, rates, uniforms)

    return c_function(poisson_draws, types.void(*[types.int64] * 3))


@cache
def _gamma_kernel() -> Any:
    def gamma_draws(count: int, shapes: int, first: int, second: int, third: int) -> None:
        _propose_gamma(count, shapes, first, second, third)

    return c_function(gamma_draws, types.void(*[types.int64] * 5))


@emitted
def _propose_gamma(builder: Any, count: Any, *addresses: Any) -> None:
    """One try of Marsaglia and Tsang (2000), from three uniforms. The first is replaced by the draw, or by NaN.

    Below a shape of 1, Gamma(a) is Gamma(a + 1) U^(1 / a). The third uniform over the chance of acceptance serves as U.
    """
    pointers = [builder.inttoptr(each, DOUBLE.as_pointer()) for each in addresses]
    with strides(builder, count, WIDTH) as (start, live):
        shape, first, second, third = (live.load(builder.gep(each, [start])) for each in pointers)
        d, (normal, _) = (shape < 1).select(shape + 1, shape) - 1 / 3, box_muller(first, second)
        cube = (1 + normal / sqrt(9 * d)) ** 3
        log_uniform = log(1 - third) - (0.5 * normal * normal + d * (1 - cube + log(cube)))
        drawn = d * cube * (shape < 1).select(exp(log_uniform / shape), 1)
        is_kept = (log_uniform < 0) & (shape > 0) & (shape < _LARGEST_SHAPE)
        live.store(builder.gep(pointers[1], [start]), is_kept.select(drawn, math.nan))


@emitted
def _invert_poisson(builder: Any, count: Any, *addresses: Any) -> None:
    """Replaces each uniform u by the number of k for which P(Y ≤ k) < u, using p(k + 1) = p(k) rate / (k + 1).

    Where the rate is too large, or is none, it is replaced by NaN.
    """
    rates, uniforms = (builder.inttoptr(each, DOUBLE.as_pointer()) for each in addresses)
    with strides(builder, count, WIDTH) as (start, live):
        rate, uniform = (live.load(builder.gep(each, [start])) for each in (rates, uniforms))
        is_small = (rate >= 0) & (rate <= _LARGEST_RATE)
        rate = is_small.select(rate, 0)
        first, before, loop = (
            (exp(-rate), uniform, rate.lift(0), rate.lift(0)),
            builder.block,
            builder.append_basic_block(),
        )
        builder.branch(loop)
        builder.position_at_end(loop)
        state = [builder.phi(rate.value.type) for _ in first]
        mass, left, k, drawn = (Lanes(builder, each) for each in state)
        for _ in range(_STEPS_AT_ONCE):
            left, k = left - mass, k + 1
            drawn, mass = drawn + (left > 0).select(1, 0), mass * (rate / k)
        with ((left > 0) & (k < _MOST_STEPS)).if_any():
            for phi, initial, later in zip(state, first, (mass, left, k, drawn), strict=True):
                phi.add_incoming(initial.value, before)
                phi.add_incoming(later.value, builder.block)
            builder.branch(loop)
        live.store(builder.gep(uniforms, [start]), is_small.select(drawn, math.nan))
