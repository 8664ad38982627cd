"""First guesses at a regression's global parameters and their spread, from least squares and the priors."""

import numpy as np
import torch
from scipy.linalg import solve_triangular

from torchbayes.coordinates.inputs import positions
from torchbayes.coordinates.maps import GlobalCoordinates
from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.density import Geometry
from torchbayes.errors import DataError
from torchbayes.model.program import correlation_factor
from torchbayes.model.sites import Site
from torchbayes.numerics.arrays import Floats

# The spread assumed for a parameter on the log or logit scale, until the curvature says otherwise.
_UNIT_FREE_SPREAD = 0.1
_TAIL, _TAIL_SHARE = 2.5, 1e-3  # In a prior's scales, and as a share of one that has bounds.


def first_guess(structure: Structure) -> Geometry:
    _check_residuals_vary(structure)
    return Geometry(unconstrain(structure, guess_from_data(structure)), _spread(structure), np.zeros(0))


def prior_conflicts(structure: Structure, values: Floats) -> dict[int, float]:
    """By position in θ, the middle of each prior in whose tail the value lies."""
    conflicts = {}
    for site, at in positions(structure.program).items():
        prior, value = site.prior, values[at[0]]
        if site.role in ("correlation", "thresholds") or not prior.proper:
            continue
        if prior.is_unbounded:
            # By distance, since a heavy tail is never improbable, and it is heavy tails that make second modes.
            location, scale = prior.location_and_scale
            if abs(value - location) > _TAIL * scale:
                conflicts[int(at[0])] = location
        elif not site.is_default and min(prior.shares_beside(value)) < _TAIL_SHARE:
            conflicts[int(at[0])] = prior.quantile(0.5)
    return conflicts


def within_bounds(structure: Structure, values: Floats) -> Floats:
    """Values, with any leading shape, with the prior's median for each that it rules out."""
    values = values.copy()
    for site, at in positions(structure.program).items():
        prior, own = site.prior, values[..., at]
        if (is_outside := ~((prior.lower < own) & (own < prior.upper))).any():
            values[..., at] = np.where(is_outside, prior.quantile(0.5) if prior.proper else prior.lower + 1, own)
    return values


def cautious_guess(structure: Structure, guess: Floats) -> Floats:
    """No slopes and tiny group effects. Every row then has a typical mean, which any link allows."""
    program, cautious = structure.program, guess.copy()
    where, sites = positions(program), program.sites.predictors[0]
    if sites.intercept and sites.intercept.role == "intercept" and _is_unbounded_coefficient(sites.intercept):
        cautious[where[sites.intercept]] = np.median(program.family.working_response(structure.design.response))
    for site in program.sites:
        if site.role == "sd":
            cautious[where[site]] -= 5
        elif site.role == "coefficient" and _is_unbounded_coefficient(site) and sites.intercept:
            cautious[where[site]] = 0
    return cautious


def sigma_tilt(structure: Structure) -> Floats:
    """With nearly as many coefficients as rows, the joint mode lies at sigma = 0, far from the mass.

    Integrating k coefficients out would multiply the density by about sigma^k, which this tilt does instead.
    """
    tilt, count = np.zeros(structure.num_sampled), row_weights(structure.design.response).sum()
    num_coefficients = 0 if structure.blocks else len(structure.inputs[0].basis)
    for site, at in positions(structure.program).items():
        if site.name == "sigma" and site.prior.upper == np.inf and 2 * num_coefficients >= count:
            tilt[at] = min(num_coefficients, count)
    return tilt


def guess_from_data(structure: Structure) -> Floats:
    """θ in its natural units, with a correlation matrix as its pairs."""
    program, response = structure.program, structure.design.response
    family, where = program.family, positions(program)
    guess = np.zeros(structure.num_globals)
    for linear in structure.inputs:
        if linear.parameter:
            guess[linear.columns] = linear.origin
        for number, term in linear.terms:
            sizes = np.sqrt((term.matrix**2).mean(axis=0))
            for site, size in zip(program.sites.terms[number].sds, sizes, strict=True):
                guess[where[site]] = 0.5 * linear.unit / (size or 1)
    auxiliary = {parameter.name: parameter for parameter in family.auxiliary}
    for site in program.sites.auxiliary:
        is_residual_sd = site.name == "sigma" and structure.is_exact
        guess[where[site]] = (
            structure.inputs[0].unit
            if is_residual_sd
            else auxiliary[site.name].initial(family, program.design.response)
        )
    if (intercept := program.sites.predictors[0].intercept) and intercept.role == "thresholds":
        guess[where[intercept]] = family.initial_thresholds(response)  # type: ignore[attr-defined]
    return within_bounds(structure, guess)


def unconstrain(structure: Structure, guess: Floats) -> Floats:
    values = {}
    for site, at in positions(structure.program).items():
        own = torch.tensor(guess[..., at])
        if site.role == "correlation":
            values[site.name] = correlation_factor(own, site.dimension)
        else:
            values[site.name] = own if site.role == "thresholds" else own[..., 0]
    return GlobalCoordinates(structure).unconstrain(values).numpy()


def _spread(structure: Structure) -> Floats:
    """T with T T' = (X'X / unit² + prior precision)⁻¹ for the unbounded coefficients, by QR."""
    sites = [site for site in structure.program.sites for _ in range(site.size)]
    scale = _UNIT_FREE_SPREAD * np.eye(len(sites))
    for linear in structure.inputs:
        own = [k for k, at in enumerate(linear.columns) if _is_unbounded_coefficient(sites[at])]
        if own and linear.parameter:
            at = linear.columns[own]
            prior_part = np.diag([1 / sites[each].prior.location_and_scale[1] for each in at])
            root = np.linalg.qr(np.vstack([linear.rotation[:, own] / linear.unit, prior_part]), mode="r")
            scale[np.ix_(at, at)] = solve_triangular(root, np.eye(len(own)))
    return scale


def _is_unbounded_coefficient(site: Site) -> bool:
    return site.role in ("intercept", "coefficient") and site.prior.is_unbounded


def _check_residuals_vary(structure: Structure) -> None:
    """With no residual the likelihood grows without bound as sigma shrinks, unless the prior holds it off."""
    program, linear = structure.program, structure.inputs[0]
    sigma = next((site.prior for site in program.sites.auxiliary if site.name == "sigma"), None)
    if not (structure.is_exact and sigma and sigma.lower == 0 and sigma.kind not in ("lognormal", "inv_gamma")):
        return
    values = program.family.working_response(structure.design.response)
    is_perfect = np.abs(values - linear.offset).max() <= 1e-14 * np.abs(values).max()
    if is_perfect and row_weights(structure.design.response).sum() > len(linear.columns):
        raise DataError(
            f"The response {structure.design.response.name!r} is constant, or the predictors fit it exactly, so "
            "sigma has no posterior. Check that the response is the right column and is not among the predictors."
        )
