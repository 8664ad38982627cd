"""From a target to an SVI fit."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchbayes.errors import InputError
from torchbayes.inference.modes.stranded_effects import stranded_effects
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.progress import progress_bar
from torchbayes.inference.svi.ascent import Ascent, Problem, fit_own_guide, fit_users_guide
from torchbayes.inference.svi.built_in import build_guide
from torchbayes.inference.svi.captured import CapturedLoss
from torchbayes.inference.svi.forms import CompiledForm, Form, PyroForm
from torchbayes.inference.svi.guide_draws import draw_log_ratios
from torchbayes.inference.svi.traced_forms import TracedForm, form_for_users_guide
from torchbayes.inference.svi.users_guide import UsersGuide
from torchbayes.inference.svi.verdict import judge, other_modes
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.model.pyro_state import default_device, isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import serial_torch
from torchbayes.results import Diagnostics

# A function from a model to a guide or, for a `PyroModel`, a guide itself.
GuideFactory = Callable[..., object]
_WORTH_THREADS = 50_000
_HOST = "cpu"  # On any other device, launching a step's operations takes longer than they do.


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

    fitted = guide.fitted(store) if isinstance(guide, UsersGuide) else guide
    return draws, fitted, np.array(ascent.elbo), Diagnostics(problems, log_ratios=log_ratios)


def _fit(
    target: Target, request: SviRequest, ascent: Ascent, rng: np.random.Generator
) -> tuple[Callable[[], object], Form]:
    """The fitted guide of the Pyro model, and the form of the model that it was fitted to."""
    form: Form
    is_regression = isinstance(target, RegressionTarget)
    if not isinstance(request.guide, str):
        users = UsersGuide(request.guide, target.pyro, is_regression=is_regression)
        form = form_for_users_guide(target, users, request.cores)
        problem = _problem(form, request.batch_size, rng)
        fit_users_guide(problem, form.particles, users.parameters, target.pyro.size, ascent)
        return users, form
    guide, count = build_guide(target, request.guide, request.cores)
    if _can_compile(target, request):
        form = (CompiledForm if is_regression else TracedForm)(target, guide, request.cores)  # type: ignore[arg-type]
    else:
        form = PyroForm(target, guide)
        if target.pyro.device.type != _HOST and target.pyro.can_batch:
            form.particles = replace(form.particles, captured=CapturedLoss(form.particles, form.model))
    fit_own_guide(_problem(form, request.batch_size, rng), form.particles, count, ascent, starts_far=not is_regression)
    return guide, form


def _can_compile(target: Target, request: SviRequest) -> bool:
    """Whether the guide's points are those of a compiled density."""
    suits = request.guide == "auto" if isinstance(target, RegressionTarget) else isinstance(request.guide, str)
    return target.engine == "compiled" and suits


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
