"""The look that every plot shares: style, colours, panels and text."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from torchbayes.errors import InputError

ManyAxes: TypeAlias = Sequence[Axes] | np.ndarray | None

PALETTE = sns.color_palette("colorblind")
BLUE, ORANGE, GREEN, RED = PALETTE[:4]
PALE_BLUE, INK, GREY, PALE_GREY = "#a9cde6", "#222222", "#777777", "#e4e4e4"
LINES = ("-", "--", "-.", ":")  # So that colour is never all that tells lines apart.
WIDTH = 7.0  # Inches: the text of a journal's page.
MAX_NAMED_ROWS = 60
_LABEL_WIDTH = 38  # In characters.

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


class Sheet(NamedTuple):
    """Where a plot is drawn: on a figure of its own, or on axes that the user gave."""

    figure: Figure
    given: list[Axes]

    def legend(self, entries: Mapping[str, Artist], **options: Any) -> None:
        """Above the figure. The rest of a user's figure is not ours, so there it is within the first axes."""
        if self.given:
            legend(self.given[0], entries, fontsize=7, title=options.get("title"), title_fontsize=7)
        else:
            legend(self.figure, entries, **options)

    def caption(self, *sentences: str) -> None:
        """Small print below a figure of our own. Empty sentences are skipped."""
        if (text := " ".join(filter(None, sentences))) and not self.given:
            self.figure.supxlabel(literal(text, int(16 * self.figure.get_figwidth())), fontsize=7.5, color=GREY)


def given_axes(count: int, ax: Axes | None = None, axes: ManyAxes = None) -> list[Axes]:
    """The options `ax` and `axes` of a plot that has `count` panels, as a list. It is empty if neither is given."""
    if ax is None and axes is None:
        return []
    given = list(np.array(axes if ax is None else ax, object).ravel())
    if (ax is not None and axes is not None) or not all(isinstance(each, Axes) for each in given):
        raise InputError("Pass one Matplotlib Axes as ax, or several as axes, such as those from plt.subplots().")
    if len(given) != count:
        raise InputError(f"This plot has {count} panel{'s' * (count > 1)}, not {len(given)}. Pass as many as axes.")
    return given


@contextmanager
def canvas(width: float, height: float, given: list[Axes]) -> Iterator[Sheet]:
    """A new pyplot figure unless axes are given, with our style in force only while it is drawn. An error closes it."""
    # Not within the style's context: the first figure sets up a notebook's backend, which leaving would undo.
    options: dict[str, Any] = {"figsize": (width, height), "layout": "constrained", "facecolor": "white"}
    if given:
        figure = given[0].figure.figure  # The whole, if they are in a subfigure.
    else:
        figure = Figure(**options) if _is_offscreen.get() else plt.figure(FigureClass=_Figure, **options)
    with plt.rc_context(_STYLE):
        try:
            yield Sheet(figure, given)
        except BaseException:
            if not given:
                plt.close(figure)
            raise


@contextmanager
def panels(
    count: int, ax: Axes | None, axes: ManyAxes, *, columns: int = 3, height: float = 2.2
) -> Iterator[tuple[Sheet, list[Axes]]]:
    """`count` axes: those given, or else a figure of them, filled row by row."""
    columns = min(count, 2 if count == 4 else columns if count <= 12 else columns + 1)
    rows = math.ceil(count / columns)
    size = (5.2, 3.4) if count == 1 else (max(WIDTH, 2.3 * columns), rows * height + 0.7)
    with canvas(*size, given_axes(count, ax, axes)) as sheet:
        yield sheet, sheet.given or [sheet.figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _wrapped(text: str, width: int) -> str:
    r"""Lines end at spaces or between the parts of a name, and only if they must at its underscores.

    >>> _wrapped("sd_subject__dose_in_mg:arm", 14), _wrapped("dose_in_mg", 8)
    ('sd_subject__\ndose_in_mg:arm', 'dose_in_\nmg')
    """
    lines = [""]
    for part in re.split(r"(?<=[\s:])|(?<=__)", text):
        for word in [part] if len(part.rstrip()) <= width else re.findall(f"[^_]{{0,{width - 1}}}.", part, re.DOTALL):
            if lines[-1] and len(lines[-1] + word.rstrip()) > width:
                lines.append("")
            lines[-1] += word
    return "\n".join(" ".join(line.split()) for line in lines)


def literal(text: object, width: int | None = None) -> str:
    r"""Users' text as Matplotlib must be given it, or it would read `$x$` as mathematics.

    >>> print(literal("from $1 to $2"))
    from \$1 to \$2
    """
    lines = _wrapped(str(text), width) if width else str(text)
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


def colours(count: int) -> list[Any]:
    return list(PALETTE[:count] if count <= 8 else sns.color_palette("viridis", count))


def row_label(name: object) -> str:
    return "\n".join(literal(line, _LABEL_WIDTH) for line in str(name).split("\n"))


def name_rows(axes: Axes, names: Sequence[object]) -> bool:
    """Label rows 0, 1, ... from the top down. Returns whether there was room to name them all."""
    count = len(names)
    named = np.linspace(0, count - 1, count if count <= MAX_NAMED_ROWS else 40).round().astype(int)
    axes.set_yticks(named, [row_label(names[row]) for row in named], fontsize=8.8 if count <= 25 else 7)
    margin = max(0.6, count / 80)
    axes.set_ylim(count - 1 + margin, -margin)
    return count <= MAX_NAMED_ROWS


def name_columns(axes: Axes, names: Sequence[str]) -> None:
    """Label columns 0, 1, ..., thinned, wrapped or slanted as far as the width of the axes calls for."""
    room = 9 * axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi  # In characters.
    step = math.ceil(2.2 * len(names) / room)
    shown = [literal(name) for name in names[::step]]
    is_crowded = len(shown) * max(map(len, shown)) > 1.15 * room
    if is_crowded and room >= 10 * len(names):
        shown, is_crowded = [literal(name, int(room / len(names))) for name in names], False
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(range(0, len(names), step), shown, **slant)


def hide_height(axes: Axes, label: str = "density") -> None:
    """For a density, whose height has no meaning of its own."""
    axes.set(yticks=[], ylabel=label)
    axes.set_ylim(bottom=0)


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
