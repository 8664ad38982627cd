"""A response's likelihood: its family, and where each of the family's parameters comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchbayes.families import Auxiliary, Family, Link, Ordinal, is_built_in
from torchbayes.families.family import observed
from torchbayes.families.links import CONCAVE_PROBABILITY_LINKS
from torchbayes.formula.design import Design, Response
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value, stack
from torchbayes.parameters import Block, Scalar, Simplex, Values
from torchbayes.terms import ByThreshold
from torchbayes.terms.series import Series
from torchbayes.terms.term import without_plate

# What a row can have, beside its response, and leave a normal likelihood quadratic in its mean.
_KEEPS_NORMAL = frozenset({"values", "weights", "se", "is_missing"})

# From the values of the sites and the linear predictors to what a family's distribution is given.
Reader = Callable[[Values, Values], list[Tensor]]


class RowInput(NamedTuple):
    """One number that the compiled likelihood reads for each row: offset + weights @ columns."""

    columns: Floats  # (weight, row)
    weights: Callable[[Values], Value]  # In portable arithmetic.
    offset: float = 0.0
    shift: str | None = None  # The name of its block, if it is a free constant that shifts the response.


class DistributionalParameter(ABC):
    """What a family is given beside its mean."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    @abstractmethod
    def on(self, design: Design, zero: Tensor) -> Reader: ...

    @abstractmethod
    def row_inputs(self, design: Design) -> list[RowInput | str]:
        """The same for the compiled likelihood. A name stands for that linear predictor."""

    def start(self, response: Response) -> dict[str, Floats]:
        """Rough values of its blocks."""
        return {}


@dataclass(frozen=True, eq=False)
class Named(DistributionalParameter):
    """One of the family's auxiliary parameters."""

    family: Family
    name: str

    @property
    def definition(self) -> Auxiliary:
        return self.family.definition(self.name)

    @abstractmethod
    def value(self, values: Values, etas: Values) -> Value:
        """On its natural scale."""


@dataclass(frozen=True, eq=False)
class Constant(Named):
    """The same in every row."""

    block: Scalar

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.block,)

    def value(self, values: Values, etas: Values) -> Value:
        return values[self.block.name]

    def on(self, design: Design, zero: Tensor) -> Reader:
        return lambda values, etas: [self.definition.as_input(values[self.block.name])]

    def row_inputs(self, design: Design) -> list[RowInput | str]:
        ones = np.ones((1, design.num_rows))
        shift = self.block.name if self.definition.is_shift and self.block.size else None
        return [
            RowInput(ones, lambda values: self.definition.as_input(values[self.block.name][..., None]), shift=shift)
        ]

    def start(self, response: Response) -> dict[str, Floats]:
        return {self.block.name: np.asarray(self.family.start(self.name, response))}


@dataclass(frozen=True, eq=False)
class Modelled(Named):
    """From a formula, through its link."""

    @property
    def link(self) -> Link:
        return self.family.link_of(self.name)

    def value(self, values: Values, etas: Values) -> Value:
        return self.definition.from_eta(self.link, etas[self.name])

    def on(self, design: Design, zero: Tensor) -> Reader:
        return lambda values, etas: [self.definition.input_from_eta(self.link, etas[self.name])]

    def row_inputs(self, design: Design) -> list[RowInput | str]:
        return [self.name]


@dataclass(frozen=True, eq=False)
class Known(Named):
    """A number: the sigma that se() switches off, or the `disc` of a model that has no formula for it."""

    number: float

    def value(self, values: Values, etas: Values) -> Value:
        return next(iter(etas.values())).new_full((), self.number)

    def on(self, design: Design, zero: Tensor) -> Reader:
        return Learned((self.definition.as_input(self.number),)).on(design, zero)

    def row_inputs(self, design: Design) -> list[RowInput | str]:
        return Learned((self.definition.as_input(self.number),)).row_inputs(design)


@dataclass(frozen=True, eq=False)
class Learned(DistributionalParameter):
    """Numbers that the family took from the fitted response, such as the knots of a baseline hazard."""

    numbers: tuple[float, ...]

    def on(self, design: Design, zero: Tensor) -> Reader:
        tensors = [zero + number for number in self.numbers]
        return lambda values, etas: tensors

    def row_inputs(self, design: Design) -> list[RowInput | str]:
        return [RowInput(np.zeros((0, design.num_rows)), lambda values: np.zeros(0), each) for each in self.numbers]


@dataclass(frozen=True, eq=False)
class Shares(DistributionalParameter):
    block: Simplex

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.block,)

    def on(self, design: Design, zero: Tensor) -> Reader:
        return lambda values, etas: list(values[self.block.name].unbind(-1))

    def row_inputs(self, design: Design) -> list[RowInput | str]:
        ones = np.ones((1, design.num_rows))
        return [RowInput(ones, partial(self._entry, number)) for number in range(self.block.size + 1)]

    def start(self, response: Response) -> dict[str, Floats]:
        return {self.block.name: np.full(self.block.shape, 1 / (self.block.size + 1))}

    def _entry(self, number: int, values: Values) -> Value:
        return values[self.block.name][..., number, None]


