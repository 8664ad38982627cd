"""Leave-one-out cross-validation from a single fit (Vehtari, Gelman and Gabry 2017).

Weighting draw s by w_is ∝ 1 / p(y_i | θ_s) turns the posterior into the one without row i, so

    elpd_i = log Σ_s w_is p(y_i | θ_s),

where the largest weights are Pareto-smoothed. The shape k of their tail says whether that can be trusted.
Where it cannot, a regression's row has its own group effects integrated out (`loo_effects`), or is left out of a new
fit (`loo_refits`). In a series, p(y_i | θ) is given all the other rows (Bürkner, Gabry and Vehtari 2021).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd

from torchbayes.analysis.checks import check_named, check_posterior
from torchbayes.analysis.exact_draws import target_of, with_nuts_draws
from torchbayes.analysis.fitted_rows import observations_of
from torchbayes.analysis.loo_rows import MAX_PARETO_K, RowScores
from torchbayes.analysis.result import METHODS, Result
from torchbayes.analysis.rows import Rows, Scored, check_same_rows, standard_error
from torchbayes.analysis.schemes import Scheme, check_same_scheme
from torchbayes.errors import DiagnosticWarning, InputError, check_choice, check_count, check_flag, listing, warn
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.threads import serial_blas
from torchbayes.results import Fit
from torchbayes.results.fit import SavedModel

# By default, the refits together have at most this many rows, within these bounds on their number.
_REFITTED_ROWS, _REFIT_BOUNDS = 200_000, (20, 200)
_FEW_DRAWS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Loo(Result, Scored):
    """
    Attributes:
        pointwise: Each row's log predictive density under the fit without it, times its weight.
        p_loo: The effective number of parameters: how much better the fit predicts its own rows than left-out ones.
        pareto_k: By row, of the estimate that was used. Above 0.7 it cannot be trusted. A refitted row has 0.
        influence_k: By row, Pareto k with nothing integrated out or refitted. A high one marks an influential row.
        integrated, refitted: By row, whether its own group effects were integrated out, and whether it was refitted.
        doubtful: By row, whether its estimate is one that `problems` warns of.
        repeats: How many observations each row stands for, where the model's weights are whole numbers.
        problems: Sentences that say why the estimate is not to be trusted, and what to do.
        note: What was done beyond importance sampling, and how an SVI fit's approximation is allowed for.
    """

    pointwise: Floats
    p_loo: float
    pareto_k: Floats
    observed: Floats | None
    row_labels: pd.Index | None
    responses: tuple[Response, ...]
    problems: list[str]
    note: str
    influence_k: Floats
    integrated: np.ndarray
    refitted: np.ndarray
    doubtful: np.ndarray
    repeats: Integers | None

    @property
    def looic(self) -> float:
        return -2 * self.elpd

    def __str__(self) -> str:
        observations = "" if self.repeats is None else f"{self.repeats.sum():,} observations in "
        figures = (
            f"Leave-one-out over {observations}{len(self.pointwise):,} rows\n"
            f"elpd   {self.elpd:.1f} (se {self.se:.1f})\n"
            f"p_loo  {self.p_loo:.1f}\n"
            f"looic  {self.looic:.1f}"
        )
        sampled = self.pareto_k[~self.refitted]
        largest = f"The largest Pareto k is {sampled.max():.2f}." if len(sampled) else ""
        return "\n".join(filter(None, [figures, largest, self.note, *self.problems]))


def loo(
    fit: Fit, *, refit: bool = True, max_refits: int | None = None, progress: bool = True, response: str | None = None
) -> Loo:
    """Estimate how well the model predicts each row from the others, and warn where that fails.

    A guide that is 2% short in its variances passes any check, yet raises elpd by about 0.02 p_loo. Weighting
    its draws by p / q is no cure: with group effects, those weights fall on a few draws. So for an SVI fit,
    NUTS is run here, seeded by the fit's seed, and its draws are used instead.

    Args:
        refit: If false, fit nothing: use an SVI fit's own draws, with the guide's error, and refit no row.
        max_refits: The most fits to make for rows with a high Pareto k. By default 200, and from 1,000 rows on
            fewer, down to 20; and none if the fit is not ok.
        progress: Show a bar during slow steps, and while rows are refitted.
        response: Score only this one of several. Either way a row is left out with all its responses.
    """
    check_flag("refit", refit)
    check_flag("progress", progress)
    if max_refits is not None:
        check_count("max_refits", max_refits, minimum=0)
        if max_refits and not refit:
            raise InputError("refit=False allows no refits. Leave out one of refit and max_refits.")
    check_posterior("loo", fit)
    result = _estimate(fit.of_response(response), refit=refit, max_refits=max_refits, progress=progress)
    if result.problems:
        warn(" ".join(result.problems), DiagnosticWarning)
    return result


def loo_compare(fits: Mapping[str, Any], *, reference: str | None = None) -> pd.DataFrame:
    """Rank models of the same rows, best first. Values may be fits, or results of `loo`, `waic` or `kfold`.

    `elpd_diff` is each model's elpd less that of the model named `reference`, by default the best one.
    `se_diff` is its standard error. Results that held out unlike things, such as rows and whole groups, are refused.
    """
    check_named("loo_compare", fits)
    if reference is not None:
        check_choice("reference", reference, list(fits))
    results = comparable_results("loo_compare", fits)
    ranked = dict(sorted(results.items(), key=lambda item: -item[1].elpd))
    baseline, rows = ranked[next(iter(ranked)) if reference is None else reference], []
    for each in ranked.values():
        gap = np.asarray(each.pointwise) - np.asarray(baseline.pointwise)
        se_diff = standard_error(gap, getattr(each, "repeats", None))
        rows.append([gap.sum(), se_diff, each.elpd, each.se, getattr(each, "p_loo", getattr(each, "p_waic", np.nan))])
    index = pd.Index(list(ranked), name="model")
    return pd.DataFrame(rows, index, ["elpd_diff", "se_diff", "elpd", "se", "p_loo"])


def comparable_results(purpose: str, fits: Mapping[str, Any]) -> dict[str, Any]:
    """Fits are replaced by their `loo`. Results that differ in their rows, or in what they held out, are refused."""
    check_same_rows(purpose, {name: _rows(name, each) for name, each in fits.items()})
    check_same_scheme(purpose, {name: Scheme.of(each) for name, each in fits.items()})
    results = {name: _estimate(each) if isinstance(each, Fit) else each for name, each in fits.items()}
    for name, result in results.items():
        if not np.isfinite(result.pointwise).all():
            raise InputError(f"Some rows of {name!r} have no finite elpd. Mend that model, or leave it out.")
        if isinstance(result, Loo) and result.problems:
            warn(f"For {name!r}: {' '.join(result.problems)}", DiagnosticWarning)
    return results


@serial_blas()
def _estimate(fit: Fit, *, refit: bool = True, max_refits: int | None = None, progress: bool = True) -> Loo:
    check_posterior("loo", fit)
    observations = observations_of(fit, "loo")
    whole, guide_note, problems = _allow_for_guide(fit.whole or fit, refit=refit)
    fit = whole.of_response(fit.program.response_names[0]) if fit.whole else whole
    scores, rows = RowScores(fit, progress=progress), Rows.of(fit)
    if max_refits is None:
        # Refits of a model that the sampler cannot manage would be slow, and no more to be trusted.
        is_worthwhile = refit and fit.diagnostics.ok
        max_refits = int(np.clip(_REFITTED_ROWS // len(scores.left_out), *_REFIT_BOUNDS)) if is_worthwhile else 0
    if fit.is_regression:
        # A stream apart from those that made the fit's draws.
        rng = np.random.default_rng([cast(int, fit.settings["seed"]), 1])
        scores.integrate(rng)
        scores.refit(max_refits, rng, progress=progress)
    if observations:
        scores.keep(observations.own_rows)
    labels = pd.RangeIndex(len(scores.left_out)) if rows.labels is None else rows.labels
    return Loo(
        pointwise=scores.weights * scores.left_out,
        p_loo=float(scores.weights @ (scores.in_sample - scores.left_out)),
        pareto_k=scores.pareto_k,
        observed=rows.observed,
        row_labels=rows.labels,
        responses=rows.responses,
        problems=problems + _problems(scores, labels, max_refits),
        note=" ".join(filter(None, [guide_note, *_notes(scores, labels)])),
        influence_k=scores.influence_k,
        integrated=scores.is_integrated & ~scores.is_refitted,
        refitted=scores.is_refitted,
        doubtful=scores.is_doubtful | scores.is_essential,
        repeats=scores.repeats if rows.has_weights else None,
    )


def _allow_for_guide(fit: Fit, *, refit: bool) -> tuple[Fit, str, list[str]]:
    """The fit whose draws to use, a note on that choice, and the problems that it leaves."""
    if fit.method != "svi":
        return fit, "", []
    as_they_are = "The guide's draws were used as they are, so its errors enter elpd, more so at a high p_loo."
    if not refit:
        return fit, as_they_are, []
    if isinstance(fit.source, SavedModel):
        problem = "A saved fit of a Pyro model keeps no density to correct its guide by. Fit the model again."
        return fit, as_they_are, [problem]
    seed = np.random.SeedSequence(cast(int, fit.settings["seed"]))
    exact = with_nuts_draws(fit, target_of(fit.source), seed)
    note = f"NUTS was run for {exact.num_draws:,} draws, which replace the guide's, so its errors do not enter."
    problem = (
        "The SVI fit is not ok. These figures are the exact posterior's, and the fit's own predictions are "
        f"not to be trusted: {' '.join(fit.diagnostics.problems)}"
    )
    return exact, note, [] if fit.diagnostics.ok else [problem]


def _notes(scores: RowScores, labels: pd.Index) -> Iterator[str]:
    if scores.has_series:
        yield "Each row is predicted from all the others of its series, the later ones too."
    if count := (scores.is_integrated & ~scores.is_refitted).sum():
        yield f"Group effects were integrated out for {count:,} of {len(labels):,} rows."
    if len(refitted := labels[scores.is_refitted]):
        yield f"Refits were made for {len(refitted):,} of {len(labels):,} rows ({listing(refitted)})."


def _problems(scores: RowScores, labels: pd.Index, max_refits: int) -> list[str]:
    fit, problems = scores.fit, []
    if not fit.diagnostics.ok:
        problems.append(
            f"The draws by {METHODS[fit.method]} are not ok, so their LOO is not to be trusted: "
            f"{' '.join(fit.diagnostics.problems)}"
        )
    if scores.refit_problems:
        problems.append(
            f"The refits are not ok for {len(scores.refit_problems):,} of {scores.is_refitted.sum():,} refitted rows, "
            f"whose elpd is therefore less sure. The first: {scores.refit_problems[0]}"
        )
    if scores.is_essential.any():
        problems.append(
            f"Without any one of the rows {listing(labels[scores.is_essential])}, nothing bounds a coefficient that "
            "has a flat prior. So that row cannot be predicted, and elpd is too high. Set a proper prior, such as "
            "priors={'b': 'normal(0, 1)'}, or merge rare categories."
        )
    if (is_high := scores.is_doubtful & ~scores.is_essential).any():
        where = "above" + " or near" * bool(scores.pareto_k[is_high].min() <= scores.limit)
        problems.append(
            f"Pareto k is {where} {scores.limit:.2g} for {is_high.sum():,} of {len(labels):,} rows "
            f"({listing(labels[is_high])}; worst {scores.pareto_k[is_high].max():.2f}), so elpd is probably too high. "
            f"{_remedy(scores, max_refits)}"
        )
    return problems


def _remedy(scores: RowScores, max_refits: int) -> str:
    if scores.limit < scores.pareto_k.max() <= MAX_PARETO_K or scores.fit.num_draws < _FEW_DRAWS:
        return "Raise draws."
    if not scores.fit.is_regression:
        return (
            "A Pyro model cannot be refitted without a row. Integrate each row's own latent variables out of the "
            "model, or fit it without those rows and score them yourself."
        )
    if not scores.can_refit:
        return (
            "This model cannot be refitted without a single row. Use kfold"
            + " on whole series" * scores.has_series
            + "."
        )
    enough = max(_REFIT_BOUNDS[1], 2 * max_refits, 3 * int(scores.is_doubtful.sum()))
    return f"Let the model be refitted without them, by loo(fit, max_refits={enough}), or use kfold."


def _rows(name: str, each: Any) -> Rows:
    if isinstance(each, Fit):
        return Rows.of(each)
    if not all(hasattr(each, field) for field in ("elpd", "se", "pointwise", "observed", "row_labels")):
        raise InputError(f"{name!r} is a {type(each).__name__}. Pass a fit, or a result of loo, waic or kfold.")
    return Rows(each.observed, each.row_labels, getattr(each, "responses", ()))
