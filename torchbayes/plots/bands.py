"""Estimates with their intervals, along one column and in a colour for each value of another."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from torchbayes.analysis.cells import Cells
from torchbayes.formula import Floats, Integers
from torchbayes.formula.factors import label_of
from torchbayes.plots.canvas import LINES, colours, name_columns

MAX_LINES = 12
_MARKERS = "osD^v"


class Varied(NamedTuple):
    """The values that a column takes in a plot."""

    column: str | None
    values: list[Any]
    is_continuous: bool = False

    @property
    def labels(self) -> list[str]:
        return [label_of(value) for value in self.values]

    def numbers_of(self, rows: pd.DataFrame) -> Integers:
        """Which value each row has, or -1. For a continuous column it is the nearest."""
        if self.column is None:
            return np.zeros(len(rows), np.intp)
        if self.is_continuous:
            return np.abs(rows[self.column].to_numpy(float)[:, None] - np.array(self.values, float)).argmin(axis=1)
        cells, numbers = Cells(rows), np.full(len(rows), -1)
        for number, value in enumerate(self.values):
            numbers[cells.rows_with({self.column: value})] = number
        return numbers


def draw_bands(axes: Axes, x: Varied, hue: Varied, bands: Floats) -> dict[str, Any]:
    """`bands` are (3, hue, x): lower bounds, centres and upper bounds. Returns the entries of a legend."""
    key, count = {}, len(hue.values)
    for number, (label, colour) in enumerate(zip(hue.labels, colours(count), strict=True)):
        lower, median, upper = bands[:, number]
        style: dict[str, Any] = {"color": colour}
        if x.is_continuous:
            style["linestyle"] = LINES[number % len(LINES)]
            axes.fill_between(x.values, lower, upper, color=colour, alpha=0.2, linewidth=0)
            sns.lineplot(x=x.values, y=median, ax=axes, errorbar=None, **style)
        else:
            style |= {"marker": _MARKERS[number % len(_MARKERS)], "linestyle": ""}
            places = np.arange(len(median)) + shift(number, count)
            halo = [withStroke(linewidth=3.5, foreground="white")]  # It sets them off from points of their colour.
            axes.vlines(places, lower, upper, color=colour, path_effects=halo)
            axes.plot(places, median, **style)
        key[label] = Line2D([], [], **style)
    if not x.is_continuous:
        name_columns(axes, x.labels)
        axes.set_xlim(-0.5, len(x.values) - 0.5)
    if bands.min() > 0 and bands.max() > 100 * bands[1].max():  # As under a vague prior.
        axes.set_yscale("log")
    return key


def gap(count: int) -> float:
    return min(0.2, 0.7 / count)


def shift(number: Any, count: int) -> Any:
    """Of one of several marks that share a place on a discrete axis."""
    return (number - (count - 1) / 2) * gap(count)
