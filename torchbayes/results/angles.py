"""Responses that lie on a circle, where π and -π are the same point."""

import math

import numpy as np

from torchbayes.families.circular import VonMises
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats


def is_circular(program: Program) -> bool:
    return not program.is_joint and isinstance(program.family, VonMises)


def wrapped(angles: Floats) -> Floats:
    """From -π to π."""
    return (angles + math.pi) % (2 * math.pi) - math.pi


def resultant(angles: Floats, weights: Floats | None = None) -> np.ndarray:
    """The mean of the unit vectors along the first dimension, as a complex number. Its angle is the mean direction."""
    return np.average(np.exp(1j * angles), axis=0, weights=weights)


def unrolled(draws: Floats) -> Floats:
    """Cuts the circle opposite the draws' mean direction, so that they have a mean and an interval.

    >>> unrolled(np.array([3.0, 3.0, -3.0])).round(2)
    array([3.  , 3.  , 3.28])
    """
    centre = np.angle(resultant(draws))
    return centre + wrapped(draws - centre)
