"""Monotonic effects of an ordered predictor (Bürkner and Charpentier 2020).

With categories 0 to D, the term is b D (ζ₁ + ... + ζₓ), where the shares ζ add up to one. So b is the mean change from
one category to the next, and ζ says how the whole change is spread over the steps. Each step has a column, which is 1
in the rows that have passed it, and the weight b D ζ.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchbayes.formula.design import Predictor, Special
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.parameters import Block, PriorBook, Scalar, Simplex, Values
from torchbayes.priors import Prior, flat
from torchbayes.terms.term import LinearTerm

_EVEN_PART = 0.1  # Of a start's shares, which keeps them all above zero.


@dataclass(frozen=True, eq=False)
class Monotonic(LinearTerm):
    label: str  # "mo(Age)"
    slope: Scalar
    shares: Simplex

    section = "Monotonic simplex parameters"

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "Monotonic":
        name = f"simo{suffix}_{special.label}"
        steps = tuple(f"{name}[{step}]" for step in range(1, special.matrix.shape[1] + 1))
        slope = book.block(Scalar, f"bsp{suffix}_{special.label}", flat(), classes=(f"b{suffix}",))
        shares = book.block(
            Simplex, name, Prior("dirichlet", (1,)), parameter_names=steps, classes=(name, f"simo{suffix}")
        )
        return cls(special.label, slope, shares)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.slope, self.shares

    @property
    def coefficients(self) -> tuple[Scalar, ...]:
        return (self.slope,)

    @property
    def movers(self) -> tuple[None, ...]:
        return (None,) * self._num_steps

    def columns(self, rows: Predictor) -> Floats:
        return rows.special(self.label).matrix

    def column_of_each(self, rows: Predictor) -> Floats:
        """At even shares."""
        return self.columns(rows).sum(axis=1, keepdims=True)

    def weights(self, values: Values) -> Value:
        return (self._num_steps * values[self.slope.name])[..., None] * values[self.shares.name]

    def start(self, weights: Floats) -> dict[str, Floats]:
        return {self.slope.name: weights.mean(axis=-1), self.shares.name: np.full(weights.shape, 1 / self._num_steps)}

    def other_starts(self, weights: Floats) -> Iterator[dict[str, Floats]]:
        """Data that rise and then fall can be fitted by their rise or by their fall."""
        for steps in (weights.clip(min=0), weights.clip(max=0)) if weights.min() < 0 < weights.max() else ():
            shares = (1 - _EVEN_PART) * steps / steps.sum() + _EVEN_PART / self._num_steps
            yield {self.slope.name: steps.mean(), self.shares.name: shares}

    def equation(self, rows: Predictor) -> list[str]:
        return [f"{self.slope.name} * {self.label}"]

    @property
    def _num_steps(self) -> int:
        return len(self.shares.parameter_names)
