"""The coefficients of `me()` and `mi()`, which multiply a variable's true value.

As a linear term they multiply the value as measured, so that least squares and the checks of flat priors see what
they would of a plain predictor. The completion then puts the true value in its place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Predictor, Special
from torchbayes.formula.latent import NOISY
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, stack
from torchbayes.parameters import Block, PriorBook, Scalar, Values
from torchbayes.priors import flat
from torchbayes.terms.term import Completion, LinearTerm, RecordedTerm


@dataclass(frozen=True, eq=False)
class Noisy(LinearTerm, RecordedTerm):
    slopes: tuple[Scalar, ...]
    variables: tuple[tuple[str, ...], ...]  # For each slope, the labels of those that it multiplies.

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "Noisy":
        slopes = (book.block(Scalar, f"bsp{suffix}_{name}", flat(), classes=(f"b{suffix}",)) for name in special.names)
        return cls(tuple(slopes), special.details)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.slopes

    @property
    def coefficients(self) -> tuple[Scalar, ...]:
        return self.slopes

    @property
    def movers(self) -> tuple[tuple[Block, float], ...]:
        return tuple((block, 1.0) for block in self.slopes)

    def columns(self, rows: Predictor) -> Floats:
        return rows.special(NOISY).matrix[:, : len(self.slopes)]

    column_of_each = columns

    def row_data(self, rows: Predictor) -> None:  # type: ignore[override]
        return None

    def weights(self, values: Values) -> Value:
        return stack([values[block.name] for block in self.slopes])

    def start(self, weights: Floats) -> dict[str, Floats]:
        return {block.name: weights[..., number] for number, block in enumerate(self.slopes)}

    def completion(self, rows: Predictor, zero: Tensor) -> Completion:
        measured, others = zero.new_tensor(np.ascontiguousarray(rows.special(NOISY).matrix.T)).split(len(self.slopes))
        parts = list(zip(self.slopes, self.variables, measured, others, strict=True))
        return lambda values, known: sum(  # type: ignore[return-value]
            values[slope.name] * (other * math.prod(known[label] for label in labels) - column)
            for slope, labels, column, other in parts
        )

    def derivatives(self, rows: Predictor, zero: Tensor) -> Callable[[Values], dict[str, Tensor]]:
        """Of the predictor by each variable, where no slope multiplies more than one."""
        others = zero.new_tensor(np.ascontiguousarray(rows.special(NOISY).matrix.T[len(self.slopes) :]))

        def by_variable(values: Values) -> dict[str, Tensor]:
            found: dict[str, Tensor] = {}
            for slope, (label,), other in zip(self.slopes, self.variables, others, strict=True):
                found[label] = found.get(label, 0.0) + values[slope.name] * other
            return found

        return by_variable

    def equation(self, rows: Predictor) -> list[str]:
        return [f"{slope.name} * {name}" for slope, name in zip(self.slopes, rows.special(NOISY).names, strict=True)]
