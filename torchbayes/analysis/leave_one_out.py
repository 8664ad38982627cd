"""Leave-one-out cross-validation from a single fit (Vehtari, Gelman and Gabry 2017).

Weighting draw s by w_is ∝ 1 / p(y_i | θ_s) turns the posterior into the one without row i, so

    elpd_i = log Σ_s w_is p(y_i | θ_s),

where the largest weights are Pareto-smoothed. The shape k of their tail says whether that can be trusted.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import special

from torchbayes.analysis.checks import check_named, check_posterior
from torchbayes.analysis.exact_draws import target_of, with_nuts_draws
from torchbayes.analysis.result import METHODS, Result
from torchbayes.analysis.rows import Rows, check_same_rows
from torchbayes.errors import DiagnosticWarning, InputError, check_choice, listing, warn
from torchbayes.fit import Fit
from torchbayes.fit.arviz_bridge import smooth_weights
from torchbayes.fit.fit import SavedModel
from torchbayes.fit.summary import chunks
from torchbayes.formula.design import Floats, Response

MAX_PARETO_K = 0.7


@dataclass(frozen=True, eq=False, repr=False)
class Loo(Result):
    """
    Attributes:
        pointwise: Each row's log predictive density under the fit without it.
        p_loo: The effective number of parameters.
        pareto_k: By row. A row above 0.7 has too much influence for its value to be trusted.
        problems: Sentences that say why the estimate is not to be trusted, and what to do.
        note: For an SVI fit, how its approximation is allowed for.
    """

    pointwise: Floats
    p_loo: float
    pareto_k: Floats
    observed: Floats | None
    row_labels: pd.Index | None
    response: Response | None
    problems: list[str]
    note: str

    @property
    def elpd(self) -> float:
        """The expected log predictive density, summed over the rows. Higher is better."""
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        return _standard_error(self.pointwise)

    @property
    def looic(self) -> float:
        return -2 * self.elpd

    def __str__(self) -> str:
        figures = (
            f"Leave-one-out over {len(self.pointwise):,} rows\n"
            f"elpd   {self.elpd:.1f} (se {self.se:.1f})\n"
            f"p_loo  {self.p_loo:.1f}\n"
            f"looic  {self.looic:.1f}\n"
            f"The largest Pareto k is {self.pareto_k.max():.2f}."
        )
        return "\n".join(filter(None, [figures, self.note, *self.problems]))


def loo(fit: Fit, *, refit: bool = True) -> Loo:
    """Estimate how well the model predicts each row from the others, and warn where that fails.

    A guide that is 2% short in its variances passes any check, yet raises elpd by about 0.02 p_loo. Weighting
    its draws by p / q is no cure: with group effects, those weights fall on a few draws. So for an SVI fit,
    NUTS is run here, seeded by the fit's seed, and its draws are used instead.

    Args:
        refit: If false, use an SVI fit's own draws. That is quicker, and keeps the guide's error.
    """
    result = _estimate(fit, refit=refit)
    if result.problems:
        warn(" ".join(result.problems), DiagnosticWarning)
    return result


def loo_compare(fits: Mapping[str, Any], *, reference: str | None = None) -> pd.DataFrame:
    """Rank models of the same rows, best first. Values may be fits, or results of `loo` or `kfold`.

    `elpd_diff` is each model's elpd less that of the model named `reference`, by default the best one.
    `se_diff` is its standard error.
    """
    check_named("loo_compare", fits)
    if reference is not None:
        check_choice("reference", reference, list(fits))
    check_same_rows("loo_compare", {name: _rows(name, each) for name, each in fits.items()})
    results = {name: _estimate(each) if isinstance(each, Fit) else each for name, each in fits.items()}
    for name, result in results.items():
        if not np.isfinite(result.pointwise).all():
            raise InputError(f"Some rows of {name!r} have no finite elpd. Mend that model, or leave it out.")
        if isinstance(result, Loo) and result.problems:
            warn(f"For {name!r}: {' '.join(result.problems)}", DiagnosticWarning)
    ranked = dict(sorted(results.items(), key=lambda item: -item[1].elpd))
    baseline, rows = ranked[next(iter(ranked)) if reference is None else reference], []
    for each in ranked.values():
        gap = np.asarray(each.pointwise) - np.asarray(baseline.pointwise)
        rows.append([gap.sum(), _standard_error(gap), each.elpd, each.se, getattr(each, "p_loo", np.nan)])
    index = pd.Index(list(ranked), name="model")
    return pd.DataFrame(rows, index, ["elpd_diff", "se_diff", "elpd", "se", "p_loo"])


def _estimate(fit: Fit, *, refit: bool = True) -> Loo:
    check_posterior("loo", fit)
    fit, note, problems = _allow_for_guide(fit, refit=refit)
    pieces = [
        _pointwise(np.ascontiguousarray(block[:, some].T))
        for block in fit.log_lik_chunks()
        for some in chunks(block.shape[1], len(block))
    ]
    left_out, in_sample, pareto_k = np.hstack(pieces)
    rows = Rows.of(fit)
    problems += _problems(fit, pareto_k, pd.RangeIndex(len(pareto_k)) if rows.labels is None else rows.labels)
    p_loo = float((in_sample - left_out).sum())
    return Loo(left_out, p_loo, pareto_k, rows.observed, rows.labels, rows.response, problems, note)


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


def _pointwise(log_lik: Floats) -> Floats:
    """From (row, draw) to each row's log predictive density when left out and when not, and its k."""
    weights, pareto_k = smooth_weights(-log_lik)
    in_sample = special.logsumexp(log_lik, axis=1) - math.log(log_lik.shape[1])
    return np.stack([special.logsumexp(log_lik + weights, axis=1), in_sample, pareto_k])


def _problems(fit: Fit, pareto_k: Floats, labels: pd.Index) -> list[str]:
    problems = []
    if not fit.diagnostics.ok:
        problems.append(
            f"The draws by {METHODS[fit.method]} are not ok, so their LOO is not to be trusted: "
            f"{' '.join(fit.diagnostics.problems)}"
        )
    # Fewer draws can cope only with lighter tails (Vehtari et al. 2024).
    limit = min(MAX_PARETO_K, 1 - 1 / math.log10(max(fit.num_draws, 10)))
    if (is_high := pareto_k > limit).any():
        remedy = "Use kfold, which refits the model, or a family with heavier tails."
        problems.append(
            f"Pareto k is above {limit:.2g} for {is_high.sum():,} of {len(labels):,} rows "
            f"({listing(labels[is_high])}; worst {pareto_k.max():.2f}), so elpd is probably too high. "
            f"{'Raise draws.' if pareto_k.max() <= MAX_PARETO_K else remedy}"
        )
    return problems


def _rows(name: str, each: Any) -> Rows:
    if isinstance(each, Fit):
        return Rows.of(each)
    if not all(hasattr(each, field) for field in ("elpd", "se", "pointwise", "observed", "row_labels")):
        raise InputError(f"{name!r} is a {type(each).__name__}. Pass a fit, or a result of loo or kfold.")
    return Rows(each.observed, each.row_labels, getattr(each, "response", None))


def _standard_error(pointwise: Floats) -> float:
    """Of the sum."""
    return math.sqrt(len(pointwise)) * float(pd.Series(pointwise).std(skipna=False))
