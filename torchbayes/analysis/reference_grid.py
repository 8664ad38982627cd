"""The values at which predictors are held while others vary."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.fitted_rows import counted_rows
from torchbayes.errors import DataError
from torchbayes.families.mixture import WEIGHTS
from torchbayes.formula import Encoder
from torchbayes.formula.factors import factorize
from torchbayes.formula.functions import columns_in
from torchbayes.formula.syntax import Node


def levels_of(values: pd.Series) -> list[Any]:
    """The distinct values, in the order that the model gives them."""
    distinct = values.iloc[np.unique(factorize(values).codes, return_index=True)[1]]
    # A Python float would spell a float32 0.1 as 0.10000000149.
    return list(distinct.to_numpy()) if distinct.dtype == np.float32 else distinct.tolist()


def explanatory_columns(encoder: Encoder, parameter: str | None = None) -> list[str]:
    """The columns that the population-level terms read: of one parameter's formula, or of all.

    Those of an offset are not among them, since nothing is estimated about them. The mean reads those of a non-linear
    formula's parameters, and of a mixture's weights.
    """
    formula = encoder.formula
    formulas = {each.parameter: each for each in formula.own_predictors}
    own = [each for each in encoder.design.predictors if each.owner == formula.name and not each.is_latent]
    if parameter == "mu":
        wanted = [each.role for each in own if each.is_of_location or each.role[:-1] == WEIGHTS]
    else:
        wanted = [each.role for each in own if parameter in (None, each.role)]
    names = _columns(formula.response.thres_by) if "mu" in wanted else []
    for name in wanted:
        # The response's own formula serves every category or component that has none of its own.
        right = replace(formulas.get(name, formulas["mu"]), offsets=())
        names += [*(column for each in right.latents for column in _columns(each.value)), *right.population_columns]
    return [name for name in dict.fromkeys(names) if name in encoder.data]


def level_columns(encoder: Encoder) -> dict[str, list[str]]:
    """By grouping factor, the columns that name its levels."""
    return {
        group.name: [name for node in group.options.members or group.factors for name in columns_in(node)]
        for predictor in encoder.formula.predictors
        for group in predictor.groups
    }


def typical_value(encoder: Encoder, column: str) -> Any:
    """A number's mean, or the first level. Trials are the most that a row has, and bounds are the widest."""
    (data, weights), response = counted_rows(encoder), encoder.formula.response
    values = data[column]
    if column in _columns(response.trials) + _columns(response.ub):
        return values.max()
    if column in _columns(response.lb):
        return values.min()
    if column in _columns(response.covariate):  # It may have to be whole.
        return values.quantile(0.5, interpolation="lower")
    groups = (group for predictor in encoder.formula.predictors for group in predictor.groups)
    if values.dtype.kind in "iuf" and not any(column in _columns(group.options.by) for group in groups):
        mean = np.average(values.to_numpy(float), weights=weights)
        try:
            encoder.encode(data.iloc[:1].assign(**{column: mean}), groups=False)
        except DataError:
            return values.min()
        return mean
    return levels_of(values)[0]


def _columns(node: Node | None) -> list[str]:
    return [] if node is None else list(columns_in(node))
