"""Residuals that are correlated within a series.

Each kind is a pair of linear maps. `innovations` takes from every residual what the earlier ones of its series
predict, which leaves independent ones, and `residuals` is its inverse. A row's distribution given the past then has
its mean moved and its scale multiplied, and the likelihood is still a product over the rows.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchbayes.errors import DataError
from torchbayes.formula.design import Predictor, Response
from torchbayes.formula.series import SeriesFormula
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.parameters import Block, Correlation, PriorBook, Scalar, Values
from torchbayes.priors import flat, parse_prior
from torchbayes.terms.term import RecordedTerm, without_plate

# Under ma(cov = TRUE) a gradient costs the cube of this.
_LONGEST_DENSE = 300
_FAR = 0.8  # A coefficient's size at a start that seeks another mode.


class Order:
    """Where each row lies in its series. Tensors have the rows last, in the table's order."""

    def __init__(self, response: Response, zero: Tensor) -> None:
        assert response.series is not None
        assert response.time is not None
        self.zero, self.time, self.sorted = zero, response.time, np.lexsort((response.time, response.series))
        self.ranks = np.argsort(self.sorted)
        _, self.starts, self.lengths = np.unique(response.series[self.sorted], return_index=True, return_counts=True)
        self.places = self.ranks - np.repeat(self.starts, self.lengths)[self.ranks]
        self.longest = int(self.lengths.max())
        self._lags: dict[int, tuple[Tensor, Tensor]] = {}

    def earlier(self, steps: Integers | int) -> Integers:
        """The row so many steps back, or the first of the series."""
        return self.sorted[self.ranks - np.minimum(steps, self.places)]

    @property
    def mirrored(self) -> Integers:
        """The row that is as far from the end of the series as this one is from the start."""
        return self.sorted[self.ranks + np.repeat(self.lengths, self.lengths)[self.ranks] - 1 - 2 * self.places]

    def lagged(self, x: Tensor, steps: int) -> Tensor:
        """Zero before a series starts."""
        if steps not in self._lags:
            self._lags[steps] = self.index(self.earlier(steps)), self.zero.new_tensor(self.places >= steps)
        index, is_there = self._lags[steps]
        return x.index_select(-1, index) * is_there

    def sum_of_earlier(self, x: Tensor) -> Tensor:
        in_order = x.index_select(-1, self.index(self.sorted))
        before = in_order.cumsum(-1) - in_order
        ends = (before.index_select(-1, self.index(each)) for each in (self.ranks, self.ranks - self.places))
        return torch.sub(*ends)

    def index(self, rows: Integers) -> Tensor:
        return torch.tensor(rows, device=self.zero.device)

    @cached_property
    def each_series(self) -> list[Integers]:
        return np.split(self.sorted, self.starts[1:])


@dataclass(frozen=True, eq=False)
class Series(RecordedTerm):
    formula: SeriesFormula
    own_blocks: tuple[Block, ...]

    section = "Correlation structure"

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.own_blocks

    @property
    def scales(self) -> tuple[Block, ...]:
        return self.own_blocks

    @property
    def is_covariance(self) -> bool:
        """If so the residuals are in units of each row's sigma, and a student response is a multivariate t."""
        return self.formula.is_covariance

    @abstractmethod
    def innovations(self, residuals: Tensor, values: Values, order: Order) -> tuple[Tensor, Tensor | float]:
        """With their sds, in units of sigma."""

    @abstractmethod
    def residuals(self, innovations: Tensor, values: Values, order: Order) -> Tensor: ...

    def memory(self, order: Order) -> int:
        """How many earlier rows can enter an innovation."""
        return order.longest - 1

    def equation(self, rows: Predictor) -> list[str]:
        return []


