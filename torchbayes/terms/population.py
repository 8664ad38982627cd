"""The intercept and the population-level coefficients."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Predictor
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, stack
from torchbayes.parameters import Block, Scalar, Values
from torchbayes.terms.shrinkage import Shrunk
from torchbayes.terms.term import LinearTerm


@dataclass(frozen=True, eq=False)
class Population(LinearTerm):
    """Intercept + (X - centre) b. As in brms, the intercept that has a prior is the one at the predictors' means."""

    intercept: Block | None
    slopes: tuple[Scalar, ...]
    centre: Floats  # (coefficient,); zeros where there is no intercept.
    uncentred_names: tuple[str, ...]  # Of the intercept at zero: `b_Intercept`.
    shrunk: Shrunk | None = field(
        default=None, kw_only=True
    )  # The term that has the coefficients in place of `slopes`.

    @property
    def intercepts(self) -> tuple[Block, ...]:
        return (self.intercept,) if self.intercept else ()

    @property
    def intercept_names(self) -> tuple[str, ...]:
        """One for each of the `uncentred_names`."""
        return tuple(name for block in self.intercepts for name in block.parameter_names)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return *self.intercepts, *self.slopes

    @property
    def coefficients(self) -> tuple[Scalar, ...]:
        return self.slopes

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        return self.shrunk.names if self.shrunk else super().coefficient_names

    @property
    def movers(self) -> tuple[tuple[Block, float] | None, ...]:
        return tuple((block, 1.0) for block in self.blocks)

    def columns(self, rows: Predictor) -> Floats:
        first = int(self.intercept is not None)
        columns = np.empty((len(rows.matrix), first + len(self.slopes)), order="F")
        columns[:, :first] = 1
        np.subtract(self.column_of_each(rows), self.centre[: len(self.slopes)], out=columns[:, first:])
        return columns

    def column_of_each(self, rows: Predictor) -> Floats:
        return rows.matrix[:, : len(self.slopes)]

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

    def as_reported(self, eta: Tensor, values: Values, rows: Predictor) -> Tensor:
        """The whole predictor, on the scale of the reported parameters."""
        return eta

    def equation(self, rows: Predictor) -> list[str]:
        return [self.intercept.name, *self._products(rows)] if self.intercept else self._products(rows)

    def _products(self, rows: Predictor) -> list[str]:
        return [
            f"{own} * " + (f"({name} {'-+'[int(mean < 0)]} {abs(mean):.6g})" if abs(mean) > 1e-12 else name)
            for name, own, mean in zip(rows.coefficients, self.coefficient_names, self.centre, strict=True)
        ]

    def _at_centre(self, values: Values) -> Value:
        if self.shrunk:
            return self.shrunk.at_centre(values)
        return sum(values[block.name] * mean for block, mean in zip(self.slopes, self.centre, strict=True))


@dataclass(frozen=True, eq=False)
class ComponentPopulation(Population):
    """Of one component of a mixture. Its intercept is one entry of a block that keeps them all in order."""

    intercept: Block
    number: int
    first_guess: Floats  # Of the whole block.

    @property
    def intercept_names(self) -> tuple[str, ...]:
        return (self.intercept.parameter_names[self.number],)

    @property
    def movers(self) -> tuple[tuple[Block, float] | None, ...]:
        return None, *super().movers[1:]

    def weights(self, values: Values) -> Value:
        return super().weights(self._with_own_entry(values))

    def start(self, weights: Floats) -> dict[str, Floats]:
        return super().start(weights) | {self.intercept.name: self.first_guess}

    def derived(self, values: Values) -> dict[str, Tensor]:
        return super().derived(self._with_own_entry(values))

    def equation(self, rows: Predictor) -> list[str]:
        return [*self.intercept_names, *self._products(rows)]

    def _with_own_entry(self, values: Values) -> Values:
        return {**values, self.intercept.name: values[self.intercept.name][..., self.number]}
