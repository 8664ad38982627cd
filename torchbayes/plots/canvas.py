"""The look that every plot shares: style, colours, panels and text."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

PALETTE = sns.color_palette("colorblind")
BLUE, ORANGE, GREEN, RED = PALETTE[:4]
PALE_BLUE, INK, GREY, PALE_GREY = "#a9cde6", "#222222", "#777777", "#e4e4e4"
LINES = ("-", "--", "-.", ":")  # So that colour is never all that tells lines apart.
WIDTH = 7.0  # Inches: the text of a journal's page.
MAX_NAMED_ROWS = 60

_STYLE = {
    **sns.axes_style("ticks"),
    **sns.plotting_context("paper"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "figure.titlesize": 11,
    "font.sans-serif": ["DejaVu Sans"],  # Matplotlib's own, so that a figure is the same on every machine.
    "legend.frameon": False,
    "text.parse_math": True,
    "text.usetex": False,
}


_is_offscreen = ContextVar("is_offscreen", default=False)


class _Figure(Figure):
    def _repr_mimebundle_(self, **_: Any) -> None:
        # A notebook shows a cell's value and then every open figure, which would show this one twice.
        if "inline" in plt.get_backend():
            plt.close(self)


@contextmanager
def offscreen() -> Iterator[None]:
    """Within this, figures are unknown to pyplot: they open no window, and need no closing."""
    token = _is_offscreen.set(True)
    try:
        yield
    finally:
        _is_offscreen.reset(token)


@contextmanager
def canvas(width: float, height: float) -> Iterator[Figure]:
    """A new pyplot figure, with our style in force only while it is drawn. An error closes it."""
    # Not within the style's context: the first figure sets up a notebook's backend, which leaving would undo.
    options: dict[str, Any] = {"figsize": (width, height), "layout": "constrained", "facecolor": "white"}
    figure = Figure(**options) if _is_offscreen.get() else plt.figure(FigureClass=_Figure, **options)
    with plt.rc_context(_STYLE):
        try:
            yield figure
        except BaseException:
            plt.close(figure)
            raise


@contextmanager
def panels(count: int, *, columns: int = 3, height: float = 2.2) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure of `count` axes, filled row by row."""
    columns = min(count, 2 if count == 4 else columns if count <= 12 else columns + 1)
    rows = math.ceil(count / columns)
    size = (5.2, 3.4) if count == 1 else (max(WIDTH, 2.3 * columns), rows * height + 0.7)
    with canvas(*size) as figure:
        yield figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def literal(text: object, width: int | None = None) -> str:
    r"""Users' text as Matplotlib must be given it, or it would read `$x$` as mathematics.

    >>> print(literal("from $1 to $2"))
    from \$1 to \$2
    """
    lines = textwrap.fill(str(text), width) if width else str(text)
    return lines.replace("$", r"\$")


def legend(owner: FigureBase | Axes, entries: Mapping[str, Artist], **options: Any) -> None:
    """Above a figure, or within an axes."""
    if isinstance(owner, FigureBase):
        columns = options.setdefault("ncols", min(len(entries), 4))
        options.setdefault("loc", "outside upper center")
        # Matplotlib fills the columns first, and a legend is read by rows.
        items = list(entries.items())
        entries = dict(item for column in range(columns) for item in items[column::columns])
    # Matplotlib may drop a label that starts with an underscore, so the labels are filled in afterwards.
    box = owner.legend(list(entries.values()), [" "] * len(entries), **options)
    for text, label in zip(box.get_texts(), entries, strict=True):
        text.set_text(literal(label))


def caption(figure: Figure, *sentences: str) -> None:
    """Small print below the figure. Empty sentences are skipped."""
    if text := " ".join(filter(None, sentences)):
        figure.supxlabel(literal(text, int(16 * figure.get_figwidth())), fontsize=7.5, color=GREY)


def colours(count: int) -> list[Any]:
    return list(PALETTE[:count] if count <= 8 else sns.color_palette("viridis", count))


def name_rows(axes: Axes, names: Sequence[object]) -> bool:
    """Label rows 0, 1, ... from the top down. Returns whether there was room to name them all."""
    count = len(names)
    named = np.linspace(0, count - 1, count if count <= MAX_NAMED_ROWS else 40).round().astype(int)
    axes.set_yticks(named, [literal(names[row]) for row in named], fontsize=8.8 if count <= 25 else 7)
    margin = max(0.6, count / 80)
    axes.set_ylim(count - 1 + margin, -margin)
    return count <= MAX_NAMED_ROWS


def name_columns(axes: Axes, names: Sequence[str]) -> None:
    """Label columns 0, 1, ..., thinned and slanted as far as the width of the axes calls for."""
    room = 9 * axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi  # In characters.
    step = math.ceil(2.2 * len(names) / room)
    shown = [literal(name) for name in names[::step]]
    is_crowded = len(shown) * max(map(len, shown)) > 1.15 * room
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(range(0, len(names), step), shown, **slant)


def hide_height(axes: Axes, label: str = "density") -> None:
    """For a density, whose height has no meaning of its own."""
    axes.set(yticks=[], ylabel=label)
    axes.set_ylim(bottom=0)


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
