"""What the data say about a regression's parameters, roughly, with no prior and no sampler."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from torchbayes.families import Auxiliary, Family, Link, moments
from torchbayes.families.family import observed
from torchbayes.families.moments import Estimate, Residuals
from torchbayes.formula.design import INTERVAL_CENSORED, OBSERVED, Design, GroupTerm
from torchbayes.model.projection import Block, least_squares, population_block
from torchbayes.numerics.arrays import Floats

_MOST_STEPS = 8
# How much the logarithm of a parameter such as beta is taken to vary between groups.
_USUAL_LOG_SD = 0.5
# Residuals this much smaller than the response are its rounding error.
_ROUNDING = 1e-12


class RoughFit:
    """Estimates by moments and least squares. Nothing is computed until it is asked for.

    A parameter may have two. The first is then a bound from the spread of the response, which costs little
    and is the same for every formula. The second allows for the predictors and the groups.
    """

    def __init__(self, design: Design, family: Family) -> None:
        self._whole, self._family = design, family

    @classmethod
    def of_mean(cls, design: Design, family: Family, number: int) -> "RoughFit":
        plain, response = family.stand_in(design.response, number)
        return cls(Design((response,), design.predictors[number : number + 1], design.row_labels), plain)

    def intercept(self) -> Iterator[Estimate]:
        """Of mu, at the predictors' means."""
        if self._has_rows:
            count = min([self._weights.sum(), *(len(term.levels) for term in self._design.predictors[0].groups)])
            value = moments.mean(self._eta, self._weights)
            yield Estimate(value, self.eta_spread / math.sqrt(count))
            yield Estimate(value, math.sqrt(moments.variance(self._eta_residuals, self._weights) / count))

    def group_sd(self, term_number: int, column: int) -> Iterator[Estimate]:
        """Of a term of mu. An intercept's is taken where the level's own rows are, not at zero."""
        if not self._has_rows:
            return
        term, weights = self._design.predictors[0].groups[term_number], self._weights
        is_slope = "Intercept" in term.coefficients and term.coefficients[column] != "Intercept"
        x = term.matrix[:, column]
        size = np.sqrt(moments.variance(x, weights) if is_slope else moments.mean(x * x, weights))
        error = 1 / math.sqrt(2 * len(term.levels))
        yield Estimate(self.eta_spread / size, error)
        yield Estimate(self._spread_of_effects(term, x, within_levels=is_slope), error)

    def auxiliary(self, parameter: Auxiliary) -> Iterator[Estimate]:
        if parameter.estimate and self._has_rows:
            if not parameter.is_precision:
                mu = np.full(len(self._y), moments.mean(self._y, self._weights))
                yield parameter.estimate(Residuals(self._y, mu, self._weights, self._weights.sum() - 1))
            yield self._given_predictors(parameter)

    def auxiliary_intercept(
        self, parameter: Auxiliary, link: Link, groups: Sequence[GroupTerm], *, is_positive: bool
    ) -> Iterator[Estimate]:
        """Under a formula. Where the intercept's prior `is_positive`, the error is that of its logarithm."""
        if parameter.estimate and self._has_rows:
            value, error = self._given_predictors(parameter)
            between = (_USUAL_LOG_SD / math.sqrt(len(term.levels)) for term in groups)
            error = math.hypot(error, *between)
            low, middle, high = link.forward(value * np.exp([-error, 0, error]))
            yield Estimate(middle, error if is_positive else (high - low) / 2)

    @cached_property
    def eta_spread(self) -> float:
        """The sd of the response on the scale of mu's linear predictor."""
        return math.sqrt(moments.variance(self._eta, self._weights))

    @cached_property
    def _design(self) -> Design:
        """The rows that count and have a value. An interval is taken at its middle."""
        design, response = self._whole, self._whole.response
        is_known = np.ones(design.num_rows, dtype=bool) if response.weights is None else response.weights > 0
        if response.censoring is not None and response.upper is not None:
            is_known &= np.isin(response.censoring, (OBSERVED, INTERVAL_CENSORED))
            middles = (observed(response) + response.upper) / 2
            design = design.with_response(replace(response, values=middles, censoring=None, upper=None))
        return design if is_known.all() else design.take(np.flatnonzero(is_known))

    @cached_property
    def _has_rows(self) -> bool:
        return self._design.num_rows > 1 and self._weights.sum() > 1

    @cached_property
    def _weights(self) -> Floats:
        response = self._design.response
        repeats = np.ones(self._design.num_rows) if response.weights is None else response.weights
        if response.se is None:
            return repeats
        # An imprecise row says little about the spread. The median stands in for the variance between rows.
        precision = 1 / (response.se**2 + np.median(response.se) ** 2)
        return repeats * precision / moments.mean(precision, repeats)

    def _without_outliers(self, values: Floats) -> Floats:
        """A family with heavy tails takes its location and scale from the bulk of the rows."""
        if not self._family.has_heavy_tails:
            return values
        centre = moments.median(values, self._weights)
        reach = 2 * moments.median_absolute_deviation(values, self._weights)
        return np.clip(values, centre - reach, centre + reach)

    @cached_property
    def _y(self) -> Floats:
        response = self._design.response
        return self._without_outliers(
            self._family.rough_mu(response) if self._family.on_log_scale else observed(response)
        )

    @cached_property
    def _eta(self) -> Floats:
        return self._without_outliers(self._family.rough_eta(self._design.response) - self._design.predictors[0].offset)

    @cached_property
    def _eta_residuals(self) -> Floats:
        block = population_block(self._design.predictors[0], self._weights)
        return self._eta - least_squares([block], self._eta, self._weights)

    def _spread_of_effects(self, term: GroupTerm, x: Floats, *, within_levels: bool) -> float:
        """The one-way analysis of variance for the levels' own coefficients of x, at one standard error up.

        The mean square between levels has the expectation noise + sd² · (mean over levels of Σ x²).
        """
        residuals, freedom = self._eta_residuals, self._weights.sum()

        def sums(values: Floats | float) -> Floats:
            return np.bincount(term.index, self._weights * values).astype(float, copy=False)

        rounding = _ROUNDING**2 * sums(x * x)
        if within_levels:
            rows = sums(1.0)
            x, residuals = (each - (sums(each) / rows)[term.index] for each in (x, residuals))
            freedom -= np.count_nonzero(rows)
        squares = sums(x * x)
        varies = squares > rounding
        count = np.count_nonzero(varies)
        if not count:
            return math.nan
        between = np.sum(sums(x * residuals)[varies] ** 2 / squares[varies])
        noise = (sums(residuals**2).sum() - between) / (freedom - count) if freedom > count else 0.0
        return np.sqrt((max(between / count - noise, 0) + noise * math.sqrt(2 / count)) / squares[varies].mean())

    def _given_predictors(self, parameter: Auxiliary) -> Estimate:
        if parameter.estimate is None or self._residuals is None:
            return Estimate(math.nan, math.nan)
        return parameter.estimate(self._residuals)

    @cached_property
    def _residuals(self) -> Residuals | None:
        """By iteratively reweighted least squares (McCullagh and Nelder 1989, 2.5). None if no residual is left."""
        family, link, predictor, y = self._family, self._family.link, self._design.predictors[0], self._y
        blocks, terms = self._terms_that_leave_residuals()
        freedom = self._weights.sum() - sum(block.rank for block in blocks) + len(terms)
        if freedom <= 0:
            return None
        low, high = family.mu_range
        mu, fitted = link.mean(family.working_response(self._design.response)), predictor.offset
        weighted_by = self._weights
        for _ in range(_MOST_STEPS):
            eta = link.forward(mu)
            nudge = 1e-6 * np.maximum(np.abs(eta), 1e-3 * np.abs(eta).mean() or 1.0)
            slope = (link.mean(eta + nudge) - link.mean(eta - nudge)) / (2 * nudge)
            weights = self._weights * slope**2 / family.variance_function(mu)
            target = eta + (y - mu) / slope
            if not (np.isfinite(weights * target).all() and weights.all()):
                return None
            if not np.allclose(weights, weighted_by, rtol=0.01, atol=0):
                blocks = [population_block(predictor, weights), *(Block(term.matrix, weights, term) for term in terms)]
                weighted_by = weights
            step = least_squares(blocks, target - fitted, weighted_by)
            fitted = fitted + step
            # Far from the fit a step on either scale can overshoot, so each row takes the shorter.
            on_link, on_mean = link.mean(fitted) - mu, slope * (fitted - eta)
            moved = mu + np.where(np.abs(on_link) < np.abs(on_mean), on_link, on_mean)
            mu = np.where((low < moved) & (moved < high) & np.isfinite(link.forward(moved)), moved, mu)
            if weights @ step**2 < 0.01 * (weights @ (target - fitted) ** 2):
                break
        return Residuals(y, mu, self._weights, freedom) if (np.abs(y - mu) > _ROUNDING * np.abs(y)).any() else None

    def _terms_that_leave_residuals(self) -> tuple[list[Block], list[GroupTerm]]:
        """A term with an effect for every row would leave none, and is left out; failing that, only its slopes are."""
        predictor = self._design.predictors[0]
        blocks, terms = [population_block(predictor, self._weights)], []
        for whole in sorted(predictor.groups, key=lambda term: len(term.levels)):
            for term in (whole, replace(whole, matrix=whole.matrix[:, :1])):
                block = Block(term.matrix, self._weights, term)
                if sum(each.rank - 1 for each in (*blocks, block)) + 1 < self._weights.sum():
                    blocks.append(block)
                    terms.append(term)
                    break
        return blocks, terms
