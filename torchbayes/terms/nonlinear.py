"""A non-linear formula: an expression of other linear predictors and of data."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Predictor, Special
from torchbayes.formula.expression import Expression
from torchbayes.parameters import Block, PriorBook
from torchbayes.terms.term import Completion, RecordedTerm


@dataclass(frozen=True, eq=False)
class Nonlinear(RecordedTerm):
    label: str
    expression: Expression
    fixed: frozenset[str] = frozenset()  # The parameters in which nothing is estimated.

    @classmethod
    def build(cls, special: Special, suffix: str, book: PriorBook) -> "Nonlinear":
        return cls(special.label, special.details)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def completion(self, rows: Predictor, zero: Tensor) -> Completion:
        # A column that is constant costs the recorded likelihood nothing for each row.
        matrix = rows.special(self.label).matrix
        columns = [zero.new_tensor(np.ascontiguousarray(each if np.ptp(each) else each[:1])) for each in matrix.T]
        return lambda values, known: self.expression.value(known, columns, self.fixed)

    def equation(self, rows: Predictor) -> list[str]:
        return [self.expression.text]
