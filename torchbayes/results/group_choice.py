"""The option `groups=`: which grouping factors' effects enter a result."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, InputError, check_choice, listing
from torchbayes.formula import Encoder
from torchbayes.formula.design import Design
from torchbayes.formula.functions import columns_in

Groups: TypeAlias = bool | Collection[str]
NewLevels = Literal["error", "sample"]


def grouping_factors(design: Design) -> list[str]:
    """As typed in the formulas: "Subject", "batch:cask"."""
    return list(
        dict.fromkeys(term.group for predictor in design.predictors for term in predictor.groups if not term.is_latent)
    )


def keeps_all(groups: Groups) -> bool:
    """Whether the option is at its default, which is all that a model without a formula can do."""
    return groups is True or groups is np.True_


def chosen_factors(groups: Groups, factors: list[str]) -> list[str]:
    """Those of a model's grouping factors that the option keeps."""
    if isinstance(groups, bool | np.bool_):
        return factors if groups else []
    if not isinstance(groups, list | tuple | set | frozenset | pd.Index | np.ndarray):
        example = f", such as {[groups] if isinstance(groups, str) and groups in factors else factors[:1]}"
        raise InputError(
            f"groups must be True or False, or a list of grouping factors{example * bool(factors)}, not {groups!r}."
        )
    for name in groups:
        if not factors:
            raise InputError(f"groups names {name!r}, but this model has no grouping factors. Leave it out.")
        check_choice("grouping factor", name, factors)
    return [name for name in factors if name in groups]


def with_factors(design: Design, kept: Collection[str]) -> Design:
    """The design without the group terms of other factors, in any of its formulas."""
    predictors = (
        replace(each, groups=tuple(term for term in each.groups if term.group in kept or term.is_latent))
        for each in design.predictors
    )
    return replace(design, predictors=tuple(predictors))


def columns_read(encoder: Encoder, kept: Collection[str]) -> list[str]:
    """The columns that a prediction with these grouping factors depends on."""
    names = [name for part in encoder.formula.parts for name in part.response.predictor_columns]
    names += [name for part in encoder.formula.parts for each in part.latents for name in columns_in(each.value)]
    for predictor in encoder.formula.predictors:
        own = replace(predictor, groups=tuple(group for group in predictor.groups if group.name in kept))
        names += [*own.population_columns, *own.slope_columns, *own.group_columns]
    return [name for name in dict.fromkeys(names) if name in encoder.data]


def encode_with_factors(
    encoder: Encoder,
    newdata: pd.DataFrame,
    kept: Collection[str],
    *,
    response: bool,
    new_levels: NewLevels,
    as_measured: bool = False,
) -> Design:
    """The design of new rows, which need no columns and no known levels for the factors that are left out."""
    if len(kept) in (0, len(grouping_factors(encoder.design))):
        return encoder.encode(
            newdata, response=response, groups=bool(kept), new_levels=new_levels, as_measured=as_measured
        )
    read = {*columns_read(encoder, kept), *(encoder.response_columns if response or as_measured else ())}
    read |= {*encoder.optional_columns, *(encoder.measurement_columns if response or as_measured else ())}
    stand_ins = {name: column.array[np.zeros(len(newdata), np.intp)] for name, column in encoder.data.items()}
    filled = newdata.assign(**{str(name): values for name, values in stand_ins.items() if name not in read})
    design = with_factors(encoder.encode(filled, response=response, new_levels="sample", as_measured=as_measured), kept)
    for term in (term for predictor in design.predictors for term in predictor.groups):
        if new_levels == "error" and not term.is_latent and (unseen := term.index >= len(term.levels)).any():
            raise DataError(
                f"Group {term.group!r} has levels that the model never saw (rows {listing(newdata.index[unseen])}). "
                "Pass new_levels='sample' to draw effects for them, or leave it out of groups."
            )
    return design
