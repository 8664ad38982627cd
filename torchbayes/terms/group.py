"""Group effects: r = M z Λ', with Λ = diag(sd) L, and one row of z for each level.

z is standard normal or, under `dist = "student"`, each row is a multivariate t. M is the identity or, under `cov = A`,
a matrix with M M' = A.

Under `(1 | p | g)` several blocks share one L. Each has its own rows of Λ, which also reach the z of the blocks
before it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from torchbayes.formula.design import GroupTerm, Predictor
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, concatenate, like, pad, stack
from torchbayes.parameters import Block, Correlation, Scalar, Values
from torchbayes.terms.term import Contribution, Term


@dataclass(frozen=True, eq=False)
class GroupBlock:
    """The effects of one grouping factor that share a covariance. It belongs to the model, and terms refer to it."""

    label: str  # "Subject", or "Subject__sigma".
    num_levels: int
    sds: tuple[Scalar, ...]
    correlations: tuple[Correlation | None, ...]  # One for each run of coefficients; None where the run has one.
    df: Scalar | None = None
    mixing: Floats | None = None  # M
    shared: Correlation | None = None  # In place of `correlations`, with
    earlier: tuple["GroupBlock", ...] = ()  # the blocks that come before this one in it.
    borrows: bool = False  # Whether a shared one is listed with another block: that of the first formula.

    @property
    def standard_site(self) -> str:
        return f"z_{self.label}"

    @property
    def effects_site(self) -> str:
        return f"r_{self.label}"

    @property
    def scales(self) -> tuple[Block, ...]:
        return *self.sds, *(
            block for block in (*self.correlations, None if self.borrows else self.shared, self.df) if block
        )

    @property
    def correlated(self) -> Iterator[tuple[Correlation, tuple[Scalar, ...]]]:
        """Each correlation matrix, with the sds of its rows. Those of a shared one go as far as this block's own."""
        if self.shared:
            yield self.shared, tuple(sd for block in (*self.earlier, self) for sd in block.sds)
        start = 0
        for correlation in self.correlations:
            sds = self.sds[start : (start := start + (correlation.dimension if correlation else 1))]
            if correlation:
                yield correlation, sds

    @property
    def parts(self) -> tuple["GroupBlock", ...]:
        """The model's blocks that it stands for. A sampler may take several as one."""
        return (self,)

    def effects_of_parts(self, effects: Floats, values: Values) -> list[Floats]:
        """From its own, as (..., level, coefficient)."""
        return [effects]

    @property
    def num_earlier(self) -> int:
        return sum(len(block.sds) for block in self.earlier)

    def loadings(self, values: Values) -> Value:
        """Its rows of Λ, up to the diagonal, in portable arithmetic."""
        if self.shared is None:
            return self.scale_factor(values)
        start, end = self.num_earlier, self.num_earlier + len(self.sds)
        return stack([values[sd.name] for sd in self.sds])[..., None] * values[self.shared.name][..., start:end, :end]

    def scale_factor(self, values: Values) -> Value:
        """The Cholesky factor of the covariance of one level's effects, given those of any earlier blocks."""
        if self.shared:
            return self.loadings(values)[..., self.num_earlier :]
        sds, rows, start = stack([values[sd.name] for sd in self.sds]), [], 0
        for correlation in self.correlations:
            size = correlation.dimension if correlation else 1
            own = sds[..., start : start + size, None]
            own = own * values[correlation.name] if correlation else own
            rows.append(pad(own, before=start, after=len(self.sds) - start - size))
            start += size
        return concatenate(rows, axis=-2)

    def effects(self, values: Values, loadings: Tensor) -> Tensor:
        """From the z among the values. Both z and the effects are (..., level, coefficient)."""
        own = values[self.standard_site] @ loadings[..., self.num_earlier :].mT
        return self._mixed(own + self.from_earlier(values, loadings) if self.earlier else own, self.mixing)

    def standardised(self, effects: Tensor, values: Values) -> Tensor:
        """The inverse of `effects`, given the z of the earlier blocks."""
        loadings = self.loadings(values)
        own = self._mixed(effects, self.unmixing) - self.from_earlier(values, loadings)
        return torch.linalg.solve_triangular(loadings[..., self.num_earlier :], own.mT, upper=False).mT

    def from_earlier(self, values: Values, loadings: Tensor) -> Value:
        """What the earlier blocks' z add to its effects, before any mixing."""
        parts = loadings[..., : self.num_earlier].split([len(block.sds) for block in self.earlier] or [0], dim=-1)
        return sum(values[block.standard_site] @ part.mT for block, part in zip(self.earlier, parts, strict=False))

    def standard_distribution(self, values: Values, zero: Tensor) -> dist.TorchDistribution:
        """Of one level's z."""
        size = len(self.sds)
        if self.df is None:
            return dist.Normal(zero, zero + 1).expand([size]).to_event(1)
        identity = torch.eye(size, dtype=zero.dtype, device=zero.device)
        return dist.MultivariateStudentT(values[self.df.name], zero.new_zeros(size), identity, validate_args=False)

    def draw_standard(self, rng: np.random.Generator, values: Values, shape: tuple[int, ...]) -> Floats:
        """z for levels of this shape, with which the values broadcast."""
        normal = rng.standard_normal((*shape, len(self.sds)))
        if self.df is None:
            return normal
        df = np.broadcast_to(np.asarray(values[self.df.name]), shape)
        return normal * np.sqrt(df / rng.chisquare(df))[..., None]

    def draw_new(self, rng: np.random.Generator, values: Values) -> Floats:
        """A new level's effects as (draw, coefficient), from values as (draw, 1). Shared blocks need equal streams."""
        loadings = np.asarray(self.loadings(values))[:, 0]
        if self.shared:
            standard = rng.standard_normal((len(loadings), self.shared.dimension))[:, : loadings.shape[-1]]
        else:
            standard = self.draw_standard(rng, values, (len(loadings), 1))[:, 0]
        return np.einsum("dij,dj->di", loadings, standard)

    @cached_property
    def unmixing(self) -> Floats | None:
        return None if self.mixing is None else np.asarray(np.linalg.inv(self.mixing), float)

    @staticmethod
    def _mixed(effects: Tensor, matrix: Floats | None) -> Tensor:
        return effects if matrix is None else (effects.mT @ like(effects, matrix.T)).mT


