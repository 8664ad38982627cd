"""Bayes factors, from each model's marginal likelihood."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch

from torchbayes.analysis.checks import check_posterior, is_same
from torchbayes.analysis.exact_draws import FEWEST_DRAWS, target_of, with_nuts_draws
from torchbayes.analysis.result import Result
from torchbayes.analysis.rows import Rows, check_same_rows
from torchbayes.errors import DiagnosticWarning, InputError, PriorError, listing, warn
from torchbayes.formula.latent import MEASUREMENTS
from torchbayes.inference.bridge_sampling import Integral, has_moved, integrate
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.nuts.several_modes import can_mix, unvisited_modes, weigh
from torchbayes.inference.targets import Target
from torchbayes.model import Program, PyroProgram
from torchbayes.model.prior_draws import check_priors_are_proper
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.numerics.threads import serial_blas
from torchbayes.priors.distribution import PriorDistribution
from torchbayes.results import Fit
from torchbayes.results.diagnostics import MIN_ESS
from torchbayes.results.pooled import check_has_rows

# Past this the proposal hardly overlaps the posterior, and the error is itself underestimated.
_MAX_ERROR = 0.2
_FAR_TOO_LITTLE = 5.0  # In nats below the main mode's Laplace approximation.


@dataclass(frozen=True, repr=False)
class BayesFactor(Result):
    """
    Attributes:
        log_marginals: The log marginal likelihoods of the first model and of the second.
        errors: Their Monte Carlo standard errors.
        problems: Sentences that say why the estimate is not to be trusted, and what to do.
    """

    log_marginals: tuple[float, float]
    errors: tuple[float, float]
    problems: list[str]

    @property
    def log_bf10(self) -> float:
        """Above zero where the data favour the first model."""
        return self.log_marginals[0] - self.log_marginals[1]

    @property
    def error(self) -> float:
        """The Monte Carlo standard error of `log_bf10`."""
        return math.hypot(*self.errors)

    @property
    def bf10(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_bf10))

    def __str__(self) -> str:
        lines = [
            f"Bayes factor of the first model over the second: {self.bf10:.3g}",
            f"log_bf10: {self.log_bf10:.3f} (Monte Carlo error {self.error:.3f})",
            "Log marginal likelihoods: {:.3f} and {:.3f}".format(*self.log_marginals),
        ]
        return "\n".join([*lines, *self.problems])


def bayes_factor(fit1: Fit, fit0: Fit, *, seed: int | None = None) -> BayesFactor:
    """How many times likelier the data are under the first model than under the second, by bridge sampling.

    Both models need proper priors, and the result depends strongly on their widths. Bridge sampling needs
    exact draws, so for a fit by SVI or on a grid, NUTS is run here and its draws are used instead.
    """
    result = estimate_bayes_factor(fit1, fit0, seed)
    if result.problems:
        warn(" ".join(result.problems), DiagnosticWarning)
    return result


def estimate_bayes_factor(fit1: Fit, fit0: Fit, seed: int | None) -> BayesFactor:
    """Without the warning."""
    fits, streams = {"fit1": fit1, "fit0": fit0}, seed_sequence(seed).spawn(2)
    sources = [_checked_source(name, fit) for name, fit in fits.items()]
    check_same_rows("A Bayes factor", {name: Rows.of(fit) for name, fit in fits.items()})
    ones, zeros = _measured(fit1), _measured(fit0)
    if unshared := [name for name in ones | zeros if not is_same(ones.get(name), zeros.get(name))]:
        raise InputError(
            f"Only one of the models has {listing(unshared)} with these measurements, which are part of the data that "
            "it explains. Keep the term in both, with the prior constant(0) on its coefficient in the null model."
        )
    integrals, problems = [], []
    for (name, fit), source, stream in zip(fits.items(), sources, streams, strict=True):
        integral, found = _log_marginal(fit, source, stream)
        integrals.append(integral)
        problems += [f"The marginal likelihood of {name} is not to be trusted. {each}" for each in found[:1]]
    first, second = integrals
    return BayesFactor((first.log_value, second.log_value), (first.error, second.error), problems)


def _measured(fit: Fit) -> dict[str, Floats]:
    """The values under `me()`, and each row's share of one."""
    own = (
        (rows.special(MEASUREMENTS) for rows in fit.program.design.predictors if rows.is_latent)
        if fit.is_regression
        else ()
    )
    return {each.details.label: each.matrix[:, [0, 3]] for each in own if each.details.source is None}


