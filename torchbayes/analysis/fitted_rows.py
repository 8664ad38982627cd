"""What the fitted rows say: how often each counts, and what kind of column a predictor is."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import DataError
from torchbayes.formula import Encoder, Floats, Integers
from torchbayes.formula.design import Design
from torchbayes.formula.functions import columns_in
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.observations import Observations
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.prediction import Pieces
from torchbayes.results.summary import chunks
from torchbayes.results.work import in_order

Result = TypeVar("Result")


def all_pieces(fit: Fit, design: Design, *, given_all: bool = False) -> Pieces:
    """These fitted rows under every draw."""
    chosen = np.arange(fit.num_draws)
    return Pieces(fit.program, fit.posterior, design, chosen=chosen, seed=seed_sequence(0), given_all=given_all)


def observations_of(fit: Fit, purpose: str) -> Observations | None:
    """Of a regression whose rows can be left out one by one. None for a Pyro model."""
    if not fit.is_regression:
        return None
    check_has_rows(fit, purpose)
    observations = Observations(fit.program)
    observations.check_can_be_left_out(purpose)
    return observations


def map_log_likelihoods(
    fit: Fit, function: Callable[[slice, Floats, Floats], Result], label: str | None
) -> Iterator[Result]:
    """`function` gets a few rows of the whole model at a time, and then what `Observations.log_likelihoods` gives."""
    if fit.is_regression:
        observations = Observations(fit.program)
        pieces = all_pieces(fit.whole or fit, observations.design(), given_all=True)
        return pieces.map(lambda each: function(each.rows, *observations.log_likelihoods(each)), label)
    (whole,) = fit.log_lik_chunks()
    return in_order(
        lambda rows: function(rows, *[whole[:, rows].T.copy()] * 2), list(chunks(whole.shape[1], len(whole))), label
    )


def row_counts(encoder: Encoder) -> Floats:
    """How many times each row counts in an average. One that only lacks its response, under `mi()`, still does."""
    response = encoder.design.response
    return np.ones(len(encoder.data)) if encoder.formula.response.weights is None else row_weights(response)


def has_all_predictors(encoder: Encoder, rows: pd.DataFrame) -> np.ndarray:
    """By row: whether it has every predictor in `mi()`."""
    names = [name for each in encoder.formula.latents for name in columns_in(each.value) if name in rows]
    return rows[names].notna().all(axis=1).to_numpy()


def counted_rows(encoder: Encoder) -> tuple[pd.DataFrame, Floats]:
    """The data and how many times each row counts, without the rows that have a weight of 0 or lack a predictor."""
    weights = row_counts(encoder) * has_all_predictors(encoder, encoder.data)
    return encoder.data[weights > 0], weights[weights > 0]


def whole_weights(weights: Floats) -> Integers | None:
    """The weights as counts, if they are. Counts that were worked out from shares are whole only to rounding."""
    is_whole = np.allclose(weights, weights.round(), rtol=1e-9, atol=0) and weights.sum() < 2**53
    return weights.round().astype(np.intp) if is_whole else None


def bootstrap_means(values: Floats, counts: Floats, size: int, seed: np.random.SeedSequence) -> Floats:
    """From (row, column) to (size, column): means under Dirichlet(counts) shares of the rows (Rubin 1981)."""
    slices = list(chunks(len(values), size))

    def part(job: tuple[slice, np.random.SeedSequence]) -> Floats:
        (rows, own), shape = job, (size, len(counts[job[0]]))
        rng = np.random.default_rng(own)
        gammas = (
            rng.standard_exponential(shape) if (counts[rows] == 1).all() else rng.standard_gamma(counts[rows], shape)
        )
        return gammas @ np.column_stack([np.ones(shape[1]), values[rows]])

    sums: Any = sum(in_order(part, list(zip(slices, seed.spawn(len(slices)), strict=True)), "Bootstrap"))
    return sums[:, 1:] / sums[:, :1]


def is_continuous(encoder: Encoder, column: str) -> bool:
    """Whether it is a number that takes more than two values, and could take those between them."""
    values = encoder.data[column]
    if values.dtype.kind not in "iuf" or values.nunique() <= 2:
        return False
    # Numbers that the formula makes categorical, as in `factor(period)`, have nothing between them.
    between = encoder.data.iloc[:1].assign(**{column: np.unique(values)[:2].mean()})
    try:
        encoder.encode(between, new_levels="sample")
    except DataError:
        return False
    return True
