"""One row for each quantity: intervals, densities, or both."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from torchbayes.analysis.description import Rope, equivalence_test
from torchbayes.errors import InputError, check_flag, check_probability
from torchbayes.numerics.arrays import Floats
from torchbayes.plots.canvas import (
    BLUE,
    GREY,
    INK,
    MAX_NAMED_ROWS,
    ORANGE,
    PALE_BLUE,
    WIDTH,
    canvas,
    given_axes,
    name_rows,
    percent,
    row_label,
)
from torchbayes.plots.selection import Names, Source, select
from torchbayes.plots.window import Window
from torchbayes.results import Fit
from torchbayes.results.summary import interval_bounds

Probs = float | Sequence[float]
Interval = Literal["eti", "hdi"]
# Draws one quantity at a height of an axes whose rows count downwards.
Painter = Callable[[Axes, Window, int, Floats], None]
_MAX_AXES, _MAX_WITH_CORRELATIONS = 16, 24
_LEAST_SHARE = 0.04  # Of an axis, for an interval that is more than a dot.
_LINE, _CHARACTER = 0.14, 0.072  # Of a label, in inches.


def intervals(
    source: Source,
    parameters: Names = None,
    *,
    prob: Probs = (0.5, 0.95),
    interval: Interval = "eti",
    same_axis: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The median and nested intervals of each parameter.

    Args:
        source: A fit, or draws of any quantities as a Series, a DataFrame or a dict.
        parameters: Names, in which `*` stands for any text. By default those that a fit prints.
        prob: The probability of each interval.
        interval: Equal-tailed, or of highest density.
        same_axis: By default the rows share an axis unless that would shrink one of them to a dot.
        ax: Draw on this, in place of a new figure. All rows then share its axis.
    """
    bars = _Bars(prob, interval)
    return _rows(*_shown(source, parameters), bars.paint, bars.key(), same_axis, ax, row_height=0.28)


