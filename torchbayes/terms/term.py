"""What every term is, and what it may declare in order to be fitted faster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar

import numpy as np
from torch import Tensor

from torchbayes.formula.design import Predictor
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.parameters import Block, Scalar, Values

# From the values of the sites to (..., row). Values follow Pyro's plates: see `model.equations`.
Contribution = Callable[[Values], Tensor]
# The same from those, and from its response's other predictors and the true values of me() and mi(), by name.
Completion = Callable[[Values, Mapping[str, Tensor]], Tensor]


class Term(ABC):
    """One summand of a linear predictor. It holds its parameters, and is given rows to work on.

    `blocks`, `on` and `equation` are all that a term needs. It then runs in the Pyro model, and so is fitted by the
    torch engine, predicts, and is plotted and cross-validated. A shortcut is taken only if every term declares it safe.
    """

    # Whether the compiled engine can take it, as a `LinearTerm`, a `RecordedTerm` or group effects.
    is_linear: ClassVar[bool] = False
    # The heading under which a fit prints its parameters, other than its `coefficients`.
    section: ClassVar[str] = "Other parameters"

    @property
    @abstractmethod
    def blocks(self) -> tuple[Block, ...]: ...

    @abstractmethod
    def on(self, rows: Predictor, zero: Tensor) -> Contribution | None:
        """Its part of these rows' predictor, on the device of `zero`. None if it has none."""

    @abstractmethod
    def equation(self, rows: Predictor) -> list[str]:
        """Its summands, as `print(model)` shows them."""

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray] | None:
        """Columns such that rows which agree in all of them get the same part. None if rows must not be merged."""
        return None

    @property
    def coefficients(self) -> tuple[Scalar, ...]:
        """Those of its blocks that are population-level effects."""
        return ()

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        return tuple(block.name for block in self.coefficients)

    @property
    def scales(self) -> tuple[Block, ...]:
        """Those of its blocks that say how far its others spread."""
        return ()

    @property
    def derived_names(self) -> tuple[str, ...]:
        """Of what is `derived`, other than coefficients, and shown in a summary."""
        return ()

    @property
    def detail_names(self) -> tuple[str, ...]:
        """Of what is `derived`, and left out of a summary."""
        return ()

    def column_of_each(self, rows: Predictor) -> Floats:
        """(row, coefficient): what each of its `coefficients` multiplies."""
        return np.zeros((len(rows.offset), 0))

    def derived(self, values: Values) -> dict[str, Tensor]:
        """Parameters that are reported but not sampled."""
        return {}


class RecordedTerm(Term):
    """A term that acts on more than its own predictor's row: it reads other predictors, or ties rows together.

    The compiled engine then runs a record of the Pyro model's own likelihood, in place of the family's row kernel.
    """

    is_linear = True

    def on(self, rows: Predictor, zero: Tensor) -> Contribution | None:
        return None

    def completion(self, rows: Predictor, zero: Tensor) -> Completion | None:
        """What it adds to the predictor once the linear terms are known."""
        return None

    def guesses(self) -> Iterator[dict[str, Floats]]:
        """Values of its blocks to start from, and then any that may lie in other modes."""
        return iter(())


class LinearTerm(Term):
    """columns @ weights, where the columns are data and the weights are any function of the term's blocks."""

    is_linear = True

    @abstractmethod
    def columns(self, rows: Predictor) -> Floats:
        """(row, weight)"""

    @abstractmethod
    def weights(self, values: Values) -> Value:
        """(..., weight), in portable arithmetic."""

    @abstractmethod
    def start(self, weights: Floats) -> dict[str, Floats]:
        """Values of its blocks that give about these (..., weight)."""

    @property
    @abstractmethod
    def movers(self) -> tuple[tuple[Block, float] | None, ...]:
        """For each weight: the block whose first coordinate is added to it, times a sign, if there is one."""

    def other_starts(self, weights: Floats) -> Iterator[dict[str, Floats]]:
        """Values of its blocks that may lie in different modes, given the weights that fit the data best."""
        return iter(())

    def on(self, rows: Predictor, zero: Tensor) -> Contribution | None:
        columns = zero.new_tensor(np.ascontiguousarray(self.columns(rows).T))
        return (lambda values: without_plate(self.weights(values), 1) @ columns) if len(columns) else None

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray]:
        return self.columns(rows).T


def without_plate(value: Tensor, event_dims: int) -> Tensor:
    """Drop the dimension of size 1 that Pyro keeps free for plates in a batch of draws."""
    return value.squeeze(-event_dims - 1) if value.dim() > event_dims else value
