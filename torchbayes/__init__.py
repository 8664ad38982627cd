"""brms-style Bayesian regression on PyTorch and Pyro."""

from torchbayes import datasets
from torchbayes.errors import (
    DataError,
    DataWarning,
    DiagnosticWarning,
    FitFileError,
    FormulaError,
    InputError,
    PriorError,
    TorchbayesWarning,
)
from torchbayes.fit import Fit
from torchbayes.models import (
    LinearRegression,
    LogisticRegression,
    LognormalRegression,
    MixedEffectsRegression,
    PyroModel,
    Regression,
)

__all__ = [
    "DataError",
    "DataWarning",
    "DiagnosticWarning",
    "Fit",
    "FitFileError",
    "FormulaError",
    "InputError",
    "LinearRegression",
    "LogisticRegression",
    "LognormalRegression",
    "MixedEffectsRegression",
    "PriorError",
    "PyroModel",
    "Regression",
    "TorchbayesWarning",
    "datasets",
]


_LATE = {
    **dict.fromkeys(
        "bayes_factor bayes_r2 compare_fits contrast describe equivalence_test hypothesis loo loo_compare table".split(),
        "torchbayes.analysis",
    ),
    **dict.fromkeys(["calibrate", "kfold", "prior_sensitivity"], "torchbayes.analysis.refits"),
    "load": "torchbayes.models.loading",
    "report": "torchbayes.reporting",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "plots":
        return import_module("torchbayes.plots")
    if name in _LATE:
        return getattr(import_module(_LATE[name]), name)
    raise AttributeError(name)
