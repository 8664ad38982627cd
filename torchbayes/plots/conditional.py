"""The expected response as one or two predictors vary and the rest are held."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from torchbayes.analysis.cells import Cells
from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.fitted_rows import counted_rows, has_all_predictors, is_continuous
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.reference_grid import explanatory_columns, levels_of
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import InputError, check_choice, check_flag
from torchbayes.formula import Encoder, Floats, Integers
from torchbayes.formula.factors import label_of
from torchbayes.plots.bands import MAX_LINES, Varied, draw_bands, gap, shift
from torchbayes.plots.canvas import (
    GREY,
    ManyAxes,
    Sheet,
    colours,
    legend,
    literal,
    panels,
    percent,
)
from torchbayes.plots.conditions import MAX_LEVELS, Conditions
from torchbayes.plots.statistics import STATISTICS
from torchbayes.results import Fit
from torchbayes.results.group_choice import Groups, chosen_factors, grouping_factors
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.prediction import check_scale

_MAX_POINTS = 3000


def effects(
    fit: Fit,
    predictors: str | Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    parameter: str = "mu",
    groups: Groups = False,
    prob: float = 0.95,
    points: bool = False,
    ax: Axes | None = None,
    axes: ManyAxes = None,
    response: str | None = None,
) -> Figure:
    """Conditional effects: the median and interval of the expected response, for a typical group.

    Other predictors are held at their mean or first level. A binomial response is shown as a proportion, and
    one with categories as each one's probability or share.

    Args:
        predictors: A column, an interaction such as "dose:sex", or a list of these for a panel each. By
            default every predictor. With a grouping column, as in "dose:subject", the curves are single groups'.
        at: Other values to hold predictors or grouping columns at or, as a list, to draw a plotted one at.
        parameter: Another parameter of the family, such as "sigma".
        groups: Also draw a thin line for each level of these grouping factors.
        points: Also draw the data, with areas that show the rows' weights.
        response: One of several. By default each has panels, for those of the predictors that its formulas read.
    """
    check_fit("fit", fit)
    check_flag("points", points)
    fit, at = fit.of_response(response), dict(at or {})
    if points:
        check_has_rows(fit, "points=True")
    encoder, thin = fit.program.encoder, chosen_factors(groups, grouping_factors(fit.program.design))
    parts = [part for part in fit.parts if _has_parameter(part, parameter)] or fit.parts[:1]
    typical = [Expectation.of(part, groups=False, parameter=parameter, per_trial=True) for part in parts]
    columns = list(dict.fromkeys(name for part in parts for name in explanatory_columns(part.program.encoder)))
    if not columns:
        raise InputError("This model has no population-level predictor. Use plots.halfeye on its parameters.")
    for column in at:
        check_choice("predictor in `at`", column, encoder.predictor_columns + encoder.group_columns)
    asked = [predictors] if isinstance(predictors, str) else predictors
    terms = None if asked is None else [_split(term, [*columns, *encoder.group_columns]) for term in asked]
    if terms == []:
        raise InputError("predictors is empty. Name at least one, or leave it out.")
    shown = [panel for each in typical for panel in _panels_of(each, terms, at)]
    if not shown:
        raise InputError("No response has both of these predictors. Plot them one at a time.")
    with_categories = [panel.categories is not None for panel in shown]
    if points and (any(with_categories) or parameter != "mu"):
        raise InputError("The data are not on the scale of this plot. Leave points out.")
    with panels(len(shown), ax, axes, columns=2 + any(with_categories), height=2.7) as (sheet, all_axes):
        keys = [
            _draw(*pair, parameter, thin, prob, at if points else None) for pair in zip(all_axes, shown, strict=True)
        ]
        _add_legends(sheet, all_axes, keys)
        if any(with_categories):
            _share_heights(list(compress(all_axes, with_categories)))
        fixed = dict.fromkeys(
            f"{name} = {_short(value)}"
            for panel in shown
            for name, value in panel.conditions.held.items()
            if name not in (panel.x.column, panel.hue.column) and name in _own_columns(panel.fit)
        )
        is_of_groups = any(panel.conditions.kept(panel.x, panel.hue) for panel in shown)
        has_weights = any(panel.fit.program.encoder.formula.response.weights is not None for panel in shown)
        sheet.caption(
            f"Medians and {percent(prob)} intervals"
            + " for a typical group" * (bool(grouping_factors(fit.program.design)) and not is_of_groups)
            + ".",
            f"Thin lines: up to {MAX_LEVELS} levels of {', '.join(thin)}." * bool(thin),
            f"Where not shown, {', '.join(fixed)}." * bool(fixed),
            "A group keeps its own value of what is constant within it." * (bool(thin) or is_of_groups),
            "A point's area shows its weight." * (points and has_weights),
        )
        return sheet.figure


class _Panel(NamedTuple):
    fit: Fit  # Of one response.
    conditions: Conditions
    x: Varied
    hue: Varied
    categories: Varied | None  # They have the colours, and the hue then has one value.


def _has_parameter(fit: Fit, parameter: str) -> bool:
    try:
        check_scale(fit.program, "response", parameter)
    except InputError:
        return False
    return True


def _own_columns(fit: Fit) -> list[str]:
    """Without those that only the model of a predictor in `mi()` reads."""
    encoder = fit.program.encoder
    own = (name for each in encoder.formula.own_predictors for name in (*each.population_columns, *each.slope_columns))
    return [*explanatory_columns(encoder), *own, *encoder.formula.response.predictor_columns]


def _panels_of(typical: Expectation, terms: list[list[str]] | None, at: Mapping[str, Any]) -> Iterator[_Panel]:
    """One response's, for the terms that it reads."""
    fit, parameter = typical.fit, typical.parameter
    encoder, family, response = fit.program.encoder, fit.program.family, fit.program.design.response
    columns = explanatory_columns(encoder)
    at = {name: value for name, value in at.items() if name in encoder.predictor_columns + encoder.group_columns}
    conditions, categories = Conditions(typical, at), None
    if family.has_categories and parameter == "mu":
        categories = Varied("category" if family.has_columns else response.name, list(response.levels))
    for term in terms or ([name] for name in explanatory_columns(encoder, parameter) or columns):
        if {*columns, *encoder.group_columns}.issuperset(term):
            for x, hue in _views(encoder, term, at, categories is not None):
                yield _Panel(fit, conditions, x, hue, categories)


