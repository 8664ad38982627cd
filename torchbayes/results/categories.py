"""A response's categories as its user knows them. Inside a model, they are coded 1, 2, ..."""

from dataclasses import replace

import numpy as np

from torchbayes.errors import InputError
from torchbayes.families.diffusion import Wiener
from torchbayes.formula.factors import number_in
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats


def has_named_categories(program: Program) -> bool:
    """Whether the response is a category that has no mean: one in no order, or one that is not a number."""
    kind = program.family.response_kind
    return kind == "categorical" or (kind == "ordinal" and _numbers(program.design.response.levels) is None)


def with_signed_times(program: Program) -> Program:
    """The same model, whose draws show the choice that was made by their sign."""
    if not isinstance(program.family, Wiener):
        raise InputError(f"negative_rt is for the wiener family, and this is {program.family.name}. Leave it out.")
    family = replace(program.family, is_signed=True)
    return replace(program, sites=replace(program.sites, likelihood=replace(program.sites.likelihood, family=family)))


def in_own_values(program: Program, values: Floats) -> Floats:
    """Codes become the categories' own numbers, where they have them. Other responses stay as they are."""
    is_coded = program.family.response_kind in ("ordinal", "categorical")
    numbers = _numbers(program.design.response.levels) if is_coded else None
    return values if numbers is None else np.append(np.nan, numbers)[np.nan_to_num(values).astype(np.intp)]


def _numbers(levels: tuple[str, ...]) -> Floats | None:
    """
    >>> _numbers(("-1", "0", "2.5")), _numbers(("0", "1", "2+")), _numbers(("1.1", "1.10"))
    (array([-1. ,  0. ,  2.5]), None, None)
    """
    numbers = [number_in(level) for level in levels]
    return None if None in numbers or len(set(numbers)) < len(numbers) else np.array(numbers, dtype=np.float64)
