"""A row's predictive density from fits in which it has other weights, where importance sampling cannot reach.

Let Z_t be the marginal likelihood with the row's weight set to t. Its predictive density at the weight t is
Z_t+1 / Z_t. The usual estimate, the mean of its likelihood over the draws at t, fails for the very rows that need a
refit: an outlier's density comes from the far tail of that posterior, which no draw reaches. So the ratio is found by
bridge sampling between the draws at both weights (Bennett 1976; Meng and Wong 1996), which needs only the row's own
log-likelihood. Where the two posteriors hardly overlap, fits at weights between them are added as stepping stones.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from scipy import optimize, special

from torchbayes.analysis.fitted_rows import all_pieces
from torchbayes.coordinates.merging import row_weights
from torchbayes.formula.design import Response
from torchbayes.interface import Regression
from torchbayes.interface.base import no_diagnostic_warnings
from torchbayes.model import Program
from torchbayes.model.identifiability import check_flat_priors_are_safe
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.observations import Observations

# Of two posteriors, from 0 to 1. Between two sets of 4,000 independent draws, this leaves an error of 0.07.
_LEAST_OVERLAP = 0.1
_LOWEST_LOG_LIKELIHOOD = -1e15
_MARGIN = 40.0


@dataclass
class Ladder:
    """The fits for one row, which is scored at the weight `kept`. If one response is scored, only its weight rises.

    Attributes:
        log_likelihoods: By the row's weight in a fit: its log-likelihood, unweighted, under each draw.
        problems: What the diagnostics of those fits say.
    """

    fit: Fit
    row: int
    kept: float
    rng: np.random.Generator
    log_likelihoods: dict[float, Floats] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Raises a PriorError if no posterior exists without the row."""
        self._observations = Observations(self.fit.program)
        for part in self._program(self.kept).parts:
            check_flat_priors_are_safe(part.design, part.sites)
        if not self.fit.whole and math.isclose(self._observations.counts[self.row], self.kept + 1):
            self.log_likelihoods[self.kept + 1] = self._log_likelihood(self.fit)

    @property
    def has_ends(self) -> bool:
        return {self.kept, self.kept + 1} <= self.log_likelihoods.keys()

    @property
    def log_density(self) -> float:
        return sum(self._bridge(*pair)[0] for pair in pairwise(sorted(self.log_likelihoods)))

    def next_weight(self) -> float | None:
        """The weight at which a fit is most needed. None once all neighbours overlap."""
        if not self.has_ends:
            return min({self.kept, self.kept + 1} - self.log_likelihoods.keys())
        overlap, low, high = min((self._bridge(*pair)[1], *pair) for pair in pairwise(sorted(self.log_likelihoods)))
        if overlap >= _LEAST_OVERLAP:
            return None
        # The posterior moves with t at a speed that is the spread of the log-likelihood. In a normal model the
        # reciprocal of that is nearly linear in t, and then this is half way.
        first, second = (math.sqrt(_spread(self.log_likelihoods[each])) for each in (low, high))
        return low + (high - low) * float(np.clip(second / (first + second), 1e-4, 0.5))

    def refit(self, weight: float) -> None:
        with no_diagnostic_warnings():
            model = Regression.from_program(self._program(weight))
            fit = model.fit_nuts(seed=int(self.rng.integers(2**62)), progress=False)
        self.log_likelihoods[weight] = self._log_likelihood(fit)
        self.problems += fit.diagnostics.problems

    def _program(self, weight: float) -> Program:
        """The coding and priors stay those of all the rows, as in `kfold`."""
        observations, number = self._observations, self._observations.number
        program, weights = observations.program, observations.counts.copy()
        weights[self.row] = weight
        design = observations.design(weights)
        if number is not None:
            weights[self.row] = self.kept
            responses = list(observations.design(weights).responses)
            if program.sites.rescor:  # The scored one must not be taken given the others.
                responses = [_unseen(each, self.row) for each in responses]
            responses[number] = design.responses[number]
            design = replace(design, responses=tuple(responses))
        return replace(program, design=design)

    def _log_likelihood(self, fit: Fit) -> Floats:
        (piece,) = all_pieces(fit, self._observations.design().take(np.array([self.row])))
        # A draw under which the row's mean leaves the family's range, and so is NaN, gives it no density.
        return np.fmax(self._observations.log_likelihoods(piece)[1][0], _LOWEST_LOG_LIKELIHOOD)

    def _bridge(self, low: float, high: float) -> tuple[float, float]:
        return bridge((high - low) * self.log_likelihoods[low], (high - low) * self.log_likelihoods[high])


def bridge(first: Floats, second: Floats) -> tuple[float, float]:
    """log(Z₂ / Z₁) and the overlap, from log(q₂ / q₁) at draws of each of two unnormalised densities q.

    Given the answer c, a draw came from the second with the chance f = logistic(log(q₂ / q₁) - c + log(n₂ / n₁)). The
    estimate makes these add up to n₂. Its variance is (1 / overlap - 1) (1 / n₁ + 1 / n₂).
    """
    pooled = np.concatenate([first, second]) + math.log(len(second) / len(first))

    def excess(answer: float) -> float:
        # Σ f over the first's draws must equal Σ (1 - f) over the second's. As logs, they differ even with no overlap.
        log_odds = pooled - answer
        strays = special.log_expit(log_odds[: len(first)]), special.log_expit(-log_odds[len(first) :])
        return special.logsumexp(strays[0]) - special.logsumexp(strays[1])

    answer = optimize.brentq(excess, pooled.min() - _MARGIN, pooled.max() + _MARGIN, xtol=1e-6, maxiter=500)
    chances = special.expit(pooled - answer)
    return answer, float(chances @ (1 - chances)) * (1 / len(first) + 1 / len(second))


def _unseen(response: Response, row: int) -> Response:
    is_row = np.arange(len(row_weights(response))) == row
    return replace(response, is_missing=np.maximum(is_row, 0.0 if response.is_missing is None else response.is_missing))


def _spread(values: Floats) -> float:
    return float(np.subtract(*np.quantile(values, [0.84, 0.16]))) + 1e-300
