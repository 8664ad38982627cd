"""First guesses at a regression's global parameters and their spread, from least squares and the priors."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from torchbayes.coordinates.merging import row_weights
from torchbayes.coordinates.structure import Structure
from torchbayes.engines.density import Geometry
from torchbayes.errors import DataError
from torchbayes.families import Mixture
from torchbayes.inference.pilot.memberships import Memberships
from torchbayes.model.likelihood import Constant
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values
from torchbayes.terms import RecordedTerm, ScaledTerm

# The spread assumed for a parameter on the log or logit scale, until the curvature says otherwise.
_UNIT_FREE_SPREAD = 0.1
_USUAL_DF = 10.0


def first_guess(structure: Structure) -> Geometry:
    _check_residuals_vary(structure)
    return Geometry(
        point_of(structure, guess_from_data(structure)), _spread(structure), np.ones(structure.coordinates.num_diagonal)
    )


def guess_from_data(structure: Structure) -> dict[str, Floats]:
    program = structure.program
    guess: dict[str, Any] = {}
    for linear in structure.inputs:
        guess |= linear.start(linear.origin)
        for number, term in linear.groups:
            group, sizes = program.sites.groups[number], np.sqrt((term.matrix**2).mean(axis=0))
            sizes = sizes * (1 if term.covariance is None else np.sqrt(term.covariance.diagonal().mean()))
            guess |= {sd.name: 0.5 * linear.unit / (size or 1) for sd, size in zip(group.sds, sizes, strict=True)}
            guess |= {block.name: np.eye(block.dimension) for block in (*group.correlations, group.shared) if block}
            guess |= {group.df.name: np.asarray(_USUAL_DF)} if group.df else {}
    for likelihood, response in zip(program.sites.likelihoods, program.design.responses, strict=True):
        for parameter in likelihood.parameters:
            guess |= parameter.start(response)
    for likelihood, response in zip(program.sites.likelihoods, structure.design.responses, strict=True):
        if isinstance(likelihood.family, Mixture):
            memberships = Memberships(structure, likelihood, response)
            guess |= memberships.values(memberships.even())
    for recorded in (term for term in program.sites.terms if isinstance(term, RecordedTerm)):
        guess |= next(recorded.guesses(), {})
    if rescor := program.sites.rescor:
        guess[rescor.name] = np.eye(rescor.dimension)
    if structure.is_exact:
        guess["sigma"] = np.asarray(structure.inputs[0].unit)
    for linear in structure.inputs:
        for scaled, rotation in linear.by_term(linear.rotation):
            if isinstance(scaled, ScaledTerm):
                guess |= scaled.start_scales()
                if scaled.common_sd:
                    count = row_weights(structure.outcome_of(linear)[2]).sum()
                    size = np.linalg.norm(rotation * scaled.sds(guess)) / np.sqrt(count)
                    guess[scaled.common_sd.name] = np.asarray(0.5 * linear.unit / (size or 1))
    return allowed(structure, guess)


def allowed(structure: Structure, values: Values) -> dict[str, Floats]:
    return {block.name: block.nearest_allowed(values[block.name]) for block in structure.coordinates.blocks}


def point_of(structure: Structure, values: Values) -> Floats:
    """The coordinates of a guess, which the priors' bounds may rule out. A z of zero stands for an ε of zero."""
    coordinates = (
        replace(structure.coordinates, cavities=()) if structure.coordinates.cavities else structure.coordinates
    )
    return coordinates.unconstrain(allowed(structure, values))


def cautious_guess(structure: Structure, guess: Floats) -> Floats:
    """No slopes and tiny group effects. Every row then has a typical mean, which any link allows."""
    program, cautious, where = structure.program, guess.copy(), structure.coordinates.positions
    for sd in program.sites.sds:
        cautious[where[sd.name]] -= 5
    predictors = {each.parameter: each for each in program.sites.predictors}
    for linear in (linear for linear in structure.inputs if linear.parameter):
        predictor, (rows, likelihood, response) = predictors[str(linear.parameter)], structure.outcome_of(linear)
        if not (intercept := predictor.population.intercept):
            continue
        if intercept.is_movable and not intercept.shape:
            rough = likelihood.rough_eta(rows.role, response)
            cautious[where[intercept.name]] = np.median(rough)
        for block in predictor.coefficients:
            cautious[where[block.name]] *= not block.is_movable
    return cautious


def sigma_tilt(structure: Structure) -> Floats:
    """With nearly as many coefficients as rows, the joint mode lies at sigma = 0, far from the mass.

    Integrating k coefficients out would multiply the density by about sigma^k, which this tilt does instead.
    """
    tilt = np.zeros(structure.num_sampled)
    for linear in (linear for linear in structure.inputs if linear.parameter and not (structure.blocks or linear.wide)):
        rows, likelihood, response = structure.outcome_of(linear)
        sigma, count = likelihood.named.get("sigma"), row_weights(response).sum()
        is_free = isinstance(sigma, Constant) and sigma.block.prior.upper == np.inf
        if rows.is_mean and is_free and 2 * len(linear.basis) >= count:
            tilt[structure.coordinates.positions[sigma.block.name]] = min(len(linear.basis), count)  # type: ignore[union-attr]
    return tilt


def _spread(structure: Structure) -> Floats:
    """T with T T' = (X'X / unit² + prior precision)⁻¹ for the coefficients that move freely, by QR."""
    scale = _UNIT_FREE_SPREAD * np.eye(structure.num_dense)
    for rows, predictor in zip(structure.design.predictors, structure.program.sites.predictors, strict=True):
        for term in predictor.others:
            for block, column in zip(term.coefficients, term.column_of_each(rows).T, strict=True):
                if block.is_movable:
                    scale[structure.coordinates.positions[block.name]] /= column.std() or 1
    for linear in structure.inputs:
        for term in linear.scaled:
            at = structure.coordinates.positions[term.standard.name]
            at = at[at < len(scale)]
            scale[at, at] = 1
        if free := linear.free:
            at = np.array([structure.coordinates.positions[block.name][0] for block in free])
            prior_part = np.diag([1 / block.prior.location_and_scale[1] for block in free])
            root = np.linalg.qr(np.vstack([linear.free_directions / linear.unit, prior_part]), mode="r")
            scale[np.ix_(at, at)] = solve_triangular(root, np.eye(len(free)))
    return scale


def _check_residuals_vary(structure: Structure) -> None:
    """With no residual the likelihood grows without bound as sigma shrinks, unless the prior holds it off."""
    program, linear = structure.program, structure.inputs[0]
    sigma = next((block.prior for block in program.sites.family_blocks if block.name == "sigma"), None)
    if not (
        structure.is_exact and sigma and sigma.lower == 0 and sigma.kind not in ("lognormal", "inv_gamma", "constant")
    ):
        return
    values = program.family.working_response(structure.design.response)
    is_perfect = np.abs(values - linear.offset).max() <= 1e-14 * np.abs(values).max()
    if is_perfect and row_weights(structure.design.response).sum() > len(linear.origin):
        raise DataError(
            f"The response {structure.design.response.name!r} is constant, or the predictors fit it exactly, so "
            "sigma has no posterior. Check that the response is the right column and is not among the predictors."
        )
