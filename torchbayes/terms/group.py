"""Group effects: r[level] = diag(sd) L z[level], with z standard normal."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbayes.formula.design import GroupTerm, Predictor
from torchbayes.numerics.ops import Value, concatenate, pad, stack
from torchbayes.parameters import Block, Correlation, Scalar, Values
from torchbayes.terms.term import Contribution, Term


@dataclass(frozen=True, eq=False)
class GroupBlock:
    """The effects of one grouping factor that share a covariance. It belongs to the model, and terms refer to it."""

    label: str  # "Subject", or "Subject__sigma".
    num_levels: int
    sds: tuple[Scalar, ...]
    correlations: tuple[Correlation | None, ...]  # One for each run of coefficients; None where the run has one.

    @property
    def standard_site(self) -> str:
        return f"z_{self.label}"

    @property
    def effects_site(self) -> str:
        return f"r_{self.label}"

    def scale_factor(self, values: Values) -> Value:
        """Λ = diag(sd) L, the Cholesky factor of the covariance of one level's effects, in portable arithmetic."""
        sds, rows, start = stack([values[sd.name] for sd in self.sds]), [], 0
        for correlation in self.correlations:
            size = correlation.dimension if correlation else 1
            own = sds[..., start : start + size, None]
            own = own * values[correlation.name] if correlation else own
            rows.append(pad(own, before=start, after=len(self.sds) - start - size))
            start += size
        return concatenate(rows, axis=-2)


@dataclass(frozen=True, eq=False)
class GroupEffects(Term):
    """What a block's effects add to one linear predictor. It reads them as (..., level, coefficient)."""

    block: GroupBlock
    group: str

    is_linear = True

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def on(self, rows: Predictor, zero: Tensor) -> Contribution | None:
        if not (term := self._own(rows)):
            return None
        index = torch.tensor(term.index, device=zero.device)
        columns = [
            None if (column == 1).all() else zero.new_tensor(np.ascontiguousarray(column)) for column in term.matrix.T
        ]

        def contribution(values: Values) -> Tensor:
            total = None
            for effect, column in zip(values[self.block.effects_site].unbind(-1), columns, strict=True):
                by_row = effect.gather(-1, index.expand(*effect.shape[:-1], -1))
                if total is None:
                    total = by_row if column is None else by_row * column
                else:
                    total = total + by_row if column is None else torch.addcmul(total, by_row, column)
            return total  # type: ignore[return-value]

        return contribution

    def equation(self, rows: Predictor) -> list[str]:
        names = term.coefficients if (term := self._own(rows)) else ()
        return [
            f"{self.block.effects_site}[{self.group},{name}]" + f" * {name}" * (name != "Intercept") for name in names
        ]

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray]:
        return (term.index, *term.matrix.T) if (term := self._own(rows)) else ()

    def _own(self, rows: Predictor) -> GroupTerm | None:
        """A prediction can leave a grouping factor out."""
        return next((term for term in rows.groups if term.group == self.group), None)
