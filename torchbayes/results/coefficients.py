"""A group's effects together with the population-level coefficients that they depart from."""

import numpy as np
import pandas as pd

from torchbayes.errors import InputError, check_choice
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results.record import FitRecord, summarised
from torchbayes.results.summary import chunks
from torchbayes.results.work import with_progress


def number_of_group(program: Program, group: str) -> int:
    """Its place in `program.groups`. The bare factor will do where only one mean or non-linear parameter has it."""
    labels = [sites.label for term, sites in program.groups if not term.is_latent]  # Those come last.
    if not labels:
        raise InputError("This model has no group terms. Add one, such as `(1 | subject)`, to the formula.")
    terms = [(rows, term) for rows in program.design.predictors for term in rows.groups if not term.is_latent]
    found = [number for number, (rows, term) in enumerate(terms) if rows.is_of_location and term.group == group]
    if group not in labels and len(found) == 1:
        return found[0]
    check_choice("group", group, labels)
    return labels.index(group)


def level_coefficients(fit: FitRecord, group: str, prob: float, interval: str) -> pd.DataFrame:
    program, number = fit.program, number_of_group(fit.program, group)
    term = program.groups[number][0]
    effects = term.reported(fit.posterior.effects[number])
    pairs = zip(program.sites.predictors, program.design.predictors, strict=True)
    owner, rows = [(sites, rows) for sites, rows in pairs for _ in rows.groups][number]
    family = next(each.family for each in program.sites.likelihoods if each.label == rows.owner)
    prefix = "b_" if rows.label == "mu" else f"b_{rows.label}_"
    common = {
        name.removeprefix(prefix): fit.posterior.values[..., [fit.posterior.names.index(name)]]
        for name in owner.coefficient_names
    }
    # By coefficient: the column of the effects, and its sign.
    own = {name: (column, 1) for column, name in enumerate(term.reported_coefficients)}
    if family.response_kind == "ordinal" and rows.is_mean and "Intercept" in own:
        # A group that lies higher has, in effect, lower thresholds.
        thresholds = [name.removeprefix(prefix) for name in owner.population.uncentred_names]
        own = dict.fromkeys(thresholds, (own.pop("Intercept")[0], -1)) | own

    def summary(draws: Floats) -> pd.DataFrame:
        return summarised(fit, draws, pd.RangeIndex(draws.shape[2]), prob, interval)

    def of_levels(name: str) -> pd.DataFrame:
        if name not in own:
            return summary(common[name]).iloc[np.zeros(len(term.levels), int)]
        (column, sign), some_levels = own[name], list(chunks(len(term.levels), fit.num_draws))
        shown = with_progress(some_levels, "Coefficients", len(some_levels))
        return pd.concat(summary(common.get(name, 0) + sign * effects[:, :, some, column]) for some in shown)

    tables = {name: of_levels(name) for name in common | own}
    index = pd.MultiIndex.from_product([term.levels, list(tables)], names=["level", "coefficient"])
    return pd.DataFrame(
        np.stack(list(tables.values()), axis=1).reshape(len(index), -1), index, next(iter(tables.values())).columns
    )