def build_series(formula: SeriesFormula, response: Response, suffix: str, book: PriorBook) -> Series:
    def keys(name: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys((name + suffix, name)))

    if formula.kind == "cosy":
        return Exchangeable(
            formula, (book.block(Scalar, f"cosy{suffix}", flat(), classes=keys("cosy")[1:], bounds=(0, 1)),)
        )
    if formula.kind == "unstr":
        times = response.times
        pairs = tuple(f"cortime{suffix}__{times[j]}__{times[i]}" for i in range(len(times)) for j in range(i))
        lkj = parse_prior("lkj(1)")
        factor = book.block(Correlation, f"Lcortime{suffix}", lkj, classes=keys("cortime"), parameter_names=pairs)
        return Unstructured(formula, (factor,))
    bounds = (-1, 1) if formula.is_covariance else (-math.inf, math.inf)
    blocks = tuple(
        book.block(Scalar, f"{name}{suffix}[{lag}]", flat(), classes=keys(name), bounds=bounds)
        for name, count in (("ar", formula.p), ("ma", formula.q))
        for lag in range(1, count + 1)
    )
    if not (formula.is_covariance and formula.q):
        return Arma(formula, blocks)
    if (longest := np.unique(np.asarray(response.series), return_counts=True)[1].max()) > _LONGEST_DENSE:
        raise DataError(
            f"{formula.text} takes series of up to {_LONGEST_DENSE} rows, and one has {longest:,}. Write cov = FALSE, "
            "which differs only in the first rows of each series."
        )
    return StationaryArma(formula, blocks)


class Arma(Series):
    """(1 - Σ ar_k Bᵏ) residuals = (1 + Σ ma_k Bᵏ) innovations, where B steps back, and all is zero before the start.

    As a covariance it is a stationary AR(1), whose first row has the variance 1 / (1 - ar²).
    """

    def innovations(self, residuals: Tensor, values: Values, order: Order) -> tuple[Tensor, Tensor | float]:
        ar, ma = self._polynomials(values)
        found = _multiply(_divide(residuals, ma, order), ar, order)
        if not self.is_covariance:
            return found, 1.0
        return found, 1 + order.zero.new_tensor(order.places == 0) * ((1 - ar[0] * ar[0]).rsqrt() - 1)

    def residuals(self, innovations: Tensor, values: Values, order: Order) -> Tensor:
        ar, ma = self._polynomials(values)
        return _multiply(_divide(innovations, ar, order), ma, order)

    def memory(self, order: Order) -> int:
        return super().memory(order) if self.formula.q else self.formula.p

    def guesses(self) -> Iterator[dict[str, Floats]]:
        """Where the two polynomials nearly cancel there is a ridge, and either end of it can be a mode."""
        nothing, (p, q) = {block.name: np.zeros(()) for block in self.blocks}, (self.formula.p, self.formula.q)
        yield dict(nothing)
        for sign in (1, -1) if q else ():
            yield nothing | {
                self.blocks[0].name: np.asarray(sign * _FAR),
                self.blocks[p].name: np.asarray(-sign * _FAR),
            }

    def _polynomials(self, values: Values) -> tuple[list[Tensor], list[Tensor]]:
        """The coefficients of B, B² and so on."""
        own = [values[block.name] for block in self.blocks]
        return [-each for each in own[: self.formula.p]], own[self.formula.p :]


def _multiply(x: Tensor, polynomial: Sequence[Tensor], order: Order, stride: int = 1) -> Tensor:
    terms = ((each, k * stride) for k, each in enumerate(polynomial, start=1) if k * stride < order.longest)
    return sum((each * order.lagged(x, steps) for each, steps in terms), x)


def _divide(x: Tensor, polynomial: Sequence[Tensor], order: Order) -> Tensor:
    """By cyclic reduction, with no loop over time: 1 / p(B) = p(-B) / q(B²), where q(B²) = p(B) p(-B).

    Each round doubles the stride of what is left to divide by, until it reaches past the start of every series.
    """
    stride, degree = 1, len(polynomial)
    while degree and stride < order.longest:
        mirrored = [each * (-1) ** k for k, each in enumerate(polynomial, start=1)]
        x, first, second = (
            _multiply(x, mirrored, order, stride),
            [order.zero + 1, *polynomial],
            [order.zero + 1, *mirrored],
        )
        polynomial = [
            sum(
                (first[i] * second[2 * k - i] for i in range(max(0, 2 * k - degree), min(degree, 2 * k) + 1)),
                order.zero,
            )
            for k in range(1, degree + 1)
        ]
        stride *= 2
    return x


