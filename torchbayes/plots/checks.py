"""Prior and posterior predictive checks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from torchbayes.analysis.checks import check_fit
from torchbayes.errors import InputError, check_choice, listing
from torchbayes.formula.design import Response
from torchbayes.formula.tables import Table
from torchbayes.numerics.arrays import Floats
from torchbayes.plots.canvas import INK, PALE_BLUE, ManyAxes, hide_height, literal, panels
from torchbayes.plots.overlays import (
    Drawn,
    Outline,
    draw_bars,
    draw_densities,
    draw_ecdf,
    draw_histogram,
    draw_rootogram,
    draw_survival,
    note_on_hidden,
)
from torchbayes.plots.replicates import MAX_REPEATS, Check, Panel, prepare_check
from torchbayes.plots.row_checks import draw_intervals, draw_loo_pit, draw_scatter
from torchbayes.plots.statistics import CIRCULAR_STATISTICS, STATISTICS
from torchbayes.plots.window import Window
from torchbayes.results import Fit
from torchbayes.results.angles import is_circular, unrolled
from torchbayes.results.categories import has_named_categories, in_own_values
from torchbayes.results.group_choice import NewLevels

Statistic = Callable[[Floats], Any]
Kind = Literal["density", "bars", "hist", "ecdf", "rootogram", "intervals", "scatter", "loo_pit", "stat"]
_OF_WHOLE_DISTRIBUTIONS = ("density", "bars", "hist", "ecdf", "rootogram")


def pp_check(
    fit: Fit,
    *,
    kind: Kind | None = None,
    stat: str | Statistic | None = None,
    group: Any = None,
    newdata: Table | None = None,
    draws: int | None = None,
    new_levels: NewLevels = "error",
    seed: int | None = None,
    ax: Axes | None = None,
    axes: ManyAxes = None,
    response: str | None = None,
) -> Figure:
    """Compare the response with data sets drawn from a fit, or from the prior of `model.sample_prior()`.

    A row of weight w counts as w rows, each with a prediction of its own.

    Args:
        kind: "density" overlays whole distributions: bars for a discrete response, and survival curves for
            a censored one. "stat", the default where `stat` is given, shows one statistic's distribution.
            "bars", "hist", "ecdf" and "rootogram" are other views of the whole distribution. "intervals",
            "scatter" and "loo_pit" set each row beside its own predictions.
        stat: "mean" (the default), "median", "sd", "var", "min", "max", or a function from one data set's
            response, an array in the order of the rows, to a number.
        group: A column's name, or a value for each row, for a panel each. A Series is matched by its index.
        newdata: Check on these rows, against their own response. A group without one shows only predictions.
        draws: How many data sets: by default 100 if each is a line, and else 1,000; fewer for large data.
        response: One of several.
    """
    check_fit("fit", fit)
    fit = fit.of_response(response)
    kind = ("density" if stat is None else "stat") if kind is None else kind
    check_choice("kind", kind, get_args(Kind))
    if kind != "stat" and stat is not None:
        raise InputError("stat is for kind='stat'. Use that kind, or leave stat out.")
    if stat is not None and not callable(stat):
        check_choice("stat", stat, STATISTICS)
    check_choice("new_levels", new_levels, ("error", "sample"))
    if kind == "loo_pit" and (newdata is not None or draws is not None):
        raise InputError("kind='loo_pit' judges the fitted rows, and draws no data sets. Leave out newdata and draws.")
    is_whole = kind in _OF_WHOLE_DISTRIBUTIONS
    check = prepare_check(fit, newdata, group, new_levels, by_choice=is_whole, by_column=kind != "loo_pit")
    parts = check.panels
    _check_kind_suits(kind, check)
    if draws is None:
        usual = 100 if is_whole else 1000
        draws = min(fit.num_draws, usual, max(usual // 10, usual * 100_000 // check.num_rows))
    # The names of categories may have to be slanted below the bars.
    height = 1.9 + min(0.06 * max(map(len, parts[0].response.levels), default=0), 1.2)
    with panels(len(parts), ax, axes, height=height) as (sheet, all_axes):
        if is_whole:
            key, notes = _check_distribution(all_axes, kind, np.concatenate(list(check.replicates(draws, seed))), check)
        elif kind == "stat":
            key, notes = _check_statistic(all_axes, parts, check.replicates(draws, seed), stat or "mean", fit)
        elif kind == "loo_pit":
            key, notes = draw_loo_pit(all_axes, check, seed)
        else:
            key, notes = (draw_intervals if kind == "intervals" else draw_scatter)(all_axes, check, draws, seed)
        for panel, part in zip(all_axes, parts, strict=True):
            panel.set_title(literal(part.title, 32), fontsize=9)
        source = "prior" if fit.method == "prior" else "posterior"
        sheet.legend({label.replace("predicted", f"{source} predictive"): key[label] for label in key})
        sheet.caption(
            f"{draws:,} predicted data sets." * (kind != "loo_pit"),
            _note_on_weights(check),
            _note_on_series(check) * (kind != "loo_pit"),
            *notes,
        )
        return sheet.figure


def _note_on_weights(check: Check) -> str:
    if check.num_counted > max(MAX_REPEATS, check.num_rows):
        return (
            f"Each has {check.num_rows:,} rows for the {check.num_counted:,.0f} that the weights count, so they vary "
            "more than data sets of the full size would."
        )
    is_weighted = check.design is not None and check.fit.program.encoder.formula.response.weights is not None
    return "Weights count as repeated rows." * is_weighted


def _note_on_series(check: Check) -> str:
    series = check.design and check.design.response.series is not None and check.fit.program.sites.likelihood.series
    return "Each row is predicted from the observed ones before it." if series and not series.is_covariance else ""


def _is_censored(response: Response) -> bool:
    return response.censoring is not None and bool(response.censoring.any())


def _check_kind_suits(kind: Kind, check: Check) -> None:
    if kind in _OF_WHOLE_DISTRIBUTIONS[1:] and any(_is_censored(part.response) for part in check.panels):
        raise InputError(f"kind={kind!r} would take censored rows at their bounds. Use 'density' or 'loo_pit'.")
    if not check.fit.is_regression:
        return
    family = check.fit.program.family
    is_count = family.discrete and family.response_kind in ("numeric", "columns")
    if (kind == "bars" and not family.discrete) or (kind == "rootogram" and not is_count):
        wanted, other = "counts" + " and categories" * (kind == "bars"), "bars" if family.discrete else "hist"
        raise InputError(f"kind={kind!r} is for {wanted}, and this is the {family.name} family. Use {other!r}.")
    if kind in ("ecdf", "intervals", "scatter") and family.response_kind == "categorical":
        raise InputError(f"A categorical response has no order, which kind={kind!r} needs. Use 'bars'.")


def _check_distribution(all_axes: list[Axes], kind: Kind, predicted: Floats, check: Check) -> Drawn:
    fit, parts = check.fit, check.panels
    if any(_is_censored(part.response) for part in parts):
        return draw_survival(all_axes, parts, predicted)
    if fit.is_regression:
        family = fit.program.family
        points = tuple(end for end in family.support if np.isfinite(end) and (predicted == end).any())
        outline = Outline(points, check.is_signed, is_circular(fit.program))
        is_discrete, first = family.discrete, int(family.has_categories)
    else:
        outline, is_discrete, first = Outline(), bool((predicted % 1 == 0).all() and predicted.min() >= 0), 0
    if kind == "ecdf":
        return draw_ecdf(all_axes, parts, predicted, first=first)
    if is_discrete:
        return (
            draw_rootogram(all_axes, parts, predicted)
            if kind == "rootogram"
            else draw_bars(all_axes, parts, predicted, first=first)
        )
    if kind in ("bars", "rootogram"):
        raise InputError(f"kind={kind!r} is for counts, and the observations are not. Use 'hist'.")
    return (
        draw_histogram(all_axes, parts, predicted)
        if kind == "hist"
        else draw_densities(all_axes, parts, predicted, outline)
    )


def _check_statistic(
    all_axes: list[Axes], parts: list[Panel], batches: Iterator[Floats], stat: str | Statistic, fit: Fit
) -> Drawn:
    named = _named_statistics(fit, stat)

    def statistic(values: Floats, response: Response) -> float:
        own = in_own_values(fit.program, values) if fit.is_regression else values
        return _apply(stat, named, own, response.weights)

    name = stat if isinstance(stat, str) else getattr(stat, "__name__", "")
    name = "circular " * (named is CIRCULAR_STATISTICS and stat in named) + (
        name if name.isidentifier() else "statistic"
    )
    predicted = np.array(
        [[statistic(y[part.rows], part.response) for part in parts] for batch in batches for y in batch]
    )
    if np.isnan(predicted).all():
        raise InputError("The statistic is undefined (NaN) for every predicted data set. Choose another.")
    observed = [
        np.nan if each.values is None or _is_censored(each) else statistic(each.values.copy(), each)
        for each in (part.response for part in parts)
    ]
    if name == "circular mean":
        both = np.vstack([predicted, observed])
        is_known = ~np.isnan(both)
        both[is_known] = unrolled(both[is_known])
        predicted, observed = both[:-1], list(both[-1])
    defined = [values for values in predicted.T if not np.isnan(values).all()]
    window = Window.around(defined, include=[value for value in observed if np.isfinite(value)])
    edges = _edges(window, predicted)
    for axes, part, values, actual in zip(all_axes, parts, predicted.T, observed, strict=True):
        axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=PALE_BLUE)
        window.apply(axes, literal(f"{name} of {part.response.name}", 40))
        if np.isfinite(actual):
            axes.axvline(actual, color=INK, linewidth=1.8)
        hide_height(axes, "data sets")
    key: dict[str, Any] = {"predicted": Patch(color=PALE_BLUE)}
    if np.isfinite(observed).any():
        key["observed"] = Line2D([], [], color=INK, linewidth=1.8)
    notes = [note_on_hidden(window, predicted)]
    if any(_is_censored(part.response) for part in parts):
        notes.append("Where rows are censored, the observed statistic is unknown and is not drawn.")
    if fit.is_regression and has_named_categories(fit.program):
        notes.append("The statistic is of the categories' places in their order, from 1.")
    return key, notes


def _named_statistics(fit: Fit, stat: str | Statistic) -> Mapping[str, Any]:
    """Those that have a meaning for this response, which must include `stat` if that is a name."""
    if not fit.is_regression:
        return STATISTICS
    named, family = CIRCULAR_STATISTICS if is_circular(fit.program) else STATISTICS, fit.program.family
    if isinstance(stat, str) and (stat not in named or family.response_kind == "categorical"):
        example = "stat='mean'" if stat not in named else "stat=lambda y: (y == 1).mean()"
        raise InputError(f"A {family.name} response has no order, and so no {stat}. Use another, such as {example}.")
    return named


def _apply(stat: str | Statistic, named: Mapping[str, Any], response: Floats, weights: Floats | None) -> float:
    if weights is not None and not isinstance(stat, str):
        raise InputError(
            f"A function as stat gets each row as often as its weight says, so the weights must be whole numbers "
            f"that sum to at most {MAX_REPEATS:,}. Name a statistic instead: {listing(STATISTICS, 10)}."
        )
    with np.errstate(all="ignore"):
        value = np.asarray(named[stat](response, weights) if isinstance(stat, str) else stat(response))
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise InputError(f"stat must give one number for a data set, but it gave {value.dtype} of shape {value.shape}.")
    return float(value.item())


def _edges(window: Window, values: Floats) -> Floats:
    """Where values are evenly spaced, as proportions are, each bin must span equally many of them."""
    distinct = np.unique(values[(values >= window.low) & (values <= window.high)].round(12))
    if window.scale != "linear" or not 1 < len(distinct) < values.size / 4:
        return window.edges(36)
    gap = np.median(np.diff(distinct))
    width = gap * np.ceil((window.high - window.low) / (36 * gap))
    if width < (window.high - window.low) / 200:
        return window.edges(36)
    return np.arange(distinct[0] - gap / 2, distinct[-1] + width, width)
