"""What a family's formulas are given, and what is asked of them."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from torchbayes.families.links import Link
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.numerics.tails import Tails


class Row(NamedTuple):
    """All that the distribution of a row's response depends on."""

    eta: Value  # The linear predictor of mu; or a tuple, if the family has one for each category but the first.
    auxiliary: tuple[Value, ...]  # On their natural scale.
    known: Value  # See `Response.known`. None stands for zero.

    @property
    def etas(self) -> tuple[Value, ...]:
        return self.eta if isinstance(self.eta, tuple) else (self.eta,)

    def map(self, function: Callable[[Value], Value]) -> "Row":
        eta = tuple(map(function, self.eta)) if isinstance(self.eta, tuple) else function(self.eta)
        return Row(eta, tuple(map(function, self.auxiliary)), None if self.known is None else function(self.known))


class Formulas(Protocol):
    """What censoring, truncation and a distribution need of a `Family`, which explains each."""

    equation: ClassVar[str]
    discrete: ClassVar[bool]
    support: ClassVar[tuple[float, float]]
    mu_range: ClassVar[tuple[float, float]]

    @property
    def link(self) -> Link: ...
    @property
    def has_categories(self) -> bool: ...
    @property
    def has_columns(self) -> bool: ...

    def log_density(self, y: Value, row: Row) -> Value: ...
    def log_tails(self, y: Value, row: Row) -> Tails: ...
    def draw(self, rng: np.random.Generator, row: Row) -> Floats: ...
    def mean(self, row: Row) -> Value: ...
    def variance(self, row: Row) -> Value: ...
    def truncated_mean(self, row: Row, bounds: Any) -> Floats: ...
