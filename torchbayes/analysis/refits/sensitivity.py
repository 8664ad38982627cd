"""How far the posterior moves under other priors."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from torchbayes.analysis.evidence import estimate_bayes_factor
from torchbayes.analysis.refits.results import BASELINE, PriorSensitivity
from torchbayes.analysis.refits.running import Fitter, Method, program_of, run_refits, warn_once
from torchbayes.errors import InputError, PriorError, check_probability
from torchbayes.interface import Regression
from torchbayes.model import Program
from torchbayes.model.prior_draws import check_priors_are_proper
from torchbayes.model.program import assemble, parse_priors
from torchbayes.priors import Prior
from torchbayes.results import Fit

Priors = Mapping[str, object]


def prior_sensitivity(
    model: Regression | Fit,
    priors: Mapping[str, Priors] | Sequence[Priors] | Priors,
    *,
    null: Regression | Fit | None = None,
    prob: float = 0.95,
    method: Method = "nuts",
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **options: Any,
) -> PriorSensitivity:
    """Fit the model under its own priors, as "baseline", and under each alternative.

    Args:
        priors: The alternatives by name, such as `{"tight": {"b": "normal(0, 0.1)"}}`; or a list of them; or
            just one. Each replaces the prior of every parameter that its keys reach, and keeps the rest.
        null: A simpler model of the same rows. Under each prior, the Bayes factor against it is found by bridge
            sampling. An alternative also sets those of the null model's priors that its keys reach.
        prob: Of the intervals.
        options: For `fit_nuts` or `fit_svi`.
    """
    program = program_of(model, "prior_sensitivity")
    check_probability("prob", prob)
    alternatives: dict[str, Priors] = {BASELINE: {}} | _named(priors)
    programs = {name: _with_priors(program, name, each) for name, each in alternatives.items()}
    nulls: dict[str, Program] = {}
    if null is not None:
        simpler = program_of(null, "prior_sensitivity")
        for name, each in alternatives.items():
            nulls[name] = _with_priors(simpler, name, {key: each[key] for key in each if key in simpler.sites.keys})
            for model_of_two in (programs[name], nulls[name]):
                check_priors_are_proper(model_of_two, f"A Bayes factor under {name!r}")
    results, refits = run_refits(
        {name: partial(_summarise, each, nulls.get(name), prob) for name, each in programs.items()},
        label="Priors",
        method=method,
        options=options,
        seed=seed,
        executor=executor,
        progress=progress,
    )
    summaries, draws, factors = ({name: each[part] for name, each in results.items()} for part in range(3))
    baseline = summaries.get(BASELINE, next(iter(summaries.values())) * np.nan)
    table = pd.concat({name: _moves(summary, baseline) for name, summary in summaries.items()}, names=["prior"])
    evidence = pd.DataFrame.from_dict(factors, "index").rename_axis("prior") if nulls else None
    return warn_once(PriorSensitivity(**vars(refits), table=table, draws=draws, prob=prob, bayes_factors=evidence))


def _named(priors: Any) -> dict[str, Priors]:
    if isinstance(priors, Mapping) and not any(isinstance(each, Mapping) for each in priors.values()):
        priors = [priors]
    alternatives = list(priors.values()) if isinstance(priors, Mapping) else priors
    is_list = isinstance(alternatives, Sequence) and len(alternatives) > 0
    if not is_list or not all(isinstance(each, Mapping) and each for each in alternatives):
        raise InputError(
            "priors must hold one or more alternatives, each a dict of priors, such as "
            "{'tight': {'b': 'normal(0, 0.1)'}, 'wide': {'b': 'normal(0, 10)'}}."
        )
    if isinstance(priors, Mapping):
        names = [str(name) for name in priors]
    else:
        names = [", ".join(f"{key} ~ {prior}" for key, prior in each.items()) for each in alternatives]
    if len({BASELINE, *names}) <= len(names):
        raise InputError(f"Each alternative needs a name of its own, other than {BASELINE!r}. Rename them.")
    return dict(zip(names, alternatives, strict=True))


def _with_priors(program: Program, name: str, priors: Priors) -> Program:
    if not priors:
        return program
    # As defaults, the model's own priors give way to any key: `b` also replaces one that was set as `b_x`.
    current: dict[str, Any] = {site.name: site.prior for site in program.sites}
    current |= {name: prior for site in program.sites for name, prior in site.own_priors.items()}
    current |= _shrinkage(program)
    try:
        changed = assemble(program.specification, program.encoder, parse_priors(priors), defaults=current)
    except PriorError as error:
        raise PriorError(f"In the alternative {name!r}: {error}") from None
    return replace(changed, design=program.design, user_priors={**changed.user_priors, **_shrinkage(changed)})


def _shrinkage(program: Program) -> dict[str, Prior]:
    """By the key of their class, the priors that a formula's coefficients share. No block holds them."""
    return {
        "b" + f"_{each.parameter}" * (each.parameter != "mu"): each.population.shrunk.prior
        for each in program.sites.predictors
        if each.population.shrunk
    }


def _summarise(
    program: Program, null: Program | None, prob: float, fitter: Fitter
) -> tuple[tuple[Any, ...], list[str]]:
    fit = fitter(program)
    evidence, problems = {}, fit.diagnostics.problems
    if null is not None:
        factor = estimate_bayes_factor(fit, fitter(null), fitter.seed)
        evidence = {name: getattr(factor, name) for name in ("bf10", "log_bf10", "error")}
        problems = [*problems, *factor.problems]
    return (fit.summary(prob=prob), fit.draws(groups=False)[list(fit.main_names)], evidence), problems


def _moves(summary: pd.DataFrame, baseline: pd.DataFrame) -> pd.DataFrame:
    error = 0.0 if summary is baseline else np.hypot(summary["mcse"], baseline["mcse"])
    unit = baseline["sd"].where(baseline["sd"] > 0)  # A constant has none.
    return summary[["mean", "sd", "lower", "upper"]].assign(
        mean_shift=(summary["mean"] - baseline["mean"]) / unit,
        shift_mcse=error / unit,
        sd_ratio=summary["sd"] / unit,
    )
