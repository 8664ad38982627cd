"""A penalised spline, as a mixed model (Wood 2004): plain coefficients for one part, and normal ones for the rest."""

import math
from dataclasses import dataclass

import numpy as np

from torchbayes.formula.design import Predictor, Special
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, stack
from torchbayes.parameters import Block, Entries, PriorBook, Scalar, Values
from torchbayes.priors import flat
from torchbayes.terms.scaled import ScaledTerm
from torchbayes.terms.term import LinearTerm


@dataclass(frozen=True, eq=False)
class Unpenalised(LinearTerm):
    """The part of a smooth that has no wiggles, such as a straight line."""

    label: str
    slopes: tuple[Scalar, ...]

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "Unpenalised":
        names = (f"bs{suffix}_{special.label}_{number}" for number in range(1, special.matrix.shape[1] + 1))
        classes = (f"bs{suffix}", f"b{suffix}")
        return cls(special.label, tuple(book.block(Scalar, name, flat(), classes=classes) for name in names))

    @property
    def blocks(self) -> tuple[Scalar, ...]:
        return self.slopes

    coefficients = blocks

    @property
    def movers(self) -> tuple[tuple[Block, float], ...]:
        return tuple((block, 1.0) for block in self.slopes)

    def columns(self, rows: Predictor) -> Floats:
        return rows.special(self.label).matrix

    column_of_each = columns

    def weights(self, values: Values) -> Value:
        return stack([values[block.name] for block in self.slopes])

    def start(self, weights: Floats) -> dict[str, Floats]:
        return {block.name: weights[..., number] for number, block in enumerate(self.slopes)}

    def equation(self, rows: Predictor) -> list[str]:
        return [self.label]


@dataclass(frozen=True, eq=False)
class Penalised(ScaledTerm):
    """The wiggles under one of a smooth's penalties. Its label is the smooth's, and then the penalty's number."""

    sd: Scalar

    section = "Smoothing parameters"

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "Penalised":
        label, classes = special.label, (f"sds{suffix}_{special.label.rpartition('_')[0]}", f"sds{suffix}")
        sd = book.block(Scalar, f"sds{suffix}_{label}", book.default_sd, classes=classes, bounds=(0, math.inf))
        return cls(label, Entries.of(f"zs{suffix}_{label}", special.matrix.shape[1]), sd)

    @property
    def scales(self) -> tuple[Block, ...]:
        return (self.sd,)

    @property
    def common_sd(self) -> Scalar:
        return self.sd

    def sds(self, values: Values) -> Value:
        return values[self.sd.name][..., None]

    def start_scales(self) -> dict[str, Floats]:
        return {self.sd.name: np.ones(())}

    def equation(self, rows: Predictor) -> list[str]:
        """Only the first part of a smooth names it."""
        whole, _, number = self.label.rpartition("_")
        return [whole] * (number == "1" and all(each.label != whole for each in rows.specials))
