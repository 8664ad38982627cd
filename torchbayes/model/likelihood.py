"""A response's likelihood: its family, and where each of the family's parameters comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchbayes.families import Family
from torchbayes.families.family import observed
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.parameters import Block, Scalar, Values
from torchbayes.terms import OrdinalPopulation

# What a row can have, beside its response, and leave a normal likelihood quadratic in its mean.
_KEEPS_NORMAL = frozenset({"values", "weights", "se"})


class RowInput(NamedTuple):
    """One number that the compiled likelihood reads for each row: weights @ columns."""

    columns: Floats  # (weight, row)
    weights: Callable[[Values], Value]  # In portable arithmetic.


class DistributionalParameter(ABC):
    """A parameter of the family beside mu."""

    name: str

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    @abstractmethod
    def value(self, values: Values, etas: Values) -> Tensor:
        """Given the values of the sites and the linear predictors."""

    def row_inputs(self, response: Response) -> list[RowInput]:
        """Empty if a linear predictor of its own gives it."""
        return []


@dataclass(frozen=True, eq=False)
class Constant(DistributionalParameter):
    """The same in every row."""

    name: str
    block: Scalar

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.block,)

    def value(self, values: Values, etas: Values) -> Tensor:
        return values[self.name]

    def row_inputs(self, response: Response) -> list[RowInput]:
        return [RowInput(np.ones((1, len(observed(response)))), lambda values: values[self.name][..., None])]


@dataclass(frozen=True, eq=False)
class Modelled(DistributionalParameter):
    """From a formula, through its link."""

    name: str
    family: Family

    def value(self, values: Values, etas: Values) -> Tensor:
        return self.family.definition(self.name).from_eta(etas[self.name])


@dataclass(frozen=True, eq=False)
class Absent(DistributionalParameter):
    """Zero: the sigma that se() switches off."""

    name: str

    def value(self, values: Values, etas: Values) -> Tensor:
        return etas["mu"].new_zeros(())

    def row_inputs(self, response: Response) -> list[RowInput]:
        return [RowInput(np.zeros((0, len(observed(response)))), lambda values: np.zeros(0))]


@dataclass(frozen=True, eq=False)
class Thresholds(DistributionalParameter):
    """An ordinal model's, less their mean, which is in mu."""

    name: str
    population: OrdinalPopulation

    def value(self, values: Values, etas: Values) -> Tensor:
        return self._centred(values)

    def row_inputs(self, response: Response) -> list[RowInput]:
        """The threshold below each row's category, and the one above it."""
        numbers = np.arange(self.population.intercept.size)[:, None]
        sides = (np.clip(observed(response) - gap, 0, len(numbers) - 1) for gap in (2, 1))
        return [RowInput((numbers == side).astype(float), self._centred) for side in sides]

    def _centred(self, values: Values) -> Value:
        return values[self.population.intercept.name] - self.population.mean_threshold(values)[..., None]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Its rows are independent given the linear predictors, and it reads nothing of a row but its `Response`."""

    family: Family
    parameters: tuple[DistributionalParameter, ...]  # In the family's order.

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for parameter in self.parameters for block in parameter.blocks)

    def within_bounds_of(self, response: Response) -> "Likelihood":
        """With each constant parameter's prior cut where this response would make it impossible."""

        def bounded(parameter: Constant) -> Constant:
            definition = self.family.definition(parameter.name)
            prior = parameter.block.prior.truncated(definition.lower, definition.upper(response))
            return replace(parameter, block=replace(parameter.block, prior=prior))

        return replace(
            self, parameters=tuple(bounded(each) if isinstance(each, Constant) else each for each in self.parameters)
        )

    def row_data(self, response: Response) -> Iterator[np.ndarray]:
        """Every column of the response but its values and weights, so that a new one keeps unlike rows apart."""
        return (column for name, column in response.columns.items() if name not in ("values", "weights"))

    def is_normal(self, response: Response) -> bool:
        """Whether some transform of the response is exactly normal about mu's predictor. A new column says no."""
        return self.family.to_gaussian is not None and response.columns.keys() <= _KEEPS_NORMAL

    def is_quadratic(self, response: Response) -> bool:
        """Whether it is also of a variance that θ only scales, so that cross-products can stand for the rows."""
        is_modelled = any(isinstance(parameter, Modelled) for parameter in self.parameters)
        return self.is_normal(response) and not is_modelled and not response.se_with_sigma
