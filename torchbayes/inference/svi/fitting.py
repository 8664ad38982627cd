"""A guide of any kind on its way to a fit: made, fitted, perhaps refined, and drawn from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchbayes.inference.svi.ascent import Ascent, Problem, fit_own_guide, fit_users_guide, refine_corrections
from torchbayes.inference.svi.built_in import build_guide, context_for
from torchbayes.inference.svi.captured import CapturedLoss
from torchbayes.inference.svi.forms import CompiledForm, Form, PyroForm
from torchbayes.inference.svi.guide import Guide, Shape
from torchbayes.inference.svi.guide_draws import draw_log_ratios
from torchbayes.inference.svi.traced_forms import form_for_users_guide
from torchbayes.inference.svi.users_guide import UsersGuide
from torchbayes.inference.svi.warping import warp_guide
from torchbayes.inference.svi.widening import Widening
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model.pyro_state import default_device, isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import serial_torch

# A function from a model to a guide or, for a `PyroModel`, a guide itself.
GuideFactory = Callable[..., object]
_MOST_REFINEMENTS = 2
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


class Fitting:
    """Making this fits the guide."""

    guide: Callable[..., object]  # Of the Pyro model.
    log_ratios: Floats | None = None
    widened = 0.0  # The most that its refinements have widened a global parameter, as a share of the limit.
    _num_refinements = 0
    _widening: Widening | None = None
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

    @property
    def can_refine(self) -> bool:
        return self.shape is not None and self._num_refinements < _MOST_REFINEMENTS

    @property
    def shape(self) -> Shape | None:
        """That of a regression's automatic guide, whose points are those of the pilot's density."""
        is_structured = isinstance(self._target, RegressionTarget) and self._request.guide == "auto"
        return self._form.particles.shape if is_structured else None

    def draw(self) -> None:
        """A user's guide has been drawn from already, while its parameters were in Pyro's store."""
        if isinstance(self._request.guide, str):
            with self._isolated():
                self._draw()

    def refine(self) -> None:
        """Each time with more effort than the last."""
        target, shape, effort = self._target, self.shape, self._num_refinements + 1
        assert isinstance(target, RegressionTarget)
        assert shape
        with self._isolated():
            self._widening = self._widening or Widening(target, shape.flow, self._rng)
            if shape.corrections:
                context = context_for(target.structure, is_thorough=True)
                refine_corrections(self._problem, self._form.particles, self._count, context, effort, self._rng)
            warp_guide(target, shape, effort, self._rng, self._request.cores)
            self.widened = self._widening.so_far()
        self._num_refinements, self.log_ratios = effort, None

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
