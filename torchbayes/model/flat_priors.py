"""Flat priors that often serve, but that are the likely cause where a fit has failed."""

from collections.abc import Iterator

from torchbayes.errors import listing
from torchbayes.families import Mixture
from torchbayes.model.program import Program


def likely_causes(program: Program) -> Iterator[str]:
    """Each is worded as a problem, with its remedy."""
    pairs = list(zip(program.sites.predictors, program.design.predictors, strict=True))
    for likelihood in program.sites.likelihoods:
        keys = {
            block.name: "b" if rows.is_of_location else f"b_{rows.label}"
            for own, rows in pairs
            for block in own.coefficients
            if rows.owner == likelihood.label and not block.is_proper
        }
        if keys and isinstance(likelihood.family, Mixture):
            yield (
                f"A mixture's component can lose its rows, and then nothing bounds {listing(list(keys))} under a flat "
                f"prior. Set proper ones on the scale of the data, such as "
                f"priors={dict.fromkeys(keys.values(), 'normal(0, 1)')}."
            )
        series = likelihood.series
        if series and series.formula.q and not all(block.is_proper for block in series.blocks):
            priors = dict.fromkeys(["ar"] * series.formula.p + ["ma"], "normal(0, 0.5)")
            yield (
                f"Under flat priors, short series leave the coefficients of {series.formula.text} long, thin tails. "
                f"Set proper ones, such as priors={priors}."
            )
