"""The expected response as one or two predictors vary and the rest are held."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.fitted_rows import counted_rows, is_continuous
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.reference_grid import explanatory_columns, levels_of, typical_value
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import InputError, check_choice, check_flag
from torchbayes.formula import Encoder, Floats
from torchbayes.formula.factors import label_of
from torchbayes.plots.canvas import (
    GREY,
    LINES,
    caption,
    colours,
    legend,
    literal,
    name_columns,
    panels,
    percent,
)
from torchbayes.plots.statistics import STATISTICS
from torchbayes.plots.window import LARGEST
from torchbayes.results import Fit
from torchbayes.results.summary import interval_bounds

_MARKERS = "osD^v"
_MAX_LINES, _MAX_POINTS, _MAX_DRAWS = 12, 3000, 4000


class _Values(NamedTuple):
    """Those that a predictor takes in a plot."""

    column: str | None
    values: list[Any]
    is_continuous: bool = False

    @property
    def labels(self) -> list[str]:
        return [label_of(value) for value in self.values]


def effects(
    fit: Fit,
    predictors: str | Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    parameter: str = "mu",
    prob: float = 0.95,
    points: bool = False,
) -> Figure:
    """Conditional effects: the median and interval of the expected response, without group effects.

    Other predictors are held at their mean or first level. A binomial response is shown as a proportion, and
    one with categories as each one's probability or share.

    Args:
        predictors: A column, an interaction such as "dose:sex", or a list of these for a panel each. By
            default every predictor.
        at: Other values to hold predictors at or, as a list, to draw a plotted predictor at.
        parameter: Another parameter that has a formula, such as "sigma".
        points: Also draw the data, with areas that show the rows' weights.
    """
    check_fit("fit", fit)
    check_flag("points", points)
    encoder, at = fit.program.encoder, dict(at or {})
    columns = explanatory_columns(encoder)
    if not columns:
        raise InputError("This model has no population-level predictor. Use plots.halfeye on its parameters.")
    for column in at:
        check_choice("predictor in `at`", column, encoder.predictor_columns)
    if predictors is None:
        predictors = explanatory_columns(encoder, parameter) or columns
    asked = [predictors] if isinstance(predictors, str) else predictors
    terms = [_split(term, columns) for term in asked]
    if not terms:
        raise InputError("predictors is empty. Name at least one, or leave it out.")
    is_ordinal = fit.program.family.has_categories and parameter == "mu"
    if points and (is_ordinal or parameter != "mu"):
        raise InputError("The data are not on the scale of this plot. Leave points out.")
    held = {column: typical_value(encoder, column) for column in encoder.predictor_columns} | at
    views = [view for term in terms for view in _views(encoder, term, at, held, is_ordinal)]
    with panels(len(views), columns=2, height=2.7) as (figure, all_axes):
        for axes, (x, hue) in zip(all_axes, views, strict=True):
            bands = _bands(fit, x, hue, held, parameter, prob)
            if is_ordinal:
                if hue.column:
                    axes.set_title(literal(f"{hue.column} = {hue.labels[0]}"))
                response = fit.program.design.response
                hue, bands = (
                    _Values("category" if fit.program.family.has_columns else response.name, list(response.levels)),
                    bands[:, 0].swapaxes(1, 2),
                )
            _draw(axes, x, hue, bands)
            if points:
                _draw_data(axes, fit, x)
            axes.set(xlabel=literal(x.column), ylabel=literal(_response_label(fit, parameter), 36))
        fixed = [f"{x} = {_short(held[x])}" for x in held if not all(x in term for term in terms)]
        conditions = f"Where not shown, {', '.join(fixed)}." * bool(fixed)
        areas = "A point's area shows its weight." * (points and fit.program.design.response.weights is not None)
        caption(figure, f"Medians and {percent(prob)} intervals.", conditions, areas)
        return figure


def _split(term: str, columns: list[str]) -> list[str]:
    parts = [term] if term in columns else [part.strip().strip("`") for part in str(term).split(":")]
    for part in parts:
        check_choice("predictor", part, columns)
    if len(parts) > 2 or len(set(parts)) < len(parts):
        raise InputError(f"Cannot plot {term!r}. Name one or two predictors, and hold others with `at`.")
    return parts


def _views(
    encoder: Encoder, term: list[str], at: Mapping[str, Any], held: Mapping[str, Any], is_ordinal: bool
) -> list[tuple[_Values, _Values]]:
    """What runs along the x axis and what tells the lines apart, for each panel of a term."""
    for column in held.keys() - set(term):
        if pd.api.types.is_list_like(held[column]):
            raise InputError(f"`at` has several values of {column!r}. Give one, or plot '{term[0]}:{column}'.")
    x, *others = (_range(encoder, name, at, is_x=name == term[0]) for name in term)
    hue = others[0] if others else _Values(None, [None])
    if len(hue.values) > _MAX_LINES:
        raise InputError(
            f"{hue.column!r} has {len(hue.values):,} values, too many to tell apart. Name it first in the "
            f"interaction, or choose up to {_MAX_LINES} with `at`."
        )
    # An ordinal response uses the colours for its categories.
    return [(x, hue._replace(values=[value])) for value in hue.values] if is_ordinal else [(x, hue)]


def _range(encoder: Encoder, column: str, at: Mapping[str, Any], *, is_x: bool) -> _Values:
    data, weights = counted_rows(encoder)
    values, is_line = data[column], is_continuous(encoder, column)
    if column in at:
        given = list(at[column]) if pd.api.types.is_list_like(at[column]) else [at[column]]
        return _Values(column, given, is_line and len(given) > 1)
    if not is_line or values.nunique() == 1:
        return _Values(column, levels_of(values))
    if is_x:
        return _Values(column, list(np.linspace(values.min(), values.max(), 60)), True)
    mean, sd = (STATISTICS[name](values.to_numpy(float), weights) for name in ("mean", "sd"))
    digits = 2 - int(np.floor(np.log10(sd)))
    spread = np.clip(mean + sd * np.array([-1, 0, 1]), values.min(), values.max())
    return _Values(column, list(np.unique(spread.round(digits))))


def _bands(fit: Fit, x: _Values, hue: _Values, held: dict[str, Any], parameter: str, prob: float) -> Floats:
    """The lower bound, median and upper bound: (3, hue, x), and by category last for an ordinal model."""
    rows = pd.DataFrame([{**held, hue.column: h, x.column: v} for h, v in product(hue.values, x.values)])
    asked = Expectation.of(fit, groups=False, parameter=parameter, per_trial=True)
    draws = replace(asked, chosen=asked.chosen[:: math.ceil(fit.num_draws / _MAX_DRAWS)]).of_rows(rows)
    draws = np.moveaxis(np.clip(draws, -LARGEST, LARGEST), 0, -1)
    lower, upper = interval_bounds(draws, prob)
    bands = np.stack([lower, np.median(draws, axis=-1), upper])
    return bands.reshape(3, len(hue.values), len(x.values), *bands.shape[2:])


def _draw(axes: Axes, x: _Values, hue: _Values, bands: Floats) -> None:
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
            places = np.arange(len(median)) + (number - (count - 1) / 2) * min(0.15, 0.7 / count)
            axes.vlines(places, lower, upper, color=colour)
            axes.plot(places, median, **style)
        key[label] = Line2D([], [], **style)
    if not x.is_continuous:
        name_columns(axes, x.labels)
        axes.set_xlim(-0.5, len(x.values) - 0.5)
    if bands.min() > 0 and bands.max() > 100 * bands[1].max():  # As under a vague prior.
        axes.set_yscale("log")
    if hue.column:
        legend(axes, key, title=literal(hue.column, 16), loc="upper left", bbox_to_anchor=(1, 1))


def _draw_data(axes: Axes, fit: Fit, x: _Values) -> None:
    response, column = fit.program.design.response, fit.program.encoder.data[x.column]
    y = np.asarray(response.values) / (1 if response.trials is None else np.maximum(response.trials, 1))
    if x.is_continuous:
        places = column.to_numpy(float)
    else:
        places = pd.Index(x.values).get_indexer(column).astype(float)
        places[places < 0] = np.nan
        places += np.random.default_rng(0).uniform(-0.2, 0.2, len(y))
    weights = row_weights(response)
    counted = np.flatnonzero(weights)
    some = counted[:: -(-len(counted) // _MAX_POINTS)]
    # A point's area is in proportion to the rows that it stands for, as far as it stays visible.
    areas = np.maximum(weights[some] * min(7 / weights[some].min(), 150 / weights[some].max()), 1.5)
    axes.scatter(places[some], y[some], areas, color=GREY, alpha=0.4, linewidth=0, zorder=0)


def _response_label(fit: Fit, parameter: str) -> str:
    response, kind = fit.program.design.response, fit.program.family.response_kind
    if parameter != "mu":
        return parameter
    if kind == "binary":
        return f"P({response.name} = {response.levels[-1] if response.levels else 1})"
    if fit.program.family.has_categories:
        return "expected share" if kind == "columns" else "probability"
    return f"expected {response.name}" + " per trial" * (response.trials is not None)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else label_of(value)
