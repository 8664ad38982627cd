"""Responses that mean something valid, but are not written as the family needs them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchbayes.formula.design import INTERVAL_CENSORED, Response
from torchbayes.formula.response import whole_if_near, with_open_ends
from torchbayes.numerics.arrays import Floats


def with_whole_counts(response: Response) -> Response:
    """A count that was worked out, as from a proportion, is whole only to rounding."""
    given = {name: values for name in ("values", "upper") if (values := getattr(response, name)) is not None}
    whole = {name: whole_if_near(values) for name, values in given.items()}
    is_changed = any((whole[name] != values).any() for name, values in given.items())
    return replace(response, **whole) if is_changed else response  # type: ignore[arg-type]


def with_outer_bins_censored(
    response: Response, ends: tuple[float, float], allows: Callable[[Floats], np.ndarray]
) -> Response:
    """A bin that reaches one of these `ends`, which is itself no possible value, is censored on that side."""
    if response.values is None or response.upper is None:
        return response
    is_bin = response.censoring == INTERVAL_CENSORED
    from_start, to_end = (
        is_bin & (values == end) & ~allows(values)
        for values, end in zip((response.values, response.upper), ends, strict=True)
    )
    return with_open_ends(response, from_start, to_end)
