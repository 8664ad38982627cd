"""New responses for a model's rows, under one draw of its parameters.

Whatever a response reads is drawn before it: the measurements under `me()`, the responses that are its predictors,
and the earlier rows of its series.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, InputError, listing
from torchbayes.formula.design import Design
from torchbayes.formula.functions import columns_in
from torchbayes.formula.latent import MEASUREMENTS
from torchbayes.formula.syntax import Name, Node
from torchbayes.model import Draws, Program
from torchbayes.model.true_values import NoiseFree
from torchbayes.numerics.arrays import Floats
from torchbayes.results.prediction import Pieces, join

Columns = dict[str, Any]
# From a response's part of the model, and its drawn values in its own rows, to the table's columns in those rows.
Writer = Callable[[Program, Floats], Columns]


def fresh_responses(
    program: Program, draw: Draws, design: Design, for_levels: np.random.SeedSequence, for_noise: np.random.SeedSequence
) -> list[Floats]:
    """By response, in every row, with NaN outside a subset. No series reads the responses that it had."""
    unknown = (
        each if each.series is None else replace(each, past=np.full(design.num_rows, np.nan))
        for each in design.responses
    )
    design = replace(design, responses=tuple(unknown))
    wide = [each.label for each in program.sites.likelihoods if each.family.has_columns]
    if wide and program.is_joint:
        raise InputError(f"{wide[0]!r} has several columns, and cannot be simulated beside other responses.")
    pieces = Pieces(program, draw, design, chosen=np.arange(1), seed=for_levels)
    (drawn,) = join(pieces.map(lambda piece: piece.draw(for_noise)), design.num_rows)
    return list(drawn.T) if program.is_joint else [drawn]


def in_turn(program: Program) -> Iterator[tuple[int, ...]]:
    """The numbers of the responses, a few at a time, each after those that it reads."""
    parts = program.encoder.formula.parts

    def reads(number: int) -> set[str]:
        own = parts[number].own_predictors
        names = {name for each in own for name in (*each.population_columns, *each.slope_columns, *each.group_columns)}
        latents = (latent for each in own for latent in each.latents)
        return names.union(parts[number].response.predictor_columns, *(columns_in(each.value) for each in latents))

    numbers = range(len(parts))
    sorter = TopologicalSorter(
        {k: [j for j in numbers if j != k and reads(k).intersection(parts[j].response.value_columns)] for k in numbers}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        names = listing([program.response_names[k] for k in error.args[1][1:]])
        raise InputError(f"{names} predict each other, so none can be simulated first. Remove one path.") from None
    while sorter.is_active():
        yield (ready := sorter.get_ready())
        sorter.done(*ready)


def simulated_columns(program: Program, draw: Draws, write: Writer, seed: np.random.SeedSequence) -> Columns:
    """The columns that change, in the fitted rows. A response that was missing under `mi()` is missing again."""
    for_levels, for_noise, for_measurements = seed.spawn(3)
    encoder, parts = program.encoder, program.parts
    columns, masked = _measurements(program, draw, np.random.default_rng(for_measurements)), {}
    for turn, numbers in enumerate(in_turn(program)):
        design = encoder.encode(encoder.data.assign(**columns), as_measured=True) if columns else program.design
        # Correlated residuals must come from one stream. Other families use theirs unevenly, and so need new ones.
        noise = for_noise if program.sites.rescor or not turn else for_noise.spawn(1)[0]
        drawn = fresh_responses(program, draw, design, for_levels, noise)
        for number in numbers:
            response = program.design.responses[number]
            rows = (
                np.arange(design.num_rows) if response.is_outside is None else np.flatnonzero(response.is_outside == 0)
            )
            if not np.isfinite(own := drawn[number][rows]).all():
                raise InputError("At these values some responses are undefined or infinite. Choose less extreme ones.")
            for name, values in write(parts[number], own).items():
                column = pd.Series(values, rows).reindex(range(design.num_rows))
                columns[name] = column.array
                if response.is_missing is not None:
                    masked[name] = column.mask(response.is_missing == 1).array
    return columns | masked


def column_name(node: Node) -> str:
    if not isinstance(node, Name):
        raise DataError(f"simulate cannot write {node.text!r} back to the data. Make a column of it, and name that.")
    return node.name


def _measurements(program: Program, draw: Draws, rng: np.random.Generator) -> Columns:
    """True values plus their errors. The responses are then drawn given these, as for any new rows."""
    values, columns = program.site_values(draw.values[0, 0]), {}
    by_label = {rows.label: rows for rows in program.design.predictors}
    for term in (term for term in program.sites.terms if isinstance(term, NoiseFree)):
        standard = rng.standard_normal((2, len(term.latents), program.design.num_rows))
        true = values[term.correlation.name].numpy() @ standard[0] if term.correlation else standard[0]
        for latent, mean, sd, own, error in zip(term.latents, term.means, term.sds, true, standard[1], strict=True):
            rows = by_label[latent.label]
            units = np.arange(len(own)) if latent.by is None else rows.groups[0].index
            noise = np.sqrt(rows.special(MEASUREMENTS).matrix[:, 1]) * error[units]
            columns[column_name(latent.value)] = float(values[mean.name]) + float(values[sd.name]) * own[units] + noise
    return columns
