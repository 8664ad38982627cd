"""The terms whose sum is a linear predictor: one class for each."""

from collections.abc import Callable

from torchbayes.formula.design import Special
from torchbayes.parameters import PriorBook
from torchbayes.terms.areas import Areas
from torchbayes.terms.group import GroupBlock, GroupEffects
from torchbayes.terms.monotonic import Monotonic
from torchbayes.terms.noisy import Noisy
from torchbayes.terms.nonlinear import Nonlinear
from torchbayes.terms.ordinal import ByThreshold, CategorySpecific, OrdinalPopulation
from torchbayes.terms.population import ComponentPopulation, Population
from torchbayes.terms.process import GaussianProcess
from torchbayes.terms.scaled import ScaledTerm
from torchbayes.terms.shrinkage import Shrunk
from torchbayes.terms.smooth import Penalised, Unpenalised
from torchbayes.terms.term import LinearTerm, RecordedTerm, Term

# By the `function` of its `Special` columns. Each is given the term's rows, the suffix of its predictor's names, such
# as "_sigma", and the book of priors.
SPECIAL_TERMS: dict[str, Callable[[Special, str, PriorBook], Term]] = {
    "mo": Monotonic.build,
    "unpenalised": Unpenalised.build,
    "penalised": Penalised.build,
    "gp": GaussianProcess.build,
    "car": Areas.build,
    "noisy": Noisy.build,
    "nonlinear": Nonlinear.build,
}

__all__ = [
    "SPECIAL_TERMS",
    "ByThreshold",
    "CategorySpecific",
    "ComponentPopulation",
    "GaussianProcess",
    "GroupBlock",
    "GroupEffects",
    "LinearTerm",
    "Noisy",
    "Nonlinear",
    "OrdinalPopulation",
    "Population",
    "RecordedTerm",
    "ScaledTerm",
    "Shrunk",
    "Term",
]
