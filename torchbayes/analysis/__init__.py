"""Functions of a fit, whichever method made it."""

from torchbayes.analysis.comparison import Comparison, compare_fits
from torchbayes.analysis.description import describe, equivalence_test

__all__ = ["Comparison", "compare_fits", "describe", "equivalence_test"]
