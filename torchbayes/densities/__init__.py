"""The log density and its gradient for a batch of points: compiled, or by torch from any Pyro model."""

from torchbayes.densities.density import Density, Geometry, NativeDensity

__all__ = ["Density", "Geometry", "NativeDensity"]
