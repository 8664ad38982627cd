"""When a fit is wrong, given the judge's answer. Every global parameter is checked.

NUTS is wrong if its mean, or its share of draws below one of seven quantiles, misses the judge's by more than 5
standard errors of the two together. Shares stand in for the 95% interval, whose end leaps from one mode to another
where a mode has about 2.5% of the mass. The study makes some 20,000 such checks, so a right sampler fails one in about
1% of studies. Effective sample sizes are ArviZ's, but at least the 400 that an ok fit promises: poor mixing buys no
wide tolerance. At the usual 3,000 to 5,000, a far mode that is missed shows from about 0.5% to 1% of the mass.

SVI is wrong if its mean, or the width of its 95% interval, is outside the limits of docs/svi.md by more than 4 standard
errors. For the width, the error is that of the share of mass beyond each end, so that either side of such a leap is
allowed. If each data set had a parameter right on a limit, one would fail in about 2% of studies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import arviz as az
import numpy as np
from scipy import special

from experiments.modes.judge import SHARES, Answer

NUTS_ERRORS, SVI_ERRORS, PROMISED_ESS = 5, 4, 400
CHECKED_SHARES = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
# Of a mean's shift in sds, and of the factor on a 95% interval's width.
SVI_LIMITS = {"gaussian": (0.15, 1.15), "student": (0.30, 1.25)}


class Check(NamedTuple):
    excess: float  # The gap, as a multiple of what is allowed.
    text: str


def worst_check(draws: np.ndarray, answer: Answer, method: str, family: str) -> Check:
    """`draws` are (chain, draw, parameter). The fit is wrong if the excess is above 1."""
    checks = []
    for number, name in enumerate(answer.names):
        values = draws[..., number]
        found = _of_nuts(values, answer, number) if method == "nuts" else _of_svi(values, answer, number, family)
        checks += [Check(np.inf if np.isnan(excess) else excess, f"{name}: {text}") for excess, text in found]
    return max(checks)


def _of_nuts(values: np.ndarray, answer: Answer, number: int) -> Iterator[Check]:
    bulk = _ess(values, "bulk")
    # Draws that seldom visit a far mode have too small an sd, or after a long visit too large an error, so both count.
    sd, ess = max(answer.sd[number], values.std()), min(bulk, _ess(values, "mean"))
    error = np.hypot(sd / np.sqrt(ess), answer.mean_error[number])
    yield _mean_check(values, answer, number, NUTS_ERRORS * error)
    for share in CHECKED_SHARES:
        is_below = values < np.interp(share, SHARES, answer.quantiles[:, number])
        found = is_below.mean()
        ess = min(bulk, _ess(is_below.astype(float), "mean")) if 0 < found < 1 else bulk
        count = 1 / (1 / ess + _share_error(answer, number, share) ** 2 / (share * (1 - share)))
        # The root of the binomial deviance, which is nearer to normal than the plain difference is.
        errors = np.sqrt(2 * count * (special.kl_div(found, share) + special.kl_div(1 - found, 1 - share)))
        yield Check(errors / NUTS_ERRORS, f"{found:.1%} of draws below the {share:.1%} quantile")


def _of_svi(values: np.ndarray, answer: Answer, number: int, family: str) -> Iterator[Check]:
    shift, factor = SVI_LIMITS[family]
    error = np.hypot(values.std() / np.sqrt(values.size), answer.mean_error[number])
    yield _mean_check(values, answer, number, shift * answer.sd[number] + SVI_ERRORS * error)

    ends = np.array([0.025, 0.975])
    slack = SVI_ERRORS * np.hypot(np.sqrt(ends.prod() / values.size), _share_error(answer, number, ends))
    # Each end is moved by itself, and their errors are independent.
    (low, inner_low, outer_low), (high, inner_high, outer_high) = (
        np.interp(end + inward * np.array([0, 1, -1]), SHARES, answer.quantiles[:, number])
        for end, inward in zip(ends, slack * [1, -1], strict=True)
    )
    width, exact = np.ptp(np.quantile(values, ends)), high - low
    if width > exact:
        allowed = factor * (exact + np.hypot(low - outer_low, outer_high - high))
    else:
        allowed = (exact - np.hypot(inner_low - low, high - inner_high)) / factor
    yield Check(np.log(width / exact) / np.log(allowed / exact), f"95% interval {width:.3g} wide, for {exact:.3g}")


def _mean_check(values: np.ndarray, answer: Answer, number: int, allowed: float) -> Check:
    found, exact = values.mean(), answer.mean[number]
    return Check(abs(found - exact) / allowed, f"mean {found:.4g}, for {exact:.4g} (sd {answer.sd[number]:.2g})")


def _share_error(answer: Answer, number: int, share: float | np.ndarray) -> np.ndarray:
    return np.interp(share, SHARES, answer.share_errors[:, number])


def _ess(values: np.ndarray, method: str) -> float:
    return float(np.fmax(az.ess(values, method=method), PROMISED_ESS))
