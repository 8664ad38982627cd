"""brms formulas and a DataFrame, as arrays and names. This layer knows nothing of families or priors."""

from torchbayes.formula.design import (
    INTERVAL_CENSORED,
    LEFT_CENSORED,
    OBSERVED,
    RIGHT_CENSORED,
    Design,
    GroupTerm,
    Predictor,
    Response,
)
from torchbayes.formula.encoder import Encoder
from torchbayes.formula.reader import Formula, parse_formula
from torchbayes.formula.response import ResponseKind
from torchbayes.numerics.arrays import Floats, Integers

__all__ = [
    "INTERVAL_CENSORED",
    "LEFT_CENSORED",
    "OBSERVED",
    "RIGHT_CENSORED",
    "Design",
    "Encoder",
    "Floats",
    "Formula",
    "GroupTerm",
    "Integers",
    "Predictor",
    "Response",
    "ResponseKind",
    "parse_formula",
]
