"""The Bayes factor of a point hypothesis: the posterior density there over the prior's (Dickey 1971)."""

import math
from collections.abc import Callable
from itertools import compress

import numpy as np
import torch
from scipy import optimize, special

from torchbayes.analysis.claims import Claim
from torchbayes.errors import DiagnosticWarning, InputError, PriorError, listing, warn
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Block, Scalar
from torchbayes.priors import Prior
from torchbayes.terms import Shrunk

_PRIOR_DRAWS = 40_000
_NARROWEST_KERNEL = 0.3  # In sds.
_KERNEL_AT_EDGE = 0.7  # Wider, since it has draws on one side only.
_DRAWS_IN_KERNEL = 400
_FEWEST_BEYOND = 5


def log_bf01_from_draws(posterior: Floats, prior: Floats) -> float:
    """Both are draws of the difference that the hypothesis says is zero."""
    if not prior.min() < 0 < prior.max():
        raise PriorError(
            "The prior's draws all lie on one side of the hypothesis, so its density there is unknown. "
            "Set a prior that covers that value, or test a direction with < or >."
        )
    return _log_density_at_zero(posterior, "posterior") - _log_density_at_zero(prior, "prior")


def log_bf01(program: Program, claim: Claim, draws_of: Callable[[str], Floats]) -> float:
    """Under a regression's own priors. `draws_of` gives the posterior's draws of a name."""
    sites, difference = _sites_behind(program, claim.names), claim.difference(draws_of)
    if flat := [site.name for site in sites if not site.is_proper]:
        raise PriorError(
            f"A Bayes factor needs proper priors, but the prior is flat for {listing(flat, 20)}. Set one for "
            f"each, such as priors={{{flat[0]!r}: 'normal(0, 1)'}}, or test a direction with < or >."
        )
    if not (free := [site for site in sites if site.size]):
        raise PriorError(
            f"{listing(claim.names)} is held constant, so there is nothing to test. Give it another prior."
        )
    is_of_one_number = len(free) == 1 and isinstance(free[0], Scalar)
    if is_of_one_number and (value := _root(draws_of(free[0].name), difference)) is not None:
        return _log_bf01_of_site(free[0], draws_of(free[0].name), value)
    return log_bf01_from_draws(difference, claim.difference(_prior_draws(program, sites).__getitem__))


def check_is_not_shrunk(program: Program, names: tuple[str, ...]) -> None:
    for term in (term for term in program.sites.terms if isinstance(term, Shrunk)):
        if shrunk := [name for name in names if name in term.names]:
            raise PriorError(
                f"{listing(shrunk)} has the prior {term.prior}, whose spike at zero is too sharp for a ratio of "
                "densities. Fit the model without it and use bayes_factor, or test a direction with < or >."
            )


def _sites_behind(program: Program, names: tuple[str, ...]) -> list[Block]:
    needs = {name: [site] for site in program.sites for name in site.parameter_names}
    for each in (predictor.population for predictor in program.sites.predictors):
        is_uncentred = np.abs(each.centre) > 1e-12
        if each.shrunk:  # Its scales may be in units of sigma.
            uncentred = [*each.shrunk.blocks, *program.sites.family_blocks] * bool(is_uncentred.any())
        else:
            uncentred = list(compress(each.slopes, is_uncentred))
        needs |= {name: [*each.intercepts, *uncentred] for name in each.uncentred_names}
    if effects := [name for name in names if name not in needs]:
        raise InputError(
            f"A group effect, or another product of a scale such as {effects[0]!r}, has no prior of its own, so it "
            "cannot be tested with =. Test a direction with < or >, or test the sd."
        )
    return list(dict.fromkeys(site for name in names for site in needs[name]))


def _prior_draws(program: Program, sites: list[Block]) -> dict[str, Floats]:
    """Sites are independent under the prior, so the others, which may be flat, are left at zero."""
    rng, names = np.random.default_rng(0), program.parameter_names
    values = program.site_values(np.zeros((_PRIOR_DRAWS, len(names))))
    values |= {site.name: torch.from_numpy(site.draw(rng, (_PRIOR_DRAWS,))) for site in sites}
    return dict(zip(names, program.parameters(values).T, strict=True))


def _root(draws: Floats, difference: Floats) -> float | None:
    """The parameter's value under the hypothesis, if that is linear in it."""
    low, high = draws.argmin(), draws.argmax()
    if difference[low] == difference[high]:
        return None
    in_units = difference * (draws[high] - draws[low]) / (difference[high] - difference[low])
    roots, tolerance = draws - in_units, 1e-6 * np.ptp(draws)
    if np.ptp(roots) > tolerance:
        return None
    return 0.0 if abs(roots[low]) < tolerance else float(roots[low])


