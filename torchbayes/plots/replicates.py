"""What a predictive check compares: predicted data sets, and the response of each group of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import InputError, check_count, listing, suggestion
from torchbayes.fit import Fit
from torchbayes.fit.fit import NewLevels
from torchbayes.formula.design import Floats, Integers, Response
from torchbayes.formula.factors import factorize
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.program import Draws

_BATCH_SIZE = 10_000_000
MAX_GROUPS = 48


@dataclass(frozen=True, eq=False)
class Panel:
    """Some of the rows. `response.values` is None where none of them was observed."""

    title: str
    rows: Integers
    response: Response


def split_rows(fit: Fit, newdata: pd.DataFrame | None, group: Any, new_levels: NewLevels) -> list[Panel]:
    """One panel for each group. Where a group has a response at all, only the rows that have one are kept."""
    known, response = _response(fit, newdata, new_levels)
    codes, titles = _groups(fit, newdata, group, len(known))
    place, found = np.cumsum(known) - 1, []
    for code, title in enumerate(titles):
        if len(rows := np.flatnonzero((codes == code) & known)):
            found.append(Panel(title, rows, response.take(place[rows])))
        else:
            found.append(Panel(title, np.flatnonzero(codes == code), Response(response.name, None, response.levels)))
    return found


def replicates(
    fit: Fit, newdata: pd.DataFrame | None, num_rows: int, draws: int, new_levels: NewLevels, seed: int | None
) -> Iterator[Floats]:
    """Predictive draws as (draw, row), a few draws at a time, since a statistic needs all rows at once."""
    check_count("draws", draws)
    if draws > fit.num_draws:
        raise InputError(f"draws={draws} is more than the {fit.num_draws:,} that the fit has. Ask for fewer.")
    posterior = fit.posterior
    batches = np.array_split(np.arange(draws) * fit.num_draws // draws, min(draws, 1 + draws * num_rows // _BATCH_SIZE))
    for batch, own_seed in zip(batches, seed_sequence(seed).generate_state(len(batches)), strict=True):
        places = np.divmod(batch, posterior.values.shape[1])
        values, *effects = (each[places][None] for each in (posterior.values, *posterior.effects))
        part = replace(fit, posterior=Draws(posterior.names, values, tuple(effects)))
        yield part.predict(newdata, summary=False, new_levels=new_levels, seed=int(own_seed))


def _response(fit: Fit, newdata: pd.DataFrame | None, new_levels: NewLevels) -> tuple[np.ndarray, Response]:
    """Which rows have a response, and the response of those."""
    if newdata is None:
        if fit.observed is None:
            raise InputError("The Pyro model has no observations in a `pyro.plate`. Add one, and fit again.")
        response = fit.program.design.response if fit.is_regression else Response("observations", fit.observed)
        return np.ones(len(fit.observed), bool), response
    encoder = fit.program.encoder
    unobserved = encoder.encode(newdata, new_levels=new_levels).response
    columns = [name for name in encoder.formula.response.observed_columns if name in encoder.data]
    # Any other missing column, such as the weights of a response that is there, is for the encoder to name.
    known = newdata[columns[0]].notna().to_numpy() if columns[0] in newdata else np.zeros(len(newdata), bool)
    if not known.any():
        return known, unobserved
    design = encoder.encode(newdata[known], response=True, new_levels=new_levels)
    fit.program.family.check_response(design.response, design.row_labels)
    return known, design.response


def _groups(fit: Fit, newdata: pd.DataFrame | None, group: Any, num_rows: int) -> tuple[Integers, list[str]]:
    if group is None:
        return np.zeros(num_rows, np.intp), [""]
    if isinstance(group, str):
        data = fit.program.encoder.data if newdata is None else newdata
        if group not in data:
            names = list(map(str, data.columns))
            advice = " A fit keeps only the columns of its formula: pass newdata=data." * (newdata is None)
            raise InputError(
                f"There is no column {group!r} to group by.{suggestion(group, names)} "
                f"The columns are {listing(names, 12)}.{advice}"
            )
        group = data[group]
    values = pd.Series(group)
    if len(values) != num_rows or values.isna().any():
        raise InputError(f"group must be a column's name, or a value for each of the {num_rows:,} rows, none missing.")
    factor = factorize(values)
    if len(factor.levels) > MAX_GROUPS:
        raise InputError(
            f"group has {len(factor.levels):,} values, and at most {MAX_GROUPS} panels fit a figure. "
            "Bin it with pandas.qcut, or pass some of the rows as newdata."
        )
    prefix = "" if values.name is None else f"{values.name} = "
    return factor.codes, [prefix + level for level in factor.levels]
