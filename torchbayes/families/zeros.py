"""Families with a mass of their own at zero: any family, wrapped."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from torchbayes.errors import InputError
from torchbayes.families.auxiliary import COI, HU, ZI, ZOI
from torchbayes.families.counts import BetaBinomial, Binomial, NegativeBinomial, Poisson
from torchbayes.families.family import Evidence, Family, Mask, observed
from torchbayes.families.intervals import Bounds, Cuts, inner_value
from torchbayes.families.parameter import Auxiliary
from torchbayes.families.positive import Beta, Gamma, Lognormal
from torchbayes.families.row import Row
from torchbayes.families.truncation import draw_truncated
from torchbayes.formula.design import LEFT_CENSORED, OBSERVED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, log_sigmoid, where
from torchbayes.numerics.special import log_add_exp
from torchbayes.numerics.tails import Tails, other_tail

_INHERITED = (
    *("links", "discrete", "support", "additions", "required_additions", "mu_range"),
    *("on_log_scale", "scaled_by_sigma", "has_heavy_tails", "has_kink"),
)


@dataclass(frozen=True)
class _Wrapper(Family):
    """With some probability the response is a point, and otherwise it is from `base`. A subclass names that family."""

    base: Family = field(default=None)  # type: ignore[assignment]

    prefix: ClassVar[str]
    own: ClassVar[tuple[Auxiliary, ...]]  # They follow the base's parameters. The first is that probability.
    _wrapped: ClassVar[type[Family]]

    def __init_subclass__(cls, wraps: type[Family] | None = None) -> None:
        super().__init_subclass__()
        if wraps is None:
            return
        if wraps.response_kind != "numeric" or wraps.shares or "dec" in wraps.additions:
            raise InputError(f"{cls.__name__} can wrap a count or a continuous response, but not {wraps.name}.")
        if not (wraps.discrete or cls.own[0].is_separate):
            raise InputError(f"{wraps.name} is continuous, so it has no zeros to inflate. Wrap it in Hurdle.")
        derived = {attribute: getattr(wraps, attribute) for attribute in _INHERITED} | {
            "name": f"{cls.prefix}_{wraps.name}",
            "auxiliary": (*wraps.auxiliary, *cls.own),
            "concave_links": wraps.concave_links if cls.own[0].is_separate else (),
            "_wrapped": wraps,
        }
        for attribute in derived.keys() - vars(cls).keys():
            setattr(cls, attribute, derived[attribute])
        cls.equation = cls.equation.format(base=wraps.equation or wraps.name, own=cls.own[0].name)

    def __post_init__(self) -> None:
        super().__post_init__()
        base = replace(self.base, link=self.link) if self.base else self._wrapped(self.link)
        object.__setattr__(self, "base", base)

    @property
    def has_points(self) -> bool:
        return not self.discrete

    def _is_point(self, y: Value) -> Value:
        return y == 0

    def _split(self, row: Row) -> tuple[Row, Value]:
        """The base's row, and the log odds of a point."""
        count = len(self.base.auxiliary)
        return row._replace(auxiliary=row.auxiliary[:count]), row.auxiliary[count]

    def _off_points(self, y: Value, row: Row) -> tuple[Value, Row]:
        """What to give the base. A row at a point does not need it, and its mu may be anything."""
        is_point, typical = self._is_point(y), float(self.link.forward(np.float64(0.5)))
        return where(is_point, inner_value(self.base), y), row._replace(eta=where(is_point, typical, row.eta))

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        for broken, rule in self.base.violations(y, response):
            yield broken & ~self._is_point(y), rule if self.discrete else f"{self._points_text}, or else {rule}"

    @property
    def _points_text(self) -> str:
        return "0"

    def stand_in(self, response: Response, number: int = 0) -> tuple[Family, Response]:
        y, weights = observed(response), 1.0 if response.weights is None else response.weights
        is_point = self._is_point(y)
        others = weights * ~is_point
        values = np.where(is_point, np.median(y[others > 0]) if others.any() else inner_value(self.base), y)
        if response.trials is not None:
            values = np.minimum(values, response.trials)
        return self.base, replace(response, values=values, weights=others if others.any() else response.weights)

    def evidence(self, response: Response, parameter: str) -> Evidence:
        y, whole = observed(response), self.base.evidence(response, parameter)
        codes = np.zeros_like(y) if response.censoring is None else response.censoring
        is_point = self._is_point(y) & np.isin(codes, (OBSERVED, LEFT_CENSORED))
        if parameter == self.own[0].name:
            return Evidence(whole.rows & (is_point | (codes != LEFT_CENSORED)), np.where(is_point, 1, -1))
        return Evidence(whole.rows & ~is_point, whole.ends, f"where {response.name!r} is not {self._points_text}")

    def for_response(self, response: Response) -> Self:
        return replace(self, base=self.base.for_response(response))

    def rough_mu(self, response: Response) -> Floats:
        return self.base.rough_mu(self.stand_in(response)[1])

    def rope_scale(self, response: Response) -> float:
        return self.base.rope_scale(self.stand_in(response)[1])


