"""Proportional hazards, with a baseline that is a spline (Brilleman et al. 2020)."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from torchbayes.errors import DataError
from torchbayes.families.family import Family, Mask, observed
from torchbayes.families.intervals import Bounds
from torchbayes.families.links import POSITIVE_LINKS
from torchbayes.families.row import Row
from torchbayes.formula.design import LEFT_CENSORED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, expm1, log, maximum, minimum, where
from torchbayes.numerics.quadrature import integrate
from torchbayes.numerics.tails import Tails, other_tail

_HALVINGS = 40


class Cox(Family):
    """The hazard is mu times a baseline, which is Σ sbhaz[k] M_k(t) over five cubic M-splines (Ramsay 1988).

    As in brms, their knots are the median time, and two just outside the range. The baseline is 0 before the first
    knot. After the last it keeps its value there, so that every time ends, and can be predicted.
    """

    name = "cox"
    equation = "Cox(mu, sbhaz)"
    links = POSITIVE_LINKS
    concave_links = ("log",)
    shares = ("sbhaz", 5)
    support = (0, math.inf)
    mu_range = (0, math.inf)

    def learn(self, response: Response) -> tuple[float, ...]:
        times = observed(response)
        margin = np.ptp(times) / 50
        first, middle, last = max(times.min() - margin, 0), np.median(times), times.max() + margin
        if not first < middle < last:
            raise DataError(
                f"The times in {response.name!r} are all equal, or most are 0, so they show no baseline hazard. "
                "Check the column."
            )
        return float(first), float(middle), float(last)

    def log_density(self, y: Value, row: Row) -> Value:
        baseline = _Baseline(row)
        log_hazard = self.link.log_mean(row.eta) + log(baseline.hazard(y))
        return where(y < baseline.knots[0], -math.inf, log_hazard - self.link.mean(row.eta) * baseline.cumulative(y))

    def log_tails(self, y: Value, row: Row) -> Tails:
        above = -exp(self.link.log_mean(row.eta)) * _Baseline(row).cumulative(y)
        return Tails(other_tail(above), above)

    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        return _Baseline(row).time_of(rng.standard_exponential(row.eta.shape) / self.link.mean(row.eta))

    def mean(self, row: Row) -> Value:
        return self.truncated_mean(row, Bounds())

    def truncated_mean(self, row: Row, bounds: Bounds) -> Value:
        """The start, plus the area under P(Y > t) from there on, knot by knot."""
        baseline, mu = _Baseline(row), self.link.mean(row.eta)
        first, _, last = baseline.knots
        start = first if bounds.start is None else _larger(bounds.start, first)
        end = 0 * last + math.inf if bounds.end is None else bounds.end
        before = baseline.cumulative(start)

        def survival(time: Value) -> Value:
            return exp(mu * (before - baseline.cumulative(time)))

        stops = [-_larger(-_larger(knot, start), -end) for knot in baseline.knots]
        rate = mu * baseline.hazard(last)
        area = sum(integrate(survival, *piece) for piece in pairwise(stops))
        area = area - survival(stops[-1]) * expm1(rate * (stops[-1] - end)) / rate
        lost = survival(end)
        return start + (area - lost * where(end < math.inf, end - start, 0.0)) / (1 - lost)

    def rough_mu(self, response: Response) -> Floats:
        """The baseline adds up to 1 over the range of the times."""
        times = observed(response)
        return 2 * times.max() / (times + times.mean())

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        """A higher hazard means a shorter time."""
        early, late = super().extremes(response)
        return late, early

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        yield y < 0, "a time of at least 0. Correct or drop those rows."
        if response.censoring is not None:
            yield (
                (y == 0) & (response.censoring == LEFT_CENSORED),
                "above 0 where it is left-censored. Drop those rows.",
            )


class _Baseline:
    """Between two knots it is a polynomial. Bernstein's form of that has only positive terms, so it cannot cancel."""

    def __init__(self, row: Row) -> None:
        shares, self.knots = row.auxiliary[:-3], row.auxiliary[-3:]
        first, middle, last = self.knots
        whole, widths = last - first, (middle - first, last - middle)
        # As B-splines, each of which has the area of a quarter of its span. Boehm's (1980) rule cuts them in two.
        heights = [
            4 * share / span for share, span in zip(shares, (widths[0], whole, whole, whole, widths[1]), strict=True)
        ]
        inner = _between(heights[1:4], widths[0] / whole)
        (at_middle,) = _between(inner, widths[0] / whole)
        self._hazards = (*heights[:2], inner[0], at_middle), (at_middle, inner[1], *heights[3:])
        early = list(accumulate((each * widths[0] / 4 for each in self._hazards[0]), initial=0 * at_middle))
        self._totals = early, list(accumulate((each * widths[1] / 4 for each in self._hazards[1]), initial=early[-1]))

    def hazard(self, time: Value) -> Value:
        return self._at(self._hazards, time)

    def cumulative(self, time: Value) -> Value:
        return self._at(self._totals, time) + self._hazards[1][-1] * maximum(time - self.knots[2], 0.0)

    def time_of(self, total: Floats) -> Floats:
        """The inverse of `cumulative`."""
        (first, middle, last), is_early = self.knots, total < self._totals[0][-1]
        coefficients, place = _chosen(self._totals, is_early), np.full(total.shape, 0.5)
        for halving in range(2, _HALVINGS):
            place += np.where(_bernstein(coefficients, place) < total, 2.0**-halving, -(2.0**-halving))
        within = np.where(is_early, first + place * (middle - first), middle + place * (last - middle))
        return np.where(total < 1, within, last + (total - 1) / self._hazards[1][-1])

    def _at(self, pieces: Sequence[Sequence[Value]], time: Value) -> Value:
        (first, middle, last), is_early = self.knots, time < self.knots[1]
        place = where(is_early, (time - first) * (1 / (middle - first)), (time - middle) * (1 / (last - middle)))
        return _bernstein(_chosen(pieces, is_early), minimum(maximum(place, 0.0), 1.0))


def _chosen(pieces: Sequence[Sequence[Value]], is_early: Value) -> list[Value]:
    return [where(is_early, early, late) for early, late in zip(*pieces, strict=True)]


def _bernstein(coefficients: Sequence[Value], place: Value) -> Value:
    degree, rest, power, total = len(coefficients) - 1, 1 - place, 1.0, coefficients[0]
    for k, coefficient in enumerate(coefficients[1:], start=1):
        power = power * place
        total = total * rest + coefficient * (math.comb(degree, k) * power)
    return total


def _between(values: Sequence[Value], share: Value) -> list[Value]:
    return [(1 - share) * left + share * right for left, right in pairwise(values)]


def _larger(a: Value, b: Value) -> Value:
    return where(a > b, a, b)
