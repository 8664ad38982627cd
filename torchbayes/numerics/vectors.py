"""Compiled loops that are short and plain enough to vectorise. Each runs over the length of its first argument."""

from typing import Any

from torchbayes.numerics.elementary import box_muller
from torchbayes.numerics.lanes import WIDTH, strides
from torchbayes.numerics.native import Vector, compiled, emitted


@compiled
def fill(target: Vector, value: float) -> None:
    for i in range(len(target)):
        target[i] = value


@compiled
def assign(target: Vector, weight: float, source: Vector) -> None:
    for i in range(len(target)):
        target[i] = weight * source[i]


@compiled
def add(target: Vector, weight: float, source: Vector) -> None:
    for i in range(len(target)):
        target[i] += weight * source[i]


@compiled
def subtract_product(target: Vector, a: Vector, b: Vector) -> None:
    for i in range(len(target)):
        target[i] -= a[i] * b[i]


@compiled
def multiply(target: Vector, factors: Vector) -> None:
    for i in range(len(target)):
        target[i] *= factors[i]


@compiled
def dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled
def uniform_to_normal(draws: Vector) -> None:
    """For an even number of draws. Several times as quick as NumPy's normals, which are made one at a time."""
    half = len(draws) // 2
    _transform_pairs(half, draws, draws[half:])


@emitted
def _transform_pairs(builder: Any, count: Any, *halves: Any) -> None:
    with strides(builder, count, WIDTH) as (start, live):
        places = [builder.gep(half, [start]) for half in halves]
        for place, normals in zip(places, box_muller(*map(live.load, places)), strict=True):
            live.store(place, normals)
