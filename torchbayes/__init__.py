"""brms-style Bayesian regression on PyTorch and Pyro."""

from importlib import import_module
from typing import TYPE_CHECKING

from torchbayes import datasets
from torchbayes.analysis import (
    bayes_factor,
    bayes_r2,
    compare_fits,
    contrast,
    describe,
    equivalence_test,
    hypothesis,
    loo,
    loo_compare,
    table,
)
from torchbayes.analysis.refits import calibrate, kfold, prior_sensitivity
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
from torchbayes.interface import (
    LinearRegression,
    LogisticRegression,
    LognormalRegression,
    MixedEffectsRegression,
    PyroModel,
    Regression,
)
from torchbayes.interface.loading import load
from torchbayes.results import Fit

if TYPE_CHECKING:
    from torchbayes import plots
    from torchbayes.reporting import report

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
    "bayes_factor",
    "bayes_r2",
    "calibrate",
    "compare_fits",
    "contrast",
    "datasets",
    "describe",
    "equivalence_test",
    "hypothesis",
    "kfold",
    "load",
    "loo",
    "loo_compare",
    "plots",
    "prior_sensitivity",
    "report",
    "table",
]


def __getattr__(name: str) -> object:
    """These two need seaborn, which no script should wait for until it draws."""
    if name == "plots":
        return import_module("torchbayes.plots")
    if name == "report":
        return import_module("torchbayes.reporting").report
    raise AttributeError(f"module 'torchbayes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
