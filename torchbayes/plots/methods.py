"""How a method went: chains, divergences, the ELBO and the grid."""

from itertools import combinations

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from torchbayes.analysis.checks import check_fit
from torchbayes.errors import InputError
from torchbayes.numerics.arrays import Floats
from torchbayes.plots.canvas import (
    BLUE,
    PALE_BLUE,
    RED,
    WIDTH,
    ManyAxes,
    canvas,
    colours,
    given_axes,
    hide_height,
    literal,
    panels,
)
from torchbayes.plots.selection import Names, Source, first_few, select
from torchbayes.plots.window import Window
from torchbayes.results import Fit

_MAX_CHAINS, _MAX_POINTS = 8, 2000


def trace(source: Source, parameters: Names = None, *, axes: ManyAxes = None) -> Figure:
    """Each chain's density beside its trace, with divergent transitions marked below that."""
    chosen, note = first_few(select(source, parameters), parameters, 12)
    diverging = _diverging(source)
    num_chains = max(map(len, chosen.values()))
    palette = colours(min(num_chains, _MAX_CHAINS))
    given = given_axes(2 * len(chosen), axes=axes)
    with canvas(WIDTH, 0.8 + 1.25 * len(chosen), given) as sheet:
        grid = np.array(given or sheet.figure.subplots(len(chosen), 2, width_ratios=[2, 3])).reshape(-1, 2)
        for (left, right), (name, draws) in zip(grid, chosen.items(), strict=True):
            window = Window.around([draws])
            window.apply(left, literal(name, 40))
            for chain, colour in zip(draws, palette, strict=False):
                left.plot(*window.density(chain), color=colour, linewidth=1)
                right.plot(chain, color=colour, linewidth=0.4, alpha=0.7)
            hide_height(left)
            right.set(xlabel="draw", ylabel="value", xmargin=0)
            if diverging.any():
                sns.rugplot(x=np.nonzero(diverging)[1], ax=right, color=RED, height=0.08)
        key = {f"chain {number}": Line2D([], [], color=colour) for number, colour in enumerate(palette)}
        if diverging.any():
            key["divergent"] = Line2D([], [], color=RED, marker="|", linestyle="")
        if len(key) > 1:
            sheet.legend(key, ncols=5)
        sheet.caption(note, f"The first {_MAX_CHAINS} of {num_chains} chains." * (num_chains > _MAX_CHAINS))
        return sheet.figure


def pairs(source: Source, parameters: Names = None, *, axes: ManyAxes = None) -> Figure:
    """Each pair of parameters as a scatter plot, with every divergent transition marked."""
    selected, note = first_few(select(source, parameters), parameters, 5)
    chosen = {name: draws.ravel() for name, draws in selected.items()}
    if len({len(draws) for draws in chosen.values()}) > 1:
        raise InputError("Pairs need the same number of draws of each quantity. Take them from one fit.")
    divergent, size = np.flatnonzero(_diverging(source)), len(chosen)
    windows = {name: Window.around([draws], include=draws[divergent]) for name, draws in chosen.items()}
    given, side = given_axes(size * size, axes=axes), max(4.0, 1.5 * size)
    for unused in np.reshape(np.array(given, object), (-1, size))[np.triu_indices(size * bool(given), 1)]:
        unused.set_axis_off()
    with canvas(side, side, given) as sheet:
        for row, (y_name, y) in enumerate(chosen.items()):
            for column, (x_name, x) in enumerate(list(chosen.items())[: row + 1]):
                place = row * size + column
                panel = given[place] if given else sheet.figure.add_subplot(size, size, place + 1)
                windows[x_name].apply(panel, literal(x_name, 15))
                if row == column:
                    _fill(panel, *windows[x_name].density(x), "density" * (row == 0))
                else:
                    _scatter(panel, x, y, divergent)
                    windows[y_name].apply(panel, literal(y_name, 15), "y")
                    if column:
                        panel.set_ylabel("")
                        panel.tick_params(labelleft=False)
                if row < size - 1:
                    panel.set_xlabel("")
                    panel.tick_params(labelbottom=False)
        if len(divergent):
            marker = Line2D([], [], color=RED, marker="x", linestyle="")
            sheet.legend({f"divergent ({len(divergent):,})": marker}, loc="upper right")
        sheet.caption(note)
        return sheet.figure


