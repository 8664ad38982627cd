"""What the fitted rows say: how often each counts, and what kind of column a predictor is."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import DataError
from torchbayes.formula import Encoder, Floats, Integers
from torchbayes.formula.design import Design
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.prediction import Pieces
from torchbayes.results.summary import chunks
from torchbayes.results.work import in_order

Result = TypeVar("Result")


def all_pieces(fit: Fit, design: Design, seed: int | None = 0) -> Pieces:
    """These rows under every draw."""
    return Pieces(fit.program, fit.posterior, design, chosen=np.arange(fit.num_draws), seed=seed_sequence(seed))


def map_log_likelihoods(fit: Fit, function: Callable[[slice, Floats], Result], label: str | None) -> Iterator[Result]:
    """`function` gets a few rows at a time, and their unweighted log-likelihoods as (row, draw)."""
    if fit.is_regression:
        pieces = all_pieces(fit, fit.program.design.with_weights(None))
        return pieces.map(lambda each: function(each.rows, np.ascontiguousarray(each.log_likelihood().T)), label)
    (whole,) = fit.log_lik_chunks()
    return in_order(
        lambda rows: function(rows, whole[:, rows].T.copy()), list(chunks(whole.shape[1], len(whole))), label
    )


def counted_rows(encoder: Encoder) -> tuple[pd.DataFrame, Floats]:
    """The data and how many times each row counts. A row of weight 0 was never observed, and is left out."""
    weights = row_weights(encoder.design.response)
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
