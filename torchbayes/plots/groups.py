"""Group effects, level by level."""

import math
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.quantities import pick
from torchbayes.errors import InputError, check_flag, listing
from torchbayes.numerics.arrays import Floats
from torchbayes.plots.canvas import BLUE, GREY, INK, ManyAxes, canvas, given_axes, literal, name_rows, percent
from torchbayes.plots.selection import Names
from torchbayes.results import Fit
from torchbayes.results.coefficients import number_of_group
from torchbayes.results.summary import chunks, interval_bounds
from torchbayes.results.work import with_progress

Transform = Callable[[Floats], Floats]


def group_effects(
    fit: Fit,
    group: str | None = None,
    *,
    coefficients: Names = None,
    add_population: bool = False,
    transform: Transform | None = None,
    prob: float = 0.95,
    ax: Axes | None = None,
    axes: ManyAxes = None,
    response: str | None = None,
) -> Figure:
    """Each level's median and interval, sorted, with a panel for each coefficient.

    Args:
        group: A grouping factor, as in `fit.group_effects`. It may be left out where there is only one.
        coefficients: Such as "Intercept"; by default all.
        add_population: Add the population-level coefficient, draw by draw.
        transform: Applied to each draw after that, such as `np.exp`.
        response: Look for the group in this one of several.
    """
    check_fit("fit", fit)
    check_flag("add_population", add_population)
    fit = fit.of_response(response)
    number, group = _find_term(fit, group)
    term = fit.program.groups[number][0]
    chosen = pick({name: column for column, name in enumerate(term.reported_coefficients)}, coefficients, "coefficient")
    parameter = group.removeprefix(term.group).removeprefix("__")
    prefix, change = f"b_{parameter}_" if parameter else "b_", transform or np.asarray
    columns = min(len(chosen), 3)
    rows = math.ceil(len(chosen) / columns)
    given = given_axes(len(chosen), ax, axes)
    with canvas(1 + 3.2 * columns, rows * min(1.5 + 0.17 * len(term.levels), 8.5), given) as sheet:
        for place, name in enumerate(chosen, start=1):
            panel = given[place - 1] if given else sheet.figure.add_subplot(rows, columns, place)
            population = _population(fit, prefix + name) if add_population else np.zeros(1)
            draws = term.reported(fit.posterior.effects[number])[..., chosen[name]]
            _caterpillar(panel, _estimates(draws, population, change, prob), term.levels, term.group)
            panel.axvline(float(np.median(change(population))), color=GREY, linewidth=0.8, linestyle=":")
            label = f"{prefix}{name} + " * add_population + f"r_{group}[{name}]"
            if transform:
                function = getattr(transform, "__name__", "")
                label = f"{function if function.isidentifier() else 'transformed'}({label})"
            panel.set_xlabel(literal(label, 36))
        sheet.caption(f"Medians and {percent(prob)} intervals. Dotted: an effect of 0.")
        return sheet.figure


def _find_term(fit: Fit, group: str | None) -> tuple[int, str]:
    labels = [sites.label for term, sites in fit.program.groups if not term.is_latent]
    if group is None and len(labels) > 1:
        raise InputError(f"Name the group to plot: {listing(labels, 20)}.")
    number = number_of_group(fit.program, "".join(labels) if group is None else group)
    return number, labels[number]


def _population(fit: Fit, name: str) -> Floats:
    if name not in fit.posterior.names:
        raise InputError(f"The model has no {name!r} to add. Leave add_population out, or choose other coefficients.")
    return fit.posterior.values[..., fit.posterior.names.index(name)].ravel()


def _estimates(draws: Floats, population: Floats, change: Transform, prob: float) -> Floats:
    """From (chain, draw, level) to the lower bounds, medians and upper bounds: (3, level)."""
    count, parts = draws[..., 0].size, []
    slices = list(chunks(draws.shape[-1], count))
    for some in with_progress(slices, "Group effects", len(slices)):
        values = change(np.ascontiguousarray(draws[..., some].reshape(count, -1).T) + population)
        lower, upper = interval_bounds(values, prob)
        parts.append([lower, np.median(values, axis=-1), upper])
    return np.concatenate(parts, axis=1)


def _caterpillar(axes: Axes, estimates: Floats, levels: tuple[str, ...], group: str) -> None:
    order, rows = np.argsort(-estimates[1]), np.arange(len(levels))
    lower, median, upper = estimates[:, order]
    is_all_named = name_rows(axes, [levels[level] for level in order])
    is_dense = len(levels) > 1000
    axes.hlines(rows, lower, upper, color=BLUE, linewidth=1.3 if is_all_named else 0.6, rasterized=is_dense)
    axes.plot(median, rows, "o", color=INK, markersize=3.5 if is_all_named else 1.3, rasterized=is_dense)
    axes.set_ylabel(literal(group) + f" ({len(levels):,} levels, some named)" * (not is_all_named))
