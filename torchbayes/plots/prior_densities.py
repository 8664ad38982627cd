"""Priors as exact densities: a model's, candidates for one, or against a posterior."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import special

from torchbayes.analysis.quantities import pick
from torchbayes.errors import InputError, PriorError
from torchbayes.interface import Regression
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Block, Correlation
from torchbayes.plots.canvas import (
    BLUE,
    LINES,
    ORANGE,
    PALE_BLUE,
    ManyAxes,
    colours,
    hide_height,
    legend,
    literal,
    panels,
)
from torchbayes.plots.selection import Names, first_few, select
from torchbayes.plots.window import LARGEST, Window
from torchbayes.priors import Prior, parse_prior
from torchbayes.results import Fit
from torchbayes.terms import Shrunk

_SHARES = special.expit(np.linspace(-8, 8, 801))
_MIXED = 2000


class _Marginal(NamedTuple):
    """The prior of one number."""

    label: str
    quantile: Callable[[Floats], Floats] | None  # None where the prior is improper.
    is_bounded: tuple[bool, bool] = (False, False)


def priors(
    source: Any,
    parameters: Names = None,
    *,
    bounds: tuple[float, float] | None = None,
    transform: Callable[[Floats], Floats] | None = None,
    ax: Axes | None = None,
    axes: ManyAxes = None,
) -> Figure:
    """Prior densities.

    Args:
        source: A model, for its priors; a fit, for each prior against its posterior; a prior such as
            "normal(0, 1)", or a list of candidates to overlay; or a dict of those, for a panel each.
        parameters: Which panels to draw.
        bounds: Truncate the candidates, such as to `(0, math.inf)` for an sd.
        transform: A monotone function to show the priors through, such as `scipy.special.expit`.
    """
    change = transform or np.asarray
    if isinstance(source, Fit | Regression):
        if bounds is not None:
            raise InputError("bounds is for candidate priors. A model's are already truncated: leave it out.")
        available = _of_model(source.program)
    else:
        by_name = source if isinstance(source, Mapping) else {"value": source}
        available = {str(name): _candidates(given, bounds) for name, given in by_name.items()}
    if not available or not all(available.values()):
        raise InputError("There is no prior to plot. Give at least one, such as 'normal(0, 1)'.")
    chosen, note = first_few(pick(available, parameters), parameters, 24)
    posterior = select(source, list(chosen)) if isinstance(source, Fit) and source.method != "prior" else {}
    with panels(len(chosen), ax, axes, height=1.9) as (sheet, all_axes):
        for panel, (name, marginals) in zip(all_axes, chosen.items(), strict=True):
            draws = change(posterior[name].ravel()) if posterior else None
            _draw(panel, literal(name + ", transformed" * bool(transform), 30), marginals, change, draws)
        if posterior:
            sheet.legend({"prior": Line2D([], [], color=ORANGE), "posterior": Patch(color=PALE_BLUE)})
        sheet.caption(note)
        return sheet.figure


def _marginal(prior: Prior) -> _Marginal:
    is_bounded = bool(np.isfinite(prior.lower)), bool(np.isfinite(prior.upper))
    return _Marginal(str(prior), prior.quantile if prior.proper else None, is_bounded)


def _of_block(block: Block, number: int) -> _Marginal:
    marginal = _marginal(block.priors[number])._replace(label=block.prior_text(number))
    return (
        marginal._replace(quantile=partial(block.prior_quantiles, number))
        if block.is_proper
        else marginal._replace(quantile=None)
    )


def _of_model(program: Program) -> dict[str, list[_Marginal]]:
    found = {
        name: _of_block(block, number)
        for block in program.sites
        if block.size
        for number, name in enumerate(block.parameter_names)
    }
    for term in (term for term in program.sites.terms if isinstance(term, Shrunk)):
        is_proper = all(block.is_proper for block in program.sites.family_blocks) or not term.sigma
        found |= dict.fromkeys(
            term.names, _Marginal(term.prior.kind, partial(_of_shrunk, program, term) if is_proper else None)
        )
    return {name: [found[name]] for name in program.main_names if name in found}


def _of_shrunk(program: Program, term: Shrunk, shares: Floats) -> Floats:
    """The quantiles of any of its coefficients, whose prior is a mixture of normal distributions about zero."""
    blocks, rng = [*term.scales, *program.sites.family_blocks * bool(term.sigma)], np.random.default_rng(0)
    sds = term.sds({block.name: torch.from_numpy(block.draw(rng, (_MIXED,))) for block in blocks})[:, 0].numpy()
    sds = np.maximum(sds, 1 / LARGEST)
    sizes = np.geomspace(np.quantile(sds, 0.01) / 1e3, 5 * sds.max(), 400)
    within = special.erf(sizes[:, None] / (np.sqrt(2) * sds)).mean(axis=1)
    return np.sign(shares - 0.5) * np.interp(np.abs(2 * shares - 1), [0, *within], [0, *sizes])


def _candidates(given: Any, bounds: tuple[float, float] | None) -> list[_Marginal]:
    parsed = map(parse_prior, given if isinstance(given, list | tuple) else [given])
    if bounds is not None and np.shape(bounds) != (2,):
        raise PriorError(f"bounds must be a pair such as (0, math.inf), not {bounds!r}.")
    return [
        _of_block(Correlation("", ("",), prior, "user"), 0)
        if prior.kind == "lkj"
        else _marginal(prior.truncated(*bounds) if bounds else prior)
        for prior in parsed
    ]


def _draw(axes: Axes, label: str, marginals: list[_Marginal], change: Any, draws: Floats | None) -> None:
    quantiles = [_changed(each.quantile(_SHARES), change) if each.quantile else None for each in marginals]
    window = _window(marginals, quantiles, draws)
    window.apply(axes, label)
    key, peaks = {}, []
    palette = colours(len(marginals)) if draws is None else [ORANGE]
    for number, (marginal, x, colour) in enumerate(zip(marginals, quantiles, palette, strict=True)):
        style: dict[str, Any] = {"color": colour, "linestyle": LINES[number % len(LINES)]}
        key[marginal.label + " (improper, not drawn)" * (x is None)] = Line2D([], [], **style)
        if x is not None:
            # The density is the slope of the distribution function.
            is_step = np.abs(np.diff(x)) > 1 / LARGEST
            heights = np.diff(_SHARES)[is_step] / np.abs(np.diff(x)[is_step])
            middles = ((x[1:] + x[:-1]) / 2)[is_step]
            sns.lineplot(x=middles, y=heights, ax=axes, estimator=None, zorder=3, **style)
            # A density that is infinite at a bound must not flatten the rest.
            peaks.append(np.interp(window.edges(200)[1:-1], *_sorted(middles, heights), left=0, right=0).max())
    if draws is not None:
        x, heights = window.density(draws)
        axes.fill_between(x, heights, facecolor=PALE_BLUE, edgecolor=BLUE, linewidth=0.6)
        peaks.append(heights.max())
    hide_height(axes)
    headroom = 1.08 + 0.22 * len(key) * (len(key) > 1)  # For the legend.
    axes.set_ylim(0, headroom * max(peaks, default=0) or 1)
    if not peaks:
        axes.set_xticks([])
    if len(key) > 1:
        legend(axes, key, fontsize=8, loc="upper right")
    else:
        axes.set_xlabel(f"{axes.get_xlabel()}\n{next(iter(key))}", fontsize=8.8)


def _changed(quantiles: Floats, change: Any) -> Floats:
    with np.errstate(over="ignore"):
        x = np.clip(np.asarray(change(quantiles), dtype=float), -LARGEST, LARGEST)
    if x.shape != quantiles.shape or not ((np.diff(x) >= 0).all() or (np.diff(x) <= 0).all()) or x[0] == x[-1]:
        raise InputError(
            "transform must rise or fall over the whole prior, as np.exp does. For any other, "
            "transform the draws of model.sample_prior() and use plots.halfeye."
        )
    return x


def _sorted(x: Floats, heights: Floats) -> tuple[Floats, Floats]:
    return (x, heights) if x[0] <= x[-1] else (x[::-1], heights[::-1])


def _window(marginals: list[_Marginal], quantiles: list[Floats | None], draws: Floats | None) -> Window:
    """Always linear: on a bent axis, a prior would lose the shape that people know it by."""
    ends = [end for each, x in zip(marginals, quantiles, strict=True) if x is not None for end in _body(each, x)]
    if draws is not None:
        # Some way beyond the posterior, as far as the prior reaches, but not so far that it becomes a spike.
        low, high = np.quantile(draws, [0.001, 0.999])
        ends = [low, high, *np.clip(ends, 3 * low - 2 * high, 3 * high - 2 * low)]
    return Window(min(ends), max(ends)) if len(set(ends)) > 1 else Window(-1, 1)


def _body(marginal: _Marginal, x: Floats) -> Floats:
    """From the 0.2% to the 99.8% quantile, or to a bound, with heavy tails cut short."""
    first, lower, upper, last = np.interp([0.002, 0.2, 0.8, 0.998], _SHARES, x)
    least, most = sorted([4 * lower - 3 * upper, 4 * upper - 3 * lower])
    ends = np.clip([first, last], least, most)
    return np.where(marginal.is_bounded, x[[0, -1]], ends)
