"""Chooses the coordinates of θ in which the posterior that the pilot found is closest to normal."""

from dataclasses import replace

import numpy as np
import torch

from torchbayes.coordinates.inputs import positions
from torchbayes.coordinates.knees import Knees, KneeTransform, find_knees
from torchbayes.coordinates.maps import GlobalCoordinates
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.structure import Shear, Structure
from torchbayes.engines.density import Geometry
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.families.family import observed
from torchbayes.formula.design import OBSERVED
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.model.equations import Values


def straighten(pilots: list[Pilot]) -> list[Pilot]:
    """From the plain coordinates to those with the knees and the shear that suit the first pilot."""
    structure, geometry = pilots[0].structure, pilots[0].geometry
    values, _ = GlobalCoordinates(structure).constrain(torch.tensor(geometry.centre[: structure.num_globals]))
    knees, shear = _find_knees(structure, values), _find_shear(structure, values)
    return [_carry_over(pilot, knees, shear) for pilot in pilots] if knees or shear else pilots


def _carry_over(pilot: Pilot, knees: dict[str, Knees], shear: Shear | None) -> Pilot:
    """The geometry is carried over to first order."""
    structure, geometry = pilot.structure, pilot.geometry
    plain = GlobalCoordinates(structure)
    where = {site.name: int(at[0]) for site, at in positions(structure.program).items()}
    values, _ = plain.constrain(torch.tensor(geometry.centre[: structure.num_globals]))
    centre, dense_scale = geometry.centre.copy(), geometry.dense_scale.copy()
    for name, own in knees.items():
        transform, sd = KneeTransform(own), values[name]
        centre[where[name]] = moved = transform.inv(sd)
        dense_scale[where[name]] *= float(sd / transform.log_abs_det_jacobian(moved, sd).exp())
    if shear:
        shift, at = values[shear.shift], where[shear.shift]
        to_shift = plain.transforms[[site.name for site in plain.sites].index(shear.shift)]
        derivative = to_shift.log_abs_det_jacobian(shift.new_tensor(centre[at]), shift).exp() / (shear.typical - shift)
        centre[where[shear.intercept]] -= float((shear.typical - shift).log())
        dense_scale[where[shear.intercept]] += float(derivative) * dense_scale[at]
    structure = replace(structure, knees=knees, shear=shear)
    mode = replace(pilot.mode, geometry=Geometry(centre, dense_scale, geometry.scale))
    return Pilot(structure, CompiledDensity(structure), mode)


def _find_knees(structure: Structure, values: Values) -> dict[str, Knees]:
    knees, where = {}, positions(structure.program)
    sides = {at for triangle in structure.triangles for at in (triangle.intercept, triangle.slope)}
    for linear, conditional in zip(structure.inputs, structure.conditionals, strict=True):
        kappa = float(values["sigma"]) ** -2 if structure.scales_by_sigma(linear) else 1.0
        for stage in conditional.stages if conditional else ():
            for number, site in enumerate(structure.program.sites.terms[stage.term].sds):
                found = find_knees(kappa * stage.precision[number, number], site.prior, float(values[site.name]))
                if found and where[site][0] not in sides:
                    knees[site.name] = found
    return knees


def _find_shear(structure: Structure, values: Values) -> Shear | None:
    """log(typical - shift) gets the derivative that the mean of log(y - shift) has at the pilot's shift."""
    program, response = structure.program, structure.design.response
    name = next((each.name for each in program.family.auxiliary if each.is_shift), "")
    intercept = program.sites.predictors[0].intercept
    if name not in values or not intercept or np.isfinite([intercept.prior.lower, intercept.prior.upper]).any():
        return None
    shift = float(values[name])
    # A censored row can lie below the shift, and says little of it.
    gaps, weights = observed(response) - shift, row_weights(response)
    if response.censoring is not None:
        gaps, weights = gaps[response.censoring == OBSERVED], weights[response.censoring == OBSERVED]
    if not len(gaps) or not gaps.min() > 0:
        return None
    return Shear(intercept.name, name, shift + float(1 / np.average(1 / gaps, weights=weights)))
