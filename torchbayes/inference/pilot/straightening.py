"""Chooses the coordinates of θ in which the posterior that the pilot found is closest to normal."""

from dataclasses import replace

import numpy as np

from torchbayes.coordinates.correlations import CorrelationMap, find_correlation_map
from torchbayes.coordinates.global_map import GlobalCoordinates, Shear
from torchbayes.coordinates.knees import Knees, find_knees, knees_of_coefficient
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.density import Geometry
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.families.family import observed
from torchbayes.formula.design import OBSERVED
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values

_STEP = 1e-3  # In posterior sds.


def straighten(pilots: list[Pilot]) -> list[Pilot]:
    """From the plain coordinates to those with the knees, correlations and shear that suit the first pilot."""
    structure = pilots[0].structure
    values, _ = structure.coordinates.constrain(pilots[0].mode.geometry.centre)
    knees = _find_knees(structure, values) | _knees_of_coefficients(pilots[0], values)
    correlations, shear = _find_correlations(pilots[0], values), _find_shear(structure, values)
    if not (knees or correlations or shear):
        return pilots
    return [
        _carry_over(pilot, replace(pilot.structure.coordinates, knees=knees, correlations=correlations, shear=shear))
        for pilot in pilots
    ]


def _carry_over(pilot: Pilot, coordinates: GlobalCoordinates) -> Pilot:
    """The geometry is carried over to first order, by central differences. Few coordinates change."""
    old, geometry = pilot.structure.coordinates, pilot.mode.geometry
    centre, dense_scale = geometry.centre.copy(), geometry.dense_scale.copy()
    steps = np.zeros((1 + 2 * len(dense_scale), old.size))
    steps[1:, : len(dense_scale)] = _STEP * np.vstack([dense_scale.T, -dense_scale.T])
    moved = coordinates.unconstrain(old.constrain(centre[: old.size] + steps)[0])
    sheared = [coordinates.shear.intercept] if coordinates.shear else []
    own = np.concatenate([old.positions[name] for name in (*coordinates.knees, *coordinates.correlations, *sheared)])
    above, below = np.split(moved[1:, own], 2)
    centre[own], dense_scale[own] = moved[0, own], (above - below).T / (2 * _STEP)
    structure = replace(pilot.structure, coordinates=coordinates)
    mode = replace(pilot.mode, geometry=Geometry(centre, dense_scale, geometry.scale))
    return Pilot(structure, CompiledDensity(structure), mode)


def _find_knees(structure: Structure, values: Values) -> dict[str, Knees]:
    knees, where = {}, structure.coordinates.positions
    sides = {at for triangle in structure.coordinates.triangles for at in (triangle.intercept, triangle.slope)}
    for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True):
        kappa = linear.root_kappa(values) ** 2
        for stage in conditional.stages if conditional else ():
            for number, site in enumerate(structure.program.sites.groups[stage.term].sds):
                precision = kappa * stage.precision[number, number]
                found = site.size and find_knees(precision, site.prior, float(values[site.name]))
                if found and where[site.name][0] not in sides:
                    knees[site.name] = found
    for block in structure.blocks:
        linear = block.coefficients.linear
        kappa, end = linear.root_kappa(values) ** 2, 0
        for term in linear.scaled:
            own = slice(end, end := end + term.standard.size)
            if (sd := term.common_sd) and sd.size:
                # The eigenvectors of its cross-products play the part of levels.
                relative = np.broadcast_to(term.sds(values) / values[sd.name], term.standard.size)
                precisions = np.linalg.eigvalsh(kappa * block.gram[own, own] * np.outer(relative, relative))
                if found := find_knees(precisions.clip(min=0), sd.prior, float(values[sd.name])):
                    knees[sd.name] = found
    return knees


def _find_correlations(pilot: Pilot, values: Values) -> dict[str, CorrelationMap]:
    """Not of effects that have a triangle, whose coordinates are not their own."""
    structure, spreads, found = pilot.structure, pilot.mode.geometry.sds, {}
    where, signals = structure.coordinates.positions, _signals_of_effects(structure, values)
    sides = {triangle.slope for triangle in structure.coordinates.triangles}
    for block, names in structure.program.sites.correlated_sds.items():
        if sides.isdisjoint(at for name in names for at in where[name]):
            by_level = np.array([signals[name] for name in names])
            log_spreads = np.array([spreads[where[name]].sum() for name in names])  # A constant has no coordinate.
            if correlations := find_correlation_map(block, names, by_level, log_spreads, values):
                found[block.name] = correlations
    return found


def _signals_of_effects(structure: Structure, values: Values) -> dict[str, Floats]:
    """By the name of an effect's sd: sd² times its precision in each level, with the level's others integrated out."""
    found: dict[str, Floats] = {}
    for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True):
        for stage in conditional.stages if conditional else ():
            names = [sd.name for sd in structure.program.sites.groups[stage.term].sds]
            scales = linear.root_kappa(values) * np.array([values[name] for name in names])
            inner = np.eye(len(names)) + np.outer(scales, scales) * stage.precision.T
            found |= dict(zip(names, (1 / np.linalg.inv(inner).T.diagonal().T - 1).clip(min=0), strict=True))
    return found


def _knees_of_coefficients(pilot: Pilot, values: Values) -> dict[str, Knees]:
    knees, where, spreads = {}, pilot.structure.coordinates.positions, pilot.mode.geometry.sds
    for block in (
        block for each in pilot.structure.program.sites.predictors for block in each.coefficients if block.size
    ):
        if found := knees_of_coefficient(block.prior, float(values[block.name]), spreads[where[block.name][0]]):
            knees[block.name] = found
    return knees


def _find_shear(structure: Structure, values: Values) -> Shear | None:
    """log(typical - shift) gets the derivative that the mean of log(y - shift) has at the pilot's shift."""
    if structure.program.sites.is_recorded:
        return None
    program, response = structure.program, structure.design.response
    name = next((each.name for each in program.family.auxiliary if each.is_shift), "")
    intercept = program.sites.predictors[0].population.intercept
    if name not in values or not intercept or not intercept.is_movable:
        return None
    shift = float(values[name])
    # A censored row can lie below the shift, and says little of it.
    gaps, weights = observed(response) - shift, row_weights(response)
    if response.censoring is not None:
        gaps, weights = gaps[response.censoring == OBSERVED], weights[response.censoring == OBSERVED]
    if not len(gaps) or not gaps.min() > 0:
        return None
    return Shear(intercept.name, name, shift + float(1 / np.average(1 / gaps, weights=weights)))
