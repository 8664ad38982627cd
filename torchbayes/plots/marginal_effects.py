"""Average comparisons by subgroup, and the other marginal effects."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from torchbayes.analysis.description import describe
from torchbayes.analysis.fitted_rows import is_continuous
from torchbayes.analysis.marginal import avg_comparisons
from torchbayes.errors import InputError
from torchbayes.formula.factors import label_of
from torchbayes.plots.bands import MAX_LINES, Varied, draw_bands
from torchbayes.plots.canvas import BLUE, GREY, INK, WIDTH, canvas, given_axes, literal, name_rows, percent, row_label
from torchbayes.results import Fit

_BANDS = ["lower", "mean", "upper"]


def comparisons(
    source: Fit | pd.DataFrame,
    variable: Any = None,
    *,
    comparison: Literal["difference", "ratio", "odds_ratio"] = "difference",
    by: Any = None,
    prob: float = 0.95,
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """The means and intervals of `avg_comparisons`, which takes the same arguments, with a row for each subgroup.

    Where `by` is one number with many values, they form a curve.

    Args:
        source: A fit; or the result of any marginal function, as a table or as draws.
    """
    if isinstance(source, Fit):
        source = source.of_response(options.pop("response", None))
    # Whole numbers may only name subgroups.
    is_number = isinstance(source, Fit) and isinstance(by, str) and by in source.program.encoder.predictor_columns
    is_number = is_number and not source.program.is_joint and is_continuous(source.program.encoder, by)
    if isinstance(source, Fit):
        source = table = avg_comparisons(source, variable, comparison=comparison, by=by, prob=prob, **options)
        label = f"{comparison.replace('_', ' ')}, with its {percent(prob)} interval"
    elif variable is not None or by is not None or options or not isinstance(source, pd.DataFrame):
        raise InputError("Pass a fit and a variable; or the result of a function such as avg_comparisons, alone.")
    elif set(_BANDS) <= set(source.columns):
        table, label = source, "mean and interval"
    else:
        table, label = describe(source, prob=prob).rename_axis(None), f"mean and {percent(prob)} interval"
    is_curve = table.index.dtype.kind in ("iuf" if is_number else "f") and len(table) > MAX_LINES
    names = [", ".join(map(label_of, key if isinstance(key, tuple) else [key])) for key in table.index]
    row_height = 0.15 + 0.14 * max(row_label(name).count("\n") + 1 for name in names)
    height = 3.6 if is_curve else min(1.6 + row_height * len(table), 11)
    with canvas(0.85 * WIDTH, height, given_axes(1, ax)) as sheet:
        axes, bands = ax or sheet.figure.add_subplot(), table[_BANDS].to_numpy(float).T
        levels = literal(", ".join(str(name) for name in table.index.names if name not in (None, "comparison")), 30)
        if is_curve:
            draw_bands(axes, Varied(None, list(table.index), True), Varied(None, [None]), bands[:, None])
            axes.set(xlabel=levels, ylabel=literal(label, 36))
        else:
            axes.hlines(range(len(table)), bands[0], bands[2], color=BLUE, linewidth=1.6)
            axes.plot(bands[1], range(len(table)), "o", color=INK, markersize=4.5)
            name_rows(axes, names)
            axes.set(xlabel=label, ylabel=levels)
            sns.despine(ax=axes, left=True)
            axes.tick_params(axis="y", length=0)
        is_ratio = comparison != "difference"
        if variable is not None or is_ratio or bands.min() < 0 < bands.max():
            (axes.axhline if is_curve else axes.axvline)(float(is_ratio), color=GREY, linewidth=0.8, linestyle=":")
        if is_ratio and bands.min() > 0 and np.ptp(np.log([1, *bands.ravel()])) > np.log(4):
            _use_log_scale(axes, "y" if is_curve else "x", bands.max() / bands.min())
        sheet.caption(source.caption if isinstance(getattr(source, "caption", None), str) else "")
        return sheet.figure


def _use_log_scale(axes: Axes, side: str, span: float) -> None:
    axes.set(**{f"{side}scale": "log"})
    axis = getattr(axes, f"{side}axis")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 1000 else (1,)))
    axis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
