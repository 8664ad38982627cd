"""Priors: read from text or Pyro distributions, truncated, and evaluated in NumPy, torch or compiled code."""

from torchbayes.priors.correlation import LKJCholesky, sample_correlation_cholesky
from torchbayes.priors.kernel import log_kernel_and_gradient
from torchbayes.priors.parsing import parse_prior
from torchbayes.priors.prior import Prior, flat

__all__ = [
    "LKJCholesky",
    "Prior",
    "flat",
    "log_kernel_and_gradient",
    "parse_prior",
    "sample_correlation_cholesky",
]
