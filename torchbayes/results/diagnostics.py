"""Whether a fit can be trusted and, if not, what to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from torchbayes.errors import listing
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import in_threads
from torchbayes.results.convergence import Convergence, convergence
from torchbayes.results.pareto_smoothing import smooth_weights
from torchbayes.results.summary import chunks

# The limits of Vehtari et al. (2021), and of Betancourt (2016) for E-BFMI.
MAX_R_HAT, MIN_ESS, MIN_BFMI = 1.01, 400, 0.3
# Deep trees only waste time, so a few are let pass.
MAX_SATURATED_SHARE = 0.01
_COPIES = 8  # Arrays as large as the draws that a check holds at once.


@dataclass(frozen=True)
class Diagnostics:
    """
    Attributes:
        problems: Sentences that say what is wrong and what to do.
        divergences: Divergent transitions after the warm-up; 0 unless the method is NUTS.
        log_ratios: For SVI, log p - log q at some draws of the guide.
    """

    problems: list[str] = field(default_factory=list)
    divergences: int = 0
    log_ratios: Floats | None = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.problems

    @cached_property
    def pareto_k(self) -> float:
        """For SVI, the shape of the importance ratios' tail (Yao et al. 2018); otherwise NaN.

        It does not enter `ok`: a guide with light tails gets a high value even where its intervals are right.
        """
        if self.log_ratios is None:
            return np.nan
        return float(smooth_weights(self.log_ratios[None])[1][0])


def check_nuts(
    names: Sequence[str],
    draws: Floats,
    statistics: Mapping[str, np.ndarray],
    *,
    max_depth: int,
    target_accept: float,
    cores: int = 1,
) -> Diagnostics:
    """`draws` are (chain, draw, parameter)."""
    problems = _check_mixing(np.array(names, dtype=object), draws, cores)
    count = statistics["diverging"].size
    if divergences := int(statistics["diverging"].sum()):
        remedy = "Raise target_accept, or set" if target_accept < 0.99 else "Set"
        problems.append(
            f"{divergences} of {count:,} transitions diverged with target_accept={target_accept:g}, so the draws "
            f"may miss part of the posterior. {remedy} more informative priors, above all on the sds."
        )
    if (saturated := int((statistics["tree_depth"] >= max_depth).sum())) > MAX_SATURATED_SHARE * count:
        problems.append(
            f"{saturated} of {count:,} transitions reached the maximum tree depth of {max_depth}. "
            "Raise max_treedepth, or set priors on the parameters that the data say little about."
        )
    energy = statistics["energy"]
    if energy.shape[1] >= 20:
        with np.errstate(all="ignore"):
            bfmi = (np.diff(energy) ** 2).mean(axis=1) / energy.var(axis=1)
        if not (bfmi >= MIN_BFMI).all():
            problems.append(
                f"E-BFMI is {bfmi.min():.2f} in the worst chain, below {MIN_BFMI}, so the tails are poorly "
                "explored. Set lighter-tailed priors, or reparameterise the model."
            )
    return Diagnostics(problems, divergences)


def varying(draws: Floats) -> np.ndarray:
    """Which parameters to check. One that is constant while others move is so by the model's definition."""
    moves = (draws != draws[0, 0]).any(axis=0).any(axis=0)
    return moves if moves.any() else ~moves


def mixing(draws: Floats, cores: int = 1) -> tuple[np.ndarray, Floats, Floats]:
    """The numbers of the parameters to check, their R-hat, and the smaller of their bulk and tail ESS."""
    checked = np.flatnonzero(varying(draws))

    def of_some(some: slice) -> Convergence:
        return convergence(np.ascontiguousarray(np.moveaxis(draws[..., checked[some]], -1, 0)))

    # Small pieces stay in the processor's cache.
    pieces = list(chunks(len(checked), _COPIES * draws[..., 0].size))
    r_hat, bulk, tail = np.hstack(in_threads(cores, of_some, pieces))
    return checked, r_hat, np.minimum(bulk, tail)


def _check_mixing(names: np.ndarray, draws: Floats, cores: int) -> list[str]:
    if draws.shape[1] < 4:
        return ["The chains are too short to check. Raise draws."]
    (checked, r_hat, ess), problems = mixing(draws, cores), []
    # Written so that NaN, which a frozen chain gives, fails.
    if (is_bad := ~(r_hat <= MAX_R_HAT)).any():
        problems.append(
            f"R-hat is above {MAX_R_HAT} for {listing(names[checked[is_bad]])} (worst {r_hat.max():.3f}): the "
            "chains disagree. Raise draws; if it stays high, look for several modes in plots.trace, and do not "
            "try seeds until one passes."
        )
    if (is_bad := ~(ess >= MIN_ESS)).any():
        problems.append(
            f"The effective sample size is below {MIN_ESS} for {listing(names[checked[is_bad]])} (lowest "
            f"{ess.min():.0f}), so their estimates are noisy. Raise draws."
        )
    return problems
