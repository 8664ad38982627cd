"""From a target to an SVI fit."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine

from torchbayes.errors import InputError, listing
from torchbayes.fit import Diagnostics
from torchbayes.formula.design import Floats
from torchbayes.inference.elbo import BroadcastModel, Model, Particles
from torchbayes.inference.svi import Ascent, Problem, draw_from_guide, fit_own_guide, fit_users_guide
from torchbayes.models.guides import build_guide
from torchbayes.models.progress import progress_bar
from torchbayes.models.targets import RegressionTarget, Target, Values
from torchbayes.models.verdict import judge
from torchbayes.numerics.threads import serial_torch
from torchbayes.program import Draws
from torchbayes.program.pyro_state import default_device, isolated_pyro
from torchbayes.structure.merging import row_weights

GuideFactory = Callable[[Callable[[], object]], Callable[[], object]]
# However few draws are asked for, the guide is judged on this many.
_JUDGED_DRAWS = 1000
_WORTH_THREADS = 50_000


@dataclass(frozen=True)
class SviRequest:
    draws: int
    guide: str | GuideFactory
    max_steps: int | None
    batch_size: int | None
    cores: int
    progress: bool


def run_svi(
    target: Target, request: SviRequest, seed: np.random.SeedSequence
) -> tuple[Draws, Any, Floats, Diagnostics]:
    """The draws, the fitted guide, the ELBO at each step, and the diagnostics."""
    for_torch, for_batches, for_verdict = seed.spawn(3)
    program, count = target.pyro, max(request.draws, _JUDGED_DRAWS)
    problem = _problem(target, request.batch_size, np.random.default_rng(for_batches))
    ratios: list[Floats] = []

    def fresh_draws() -> Iterator[Values]:
        for values, log_ratios in draw_from_guide(problem.model, particles, program.latents, count):
            ratios.extend([] if log_ratios is None else [log_ratios])
            yield values

    with progress_bar("SVI", total=None, unit="steps", show=request.progress) as bar:

        def on_step(elbo: float) -> None:
            bar.set_postfix_str(f"ELBO {elbo:.2f}", refresh=False)
            bar.update()

        ascent = Ascent(request.max_steps, on_step)
        placement = nullcontext() if isinstance(request.guide, str) else default_device(program.device)
        threads = nullcontext() if program.cost >= _WORTH_THREADS else serial_torch()
        with (
            isolated_pyro(seed=int(for_torch.generate_state(1)[0]), device=program.device) as store,
            threads,
            placement,
        ):
            particles = _fit(target, problem, request.guide, ascent)
            draws = target.draws_from_sites(fresh_draws(), count)
        bar.set_postfix_str("checking the guide")
        if ascent.was_cut_short:
            problems = [f"SVI was stopped at step {ascent.num_steps:,}, before its ELBO had settled. Raise max_steps."]
        else:
            problems = judge(target, draws, seed=for_verdict, cores=request.cores)
        bar.set_postfix_str(f"ELBO {ascent.elbo[-1]:.2f}")

    kept = slice(request.draws)
    draws = Draws(draws.names, draws.values[:, kept], tuple(effects[:, kept] for effects in draws.effects))
    guide = particles.guide
    fitted = guide if isinstance(guide, torch.nn.Module) else _WithParameters(guide, store)
    return (
        draws,
        fitted,
        np.array(ascent.elbo),
        Diagnostics(problems, log_ratios=np.concatenate(ratios)[kept]),
    )


def _fit(target: Target, problem: Problem, kind: str | GuideFactory, ascent: Ascent) -> Particles:
    program = target.pyro
    guide, count = build_guide(target, kind) if isinstance(kind, str) else (kind(program.model), None)
    particles = Particles(guide, program.plate_depth, program.cost, program.device)
    if count is None:
        fit_users_guide(problem, particles, _users_parameters(guide, target), program.size, ascent)
    else:
        fit_own_guide(problem, particles, count, ascent, starts_far=not isinstance(target, RegressionTarget))
    return particles


def _problem(target: Target, batch_size: int | None, rng: np.random.Generator) -> Problem:
    if not isinstance(target, RegressionTarget):
        if batch_size is not None:
            raise InputError("batch_size needs a regression, whose rows are known. Leave it out for a Pyro model.")
        return Problem(BroadcastModel(target.pyro))
    design = target.structure.design
    if batch_size is None or batch_size >= design.num_rows:
        return Problem(target.pyro.model)

    def draw_batch() -> Model:
        batch = design.take(rng.choice(design.num_rows, batch_size, replace=False))
        response = replace(batch.response, weights=row_weights(batch.response) * design.num_rows / batch_size)
        return target.source.equations(replace(batch, response=response), target.device)

    return Problem(target.pyro.model, draw_batch)


def _users_parameters(guide: Any, target: Target) -> list[torch.Tensor]:
    """Run the guide once, which creates its parameters, and check that it covers the model."""
    if not callable(guide):
        raise InputError(
            f"guide must be a function from a Pyro model to a guide, such as AutoNormal; it gave {guide!r}."
        )
    nodes = poutine.trace(guide).get_trace().nodes
    if missing := [latent.name for latent in target.pyro.latents if latent.name not in nodes]:
        raise InputError(
            f"The guide does not sample {listing(missing)}. It must sample every latent site of the model."
        )
    if rough := [name for name, site in nodes.items() if site["type"] == "sample" and not _is_smooth(site)]:
        raise InputError(
            f"The guide's {listing(rough)} cannot be reparameterised. Use distributions that have `rsample`."
        )
    parameters = [value for _, value in pyro.get_param_store().named_parameters()]
    parameters += guide.parameters() if isinstance(guide, torch.nn.Module) else []
    if not parameters:
        raise InputError("The guide has no parameters to fit. Declare them with `pyro.param`.")
    return list({id(each): each for each in parameters}.values())


def _is_smooth(site: Any) -> bool:
    return site["is_observed"] or poutine.util.site_is_subsample(site) or site["fn"].has_rsample


@dataclass(frozen=True, eq=False)
class _WithParameters:
    """A guide function with the parameters that were fitted for it, which are not in Pyro's global store."""

    guide: Callable[..., object]
    store: Any

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        with pyro.get_param_store().scope(self.store):
            return self.guide(*args, **kwargs)
