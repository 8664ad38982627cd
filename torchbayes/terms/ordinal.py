"""The terms of an ordinal model that differ from one threshold to the next.

Only a threshold less the predictor matters. So each of these terms puts its mean over the thresholds into mu's
predictor, where the group effects can be conditioned on it. The likelihood gets what is left.
"""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.formula.design import CATEGORY_SPECIFIC, THRESHOLD_SETS, Predictor, Special
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, pad, stack
from torchbayes.parameters import Block, PriorBook, Scalar, Thresholds, Values
from torchbayes.priors import flat
from torchbayes.terms.population import Population
from torchbayes.terms.term import LinearTerm

_UNUSED = 1e6


class ByThreshold(LinearTerm):
    """It adds `loadings @ departures` to a row's thresholds."""

    @abstractmethod
    def loadings(self, rows: Predictor) -> Floats:
        """(row, part)"""

    @abstractmethod
    def departures(self, values: Values) -> list[Value]:
        """(..., threshold) for each part, in portable arithmetic."""


@dataclass(frozen=True, eq=False)
class OrdinalPopulation(Population, ByThreshold):
    """The thresholds are its intercepts. Under `thres(gr = )` each level has a set of its own."""

    intercept: Thresholds
    other_sets: tuple[Thresholds, ...]
    first_guesses: tuple[Floats, ...]  # For each set, the thresholds that fit the categories' shares.

    @property
    def intercepts(self) -> tuple[Block, ...]:
        return self.intercept, *self.other_sets

    @property
    def movers(self) -> tuple[tuple[Block, float] | None, ...]:
        return tuple((block, -1.0 if block in self.intercepts else 1.0) for block in self.blocks)

    def loadings(self, rows: Predictor) -> Floats:
        return rows.special(THRESHOLD_SETS).matrix if self.other_sets else np.ones((len(rows.offset), 1))

    def departures(self, values: Values) -> list[Value]:
        """A set with fewer thresholds than the others is filled up with a value that no row can reach."""
        most = max(block.size for block in self.intercepts)
        sets = zip(self.intercepts, self._means(values), strict=True)
        return [
            pad(values[block.name] - mean[..., None], after=most - block.size, value=_UNUSED) for block, mean in sets
        ]

    def columns(self, rows: Predictor) -> Floats:
        return np.hstack([self.loadings(rows), super().columns(rows)[:, 1:]])

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray]:
        return *rows.matrix.T, *self.loadings(rows).T

    def weights(self, values: Values) -> Value:
        return stack([*(-mean for mean in self._means(values)), *(values[block.name] for block in self.slopes)])

    def start(self, weights: Floats) -> dict[str, Floats]:
        guesses = enumerate(zip(self.intercepts, self.first_guesses, strict=True))
        return super().start(weights) | {block.name: guess - weights[..., k, None] for k, (block, guess) in guesses}

    def derived(self, values: Values) -> dict[str, Tensor]:
        # Thresholds are compared with the linear predictor, not added to it, so the sign turns.
        shift, entries = (
            self._at_centre(values),
            (each for block in self.intercepts for each in values[block.name].unbind(-1)),
        )
        return {name: entry + shift for name, entry in zip(self.uncentred_names, entries, strict=True)}

    def as_reported(self, eta: Tensor, values: Values, rows: Predictor) -> Tensor:
        means = (stack(self._means(values)) * eta.new_tensor(self.loadings(rows))).sum(-1)
        return eta + means + self._at_centre(values)

    def equation(self, rows: Predictor) -> list[str]:
        return self._products(rows)

    def _means(self, values: Values) -> list[Value]:
        return [values[block.name].sum(-1) / block.size for block in self.intercepts]


@dataclass(frozen=True, eq=False)
class CategorySpecific(ByThreshold):
    """cs(x): a coefficient of x for each threshold. As in brms, x is not centred."""

    slopes: tuple[tuple[Scalar, ...], ...]  # By column, and then by threshold.

    @classmethod
    def build(cls, special: Special, num_thresholds: int, suffix: str, book: PriorBook) -> "CategorySpecific":
        def of_column(name: str) -> tuple[Scalar, ...]:
            names = (f"bcs{suffix}_{name}[{k}]" for k in range(1, num_thresholds + 1))
            classes = (f"bcs{suffix}_{name}", f"bcs{suffix}", f"b{suffix}")
            return tuple(book.block(Scalar, each, flat(), classes=classes) for each in names)

        return cls(tuple(map(of_column, special.names)))

    @property
    def blocks(self) -> tuple[Scalar, ...]:
        return tuple(block for column in self.slopes for block in column)

    @property
    def coefficients(self) -> tuple[Scalar, ...]:
        return self.blocks

    @property
    def movers(self) -> tuple[None, ...]:
        return (None,) * len(self.slopes)

    def columns(self, rows: Predictor) -> Floats:
        return rows.special(CATEGORY_SPECIFIC).matrix

    loadings = columns

    def column_of_each(self, rows: Predictor) -> Floats:
        return np.repeat(self.columns(rows), len(self.slopes[0]), axis=1)

    def weights(self, values: Values) -> Value:
        return stack([each.sum(-1) / len(self.slopes[0]) for each in self._vectors(values)])

    def departures(self, values: Values) -> list[Value]:
        return [each.sum(-1)[..., None] / len(self.slopes[0]) - each for each in self._vectors(values)]

    def start(self, weights: Floats) -> dict[str, Floats]:
        return {block.name: weights[..., number] for number, column in enumerate(self.slopes) for block in column}

    def equation(self, rows: Predictor) -> list[str]:
        return [f"bcs_{name}[k] * {name}" for name in rows.special(CATEGORY_SPECIFIC).names]

    def _vectors(self, values: Values) -> list[Value]:
        return [stack([values[block.name] for block in column]) for column in self.slopes]
