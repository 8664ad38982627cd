"""Draws of a model's parameters, whichever method made them."""

from dataclasses import dataclass

from torchbayes.formula.design import Floats


@dataclass(frozen=True, eq=False)
class Draws:
    names: tuple[str, ...]  # Of every parameter but the group effects.
    values: Floats  # (chain, draw, parameter)
    # (chain, draw, level, coefficient) for each of `Program.terms`. These can be gigabytes and are often
    # strided views: take slices of them, and make no whole copy.
    effects: tuple[Floats, ...] = ()
