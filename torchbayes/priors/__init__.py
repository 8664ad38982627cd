"""Priors: read from text or Pyro distributions, truncated, and evaluated in NumPy, torch or compiled code."""

from torchbayes.priors.parsing import parse_prior
from torchbayes.priors.prior import Prior, flat

__all__ = ["Prior", "flat", "parse_prior"]
