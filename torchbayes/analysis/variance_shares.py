"""The intraclass correlation, on the scale of the link (Nakagawa, Johnson and Schielzeth 2017)."""

import math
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
from torchbayes.numerics.arrays import Floats
from torchbayes.results import Fit
from torchbayes.results.prediction import Piece
from torchbayes.results.summary import ESTIMATES, estimates

# Of the noise that each link adds to a latent response.
_LATENT_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "probit_approx": 1.0, "cloglog": math.pi**2 / 6}
_STEP = 1e-5


def icc(fit: Fit, *, prob: float = 0.95, summary: bool = True) -> Any:
    """Each grouping factor's share of the variance that the population-level terms leave.

    A factor with slopes adds a variance that differs by row, and its mean over the rows is used.

    Returns:
        `mean`, `sd`, `lower` and `upper` by grouping factor or, with `summary=False`, a column of draws for each.
    """
    check_fit("fit", fit)
    check_probability("prob", prob)
    check_flag("summary", summary)
    program, weights = fit.program, row_weights(fit.program.design.response)
    if program.family.has_several_means:
        raise InputError(
            f"The {program.family.name} family has a mean for each category, and so no ICC. Compare the sds."
        )
    if not (terms := program.design.predictors[0].groups):
        raise InputError("The mean has no group terms, and so no ICC. Add one, such as `(1 | subject)`.")
    shares, values = weights / weights.sum(), program.site_values(fit.posterior.values.reshape(fit.num_draws, -1))
    between = []
    for term, block in program.groups[: len(terms)]:
        # The mean of z' Λ Λ' z over the rows (Johnson 2014).
        scale, products = block.scale_factor(values).numpy(), term.matrix.T @ (shares[:, None] * term.matrix)
        between.append((scale * (products @ scale)).sum(axis=(1, 2)))
    design = program.design.take(np.flatnonzero(weights))
    parts = all_pieces(fit, design).map(lambda piece: _within(piece) @ shares[weights > 0][piece.rows], "ICC")
    draws, index = (
        np.array(between) / (sum(between) + sum(parts)),
        pd.Index([each.group for each in terms], name="group"),
    )
    return pd.DataFrame(estimates(draws, prob), index, ESTIMATES) if summary else pd.DataFrame(draws.T, columns=index)


def _within(piece: Piece) -> Floats:
    """(draw, row): the variance that a row adds of its own, on the scale of the link."""
    family, response = piece.equations.family, piece.response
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
