"""Simulation-based calibration (Talts et al. 2018), ranking the log-likelihood too (Modrák et al. 2023)."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.refits.results import Calibration
from torchbayes.analysis.refits.running import Fitter, Method, program_of, run_refits, warn_once
from torchbayes.errors import DataError, InputError, check_count, check_probability
from torchbayes.interface import Regression
from torchbayes.interface.simulated_responses import fresh_responses, in_turn
from torchbayes.model import Draws, Program
from torchbayes.model.prior_draws import check_priors_are_proper
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Fit

_BY_HAND = "Draw data sets with model.simulate, and fit each."


def calibrate(
    model: Regression | Fit,
    *,
    simulations: int = 200,
    max_rank: int = 99,
    false_alarm_rate: float = 0.01,
    method: Method = "nuts",
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **options: Any,
) -> Calibration:
    """Check that a method finds this model's posterior, on responses simulated from its prior.

    Args:
        simulations: How many times to draw the truth, simulate the response and fit.
        max_rank: Each fit is thinned to this many draws. Keep it well below their effective sample size.
        false_alarm_rate: The most that the chance may be of failing a method that is right.
        options: For `fit_nuts` or `fit_svi`.
    """
    program = program_of(model, "calibrate")
    check_count("simulations", simulations, minimum=2)
    check_count("max_rank", max_rank)
    check_probability("false_alarm_rate", false_alarm_rate)
    check_priors_are_proper(program, "Calibration")
    parts = program.encoder.formula.parts
    if latents := [each.label for part in parts for each in part.latents]:
        raise InputError(
            f"Calibration keeps the predictors as they are, so it cannot simulate {latents[0]}. {_BY_HAND}"
        )
    if len(turns := list(in_turn(program))) > 1:
        raise InputError(
            f"Calibration keeps the predictors as they are, and {program.response_names[turns[1][0]]!r} has another "
            f"response among its own. {_BY_HAND}"
        )
    if unsuited := sorted({name for part in parts for name in part.additions} & {"weights", "cens", "dec"}):
        raise InputError(
            f"Calibration simulates the response, and {unsuited[0]}() does not say how. Calibrate the model without it."
        )
    numbers = {f"simulation {number}": number for number in range(simulations)}
    found, refits = run_refits(
        dict.fromkeys(numbers, partial(_rank_truth, program, max_rank)),
        label="Calibration",
        method=method,
        options=options,
        seed=seed,
        executor=executor,
        progress=progress,
    )
    ranks = pd.DataFrame(
        np.stack(list(found.values())),
        pd.Index([numbers[name] for name in found], name="simulation"),
        [*program.main_names, "log_likelihood"],
    )
    return warn_once(Calibration(**vars(refits), ranks=ranks, max_rank=max_rank, false_alarm_rate=false_alarm_rate))


def _rank_truth(program: Program, max_rank: int, fitter: Fitter) -> tuple[Integers, list[str]]:
    rng = np.random.default_rng(fitter.seed)
    for_truth, for_response, for_fit = rng.integers(2**62, size=3).tolist()
    truth = Regression.from_program(program).sample_prior(draws=1, seed=for_truth)
    responses = fresh_responses(program, truth.posterior, program.design, *seed_sequence(for_response).spawn(2))
    simulated = _with_simulated(program, responses)
    fit = replace(fitter, seed=for_fit)(simulated)
    drawn, true = _quantities(_thinned(fit, max_rank)), _quantities(replace(truth, source=simulated))
    # Ties are broken at random, which keeps the ranks uniform.
    return (drawn < true).sum(axis=0) + rng.integers((drawn == true).sum(axis=0) + 1), fit.diagnostics.problems


def _with_simulated(program: Program, drawn: list[Floats]) -> Program:
    responses, likelihoods = [], []
    for old, likelihood, values in zip(program.design.responses, program.sites.likelihoods, drawn, strict=True):
        if old.is_outside is not None:  # A drawn value stands in there, so that the old ones set no bound.
            values = np.where(old.is_outside == 1, values[old.is_outside.argmin()], values)
        if not np.isfinite(values).all():
            raise DataError("The simulated response is not finite. Set priors that keep it in a plausible range.")
        responses.append(response := replace(old, values=np.asarray(values, float)))
        likelihood.family.check_response(response, program.design.row_labels)
        # Past a bound that the response sets, as on `ndt`, the likelihood is zero. Cutting the prior there leaves
        # the posterior as it is, and spares the sampler a wall. Correlated responses have none, and share a block.
        likelihoods.append(likelihood if program.sites.rescor else likelihood.within_bounds_of(response))
    design, sites = (
        replace(program.design, responses=tuple(responses)),
        replace(program.sites, likelihoods=tuple(likelihoods)),
    )
    return replace(program, design=design, sites=sites)


def _thinned(fit: Fit, count: int) -> Fit:
    if count > fit.num_draws:
        raise InputError(f"max_rank={count} needs as many draws, but a fit has {fit.num_draws}. Raise draws.")
    posterior = fit.posterior
    chosen = np.divmod(np.arange(count) * fit.num_draws // count, posterior.values.shape[1])
    effects = tuple(each[chosen][None] for each in posterior.effects)
    return replace(fit, posterior=Draws(posterior.names, posterior.values[chosen][None], effects))


def _quantities(fit: Fit) -> Floats:
    """(draw, quantity). A method that ignored the data would rank the parameters well, but not the last."""
    log_likelihood = sum(chunk.sum(axis=1) for chunk in fit.log_lik_chunks())
    return np.column_stack([fit.posterior.values[0, :, : len(fit.main_names)], log_likelihood])
