"""The intraclass correlation, on the scale of the link (Nakagawa, Johnson and Schielzeth 2017)."""

import math
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbayes.analysis.checks import check_fit
from torchbayes.analysis.fitted_rows import all_pieces
from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import InputError, check_flag, check_probability
from torchbayes.families import Family
from torchbayes.formula.design import GroupTerm
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values
from torchbayes.results import Fit
from torchbayes.results.pooled import check_has_rows
from torchbayes.results.prediction import Piece
from torchbayes.results.summary import ESTIMATES, estimates
from torchbayes.terms import GroupBlock

# Of the noise that each link adds to a latent response.
_LATENT_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "probit_approx": 1.0, "cloglog": math.pi**2 / 6}
_STEP = 1e-5


def icc(fit: Fit, *, prob: float = 0.95, summary: bool = True, response: str | None = None) -> Any:
    """Each grouping factor's share of the variance that the population-level terms leave.

    A factor with slopes adds a variance that differs by row, and its mean over the rows is used.

    Returns:
        `mean`, `sd`, `lower` and `upper` by grouping factor or, with `summary=False`, a column of draws for each.
    """
    check_fit("fit", fit)
    check_probability("prob", prob)
    check_flag("summary", summary)
    check_has_rows(fit, "icc")
    fit = fit.of_response(response)
    program, weights = fit.program, row_weights(fit.program.design.response)
    if series := program.sites.likelihood.series:
        raise InputError(
            f"Under {series.formula.text} the residuals are correlated too, so a group's share of the variance is no "
            "ICC. Compare the sds."
        )
    if program.encoder.formula.expression:
        raise InputError("In a non-linear formula the group effects do not add to the mean, so it has no ICC.")
    if program.family.has_several_means:
        unit = "category" if program.family.has_categories else "component"
        raise InputError(
            f"The {program.family.name} family has a mean for each {unit}, and so no ICC. Compare the sds."
        )
    if not (terms := program.design.predictors[0].groups):
        raise InputError("The mean has no group terms, and so no ICC. Add one, such as `(1 | subject)`.")
    shares, values = weights / weights.sum(), program.site_values(fit.posterior.values.reshape(fit.num_draws, -1))
    between = [_between(term, block, values, shares) for term, block in program.groups[: len(terms)]]
    design = program.design.take(np.flatnonzero(weights))
    parts = all_pieces(fit, design).map(lambda piece: _within(piece) @ shares[weights > 0][piece.rows], "ICC")
    draws, index = (
        np.array(between) / (sum(between) + sum(parts)),
        pd.Index([each.group for each in terms], name="group"),
    )
    return pd.DataFrame(estimates(draws, prob), index, ESTIMATES) if summary else pd.DataFrame(draws.T, columns=index)


def _between(term: GroupTerm, block: GroupBlock, values: Values, shares: Floats) -> Floats:
    """(draw,): the mean over the rows of Var(Σₖ zₖ' r[lₖ]) = Σⱼ Σₖ A[lⱼ, lₖ] zⱼ' Λ Λ' zₖ.

    The sums run over a row's members, whose levels are l. A is the levels' known covariance, or else the identity.
    For one member this is the mean variance of Johnson (2014).
    """
    products = np.zeros((len(block.sds), len(block.sds)))
    for (one, first), (other, second) in product(term.members, repeat=2):
        related = one == other if term.covariance is None else term.covariance[one, other]
        products += first.T @ ((shares * related)[:, None] * second)
    loadings = block.loadings(values).numpy()
    variance = (loadings * (products @ loadings)).sum(axis=(1, 2))
    if block.df is None:
        return variance
    # Up to 2 degrees of freedom a t has an infinite variance, and so the whole share.
    df = values[block.df.name].numpy()
    return variance * df / np.maximum(df - 2, 1e-100)


def _within(piece: Piece) -> Floats:
    """(draw, row): the variance that a row adds of its own, on the scale of the link."""
    family, response = piece.equations.family, piece.given_true_values
    if family.on_log_scale:
        variance: Any = piece.parameter("sigma") ** 2
    elif (latent := _latent_variance(family)) is not None:
        variance = torch.tensor(latent, dtype=torch.float64) / (
            piece.parameter("disc") ** 2 if family.has_categories else 1
        )
    else:
        variance = _from_moments(family, response.row)
    return variance.expand(response.batch_shape).numpy()


def _latent_variance(family: Family) -> float | None:
    if family.name == "cox" and family.link.name == "log":  # The log of the cumulative hazard is a Gumbel variable.
        return _LATENT_VARIANCES["cloglog"]
    if family.response_kind not in ("binary", "ordinal") and family.name != "binomial":
        return None
    if family.has_categories and family.link.name not in _LATENT_VARIANCES:
        raise InputError(f"The {family.link.name} link has no finite variance, and so no ICC. Use logit or probit.")
    return _LATENT_VARIANCES.get(family.link.name)


def _from_moments(family: Family, row: Any) -> Tensor:
    """That of a lognormal with the same two moments under a log link, and otherwise by the delta method."""
    try:
        variance = family.variance(row)
    except NotImplementedError:
        raise InputError(f"A {family.name} response has no variance on its link's scale, and so no ICC.") from None
    if family.link.name == "log":
        return torch.log1p(variance / family.mean(row) ** 2)
    if family.link.name == "identity" and not family.discrete:
        return variance
    low, high = (family.mean(row._replace(eta=row.eta + step)) for step in (-_STEP, _STEP))
    return variance * (2 * _STEP / (high - low)) ** 2