def _draw(
    axes: Axes, panel: _Panel, parameter: str, thin: list[str], prob: float, data_at: Mapping[str, Any] | None
) -> tuple[str | None, dict[str, Any]]:
    """Returns the title and entries of its legend. The data are drawn unless `data_at` is None."""
    fit, conditions, x, hue, categories = panel
    bands = conditions.bands(x, hue, prob)
    for factor in (name for name in thin if name in grouping_factors(fit.program.design)):
        _draw_levels(axes, x, categories or hue, *conditions.levels(factor, x, hue))
    if data_at is not None:
        _draw_data(axes, fit, x, hue, data_at)
    if categories:
        axes.set_title(literal(f"{hue.column} = {hue.labels[0]}" * bool(hue.column), 32), fontsize=9)
        hue, bands = categories, bands[:, 0].swapaxes(1, 2)
    key = draw_bands(axes, x, hue, bands)
    axes.set(xlabel=literal(x.column, 32), ylabel=literal(_response_label(fit, parameter), 36))
    return hue.column, key


def _add_legends(sheet: Sheet, all_axes: list[Axes], keys: list[tuple[str | None, dict[str, Any]]]) -> None:
    """One for the figure, if several panels have the same colours."""
    title, key = keys[0]
    if title and len(keys) > 1 and all((name, list(own)) == (title, list(key)) for name, own in keys):
        sheet.legend(key, title=literal(title), ncols=max(1, min(len(key), 80 // (8 + max(map(len, key))))))
        return
    beside = {} if sheet.given else {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    for axes, (title, key) in zip(all_axes, keys, strict=True):
        if title:
            legend(axes, key, title=literal(title, 16), **beside)


def _share_heights(all_axes: list[Axes]) -> None:
    top = max(axes.get_ylim()[1] for axes in all_axes)
    for axes in all_axes[1:]:
        axes.sharey(all_axes[0])
    all_axes[0].set(yscale="linear", ylim=(0, min(top, 1.02)))


def _split(term: str, columns: list[str]) -> list[str]:
    parts = [term] if term in columns else [part.strip().strip("`") for part in str(term).split(":")]
    for part in parts:
        check_choice("predictor", part, columns)
    if len(parts) > 2 or len(set(parts)) < len(parts):
        raise InputError(f"Cannot plot {term!r}. Name one or two predictors, and hold others with `at`.")
    return parts


def _views(
    encoder: Encoder, term: list[str], at: Mapping[str, Any], has_categories: bool
) -> list[tuple[Varied, Varied]]:
    """What runs along the x axis and what tells the lines apart, for each panel of a term."""
    for column in at.keys() - set(term):
        if pd.api.types.is_list_like(at[column]):
            raise InputError(f"`at` has several values of {column!r}. Give one, or plot '{term[0]}:{column}'.")
    x, *others = (_range(encoder, name, at, is_x=name == term[0]) for name in term)
    hue = others[0] if others else Varied(None, [None])
    if len(hue.values) > MAX_LINES:
        raise InputError(
            f"{hue.column!r} has {len(hue.values):,} values, too many to tell apart. Name it first in the "
            f"interaction, or choose up to {MAX_LINES} with `at`."
            + " For a thin line each, pass groups=True."
            * (hue.column in encoder.group_columns)
        )
    # A response with categories uses the colours for those.
    return [(x, hue._replace(values=[value])) for value in hue.values] if has_categories else [(x, hue)]


def _range(encoder: Encoder, column: str, at: Mapping[str, Any], *, is_x: bool) -> Varied:
    data, weights = counted_rows(encoder)
    values, is_line = data[column], column in encoder.predictor_columns and is_continuous(encoder, column)
    if column in at:
        given = list(at[column]) if pd.api.types.is_list_like(at[column]) else [at[column]]
        return Varied(column, given, is_line and len(given) > 1)
    if not is_line or values.nunique() == 1:
        return Varied(column, levels_of(values))
    if is_x:
        return Varied(column, list(np.linspace(values.min(), values.max(), 60)), True)
    mean, sd = (STATISTICS[name](values.to_numpy(float), weights) for name in ("mean", "sd"))
    digits = 2 - int(np.floor(np.log10(sd)))
    spread = np.clip(mean + sd * np.array([-1, 0, 1]), values.min(), values.max())
    return Varied(column, list(np.unique(spread.round(digits))), True)


def _draw_levels(axes: Axes, x: Varied, hue: Varied, medians: Floats, numbers: Integers) -> None:
    """`medians` are (line, x), and `numbers` say which of the hue's values each line has."""
    palette, places = colours(len(hue.values)), np.asarray(x.values if x.is_continuous else range(len(x.values)), float)
    lines = [np.column_stack([places, each]) for each in medians]
    alpha = float(np.clip(8 / max(len(lines), 1), 0.15, 0.5))
    axes.add_collection(LineCollection(lines, colors=[palette[each] for each in numbers], linewidth=0.6, alpha=alpha))


def _draw_data(axes: Axes, fit: Fit, x: Varied, hue: Varied, at: Mapping[str, Any]) -> None:
    """Each row has the colour of its line. Where single groups are drawn, the other groups' rows are left out."""
    response, encoder = fit.program.design.response, fit.program.encoder
    y = np.asarray(response.values) / (1 if response.trials is None else np.maximum(response.trials, 1))
    numbers, count = hue.numbers_of(encoder.data), len(hue.values)
    if x.is_continuous:
        places = encoder.data[x.column].to_numpy(float)
    else:
        places = np.where((own := x.numbers_of(encoder.data)) < 0, np.nan, own)
        spread = 0.2 if count == 1 else 0.35 * gap(count)
        places += np.where(numbers < 0, 0, shift(numbers, count)) + np.random.default_rng(0).uniform(
            -spread, spread, len(y)
        )
    weights, is_group = (
        row_weights(response),
        (set(encoder.group_columns) - set(encoder.predictor_columns)).__contains__,
    )
    held = {name: value for name, value in at.items() if is_group(name) and name not in (x.column, hue.column)}
    weights = weights * has_all_predictors(encoder, encoder.data)
    is_shown = (weights > 0) & Cells(encoder.data).rows_with(held) & ((numbers >= 0) | (not is_group(hue.column)))
    if not len(counted := np.flatnonzero(is_shown)):
        return
    some = counted[:: -(-len(counted) // _MAX_POINTS)]
    # A point's area is in proportion to the rows that it stands for, as far as it stays visible.
    areas = np.maximum(weights[some] * min(7 / weights[some].min(), 150 / weights[some].max()), 1.5)
    palette = to_rgba_array([*colours(count), GREY] if hue.column else [GREY])
    axes.scatter(places[some], y[some], areas, palette[numbers[some]], alpha=0.4, linewidth=0, zorder=0)


def _response_label(fit: Fit, parameter: str) -> str:
    response, kind = fit.program.design.response, fit.program.family.response_kind
    if parameter != "mu":
        return parameter + f" of {response.name}" * bool(fit.whole)
    if kind == "binary":
        return f"P({response.name} = {response.levels[-1] if response.levels else 1})"
    if fit.program.family.has_categories:
        return "expected share" if kind == "columns" else "probability"
    return f"expected {response.name}" + " per trial" * (response.trials is not None)


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else label_of(value)
