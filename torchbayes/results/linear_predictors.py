"""The linear predictors of a few rows under many draws.

Tensors are (draw, row), as in the Pyro model, but are stored row by row. A level's effects are then one run of
memory, and so are the draws that a summary of a row reads.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbayes.formula.design import Design, GroupTerm, Predictor
from torchbayes.model import Draws, Program
from torchbayes.model.sites import LinearPredictor
from torchbayes.numerics.arrays import Integers
from torchbayes.results.summary import chunks
from torchbayes.terms import GroupEffects, LinearTerm
from torchbayes.terms.term import without_plate

# Up to this many numbers, a term's effects are laid out by level once. Beyond it, each piece fetches its own.
_MOST_LAID_OUT = 32_000_000


class _Effects(NamedTuple):
    table: Tensor  # (coefficient, level, draw), of some levels.
    rows: GroupTerm  # Whose index counts those levels.


class LinearPredictors:
    """`chosen` numbers the draws, with the chains end to end. `seed` is for the effects of new levels.

    The design may lack some of the program's group terms.
    """

    def __init__(
        self, program: Program, posterior: Draws, design: Design, chosen: Integers, seed: np.random.SeedSequence
    ) -> None:
        self._program, self._posterior, self._seed = program, posterior, seed.generate_state(2)
        self._chosen, parameters = chosen, posterior.values[np.divmod(chosen, posterior.values.shape[1])]
        self.values = {name: each[:, None] for name, each in program.site_values(parameters).items()}
        self._zero = torch.zeros((), dtype=torch.float64)
        self._products = {each.parameter: self._product(each, len(chosen)) for each in program.sites.predictors}
        fitted = [(each.parameter, term.group) for each in program.design.predictors for term in each.groups]
        self._numbers = {key: number for number, key in enumerate(fitted)}
        self._tables = {}
        for key, term in _group_terms(design).items():
            levels = term.used_levels
            if len(levels) * len(term.coefficients) * len(chosen) <= _MOST_LAID_OUT:
                self._tables[key] = levels, self._table(self._numbers[key], levels)
            else:
                _ = posterior.effects[self._numbers[key]]  # Deferred effects are drawn here, and not by each thread.

    def of(self, design: Design) -> dict[str, Tensor]:
        """By parameter, for some of the design's rows."""
        effects = {key: self._effects(key, term) for key, term in _group_terms(design).items()}
        sites, values = self._program.sites, dict(self.values)
        for key, each in effects.items():
            values[sites.groups[self._numbers[key]].effects_site] = each.table.permute(2, 1, 0)
        etas = {}
        for predictor, rows in zip(sites.predictors, design.predictors, strict=True):
            own = {term.group: effects[rows.parameter, term.group] for term in rows.groups}
            rows = replace(rows, groups=tuple(each.rows for each in own.values()))
            etas[rows.parameter] = self._sum(predictor, rows, own, values).T
        return etas

    def _product(self, predictor: LinearPredictor, num_draws: int) -> tuple[list[LinearTerm], Tensor]:
        """The terms that are just columns times weights, and those as (weight, draw), after a 1 for the offset."""
        terms = [term for term in predictor.linear_terms if type(term).on is LinearTerm.on]
        weights = (without_plate(term.weights(self.values), 1).expand(num_draws, -1).T for term in terms)
        return terms, torch.cat([self._zero.new_ones(1, num_draws), *weights]).contiguous()

    def _sum(
        self, predictor: LinearPredictor, rows: Predictor, effects: dict[str, _Effects], values: dict[str, Tensor]
    ) -> Tensor:
        """As (row, draw). Any term that is neither such a product nor plain group effects is run as it is defined."""
        (linear, weights), total, others = self._products[rows.parameter], None, []
        for term in predictor.terms:
            if type(term) is GroupEffects and term.group in effects and not effects[term.group].rows.others:
                table, own = effects[term.group]
                for effect, column in zip(table.numpy(), own.matrix.T, strict=True):
                    part = torch.from_numpy(effect[own.index])
                    if total is not None:
                        total.addcmul_(part, torch.tensor(column[:, None]))
                    else:
                        total = part if (column == 1).all() else part.mul_(torch.tensor(column[:, None]))
            elif term not in linear and (contribution := term.on(rows, self._zero)):
                others.append(contribution)
        columns = torch.from_numpy(np.column_stack([rows.offset, *(term.columns(rows) for term in linear)]))
        total = columns @ weights if total is None else total.addmm_(columns, weights)
        for contribution in others:
            total += torch.atleast_2d(contribution(values)).T
        return total

    def _effects(self, key: tuple[str, str], term: GroupTerm) -> _Effects:
        if key in self._tables:
            levels, table = self._tables[key]
        else:
            table = self._table(self._numbers[key], levels := term.used_levels)
        return _Effects(table, term.among(levels))

    def _table(self, number: int, levels: Integers) -> Tensor:
        """Levels are in rising order, so those that the fit never saw come last."""
        fitted = self._posterior.effects[number]
        known = levels[levels < fitted.shape[2]]
        table = np.empty((fitted.shape[3], len(levels), len(self._chosen)))
        for some in chunks(len(known), fitted[:, :, 0].size):
            by_level = fitted.transpose(3, 2, 0, 1)[:, known[some]].reshape(len(table), -1, fitted[..., 0, 0].size)
            table[:, some] = by_level.take(self._chosen, axis=-1)
        groups = self._program.sites.groups
        first = (self._program.whole or self._program).sites.groups.index((*groups[number].earlier, groups[number])[0])
        for place, level in enumerate(levels[len(known) :], start=len(known)):
            # Each new level has its own stream, so its rows share a draw whichever pieces they fall in.
            table[:, place] = groups[number].draw_new(np.random.default_rng([*self._seed, first, level]), self.values).T
        return torch.from_numpy(table)


def _group_terms(design: Design) -> dict[tuple[str, str], GroupTerm]:
    return {(each.parameter, term.group): term for each in design.predictors for term in each.groups}
