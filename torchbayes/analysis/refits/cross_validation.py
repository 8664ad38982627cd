"""K-fold cross-validation (Vehtari, Gelman and Gabry 2017)."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from torchbayes.analysis.fitted_rows import whole_weights
from torchbayes.analysis.refits.folds import folds_of_groups, folds_of_rows, given_folds
from torchbayes.analysis.refits.results import KFold
from torchbayes.analysis.refits.running import Fitter, Method, program_of, run_refits, warn_once
from torchbayes.analysis.refits.weak_priors import bounded_on
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import InputError
from torchbayes.families.family import observed
from torchbayes.interface import Regression
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.categories import in_own_values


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
    **options: Any,
) -> KFold:
    """Score every row by a fit that left it out. Each refit keeps the whole model's coding and priors.

    A row of weight w counts as w observations. If the weights are whole, random folds share them out.

    Args:
        k: The number of random folds; by default 10, or one for each row or level if there are fewer.
        group: A grouping factor, a column, or a value for each row. Its levels are held out whole, and their
            effects are drawn from the fitted normal distribution, as those of new levels are.
        folds: In place of `k` and `group`, a label for each row. A Series is matched by its index.
        options: For `fit_nuts` or `fit_svi`.
    """
    program = program_of(model, "kfold")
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
        {name: partial(_score, program, split.rows[each], split.weights[each]) for name, each in entries.items()},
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
    result = KFold(
        **vars(refits),
        pointwise=pointwise,
        observed=in_own_values(program, observed(design.response)).copy(),
        row_labels=design.row_labels,
        folds=split.by_row(design.num_rows),
        held_out_groups=split.held_out_groups,
        repeats=None if design.response.weights is None else whole_weights(design.response.weights),
    )
    return warn_once(result)


def _score(program: Program, rows: Integers, weights: Floats, fitter: Fitter) -> tuple[Floats, list[str]]:
    """The log predictive density of `weights` observations of each of these rows, from a fit to all the others."""
    design, remaining = program.design, row_weights(program.design.response).copy()
    remaining[rows] -= weights
    if design.response.weights is not None:
        design = design.with_weights(remaining)
    # A level with no training rows keeps its effects. No data bear on them, so their posterior is the group's
    # fitted normal distribution: just what a new level gets.
    is_left = remaining > 1e-9 * row_weights(program.design.response)  # Counts can be whole only to rounding.
    training, notes = bounded_on(program, design.take(np.flatnonzero(is_left)))
    fit = fitter(training)
    sums = [
        # A draw under which a new row's mean leaves the family's range gives that row no density.
        logsumexp(np.where(np.isnan(chunk), -np.inf, chunk), axis=0)
        for chunk in fit.log_lik_chunks(design.take(rows).with_weights(None))
    ]
    return weights * np.where(
        weights > 0, np.concatenate(sums) - np.log(fit.num_draws), 0
    ), notes + fit.diagnostics.problems
