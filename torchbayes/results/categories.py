"""An ordinal response as its user knows it. Inside a model, its categories are coded 1, 2, ..."""

import numpy as np

from torchbayes.formula.factors import number_in
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats


def has_named_categories(program: Program) -> bool:
    """Whether the response is ordinal with categories that are not numbers, so that it has no mean."""
    return program.family.response_kind == "ordinal" and _numbers(program.design.response.levels) is None


def in_own_values(program: Program, values: Floats) -> Floats:
    """Codes become the categories' own numbers, where they have them. Other responses stay as they are."""
    numbers = _numbers(program.design.response.levels) if program.family.response_kind == "ordinal" else None
    return values if numbers is None else np.append(np.nan, numbers)[np.nan_to_num(values).astype(np.intp)]


def _numbers(levels: tuple[str, ...]) -> Floats | None:
    """
    >>> _numbers(("-1", "0", "2.5")), _numbers(("0", "1", "2+")), _numbers(("1.1", "1.10"))
    (array([-1. ,  0. ,  2.5]), None, None)
    """
    numbers = [number_in(level) for level in levels]
    return None if None in numbers or len(set(numbers)) < len(numbers) else np.array(numbers, dtype=np.float64)
