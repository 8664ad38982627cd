"""Estimated marginal means (Searle, Speed and Milliken 1980), as emmeans gives them."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchbayes.analysis.cells import in_words, warn_of_unseen_cells
from torchbayes.analysis.fitted_rows import counted_rows, is_continuous
from torchbayes.analysis.marginal.engine import Expectation
from torchbayes.analysis.marginal.population import MOST_CELLS
from torchbayes.analysis.marginal.results import crossed, labelled, level_name
from torchbayes.analysis.reference_grid import explanatory_columns, level_columns, levels_of, typical_value
from torchbayes.errors import InputError, check_choice, check_flag, check_probability, listing
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.group_choice import Groups
from torchbayes.results.prediction import Scale

_MOST_ROWS = 200_000


def marginal_means(
    fit: Fit,
    factors: str | Sequence[str],
    *,
    by: str | Sequence[str] | None = None,
    at: Mapping[str, Any] | None = None,
    scale: Scale = "response",
    pairwise: bool = False,
    groups: Groups = False,
    parameter: str = "mu",
    prob: float = 0.95,
    summary: bool = True,
    response: str | None = None,
) -> pd.DataFrame:
    """The expected response at each level of `factors`, averaged over a grid in which every cell counts equally.

    The grid crosses the levels of all factors. A number with two values counts as a factor, and any other is held at
    its mean. A count out of trials is given per trial.

    Args:
        factors: A name, or a list for their combinations.
        by: Further factors, within whose levels the means are given, or compared.
        at: Other values for any predictor: one, or a list.
        scale: That of `fit.fitted`, on which the average is taken. "linear" is emmeans's default.
        pairwise: Give each level's mean less that of each later one.
        groups: By default the means are a typical group's. The levels of a factor that is kept join the grid.

    The other options, and the result, are those of `avg_predictions`.
    """
    check_flag("pairwise", pairwise)
    check_flag("summary", summary)
    check_probability("prob", prob)
    asked = Expectation.of(fit, groups=groups, scale=scale, parameter=parameter, per_trial=True, response=response)
    compared, within = _names("factors", factors, asked), [] if by is None else _names("by", by, asked)
    if len({*compared, *within}) < len(compared) + len(within):
        raise InputError("A name occurs twice in factors and by. Give each once.")
    values = _grid_values(asked, at)
    others = [name for name in values if name not in compared + within]
    cells = _grid(values, compared + within, MOST_CELLS)
    grid = _grid(values, compared + within + others, _MOST_ROWS)
    size = len(grid) // len(cells)
    draws = asked.sums(grid, sparse.kron(sparse.eye_array(len(cells)), np.full((1, size), 1 / size)))
    if pairwise:
        draws, cells = _differences(draws, _grid(values, compared, MOST_CELLS), _grid(values, within, MOST_CELLS))
    averaged = [name for name in others if len(values[name]) > 1]
    held = {name: _rounded(each[0]) for name, each in values.items() if len(each) == 1 and name in others}
    clauses = [
        f"{'Differences in the' if pairwise else 'The'} {asked.subject()}"
        + f", averaged equally over the levels of {', '.join(averaged)}" * bool(averaged)
        + f", at {in_words(held)}" * bool(held),
        *asked.groups_in_words(),
        *warn_of_unseen_cells(asked.fit.program.encoder, [grid]),
    ]
    return labelled(asked, draws, cells, clauses, summary=summary, prob=prob)


def _names(option: str, given: Any, asked: Expectation) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not names:
        raise InputError(f"{option} must be a predictor's name, or a list of them, not {given!r}.")
    for name in names:
        if name in asked.fit.program.encoder.group_columns and name not in asked.columns:
            raise InputError(f"{name!r} names groups, whose effects are left out. Keep them, with groups=True.")
        check_choice(f"predictor in `{option}`", name, asked.columns)
    return list(names)


def _grid_values(asked: Expectation, at: Any) -> dict[str, list[Any]]:
    """By column."""
    encoder, at = asked.fit.program.encoder, {} if at is None else at
    if not isinstance(at, Mapping):
        raise InputError(f"at must be a dict of values by predictor, such as {{'age': [30, 60]}}, not {at!r}.")
    data, explanatory, values = counted_rows(encoder)[0], explanatory_columns(encoder), {}
    explanatory += [name for each in encoder.formula.predictors for name in each.slope_columns]
    for name in asked.columns:
        is_group = name not in encoder.predictor_columns and any(name in own for own in level_columns(encoder).values())
        is_factor = is_group or (name in explanatory and not is_continuous(encoder, name))
        values[name] = levels_of(data[name]) if is_factor else [typical_value(encoder, name)]
    for name, given in at.items():
        check_choice("predictor in `at`", name, asked.columns)
        values[name] = list(dict.fromkeys(given)) if pd.api.types.is_list_like(given) else [given]
        if not values[name]:
            raise InputError(f"`at` has no values of {name!r}. Give at least one, or leave it out.")
    return values


def _grid(values: Mapping[str, list[Any]], names: list[str], limit: int) -> pd.DataFrame:
    """Every combination, with the last name changing fastest."""
    if (count := math.prod(len(values[name]) for name in names)) > limit:
        varying = [name for name in names if len(values[name]) > 1]
        raise InputError(
            f"The levels of {listing(varying, 10)} make {count:,} combinations, and the limit is {limit:,}. "
            "Choose fewer with `at`, or average over the fitted rows with avg_comparisons."
        )
    return reduce(crossed, (pd.DataFrame({name: values[name]}) for name in names), pd.DataFrame(index=[0]))


def _differences(draws: Floats, compared: pd.DataFrame, within: pd.DataFrame) -> tuple[Floats, pd.DataFrame]:
    count = math.comb(len(compared), 2) * len(within)
    if not 0 < count <= MOST_CELLS:
        raise InputError(
            f"pairwise would make {count:,} comparisons, and needs from 1 to {MOST_CELLS:,}. Choose the values of "
            f"{listing(compared.columns)} with `at`."
        )
    names = [" ".join(level_name(*each) for each in row.items()) for row in compared.to_dict("records")]
    first, second = np.triu_indices(len(compared), 1)
    means = draws.reshape(len(draws), len(compared), len(within), *draws.shape[2:])
    labels = pd.DataFrame({"comparison": [f"{names[a]} - {names[b]}" for a, b in zip(first, second, strict=True)]})
    return (means[:, first] - means[:, second]).reshape(len(draws), -1, *draws.shape[2:]), crossed(labels, within)


def _rounded(value: Any) -> Any:
    return f"{value:.4g}" if isinstance(value, float) else value