def halfeye(
    source: Source,
    parameters: Names = None,
    *,
    prob: Probs = (0.5, 0.95),
    interval: Interval = "eti",
    same_axis: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each parameter's density above its median and intervals. The options are those of `intervals`."""
    bars = _Bars(prob, interval)

    def paint(axes: Axes, window: Window, row: int, draws: Floats) -> None:
        x, top = _outline(window, draws, row, 0.8)
        axes.fill_between(x, row, top, color=PALE_BLUE, linewidth=0)
        bars.paint(axes, window, row, draws)

    return _rows(*_shown(source, parameters), paint, bars.key(), same_axis, ax, headroom=0.9)


def areas(
    source: Source,
    parameters: Names = None,
    *,
    prob: float = 0.95,
    interval: Interval = "eti",
    same_axis: bool | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each parameter's density, with its median marked and its interval shaded. See `intervals`."""
    check_probability("prob", prob)

    def paint(axes: Axes, window: Window, row: int, draws: Floats) -> None:
        x, top = _outline(window, draws, row, 0.8)
        lower, upper = interval_bounds(draws, prob, interval)
        median = np.median(draws)
        axes.fill_between(x, row, top, where=(x >= lower) & (x <= upper), color=PALE_BLUE, linewidth=0)
        axes.plot([*x, x[-1], x[0], x[0]], [*top, row, row, top[0]], color=BLUE, linewidth=0.9)
        axes.vlines(median, row, np.interp(median, x, top), color=INK)

    key = {"median": Line2D([], [], color=INK), _interval_name(prob, interval): Patch(color=PALE_BLUE)}
    return _rows(*_shown(source, parameters), paint, key, same_axis, ax, headroom=0.9)


def ridges(
    source: Source, parameters: Names = None, *, same_axis: bool | None = None, ax: Axes | None = None
) -> Figure:
    """Overlapping densities, one behind the other. See `intervals`."""

    def paint(axes: Axes, window: Window, row: int, draws: Floats) -> None:
        x, top = _outline(window, draws, row, 1.5)
        axes.fill_between(x, row, top, facecolor=PALE_BLUE, edgecolor=BLUE, alpha=0.9, linewidth=0.9)

    return _rows(*_shown(source, parameters), paint, {}, same_axis, ax, row_height=0.4, headroom=1.6)


def rope(
    source: Source,
    parameters: Names = None,
    *,
    rope: Rope = None,
    prob: float = 0.95,
    same_axis: bool | None = None,
    ax: Axes | None = None,
    response: str | None = None,
) -> Figure:
    """`equivalence_test` in a picture: each density and HDI against the region of practical equivalence."""
    names = None if parameters is None else list(select(source, parameters))
    table = equivalence_test(source, rope=rope, prob=prob, parameters=names, response=response)
    regions, bars = table[["rope_lower", "rope_upper"]].to_numpy(), _Bars(prob, "hdi")
    # Each response has a region of its own.
    upcoming, region = iter(regions), (regions.min(), regions.max())

    def paint(axes: Axes, window: Window, row: int, draws: Floats) -> None:
        x, top = _outline(window, draws, row, 0.8)
        axes.fill_between(x, row, top, color=PALE_BLUE, linewidth=0, zorder=2)
        axes.fill_betweenx([row - 0.9, row + 0.1], *next(upcoming), color=ORANGE, alpha=0.3, linewidth=0, zorder=2.1)
        bars.paint(axes, window, row, draws)

    chosen = select(source, list(table.index))
    named = {f"{name}\n{table.loc[name, 'decision']}": draws for name, draws in chosen.items()}
    label = f"ROPE, {region[0]:.3g} to {region[1]:.3g}" if (regions == region).all() else "ROPE of its response"
    key = bars.key() | {label: Patch(color=ORANGE, alpha=0.3, lw=0)}
    return _rows(named, "", paint, key, same_axis, ax, headroom=0.9, include=region)


class _Bars:
    """A median on intervals that grow thicker as they grow shorter."""

    def __init__(self, prob: Any, interval: Interval) -> None:
        probs: list[Any] = [prob] if isinstance(prob, Real | str) or prob is None else list(prob)
        if not probs:
            raise InputError("prob is empty. Give one probability or several, such as (0.5, 0.95).")
        for each in probs:
            check_probability("prob", each)
        self.interval = interval
        self.styles: dict[Any, dict[str, Any]] = {
            each: {"linewidth": 1.2 + 2 * rank, "color": BLUE if rank % 2 else INK, "solid_capstyle": "butt"}
            for rank, each in enumerate(sorted(set(probs), reverse=True))
        }
        self.dot: dict[str, Any] = {"marker": "o", "markersize": 5, "mfc": "white", "color": INK, "ls": ""}

    def paint(self, axes: Axes, window: Window, row: int, draws: Floats) -> None:
        for prob, style in self.styles.items():
            axes.plot(interval_bounds(draws, prob, self.interval), [row, row], zorder=3, **style)
        axes.plot(np.median(draws), row, zorder=4, **self.dot)

    def key(self) -> dict[str, Any]:
        return {"median": Line2D([], [], **self.dot)} | {
            _interval_name(prob, self.interval): Line2D([], [], **style)
            for prob, style in reversed(self.styles.items())
        }


def _interval_name(prob: float, interval: str) -> str:
    return f"{percent(prob)} {'HDI' if interval == 'hdi' else 'interval'}"


def _outline(window: Window, draws: Floats, row: int, height: float) -> tuple[Floats, Floats]:
    x, density = window.density(draws)
    return x, row - height * density / density.max()


def _shown(source: Source, parameters: Names) -> tuple[dict[str, Floats], str]:
    """The draws, and a sentence on what a default selection leaves out. Correlations can be most of a model."""
    chosen = select(source, parameters)
    is_regression = isinstance(source, Fit) and source.is_regression
    if parameters is not None or not is_regression or len(chosen) <= _MAX_WITH_CORRELATIONS:
        return chosen, ""
    kept = {name: draws for name, draws in chosen.items() if not name.startswith("cor_")}
    return kept, "For the correlations, pass parameters='cor_*'." * (len(kept) < len(chosen))


def _rows(
    chosen: dict[str, Floats],
    note: str,
    paint: Painter,
    key: dict[str, Any],
    same_axis: bool | None,
    ax: Axes | None,
    *,
    row_height: float = 0.55,
    headroom: float = 0.0,
    include: Any = (),
) -> Figure:
    given, count = given_axes(1, ax), len(chosen)
    if same_axis is not None:
        check_flag("same_axis", same_axis)
    if given and same_axis is False:
        raise InputError(
            "One ax has one axis. Leave out same_axis, or draw each set of parameters on an ax of its own."
        )
    blocks = (
        [list(chosen)]
        if same_axis or given
        else _blocks(chosen, include)
        if same_axis is None
        else [[name] for name in chosen]
    )
    labels = [row_label(name).split("\n") for name in chosen]
    # Many rows are drawn closer together, but never closer than their labels allow.
    step = max(min(row_height, 8 / count), _LINE * max(map(len, labels)) + 0.05)
    width = max(0.85 * WIDTH, 4.4 + _CHARACTER * max(len(line) for label in labels for line in label))
    height = 1.1 + step * (count + headroom * len(blocks)) + 0.3 * len(blocks)
    height = max(height, 2.4 * bool(headroom)) if count <= MAX_NAMED_ROWS or len(blocks) > 1 else 11
    with canvas(width, height, given) as sheet:
        ratios = [len(block) + headroom for block in blocks]
        for axes, block in zip(
            given or sheet.figure.subplots(len(blocks), squeeze=False, height_ratios=ratios)[:, 0], blocks, strict=True
        ):
            window = Window.around([chosen[name] for name in block], include=include)
            window.apply(axes, "value" if block is blocks[-1] else "")
            if window.low < 0 < window.high:
                axes.axvline(0, color=GREY, linewidth=0.7, linestyle=":")
            for row, name in enumerate(block):
                paint(axes, window, row, chosen[name].ravel())
            if not name_rows(axes, block):
                axes.set_ylabel(f"{count:,} quantities, some named")
                for line in axes.lines:
                    line.set(linewidth=0.45 * line.get_linewidth(), markersize=1.8, markeredgewidth=0.4)
            if headroom:
                axes.set_ylim(len(block) - 0.7, -headroom)
            sns.despine(ax=axes, left=True)
            axes.tick_params(axis="y", length=0)
        if key:
            sheet.legend(key)
        sheet.caption(f"Each {'row' if len(blocks) == count else 'panel'} has its own axis." * (len(blocks) > 1), note)
        return sheet.figure


def _blocks(chosen: dict[str, Floats], include: Any) -> list[list[str]]:
    """Runs of rows that can share an axis, in that none of them shrinks to a dot. Unlike kinds are kept apart."""
    if len(chosen) > MAX_NAMED_ROWS:
        return [list(chosen)]
    ends = {name: np.quantile(draws, [0.001, 0.025, 0.975, 0.999]) for name, draws in chosen.items()}

    def can_share(names: list[str]) -> bool:
        marks = np.array([ends[name] for name in names])
        return bool((marks[:, 2] - marks[:, 1]).min() >= _LEAST_SHARE * np.ptp([*marks.ravel(), *include]))

    whole = Window.around(chosen.values(), include=include)
    if not any(_is_dot(whole, draws) for draws in chosen.values()):
        return [list(chosen)]
    blocks: list[list[str]] = []
    for name in chosen:
        if blocks and _kind(name) == _kind(blocks[-1][0]) and can_share([*blocks[-1], name]):
            blocks[-1].append(name)
        else:
            blocks.append([name])
    return blocks if len(blocks) <= _MAX_AXES else [list(chosen)]


def _kind(name: str) -> tuple[str, bool]:
    """Its class, such as "b" or "sd", and whether it is a population-level intercept."""
    return name.partition("_")[0], name.startswith("b_") and name.partition("[")[0].endswith("_Intercept")


def _is_dot(window: Window, draws: Floats) -> bool:
    own, whole = (np.ptp(window.forward(x)) for x in (np.quantile(draws, [0.025, 0.975]), window.edges(1)))
    return bool(own < _LEAST_SHARE * whole)
