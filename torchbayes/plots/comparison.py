"""An approximate fit over its reference."""

from typing import cast

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from torchbayes import analysis
from torchbayes.analysis.comparison import watched
from torchbayes.analysis.quantities import pick
from torchbayes.errors import InputError
from torchbayes.numerics.arrays import Floats
from torchbayes.plots.canvas import (
    GREY,
    INK,
    PALE_BLUE,
    PALE_GREY,
    RED,
    ManyAxes,
    canvas,
    given_axes,
    legend,
    name_rows,
    row_label,
)
from torchbayes.plots.selection import Names, select
from torchbayes.plots.window import Window
from torchbayes.results import Fit
from torchbayes.results.display import format_estimate

_MAX_ROWS, _MAX_EFFECTS = 20, 5
_MARKS = {True: {"marker": "o", "color": INK}, False: {"marker": "X", "color": RED}}


def compare_fits(approximate: Fit, reference: Fit, parameters: Names = None, *, axes: ManyAxes = None) -> Figure:
    """Each approximate density over the reference's, beside its errors in the mean and the interval's width.

    The verdict and the shaded limits are those of `torchbayes.compare_fits`. By default, what disagrees is
    shown before anything else is.
    """
    comparison = analysis.compare_fits(approximate, reference)
    table = pd.concat([comparison.table, comparison.effects])
    names = _default_rows(comparison, reference) if parameters is None else _chosen_rows(table, parameters)
    first, second = watched(approximate), watched(reference)
    shown, (shift, width) = table.loc[names], comparison.limits
    agree = shown["agrees"].to_numpy()
    ours, theirs = comparison.methods if len(set(comparison.methods)) > 1 else ("approximate", "reference")
    given = given_axes(3, axes=axes)
    lines = max(row_label(name).count("\n") + 1 for name in names)
    with canvas(8, 2 + max(0.46, 0.16 * lines) * len(names), given) as sheet:
        body = given[0] if given else sheet.figure.add_subfigure(sheet.figure.add_gridspec()[0])
        densities, shifts, widths = given or cast(SubFigure, body).subplots(
            1, 3, width_ratios=[5, 2, 2], gridspec_kw={"wspace": 0.06}
        )
        for panel in (shifts, widths):
            panel.sharey(densities)
            panel.tick_params(labelleft=False)
        reach = float(np.clip(np.nan_to_num(shown["mean_shift"].abs() + 3 * shown["sd_ratio"]).max(), 4, 10))
        for row, name in enumerate(names):
            _overlay(densities, row, first[name].ravel(), second[name].ravel(), reach, agree[row])
        densities.set(xlim=(-reach, reach), xlabel=f"distance from the {theirs} mean, in sds")
        name_rows(densities, names)
        densities.set_ylim(len(names) - 0.5, -0.7)
        for label, agrees in zip(densities.get_yticklabels(), agree, strict=True):
            label.set(color=INK if agrees else RED, fontweight="normal" if agrees else "bold")

        _draw_errors(shifts, shown["mean_shift"].to_numpy(), agree, shift)
        shifts.set_xlabel("shift of the\nmean, in sds")
        with np.errstate(divide="ignore"):
            end = _draw_errors(widths, np.log(shown["width_ratio"].to_numpy()), agree, np.log(width))
        factor = float(f"{np.exp(0.75 * end):.2g}")
        widths.set_xticks(np.log(factor) * np.array([-1, 0, 1]), [f"÷{factor:g}", "same", f"×{factor:g}"])
        widths.set_xlabel("width of the\n95% interval")
        for panel in (densities, shifts, widths):
            sns.despine(ax=panel, left=True)
            panel.tick_params(axis="y", length=0)

        key = {
            f"{theirs} ({reference.seconds:.2g} s)": Patch(color=PALE_BLUE),
            f"{ours} ({approximate.seconds:.2g} s)": Line2D([], [], color=INK),
            "limits of agreement": Patch(color=PALE_GREY),
        }
        if not agree.all():
            key["disagrees"] = Line2D([], [], color=RED, marker="X")
        legend(body, key)
        colour = INK if comparison.agrees else RED
        set_title = densities.set_title if given else sheet.figure.suptitle
        set_title(_headline(comparison, ours, theirs), color=colour, fontweight="bold")
        is_partial = parameters is None and not set(select(reference, None)) <= set(names)
        sheet.caption(
            "Past a limit by no more than Monte Carlo error still counts as agreeing."
            * _is_borderline(shown, comparison),
            f"Beside each density are the {theirs} mean and sd.",
            f"The {len(names)} rows that differ most; choose others with `parameters`." * is_partial,
        )
        return sheet.figure


