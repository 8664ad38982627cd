"""`Fit`: labelled draws with their diagnostics, summaries and predictions."""

from torchbayes.results.diagnostics import Diagnostics
from torchbayes.results.fit import Fit

__all__ = ["Diagnostics", "Fit"]
