"""Predictive checks that set each row beside its own predictions. See `overlays` for what the functions return."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import special, stats

from torchbayes.formula.design import OBSERVED
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.plots.canvas import BLUE, GREY, INK, PALE_BLUE, PALE_GREY, literal
from torchbayes.plots.overlays import Drawn
from torchbayes.plots.replicates import Check, Panel
from torchbayes.plots.window import Window
from torchbayes.results.angles import is_circular, resultant, unrolled, wrapped
from torchbayes.results.categories import has_named_categories, in_own_values
from torchbayes.results.observations import Observations
from torchbayes.results.residuals import quantile_residuals

_MAX_INTERVALS, _MAX_POINTS = 150, 3000


def draw_intervals(all_axes: list[Axes], check: Check, draws: int, seed: int | None) -> Drawn:
    pairs, notes = _some_rows(check, draws, seed, _MAX_INTERVALS)
    window = Window.around([each.ravel() for _, each in pairs], tail=0.01, include=_ends(pairs))
    for axes, part, (observed, predicted) in zip(all_axes, check.panels, pairs, strict=True):
        quantiles = np.quantile(predicted, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0, method="nearest")
        order = np.lexsort([predicted.mean(axis=0), quantiles[2]])
        (lowest, lower, _, upper, highest), places = quantiles[:, order], np.arange(len(order))
        width = float(
            np.clip(45 * axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi / len(order), 0.4, 5)
        )
        axes.vlines(places, lowest, highest, color=PALE_BLUE, linewidth=width)
        axes.vlines(places, lower, upper, color=BLUE, linewidth=width)
        axes.plot(places, observed[order], "o", color=INK, markersize=2.5, markeredgewidth=0)
        window.apply(axes, literal(part.response.name, 30), "y")
        axes.set(xticks=[], xlabel="rows, by predicted median")
        _name_categories(axes, check)
    key = {"predicted 50%": Patch(color=BLUE), "90%": Patch(color=PALE_BLUE)}
    return key | {"observed": Line2D([], [], color=INK, marker="o", markersize=2.5, linestyle="")}, notes


def draw_scatter(all_axes: list[Axes], check: Check, draws: int, seed: int | None) -> Drawn:
    pairs, notes = _some_rows(check, draws, seed, _MAX_POINTS)
    means = [predicted.mean(axis=0) for _, predicted in pairs]
    window = Window.around(means, include=_ends(pairs))
    for axes, part, (observed, _), mean in zip(all_axes, check.panels, pairs, means, strict=True):
        axes.plot(mean, observed, "o", color=BLUE, alpha=0.5, markersize=3, markeredgewidth=0)
        axes.plot(*[[window.low, window.high]] * 2, color=GREY, linestyle=":")
        Window.around(means, tail=0).apply(axes, "mean prediction")
        window.apply(axes, literal(part.response.name, 30), "y")
        _name_categories(axes, check)
    return {"observed equals predicted mean": Line2D([], [], color=GREY, linestyle=":")}, notes


def draw_loo_pit(all_axes: list[Axes], check: Check, seed: int | None) -> Drawn:
    """Too narrow a prediction makes the line rise and then dip, and too wide a one the reverse."""
    if check.fit.program.sites.likelihood.series:
        Observations(check.fit.program).check_can_be_left_out("kind='loo_pit'")
    grid = np.linspace(0, 1, 101)
    shares = special.ndtr(quantile_residuals(check.fit, check.sources, seed_sequence(seed), given_all=True))
    for axes, part in zip(all_axes, check.panels, strict=True):
        count = len(part.rows)
        below = np.cumsum([0, *np.histogram(shares[part.rows], grid, weights=part.response.weights)[0]])
        band = (stats.binom.ppf(tail, count, grid) / count - grid for tail in (0.005, 0.995))
        axes.fill_between(grid, *band, color=PALE_GREY, linewidth=0)
        axes.plot(grid, below / below[-1] - grid, color=BLUE)
        axes.set(xlabel="LOO-PIT", ylabel="ECDF − uniform")
    key = {"where 99% of uniform samples lie, point by point": Patch(color=PALE_GREY)}
    return key, ["LOO-PIT is the share of a row's predictions that lie below it, by the fit without it."]


def _name_categories(axes: Axes, check: Check) -> None:
    if check.fit.is_regression and has_named_categories(check.fit.program):
        levels = check.fit.program.design.response.levels
        axes.set_yticks(range(1, len(levels) + 1), [literal(level, 16) for level in levels])


def _some_rows(check: Check, draws: int, seed: int | None, most: int) -> tuple[list[tuple[Floats, Floats]], list[str]]:
    """For each panel, evenly spaced rows: their response, which is NaN where unknown, and their predictions."""
    fit, steps = check.fit, [slice(None, None, -(-len(part.rows) // most)) for part in check.panels]
    rows = [part.rows[step] for part, step in zip(check.panels, steps, strict=True)]
    wanted, few = np.concatenate(rows), check
    if check.design is not None and not fit.program.family.has_columns:
        wanted, few = np.arange(len(wanted)), replace(check, sources=check.sources[wanted])
    predicted = np.concatenate([batch[:, wanted] for batch in few.replicates(draws, seed)])
    pairs = []
    for part, step, own in zip(
        check.panels, steps, np.split(predicted, np.cumsum(list(map(len, rows)))[:-1], axis=1), strict=True
    ):
        observed = _known(part)[step]
        if fit.is_regression and is_circular(fit.program):
            centre = np.angle(resultant(own))
            observed, own = centre + wrapped(observed - centre), unrolled(own)
        elif fit.is_regression:
            observed, own = (in_own_values(fit.program, each) for each in (observed, own))
        pairs.append((observed, own))
    is_censored = any(np.any(part.response.censoring) for part in check.panels)
    is_cut = any(step.step > 1 for step in steps)
    return pairs, [
        f"Up to {most:,} evenly spaced rows are drawn." * is_cut,
        "Censored rows have no point." * is_censored,
    ]


def _known(part: Panel) -> Floats:
    values, censoring = part.response.values, part.response.censoring
    if values is None:
        return np.full(len(part.rows), np.nan)
    return values if censoring is None else np.where(censoring == OBSERVED, values, np.nan)


def _ends(pairs: list[tuple[Floats, Floats]]) -> Floats:
    observed = np.concatenate([each for each, _ in pairs])
    return observed[~np.isnan(observed)]
