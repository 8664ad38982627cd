"""The default priors that brms 2.23 scales to the response."""

import math

import numpy as np

from torchbayes.families.links import LINKS
from torchbayes.families.moments import median_absolute_deviation
from torchbayes.numerics.arrays import Floats
from torchbayes.priors import Prior

_SMALLEST_SCALE = 2.5
_SCALED_LINKS = ("identity", "log", "inverse", "sqrt")


def scaled_student_t(values: Floats, link: str, *, centred: bool, offset: float = 0.0) -> Prior:
    """student_t(3, median, max(mad, 2.5)) of the values on the link's scale; about zero if `centred`."""
    location, scale = 0.0, _SMALLEST_SCALE
    if link in _SCALED_LINKS:
        with np.errstate(all="ignore"):
            linked = LINKS[link].forward(np.where(values == 0, 0.1, values) if link in ("log", "inverse") else values)
            median, spread = np.median(linked), median_absolute_deviation(linked)
        if math.isfinite(spread):
            scale = max(scale, _round_as_r(spread))
        if not centred:
            location = (_round_as_r(median) if math.isfinite(median) else 0.0) - offset
    return Prior("student_t", (3, location, scale))


def _round_as_r(x: float) -> float:
    """To one decimal. R measures the two distances in floating point, and breaks a tie to the even digit."""
    tenths = math.floor(10 * x)
    down, up = tenths / 10, math.ceil(10 * x) / 10
    return down if (x - down, tenths % 2) < (up - x, 1) else up