def _log_bf01_of_site(site: Block, draws: Floats, value: float) -> float:
    """The prior's density is exact here, and the posterior's estimate respects the bounds."""
    prior = site.prior
    log_prior = float(prior.log_density(value))
    if not (math.isfinite(log_prior) and _has_limit(prior, value, 1e-9 * np.ptp(draws))):
        raise PriorError(
            f"The prior {prior} of {site.name} has no finite, positive density at {value:g}. "
            "Set one that has, such as a normal, or test a direction with < or >."
        )
    if value in (prior.lower, prior.upper):
        distances = np.abs(draws - value)
        if (distances < 0.25 * draws.std()).sum() >= _FEWEST_BEYOND:
            return _log_density_at_edge(distances, prior.upper - prior.lower) - log_prior
        return _log_density_at_zero(draws - value, "posterior") - log_prior
    # On the log or logit scale there is no edge either.
    bounds = [(sign, bound) for sign, bound in [(1, prior.lower), (-1, prior.upper)] if math.isfinite(bound)]
    if not bounds:
        return _log_density_at_zero(draws - value, "posterior") - log_prior
    stretched = np.sum([sign * np.log((draws - bound) / (value - bound)) for sign, bound in bounds], axis=0)
    slope = sum(1 / abs(value - bound) for _, bound in bounds)
    return _log_density_at_zero(stretched, "posterior") + math.log(slope) - log_prior


def _has_limit(prior: Prior, value: float, step: float) -> bool:
    """Whether the density settles as it nears the value, which a gamma or lognormal's does not at zero."""
    beside = prior.log_density(value + (-step if value == prior.upper else step))
    return bool(abs(beside - prior.log_density(value)) < 0.01)


def _log_density_at_edge(distances: Floats, room: float) -> float:
    """Of draws from 0 to `room`, at 0. By the same local likelihood, which has no bias for a truncated normal.

    Near the edge, the log density is a + b x + c x². Under the kernel K, b and c maximise the weighted likelihood, and
    then a = log mean K(draws) - log ∫ K(x) exp(b x + c x²) dx.
    """
    width = _KERNEL_AT_EDGE * np.subtract(*np.quantile(distances, [0.75, 0.25])) / 1.349
    width = max(width, np.quantile(distances, min(0.25, _DRAWS_IN_KERNEL / len(distances))))
    x, (nodes, sizes) = distances / width, special.roots_legendre(100)
    end = min(room / width, 8.0)
    nodes, sizes, kernel = end * (nodes + 1) / 2, end * sizes / 2, np.exp(-0.5 * x**2)
    moments = np.array([x, x**2]) @ kernel / kernel.sum()

    def log_integral(slopes: Floats) -> float:
        return special.logsumexp(slopes @ [nodes, nodes**2] - 0.5 * nodes**2, b=sizes)

    best = optimize.minimize(lambda slopes: log_integral(slopes) - slopes @ moments, np.zeros(2)).x
    return float(math.log(kernel.mean() / width) - log_integral(best))


def _log_density_at_zero(draws: Floats, role: str) -> float:
    """By local likelihood with a quadratic log density (Loader 1996; Hjort and Jones 1996).

    Under a normal kernel of width h, let the weighted draws have mean m and variance v. The estimate is the
    kernel estimate times (h / √v) exp(-m² / 2v). For normal draws it has no smoothing bias.
    """
    lower, upper = np.quantile(draws, [0.25, 0.75])
    if not lower < upper:
        raise InputError(f"The hypothesis is constant in most {role} draws, so it has no density.")
    if min((draws < 0).sum(), (draws > 0).sum()) < _FEWEST_BEYOND:
        warn(
            f"Hardly any {role} draws reach the hypothesis, so its density there is extrapolated and bf01 "
            "may be off by orders of magnitude. For a precise figure, fit both models and use bayes_factor.",
            DiagnosticWarning,
        )
    scale = (upper - lower) / 1.349
    standard, width = draws / scale, _NARROWEST_KERNEL
    while True:
        log_kernel = -0.5 * (standard / width) ** 2
        weights = special.softmax(log_kernel)
        if 1 / (weights @ weights) >= min(_DRAWS_IN_KERNEL, len(draws) / 2):
            break
        width *= 1.2
    mean = weights @ standard
    variance = weights @ (standard - mean) ** 2
    log_mass = special.logsumexp(log_kernel) - math.log(len(draws) * scale)
    return float(log_mass - 0.5 * (math.log(2 * math.pi * variance) + mean**2 / variance))