def elbo(fit: Fit, *, axes: ManyAxes = None) -> Figure:
    """The ELBO of an SVI fit at each step, with its second half enlarged."""
    check_fit("fit", fit)
    if fit.elbo is None:
        raise InputError(f"Only an SVI fit has an ELBO; this fit's method is {fit.method!r}. Use fit_svi.")
    steps = np.arange(len(fit.elbo))
    with panels(2, None, axes) as (sheet, both):
        for panel, start, title in zip(both, (0, steps[-1] // 2), ("All steps", "Second half"), strict=True):
            marker = "o" if len(steps) <= 40 else None
            sns.lineplot(x=steps[start:], y=fit.elbo[start:], ax=panel, color=BLUE, marker=marker)
            panel.set(xlabel="step", ylabel="ELBO", title=title)
            panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        return sheet.figure


def grid(fit: Fit, *, ax: Axes | None = None, axes: ManyAxes = None) -> Figure:
    """The posterior on the grid of `fit_grid`: contours for each pair of parameters, and each marginal."""
    check_fit("fit", fit)
    if fit.grid is None:
        raise InputError(f"Only a grid fit has a grid; this fit's method is {fit.method!r}. Use fit_grid.")
    names = list(fit.grid.columns.drop("probability"))
    couples = list(combinations(names, 2))
    with panels(len(couples) + len(names), ax, axes, height=2.4) as (sheet, all_axes):
        for panel, (x, y) in zip(all_axes, couples, strict=False):
            joint = fit.grid.pivot_table("probability", index=y, columns=x, aggfunc="sum", fill_value=0)
            ordered = np.sort(joint.to_numpy(), axis=None)[::-1]
            levels = np.unique(ordered[np.searchsorted(ordered.cumsum(), [0, 0.5, 0.8, 0.95, 0.99])])
            shades = sns.light_palette(BLUE, len(levels) + 1)[1:]
            panel.contourf(joint.columns, joint.index, joint, [*levels, 2.0], colors=[*shades[:-1], BLUE])
            panel.set(xlabel=literal(x), ylabel=literal(y))
        for panel, name in zip(all_axes[len(couples) :], names, strict=True):
            marginal = fit.grid.groupby(name)["probability"].sum()
            points = marginal.index.to_numpy()
            _fill(panel, points, marginal.to_numpy() / np.gradient(points), "density")
            panel.set_xlabel(literal(name))
        sheet.caption("The contours hold 50%, 80%, 95% and 99% of the posterior." * bool(couples))
        return sheet.figure


def _diverging(source: Source) -> np.ndarray:
    statistics = source.sample_stats if isinstance(source, Fit) else {}
    return np.asarray(statistics.get("diverging", [[]]), dtype=bool)


def _fill(axes: Axes, x: Floats, density: Floats, label: str) -> None:
    axes.fill_between(x, density, color=PALE_BLUE, linewidth=0)
    axes.plot(x, density, color=BLUE)
    hide_height(axes, label)


def _scatter(axes: Axes, x: Floats, y: Floats, divergent: np.ndarray) -> None:
    some = slice(None, None, -(-len(x) // _MAX_POINTS))
    sns.scatterplot(x=x[some], y=y[some], ax=axes, color=BLUE, s=5, alpha=0.25, linewidth=0, rasterized=True)
    if len(divergent):
        sns.scatterplot(x=x[divergent], y=y[divergent], ax=axes, color=RED, marker="x", s=16, linewidth=1)
