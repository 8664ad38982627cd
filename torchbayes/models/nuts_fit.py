"""From a target to a NUTS fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchbayes.errors import InputError
from torchbayes.fit.convergence import plain_r_hat
from torchbayes.fit.diagnostics import Diagnostics, check_nuts
from torchbayes.fit.summary import chunks
from torchbayes.formula.design import Floats
from torchbayes.inference.sampling import Chains, NutsOptions, Run, dispersed_starts
from torchbayes.models.progress import progress_bar
from torchbayes.models.targets import RegressionTarget, Target
from torchbayes.program import Draws

Init = Mapping[str, object] | Sequence[Mapping[str, object]] | None
# With no target given, a run that diverges is thrown away and made again with smaller steps, as its user would.
# The metric is known by then, so the warm-up is short.
_REPEATED_WARMUP = 100
# Where this many diverge even with small steps, the cause is a wall that smaller ones will not mend.
_HOPELESS_SHARE = 0.005
_EFFECTS_CHECKED = 2


@dataclass(frozen=True)
class NutsRequest:
    chains: int
    draws: int
    warmup: int
    target_accept: float | None
    max_treedepth: int
    init: Init
    cores: int
    progress: bool


def run_nuts(
    target: Target, request: NutsRequest, seed: np.random.SeedSequence
) -> tuple[Draws, Run, Diagnostics, float]:
    """The draws, the run that they came from, its diagnostics, and the target acceptance rate that was used."""
    for_starts, for_chains, for_effects = seed.spawn(3)
    starts = _starts(target, request, np.random.default_rng(for_starts))
    rates = target.accept_rates if request.target_accept is None else (request.target_accept,)
    rates = rates if request.warmup else rates[:1]
    per_attempt = request.chains * (request.warmup + request.draws)
    with progress_bar("NUTS", total=per_attempt, unit="iterations", show=request.progress) as bar:
        options = NutsOptions(rates[0], request.max_treedepth, request.cores)
        chains = Chains(
            target.density,
            target.geometry,
            starts,
            options,
            seed=for_chains,
            on_progress=lambda done: bar.update(done - bar.n),
        )
        run, warmup = None, request.warmup
        for rate in rates:
            if run is not None:
                run, warmup = None, min(warmup, _REPEATED_WARMUP)
                bar.total += request.chains * (warmup + request.draws)
                bar.set_postfix_str(f"divergences: again with target_accept={rate}")
            chains.options = replace(options, target_accept=rate)
            chains.warm_up(warmup)
            run = chains.sample(request.draws)
            share = run.statistics["diverging"].mean()
            if share == 0 or (rate >= 0.99 and share > _HOPELESS_SHARE):
                break
    assert run is not None
    draws = target.draws(run.points, seed=for_effects, cores=request.cores)
    names, values = _checked(target, draws)
    return (
        draws,
        run,
        check_nuts(names, values, run.statistics, max_depth=request.max_treedepth, target_accept=rate),
        rate,
    )


def _starts(target: Target, request: NutsRequest, rng: np.random.Generator) -> Floats:
    starts = dispersed_starts(target.density, target.geometry, request.chains, rng)
    if request.init is None:
        return starts
    given = [request.init] * request.chains if isinstance(request.init, Mapping) else request.init
    if (
        not isinstance(given, Sequence)
        or len(given) != request.chains
        or not all(isinstance(each, Mapping) for each in given)
    ):
        raise InputError(
            f"init must be a dict such as {{'sigma': 1.0}}, or a list of {request.chains}, one for each chain."
        )
    starts = np.stack([target.with_values(*each) for each in zip(starts, given, strict=True)])
    if not (np.isfinite(starts).all() and np.isfinite(target.density(starts)[0]).all()):
        raise InputError(f"The posterior density is zero at init={request.init!r}. Keep each value within its bounds.")
    return starts


def _checked(target: Target, draws: Draws) -> tuple[list[str], Floats]:
    """Every global parameter and, of each term's sampled effects, those on which the chains agree least."""
    names, blocks = list(draws.names), [draws.values]
    if isinstance(target, RegressionTarget) and draws.values.shape[1] >= 4:
        half = draws.values.shape[1] // 2
        for stage in target.structure.stages:
            if stage is not target.structure.integrated:
                flat = draws.effects[stage.term].swapaxes(-1, -2).reshape(*draws.values.shape[:2], -1)
                pieces = (flat[:, : 2 * half, some] for some in chunks(flat.shape[-1], flat[..., 0].size))
                r_hat = np.concatenate(
                    [plain_r_hat(np.moveaxis(each.reshape(-1, half, each.shape[-1]), -1, 0)) for each in pieces]
                )
                worst = np.argsort(r_hat)[-_EFFECTS_CHECKED:]
                names += [target.source.effect_names(stage.term)[number] for number in worst]
                blocks.append(flat[..., worst])
    return names, np.concatenate(blocks, axis=-1)
