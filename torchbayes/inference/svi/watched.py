"""The quantities by which a guide is judged."""

from collections.abc import Sequence

import numpy as np

from torchbayes.formula.design import GroupTerm
from torchbayes.model import Draws, Program, PyroProgram
from torchbayes.model.draws import DeferredEffects
from torchbayes.numerics.arrays import Floats, Integers, evenly_spaced

_EFFECTS_PER_TERM = 16
# An effect that rests on few rows is the least like a normal. So as many more are watched as this, where they have less
# than this share of the usual data.
_MOST_SPARSE, _SPARSE = 3, 0.5


class Watched:
    """Every global parameter, and of each term's effects an even spread and the sparsest.

    Values are (chain, draw, quantity).
    """

    def __init__(self, source: Program | PyroProgram, example: Draws) -> None:
        self._columns = shown_columns(source, example.names)
        self.global_names = [example.names[each] for each in self._columns]
        self.effect_names: list[str] = []
        self._places = []
        # Effects that are still deferred come from their exact conditional, and with so many levels θ is nearly fixed.
        for number, effects in enumerate(() if isinstance(example.effects, DeferredEffects) else example.effects):
            assert isinstance(source, Program)
            every = source.effect_names(number)
            chosen = np.union1d(evenly_spaced(len(every), _EFFECTS_PER_TERM), sparsest(source.groups[number][0]))
            self.effect_names += [every[each] for each in chosen]
            self._places.append(np.divmod(chosen, effects.shape[2]))

    def globals(self, values: Floats) -> Floats:
        """From `Draws.values`."""
        return values[..., self._columns]

    def effects(self, draws: Draws) -> Floats:
        if not self._places:
            return draws.values[..., :0]
        pairs = zip(draws.effects, self._places, strict=True)
        return np.concatenate([each[:, :, levels, coefficients] for each, (coefficients, levels) in pairs], axis=-1)


def shown_columns(source: Program | PyroProgram, names: Sequence[str]) -> list[int]:
    """No summary shows a scale such as a horseshoe's local one, and all that it does shows in the coefficients."""
    scales = source.sites.scales if isinstance(source, Program) else ()
    hidden = {name for block in scales if block.is_detail for name in block.parameter_names}
    return [number for number, name in enumerate(names) if name not in hidden]


def sparsest(term: GroupTerm) -> Integers:
    """Places among its effects, by the sum of squares of each one's column. One with no rows has only its prior."""
    squares = np.zeros((len(term.levels), len(term.coefficients)))
    for index, matrix in term.members:
        squares += np.transpose([np.bincount(index, column**2, len(squares)) for column in matrix.T])
    usual = squares.sum(axis=0) / np.count_nonzero(squares, axis=0).clip(min=1)
    shares = np.divide(squares, usual, out=np.ones(squares.shape), where=squares > 0).T.ravel()
    lowest = np.argsort(shares, kind="stable")[:_MOST_SPARSE]
    return lowest[shares[lowest] < _SPARSE]
