"""Draws of a model's parameters, whichever method made them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchbayes.numerics.arrays import Floats

# With this many effects or more, a fit that has no need of them leaves them to be drawn on demand.
WORTH_DEFERRING = 1000


@dataclass(frozen=True, eq=False)
class Draws:
    names: tuple[str, ...]  # Of every parameter but the group effects.
    values: Floats  # (chain, draw, parameter)
    # (chain, draw, level, coefficient) for each of `Program.groups`. These can be gigabytes and are often
    # strided views: take slices of them, and make no whole copy.
    effects: Sequence[Floats] = ()

    def first(self, count: int) -> "Draws":
        """Of each chain."""
        if count >= self.values.shape[1]:
            return self
        return Draws(self.names, self.values[:, :count], tuple(each[:, :count] for each in self.effects))


class DeferredEffects(Sequence[Floats]):
    """Effects that are drawn when they are first read, and then kept. `draw` must always give the same ones."""

    def __init__(self, draw: Callable[[], tuple[Floats, ...]], num_terms: int) -> None:
        self._effects: Callable[[], tuple[Floats, ...]] | tuple[Floats, ...] = draw
        self._num_terms = num_terms

    def __len__(self) -> int:
        return self._num_terms

    def __getitem__(self, term: Any) -> Any:
        if callable(effects := self._effects):
            effects = self._effects = effects()
        return effects[term]

    def __reduce__(self) -> tuple[Any, ...]:
        # The function holds compiled code, which cannot be sent to another process.
        return tuple, (self[:],)
