"""How probable is a statement about the parameters?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import pandas as pd
from scipy import special

from torchbayes.analysis.checks import check_posterior
from torchbayes.analysis.claims import RELATIONS, Claim, read_claim
from torchbayes.analysis.quantities import Quantities
from torchbayes.analysis.result import Result
from torchbayes.analysis.savage_dickey import check_is_not_shrunk, log_bf01, log_bf01_from_draws
from torchbayes.errors import InputError
from torchbayes.numerics.arrays import Floats
from torchbayes.results.display import format_estimate
from torchbayes.results.summary import estimates

_COLUMNS = ["estimate", "sd", "lower", "upper", "probability", "evidence_ratio", "bf01"]


@dataclass(frozen=True, eq=False, repr=False)
class Hypothesis(Result):
    """
    Attributes:
        draws: Of the left side less the right. `estimate` is their mean.
        probability: The share of draws in which an inequality holds. For an equality, its posterior
            probability if it had even odds before.
        bf01: For an equality, the Savage-Dickey Bayes factor in its favour; otherwise None.
    """

    text: str
    draws: Floats
    estimate: float
    sd: float
    lower: float
    upper: float
    prob: float
    probability: float
    bf01: float | None

    @property
    def evidence_ratio(self) -> float:
        """The posterior odds of the hypothesis."""
        if self.bf01 is not None:
            return self.bf01
        return self.probability / (1 - self.probability) if self.probability < 1 else np.inf

    def __str__(self) -> str:
        estimate, lower, upper = (format_estimate(x, self.sd) for x in (self.estimate, self.lower, self.upper))
        if self.bf01 is None:
            evidence = f"{self.probability:.4f}, from {len(self.draws):,} draws"
        else:
            evidence = f"{self.probability:.3g}, from even prior odds and bf01 = {self.bf01:.3g}"
        return (
            f"Hypothesis:      {self.text}\n"
            f"Left less right: {estimate}, {100 * self.prob:g}% interval [{lower}, {upper}]\n"
            f"Probability:     {evidence}"
        )


@overload
def hypothesis(fit: Any, text: str, *, prob: float = 0.95, prior: Any = None) -> Hypothesis: ...
@overload
def hypothesis(
    fit: Any, text: list[str] | Mapping[str, str], *, prob: float = 0.95, prior: Any = None
) -> pd.DataFrame: ...
def hypothesis(fit: Any, text: Any, *, prob: float = 0.95, prior: Any = None) -> Any:
    """Test a comparison, such as "b_x > 0", "exp(b_x) < 1.1" or "b_x - b_z = 0".

    Args:
        fit: A fit, or derived draws in any form that `describe` takes. Unnamed draws are called `value`.
        text: Names are those of `fit.draws()`, bare or in backticks. A list of them, or a dict by label, gives a
            table with a row for each.
        prior: Prior draws of the same names, which `=` needs unless `fit` is a regression's.

    >>> hypothesis({"a": [1, 2, 3, 4], "b": [2, 1, 1, 1]}, "a > b").probability
    0.75
    """
    quantities = Quantities(fit)
    if not isinstance(text, list | tuple | Mapping):
        return _test(quantities, [read_claim(text, quantities.all_names)], [text], prob, prior)[0]
    if not text:
        raise InputError("There is no hypothesis to test. Give at least one, such as 'b_x > 0'.")
    texts = list(text.values() if isinstance(text, Mapping) else text)
    results = _test(quantities, [read_claim(each, quantities.all_names) for each in texts], texts, prob, prior)
    rows = [[getattr(each, name) for name in _COLUMNS] for each in results]
    return pd.DataFrame(rows, pd.Index(list(text), name="hypothesis"), _COLUMNS, dtype=float)


def _test(quantities: Quantities, claims: list[Claim], texts: list[str], prob: float, prior: Any) -> list[Hypothesis]:
    if prior is not None and all(claim.relation != "==" for claim in claims):
        raise InputError("prior is used only to test an equality. Leave it out, or write the hypothesis with =.")
    return [_test_one(quantities, claim, text, prob, prior) for claim, text in zip(claims, texts, strict=True)]


def _test_one(quantities: Quantities, claim: Claim, text: str, prob: float, prior: Any) -> Hypothesis:
    draws = claim.difference(quantities.__getitem__)
    estimate, sd, lower, upper = map(float, estimates(draws, prob))
    if claim.relation == "==":
        log_odds = _log_bf01(claim, quantities, draws, prior)
        probability, bf01 = float(special.expit(log_odds)), float(np.exp(log_odds))
    else:
        probability, bf01 = float(RELATIONS[claim.relation](draws, 0).mean()), None
    return Hypothesis(text, draws, estimate, sd, lower, upper, prob, probability, bf01)


def _log_bf01(claim: Claim, quantities: Quantities, draws: Floats, prior: Any) -> float:
    fit = quantities.fit
    if fit is not None:
        check_posterior("A hypothesis with =", fit)
        if fit.is_regression:
            check_is_not_shrunk(fit.program, claim.names)
    if prior is not None:
        return log_bf01_from_draws(draws, claim.difference(Quantities(prior).__getitem__))
    if fit is None or not fit.is_regression:
        raise InputError(
            "Testing an equality needs the prior, which only a regression's fit knows. Pass prior draws of "
            "the same quantities as prior=, or test a direction with < or >."
        )
    return log_bf01(fit.program, claim, quantities.__getitem__)
