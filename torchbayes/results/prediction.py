"""A regression's draws applied to rows, a few rows at a time."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar, cast, get_args

import numpy as np
import torch
from torch import Tensor

from torchbayes.engines.native.formula_kernel import CompiledFormulas
from torchbayes.engines.native.quick_generator import QuickGenerator
from torchbayes.errors import check_choice
from torchbayes.families.distribution import FamilyDistribution
from torchbayes.families.intervals import Bounds
from torchbayes.families.row import Formulas
from torchbayes.formula.design import Design
from torchbayes.model import Draws, Program
from torchbayes.model.equations import Equations
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import pad
from torchbayes.results.linear_predictors import LinearPredictors
from torchbayes.results.summary import chunks, estimates
from torchbayes.results.tail_filter import quick_estimates
from torchbayes.results.work import in_order
from torchbayes.terms import ByThreshold

Scale = Literal["response", "parameter", "linear"]
Result = TypeVar("Result")

# From this many pairs of a draw and a row, a formula repays the second or so that it takes to compile, once.
WORTH_COMPILING = 10_000_000


def check_scale(program: Program, scale: Scale, parameter: str) -> None:
    check_choice("scale", scale, get_args(Scale))
    likelihood = program.sites.likelihood
    check_choice("parameter", parameter, list(dict.fromkeys(["mu", *likelihood.means, *likelihood.named])))


class Piece(NamedTuple):
    """Some rows under every chosen draw. Tensors are (draw, row)."""

    equations: Equations
    values: dict[str, Tensor]
    etas: dict[str, Tensor]
    num_draws: int
    rows: slice  # Of the whole design.
    is_compiled: bool

    @property
    def response(self) -> FamilyDistribution:
        response = cast(FamilyDistribution, self.equations.response(self.values, self.etas)).expand(self._shape)
        if self.is_compiled:
            response.family = cast(Formulas, CompiledFormulas(self.equations.family))
        return response

    def expected(self, scale: Scale = "response", parameter: str = "mu") -> Floats:
        """What `Fit.fitted` gives."""
        if scale == "linear":
            return self.linear(parameter).numpy()
        is_mean = scale == "response" and parameter == "mu"
        return (self.response.mean if is_mean else self.parameter(parameter)).numpy()

    def draw(self, seed: np.random.SeedSequence) -> Floats:
        """Responses, coded as the design's are. Each piece has a stream of its own, whichever thread takes it."""
        stream = np.random.PCG64(np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, self.rows.start)))
        rng = (QuickGenerator if self.is_compiled else np.random.Generator)(stream)
        # NumPy goes through its arguments in the order of their dimensions, which must be that of the memory.
        turned = self.response.expand(self._shape[::-1])
        turned.row = turned.row.map(_turned)
        turned.bounds = Bounds(*(None if each is None else _turned(each) for each in turned.bounds))
        return turned.draw(rng).swapaxes(0, 1)

    def estimates(self, values: Floats, prob: float) -> Floats:
        """From its (draw, row, ...) to (row, ..., 4), in the order of `ESTIMATES`."""
        return (quick_estimates if self.is_compiled else estimates)(np.moveaxis(values, 0, -1), prob)

    def linear(self, name: str) -> Tensor:
        """A parameter on the scale of its link. That of mu has a last axis where it differs by category."""
        sites, design = self.equations.sites, self.equations.design
        if name == "mu" and self.equations.family.has_several_means:
            return torch.stack([self.linear(each) for each in sites.likelihood.means], dim=-1)
        if name not in self.etas:
            return torch.from_numpy(self.equations.family.link_of(name).forward(self.parameter(name).numpy()))
        predictor, rows = next(
            pair for pair in zip(sites.predictors, design.predictors, strict=True) if pair[1].parameter == name
        )
        eta = predictor.population.as_reported(self.etas[name], self.values, rows).expand(self._shape)
        for term in predictor.others:
            if isinstance(term, ByThreshold):
                eta = eta[..., None] - eta.new_tensor(term.loadings(rows)) @ torch.cat(term.departures(self.values), -2)
        return eta

    def parameter(self, name: str) -> Tensor:
        """On its natural scale, whether it has a formula or not."""
        family, named = self.equations.family, self.equations.sites.likelihood.named
        if name in named:
            return named[name].value(self.values, self.etas).expand(self._shape)
        if not family.has_several_means:
            return family.link.mean(self.linear(name))
        # As in brms, one category's predictor has no inverse link of its own.
        return pad(self.linear(name), before=1).softmax(-1) if name == "mu" else self.linear(name)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_draws, self.equations.design.num_rows

    def log_likelihood(self) -> Tensor:
        """Times each row's weight, as in brms."""
        y, weights = cast(Tensor, self.equations.y), self.equations.weights
        result = self.response.log_prob(y)
        return result if weights is None else torch.where(weights > 0, result * weights, 0.0)


def _turned(value: Tensor) -> Tensor:
    return torch.atleast_2d(value).T


class Pieces:
    """`chosen` numbers the draws, with the chains end to end. `seed` is for the effects of new levels.

    The design may lack some of the program's group terms. `effort` is how many times dearer than a mean the formula
    is that will be asked for.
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
    ) -> None:
        self.program, self.design, self.num_draws = program, design, len(chosen)
        self._predictors = LinearPredictors(program, posterior, design, chosen, seed)
        self._is_compiled = effort * design.num_rows * len(chosen) >= WORTH_COMPILING

    def map(self, function: Callable[[Piece], Result], label: str | None = None) -> Iterator[Result]:
        """The results in order, from several threads. With a label, slow work shows a bar."""
        return in_order(lambda rows: function(self._piece(rows)), self._slices(), label)

    def __iter__(self) -> Iterator[Piece]:
        return map(self._piece, self._slices())

    def _slices(self) -> list[slice]:
        # A piece's predictors and its result should both stay in the processor's cache.
        cost = 2 * self.num_draws * max(1, len(self.design.response.levels))
        return list(chunks(self.design.num_rows, cost))

    def _piece(self, rows: slice) -> Piece:
        part, predictors = self.design.take(rows), self._predictors
        equations = self.program.equations(part.without_groups())
        return Piece(equations, predictors.values, predictors.of(part), self.num_draws, rows, self._is_compiled)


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
