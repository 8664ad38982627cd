"""The results of `prior_sensitivity` and `calibrate`."""

import math
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import stats

from torchbayes.analysis.quantities import pick
from torchbayes.analysis.refits import Calibration, PriorSensitivity
from torchbayes.errors import InputError
from torchbayes.plots.canvas import (
    BLUE,
    INK,
    LINES,
    PALE_GREY,
    RED,
    ManyAxes,
    colours,
    hide_height,
    literal,
    panels,
)
from torchbayes.plots.selection import Names, first_few
from torchbayes.plots.window import Window


def prior_sensitivity(
    result: PriorSensitivity, parameters: Names = None, *, ax: Axes | None = None, axes: ManyAxes = None
) -> Figure:
    """Each parameter's posterior density under each of the priors."""
    _check_result(result, PriorSensitivity, "prior_sensitivity")
    # A shrinkage prior brings parameters of its own.
    tables = list(result.draws.values())
    names = dict.fromkeys(name for name in tables[0] if all(name in each for each in tables))
    chosen, note = first_few(pick(names, parameters), parameters, 12)
    palette = [INK, *colours(len(result.draws) - 1)]
    styles: list[dict[str, Any]] = [
        {"color": colour, "linestyle": LINES[number % len(LINES)]} for number, colour in enumerate(palette)
    ]
    with panels(len(chosen), ax, axes, height=1.8) as (sheet, all_axes):
        for panel, name in zip(all_axes, chosen, strict=True):
            samples = [draws[name].to_numpy() for draws in result.draws.values()]
            window = Window.around(samples)
            window.apply(panel, literal(name, 30))
            for sample, style in zip(samples, styles, strict=True):
                x, heights = window.density(sample)
                sns.lineplot(x=x, y=heights, ax=panel, estimator=None, **style)
            hide_height(panel)
        key = {name: Line2D([], [], **style) for name, style in zip(result.draws, styles, strict=True)}
        sheet.legend(key, ncols=max(1, min(len(key), 70 // (8 + max(map(len, key))))))
        sheet.caption(note, *result.notes)
        return sheet.figure


def calibration(
    result: Calibration, parameters: Names = None, *, ax: Axes | None = None, axes: ManyAxes = None
) -> Figure:
    """How far the distribution of each quantity's ranks lies from uniform.

    A hump above zero means that the fits lie too high, and one below that they lie too low. A rise and then a
    dip means that they are too narrow, and the reverse that they are too wide.
    """
    _check_result(result, Calibration, "calibrate")
    passed = result.table["passed"]
    in_order = passed if parameters is not None else passed.sort_values(kind="stable")
    chosen, note = first_few(pick(in_order.to_dict(), parameters), parameters, 12)
    count, shares = len(result.ranks), np.linspace(0, 1, result.max_rank + 2)
    band = [stats.binom.ppf(tail, count, shares) / count - shares for tail in (0.005, 0.995)]
    with panels(len(chosen), ax, axes, height=1.8) as (sheet, all_axes):
        for panel, (name, is_uniform) in zip(all_axes, chosen.items(), strict=True):
            below = np.bincount(result.ranks[name] + 1, minlength=len(shares)).cumsum() / count
            panel.fill_between(shares, *band, color=PALE_GREY, linewidth=0)
            sns.lineplot(x=shares, y=below - shares, ax=panel, estimator=None, color=BLUE if is_uniform else RED)
            title = literal(name + " (not uniform)" * (not is_uniform), 30)
            panel.set_title(title, color=INK if is_uniform else RED, fontsize=9)
            reach = max(1.8 / math.sqrt(count), 1.1 * np.abs(below - shares).max())
            panel.set(xlabel="relative rank", ylabel="ECDF − uniform", ylim=(-reach, reach))
        sheet.legend({"where 99% of uniform ranks lie, point by point": Patch(color=PALE_GREY)})
        sheet.caption(f"{count:,} simulations.", note, *result.notes)
        return sheet.figure


def _check_result(result: object, kind: type, function: str) -> None:
    if not isinstance(result, kind):
        raise InputError(f"This plots the result of torchbayes.{function}, not a {type(result).__name__}.")