def mixing_for(covariance: Floats, precisions: Floats) -> Floats:
    """The M that also makes M' diag(precisions) M diagonal (Demmler and Reinsch 1975).

    Where the levels' data have those precisions, the rows of z are then independent in the posterior too.
    """
    root = np.linalg.cholesky(covariance)
    return root @ np.linalg.eigh((root.T * precisions) @ root)[1]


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
        parts = [
            (
                torch.tensor(index, device=zero.device),
                [None if (each == 1).all() else like(zero, each) for each in matrix.T],
            )
            for index, matrix in term.members
        ]

        def contribution(values: Values) -> Tensor:
            total, effects = None, values[self.block.effects_site].unbind(-1)
            for index, columns in parts:
                for effect, column in zip(effects, columns, strict=True):
                    by_row = effect.gather(-1, index.expand(*effect.shape[:-1], -1))
                    if total is None:
                        total = by_row if column is None else by_row * column
                    else:
                        total = total + by_row if column is None else torch.addcmul(total, by_row, column)
            return total  # type: ignore[return-value]

        return contribution

    def equation(self, rows: Predictor) -> list[str]:
        names = term.reported_coefficients if (term := self._own(rows)) else ()
        return [
            f"{self.block.effects_site}[{self.group},{name}]" + f" * {name}" * (name != "Intercept") for name in names
        ]

    def row_data(self, rows: Predictor) -> Iterable[np.ndarray]:
        members = term.members if (term := self._own(rows)) else ()
        return [column for index, matrix in members for column in (index, *matrix.T)]

    def _own(self, rows: Predictor) -> GroupTerm | None:
        """A prediction can leave a grouping factor out."""
        return next((term for term in rows.groups if term.group == self.group), None)
