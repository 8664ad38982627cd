"""Each row's predictive density without it, by the cheapest of three means that can be trusted for that row."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from torchbayes.analysis.fitted_rows import map_log_likelihoods, whole_weights
from torchbayes.analysis.loo_effects import MOST_ROWS_IN_A_LEVEL, integrate_out, level_sizes
from torchbayes.analysis.loo_refits import Ladder
from torchbayes.errors import InputError, PriorError
from torchbayes.inference.progress import progress_bar
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results import Fit
from torchbayes.results.convergence import ess_mean
from torchbayes.results.importance import log_mean_exp, variances
from torchbayes.results.observations import Observations
from torchbayes.results.pareto_smoothing import plain_loo, smooth_weights

MAX_PARETO_K = 0.7
# Where k is low by chance, the largest ratios were missed and elpd is too high. To take only the rows of high k
# would keep just those errors, so rows are also taken by the variance of their log ratios, which is steady.
# For integration it must exceed this for each row of the level, as the work grows with those.
_VARIANCE_TO_INTEGRATE = 0.04
# For a refit it must exceed the first of these or, where high values of k are common, the second.
_VARIANCES_TO_REFIT = 3.0, 0.1
_COMMON_SHARE, _COMMON_COUNT = 0.05, 3
# An estimate of k has an error of 0.1 to 0.2. So where integration leaves ratios of more than this variance, a k above
# this is not trusted: the row is known to be influential, and one whose k is 0.95 can show 0.69 and be 0.9 too high.
_VARIANCE_LEFT, _K_LEFT = 1.0, 0.5


class RowScores:
    """Starts from importance sampling, which `integrate` and `refit` then improve on. Arrays are by row of the whole
    model, even where one response is scored.

    As in `kfold`, whole weights count repeats, of which one is left out. With other weights, the whole row is.

    Attributes:
        left_out, in_sample: The log predictive density of one observation, without it and with it.
        kept: The weight that remains when it is left out.
        pareto_k: Of the estimate in `left_out`, and 0 after a refit. `influence_k` is that of the first estimate.
        is_essential: Whether no posterior exists without the row.
        refit_problems: For each row whose refits are not ok, what their diagnostics say first.
    """

    def __init__(self, fit: Fit, *, progress: bool = True) -> None:
        self.fit, self._label = fit, "Leave-one-out" if progress else None
        observations = Observations(fit.program) if fit.is_regression else None
        given = observations.scored_weights if observations else None
        self.has_series = bool(observations and observations.has_series)
        self.repeats = None if given is None else whole_weights(given)
        lost = lost_weights(given)

        def score(rows: slice, log_lik: Floats, scored: Floats) -> Floats:
            is_whole = scored is log_lik and (lost is None or (lost[rows] == 1).all())
            found = plain_loo(log_lik, partial(_efficiency, fit)) if is_whole else np.full((4, len(log_lik)), np.nan)
            if (is_left := np.isnan(found[0])).any():
                ratios, own = ratios_without(log_lik, lost, rows)[is_left], scored[is_left]
                found[:, is_left] = np.vstack([self._weigh(ratios, own), log_mean_exp(own)])
            return found

        parts = map_log_likelihoods(fit, score, self._label)
        self.left_out, self.pareto_k, self._variance, self.in_sample = np.hstack(list(parts))
        self.weights = np.ones(len(self.left_out)) if given is None else given
        self.kept = np.zeros(len(self.left_out)) if self.repeats is None else np.maximum(self.repeats - 1.0, 0)
        for each in (self.left_out, self.pareto_k, self._variance, self.in_sample):
            each[self.weights == 0] = 0
        self.influence_k = self.pareto_k.copy()
        self.is_integrated, self.is_refitted, self.is_essential = np.zeros((3, len(self.left_out)), bool)
        self.num_refits = 0
        self.refit_problems: list[str] = []

    @property
    def limit(self) -> float:
        """Of Pareto k. Fewer draws can cope only with lighter tails (Vehtari et al. 2024)."""
        return min(MAX_PARETO_K, 1 - 1 / math.log10(max(self.fit.num_draws, 10)))

    @property
    def is_doubtful(self) -> np.ndarray:
        is_near = self.is_integrated & (self._variance > _VARIANCE_LEFT) & (self.pareto_k > _K_LEFT)
        return is_near | (self.pareto_k > self.limit)

    @property
    def can_refit(self) -> bool:
        """A weight of 0 does not take a row out of a series. Nor can correlated responses have unlike weights."""
        whole = self.fit.whole
        return not (self.has_series or (whole and whole.program.sites.rescor and self.kept.any()))

    def keep(self, rows: Integers) -> None:
        """Drop the others from every array, once the scores are final."""
        vars(self).update({name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)})

    def integrate(self, rng: np.random.Generator) -> None:
        """Integrate out the effects of a row's smallest level, and if that is not enough, of all its small levels."""
        program = (self.fit.whole or self.fit).program
        sizes = level_sizes(program)
        # A series ties a level's rows to others, and outside a subset() a row has only stand-ins for its levels.
        if not sizes.size or self.has_series or any(each.is_outside is not None for each in program.design.responses):
            return
        is_small = sizes <= MOST_ROWS_IN_A_LEVEL
        is_smallest = is_small & (sizes == sizes.min(axis=1, keepdims=True))
        for terms, is_new in [(is_smallest, True), (is_small, (is_small != is_smallest).any(axis=1))]:
            is_wanted = self.is_doubtful | (self._variance > _VARIANCE_TO_INTEGRATE * (sizes * terms).max(axis=1))
            self._integrate(terms & (is_wanted & is_new)[:, None], rng)

    def refit(self, most: int, rng: np.random.Generator, *, progress: bool) -> None:
        """Settle the doubtful rows, and then others, by at most so many fits. If those cannot be enough, make none."""
        rows = np.flatnonzero(self.is_doubtful)
        if not self.can_refit or len(rows) > most or np.count_nonzero(self.weights) < 2:
            return
        is_common = len(rows) >= max(_COMMON_COUNT, _COMMON_SHARE * len(self.kept))
        others = np.flatnonzero(~self.is_doubtful & (self._variance > _VARIANCES_TO_REFIT[is_common]))
        others = others[np.argsort(-self._variance[others])][: most - len(rows)]
        total = len(rows) + len(others)
        with progress_bar("LOO refits", total=total, unit="rows", show=progress and total > 0) as bar:
            for some in (rows, *others[:, None]):
                for _ in self._refit(some, most, rng):
                    bar.update()

    def _refit(self, rows: Integers, most: int, rng: np.random.Generator) -> Iterator[None]:
        """Yields for each row that is settled."""
        waiting: deque[Ladder] = deque()
        for row in rows:
            try:
                waiting.append(Ladder(self.fit, int(row), float(self.kept[row]), rng))
            except PriorError:
                self.is_essential[row] = True
                yield
        # In turn, so that one far outlier cannot use up the others' fits.
        while waiting:
            ladder = waiting.popleft()
            if (weight := ladder.next_weight()) is None:
                self.left_out[ladder.row], self.pareto_k[ladder.row] = ladder.log_density, 0
                self.is_refitted[ladder.row] = True
                self.refit_problems += ladder.problems[:1]
                yield
            elif self.num_refits < most:
                self.num_refits += 1
                with suppress(InputError):  # The sampler found no start. The row keeps its estimate, and its k.
                    ladder.refit(weight)
                    waiting.append(ladder)

    def _integrate(self, chosen: np.ndarray, rng: np.random.Generator) -> None:
        for rows, log_ratios, log_densities in integrate_out(self.fit, chosen, self.kept, rng, self._label):
            found = self._weigh(log_ratios, log_densities)
            rows = rows[is_finite := np.isfinite(found[0])]
            self.left_out[rows], self.pareto_k[rows], self._variance[rows] = found[:, is_finite]
            self.is_integrated[rows] = True

    def _weigh(self, log_ratios: Floats, log_densities: Floats) -> Floats:
        """From (row, draw) to the log of each row's weighted mean density, its k, and its log ratios' variance."""
        weights, pareto_k = smooth_weights(log_ratios, efficiency(self.fit, log_densities))
        with np.errstate(invalid="ignore"):
            weights += log_densities
        weights[log_ratios == -np.inf] = -np.inf  # A draw of no weight may have any density.
        return np.stack([log_mean_exp(weights) + math.log(weights.shape[1]), pareto_k, variances(log_ratios)])


def efficiency(fit: Fit, log_densities: Floats) -> Floats | float:
    """r_eff: the effective sample size of each row's density, for each draw."""
    with np.errstate(invalid="ignore"):
        densities = log_densities - log_densities.max(axis=1, keepdims=True)
        return _efficiency(fit, np.exp(densities, out=densities))


def _efficiency(fit: Fit, densities: Floats) -> Floats | float:
    if fit.method != "nuts":
        return 1.0
    return np.nan_to_num(ess_mean(densities.reshape(-1, *fit.posterior.values.shape[:2])) / fit.num_draws, nan=1.0)


def lost_weights(given: Floats | None) -> Floats | None:
    """The weight that each row loses when it is left out. None where the model has no weights."""
    repeats = None if given is None else whole_weights(given)
    return given if repeats is None else np.minimum(repeats, 1.0)


def ratios_without(log_lik: Floats, lost: Floats | None, rows: slice) -> Floats:
    """The log importance ratios that leave out each of these rows."""
    with np.errstate(invalid="ignore"):  # A row of weight 0 may have no density.
        return -log_lik if lost is None else -lost[rows, None] * log_lik
