"""Predictions, comparisons and slopes, each averaged over rows (Arel-Bundock, Greifer and Heiss 2024)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from torchbayes.analysis.cells import warn_of_unseen_cells
from torchbayes.analysis.fitted_rows import counted_rows, is_continuous
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.marginal.population import Population
from torchbayes.analysis.marginal.results import crossed, labelled, level_name
from torchbayes.analysis.marginal.settings import SumsBySetting
from torchbayes.analysis.reference_grid import levels_of
from torchbayes.errors import DataError, InputError, check_choice, check_flag, check_probability
from torchbayes.formula.tables import Table
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.group_choice import Groups, NewLevels
from torchbayes.results.prediction import Scale
from torchbayes.results.work import with_progress

# In sds of the variable. A central difference is then right to about ten digits.
_STEP = 1e-5
_FORMS = {"difference": "{1} - {0}", "ratio": "{1} / {0}", "odds_ratio": "odds({1}) / odds({0})"}


def avg_predictions(
    fit: Fit,
    *,
    by: Any = None,
    newdata: Table | None = None,
    weights: Any = None,
    groups: Groups = True,
    new_levels: NewLevels = "error",
    scale: Scale = "response",
    parameter: str = "mu",
    prob: float = 0.95,
    summary: bool = True,
    seed: int | None = None,
    response: str | None = None,
) -> pd.DataFrame:
    """The mean of `fit.fitted` over rows, in each draw. With a table of cells and their `weights`, it poststratifies.

    Args:
        by: A column's name, a value for each row, or a list of names. Each level gets the mean of its own rows.
        newdata: Other rows than the fitted ones.
        weights: A column's name, or a value for each row. By default the fitted rows have the model's `weights()`.
        groups, new_levels, scale, parameter, seed: As in `fit.fitted`.
        response: One of several.

    Returns:
        `mean`, `sd`, `lower` and `upper` for each level, and for each category if the response has them. With
        `summary=False`, a column of draws for each. Either prints what it averaged over.
    """
    _check_form(summary, prob)
    asked = Expectation.of(
        fit, groups=groups, scale=scale, parameter=parameter, new_levels=new_levels, seed=seed, response=response
    )
    over = Population.of(asked.fit, by, newdata, weights)
    draws = asked.sums(over.rows, over.shares)
    labels = over.labels if over.labels.size or draws.ndim == 3 else pd.DataFrame({None: ["average"]})
    clauses = [f"The {asked.subject()}, averaged over {over.description}", *asked.groups_in_words(over.rows)]
    return labelled(asked, draws, labels, clauses, summary=summary, prob=prob)


def avg_comparisons(
    fit: Fit,
    variable: str | Mapping[str, tuple[Any, Any]],
    *,
    comparison: Literal["difference", "ratio", "odds_ratio"] = "difference",
    by: Any = None,
    newdata: Table | None = None,
    weights: Any = None,
    groups: Groups = True,
    new_levels: NewLevels = "error",
    scale: Scale = "response",
    parameter: str = "mu",
    prob: float = 0.95,
    summary: bool = True,
    seed: int | None = None,
    response: str | None = None,
) -> pd.DataFrame:
    """How the average prediction changes when every row is moved from one value of a variable to another.

    Args:
        variable: `{name: (from, to)}`, or a name. Each level of a factor is then compared with the first, the higher
            of two numbers with the lower, and any other number is raised by 1 from each row's own value.
        comparison: Of the two averages, in each draw.
        by: It selects rows by their own values, and never changes them.

    The other options, and the result, are those of `avg_predictions`.
    """
    _check_form(summary, prob)
    check_choice("comparison", comparison, _FORMS)
    asked = Expectation.of(
        fit, groups=groups, scale=scale, parameter=parameter, new_levels=new_levels, seed=seed, response=response
    )
    over = Population.of(asked.fit, by, newdata, weights, is_changed=True)
    name, (start, *ends) = _settings(asked, variable, over.rows)
    sums = SumsBySetting(asked, over.shares)

    def average(setting: _Setting) -> Floats:
        rows = over.rows.assign(**{name: setting.values})
        try:
            mean = sums(rows)
        except DataError as error:
            if not isinstance(setting.values, np.ndarray):
                raise
            raise DataError(f"At {setting.name}: {error} Or name two values, as in {{{name!r}: (from, to)}}.") from None
        return _odds(asked, mean, rows, over.shares) if comparison == "odds_ratio" else mean

    first, *others = map(average, with_progress([start, *ends], "Comparing", 1 + len(ends)))
    draws = np.concatenate([each - first if comparison == "difference" else each / first for each in others], axis=1)
    names = pd.DataFrame({"comparison": [_FORMS[comparison].format(start.name, end.name) for end in ends]})
    labels = over.labels if over.labels.size and len(ends) == 1 else crossed(names, over.labels)
    clauses = [
        f"The {comparison.replace('_', ' ')} of the {asked.subject()} with {name} changed in every row"
        + f" ({names.iloc[0, 0]})" * (len(ends) == 1)
        + f", each side averaged over {over.description}",
        *asked.groups_in_words(over.rows),
        *warn_of_unseen_cells(
            asked.fit.program.encoder, (over.rows.assign(**{name: each.values}) for each in (start, *ends)), name
        ),
    ]
    return labelled(asked, draws, labels, clauses, summary=summary, prob=prob)


def avg_slopes(
    fit: Fit,
    variable: str,
    *,
    by: Any = None,
    newdata: Table | None = None,
    weights: Any = None,
    groups: Groups = True,
    new_levels: NewLevels = "error",
    scale: Scale = "response",
    parameter: str = "mu",
    prob: float = 0.95,
    summary: bool = True,
    seed: int | None = None,
    response: str | None = None,
) -> pd.DataFrame:
    """The derivative of each row's prediction by a numeric variable, averaged as by `avg_predictions`."""
    _check_form(summary, prob)
    asked = Expectation.of(
        fit, groups=groups, scale=scale, parameter=parameter, new_levels=new_levels, seed=seed, response=response
    )
    over, encoder = Population.of(asked.fit, by, newdata, weights, is_changed=True), asked.fit.program.encoder
    _check_variable(asked, variable)
    asked.design(over.rows)  # So that what is wrong with the rows is not blamed on the step.
    no_slope = InputError(
        f"The prediction does not change smoothly with {variable!r}, so it has no slope. Use avg_comparisons."
    )
    if encoder.data[variable].dtype.kind not in "iuf" or variable not in encoder.predictor_columns:
        raise no_slope
    few = replace(asked, chosen=asked.chosen[:: max(1, fit.num_draws // 4)])
    try:
        draws, coarse = _slopes(asked, over, variable, _STEP), _slopes(few, over, variable, 10 * _STEP)
    except DataError:
        raise no_slope from None
    # A row that lies on a jump, as under I(age >= 18), adds a slope that grows as the step shrinks.
    if np.abs(draws[few.chosen] - coarse).max() > 0.1 * np.abs(draws).max() + _rounding(few, over, variable):
        raise no_slope
    labels = over.labels if over.labels.size else pd.DataFrame({"variable": [variable]})
    what = f"The slope of the {asked.subject()} against {variable}, averaged over {over.description}"
    return labelled(asked, draws, labels, [what, *asked.groups_in_words(over.rows)], summary=summary, prob=prob)


class _Setting(NamedTuple):
    name: str
    values: Any  # One for all rows, or an array with one for each.


def _check_form(summary: bool, prob: float) -> None:
    check_flag("summary", summary)
    check_probability("prob", prob)


def _check_variable(asked: Expectation, name: Any) -> None:
    encoder = asked.fit.program.encoder
    check_choice("variable", name, list(dict.fromkeys(encoder.predictor_columns + encoder.group_columns)))
    if name not in asked.columns:
        raise InputError(f"{name!r} acts only through group effects, which are left out. Keep them, with groups=True.")
    if name in encoder.group_columns and asked.new_levels == "sample":
        raise InputError(f"{name!r} names groups, and only fitted ones can be compared. Leave new_levels out.")


def _settings(asked: Expectation, variable: Any, rows: pd.DataFrame) -> tuple[str, list[_Setting]]:
    """The column, the setting to start from, and those to compare with it."""
    encoder, is_given = asked.fit.program.encoder, isinstance(variable, Mapping) and len(variable) == 1
    values: Any
    ((name, values),) = variable.items() if is_given else [(variable, None)]
    is_pair = np.shape(values) == (2,) and not pd.isna(list(values)).any()
    if not isinstance(name, str) or (is_given and not is_pair):
        raise InputError(f"variable must be a name, or a dict such as {{'dose': (1, 2)}}, not {variable!r}.")
    _check_variable(asked, name)
    if not is_given and name in encoder.predictor_columns and is_continuous(encoder, name):
        asked.design(rows)
        own = rows[name].to_numpy(float)
        return name, [_Setting(name, own), _Setting(f"({name} + 1)", own + 1)]
    values = values if is_given else levels_of(counted_rows(encoder)[0][name])
    if len(values) < 2:
        raise InputError(f"{name!r} has only one value in the data. Name two, as in {{{name!r}: (from, to)}}.")
    return name, [_Setting(level_name(name, value), value) for value in values]


def _odds(asked: Expectation, mean: Floats, rows: pd.DataFrame, shares: Any) -> Floats:
    """Of a count out of trials, they are those of the expected successes over all the trials."""
    trials = asked.design(rows).response.trials
    if trials is not None and asked.scale == "response" and asked.parameter == "mu":
        mean = mean / (shares @ trials).reshape(-1, *[1] * (mean.ndim - 2))
    if asked.scale == "linear" or (mean < 0).any() or (mean > 1).any():
        raise InputError(f"The {asked.subject()} is not a probability, and so has no odds. Use comparison='ratio'.")
    return mean / (1 - mean)


def _slopes(asked: Expectation, over: Population, name: str, step: float) -> Floats:
    """By central differences. They are one-sided at the ends of the range, past which a term may be undefined."""
    values, fitted = over.rows[name].to_numpy(float), _fitted_values(asked, name)
    low, high = min(values.min(), fitted.min()), max(values.max(), fitted.max())
    if low == high:
        raise InputError(f"{name!r} has only one value in the data, so the fit says nothing of its slope.")
    # Near 0, a logarithm bends on the scale of the value itself.
    steps = step * np.minimum(_unit(fitted), 10 * values if low > 0 else np.inf)
    below, above = np.maximum(values - steps, low), np.minimum(values + steps, high)
    weights = over.shares.multiply(1 / (above - below))
    start, end = (asked.sums(over.rows.assign(**{name: each}), weights) for each in (below, above))
    return end - start


def _fitted_values(asked: Expectation, name: str) -> Floats:
    return asked.fit.program.encoder.data[name].dropna().to_numpy(float)


def _unit(values: Floats) -> float:
    return float(values.std()) or 1.0


def _rounding(asked: Expectation, over: Population, name: str) -> float:
    """Well above the error that rounding can give a slope."""
    unit = _unit(_fitted_values(asked, name))
    return 1e-7 * np.abs(asked.sums(over.rows, over.shares)).max() / unit
