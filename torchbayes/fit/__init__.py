"""`Fit`: labelled draws with their diagnostics, summaries and predictions."""

from torchbayes.fit.diagnostics import Diagnostics
from torchbayes.fit.fit import Fit

__all__ = ["Diagnostics", "Fit"]
