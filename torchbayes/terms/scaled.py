"""Terms that are linear given their scales: columns @ (sds ∘ z), with z standard normal."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from torchbayes.formula.design import Predictor
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.parameters import Block, Entries, Scalar, Values
from torchbayes.terms.term import LinearTerm


@dataclass(frozen=True, eq=False)
class ScaledTerm(LinearTerm):
    """Its z get a normal conditional distribution, as group effects do, which removes the funnel below its scales."""

    label: str  # Of its `Special` columns.
    standard: Entries  # z

    @property
    @abstractmethod
    def scales(self) -> tuple[Block, ...]: ...

    @abstractmethod
    def sds(self, values: Values) -> Value:
        """(..., column or 1), in portable arithmetic. They may depend on the family's parameters too."""

    @abstractmethod
    def start_scales(self) -> dict[str, Floats]:
        """Plausible values. That of `common_sd` is then fitted to the data."""

    @property
    def common_sd(self) -> Scalar | None:
        """The block, if there is one, that multiplies all the sds."""
        return None

    @property
    def beside_sd(self) -> tuple[Block, ...]:
        """The scales that `common_sd` makes up for, such as length scales."""
        return tuple(block for block in self.scales if block is not self.common_sd) if self.common_sd else ()

    @property
    def is_wide(self) -> bool:
        """Whether its weights are better standardised one by one than together."""
        return False

    @property
    def blocks(self) -> tuple[Block, ...]:
        return *self.scales, self.standard

    @property
    def movers(self) -> tuple[None, ...]:
        return (None,) * self.standard.size

    def columns(self, rows: Predictor) -> Floats:
        return rows.special(self.label).matrix

    def weights(self, values: Values) -> Value:
        return self.sds(values) * values[self.standard.name]

    def start(self, weights: Floats) -> dict[str, Floats]:
        return {self.standard.name: np.zeros(weights.shape)}

    def equation(self, rows: Predictor) -> list[str]:
        return [self.label]