class _WithZeros(_Wrapper):
    """P(Y > y) = weight · the base's, from zero on. So the moments are the base's, times that weight."""

    def _log_weight(self, row: Row) -> Value:
        return log_sigmoid(-self._split(row)[1])

    def log_density(self, y: Value, row: Row) -> Value:
        inner, log_odds = self._split(row)
        y_or_other, inner = self._off_points(y, inner)
        log_weight = self._log_weight(row._replace(eta=inner.eta))
        return where(y == 0, log_sigmoid(log_odds), log_weight + self.base.log_density(y_or_other, inner))

    def log_tails(self, y: Value, row: Row) -> Tails:
        inner, log_odds = self._split(row)
        y_or_other, inner = self._off_points(y, inner)
        above = self._log_weight(row._replace(eta=inner.eta)) + self.base.log_tails(y_or_other, inner).above
        above = where(y == 0, log_sigmoid(-log_odds), above)
        # The zeros keep the lower tail from vanishing, so it can be had from the upper one.
        return Tails(where(y == 0, log_sigmoid(log_odds), other_tail(above)), above)

    @property
    def has_tails(self) -> bool:
        """Those above are for a base with no negative values."""
        return self.base.has_tails and (self.discrete or self.support[0] >= 0)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        inner, log_odds = self._split(row)
        return np.where(rng.logistic(size=log_odds.shape) < log_odds, 0.0, self._draw_others(rng, inner))

    def _draw_others(self, rng: np.random.Generator, inner: Row) -> Floats:
        return self.base.draw(rng, inner)

    def mean(self, row: Row) -> Value:
        return exp(self._log_weight(row)) * self.base.mean(self._split(row)[0])

    def variance(self, row: Row) -> Value:
        inner, weight = self._split(row)[0], exp(self._log_weight(row))
        return weight * (self.base.variance(inner) + (1 - weight) * self.base.mean(inner) ** 2)

    def truncated_mean(self, row: Row, bounds: Bounds) -> Floats:
        inner = self._split(row)[0]
        log_share = Cuts.of(self.base, inner, bounds).log_mass() - Cuts.of(self, row, bounds).log_mass()
        return exp(self._log_weight(row) + log_share) * self.base.truncated_mean(inner, bounds)


class ZeroInflated(_WithZeros):
    """A count that is 0 with the probability `zi`, and otherwise from the base, which has zeros too."""

    prefix, own = "zero_inflated", (ZI,)
    equation = "0 with probability {own}, and otherwise {base}"

    def log_density(self, y: Value, row: Row) -> Value:
        inner, log_odds = self._split(row)
        own = self.base.log_density(y, inner)
        return self._log_weight(row) + where(y == 0, log_add_exp(log_odds, own), own)

    def log_tails(self, y: Value, row: Row) -> Tails:
        inner, log_odds = self._split(row)
        (below, above), log_weight = self.base.log_tails(y, inner), self._log_weight(row)
        return Tails(log_weight + log_add_exp(log_odds, below), log_weight + above)


