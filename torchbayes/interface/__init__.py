"""The public model classes, which join the layers below."""

from torchbayes.interface.pyro_model import PyroModel
from torchbayes.interface.regression import (
    LinearRegression,
    LogisticRegression,
    LognormalRegression,
    MixedEffectsRegression,
    Regression,
)

__all__ = [
    "LinearRegression",
    "LogisticRegression",
    "LognormalRegression",
    "MixedEffectsRegression",
    "PyroModel",
    "Regression",
]