@dataclass(frozen=True, eq=False)
class RowThresholds(DistributionalParameter):
    """An ordinal model's, less what its terms have put into mu."""

    family: Ordinal
    terms: tuple[ByThreshold, ...]

    def on(self, design: Design, zero: Tensor) -> Reader:
        loadings = self._loadings(design)
        if loadings.shape[1] == 1:  # All rows have the same.
            return lambda values, etas: [self._departures(values)[..., 0, :]]
        tensor = zero.new_tensor(loadings)
        return lambda values, etas: [tensor @ without_plate(self._departures(values), 2)]

    def row_inputs(self, design: Design) -> list[RowInput | str]:
        loadings, count = self._loadings(design), len(design.response.levels) - 1
        needed = self.family.needed_thresholds(observed(design.response).astype(np.intp), count)
        return [self._row_input(loadings, np.broadcast_to(numbers, design.num_rows)) for numbers in needed]

    def _row_input(self, loadings: Floats, numbers: Integers) -> RowInput:
        """A column for each part and each threshold that some row needs."""
        used = np.unique(numbers)
        columns = (loadings.T[:, None, :] * (numbers == used[:, None])).reshape(-1, len(numbers))
        parts, thresholds = np.repeat(np.arange(loadings.shape[1]), len(used)), np.tile(used, loadings.shape[1])
        is_read = columns.any(axis=1)
        parts, thresholds = parts[is_read], thresholds[is_read]
        return RowInput(columns[is_read], lambda values: self._departures(values)[..., parts, thresholds])

    def _loadings(self, design: Design) -> Floats:
        return np.hstack([term.loadings(design.predictors[0]) for term in self.terms])

    def _departures(self, values: Values) -> Value:
        return stack([part for term in self.terms for part in term.departures(values)], axis=-2)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """One response's. It reads nothing of a row but its `Response`, and knows its predictors by their `role`."""

    family: Family
    means: tuple[str, ...]  # The names of the linear predictors of mu: one, or one for each category but the first.
    parameters: tuple[DistributionalParameter, ...]  # In the family's order.
    label: str = ""  # Of the response, in a model of several.
    series: Series | None = None  # Without one, its rows are independent given the predictors.

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for parameter in self.parameters for block in parameter.blocks)

    @property
    def named(self) -> dict[str, Named]:
        return {parameter.name: parameter for parameter in self.parameters if isinstance(parameter, Named)}

    @property
    def is_log_concave(self) -> bool:
        """In all the linear predictors together."""
        modelled = (each for each in self.parameters if isinstance(each, Modelled))
        return self.family.is_log_concave and all(
            each.definition.is_separate and each.link.name in CONCAVE_PROBABILITY_LINKS for each in modelled
        )

    @property
    def sigma(self) -> Scalar | None:
        """Its block, if it is one number, and the information about mu is proportional to 1 / sigma²."""
        own = self.named.get("sigma")
        return own.block if isinstance(own, Constant) and self.family.scaled_by_sigma else None

    def rough_eta(self, name: str, response: Response) -> Floats:
        """A finite value of one linear predictor for each row, to start from."""
        if name in self.means:
            family, its_response = self.family.stand_in(response, self.means.index(name))
            return family.working_response(its_response)
        with np.errstate(all="ignore"):
            eta = self.family.link_of(name).forward(np.float64(self.family.start(name, response)))
        return np.full(len(observed(response)), eta)

    def apparent_eta(self, response: Response) -> Floats:
        """What each row by itself says of the first mean's predictor, even where a fit would not start from that."""
        family, its_response = self.family.stand_in(response, 0)
        return family.rough_eta(its_response)

    def within_bounds_of(self, response: Response) -> "Likelihood":
        """With each constant parameter's prior cut where this response would make it impossible."""

        def bounded(parameter: Constant) -> Constant:
            prior = parameter.block.prior.truncated(*parameter.definition.bounds(response))
            return replace(parameter, block=replace(parameter.block, prior=prior))

        return replace(
            self, parameters=tuple(bounded(each) if isinstance(each, Constant) else each for each in self.parameters)
        )

    def row_data(self, response: Response) -> Iterator[np.ndarray]:
        """Every column of the response but its values and weights, so that a new one keeps unlike rows apart."""
        return (column for name, column in response.columns.items() if name not in ("values", "weights"))

    def is_normal(self, response: Response) -> bool:
        """Whether some transform of the response is exactly normal about mu's predictor. A new column says no."""
        is_plain = is_built_in(self.family) and self.family.to_gaussian is not None
        return is_plain and response.columns.keys() <= _KEEPS_NORMAL

    def is_quadratic(self, response: Response) -> bool:
        """Whether it is also of a variance that θ only scales, so that cross-products can stand for the rows."""
        is_modelled = any(isinstance(parameter, Modelled) for parameter in self.parameters)
        return self.is_normal(response) and not is_modelled and not response.se_with_sigma
