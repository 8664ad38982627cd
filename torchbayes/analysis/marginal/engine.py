"""Weighted sums of what a fit expects of some rows. Every marginal quantity, contrast and conditional effect is one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchbayes.analysis.checks import check_fit
from torchbayes.errors import check_choice
from torchbayes.families import Mixture
from torchbayes.formula.design import Design
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit
from torchbayes.results.categories import categories_of
from torchbayes.results.group_choice import (
    Groups,
    NewLevels,
    chosen_factors,
    columns_read,
    encode_with_factors,
    grouping_factors,
)
from torchbayes.results.pooled import check_can_predict
from torchbayes.results.prediction import Piece, Pieces, Scale, check_scale


@dataclass(frozen=True, eq=False)
class Expectation:
    """What is asked of each row: `fit.fitted` with these options. New levels get the same effects in every call."""

    fit: Fit
    kept: list[str]  # The grouping factors whose effects enter.
    scale: Scale
    parameter: str
    new_levels: NewLevels
    seed: np.random.SeedSequence
    chosen: Integers  # The draws.
    per_trial: bool  # Whether an expected count is divided by the row's trials.

    @classmethod
    def of(
        cls,
        fit: Fit,
        *,
        groups: Groups,
        scale: Scale = "response",
        parameter: str = "mu",
        new_levels: NewLevels = "error",
        seed: int | None = None,
        per_trial: bool = False,
        response: str | None = None,
    ) -> "Expectation":
        check_fit("The first argument", fit)
        fit = fit.of_response(response)
        trials = fit.program.design.response.trials
        check_can_predict(fit)
        check_scale(fit.program, scale, parameter)
        check_choice("new_levels", new_levels, ("error", "sample"))
        kept = chosen_factors(groups, grouping_factors(fit.program.design))
        is_count = scale == "response" and parameter == "mu" and trials is not None
        return cls(
            fit,
            kept,
            scale,
            parameter,
            new_levels,
            seed_sequence(seed),
            np.arange(fit.num_draws),
            per_trial and is_count,
        )

    @property
    def columns(self) -> list[str]:
        """Those that it depends on."""
        return columns_read(self.fit.program.encoder, self.kept)

    @property
    def categories(self) -> tuple[str, ...]:
        return categories_of(self.fit.program, self.scale)

    @property
    def category_kind(self) -> str:
        return "component" if isinstance(self.fit.program.family, Mixture) else "category"

    def design(self, rows: pd.DataFrame) -> Design:
        return encode_with_factors(
            self.fit.program.encoder, rows, self.kept, response=False, new_levels=self.new_levels
        )

    def of_rows(self, rows: pd.DataFrame) -> Floats:
        """(draw, row), and then category if the fit has them."""
        return self.sums(rows, sparse.eye_array(len(rows)))

    def sums(self, rows: pd.DataFrame, weights: Any) -> Floats:
        """Σ weights[cell, row] · expected[row], as (draw, cell, ...). `weights` is a sparse or a dense matrix.

        Equal rows are worked out once, and only a few rows' draws are held at a time.
        """
        design, (cells, numbers, values) = self.design(rows), sparse.find(weights)
        _, first, kinds = np.unique(_kinds(rows, self.columns)[numbers], return_index=True, return_inverse=True)
        design, shape = design.take(numbers[first]), (np.shape(weights)[0], len(first))
        if self.per_trial:
            values = values / np.maximum(design.response.known, 1)[kinds]
        merged = sparse.csc_array((values, (cells, kinds)), shape)
        # BLAS is quicker, where no zero in the matrix could meet an infinite draw.
        is_dense = merged.nnz == shape[0] * shape[1]
        merged = merged.toarray() if is_dense else merged

        def add_up(piece: Piece) -> tuple[Integers, Floats]:
            expected = piece.expected(self.scale, self.parameter).swapaxes(0, 1)
            if is_dense:
                used, own = np.arange(shape[0]), merged[:, piece.rows]
            else:
                own = merged[:, piece.rows].tocsr()
                own = own[used := np.flatnonzero(np.diff(own.indptr))]
            return used, (own @ expected.reshape(len(expected), -1)).reshape(-1, *expected.shape[1:])

        total = np.zeros(0)
        pieces = Pieces(self.fit.program, self.fit.posterior, design, chosen=self.chosen, seed=self.seed)
        for used, part in pieces.map(add_up, "Averaging"):
            total = total if total.size else np.zeros((shape[0], *part.shape[1:]))
            total[used] += part
        return total.swapaxes(0, 1)

    def subject(self) -> str:
        """In words, such as "expected y"."""
        family, name = self.fit.program.family, self.fit.program.design.response.name
        if self.scale == "linear":
            return f"linear predictor of {name if self.parameter == 'mu' else self.parameter}"
        if self.parameter != "mu":
            return self.parameter
        if self.scale == "parameter":
            return f"inverse link of the linear predictor of {name}"
        if family.has_categories and not family.has_columns:
            return f"probability of each category of {name}"
        return f"expected {name}" + " per trial" * self.per_trial

    def groups_in_words(self, rows: pd.DataFrame | None = None) -> list[str]:
        """Whether it describes the observed groups, new ones among these rows, or a typical group."""
        predictors = self.design(rows).predictors if rows is not None and self.new_levels == "sample" else ()
        new = {
            term.group: int((term.used_levels >= len(term.levels)).sum())
            for predictor in predictors
            for term in predictor.groups
            if not term.is_latent
        }
        drawn = [f"{count:,} new level{'s' * (count > 1)} of {name}" for name, count in new.items() if count]
        left_out = [name for name in grouping_factors(self.fit.program.design) if name not in self.kept]
        clauses = [f"with the effects of {', '.join(self.kept)}"] * bool(self.kept)
        if drawn:
            clauses[0] += f", drawn from their fitted distribution for {' and '.join(drawn)}"
        elif self.kept and rows is not None:
            clauses[0] += " (the observed groups)"
        return clauses + [f"for a typical {', '.join(left_out)} (effects of 0)"] * bool(left_out)


def _kinds(rows: pd.DataFrame, columns: list[str]) -> Integers:
    """A number that equal rows share."""
    if not columns:
        return np.zeros(len(rows), np.intp)
    return (
        rows[columns]
        .reset_index(drop=True)
        .groupby(columns, observed=True, sort=False, dropna=False)
        .ngroup()
        .to_numpy()
    )
