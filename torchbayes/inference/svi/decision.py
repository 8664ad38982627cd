"""What the draws of Markov chains so far say of a guide's draws. Arrays go in, and nothing is run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Gaps, Limits, gaps, marginals
from torchbayes.results.diagnostics import varying

# In Monte Carlo errors beyond a limit: surely outside, surely inside, and outside on the final evidence.
_OUTSIDE, _INSIDE, _FINAL = 4.0, -2.5, 0.5
_MAX_R_HAT, _MIN_ESS, _MAX_DIVERGENT_SHARE = 1.05, 100, 0.02
_UNVERIFIED = (
    "The guide's accuracy is unverified: the short Markov chains that check it did not explore the "
    "posterior reliably. Run fit_nuts, and compare the two with compare_fits."
)


class Decision(NamedTuple):
    has_mixed: bool
    is_within_limits: bool  # By chains that have mixed, though they may have diverged.
    is_clear: bool  # Longer chains would hardly carry the guide across a limit.
    problems: list[str]  # What to report if the chains stop here.


def decide(
    names: Sequence[str], guide_draws: Floats, chain_draws: Floats, diverging: NDArray[np.bool_], limits: Limits
) -> Decision:
    """Both sets of draws are (chain, draw, parameter). What the chains never move is a constant, and is left out."""
    moving = varying(chain_draws)
    truth = marginals(chain_draws[..., moving], is_markov=True)
    if not ((truth.r_hat <= _MAX_R_HAT).all() and (truth.ess >= _MIN_ESS).all()):
        return Decision(has_mixed=False, is_within_limits=False, is_clear=False, problems=[_UNVERIFIED])

    found = gaps(marginals(guide_draws[..., moving], is_markov=False), truth, limits)
    worst = float(found.excess.max())
    if worst > _FINAL:
        problems = [_describe(np.array(names, dtype=object)[moving], found, limits)]
    else:
        problems = [_UNVERIFIED] if diverging.mean() > _MAX_DIVERGENT_SHARE else []
    is_clear = not _INSIDE < worst < _OUTSIDE
    return Decision(has_mixed=True, is_within_limits=worst <= _FINAL, is_clear=is_clear, problems=problems)


def _describe(names: np.ndarray, found: Gaps, limits: Limits) -> str:
    worst = [number for number in np.argsort(-found.excess) if found.excess[number] > _FINAL]
    faults = [
        f"{names[number]} (mean off by {found.shift[number]:+.2f} sd, "
        f"interval {found.width_ratio[number]:.2f} times as wide)"
        for number in worst[:3]
    ]
    others = f" and {len(worst) - 3} more" * (len(worst) > 3)
    return (
        f"The guide does not match the posterior for {', '.join(faults)}{others}; the limits are {limits.shift} sd "
        f"and a factor of {limits.width}. Use fit_nuts."
    )
