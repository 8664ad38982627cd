"""A regression's draws applied to rows, a few rows at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from torchbayes.formula.design import Design, GroupTerm
from torchbayes.model import Draws, Program
from torchbayes.model.equations import Equations
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import pad
from torchbayes.results.summary import chunks
from torchbayes.terms import ByThreshold


class Piece(NamedTuple):
    """Some rows under every chosen draw. Tensors are (draw, row)."""

    equations: Equations
    values: dict[str, Tensor]
    etas: dict[str, Tensor]
    num_draws: int

    @property
    def response(self) -> TorchDistribution:
        return self.equations.response(self.values, self.etas).expand(self._shape)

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


def pieces(
    program: Program, posterior: Draws, design: Design, *, chosen: Integers, seed: np.random.SeedSequence
) -> Iterator[Piece]:
    """`chosen` numbers the draws, with the chains end to end. `seed` is for the effects of new levels.

    The design may lack some of the program's group terms.
    """
    terms_fitted = [(each.parameter, term.group) for each in program.design.predictors for term in each.groups]
    chains, draws = np.divmod(chosen, posterior.values.shape[1])
    values = {name: value[:, None] for name, value in program.site_values(posterior.values[chains, draws]).items()}

    def effects_of(number: int, term: GroupTerm, levels: Integers) -> Tensor:
        known = levels[levels < len(term.levels)]
        effects = torch.from_numpy(posterior.effects[number][:, :, known][chains, draws])
        if len(known) == len(levels):
            return effects
        # Each new level has its own stream, so its rows share a draw whichever pieces they fall in.
        streams = (np.random.default_rng([*seed.generate_state(2), number, level]) for level in levels[len(known) :])
        group = program.sites.groups[number]
        noise = np.concatenate([group.draw_standard(each, values, (len(chosen), 1)) for each in streams], axis=1)
        scale = group.scale_factor(values)[:, 0]
        return torch.cat([effects, torch.from_numpy(noise) @ scale.mT], dim=1)

    for rows in chunks(design.num_rows, len(chosen) * max(1, len(design.response.levels))):
        part, predictors = design.take(rows), []
        effects = {}
        for predictor in part.predictors:
            terms = []
            for term in predictor.groups:
                levels, compact = term.compacted()
                number = terms_fitted.index((predictor.parameter, term.group))
                effects[program.sites.groups[number].effects_site] = effects_of(number, term, levels)
                terms.append(compact)
            predictors.append(replace(predictor, groups=tuple(terms)))
        equations = program.equations(replace(part, predictors=tuple(predictors)))
        yield Piece(equations, values, equations.linear_predictors(values | effects), len(chosen))


def simulate(
    program: Program, posterior: Draws, design: Design, *, chosen: Integers, seed: np.random.SeedSequence
) -> Iterator[Floats]:
    """Responses as (draw, some rows), coded as the design's response is."""
    for_levels, for_response = seed.spawn(2)
    rng = np.random.default_rng(for_response)
    return (piece.response.draw(rng) for piece in pieces(program, posterior, design, chosen=chosen, seed=for_levels))


def join(parts: Iterator[Floats], num_rows: int) -> Floats:
    """Put (draw, row, ...) pieces side by side, without holding them all twice."""
    first = next(parts)
    whole = np.empty((len(first), num_rows, *first.shape[2:]))
    start = first.shape[1]
    whole[:, :start] = first
    for part in parts:
        whole[:, start : start + part.shape[1]] = part
        start += part.shape[1]
    return whole
