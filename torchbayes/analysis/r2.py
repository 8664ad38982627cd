"""The share of the response's variance that a model explains."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from torchbayes.analysis.by_row import values_by_row
from torchbayes.analysis.checks import check_posterior
from torchbayes.analysis.fitted_rows import all_pieces, bootstrap_means, observations_of
from torchbayes.analysis.loo_rows import MAX_PARETO_K, efficiency, lost_weights, ratios_without
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import DiagnosticWarning, InputError, check_flag, check_probability, listing, warn
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.angles import is_circular
from torchbayes.results.group_choice import Groups, chosen_factors, grouping_factors, keeps_all, with_factors
from torchbayes.results.observations import Observations
from torchbayes.results.pareto_smoothing import smooth_weights
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.prediction import Piece
from torchbayes.results.summary import ESTIMATES, estimates


def bayes_r2(
    fit: Any,
    *,
    groups: Groups = True,
    observed: ArrayLike | None = None,
    prob: float = 0.95,
    summary: bool = True,
    response: str | None = None,
) -> Any:
    """The residual-based R² of Gelman, Goodrich, Gabry and Vehtari (2019), as in brms.

    In each draw it is var(ŷ) / (var(ŷ) + var(y - ŷ)) over the rows, where ŷ is the expected response.

    Args:
        fit: A regression's fit; or expected responses as (draw, row), with `observed`.
        groups: False leaves the group effects out of ŷ. A list of grouping factors keeps only theirs.
        response: One of several. Without it each has a row, or a column of draws, which is NaN if it has no variance.

    Returns:
        One row, "R2", of `mean`, `sd`, `lower` and `upper` or, with `summary=False`, an array (draw,).

    >>> bayes_r2([[0.0, 1.0]], observed=[0.0, 2.0], summary=False)
    array([0.5])
    """
    check_probability("prob", prob)
    check_flag("summary", summary)
    if isinstance(fit, Fit):
        check_has_rows(fit, "bayes_r2")
        kept = chosen_factors(groups, grouping_factors(fit.program.design)) if fit.is_regression else []
        return _by_response(fit.of_response(response), lambda part: _of_fit(part, kept, observed), prob, summary)
    if response is not None:
        raise InputError("response applies only to a fit. Leave it out.")
    return _result(_of_arrays(fit, groups, observed), ["R2"], prob, summary)


def loo_r2(
    fit: Fit, *, prob: float = 0.95, summary: bool = True, seed: int | None = None, response: str | None = None
) -> Any:
    """1 - var(y - ŷ) / var(y), where each row's ŷ is from the fit without it, as brms's `loo_R2` has it.

    Its spread is that of a Bayesian bootstrap of the rows, which `seed` repeats. The result is as from `bayes_r2`.
    """
    check_posterior("loo_r2", fit)
    check_probability("prob", prob)
    check_flag("summary", summary)
    observations_of(fit, "loo_r2")
    return _by_response(fit.of_response(response), partial(_left_out, seed_sequence(seed)), prob, summary)


def _left_out(sequence: np.random.SeedSequence, fit: Fit) -> Floats:
    response, observations = _numeric_response(fit), Observations(fit.program)
    weights, lost, number = row_weights(response), lost_weights(observations.scored_weights), observations.number or 0

    def left_out(piece: Piece) -> Floats:
        log_lik = np.ascontiguousarray(piece.log_likelihood().T)
        ratios = np.where(is_scored[piece.rows, None], ratios_without(log_lik, lost, piece.rows), 0)
        logs, pareto_k = smooth_weights(ratios, efficiency(fit, log_lik))
        return np.stack([np.vecdot(np.exp(logs, out=logs), piece.alone(number).mean.numpy().T), pareto_k])

    is_scored = np.ones(len(observations.counts), bool) if lost is None else lost > 0
    pieces = all_pieces(fit.whole or fit, observations.design(), given_all=True)
    expected, pareto_k = np.hstack(list(pieces.map(left_out, "LOO R²")))[:, is_scored]
    y, labels = np.asarray(response.values)[weights > 0], fit.program.design.row_labels[weights > 0]
    if (is_high := pareto_k > MAX_PARETO_K).any():
        warn(
            f"Pareto k is above {MAX_PARETO_K} for {is_high.sum():,} of {len(y):,} rows "
            f"({listing(labels[is_high])}), so R² is probably too high. Compare models with loo.",
            DiagnosticWarning,
        )
    both = np.column_stack([y - expected, y - y.mean()])
    means = bootstrap_means(np.hstack([both, both**2]), weights[weights > 0], fit.num_draws, sequence)
    errors, total = (means[:, 2:] - means[:, :2] ** 2).T
    return np.clip(1 - errors / total, -1, 1)


def _by_response(fit: Fit, of_one: Callable[[Fit], Floats], prob: float, summary: bool) -> Any:
    if len(parts := fit.parts) == 1:
        return _result(of_one(fit), ["R2"], prob, summary)
    has_none = [part.program.family.has_categories or is_circular(part.program) for part in parts]
    draws = [
        np.full(fit.num_draws, np.nan) if lacks else of_one(part) for part, lacks in zip(parts, has_none, strict=True)
    ]
    names = [f"R2{likelihood.label}" for likelihood in fit.program.sites.likelihoods]
    return _result(np.column_stack(draws), names, prob, summary)


def _result(draws: Floats, names: list[str], prob: float, summary: bool) -> Any:
    return pd.DataFrame(estimates(np.atleast_2d(draws.T), prob), names, ESTIMATES) if summary else draws


def _numeric_response(fit: Fit) -> Response:
    program, response = fit.program, fit.program.design.response
    if program.family.has_categories:
        raise InputError("Categories have no variance, and so no R². Compare models with loo_compare.")
    if is_circular(program):
        raise InputError("Angles have no variance, and so the von_mises family has no R². Use loo_compare.")
    if response.censoring is not None and response.censoring.any():
        warn("R² takes censored responses at their bounds, so it may mislead. Prefer loo.", DiagnosticWarning)
    return response


def _of_fit(fit: Fit, kept: list[str], observed: ArrayLike | None) -> Floats:
    if observed is not None:
        raise InputError("A fit has its own response. Leave `observed` out, or pass expected responses with it.")
    if not fit.is_regression:
        raise InputError(
            "A Pyro model does not say what its expected response is. Compute that as an array (draw, row) "
            "from fit.draws(), and call bayes_r2(expected, observed=y)."
        )
    program, response = fit.program, _numeric_response(fit)
    design = with_factors(program.design, kept)
    y, shares = np.asarray(response.values), row_weights(response) / row_weights(response).sum()
    centre = shares @ y
    parts = all_pieces(fit, design).map(
        lambda each: _sums(each.expected(), y[each.rows], shares[each.rows], centre), "R²"
    )
    return _r2(sum(parts), shares @ (y - centre) ** 2)


def _of_arrays(expected: Any, groups: Groups, observed: Any) -> Floats:
    form = "Pass a fit, or finite expected responses as (draw, row) with observed= as (row,)."
    if isinstance(expected, pd.DataFrame) and isinstance(observed, pd.Series):
        # The columns may name the rows, or only the parameters that they were taken from.
        has_labels = bool(expected.columns.isin(observed.index).all())
        observed = values_by_row("observed", observed, expected.columns, has_labels=has_labels)
    try:
        expected, observed = np.asarray(expected, dtype=float), np.asarray(observed, dtype=float)
    except (TypeError, ValueError):
        raise InputError(form) from None
    is_finite = np.isfinite(expected).all() and np.isfinite(observed).all()
    if expected.ndim != 2 or expected.shape[1:] != observed.shape or not is_finite or not expected.size:
        raise InputError(form)
    if not keeps_all(groups):
        raise InputError("groups applies only to a fit. Leave it out.")
    return _r2(
        _sums(expected.copy(), observed, np.full(len(observed), 1 / len(observed)), observed.mean()), observed.var()
    )


def _sums(expected: Floats, y: Floats, shares: Floats, centre: float) -> Floats:
    """Some rows' part of the means of ŷ, ŷ y and ŷ², by draw. Both are measured from y's mean, against rounding.

    `expected` is overwritten where it can be, which halves the traffic through memory.
    """
    moved = np.require(expected.T, requirements=["C", "W"])
    moved -= centre
    means = shares @ moved, (shares * (y - centre)) @ moved  # Two products with a vector are quicker than one of both.
    return np.vstack([*means, shares @ np.square(moved, out=moved)])


def _r2(sums: Any, total: float) -> Floats:
    """var(y - ŷ) = var(y) - 2 cov(y, ŷ) + var(ŷ), and `total` is var(y)."""
    mean, covariance, square = sums
    explained = np.maximum(square - mean**2, 0)
    return explained / (explained + np.maximum(total - 2 * covariance + explained, 0))
