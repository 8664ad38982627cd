"""The intercept and the population-level coefficients."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Predictor
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, stack
from torchbayes.parameters import Block, Ordered, Scalar, Values
from torchbayes.terms.term import LinearTerm


@dataclass(frozen=True, eq=False)
class Population(LinearTerm):
    """Intercept + (X - centre) b. As in brms, the intercept that has a prior is the one at the predictors' means."""

    intercept: Block | None
    slopes: tuple[Scalar, ...]
    centre: Floats  # (coefficient,); zeros where there is no intercept.
    uncentred_names: tuple[str, ...]  # Of the intercept at zero: `b_Intercept`.

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.intercept, *self.slopes) if self.intercept else self.slopes

    @property
    def coefficients(self) -> tuple[Scalar, ...]:
        return self.slopes

    @property
    def movers(self) -> tuple[tuple[Block, float] | None, ...]:
        return tuple((block, 1.0) for block in self.blocks)

    def columns(self, rows: Predictor) -> Floats:
        first = int(self.intercept is not None)
        columns = np.empty((len(rows.matrix), first + len(self.slopes)), order="F")
        columns[:, :first] = 1
        np.subtract(rows.matrix, self.centre, out=columns[:, first:])
        return columns

    def column_of_each(self, rows: Predictor) -> Floats:
        return rows.matrix

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray]:
        return rows.matrix.T

    def weights(self, values: Values) -> Value:
        return stack([values[block.name] for block in self.blocks])

    def start(self, weights: Floats) -> dict[str, Floats]:
        return {block.name: weights[..., number] for number, block in enumerate(self.blocks)}

    def derived(self, values: Values) -> dict[str, Tensor]:
        return (
            {self.uncentred_names[0]: values[self.intercept.name] - self._at_centre(values)} if self.intercept else {}
        )

    def as_reported(self, eta: Tensor, values: Values) -> Tensor:
        """The whole predictor, on the scale of the reported parameters."""
        return eta

    def equation(self, rows: Predictor) -> list[str]:
        return [self.intercept.name, *self._products(rows)] if self.intercept else self._products(rows)

    def _products(self, rows: Predictor) -> list[str]:
        return [
            f"{block.name} * " + (f"({name} {'-+'[int(mean < 0)]} {abs(mean):.6g})" if abs(mean) > 1e-12 else name)
            for name, block, mean in zip(rows.coefficients, self.slopes, self.centre, strict=True)
        ]

    def _at_centre(self, values: Values) -> Value:
        return sum(values[block.name] * mean for block, mean in zip(self.slopes, self.centre, strict=True))


@dataclass(frozen=True, eq=False)
class OrdinalPopulation(Population):
    """Only the thresholds less the predictor matter. So minus their mean is the intercept, and the family gets them
    centred."""

    intercept: Ordered
    first_guess: Floats  # The thresholds that fit the categories' shares.

    @property
    def movers(self) -> tuple[tuple[Block, float] | None, ...]:
        return ((self.intercept, -1.0), *super().movers[1:])

    def weights(self, values: Values) -> Value:
        return stack([-self.mean_threshold(values), *(values[block.name] for block in self.slopes)])

    def start(self, weights: Floats) -> dict[str, Floats]:
        return super().start(weights) | {self.intercept.name: self.first_guess - weights[..., :1]}

    def derived(self, values: Values) -> dict[str, Tensor]:
        # Thresholds are compared with the linear predictor, not added to it, so the sign turns.
        shift, thresholds = self._at_centre(values), values[self.intercept.name]
        return {name: thresholds[..., number] + shift for number, name in enumerate(self.uncentred_names)}

    def as_reported(self, eta: Tensor, values: Values) -> Tensor:
        return eta + self.mean_threshold(values) + self._at_centre(values)

    def equation(self, rows: Predictor) -> list[str]:
        return self._products(rows)

    def mean_threshold(self, values: Values) -> Value:
        return values[self.intercept.name].sum(-1) / self.intercept.size
