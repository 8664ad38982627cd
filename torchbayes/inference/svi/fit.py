"""From a target to an SVI fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchbayes.errors import InputError
from torchbayes.inference.modes.stranded_effects import parts_that_may_strand, stranded_effects
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.progress import progress_bar
from torchbayes.inference.svi.ascent import Ascent, Problem, fit_own_guide, fit_users_guide, refine_own_guide
from torchbayes.inference.svi.built_in import build_guide, context_for
from torchbayes.inference.svi.captured import CapturedLoss
from torchbayes.inference.svi.forms import CompiledForm, Form, PyroForm
from torchbayes.inference.svi.guide import Guide
from torchbayes.inference.svi.guide_draws import GuideDraws, draw_log_ratios
from torchbayes.inference.svi.traced_forms import form_for_users_guide
from torchbayes.inference.svi.users_guide import UsersGuide
from torchbayes.inference.svi.verdict import judge, other_modes
from torchbayes.inference.svi.weighing import weigh_guide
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
    for_torch, for_ascent, for_verdict, for_draws = seed.spawn(4)
    if request.batch_size is not None and not isinstance(target, RegressionTarget):
        raise InputError("batch_size needs a regression whose terms are all linear. Leave it out for any other model.")
    targets = target.at_modes(CHAINS)
    target = targets[0]

    with progress_bar("SVI", total=None, unit="steps", show=request.progress) as bar:

        def on_step(elbo: float) -> None:
            bar.set_postfix_str(f"ELBO {elbo:.2f}", refresh=False)
            bar.update()

        ascent = Ascent(request.max_steps, on_step)
        ascent_rng, draw_rng = np.random.default_rng(for_ascent), np.random.default_rng(for_draws)
        fitting = _Fitting(target, request, ascent, int(for_torch.generate_state(1)[0]), ascent_rng, draw_rng)
        bar.set_postfix_str("checking the guide")
        problems = _check_and_draw(fitting, targets, for_verdict, request.cores)
        if ascent.was_cut_short:
            problems = [f"SVI was stopped at step {ascent.num_steps:,}, before its ELBO had settled. Raise max_steps."]
        bar.set_postfix_str(f"ELBO {ascent.elbo[-1]:.2f}")
    return fitting.draws, fitting.guide, np.array(ascent.elbo), Diagnostics(problems, log_ratios=fitting.log_ratios)


def _check_and_draw(fitting: "_Fitting", targets: list[Target], seed: np.random.SeedSequence, cores: int) -> list[str]:
    """The checks go from the cheapest to the dearest. The draws wait for the weights, which may change the guide."""
    target, (for_modes, for_weights, for_chains) = targets[0], seed.spawn(3)
    problems = [] if fitting.ascent.was_cut_short else other_modes(targets, seed=for_modes, cores=cores)
    has_passed = not (problems or fitting.ascent.was_cut_short) and fitting.passes_by_weights(for_weights)
    fitting.draw()
    if problems or fitting.ascent.was_cut_short:
        return problems
    if parts_that_may_strand(target.source) and (problems := stranded_effects(target.source, fitting.to_judge().first)):
        return problems
    if has_passed and np.isfinite(fitting.draws.values).all():
        return []
    refine = fitting.refine_and_draw if fitting.can_refine else None
    return judge(target, fitting.to_judge(), seed=for_chains, cores=cores, refine=refine)


class _Fitting:
    """Making this fits the guide."""

    guide: Callable[..., object]  # Of the Pyro model.
    log_ratios: Floats | None = None
    _form: Form  # Of the model that the guide is fitted to.

    def __init__(
        self,
        target: Target,
        request: SviRequest,
        ascent: Ascent,
        torch_seed: int,
        ascent_rng: np.random.Generator,
        draw_rng: np.random.Generator,
    ) -> None:
        self._target, self._request, self.ascent = target, request, ascent
        self._torch_seed, self._rng, self._draw_rng = torch_seed, ascent_rng, draw_rng
        is_regression, users = isinstance(target, RegressionTarget), None
        self.can_refine = is_regression and request.guide == "auto"
        with self._isolated() as store:
            if isinstance(request.guide, str):
                self.guide, self._count = build_guide(target, request.guide, request.cores)
                self._form = _own_form(target, self.guide, request)
                self._problem = _problem(self._form, request.batch_size, self._rng, starts_far=not is_regression)
                fit_own_guide(self._problem, self._form.particles, self._count, ascent, self._rng)
            else:
                users = UsersGuide(request.guide, target.pyro, is_regression=is_regression)
                self._form = form = form_for_users_guide(target, users, request.cores)
                problem = _problem(form, request.batch_size, self._rng, starts_far=True)
                fit_users_guide(problem, form.particles, users.parameters, target.pyro.size, ascent)
                self._draw()
        if users:
            self.guide = users.fitted(store)

    def passes_by_weights(self, seed: np.random.SeedSequence) -> bool:
        """They judge a regression's automatic guide, and may have it refined."""
        if not self.can_refine:
            return False
        target, shape = self._target, self._form.particles.shape
        assert isinstance(target, RegressionTarget)
        assert shape
        for own_seed in seed.spawn(2):
            with serial_torch():
                weighing = weigh_guide(
                    target, shape, can_refine=self.can_refine, seed=own_seed, cores=self._request.cores
                )
            self.log_ratios = weighing.log_ratios
            if not weighing.wants_refining:
                break
            self._refine()
        return weighing.passes

    def draw(self) -> None:
        """A user's guide has been drawn from already, while its parameters were in Pyro's store."""
        if isinstance(self._request.guide, str):
            with self._isolated():
                self._draw()

    def refine_and_draw(self) -> GuideDraws:
        self._refine()
        self.draw()
        return self.to_judge()

    def _refine(self) -> None:
        assert isinstance(self._target, RegressionTarget)
        context = context_for(self._target.structure, is_thorough=True)
        with self._isolated():
            refine_own_guide(self._problem, self._form.particles, self._count, context, self.ascent, self._rng)
        self.can_refine, self.log_ratios = False, None

    def _draw(self) -> None:
        form = self._form
        if self.log_ratios is None:
            self.log_ratios = draw_log_ratios(form.model, form.particles, self._target.cost, self._draw_rng)
        self.draws, self.to_judge = form.draw(self._request.draws, self._draw_rng)

    @contextmanager
    def _isolated(self) -> Iterator[Any]:
        target, request = self._target, self._request
        # Torch's threads spin between its operations, on the cores that a compiled density needs.
        is_serial = _can_compile(target, request) or target.pyro.cost < _WORTH_THREADS
        with (
            isolated_pyro(seed=self._torch_seed, device=target.device) as store,
            serial_torch() if is_serial else nullcontext(),
            nullcontext() if isinstance(request.guide, str) else default_device(target.device),
        ):
            yield store


def _own_form(target: Target, guide: Guide, request: SviRequest) -> Form:
    if _can_compile(target, request):
        return CompiledForm(target, guide.shape, request.cores)
    form = PyroForm(target, guide)
    if target.device.type != _HOST and target.pyro.can_batch:
        form.particles = replace(form.particles, captured=CapturedLoss(form.particles, form.model))
    return form


def _can_compile(target: Target, request: SviRequest) -> bool:
    """Whether the guide's points are those of a compiled density."""
    suits = request.guide == "auto" if isinstance(target, RegressionTarget) else isinstance(request.guide, str)
    return target.engine == "compiled" and suits


def _problem(form: Form, batch_size: int | None, rng: np.random.Generator, *, starts_far: bool) -> Problem:
    whole = Problem(form.model, starts_far=starts_far)
    if batch_size is None or not form.reads_rows:
        return whole
    assert isinstance(form.target, RegressionTarget)
    structure, num_rows = form.target.structure, form.target.structure.design.num_rows
    if batch_size >= num_rows:
        return whole
    return replace(
        whole, draw_batch=lambda: form.model_of(structure.subsample(rng.choice(num_rows, batch_size, replace=False)))
    )
