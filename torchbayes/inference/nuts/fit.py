"""From a target to a NUTS fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from torchbayes.errors import InputError, listing
from torchbayes.inference.modes.stranded_effects import stranded_effects
from torchbayes.inference.nuts.chains import dispersed_starts
from torchbayes.inference.nuts.runs import NutsRequest, Runner, Sample
from torchbayes.inference.nuts.several_modes import can_mix, mix, sample_parts, unvisited_modes
from torchbayes.inference.progress import progress_bar
from torchbayes.inference.targets import Target
from torchbayes.numerics.arrays import Floats

_REFERENCE_DRAWS = 100


def run_nuts(target: Target, request: NutsRequest, seed: np.random.SeedSequence) -> Sample:
    for_starts, for_runs = seed.spawn(2)
    with progress_bar("NUTS", total=None, unit="iterations", show=request.progress) as bar:
        targets, runner = target.at_modes(request.chains), Runner(request, for_runs, bar)
        starts = None if request.init is None else _starts(targets[0], request, np.random.default_rng(for_starts))
        if can_mix(targets):
            return mix(sample_parts(targets, runner), runner)
        main = targets[0]
        sample = runner.sample(main) if starts is None else runner.persist(main, runner.start(main, starts=starts))
        problems = stranded_effects(main.source, sample.draws) + unvisited_modes(targets, sample.draws)
        if not problems and starts is not None and sample.diagnostics.ok:
            problems += _strayed(sample, main, runner)
    return replace(sample, diagnostics=replace(sample.diagnostics, problems=problems + sample.diagnostics.problems))


def _starts(target: Target, request: NutsRequest, rng: np.random.Generator) -> Floats:
    starts = dispersed_starts(target.density, target.geometry, request.chains, rng)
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


def _strayed(sample: Sample, target: Target, runner: Runner) -> list[str]:
    """Chains that all start in a minor mode agree with each other. So they are compared with some at the main one."""
    if target.mode is None:
        return []
    request = replace(runner.request, draws=_REFERENCE_DRAWS, warmup=target.default_warmup)
    runner = replace(runner, request=request)
    reference = runner.draw(target, runner.start(target))
    (low, high), (start, end) = (
        np.quantile(each.draws.values, [0.1, 0.9], axis=(0, 1)) for each in (sample, reference)
    )
    if names := [
        name for name, is_apart in zip(sample.draws.names, (high < start) | (end < low), strict=True) if is_apart
    ]:
        return [
            f"The chains stayed near init, in another mode than the main one that the search found, which has other "
            f"values of {listing(names)}. Leave out init."
        ]
    return []
