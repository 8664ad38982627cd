"""Where draws lie, which way they point, and whether they are too small to matter.

The measures are those of bayestestR (Makowski, Ben-Shachar and Lüdecke 2019). A ROPE is a region of
practical equivalence: the values that are as good as zero (Kruschke 2018).
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchbayes.analysis.quantities import Quantities
from torchbayes.errors import InputError
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.summary import ESTIMATES, estimates, interval_bounds

Rope = float | tuple[float, float] | None
Bounds = tuple[float, float]


def describe(
    fit_or_draws: Any,
    *,
    prob: float = 0.95,
    interval: Literal["eti", "hdi"] = "eti",
    rope: Rope = None,
    parameters: str | Sequence[str] | None = None,
    response: str | None = None,
) -> pd.DataFrame:
    """The `median`, `mean`, `sd`, interval and probability of direction (`p_direction`) of each quantity.

    Where there is a ROPE, `inside_rope` is the share of all draws in it.

    Args:
        fit_or_draws: A fit; a Series or array of draws; or a DataFrame, dict or array (draw, quantity).
        rope: `(lower, upper)`, or a half-width around zero. By default only a regression's coefficients have
            one: ±0.1 sd of y, or of log(y) under lognormal, and ±0.18 on the logit scale. Each response has its own.
        parameters: By default, those of `fit.summary()`.
        response: Only the parameters of this one of several.

    >>> describe({"gain": [-1.0, 1.0, 2.0, 3.0]}, rope=1.5)[["median", "p_direction", "inside_rope"]].values
    array([[1.5 , 0.75, 0.5 ]])
    """
    quantities = Quantities(fit_or_draws, response)
    names = quantities.choose(parameters, quantities.names)
    ropes, rows = _ropes(quantities.fit, names, rope), []
    for name in names:
        draws = quantities[name]
        row = {"median": np.median(draws), **dict(zip(ESTIMATES, estimates(draws, prob, interval), strict=True))}
        row["p_direction"] = max((draws > 0).mean(), (draws < 0).mean())
        rows.append(row | ({"inside_rope": _share_inside(draws, *ropes[name])} if name in ropes else {}))
    return pd.DataFrame(rows, pd.Index(names, name="parameter"))


def equivalence_test(
    fit: Any,
    *,
    rope: Rope = None,
    prob: float = 0.95,
    parameters: str | Sequence[str] | None = None,
    response: str | None = None,
) -> pd.DataFrame:
    """Kruschke's rule: is the highest-density interval (HDI) inside the ROPE, outside it, or neither?

    The `decision` on equivalence is "accepted", "rejected" or "undecided". `inside_rope` is the share of the
    draws within the HDI that lie in the ROPE. The arguments are those of `describe`; a regression's default
    `parameters` are its population-level coefficients.

    >>> equivalence_test({"gain": np.linspace(1, 2, 100)}, rope=0.5).loc["gain", "decision"]
    'rejected'
    """
    quantities = Quantities(fit, response)
    names = quantities.choose(parameters, _coefficients(quantities.fit) or quantities.names)
    ropes, rows = _ropes(quantities.fit, names, rope), []
    for name in names:
        draws = quantities[name]
        if name not in ropes:
            raise InputError(
                f"There is no default ROPE for {name!r}: only the coefficients of a regression's linear mean have one. "
                "Pass rope=(lower, upper), on the scale of the draws."
            )
        (lower, upper), (start, end) = interval_bounds(draws, prob, "hdi"), ropes[name]
        if start <= lower and upper <= end:
            decision = "accepted"
        else:
            decision = "rejected" if upper < start or end < lower else "undecided"
        share = _share_inside(draws[(lower <= draws) & (draws <= upper)], start, end)
        rows.append((decision, share, float(lower), float(upper), start, end))
    columns = ["decision", "inside_rope", "lower", "upper", "rope_lower", "rope_upper"]
    return pd.DataFrame(rows, pd.Index(names, name="parameter"), columns)


def _share_inside(draws: Floats, start: float, end: float) -> float:
    return float(((start <= draws) & (draws <= end)).mean())


def _coefficients(fit: Fit | None, *, of_nonlinear: bool = True) -> list[str]:
    """Those that go into a mean. A smooth's mean nothing alone."""
    if fit is None or not fit.is_regression:
        return []
    pairs = zip(fit.program.sites.predictors, fit.program.design.predictors, strict=True)
    means = (predictor for predictor, rows in pairs if rows.is_mean or (of_nonlinear and rows.is_nonlinear))
    return [name for predictor in means for name in predictor.coefficient_names if not name.startswith("bs_")]


def _ropes(fit: Fit | None, names: list[str], rope: Any) -> dict[str, Bounds]:
    """For each name that has one."""
    if rope is not None:
        return dict.fromkeys(names, _bounds(rope))
    if fit is None or not fit.is_regression:
        return {}
    ropes: dict[str, Bounds] = {}
    for part in fit.parts:
        with suppress(InputError):  # The components of a mixture can be on different scales.
            half_width = part.program.family.rope_scale(part.program.design.response)
            ropes |= dict.fromkeys(_coefficients(part, of_nonlinear=False), (-half_width, half_width))
    return ropes


def _bounds(rope: Any) -> Bounds:
    try:
        lower, upper = map(float, (-rope, rope) if np.ndim(rope) == 0 else rope)
    except (TypeError, ValueError):
        lower = upper = np.nan
    if not lower < upper:
        raise InputError(f"rope must be (lower, upper) with lower < upper, or a half-width above 0, not {rope!r}.")
    return lower, upper
