"""The public model classes, which join the layers below."""

from torchbayes.models.pyro_model import PyroModel
from torchbayes.models.regression import (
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
