"""Blocks of parameters: one class for each kind of constraint, and the choice of their priors."""

from torchbayes.parameters.assignment import PriorBook
from torchbayes.parameters.block import Block, Source, Values
from torchbayes.parameters.correlation import Correlation
from torchbayes.parameters.entries import Entries
from torchbayes.parameters.scalar import Scalar
from torchbayes.parameters.simplex import Simplex
from torchbayes.parameters.thresholds import Ordered, Thresholds

__all__ = [
    "Block",
    "Correlation",
    "Entries",
    "Ordered",
    "PriorBook",
    "Scalar",
    "Simplex",
    "Source",
    "Thresholds",
    "Values",
]
