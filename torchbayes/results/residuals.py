"""How far each row lies from what the fit expects of it.

A quantile residual (Dunn and Smyth 1996) is Φ⁻¹(u), where u is the share of the predictive distribution below the
response. Where the response has a probability of its own, or is known only to lie in an interval, u is drawn evenly
from the shares that this spans. Under the true model the residuals are then standard normal.

The distribution is that of the fit without the row, by Pareto-smoothed importance sampling. That of the whole fit
is drawn towards the row, which makes the residuals too small wherever groups have few rows. A row of a series is taken
given the rows before it, which leaves the residuals independent.
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from scipy import special
from torch import Tensor

from torchbayes.errors import DataError, InputError
from torchbayes.families.intervals import ABOVE_ALL, BELOW_ALL, Cuts, inner_value
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, OBSERVED, RIGHT_CENSORED
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.tails import Tails, log_between
from torchbayes.results.angles import is_circular, resultant, wrapped
from torchbayes.results.categories import is_choice_and_time, signed_times, with_signed_times
from torchbayes.results.importance import log_mean_exp
from torchbayes.results.observations import Observations
from torchbayes.results.pareto_smoothing import smooth_weights
from torchbayes.results.prediction import Piece, Pieces
from torchbayes.results.record import FitRecord

# With these, the Monte Carlo error of a residual is far below its own spread of 1.
_MOST_DRAWS = 1000
# Exact tails are dear, and need fewer draws than a rank does. Many rows get down to this many.
_FEWEST_DRAWS, _PAIRS = 250, 5_000_000
_EFFORT_OF_TAILS = 10


def response_residuals(fit: FitRecord) -> Floats:
    """The response less its posterior mean, by row and then by column. NaN where it is censored."""
    program, response = fit.program, fit.program.design.response
    if program.family.has_categories and not program.family.has_columns:
        raise InputError(f"A {program.family.name} response has no mean to take away. Use kind='quantile'.")

    def mean(piece: Piece) -> Floats:
        return np.angle(resultant(piece.expected())) if is_circular(program) else piece.expected().mean(axis=0)

    pieces = Pieces(
        program, fit.posterior, program.design, chosen=np.arange(fit.num_draws), seed=np.random.SeedSequence(0)
    )
    residuals = response.values - np.concatenate(list(pieces.map(mean, "Residuals")))
    if response.censoring is not None:
        residuals[response.censoring != OBSERVED] = np.nan
    return wrapped(residuals) if is_circular(program) else residuals


def quantile_residuals(
    fit: FitRecord, rows: Integers | None, seed: np.random.SeedSequence, *, given_all: bool = False
) -> Floats:
    """Of these fitted rows, which may repeat, or of all. For `given_all`, see `Piece`."""
    program = with_signed_times(fit.program) if is_choice_and_time(fit.program) else fit.program
    if rows is not None and program.sites.likelihood.series:
        return quantile_residuals(fit, None, seed, given_all=given_all)[rows]
    design = program.design if rows is None else program.design.take(rows)
    for_ties, for_draws = seed.spawn(2)
    uniform = np.random.default_rng(for_ties).uniform(2.0**-53, 1, design.num_rows)
    has_tails = _has_tails(program)
    count = min(fit.num_draws, _MOST_DRAWS, max(_FEWEST_DRAWS, _PAIRS // design.num_rows) if has_tails else _MOST_DRAWS)

    def log_likelihood(piece: Piece) -> Tensor:
        """Without its weight. Correlated responses are one factor of the likelihood, and so leave it together."""
        if not (fit.whole and (whole := fit.whole.program).sites.rescor):
            return piece.response.log_prob(cast(Tensor, piece.equations.y))
        some = Observations(whole).design().take(piece.rows if rows is None else rows[piece.rows])
        parts = Pieces(whole, fit.whole.posterior, some, chosen=chosen, seed=seed)
        return torch.cat([each.log_likelihood() for each in parts], dim=1)

    def residuals(piece: Piece) -> Floats:
        weights = _log_weights(piece, log_likelihood(piece).T) if fit.method != "prior" else np.zeros((1, count))
        own = uniform[piece.rows]
        if has_tails or program.family.response_kind in ("binary", "ordinal", "categorical"):
            start, end = _span_by_tails(piece) if has_tails else _span_by_categories(piece)
            below, above = (
                np.logaddexp(np.log1p(-own) + _log_mean(first, weights), np.log(own) + _log_mean(last, weights))
                for first, last in zip(start, end, strict=True)
            )
            return np.where(below < above, special.ndtri_exp(below), -special.ndtri_exp(above))
        # The response is one more of the draws, which keeps its rank uniform and its residual finite.
        drawn, actual = _comparable(piece, piece.draw(for_draws), is_circular(program))
        smaller, equal = ((np.exp(weights) * each.T).sum(axis=1) for each in (drawn < actual, drawn == actual))
        return special.ndtri((smaller + own * (equal + 1)) / (count + 1))

    chosen, effort = np.arange(count) * fit.num_draws // count, _EFFORT_OF_TAILS if has_tails else 1
    pieces = Pieces(program, fit.posterior, design, chosen=chosen, seed=seed, effort=effort, given_all=given_all)
    return np.concatenate(list(pieces.map(residuals, "Quantile residuals")))


def _has_tails(program: Program) -> bool:
    """A beta-binomial family prepares its tails only for a model that is censored or truncated."""
    response = program.design.response
    censored = replace(response, censoring=np.zeros(program.design.num_rows))
    try:
        return program.family.has_tails and program.family.for_response(censored) == program.family
    except DataError:
        return False


def _log_weights(piece: Piece, log_lik: Tensor) -> Floats:
    """(row, draw), with a mean of 1. They take one observation away, or the whole row if its weight is less."""
    if (weights := piece.equations.weights) is not None:
        log_lik = torch.where(weights[:, None] > 0, weights[:, None].clamp(max=1) * log_lik, 0)
    return smooth_weights(np.ascontiguousarray(-log_lik))[0] + math.log(piece.num_draws)


def _log_mean(log_values: Tensor, weights: Floats) -> Floats:
    return log_mean_exp(torch.atleast_2d(log_values).T.numpy() + weights)


def _span_by_tails(piece: Piece) -> tuple[Tails, Tails]:
    """The tails at the two ends of the interval start < Y ≤ end in which the response is known to lie."""
    given, response, family = piece.equations.design.response, piece.response, piece.equations.family
    y, codes = cast(Floats, given.values), OBSERVED if given.censoring is None else given.censoring
    # A count's interval begins at the count before. Nothing lies below the lower end of the support.
    start = np.where((codes == OBSERVED) & family.discrete, y - 1, y)
    start[(codes == LEFT_CENSORED) | ((codes == OBSERVED) & (y == family.support[0]))] = -math.inf
    end = np.where(
        codes == RIGHT_CENSORED,
        math.inf,
        np.where(codes == INTERVAL_CENSORED, y if given.upper is None else given.upper, y),
    )
    cuts = Cuts.of(response.family, response.row, response.bounds)

    def tails_at(values: Floats) -> Tails:
        inner = torch.from_numpy(np.where(np.isinf(values), inner_value(family), values))
        below, above = found = response.family.log_tails(inner, response.row)
        below = below if cuts.start is None else log_between(cuts.start, found).nan_to_num(-math.inf, neginf=-math.inf)
        above = above if cuts.end is None else log_between(found, cuts.end).nan_to_num(-math.inf, neginf=-math.inf)
        first, last = torch.from_numpy(values == -math.inf), torch.from_numpy(values == math.inf)
        sides = zip((below, above), BELOW_ALL, ABOVE_ALL, strict=True)
        return Tails(
            *(torch.where(first, low, torch.where(last, high, each - cuts.log_mass())) for each, low, high in sides)
        )

    at_end = tails_at(end)
    return at_end if np.array_equal(start, end) else tails_at(start), at_end


def _span_by_categories(piece: Piece) -> tuple[Tails, Tails]:
    """Categories in no order are taken in that of their levels."""
    response, y = piece.response, cast(Tensor, piece.equations.y)[:, None]
    if piece.equations.family.has_categories:
        chances, codes = response.mean, torch.arange(1, response.mean.shape[-1] + 1)
    else:
        codes = torch.arange(2)
        chances = torch.stack([response.log_prob(torch.full_like(y[:, 0], code)).exp() for code in range(2)], -1)
    start, end = (
        Tails(*((chances * side).sum(-1).log() for side in (codes <= last, codes > last))) for last in (y - 1, y)
    )
    return start, end


def _comparable(piece: Piece, drawn: Floats, is_angle: bool) -> tuple[Floats, Floats]:
    """The draws and the response as numbers that have an order. For several columns, that is how unlikely they are."""
    response = piece.equations.design.response
    y = cast(Floats, response.values)
    if piece.equations.family.has_columns:
        drawn, y = (-piece.response.log_prob(torch.tensor(each)).numpy().round(9) for each in (drawn, y))
    elif is_angle:
        centre = np.angle(resultant(piece.expected()))
        drawn, y = wrapped(drawn - centre), wrapped(y - centre)
    return drawn, y if response.decision is None else signed_times(response)