class Hurdle(_WithZeros):
    """A response that is 0 with the probability `hu`, and otherwise from the base, given that this is above 0."""

    prefix, own = "hurdle", (HU,)
    equation = "0 with probability {own}, and otherwise {base} above 0"

    def _log_weight(self, row: Row) -> Value:
        if not self.discrete:
            return super()._log_weight(row)
        return super()._log_weight(row) - self.base.tails_at_zero(self._split(row)[0]).above

    def _draw_others(self, rng: np.random.Generator, inner: Row) -> Floats:
        return draw_truncated(self.base, rng, inner, Bounds(0.0)) if self.discrete else self.base.draw(rng, inner)

    def evidence(self, response: Response, parameter: str) -> Evidence:
        if self.discrete and parameter == "mu":
            response = replace(
                response, lb=np.maximum(0 if response.lb is None else response.lb, np.ones_like(observed(response)))
            )
        return super().evidence(response, parameter)


class ZeroInflatedPoisson(ZeroInflated, wraps=Poisson): ...


class ZeroInflatedNegativeBinomial(ZeroInflated, wraps=NegativeBinomial): ...


class ZeroInflatedBinomial(ZeroInflated, wraps=Binomial): ...


class ZeroInflatedBetaBinomial(ZeroInflated, wraps=BetaBinomial): ...


class HurdlePoisson(Hurdle, wraps=Poisson): ...


class HurdleNegativeBinomial(Hurdle, wraps=NegativeBinomial): ...


class HurdleGamma(Hurdle, wraps=Gamma): ...


class HurdleLognormal(Hurdle, wraps=Lognormal): ...


class ZeroInflatedBeta(Hurdle, wraps=Beta):
    """A hurdle by another name, since a beta has no zeros of its own."""

    prefix, own = "zero_inflated", (replace(HU, name="zi"),)


class ZeroOneInflatedBeta(_Wrapper, wraps=Beta):
    """0 or 1 with the probability `zoi`, and then 1 with the probability `coi`."""

    prefix, own = "zero_one_inflated", (ZOI, COI)
    equation = "Bernoulli(coi) with probability {own}, and otherwise {base}"

    def _is_point(self, y: Value) -> Value:
        return (y == 0) | (y == 1)

    @property
    def _points_text(self) -> str:
        return "0 or 1"

    def log_density(self, y: Value, row: Row) -> Value:
        inner, log_odds = self._split(row)
        at_point = log_sigmoid(log_odds) + log_sigmoid((2 * y - 1) * row.auxiliary[-1])
        return where(
            self._is_point(y), at_point, log_sigmoid(-log_odds) + self.base.log_density(*self._off_points(y, inner))
        )

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        inner, log_odds = self._split(row)
        is_point, is_one = rng.logistic(size=(2, *log_odds.shape)) < [log_odds, row.auxiliary[-1]]
        return np.where(is_point, is_one, self.base.draw(rng, inner))

    def _moment(self, row: Row, of_base: Value) -> Value:
        log_odds = self._split(row)[1]
        return exp(log_sigmoid(log_odds) + log_sigmoid(row.auxiliary[-1])) + exp(log_sigmoid(-log_odds)) * of_base

    def mean(self, row: Row) -> Value:
        return self._moment(row, self.link.mean(row.eta))

    def variance(self, row: Row) -> Value:
        inner = self._split(row)[0]
        return self._moment(row, self.base.variance(inner) + self.base.mean(inner) ** 2) - self.mean(row) ** 2

    def evidence(self, response: Response, parameter: str) -> Evidence:
        if parameter != "coi":
            return super().evidence(response, parameter)
        y, whole = observed(response), self.base.evidence(response, parameter)
        return Evidence(whole.rows & self._is_point(y), np.where(y == 1, 1, -1), f"where {response.name!r} is 0 or 1")
