"""From a target to an SVI fit."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import pyro
import torch
from pyro import poutine

from torchbayes.errors import InputError, listing
from torchbayes.inference.modes.stranded_effects import stranded_effects
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.progress import progress_bar
from torchbayes.inference.svi.ascent import Ascent, Problem, fit_own_guide, fit_users_guide
from torchbayes.inference.svi.built_in import build_guide
from torchbayes.inference.svi.forms import CompiledForm, Form, PyroForm
from torchbayes.inference.svi.guide_draws import draw_log_ratios
from torchbayes.inference.svi.verdict import judge, other_modes
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.model.pyro_state import default_device, isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import serial_torch
from torchbayes.results import Diagnostics

GuideFactory = Callable[[Callable[[], object]], Callable[[], object]]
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
    for_torch, for_batches, for_verdict, for_draws = seed.spawn(4)
    if request.batch_size is not None and not isinstance(target, RegressionTarget):
        raise InputError("batch_size needs a regression whose terms are all linear. Leave it out for any other model.")
    targets = target.at_modes(CHAINS)
    target, program = targets[0], target.pyro

    with progress_bar("SVI", total=None, unit="steps", show=request.progress) as bar:

        def on_step(elbo: float) -> None:
            bar.set_postfix_str(f"ELBO {elbo:.2f}", refresh=False)
            bar.update()

        ascent = Ascent(request.max_steps, on_step)
        placement = nullcontext() if isinstance(request.guide, str) else default_device(program.device)
        # Torch's threads spin between its operations, on the cores that a compiled density needs.
        is_serial = program.cost < _WORTH_THREADS or _can_compile(target, request)
        threads = serial_torch() if is_serial else nullcontext()
        with (
            isolated_pyro(seed=int(for_torch.generate_state(1)[0]), device=program.device) as store,
            threads,
            placement,
        ):
            guide, form = _fit(target, request, ascent, np.random.default_rng(for_batches))
            draws, judged = form.draw(request.draws, for_draws)
            log_ratios = draw_log_ratios(form.model, form.particles)
        bar.set_postfix_str("checking the guide")
        if ascent.was_cut_short:
            problems = [f"SVI was stopped at step {ascent.num_steps:,}, before its ELBO had settled. Raise max_steps."]
        else:
            for_modes, for_chains = for_verdict.spawn(2)
            problems = other_modes(targets, seed=for_modes, cores=request.cores)
            problems = problems or stranded_effects(target.source, judged)
            problems = problems or judge(target, judged, seed=for_chains, cores=request.cores)
        bar.set_postfix_str(f"ELBO {ascent.elbo[-1]:.2f}")

    fitted = guide if isinstance(guide, torch.nn.Module) else _WithParameters(guide, store)
    return draws, fitted, np.array(ascent.elbo), Diagnostics(problems, log_ratios=log_ratios)


def _fit(
    target: Target, request: SviRequest, ascent: Ascent, rng: np.random.Generator
) -> tuple[Callable[[], object], Form]:
    """The fitted guide of the Pyro model, and the form of the model that it was fitted to."""
    form: Form
    if not isinstance(request.guide, str):
        form = PyroForm(target, users := request.guide(target.pyro.model))
        parameters = _users_parameters(users, target)
        fit_users_guide(_problem(form, request.batch_size, rng), form.particles, parameters, target.pyro.size, ascent)
        return users, form
    guide, count = build_guide(target, request.guide, request.cores)
    form = CompiledForm(target, guide, request.cores) if _can_compile(target, request) else PyroForm(target, guide)
    starts_far = not isinstance(target, RegressionTarget)
    fit_own_guide(_problem(form, request.batch_size, rng), form.particles, count, ascent, starts_far=starts_far)
    return guide, form


def _can_compile(target: Target, request: SviRequest) -> TypeGuard[RegressionTarget]:
    return target.engine == "compiled" and request.guide == "auto"


def _problem(form: Form, batch_size: int | None, rng: np.random.Generator) -> Problem:
    if batch_size is None or not form.reads_rows:
        return Problem(form.model)
    assert isinstance(form.target, RegressionTarget)
    structure, num_rows = form.target.structure, form.target.structure.design.num_rows
    if batch_size >= num_rows:
        return Problem(form.model)
    return Problem(
        form.model, lambda: form.model_of(structure.subsample(rng.choice(num_rows, batch_size, replace=False)))
    )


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
