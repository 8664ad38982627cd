"""A response's distribution over those of predicted data sets, in the form that suits the response.

Each function takes an axes for each panel and the predictions as (draw, row), and returns the entries of the
legend and the sentences of the caption.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import stats

from torchbayes.formula.design import LEFT_CENSORED, OBSERVED, RIGHT_CENSORED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.plots.canvas import BLUE, INK, PALE_GREY, hide_height, literal, name_columns
from torchbayes.plots.replicates import Panel
from torchbayes.plots.window import Window

Drawn = tuple[dict[str, Any], list[str]]
_MAX_BARS, _MAX_RUG = 30, 100


def note_on_hidden(window: Window, predicted: Floats) -> str:
    share = window.share_outside(predicted) if predicted.size else 0
    return f"{share:.0%} of the predictions are undefined or beyond the axis." if share >= 0.015 else ""


class Outline(NamedTuple):
    """What a continuous response's density must not be smoothed over."""

    points: tuple[float, ...] = ()  # Values that have a probability of their own, as 0 has under a hurdle.
    is_signed: bool = False  # Whether its negative and positive values are separate distributions.
    is_circle: bool = False

    def window(self, parts: list[Panel], predicted: Floats) -> Window:
        if self.is_circle:
            return Window(-math.pi, math.pi, is_circle=True)
        samples = [each[~np.isin(each, self.points)] for each in _samples(parts, predicted)]
        return _window(samples if samples[0].size else _samples(parts, predicted))

    def curve(self, window: Window, values: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
        """The density between the points. Its area is the share of the values that lie there."""
        sides = [values < 0, values > 0] if self.is_signed else [~np.isin(values, self.points)]
        curves = [np.zeros((2, 0))]
        for side in filter(np.any, sides):
            x, heights = window.density(values[side], None if weights is None else weights[side])
            curve = np.stack([x, heights * np.average(side, weights=weights)])
            curves.append(np.hstack([[[x[0]], [0]], curve, [[x[-1]], [0]]]) if self.is_signed else curve)
        x, heights = np.hstack(curves)
        return x, heights


def draw_densities(all_axes: list[Axes], parts: list[Panel], predicted: Floats, outline: Outline) -> Drawn:
    window, key = outline.window(parts, predicted), {"predicted": Line2D([], [], color=BLUE, alpha=0.5)}
    for axes, part in zip(all_axes, parts, strict=True):
        response = part.response
        window.apply(axes, literal(response.name, 44))
        curves = [outline.curve(window, y[part.rows], response.weights) for y in predicted]
        _draw_lines(axes, curves)
        # Under a vague prior, the odd data set is a spike, as is the response. Neither may flatten the rest.
        top = np.quantile([heights.max(initial=0) for _, heights in curves], 0.9)
        if response.values is not None:
            x, heights = outline.curve(window, response.values, response.weights)
            (key["observed"],) = axes.plot(x, heights, color=INK, linewidth=1.6)
            top = np.clip(heights.max(initial=0), top, 6 * top)
            if len(part.rows) <= _MAX_RUG:
                sns.rugplot(x=response.values, ax=axes, color=INK, height=0.05, expand_margins=False)
        hide_height(axes)
        axes.set_ylim(0, 1.15 * top or 1)
        if outline.points:
            _draw_points(axes.inset_axes((1.05, 0, 0.09 * len(outline.points), 1)), part, predicted, outline.points)
    values = " or ".join(f"{each:g}" for each in outline.points)
    at_points = f"On the right, the share of rows at exactly {values}, with the predicted median and 95% interval."
    hidden = note_on_hidden(window, predicted[~np.isin(predicted, outline.points)])
    return key, [at_points * bool(outline.points), hidden]


def _draw_points(axes: Axes, part: Panel, predicted: Floats, points: tuple[float, ...]) -> None:
    def shares(values: Floats, weights: Floats | None) -> Floats:
        return np.average(values[:, None] == points, axis=0, weights=weights)

    _draw_shares(axes, part, predicted, shares)
    axes.set_xticks(range(len(points)), [f"{each:g}" for each in points])
    sns.despine(ax=axes, left=True, right=False)
    axes.yaxis.tick_right()


def _draw_shares(
    axes: Axes,
    part: Panel,
    predicted: Floats,
    shares: Callable[[Floats, Floats | None], Floats],
    edges: Floats | None = None,
) -> dict[str, Any]:
    """The observed shares as bars, under the predicted ones' intervals. Returns the entries of the legend."""
    response, key = part.response, dict[str, Any]()
    each = [shares(y[part.rows], response.weights) for y in predicted]
    lower, median, upper = np.quantile(each, [0.025, 0.5, 0.975], axis=0)
    places = np.arange(len(median)) if edges is None else (edges[1:] + edges[:-1]) / 2
    if response.values is not None:
        heights, width = shares(response.values, response.weights), 0.8 if edges is None else np.diff(edges)
        axes.bar(places, heights, width, color=PALE_GREY, edgecolor=INK, linewidth=0.5)
        key["observed"] = Patch(facecolor=PALE_GREY, edgecolor=INK, linewidth=0.5)
    axes.vlines(places, lower, upper, color=BLUE, zorder=3)
    (key["predicted median and 95% interval"],) = axes.plot(places, median, "o", color=BLUE, markersize=3.5)
    axes.set(xlim=(-0.6, len(places) - 0.4), ylim=(0, None))
    return key


def draw_bars(all_axes: list[Axes], parts: list[Panel], predicted: Floats, *, first: int) -> Drawn:
    """`first` is the code of the lowest category."""
    bins = _Bins.of(parts, predicted, first)
    key: dict[str, Any] = {}
    for axes, part in zip(all_axes, parts, strict=True):
        key |= _draw_shares(axes, part, predicted, bins.shares)
        axes.set(xlabel=literal(part.response.name, 44), ylabel="share of rows")
        name_columns(axes, bins.labels)
    return key, bins.notes


def draw_rootogram(all_axes: list[Axes], parts: list[Panel], predicted: Floats) -> Drawn:
    """The observed frequencies hang from the expected ones, on the scale of their roots (Kleiber and Zeileis 2016)."""
    bins, key = _Bins.of(parts, predicted, 0), dict[str, Any]()
    places = np.arange(len(bins.starts))
    for axes, part in zip(all_axes, parts, strict=True):
        response = part.response
        total = len(part.rows) if response.weights is None else response.weights.sum()
        counts = total * np.array([bins.shares(y[part.rows], response.weights) for y in predicted])
        expected, (lower, upper) = np.sqrt(counts.mean(axis=0)), np.sqrt(np.quantile(counts, [0.025, 0.975], axis=0))
        if response.values is not None:
            roots = np.sqrt(total * bins.shares(response.values, response.weights))
            axes.bar(places, roots, bottom=expected - roots, color=PALE_GREY, edgecolor=INK, linewidth=0.5)
            key["observed"] = Patch(facecolor=PALE_GREY, edgecolor=INK, linewidth=0.5)
        (key["predicted mean"],) = axes.plot(places, expected, "o-", color=BLUE, markersize=3.5)
        key["95% of bar ends"] = axes.fill_between(
            places, expected - upper, expected - lower, step="mid", color=BLUE, alpha=0.25, linewidth=0, zorder=2
        )
        axes.axhline(0, color=INK, linewidth=0.7)
        axes.use_sticky_edges = False
        axes.set(xlabel=literal(response.name, 44), ylabel="√ rows", xlim=(-0.6, len(places) - 0.4))
        name_columns(axes, bins.labels)
    return key, ["A bar that ends below 0 has more rows than predicted.", *bins.notes]


def draw_histogram(all_axes: list[Axes], parts: list[Panel], predicted: Floats) -> Drawn:
    window = _window(_samples(parts, predicted))
    key: dict[str, Any] = {}
    edges = window.edges(int(np.clip(2 * np.median([len(part.rows) for part in parts]) ** (1 / 3), 6, _MAX_BARS)))

    def shares(values: Floats, weights: Floats | None) -> Floats:
        return np.histogram(values, edges, weights=weights)[0] / (len(values) if weights is None else weights.sum())

    for axes, part in zip(all_axes, parts, strict=True):
        key |= _draw_shares(axes, part, predicted, shares, edges)
        window.apply(axes, literal(part.response.name, 44))
        axes.set_ylabel("share of rows")
    return key, [note_on_hidden(window, predicted)]


def draw_ecdf(all_axes: list[Axes], parts: list[Panel], predicted: Floats, *, first: int) -> Drawn:
    window, key = _window(_samples(parts, predicted)), {"predicted": Line2D([], [], color=BLUE, alpha=0.5)}
    x = window.edges(400)
    for axes, part in zip(all_axes, parts, strict=True):
        response = part.response
        window.apply(axes, literal(response.name, 44))
        _draw_lines(axes, [(x, 1 - _share_above(y[part.rows], response.weights, x)) for y in predicted])
        if response.values is not None:
            (key["observed"],) = axes.plot(x, 1 - _share_above(response.values, response.weights, x), color=INK, lw=1.6)
        axes.set(ylabel="share at or below", ylim=(0, 1.02))
        if response.levels:
            axes.set_xticks(np.arange(len(response.levels)) + first, map(literal, response.levels))
    return key, []


class _Bins(NamedTuple):
    """Of a discrete response."""

    starts: Floats
    labels: list[str]

    @classmethod
    def of(cls, parts: list[Panel], predicted: Floats, first: int) -> "_Bins":
        if levels := parts[0].response.levels:
            return cls(np.arange(len(levels), dtype=float) + first, list(levels))
        starts = _count_bins(parts, predicted)
        ranges = [f"{a:.0f}" + f"–{b - 1:.0f}" * bool(0 < a < b - 1) for a, b in pairwise(starts)]
        highest = max(np.nanmax(each) for each in _samples(parts, predicted))
        return cls(starts, [*ranges, f"{starts[-1]:.0f}" + "+" * bool(highest > starts[-1])])

    def shares(self, values: Floats, weights: Floats | None) -> Floats:
        counts = np.bincount(np.searchsorted(self.starts[1:], values, "right"), weights, len(self.starts))
        return counts / counts.sum()

    @property
    def notes(self) -> list[str]:
        spans = set(np.diff(self.starts[self.starts > 0]))
        if len(spans) > 1:
            return ["Bars further right span more counts."]
        return [
            f"Each bar{' but that of 0' * bool(self.starts[0] == 0)} spans {span:,.0f} counts." for span in spans - {1}
        ]


def draw_survival(all_axes: list[Axes], parts: list[Panel], predicted: Floats) -> Drawn:
    """Predictions are not censored, so they are compared with what the censored rows imply of the whole."""
    window = _window(_samples(parts, predicted), tail=0.05)
    x = window.edges(300)
    drawn: dict[str, Any] = {"predicted": Line2D([], [], color=BLUE, alpha=0.5)}
    for axes, part in zip(all_axes, parts, strict=True):
        response = part.response
        window.apply(axes, literal(response.name))
        _draw_lines(axes, [(x, _share_above(y[part.rows], response.weights, x)) for y in predicted])
        axes.set(ylabel="share of rows above", ylim=(0, 1.02))
        if response.values is None or response.censoring is None:
            continue
        if response.weights is None and np.isin(response.censoring, (OBSERVED, RIGHT_CENSORED)).all():
            data = stats.CensoredData.right_censored(response.values, response.censoring == RIGHT_CENSORED)
            within = x[x <= response.values.max()]
            curve = stats.ecdf(data).sf.evaluate(within)
            (drawn["observed (Kaplan–Meier)"],) = axes.step(within, curve, where="post", color=INK, lw=1.6)
        else:
            least, most = (_share_above(ends, response.weights, x) for ends in _possible_values(response))
            drawn["observed (all that censoring allows)"] = axes.fill_between(
                x, least, most, step="post", facecolor=(INK, 0.25), edgecolor=INK, zorder=3
            )
    return drawn, []


def _samples(parts: list[Panel], predicted: Floats) -> list[Floats]:
    """The predictions, and then each panel's observations."""
    return [predicted, *(part.response.values for part in parts if part.response.values is not None)]


def _window(samples: list[Floats], tail: float = 0.005) -> Window:
    predicted, *observed = (each for each in samples if each.size)
    ends = np.quantile(np.concatenate(observed), [0.001, 0.999], method="nearest") if observed else ()
    return Window.around([predicted.ravel()], tail=tail, include=ends)


def _draw_lines(axes: Axes, curves: list[tuple[Floats, Floats]]) -> None:
    alpha = float(np.clip(15 / len(curves), 0.03, 0.6))
    lines = LineCollection([np.column_stack(curve) for curve in curves], color=BLUE, alpha=alpha, linewidth=0.6)
    axes.add_collection(lines, autolim=False)


def _count_bins(parts: list[Panel], predicted: Floats) -> Floats:
    """The lowest count of each bar. The last bar takes all that is higher.

    Zero shares its bar with no other count, since too many zeros or too few is the commonest fault of a count model.
    """
    samples = _samples(parts, predicted)
    zero = [0.0] * any((each == 0).any() for each in samples)
    low = min(each[each > 0].min(initial=np.inf) for each in samples)
    if low == np.inf:
        return np.array([0.0, 1])
    window = _window(samples, tail=0.02)
    high = max(low, np.ceil(min(window.high, 1e6 + low, max(map(np.nanmax, samples)))))
    room = _MAX_BARS - len(zero)
    if zero and high <= room:
        low = 1
    if high - low < room:
        starts = np.arange(low, high + 1)
    elif high - low > 10 * (np.nanmedian(predicted) - low + 1):
        starts = low - 1 + 2.0 ** np.arange(np.log2(high - low + 1))
    else:
        starts = np.arange(low, high + 1, np.ceil((high - low + 1) / room))
    return np.array([*zero, *starts])


def _share_above(values: Floats, weights: Floats | None, x: Floats) -> Floats:
    counts = np.bincount(np.searchsorted(x, values), weights, len(x) + 1)
    return 1 - counts.cumsum()[:-1] / counts.sum()


def _possible_values(response: Response) -> tuple[Floats, Floats]:
    """The least and the most that each row's true value can be."""
    values, upper = np.asarray(response.values), np.asarray(response.upper)
    return (
        np.where(response.censoring == LEFT_CENSORED, -np.inf, values),
        np.where(response.censoring == RIGHT_CENSORED, np.inf, upper),
    )
