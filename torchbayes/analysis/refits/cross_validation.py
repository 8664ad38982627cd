"""K-fold cross-validation (Vehtari, Gelman and Gabry 2017)."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from torchbayes.analysis.refits.results import KFold
from torchbayes.analysis.refits.running import Fitter, Method, program_of, run_refits, warn_once
from torchbayes.errors import InputError, check_choice, check_count
from torchbayes.families.family import observed
from torchbayes.fit import Fit
from torchbayes.formula.design import Floats, Integers
from torchbayes.formula.factors import factorize
from torchbayes.models import Regression
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.program import Program
from torchbayes.program.identifiability import check_flat_priors_are_safe

_USUAL_FOLDS = 10


def kfold(
    model: Regression | Fit,
    *,
    k: int | None = None,
    group: str | None = None,
    folds: ArrayLike | None = None,
    method: Method = "nuts",
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **options: Any,
) -> KFold:
    """Score every row by a fit that left it out. Each refit keeps the whole model's coding and priors.

    Args:
        k: The number of random folds; by default 10, or one for each row or level if there are fewer.
        group: A grouping factor or a column of the model. Its levels are held out whole, and their effects
            are drawn from the fitted normal distribution, as those of new levels are.
        folds: In place of `k` and `group`, a label for each of the model's rows.
        options: For `fit_nuts` or `fit_svi`.
    """
    program = program_of(model, "kfold")
    if folds is None:
        fold_of_row = _random_folds(program, k, group, np.random.default_rng(seed_sequence(seed)))
    elif k is None and group is None:
        fold_of_row = _given_folds(folds, program.design.num_rows)
    else:
        raise InputError("folds already says which rows are held out together. Leave out k and group.")
    held_out = {f"fold {fold}": np.flatnonzero(fold_of_row == fold) for fold in range(fold_of_row.max() + 1)}
    scores, refits = run_refits(
        {name: partial(_score, program, rows) for name, rows in held_out.items()},
        label="K-fold",
        method=method,
        options=options,
        seed=seed,
        executor=executor,
        progress=progress,
    )
    design, pointwise = program.design, np.full(len(fold_of_row), np.nan)
    for name, score in scores.items():
        pointwise[held_out[name]] = score
    result = KFold(
        **vars(refits),
        pointwise=pointwise,
        observed=observed(design.response).copy(),
        row_labels=design.row_labels,
        folds=fold_of_row,
        group=group,
    )
    return warn_once(result)


def _score(program: Program, held_out: Integers, fitter: Fitter) -> tuple[Floats, list[str]]:
    # A level with no training rows keeps its effects. No data bear on them, so their posterior is the group's
    # fitted normal distribution: just what a new level gets.
    training = program.on_rows(np.delete(np.arange(program.design.num_rows), held_out))
    check_flat_priors_are_safe(training.design, training.family, training.sites)
    fit = fitter(training)
    sums = [
        # A draw under which a new row's mean leaves the family's range gives that row no density.
        logsumexp(np.where(np.isnan(chunk), -np.inf, chunk), axis=0)
        for chunk in fit.log_lik_chunks(program.design.take(held_out))
    ]
    return np.concatenate(sums) - np.log(fit.num_draws), fit.diagnostics.problems


def _random_folds(program: Program, k: int | None, group: str | None, rng: np.random.Generator) -> Integers:
    units = np.arange(program.design.num_rows) if group is None else _levels(program, group)
    count, kind = int(units.max()) + 1, "rows" if group is None else f"levels of {group!r}"
    k = max(2, min(_USUAL_FOLDS, count)) if k is None else k
    check_count("k", k, minimum=2)
    if k > count:
        raise InputError(f"{k} folds need as many {kind}, but the model has {count}. Ask for fewer.")
    return (rng.permutation(count) % k)[units]


def _levels(program: Program, group: str) -> Integers:
    """Each row's level, numbered by first appearance, so that all models of these rows get the same folds."""
    terms, data = {term.group: term.index for term, _ in program.terms}, program.encoder.data
    if isinstance(group, str) and group in terms:
        return pd.factorize(terms[group])[0]
    try:
        check_choice("group", group, list(dict.fromkeys([*terms, *data.columns])))
    except InputError as error:
        raise InputError(f"{error} For a column that the formula does not use, pass folds=.") from None
    return pd.factorize(factorize(data[group]).codes)[0]


def _given_folds(folds: ArrayLike, num_rows: int) -> Integers:
    labels = np.asarray(folds)
    if labels.shape != (num_rows,):
        raise InputError(
            f"folds must have one label for each of the model's {num_rows:,} rows, not the shape "
            f"{labels.shape}. Rows that were dropped for missing values get none."
        )
    numbers, distinct = pd.factorize(labels, sort=True)
    if numbers.min() < 0 or len(distinct) < 2:
        raise InputError("folds must have at least two different labels, and no missing one.")
    return numbers
