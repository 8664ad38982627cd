"""The scales that the conditionals read from the tape: a group term's Λ, and κ."""

from typing import NamedTuple

from torchbayes.engines.native.kernels.tape import Tape
from torchbayes.numerics.native import Matrix, WordMatrix, compiled, inlined, load


class ScaleFactor(NamedTuple):
    tape: int
    slots: WordMatrix
    num_full: int  # Λ is lower triangular but for so many first rows.
    # Workspace.
    scale: Matrix  # Λ
    gradient: Matrix


@inlined
def row_length(address: int, row: int) -> int:
    own = load(ScaleFactor, address)
    return len(own.scale) if row < own.num_full else row + 1


@compiled
def read_scale(address: int) -> None:
    own = load(ScaleFactor, address)
    values = load(Tape, own.tape).values
    for i in range(len(own.scale)):
        for j in range(row_length(address, i)):
            own.scale[i, j] = values[own.slots[i, j]]


@compiled
def return_scale_gradient(address: int) -> None:
    own = load(ScaleFactor, address)
    gradients = load(Tape, own.tape).gradients
    for i in range(len(own.scale)):
        for j in range(row_length(address, i)):
            gradients[own.slots[i, j]] += own.gradient[i, j]


@inlined
def find_kappa(tape: int, sigma: int) -> float:
    """1/σ², given σ's slot; or 1 if that is -1."""
    return 1.0 if sigma < 0 else 1 / load(Tape, tape).values[sigma] ** 2


@inlined
def return_kappa_gradient(tape: int, sigma: int, log_kappa_gradient: float) -> None:
    own = load(Tape, tape)
    if sigma >= 0:
        own.gradients[sigma] -= 2 * log_kappa_gradient / own.values[sigma]