class Exchangeable(Series):
    """Every pair of a series has the correlation ρ. Given k earlier ones, a residual has the mean
    ρ / (1 + (k - 1) ρ) times their sum, and the variance (1 - ρ) (1 + k ρ) / (1 + (k - 1) ρ).
    """

    def innovations(self, residuals: Tensor, values: Values, order: Order) -> tuple[Tensor, Tensor | float]:
        rho, k = values[self.blocks[0].name], order.zero.new_tensor(order.places)
        share = rho / (1 + (k - 1) * rho)
        return residuals - share * order.sum_of_earlier(residuals), (1 - k * rho * share).sqrt()

    def residuals(self, innovations: Tensor, values: Values, order: Order) -> Tensor:
        rho, k = values[self.blocks[0].name], order.zero.new_tensor(order.places)
        return innovations + order.sum_of_earlier(innovations * rho / (1 + k * rho))

    def guesses(self) -> Iterator[dict[str, Floats]]:
        yield {self.blocks[0].name: np.asarray(0.3)}


class _Dense(Series):
    """A series has the covariance L L' of its own times. Its innovations are diag(L) L⁻¹ residuals."""

    @abstractmethod
    def _covariance(self, values: Values, order: Order) -> Tensor:
        """Of all the times, without a dimension for plates."""

    @abstractmethod
    def _times(self, order: Order) -> Integers:
        """Each row's place in that matrix."""

    def innovations(self, residuals: Tensor, values: Values, order: Order) -> tuple[Tensor, Tensor | float]:
        parts, sds, (patterns, places) = [], [], self._factors(values, order)
        for factor, rows in patterns:
            own = residuals.index_select(-1, rows.flatten()).unflatten(-1, rows.shape)
            sd = factor.diagonal(dim1=-2, dim2=-1)[..., None].expand(*factor.shape[:-1], rows.shape[1])
            parts.append((sd * torch.linalg.solve_triangular(factor, own, upper=False)).flatten(-2))
            sds.append(sd.flatten(-2))
        return torch.cat(parts, -1).index_select(-1, places), torch.cat(sds, -1).index_select(-1, places)

    def residuals(self, innovations: Tensor, values: Values, order: Order) -> Tensor:
        patterns, places = self._factors(values, order)
        parts = [
            (factor / factor.diagonal(dim1=-2, dim2=-1)[..., None, :]) @ innovations[..., rows]
            for factor, rows in patterns
        ]
        return torch.cat([each.flatten(-2) for each in parts], -1).index_select(-1, places)

    def _factors(self, values: Values, order: Order) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """L and the rows as (time, series), for each pattern of times; and each row's place in those, end to end.

        A series that only stops early is filled up with its last row, since L's leading block is its own factor.
        """
        covariance, times = self._covariance(values, order), self._times(order)
        patterns, count = defaultdict(list), covariance.shape[-1]
        for rows in order.each_series:
            is_prefix = times[rows[-1]] == len(rows) - 1
            patterns[tuple(range(count) if is_prefix else times[rows])].append(
                np.pad(rows, (0, (count - len(rows)) * is_prefix), "edge")
            )
        tables = [np.transpose(each) for each in patterns.values()]
        places = np.unique(np.concatenate([each.ravel() for each in tables]), return_index=True)[1]
        own = (order.index(np.array(pattern)) for pattern in patterns)
        factors = (torch.linalg.cholesky_ex(covariance.index_select(-1, at).index_select(-2, at)).L for at in own)
        return list(zip(factors, map(order.index, tables), strict=True)), order.index(places)


class Unstructured(_Dense):
    def guesses(self) -> Iterator[dict[str, Floats]]:
        yield {self.blocks[0].name: np.eye(self.blocks[0].shape[0])}

    def _covariance(self, values: Values, order: Order) -> Tensor:
        factor = without_plate(values[self.blocks[0].name], 2)
        return factor @ factor.mT

    def _times(self, order: Order) -> Integers:
        return order.time.astype(np.intp)


class StationaryArma(_Dense):
    """ARMA(1, 1), whose autocovariances are γ₀ = (1 + 2 ar ma + ma²) / (1 - ar²) and γ_k = ar^(k - 1) (ar γ₀ + ma)."""

    guesses = Arma.guesses

    def _covariance(self, values: Values, order: Order) -> Tensor:
        ma = without_plate(values[self.blocks[-1].name], 0)
        ar = without_plate(values[self.blocks[0].name], 0) * self.formula.p
        gammas = [(1 + 2 * ar * ma + ma * ma) / (1 - ar * ar)]
        for lag in range(1, order.longest):
            gammas.append(ar * gammas[-1] + ma * (lag == 1))
        places = np.arange(order.longest)
        return torch.stack(gammas, -1)[..., order.index(np.abs(places[:, None] - places))]

    def _times(self, order: Order) -> Integers:
        return order.places
