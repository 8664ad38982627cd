"""A regression's draws applied to rows, a few rows at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar, get_args

import numpy as np

from torchbayes.errors import InputError, check_choice
from torchbayes.families import Mixture
from torchbayes.formula.design import Design
from torchbayes.model import Draws, Program
from torchbayes.model.dependence import Located
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.results.linear_predictors import LinearPredictors
from torchbayes.results.piece import Piece, Scale
from torchbayes.results.summary import chunks
from torchbayes.results.whole_series import WholeSeries
from torchbayes.results.work import in_order

__all__ = ["Piece", "Pieces", "Scale", "check_scale", "join", "pieces", "simulate"]

Result = TypeVar("Result")

# From this many pairs of a draw and a row, a formula repays the second or so that it takes to compile, once.
WORTH_COMPILING = 10_000_000


def check_scale(program: Program, scale: Scale, parameter: str) -> None:
    check_choice("scale", scale, get_args(Scale))
    latents = [rows.parameter for rows in program.design.predictors if rows.is_latent]
    for likelihood in program.sites.likelihoods if parameter not in latents else ():
        own = (rows.role for rows in program.design.predictors if rows.owner == likelihood.label)
        shares = likelihood.family.share_names if isinstance(likelihood.family, Mixture) else ()
        check_choice("parameter", parameter, list(dict.fromkeys(["mu", *own, *likelihood.named, *shares, *latents])))
        has_axis = likelihood.family.has_categories or (likelihood.family.has_several_means and scale != "response")
        if program.is_joint and parameter == "mu" and has_axis:
            raise InputError(
                f"{likelihood.label!r} has a value for each category or component, so it cannot stand beside the other "
                "responses. Pass response=."
            )
        if scale == "linear" and parameter in shares and parameter not in likelihood.named:
            raise InputError(f"{parameter!r} has no formula, and so no linear predictor. Use scale='parameter'.")


class Pieces:
    """`chosen` numbers the draws, with the chains end to end. `seed` is for the effects of new levels.

    The design may lack some of the program's group terms. `effort` is how many times dearer than a mean the formula
    is that will be asked for. For `given_all`, see `Piece`.
    """

    def __init__(
        self,
        program: Program,
        posterior: Draws,
        design: Design,
        *,
        chosen: Integers,
        seed: np.random.SeedSequence,
        effort: int = 1,
        given_all: bool = False,
    ) -> None:
        self.program, self.design, self.num_draws = program, design, len(chosen)
        self._predictors = LinearPredictors(program, posterior, design, chosen, seed)
        self._is_compiled = effort * design.num_rows * len(chosen) >= WORTH_COMPILING
        self._seed, self._given_all, self._alone = seed, given_all, design.without_series()
        self._series = {
            number: WholeSeries(likelihood.series, response, self._predictors.values, partial(self._located, number))
            for number, (likelihood, response) in enumerate(
                zip(program.sites.likelihoods, design.responses, strict=True)
            )
            if likelihood.series and response.series is not None
        }

    def map(self, function: Callable[[Piece], Result], label: str | None = None) -> Iterator[Result]:
        """The results in order, from several threads. With a label, slow work shows a bar."""
        return in_order(lambda rows: function(self._piece(rows)), self._slices(), label)

    def __iter__(self) -> Iterator[Piece]:
        return map(self._piece, self._slices())

    def _slices(self) -> list[slice]:
        # A piece's predictors and its result should both stay in the processor's cache.
        cost = 2 * self.num_draws * sum(max(1, len(each.levels)) for each in self.design.responses)
        return list(chunks(self.design.num_rows, cost))

    def _piece(self, rows: slice) -> Piece:
        part, predictors = self._alone.take(rows), self._predictors
        equations = self.program.equations(part.without_groups())
        return Piece(
            *(equations, predictors.values, predictors.of(part), self.num_draws, rows, self._is_compiled),
            *(self._seed, self._series, self._given_all),
        )

    def _located(self, number: int) -> Iterator[Located]:
        return (piece.located(number) for piece in self)


def pieces(
    program: Program, posterior: Draws, design: Design, *, chosen: Integers, seed: np.random.SeedSequence
) -> Iterator[Piece]:
    """One after another."""
    return iter(Pieces(program, posterior, design, chosen=chosen, seed=seed))


def simulate(
    program: Program,
    posterior: Draws,
    design: Design,
    *,
    chosen: Integers,
    seed: np.random.SeedSequence,
    then: Callable[[Piece, Floats], Floats] = lambda piece, drawn: drawn,
    label: str | None = None,
) -> Iterator[Floats]:
    """Responses as (draw, some rows), coded as the design's response is. Each part is passed through `then`."""
    for_levels, for_response = seed.spawn(2)
    parts = Pieces(program, posterior, design, chosen=chosen, seed=for_levels)
    return parts.map(lambda piece: then(piece, piece.draw(for_response)), label)


def join(parts: Iterator[Floats], num_rows: int) -> Floats:
    """Put (draw, row, ...) pieces side by side, without holding them all twice. Like them, it is stored row by row."""
    first = next(parts)
    whole = np.empty((num_rows, len(first), *first.shape[2:])).swapaxes(0, 1)
    start = first.shape[1]
    whole[:, :start] = first
    for part in parts:
        whole[:, start : start + part.shape[1]] = part
        start += part.shape[1]
    return whole
