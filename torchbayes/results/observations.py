"""What it means to leave a row out of a regression, and to score it.

A row is left out with all its responses. Its score is their joint density or, for the part of a fit that concerns
one response, the density of that one alone. The latter can be compared with a model that has only that response.
"""

from dataclasses import replace

import numpy as np

from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import InputError
from torchbayes.families.real import Gaussian
from torchbayes.formula.design import Design
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results.piece import Piece


class Observations:
    """Arrays are by row of the whole model.

    Attributes:
        program: The whole model.
        number: Of the response that is scored; None for all.
        weights: How often each row counts; None for once. Where its responses have unlike weights, those stay in its
            likelihood, and it counts once.
        scored_weights: The same, with 0 where the scored response is absent.
        own_rows: The rows of that response's subset.
    """

    def __init__(self, program: Program) -> None:
        whole = self.program = program.whole or program
        self.number = None if whole is program else whole.sites.likelihoods.index(program.sites.likelihood)
        self.weights, self._shares = _common_weights(whole.design)
        self.scored_weights, self.own_rows = self.weights, np.arange(whole.design.num_rows)
        if self.number is None:
            return
        response, shares = whole.design.responses[self.number], self._shares[self.number]
        if not np.isin(shares, (0, 1)).all():
            raise InputError(
                f"The responses have unlike weights(), so one observation of {response.name!r} cannot be left out with "
                "its row. Leave out response=, or give them the same weights."
            )
        self.scored_weights = None if response.weights is None else shares * self.counts
        if response.is_outside is not None:
            self.own_rows = np.flatnonzero(response.is_outside == 0)

    @property
    def counts(self) -> Floats:
        return np.ones(self.program.design.num_rows) if self.weights is None else self.weights

    @property
    def has_series(self) -> bool:
        return any(likelihood.series for likelihood in self.program.sites.likelihoods)

    def design(self, weights: Floats | None = None) -> Design:
        """With these weights on the rows, and by default one observation of each."""
        design = self.program.design
        own = (
            None if weights is None and (shares == 1).all() else shares * (1.0 if weights is None else weights)
            for shares in self._shares
        )
        pairs = zip(design.responses, own, strict=True)
        return replace(design, responses=tuple(replace(response, weights=each) for response, each in pairs))

    def log_likelihoods(self, piece: Piece) -> tuple[Floats, Floats]:
        """Of the whole row, and of what is scored, as (row, draw). They are one array if all is scored."""
        whole = np.ascontiguousarray(piece.log_likelihood().T)
        return whole, whole if self.number is None else np.ascontiguousarray(piece.log_likelihood(self.number).T)

    def check_can_be_left_out(self, purpose: str) -> None:
        """A row of a series must be taken given all its others, which has a closed form only for normal ones."""
        for likelihood, formula in zip(self.program.sites.likelihoods, self.program.encoder.formula.parts, strict=True):
            if not likelihood.series or (type(likelihood.family) is Gaussian and formula.response.weights is None):
                continue
            cause = "weights()" if formula.response.weights else f"the {likelihood.family.name} family"
            raise InputError(
                f"{purpose} cannot leave one row out of {likelihood.series.formula.text} under {cause}. Use kfold, "
                "which holds out whole series."
            )


def _common_weights(design: Design) -> tuple[Floats | None, Floats]:
    """By row; and as (response, row), what is left of each response's own."""
    if len(design.responses) == 1:
        return design.response.weights, np.ones((1, design.num_rows))
    own = np.stack([row_weights(response) for response in design.responses])
    largest = own.max(axis=0)
    if not ((own == 0) | (own == largest)).all():
        return None, own
    return None if (largest == 1).all() else largest, (own > 0).astype(float)
