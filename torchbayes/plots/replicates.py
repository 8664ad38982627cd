"""What a predictive check compares: predicted data sets, and the response of each group of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.by_row import column_by_row, values_by_row
from torchbayes.analysis.fitted_rows import whole_weights
from torchbayes.errors import InputError, check_count
from torchbayes.formula.design import Design, Response
from torchbayes.formula.factors import factorize
from torchbayes.formula.tables import Table, as_table
from torchbayes.model import Draws
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.categories import is_choice_and_time, signed_times, with_signed_times
from torchbayes.results.group_choice import NewLevels
from torchbayes.results.pooled import check_can_predict, check_has_rows
from torchbayes.results.prediction import join, simulate
from torchbayes.results.work import with_progress

_BATCH_SIZE = 10_000_000
MAX_GROUPS = 48
# A table that counts more rows than this is simulated with this many.
MAX_REPEATS = 1_000_000


@dataclass(frozen=True, eq=False)
class Panel:
    """Some of the rows. `response.values` is None where none of them was observed.

    `response.weights` is None unless some rows stand for more or less than one observation.
    """

    title: str
    rows: Integers
    response: Response


@dataclass(frozen=True, eq=False)
class Check:
    """The rows of a check, with a row of weight w repeated w times, so that each repeat gets a draw of its own.

    A series can be neither cut nor repeated. It is drawn whole, and its rows keep their weights.
    """

    fit: Fit
    design: Design | None  # None for a Pyro model.
    sources: Integers  # The row of the design that each is.
    is_signed: bool  # Whether the sign of a response time shows the choice.
    panels: list[Panel]
    num_counted: float  # The sum of the weights.

    @property
    def num_rows(self) -> int:
        return len(self.sources)

    def replicates(self, draws: int, seed: int | None) -> Iterator[Floats]:
        """Predictive draws as (draw, row), a few draws at a time, since a statistic needs all rows at once.

        They are coded as the panels' responses are. A response of several columns has a row for each cell.
        """
        fit, posterior = self.fit, self.fit.posterior
        check_count("draws", draws)
        if draws > fit.num_draws:
            raise InputError(f"draws={draws} is more than the {fit.num_draws:,} that the fit has. Ask for fewer.")
        count = min(draws, 1 + draws * self.num_rows // _BATCH_SIZE)
        batches = np.array_split(np.arange(draws) * fit.num_draws // draws, count)
        seeds = seed_sequence(seed).generate_state(count).tolist()
        for batch, own_seed in with_progress(zip(batches, seeds, strict=True), "Predictive check", count):
            places = np.divmod(batch, posterior.values.shape[1])
            values, *effects = (each[places][None] for each in (posterior.values, *posterior.effects))
            thinned = Draws(posterior.names, values, tuple(effects))
            if self.design is None:
                yield replace(fit, posterior=thinned).predict(summary=False, seed=own_seed)
            else:
                chosen = np.arange(len(batch))
                program = with_signed_times(fit.program) if self.is_signed else fit.program
                has_series = self.design.response.series is not None
                design = self.design if has_series else self.design.take(self.sources)
                parts = simulate(program, thinned, design, chosen=chosen, seed=seed_sequence(own_seed))
                yield join(parts, design.num_rows)[:, self.sources if has_series else slice(None)].reshape(
                    len(batch), -1
                )


def prepare_check(
    fit: Fit, newdata: Table | None, group: Any, new_levels: NewLevels, *, by_choice: bool, by_column: bool
) -> Check:
    """One panel for each group. Where a group has a response at all, only the rows that have one are kept.

    With `by_choice`, a response time is negative where the lower boundary was chosen. With `by_column`, each
    column of a response that has several gets panels of its own.
    """
    newdata = None if newdata is None else as_table(newdata, "newdata")
    design, known, response = _rows(fit, newdata, new_levels)
    if is_signed := by_choice and fit.is_regression and is_choice_and_time(fit.program):
        times = None if response.values is None else signed_times(response)
        response = replace(response, name=f"{response.name}, negative at the lower boundary", values=times)
    place, weights = np.cumsum(known) - 1, np.ones(len(known))
    weights[known] = 1 if response.weights is None else response.weights
    if not weights.any():
        raise InputError("Every row has a weight of 0, so there is nothing to check. Pass rows that were observed.")
    source, shares = repeats(weights)
    if response.series is not None and (weights != 1).any():
        source, shares = np.flatnonzero(weights), weights[weights > 0]
    codes, titles = _groups(fit, newdata, group, design, weights > 0)
    codes, known, found = codes[source], known[source], []
    for code, title in enumerate(titles):
        if len(rows := np.flatnonzero((codes == code) & known)):
            own = replace(response.take(place[source[rows]]), weights=None if shares is None else shares[rows])
            found.append(Panel(title, rows, own))
        else:
            found.append(Panel(title, np.flatnonzero(codes == code), Response(response.name, None, response.levels)))
    if by_column and fit.is_regression and fit.program.family.has_columns:
        found = [each for panel in found for each in _by_column(panel)]
    return Check(fit, design, source, is_signed, found, weights.sum())


def own_column(option: str, given: Any, fit: Fit, newdata: pd.DataFrame | None = None) -> pd.Series:
    """As `column_by_row`. For one response of several, it may be any column that the whole model has."""
    encoder = fit.program.encoder
    if fit.whole and newdata is None and isinstance(given, str):
        whole = fit.whole.program
        outside = whole.design.of_response(fit.program.design.response.label).response.is_outside
        if given not in encoder.data and given in whole.encoder.data:
            given = whole.encoder.data[given][slice(None) if outside is None else outside == 0]
    return column_by_row(option, given, encoder, newdata)


def _by_column(panel: Panel) -> Iterator[Panel]:
    response = panel.response
    for number, name in enumerate(response.levels):
        values = None if response.values is None else response.values[:, number]
        own = replace(response, name=name, values=values, levels=())
        yield Panel(panel.title, panel.rows * len(response.levels) + number, own)


def repeats(weights: Floats) -> tuple[Integers, Floats | None]:
    """The row that each repeat is of, and the weight that it carries; None where each carries 1.

    >>> repeats(np.array([2.0, 0, 1])), repeats(np.array([1.5, 1]))
    ((array([0, 0, 2]), None), (array([0, 0, 1]), array([0.75, 0.75, 1.  ])))
    """
    if (whole := whole_weights(weights)) is not None:
        weights = whole.astype(float)
    counts = np.ceil(weights * min(1, MAX_REPEATS / weights.sum())).astype(np.intp)
    source = np.repeat(np.arange(len(weights)), counts)
    return source, None if (counts == weights).all() else weights[source] / counts[source]


def _rows(fit: Fit, newdata: pd.DataFrame | None, new_levels: NewLevels) -> tuple[Design | None, np.ndarray, Response]:
    """The design to predict for, which of its rows have a response, and the response of those."""
    if newdata is None and fit.is_regression:
        check_has_rows(fit, "Without newdata, pp_check", "Pass newdata")
        design = fit.program.design
        return design, np.ones(design.num_rows, bool), design.response
    if newdata is None:
        if fit.observed is None:
            raise InputError("The Pyro model has no observations in a `pyro.plate`. Add one, and fit again.")
        return None, np.ones(len(fit.observed), bool), Response("observations", fit.observed)
    encoder, left = fit.program.encoder, fit.program.encoder.formula.response
    check_can_predict(fit)
    as_measured = all(name in newdata for name in encoder.measurement_columns)
    design = encoder.encode(newdata, new_levels=new_levels, as_measured=as_measured)
    if not design.is_estimable.all():
        raise InputError("Some new rows lie in a cell that the model has no coefficient for. Leave them out.")
    columns = [name for name in (*left.value_columns, *left.observed_columns) if name in encoder.data]
    # Any other missing column, such as the weights of a response that is there, is for the encoder to name.
    known = newdata[columns[0]].notna().to_numpy() if columns[0] in newdata else np.zeros(len(newdata), bool)
    if not known.any():
        return design, known, design.response
    observed = fit.program.family.checked(encoder.encode(newdata[known], response=True, new_levels=new_levels))
    return design, known, observed.response


def _groups(
    fit: Fit, newdata: pd.DataFrame | None, group: Any, design: Design | None, is_counted: np.ndarray
) -> tuple[Integers, list[str]]:
    """The panel of each row that counts, and the panels' titles."""
    codes = np.zeros(len(is_counted), np.intp)
    if group is None:
        return codes, [""]
    if design is None and not isinstance(group, str):
        values = values_by_row("group", group, pd.RangeIndex(len(codes)), has_labels=False)
    else:
        values = own_column("group", group, fit, newdata)
    factor = factorize(values[is_counted])
    if len(factor.levels) > MAX_GROUPS:
        raise InputError(
            f"group has {len(factor.levels):,} values, and at most {MAX_GROUPS} panels fit a figure. "
            "Bin it with pandas.qcut, or pass some of the rows as newdata."
        )
    codes[is_counted] = factor.codes
    prefix = "" if values.name is None else f"{values.name} = "
    return codes, [prefix + level for level in factor.levels]