@serial_blas()
def _log_marginal(fit: Fit, source: Program | PyroProgram, seed: np.random.SeedSequence) -> tuple[Integral, list[str]]:
    if fit.method == "exact":
        return Integral(float(sum(chunk[0].sum() for chunk in fit.log_lik_chunks())), 0.0), []
    for_chains, for_proposals = seed.spawn(2)
    targets, rng = (target := target_of(source)).at_modes(CHAINS), np.random.default_rng(for_proposals)
    if can_mix(targets):
        mixture = weigh(targets, max(FEWEST_DRAWS, fit.num_draws // CHAINS), seed=for_chains, cores=CHAINS)
        integral, problems = mixture.integral, mixture.problems
    else:
        # A Pyro model is traced again, for the far larger batches of the bridge.
        for_bridge = target if isinstance(source, Program) else target_of(source)
        integral = _integral_of(fit, for_bridge, rng) if fit.method == "nuts" else Integral(-math.inf, math.inf)
        # The draws of a saved fit, or of chains that `init` placed, can be those of a minor mode.
        if not integral.log_value > (main.log_mass - _FAR_TOO_LITTLE if (main := targets[0].mode) else -math.inf):
            fit = with_nuts_draws(fit, target, for_chains)
            integral = _integral_of(fit, for_bridge, rng)
        problems = unvisited_modes(targets, fit.posterior)
        problems += fit.diagnostics.problems
    if not integral.error <= _MAX_ERROR:
        problems.append(f"Its Monte Carlo error is at least {integral.error:.2f}. Use fit_nuts with more draws.")
    return integral, problems


def _integral_of(fit: Fit, target: Target, rng: np.random.Generator) -> Integral:
    points = target.points(fit.posterior)
    if not has_moved(points):
        raise InputError(f"The chains did not move, so there is nothing to integrate. {fit.diagnostics.problems[0]}")
    return integrate(target.density, points, rng)


def _checked_source(name: str, fit: Fit) -> Program | PyroProgram:
    check_posterior("bayes_factor", fit)
    check_has_rows(fit, "bayes_factor")
    if fit.whole:
        raise InputError(f"{name} is one response's part of a fit, which has no marginal likelihood. Pass the whole.")
    source = fit.source
    if isinstance(source, Program):
        check_priors_are_proper(source, f"A Bayes factor for {name}")
    elif isinstance(source, PyroProgram):
        with isolated_pyro():
            values = source.site_values(fit.posterior.values[0, :1])
            nodes = source.run({site: value[0] for site, value in values.items()}).nodes
        if flat := [site for site in values if _is_flat(nodes[site]["fn"]) or nodes[site]["mask"] is False]:
            raise PriorError(
                f"A Bayes factor for {name} needs proper priors, but the prior is flat for "
                f"{listing(flat, 20)}. Draw each from a proper distribution."
            )
    else:
        raise InputError(f"{name} is a saved fit of a Pyro model, which keeps no density. Fit the model again.")
    if fit.method == "nuts" and fit.num_draws < MIN_ESS:
        raise InputError(f"{name} has {fit.num_draws} draws, too few for a Bayes factor. Raise draws.")
    return source


def _is_flat(distribution: Any) -> bool:
    if isinstance(distribution, PriorDistribution):
        return not distribution.prior.proper
    if isinstance(distribution, dist.MaskedDistribution) and not torch.as_tensor(distribution._mask).all():
        return True
    inner = getattr(distribution, "base_dist", None)
    return isinstance(distribution, dist.ImproperUniform) or (inner is not None and _is_flat(inner))
