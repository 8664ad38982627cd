"""The parameters that can trail off along a curved ridge, where importance weights miss most of what a guide lacks.

They are length scales and a family's own parameters, and only where the data know them loosely.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from torchbayes.formula.design import qualified
from torchbayes.inference.svi.decision import TAIL
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model.sites import Sites
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Block
from torchbayes.terms import ScaledTerm
from torchbayes.terms.population import Population

# A loose parameter's quartiles are this share of its median apart. If it has a formula, those of its intercept are this
# far apart on the link's scale.
_LOOSE, _LOOSE_INTERCEPT = 0.05, 0.5
_FAR_TAIL, _IQR_OF_NORMAL = 0.001, 1.35


def may_have_ridge(sites: Sites, names: Sequence[str], values: Floats) -> NDArray[np.bool_]:
    """For each column of `values`, which are (draw, quantity). The first of them have these names."""
    of_terms = [block for term in sites.terms if isinstance(term, ScaledTerm) for block in term.beside_sd]
    return _loose(of_terms, (), names, values) | loose_in_family(sites, names, values)


def loose_in_family(sites: Sites, names: Sequence[str], values: Floats) -> NDArray[np.bool_]:
    intercepts = [block for formula in _formulas_of_family(sites) for block in formula.intercepts]
    return _loose(sites.family_blocks, intercepts, names, values)


def ridge_coordinates(target: RegressionTarget) -> Iterator[list[int]]:
    """Sets of coordinates of θ that can go far together.

    One is the scales. Another is a loose parameter's formula, whose slopes fan out where the parameter hardly matters.
    """
    yield list(range(target.structure.num_scales))
    where, quartile_ranges = target.structure.coordinates.positions, _IQR_OF_NORMAL * target.pilot.geometry.sds
    for formula in _formulas_of_family(target.source.sites):
        if any((quartile_ranges[where[block.name]] > _LOOSE_INTERCEPT).any() for block in formula.intercepts):
            yield [at for block in formula.blocks for at in where.get(block.name, ())]


def _formulas_of_family(sites: Sites) -> list[Population]:
    own = {qualified(name, likelihood.label) for likelihood in sites.likelihoods for name in likelihood.named}
    return [each.population for each in sites.predictors if each.label in own]


def _loose(
    constants: Sequence[Block], intercepts: Sequence[Block], names: Sequence[str], values: Floats
) -> NDArray[np.bool_]:
    flags = np.zeros(values.shape[1], dtype=bool)
    for block in (*constants, *intercepts):
        for number in np.flatnonzero(np.isin(names, block.parameter_names)):
            low, middle, high = np.quantile(values[:, number], [0.25, 0.5, 0.75], method="nearest")
            flags[number] = high > low + (_LOOSE_INTERCEPT if block in intercepts else _LOOSE * abs(middle))
    return flags


def spread_in_tails(values: Floats, of_guide: Floats, log_ratios: Floats) -> float:
    """The sd of the log ratios between an end of a quantity's interval and its far tail, on the worse side."""
    order = np.argsort(values)
    # A draw that the model rules out gets the lowest ratio that is a number.
    weights, log_ratios = of_guide[order], np.nan_to_num(log_ratios[order], nan=np.finfo(float).min)
    levels = np.cumsum(weights) - weights / 2
    return max(
        float(np.ptp(np.quantile(log_ratios[own], [0.16, 0.84], weights=weights[own], method="inverted_cdf") / 2))
        for own in ((each > _FAR_TAIL) & (each < TAIL) for each in (levels, 1 - levels))
    )
