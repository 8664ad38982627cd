"""brms-style Bayesian regression on PyTorch and Pyro."""

from importlib import import_module
from importlib.util import find_spec

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that `torchbayes --help` does not
# wait for PyTorch, and a script does not wait for seaborn until it draws.
_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """A subpackage, as in `torchbayes.priors.parse_prior`, or a public name."""
    return import_module(f"{__name__}.{name}") if find_spec(f"{__name__}.{name}") else _public(name)
