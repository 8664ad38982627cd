"""The log density and its gradient for a batch of points: compiled, or by torch from any Pyro model."""

from torchbayes.densities.density import Density, Geometry
from torchbayes.densities.native_density import NativeDensity

__all__ = ["Density", "Geometry", "NativeDensity"]
