"""The log density and its gradient for a batch of points: compiled, or by torch from any Pyro model."""

from torchbayes.engines.density import Density, Geometry
from torchbayes.engines.native.density import NativeDensity

__all__ = ["Density", "Geometry", "NativeDensity"]
