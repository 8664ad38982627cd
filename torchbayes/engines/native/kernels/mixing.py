"""Under `cov =`, a stage's effects are independent, and the rows read them mixed: r = M u."""

from typing import NamedTuple

from torchbayes.numerics.native import Matrix, compiled, load
from torchbayes.numerics.vectors import add, dot, fill


class Mixing(NamedTuple):
    matrix: Matrix
    # Workspace, as (coefficient, level): the stage's own, and then the rows'.
    effects: Matrix
    gradients: Matrix
    mixed: Matrix
    mixed_gradients: Matrix


@compiled
def mix(address: int) -> None:
    own = load(Mixing, address)
    for i in range(len(own.mixed)):
        fill(own.mixed_gradients[i], 0.0)
        for level in range(len(own.matrix)):
            own.mixed[i, level] = dot(own.matrix[level], own.effects[i])


@compiled
def mix_back(address: int) -> None:
    own = load(Mixing, address)
    for i in range(len(own.mixed)):
        for level in range(len(own.matrix)):
            add(own.gradients[i], own.mixed_gradients[i, level], own.matrix[level])
