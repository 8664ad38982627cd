"""What the draws of Markov chains so far say of a guide's draws. Arrays go in, and nothing is run.

Each parameter has two errors, in its mean and in the log of its 95% interval's width. Both are measured as shares of
their limits, and known only to within a Monte Carlo error. A guide passes once every one is shown to be

- below 1.5, beyond reasonable doubt, and
- below 1, by at least its Monte Carlo error.

So the chains of an accurate guide stop early, and a lack of evidence never counts as a pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbayes.errors import listing
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits
from torchbayes.results.convergence import ess_mean
from torchbayes.results.diagnostics import varying

_SURELY_CAUGHT = 1.5
# In Monte Carlo errors: from that share, from the limit for a pass, and from the limit for an alarm.
_BEYOND_DOUBT, _MARGIN, _ALARM = 2.6, 1.0, 3.0
PROBABLY = 2.5
WORTH_REFINING = 0.45  # The share of a limit by which a guide must probably be off.
# Below these a guide is worth long chains: to sharpen their figures, or only to let them mix.
_SOUND, _SOUND_IF_SLOW = 0.25, 0.5
_BEYOND_MENDING = 5.0  # A refinement seldom takes away more than half of an error.
# What the chains cannot settle with this many effective draws, and with an error below this share, is too near a limit
# to be passed.
_ENOUGH_ESS, _RESOLUTION = 3000, 0.125
_MAX_DIVERGENT_SHARE = 0.02
# A slow chain may owe its pace to a tail that it seldom enters, and until it has stayed there it seems to mix better
# than it does. So the smaller its share of effective draws, the more of them it needs,
SLOW, _FEWEST_ESS = 0.15, 100
_FEWEST_ESS_BY_SHARE = {SLOW: 2000, 0.3: 500, np.inf: _FEWEST_ESS}
# and no chain is taken to know the tails much better than the bulk.
_MOST_TAIL_OVER_BULK = 1.25
# The few pairs in a tail can all agree by chance, so this share of the variance is taken to be left at least.
_LEAST_UNPAIRED = 0.1
# Paired chains start at the guide, and take a while to fill a tail that it lacks. Until then they understate an error.
_UNDERSTATEMENT_BY_ESS = (500, 2000), (1.5, 1.0)
_UNDERSTATEMENT_OF_TAIL = 1.25  # However long they run, where other evidence suspects one.
_FEW_VALUES = 30  # A quantity that has no more, such as an indicator, is judged by its mean alone.
TAIL = 0.025
# A quantity whose sd is more than this share of its interval, such as a half-Cauchy scale, has a mean that no run can
# settle, if it has one at all. It is judged by its mean with this share of each tail drawn in.
NO_MEAN, WINSORISED = 0.5, 0.005
_UNVERIFIED = (
    "The guide's accuracy is unverified: the short Markov chains that check it did not explore the "
    "posterior reliably. Run fit_nuts, and compare the two with compare_fits."
)


class Decision(NamedTuple):
    ess: float  # The chains' smallest.
    has_mixed: bool
    least_error: float  # A share of a limit that some error probably exceeds.
    is_final: bool  # Longer chains would hardly change it.
    problems: list[str]  # What to report if the chains stop here.
    in_doubt: NDArray[np.bool_]  # By parameter. The rest are within their limits beyond doubt, and need no more draws.

    @property
    def looks_sound(self) -> bool:
        """Whether more draws are likely to bring a pass."""
        return self.ess >= _FEWEST_ESS and self.least_error < (_SOUND if self.has_mixed else _SOUND_IF_SLOW)

    @property
    def wants_refining(self) -> bool:
        return bool(self.problems) and WORTH_REFINING < self.least_error < _BEYOND_MENDING


class _Figures(NamedTuple):
    """Of each parameter."""

    mean: Floats
    sd: Floats
    mean_error: Floats
    width: Floats
    # The log width's errors, upwards and downwards. With a long tail, the first is far the larger.
    wider: Floats
    narrower: Floats
    ess: Floats
    is_discrete: NDArray[np.bool_]
    # To first order, the errors of the mean and of the width are the means of these: (2, parameter, chain).
    influences: Floats


def decide(
    names: Sequence[str],
    guide_draws: Floats,
    chain_draws: Floats,
    diverging: NDArray[np.bool_],
    limits: Limits,
    *,
    are_paired: bool = False,
    suspects_tail: bool = False,
) -> Decision:
    """Both sets of draws are (chain, draw, parameter). What the chains never move is a constant, and is left out.

    Where other evidence `suspects_tail`, even quick chains must run for as long as slow ones.
    """
    moving = varying(chain_draws)
    guide_draws, chain_draws = guide_draws[..., moving], chain_draws[..., moving]
    with np.errstate(all="ignore"):
        truth = _figures(chain_draws, is_markov=True)
        if (is_wild := (truth.sd > NO_MEAN * truth.width) & ~truth.is_discrete).any():
            ends = np.quantile(chain_draws[..., is_wild], [WINSORISED, 1 - WINSORISED], axis=(0, 1))
            guide_draws[..., is_wild] = guide_draws[..., is_wild].clip(*ends)
            chain_draws[..., is_wild] = chain_draws[..., is_wild].clip(*ends)
            truth = _figures(chain_draws, is_markov=True)
        ess, count = float(np.nan_to_num(truth.ess).min()), chain_draws[..., 0].size
        unmixed = Decision(ess, False, least_error=0.0, is_final=False, problems=[_UNVERIFIED], in_doubt=moving)
        if ess < _FEWEST_ESS:
            return unmixed
        guide = _figures(guide_draws, is_markov=False)
        shift, ratio = (guide.mean - truth.mean) / truth.sd, np.where(truth.is_discrete, 1, guide.width / truth.width)
        # The sd's own error counts where the shift is large.
        shift_error = np.sqrt((guide.mean_error**2 + truth.mean_error**2) / truth.sd**2 + shift**2 / truth.ess / 2)
        units = np.array([[limits.shift], [np.log(limits.width)]])
        shares = np.stack([shift, np.log(ratio)]) / units
        up = np.stack([shift_error, np.hypot(guide.wider, truth.narrower)]) / units
        down = np.stack([shift_error, np.hypot(guide.narrower, truth.wider)]) / units
        if are_paired:
            up, down = _left_by_pairing(guide.influences, truth.influences) * [up, down]
    up[1, truth.is_discrete] = down[1, truth.is_discrete] = 0

    def at_most(errors: float, factor: float = 1.0) -> Floats:
        return np.maximum(factor * shares + errors * up, errors * down - factor * shares)

    def at_least(errors: float) -> Floats:
        return np.maximum(shares - errors * down, -shares - errors * up)

    least_error = float(np.nan_to_num(at_least(PROBABLY)).max())
    has_mixed = ess >= next(
        fewest for share, fewest in _FEWEST_ESS_BY_SHARE.items() if suspects_tail or ess < share * count
    )
    # A tail that slow chains have missed can hide a fault. It will hardly make a gross one, or any if they are paired.
    if not (has_mixed or (at_least(_ALARM) > (1 if are_paired else _SURELY_CAUGHT)).any()):
        return unmixed._replace(least_error=least_error)
    understatement = float(np.interp(ess, *_UNDERSTATEMENT_BY_ESS)) if are_paired else 1.0
    understatement = max(understatement, _UNDERSTATEMENT_OF_TAIL) if suspects_tail else understatement
    is_open = ~((at_most(_BEYOND_DOUBT) < _SURELY_CAUGHT) & (at_most(_MARGIN, understatement) < 1))
    in_doubt = moving.copy()
    if is_open.any():
        is_resolved = (truth.ess > _ENOUGH_ESS) & (np.minimum(truth.wider, truth.narrower) < _RESOLUTION * units[1])
        is_final = bool(((at_least(_ALARM) > 1) | (is_open & is_resolved)).any())
        problems = [_describe(np.array(names, dtype=object)[moving], shares, is_open, shift, ratio, limits)]
        in_doubt[moving] = ~(at_most(_BEYOND_DOUBT, understatement) < 1).all(axis=0)
    else:
        problems = [_UNVERIFIED] if diverging.mean() > _MAX_DIVERGENT_SHARE else []
        is_final = not problems or ess > _ENOUGH_ESS
    return Decision(ess, has_mixed, least_error, is_final, problems, in_doubt)


def _figures(draws: Floats, *, is_markov: bool) -> _Figures:
    by_parameter = np.ascontiguousarray(np.moveaxis(draws, -1, 0))
    ordered = np.sort(by_parameter.reshape(len(by_parameter), -1), axis=1)
    rows, count = np.arange(len(ordered)), ordered.shape[1]

    def ends(tail: Floats | float) -> Floats:
        places = np.rint(np.nan_to_num(tail).clip(0, 0.5) * (count - 1)).astype(int)
        return np.stack([ordered[rows, places], ordered[rows, count - 1 - places]])

    interval, bulk = ends(TAIL), ess_mean(by_parameter) if is_markov else np.full(len(rows), count)
    width, tail = interval[1] - interval[0], bulk
    # One series for the width, since its two tails need not be independent.
    (low, high), (left, right) = interval[..., None, None], np.abs(ends(0.01) - ends(0.05))[..., None, None]
    beyond = left * (by_parameter < low) + right * (by_parameter > high)
    if is_markov:
        tail = np.fmin(ess_mean(beyond), np.minimum(count, _MOST_TAIL_OVER_BULK * bulk))
    # Order statistics bound a quantile whatever the distribution. The draws beyond it are a Poisson count, whose root
    # has an sd of one half.
    reach = _BEYOND_DOUBT / 2 / np.sqrt(tail)
    outer, inner = (np.hypot(*(ends((TAIL**0.5 + each).clip(min=0) ** 2) - interval)) for each in (-reach, reach))
    sd = ordered.std(axis=1)
    return _Figures(
        ordered.mean(axis=1),
        sd,
        sd / np.sqrt(bulk),
        width,
        np.log1p(outer / width) / _BEYOND_DOUBT,
        -np.log1p(-inner / width) / _BEYOND_DOUBT,
        np.minimum(bulk, tail),
        np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], axis=1) < _FEW_VALUES,
        np.stack([by_parameter.mean(axis=-1), beyond.mean(axis=-1)]),
    )


def _left_by_pairing(guides: Floats, chains: Floats) -> Floats:
    """The error of a difference, over what it would be without the pairs. The chains are many, and independent."""
    shares = (guides - chains).var(axis=-1) / (guides.var(axis=-1) + chains.var(axis=-1))
    return np.sqrt(np.fmin(shares + _LEAST_UNPAIRED, 1))


def _describe(
    names: np.ndarray, shares: Floats, is_open: NDArray[np.bool_], shift: Floats, ratio: Floats, limits: Limits
) -> str:
    sizes = np.nan_to_num(np.abs(shares), nan=np.inf).max(axis=0)
    worst = [number for number in np.argsort(-sizes) if sizes[number] > 1]
    stated = f"the limits are {limits.shift} sd and a factor of {limits.width}. Use fit_nuts."
    if not worst:
        return (
            f"The guide's accuracy is unverified for {listing(names[is_open.any(axis=0)])}: the short Markov chains "
            f"that check it could not show that it is within its limits; {stated}"
        )
    faults = [
        f"{names[number]} (mean off by {shift[number]:+.2f} sd, interval {ratio[number]:.2f} times as wide)"
        for number in worst[:3]
    ]
    others = f" and {len(worst) - 3} more" * (len(worst) > 3)
    return f"The guide does not match the posterior for {', '.join(faults)}{others}; {stated}"
