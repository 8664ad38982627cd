"""K-fold cross-validation (Vehtari, Gelman and Gabry 2017)."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from torchbayes.analysis.fitted_rows import all_pieces, whole_weights
from torchbayes.analysis.refits.folds import folds_of_groups, folds_of_rows, given_folds
from torchbayes.analysis.refits.results import KFold
from torchbayes.analysis.refits.running import Fitter, Method, program_of, run_refits, warn_once
from torchbayes.analysis.refits.weak_priors import bounded_on
from torchbayes.analysis.rows import Rows
from torchbayes.errors import InputError
from torchbayes.interface import Regression
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.observations import Observations
from torchbayes.results.piece import Piece


def kfold(
    model: Regression | Fit,
    *,
    k: int | None = None,
    group: str | ArrayLike | None = None,
    folds: ArrayLike | None = None,
    method: Method = "nuts",
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    response: str | None = None,
    **options: Any,
) -> KFold:
    """Score every row by a fit that left it out. Each refit keeps the whole model's coding and priors.

    A row of weight w counts as w observations. If the weights are whole, random folds share them out. Series
    are held out whole, and each of their rows is scored given the earlier ones.

    Args:
        k: The number of random folds; by default 10, or one for each row or level if there are fewer.
        group: A grouping factor, a column, or a value for each row. Its levels are held out whole, and their
            effects are drawn from the fitted normal distribution, as those of new levels are.
        folds: In place of `k` and `group`, a label for each row. A Series is matched by its index.
        response: Score only this one of several. Either way a row is held out with all its responses.
        options: For `fit_nuts` or `fit_svi`.
    """
    program = program_of(model, "kfold")
    scored = program if response is None else program.of_response(response)
    observations, rows = Observations(scored), Rows.of_program(scored)
    rng = np.random.default_rng(seed_sequence(seed))
    if folds is not None and (k is not None or group is not None):
        raise InputError("folds already says which rows are held out together. Leave out k and group.")
    if folds is not None:
        split = given_folds(program, folds)
    elif group is not None:
        data = model.data if isinstance(model, Regression) else program.encoder.data
        split = folds_of_groups(program, k, group, data, rng)
    else:
        split = folds_of_rows(program, k, rng)
    entries = {f"fold {fold}": np.flatnonzero(split.numbers == fold) for fold in np.unique(split.numbers)}
    scores, refits = run_refits(
        {name: partial(_score, observations, split.rows[each], split.weights[each]) for name, each in entries.items()},
        label="K-fold",
        method=method,
        options=options,
        seed=seed,
        executor=executor,
        progress=progress,
    )
    design = program.design
    pointwise = np.zeros(design.num_rows)
    for name, each in entries.items():
        pointwise[split.rows[each]] += scores.get(name, np.nan)
    own, weights = observations.own_rows, observations.scored_weights
    result = KFold(
        **vars(refits),
        pointwise=pointwise[own],
        observed=np.array(rows.observed),
        row_labels=scored.design.row_labels,
        folds=split.by_row(design.num_rows)[own],
        held_out_groups=split.held_out_groups,
        repeats=whole_weights(weights[own]) if weights is not None and rows.has_weights else None,
        has_series=any(each.series for each in scored.sites.likelihoods),
    )
    return warn_once(result)


def _score(observations: Observations, rows: Integers, weights: Floats, fitter: Fitter) -> tuple[Floats, list[str]]:
    """The log predictive density of `weights` observations of each of these rows, from a fit to all the others."""
    program, remaining = observations.program, observations.counts.copy()
    remaining[rows] -= weights
    is_left = remaining > 1e-9 * observations.counts  # Counts can be whole only to rounding.
    # A level with no training rows keeps its effects. No data bear on them, so their posterior is the group's
    # fitted normal distribution: just what a new level gets.
    if any(each.is_latent for each in program.design.predictors):
        # A held-out row's measurements under me() stay, as they do in `loo`.
        design = observations.design(remaining * is_left)
    else:
        design = observations.design(None if observations.weights is None else remaining).take(np.flatnonzero(is_left))
    training, notes = bounded_on(program, design)
    fit = fitter(training)

    def log_sums(piece: Piece) -> Floats:
        scored = observations.log_likelihoods(piece)[1]
        # A draw under which a new row's mean leaves the family's range gives that row no density.
        return logsumexp(np.where(np.isnan(scored), -np.inf, scored), axis=1)

    sums = np.concatenate(list(all_pieces(fit, observations.design().take(rows)).map(log_sums)))
    return weights * np.where(weights > 0, sums - np.log(fit.num_draws), 0), notes + fit.diagnostics.problems