def _default_rows(comparison: analysis.Comparison, reference: Fit) -> list[str]:
    table, effects = comparison.table, comparison.effects
    usual = table[table.index.isin(list(select(reference, None))) | ~table["agrees"]]
    worst = usual.sort_values(["agrees", "wasserstein"], ascending=[True, False]).index[:_MAX_ROWS]
    worst_effects = effects[~effects["agrees"]].nlargest(_MAX_EFFECTS, "wasserstein").index
    return [*usual.index[usual.index.isin(worst)], *worst_effects]


def _chosen_rows(table: pd.DataFrame, parameters: Names) -> list[str]:
    names = list(pick(dict.fromkeys(table.index), parameters))
    if len(names) > 3 * _MAX_ROWS:
        raise InputError(f"{len(names):,} parameters do not fit one figure. Choose up to {3 * _MAX_ROWS}.")
    return names


def _is_borderline(shown: pd.DataFrame, comparison: analysis.Comparison) -> bool:
    shift, width = comparison.limits
    is_within = (shown["mean_shift"].abs() <= shift) & shown["width_ratio"].between(1 / width, width)
    return bool((shown["agrees"] & ~is_within).any())


def _headline(comparison: analysis.Comparison, ours: str, theirs: str) -> str:
    if comparison.agrees:
        return f"{ours} agrees with {theirs}"
    table, effects = comparison.table["agrees"], comparison.effects["agrees"]
    if not table.all():
        return f"{ours} disagrees with {theirs} on {(~table).sum()} parameter{'s' * int((~table).sum() > 1)}"
    if not effects.all():
        return f"{ours} disagrees with {theirs} on {(~effects).sum()} of {len(effects)} effects checked"
    return f"{ours} and {theirs} cannot be said to agree: a fit is not ok, or has too few draws"


def _overlay(axes: Axes, row: int, ours: Floats, theirs: Floats, reach: float, agrees: bool) -> None:
    mean, sd, window = theirs.mean(), theirs.std(), Window(-reach, reach)
    (x, heights), (their_x, their_heights) = (window.density((each - mean) / (sd or 1)) for each in (ours, theirs))
    floor, scale = row + 0.38, 0.88 / max(heights.max(), their_heights.max())
    axes.axhline(floor, color=PALE_GREY, linewidth=0.6, zorder=0)
    axes.fill_between(their_x, floor, floor - scale * their_heights, color=PALE_BLUE, linewidth=0)
    axes.plot(x, floor - scale * heights, color=INK if agrees else RED, linewidth=1.1 if agrees else 1.6)
    estimate = " ± ".join(format_estimate(value, 10 * sd) for value in (mean, sd))
    axes.text(reach, row - 0.05, estimate, color=GREY, fontsize=7, ha="right", va="center")


def _draw_errors(axes: Axes, errors: Floats, agrees: np.ndarray, limit: float) -> float:
    """Stems from zero, over the band within the limit. Returns how far the axis reaches."""
    end = max(2.5 * limit, 1.2 * np.abs(errors[np.isfinite(errors)]).max(initial=0))
    errors, rows = np.clip(errors, -end, end), np.arange(len(errors))
    axes.axvspan(-limit, limit, color=PALE_GREY, linewidth=0)
    axes.axvline(0, color="white", linewidth=1)
    for state, mark in _MARKS.items():
        if (some := (agrees | (np.abs(errors) <= limit)) == state).any():
            axes.hlines(rows[some], 0, errors[some], color=mark["color"], linewidth=1)
            sns.scatterplot(x=errors[some], y=rows[some], ax=axes, s=30 if state else 70, zorder=3, **mark)
    axes.set_xlim(-end, end)
    return end
