"""The widely applicable information criterion (Watanabe 2010), as Vehtari, Gelman and Gabry (2017) define it:

elpd_i = log mean_s p(y_i | θ_s) - var_s log p(y_i | θ_s).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchbayes.analysis.checks import check_posterior
from torchbayes.analysis.fitted_rows import map_log_likelihoods, observations_of, whole_weights
from torchbayes.analysis.result import Result
from torchbayes.analysis.rows import Rows, Scored
from torchbayes.errors import DiagnosticWarning, listing, warn
from torchbayes.formula.design import Response
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results import Fit
from torchbayes.results.importance import log_mean_exp, variances

_MOST_VARIANCE = 0.4


@dataclass(frozen=True, eq=False, repr=False)
class Waic(Result, Scored):
    """
    Attributes:
        pointwise: Each row's part of `elpd`, times its weight.
        p_waic: The effective number of parameters.
        repeats: How many observations each row stands for, where the model's weights are whole numbers.
        problems: Sentences that say why the estimate is not to be trusted, and what to do.
    """

    pointwise: Floats
    p_waic: float
    observed: Floats | None
    row_labels: pd.Index | None
    responses: tuple[Response, ...]
    repeats: Integers | None
    problems: list[str]

    @property
    def waic(self) -> float:
        return -2 * self.elpd

    def __str__(self) -> str:
        figures = [
            f"elpd    {self.elpd:.1f} (se {self.se:.1f})",
            f"p_waic  {self.p_waic:.1f}",
            f"waic    {self.waic:.1f}",
        ]
        return "\n".join([f"WAIC over {len(self.pointwise):,} rows", *figures, *self.problems])


def waic(fit: Fit, *, response: str | None = None) -> Waic:
    """Estimate what `loo` does, from the fit's own draws and less surely. `loo_compare` takes the result."""
    check_posterior("waic", fit)
    fit = fit.of_response(response)
    observations, rows, count = observations_of(fit, "waic"), Rows.of(fit), fit.num_draws

    def score(_: slice, whole: Floats, scored: Floats) -> Floats:
        # To first order, leaving a row out lowers its score by the covariance of that with the row's likelihood.
        penalty = variances(whole)
        if scored is not whole:
            penalty = (penalty + variances(scored) - variances(whole - scored)) / 2
        return np.stack([log_mean_exp(scored), penalty])

    own, given = (observations.own_rows, observations.scored_weights) if observations else (slice(None), None)
    parts = np.hstack(list(map_log_likelihoods(fit, score, "WAIC")))
    density, penalty = parts[:, own] * [[1], [count / max(count - 1, 1)]]
    given = None if given is None or not rows.has_weights else given[own]
    repeats, weights = (
        None if given is None else whole_weights(given),
        np.ones(len(density)) if given is None else given,
    )
    density, penalty = np.where(weights > 0, [density, penalty], 0)
    # As in `loo`, a whole weight counts repeats, and a row of any other weight is left out whole.
    penalty *= weights if repeats is None else 1
    problems = [] if fit.diagnostics.ok else [f"The fit is not ok: {' '.join(fit.diagnostics.problems)}"]
    if (is_high := ~(penalty <= _MOST_VARIANCE)).any():
        labels = pd.RangeIndex(len(density)) if rows.labels is None else rows.labels
        problems.append(
            f"p_waic is above {_MOST_VARIANCE} for {is_high.sum():,} of {len(labels):,} rows "
            f"({listing(labels[is_high])}), so elpd is probably too high. Use loo."
        )
    if problems:
        warn(" ".join(problems), DiagnosticWarning)
    pointwise = weights * (density - penalty)
    return Waic(pointwise, float(weights @ penalty), rows.observed, rows.labels, rows.responses, repeats, problems)
