"""The rows that a prediction is asked for. One that cannot be predicted keeps its place in the result, as NaN."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchbayes.errors import DataWarning, listing, warn
from torchbayes.formula import Design, Encoder, Integers
from torchbayes.formula.tables import Table, as_table, missing_in, select_columns
from torchbayes.results.group_choice import NewLevels, columns_read, encode_with_factors, with_factors


class Asked(NamedTuple):
    design: Design  # Of the rows that can be predicted. If none can, a fitted row stands in, to give the result's form.
    labels: pd.Index  # Of all the rows.
    places: Integers  # Of the design's rows among those.

    def in_place(self, result: Any) -> Any:
        """From a frame by row, or an array (draw, row, ...), of the design's rows to one of all the rows."""
        count = len(self.places)
        if count == len(self.labels):
            return result
        if isinstance(result, pd.DataFrame):
            return result.iloc[:count].set_axis(self.places).reindex(range(len(self.labels))).set_axis(self.labels)
        whole = np.full((len(result), len(self.labels), *result.shape[2:]), np.nan)
        whole[:, self.places] = result[:, :count]
        return whole


def fitted_rows(design: Design, kept: Collection[str]) -> Asked:
    return Asked(with_factors(design, kept), design.row_labels, np.arange(design.num_rows))


def new_rows(
    encoder: Encoder,
    newdata: Table,
    kept: Collection[str],
    *,
    response: bool,
    new_levels: NewLevels,
    as_measured: bool | None = None,
) -> Asked:
    """`kept` are the grouping factors whose effects enter. By default the rows are `as_measured` if they can be."""
    table, needed = as_table(newdata, "newdata"), columns_read(encoder, kept)
    if as_measured is None:
        as_measured = response or all(name in table for name in encoder.measurement_columns)
    needed += [*encoder.observed_columns * response, *encoder.measurement_columns * as_measured]
    needed = [name for name in needed if name not in encoder.optional_columns]
    is_missing, columns = missing_in(select_columns(table, needed), needed)
    if columns:
        warn(
            f"{is_missing.sum():,} of the {len(table):,} new rows have missing values in {listing(columns)} "
            f"({listing(table.index[is_missing])}), so their results are NaN.",
            DataWarning,
        )
    places = np.flatnonzero(~is_missing)
    if len(places):
        complete = table.iloc[places] if columns else table
        design = encode_with_factors(
            encoder, complete, kept, response=response, new_levels=new_levels, as_measured=as_measured
        )
        if not (is_estimable := design.is_estimable).all():
            design, places = design.take(np.flatnonzero(is_estimable)), places[is_estimable]
    if not len(places):
        design = with_factors(encoder.design.take(slice(1)), kept)
    return Asked(design, table.index, places)
