"""A family at given parameter values, as a Pyro distribution."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from torchbayes.families.intervals import Bounds, Cuts, log_censored
from torchbayes.families.row import Formulas, Row
from torchbayes.families.truncation import draw_truncated
from torchbayes.formula.design import OBSERVED
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.seeding import generator_from_torch
from torchbayes.numerics.tails import Tails

UNBOUNDED = Bounds()


class FamilyDistribution(TorchDistribution):
    """Censoring changes only `log_prob`: means and draws are those of the uncensored response."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        family: Formulas,
        row: Row,
        censoring: Tensor | None = None,
        upper: Tensor | None = None,
        censored_rows: Tensor | None = None,
        bounds: Bounds = UNBOUNDED,
    ) -> None:
        self.family, self.row, self.bounds = family, row, bounds
        self.censoring, self.upper, self.censored_rows = censoring, upper, censored_rows
        shapes = (value.shape for value in (*row.etas, *row.auxiliary, row.known, *bounds) if value is not None)
        event_shape = torch.Size([len(row.etas) + 1] if family.has_columns else [])
        super().__init__(torch.Size(np.broadcast_shapes(*shapes)), event_shape, validate_args=False)

    def __repr__(self) -> str:
        return f"{self.family.equation} of shape {tuple(self.batch_shape)}"

    @property
    def support(self) -> constraints.Constraint:
        each = constraints.nonnegative_integer if self.family.discrete else constraints.real
        return constraints.independent(each, 1) if self.family.has_columns else each

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def log_prob(self, value: Tensor) -> Tensor:
        result = self.family.log_density(value.unbind(-1) if self.family.has_columns else value, self.row)
        result = result.expand(np.broadcast_shapes(result.shape, self.batch_shape))
        cuts = Cuts.of(self.family, self.row, self.bounds)
        if self.censoring is not None:
            result = self._with_censored(result, value, self.censoring, cuts)
        return result - cuts.log_mass() if self.bounds.exist else result

    def _with_censored(self, exact: Tensor, value: Tensor, censoring: Tensor, cuts: Cuts) -> Tensor:
        def of(y: Tensor, row: Row, codes: Tensor, upper: Tensor | None, cuts: Cuts) -> Tensor:
            at_upper = None if upper is None else self.family.log_tails(upper, row)
            return log_censored(self.family.log_tails(y, row), codes, at_upper, cuts)

        if (rows := self.censored_rows) is None:
            censored = of(value, self.row, censoring, self.upper, cuts)
            return torch.where(censoring == OBSERVED, exact, censored)

        def take(values: Tensor) -> Tensor:
            return values if values.ndim == 0 or values.shape[-1] == 1 else values.index_select(-1, rows)

        upper = None if self.upper is None else take(self.upper)
        cuts = Cuts(*(each and Tails(*map(take, each)) for each in cuts))
        censored = of(take(value), self.row.map(take), take(censoring), upper, cuts)
        return exact.index_copy(-1, rows, censored.expand(*exact.shape[:-1], len(rows)))

    @property
    def mean(self) -> Tensor:
        """With a last dimension for the categories, if the family has them."""
        if self.bounds.exist:
            with np.errstate(all="ignore"):
                mean = self.family.truncated_mean(*self._arrays(lambda value: value.numpy(force=True)))
            return self.row.eta.new_tensor(mean).expand(self.batch_shape)
        return self.family.mean(self.row).expand((*self.batch_shape, *[-1] * self.family.has_categories))

    @property
    def variance(self) -> Tensor:
        if self.bounds.exist:
            raise NotImplementedError("The variance of a truncated response is not known. Take that of its draws.")
        return self.family.variance(self.row).expand(self.batch_shape)

    def draw(self, rng: np.random.Generator) -> Floats:
        """One draw of the batch shape, NaN where a parameter is invalid. No global random state is touched."""

        def draws_of(row: Row, bounds: Bounds) -> Floats:
            return draw_truncated(self.family, rng, row, bounds) if bounds.exist else self.family.draw(rng, row)

        def spread(value: Tensor) -> Floats:
            return np.broadcast_to(value.numpy(force=True), self.batch_shape)

        with np.errstate(all="ignore"):
            valid = np.broadcast_to(self._is_valid(), self.batch_shape)
            if valid.all():
                return np.asarray(draws_of(*self._arrays(spread)), dtype=float)
            draws = np.full(self.shape(), math.nan)
            draws[valid] = draws_of(*self._arrays(lambda value: spread(value)[valid]))
        return draws

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self.expand((*sample_shape, *self.batch_shape)).draw(generator_from_torch())
        return torch.as_tensor(draws).to(self.row.etas[0])

    def _is_valid(self) -> np.ndarray:
        row, (low, high) = self.row.map(lambda value: value.numpy(force=True)), self.family.mu_range
        mu = self.family.link.mean(row.etas[0])
        valid = (mu >= low) & (mu <= high)
        for value in (*row.etas[1:], *row.auxiliary):
            valid = valid & ~np.isnan(value)
        return valid

    def _arrays(self, convert: Callable[[Tensor], Floats]) -> tuple[Row, Bounds]:
        return self.row.map(convert), Bounds(*(None if each is None else convert(each) for each in self.bounds))
