"""First guesses at a regression's global parameters and their spread, from least squares and the priors."""

import numpy as np
import torch
from scipy.linalg import solve_triangular

from torchbayes.densities.density import Geometry
from torchbayes.errors import DataError
from torchbayes.formula.design import Floats
from torchbayes.priors import Prior
from torchbayes.program.sites import Site
from torchbayes.structure.coordinates import GlobalCoordinates
from torchbayes.structure.inputs import positions
from torchbayes.structure.merging import row_weights
from torchbayes.structure.model import Structure

# The spread assumed for a parameter on the log or logit scale, until the curvature says otherwise.
_UNIT_FREE_SPREAD = 0.1


def first_guesses(structure: Structure) -> list[Geometry]:
    """One from the data and, where a prior is far from that, one from the prior: either may be the main mode."""
    _check_residuals_vary(structure)
    where = positions(structure.program)
    from_data = _from_data(structure)
    from_priors = from_data.copy()
    for site, at in where.items():
        prior = site.prior
        if site.role in ("correlation", "thresholds"):
            continue
        if not prior.lower < from_data[at[0]] < prior.upper:
            from_data[at] = from_priors[at] = prior.quantile(0.5) if prior.proper else prior.lower + 1
        elif not site.is_default and prior.is_far_from(from_data[at[0]]):
            from_priors[at] = prior.quantile(0.5)
    guesses = [from_data] if np.array_equal(from_data, from_priors) else [from_data, from_priors]
    scale = _spread(structure)
    return [Geometry(_unconstrain(structure, guess), scale, np.zeros(0)) for guess in guesses]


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
    num_coefficients = len(structure.inputs[0].basis)
    for site, at in positions(structure.program).items():
        if site.name == "sigma" and site.prior.upper == np.inf and 2 * num_coefficients >= count:
            tilt[at] = min(num_coefficients, count)
    return tilt


def _from_data(structure: Structure) -> Floats:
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
    return guess


def _unconstrain(structure: Structure, guess: Floats) -> Floats:
    values = {}
    for site, at in positions(structure.program).items():
        if site.role == "correlation":
            values[site.name] = torch.eye(site.dimension, dtype=torch.float64)
        else:
            values[site.name] = torch.tensor(guess[at] if site.role == "thresholds" else guess[at[0]])
    return GlobalCoordinates(structure.program.sites).unconstrain(values).numpy()


def _spread(structure: Structure) -> Floats:
    """T with T T' = (X'X / unit² + prior precision)⁻¹ for the unbounded coefficients, by QR."""
    sites = [site for site in structure.program.sites for _ in range(site.size)]
    scale = _UNIT_FREE_SPREAD * np.eye(len(sites))
    for linear in structure.inputs:
        own = [k for k, at in enumerate(linear.columns) if _is_unbounded_coefficient(sites[at])]
        if own and linear.parameter:
            at = linear.columns[own]
            prior_part = np.diag([1 / _width(sites[each].prior) for each in at])
            root = np.linalg.qr(np.vstack([linear.rotation[:, own] / linear.unit, prior_part]), mode="r")
            scale[np.ix_(at, at)] = solve_triangular(root, np.eye(len(own)))
    return scale


def _is_unbounded_coefficient(site: Site) -> bool:
    return site.role in ("intercept", "coefficient") and site.prior.lower == -site.prior.upper == -np.inf


def _width(prior: Prior) -> float:
    """Every unbounded kind of prior has its scale as its last argument."""
    return prior.arguments[-1] if prior.proper else np.inf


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
