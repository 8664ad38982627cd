"""One posterior from the fits of a model to several imputed data sets (Zhou and Reiter 2010)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchbayes.analysis.checks import check_posterior, form_difference
from torchbayes.errors import InputError, listing
from torchbayes.model import Draws, Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Diagnostics, Fit
from torchbayes.results.pooled import UNLIKE_CODING
from torchbayes.results.prediction import Pieces, join
from torchbayes.results.record import POOLED


def pool(fits: Sequence[Fit]) -> Fit:
    """Stack the draws of one model's fits to imputed data sets as further chains, as brms's `brm_multiple` does.

    Convergence is judged within each fit. The result has no rows of its own, so it predicts only for `newdata`.
    """
    if not isinstance(fits, list | tuple) or len(fits) < 2:
        raise InputError("pool needs a list of two or more fits, one for each imputed data set.")
    first = fits[0]
    for number, fit in enumerate(fits, start=1):
        check_posterior("pool", fit)
        if not fit.is_regression or fit.whole or fit.num_pooled > 1:
            raise InputError(f"Fit {number} is not a whole regression's fit to one data set. Pool only those, at once.")
        if difference := _difference(first, fit):
            raise InputError(f"pool needs one model, fitted in one way, but of fits 1 and {number}, {difference}.")
    parts = [first.posterior, *(_recentred(fit.posterior, first.program) for fit in fits[1:])]
    effects = tuple(map(np.concatenate, zip(*(each.effects for each in parts), strict=True)))
    posterior = Draws(first.posterior.names, np.concatenate([each.values for each in parts]), effects)
    problems = [f"Fit {number}: {each}" for number, fit in enumerate(fits, 1) for each in fit.diagnostics.problems]
    settings = {name: value for name, value in first.settings.items() if name != "modes"} | {POOLED: len(fits)}
    if not all(_predicts_alike(fit, first.program, own) for fit, own in zip(fits[1:], parts[1:], strict=True)):
        settings[UNLIKE_CODING] = 1
    shared = (name for name in first.sample_stats if all(name in fit.sample_stats for fit in fits))
    return Fit(
        first.source,
        posterior,
        first.method,
        Diagnostics(problems, sum(fit.diagnostics.divergences for fit in fits)),
        sum(fit.seconds for fit in fits),
        settings,
        {name: np.concatenate([fit.sample_stats[name] for fit in fits]) for name in shared},
    )


def _difference(first: Fit, second: Fit) -> str | None:
    ours, theirs = first.program, second.program
    if difference := form_difference(ours, theirs):
        return difference
    if len({"".join(";".join(each.encoder.formula.texts).split()) for each in (ours, theirs)}) > 1:
        return "the formulas differ"
    if ours.parameter_names != theirs.parameter_names:
        return "a basis has different sizes. Give it its k"
    if ours.user_priors != theirs.user_priors:
        return "the priors that were set differ"
    if unlike := [name for (name, own), (_, other) in zip(_levels(ours), _levels(theirs), strict=True) if own != other]:
        return f"the levels of {listing(unlike)} differ. Give every data set the same ones"
    # A longer fit would count for more than the others.
    if (first.method, first.posterior.values.shape) != (second.method, second.posterior.values.shape):
        return "the methods, or the numbers of chains or draws, differ"
    return None


def _levels(program: Program) -> list[tuple[str, tuple[str, ...]]]:
    of_groups = ((term.group, term.levels) for term, _ in program.groups)
    return [*((each.name, each.levels) for each in program.design.responses), *of_groups]


def _recentred(draws: Draws, program: Program) -> Draws:
    """With each centred intercept moved to this program's means of the predictors. Those at zero stay as they are."""
    values, implied = draws.values.copy(), program.parameters(program.site_values(draws.values))
    for population in (predictor.population for predictor in program.sites.predictors):
        for pair in zip(population.intercept_names, population.uncentred_names, strict=True):
            centred, at_zero = map(draws.names.index, pair)
            values[..., centred] += values[..., at_zero] - implied[..., at_zero]
    return replace(draws, values=values)


def _predicts_alike(fit: Fit, program: Program, recentred: Draws) -> bool:
    """Whether the other program gives its rows the same likelihood. Not so if `scale()` learned other numbers."""

    def log_likelihood(own: Program, draws: Draws) -> Floats:
        design = own.checked(own.encoder.encode(fit.program.encoder.data, response=True))
        pieces = Pieces(own, draws, design, chosen=np.array([0, fit.num_draws - 1]), seed=np.random.SeedSequence(0))
        return join(pieces.map(lambda piece: piece.log_likelihood().numpy()), design.num_rows)

    try:
        theirs = log_likelihood(program, recentred)
    except InputError:  # A row lies outside a basis.
        return False
    return np.allclose(log_likelihood(fit.program, fit.posterior), theirs, rtol=1e-7, atol=1e-7)
