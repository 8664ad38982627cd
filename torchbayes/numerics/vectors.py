"""Compiled loops that are short and plain enough to vectorise. Each runs over the length of its first argument."""

from torchbayes.numerics.native import Vector, compiled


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
