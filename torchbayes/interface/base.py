"""What every model can do."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, cast

import numpy as np
import torch

from torchbayes.errors import (
    DiagnosticWarning,
    InputError,
    check_choice,
    check_count,
    check_flag,
    check_probability,
    warn,
)
from torchbayes.inference.nuts.fit import run_nuts
from torchbayes.inference.nuts.runs import Init, NutsRequest
from torchbayes.inference.run_size import RunSize
from torchbayes.inference.svi.built_in import GUIDES
from torchbayes.inference.svi.fit import run_svi
from torchbayes.inference.svi.fitting import GuideFactory, SviRequest
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Program
from torchbayes.numerics.native import Stopwatch
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.numerics.threads import serial_blas
from torchbayes.results import Diagnostics, Fit

_DEEPEST_TREE = 20
_WARNS = ContextVar("warns", default=True)


class Model(ABC):
    @abstractmethod
    def _target(self, engine: str, device: torch.device, cores: int = 1) -> Target: ...

    def _target_with_room(self, size: RunSize, engine: str, device: torch.device, cores: int) -> Target:
        """The target, if there is the memory for a run of this size."""
        target = self._target(engine, device, cores)
        size.check_memory(target.source)
        return target

    def _without_unknowns(self) -> Program | None:
        """The regression, if it has nothing to estimate. Its draws are then exact, whichever method is asked for."""
        return None

    def _reviewed(self, fit: Fit) -> Fit:
        """With any problem that only the model can see in its draws."""
        return fit

    @serial_blas()
    def fit_nuts(
        self,
        *,
        chains: int = 4,
        draws: int = 1000,
        warmup: int | None = None,
        target_accept: float | None = None,
        max_treedepth: int = 10,
        init: Init = None,
        cores: int | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        engine: Literal["auto", "compiled", "torch"] = "auto",
        progress: bool = True,
    ) -> Fit:
        """Draw from the posterior with the No-U-Turn sampler.

        Args:
            draws: For each chain, after the warm-up.
            warmup: Iterations for each chain; by default 200 for a regression and 400 for a Pyro model.
            target_accept: By default 0.8, or 0.9 for a Pyro model, and then higher if a run has divergences.
            init: Starting values by name, such as `{"sigma": 1.0}`, or a list with a dict for each chain.
                They are not used where the posterior has several modes, each of which gets chains of its own.
            cores: Threads for the chains and the search for modes; by default all. The draws do not depend on it.
            device: "cuda" runs the torch engine on a GPU.
            engine: "auto" is "compiled" on the CPU, unless a Pyro model has no compiled form, and otherwise "torch".
        """
        stopwatch, sequence = Stopwatch(), seed_sequence(seed)
        check_count("chains", chains)
        check_flag("progress", progress)
        size = RunSize(draws, chains, 0 if warmup is None else warmup)
        check_count("max_treedepth", max_treedepth)
        if max_treedepth > _DEEPEST_TREE:
            raise InputError(f"max_treedepth must be at most {_DEEPEST_TREE}, not {max_treedepth}.")
        if target_accept is not None:
            check_probability("target_accept", target_accept)
        check_choice("engine", engine, ("auto", "compiled", "torch"))
        cores, device = _resolve_cores(cores), _resolve_device(device)

        if null := self._without_unknowns():
            return _exact_fit(null, chains, draws, sequence)
        target = self._target_with_room(size, engine, device, cores)
        if not isinstance(target, RegressionTarget) and (plates := target.pyro.subsampled_plates):
            raise InputError(
                f"The plate {plates[0]!r} subsamples its rows, and NUTS needs all of them at every step. "
                "Remove its subsample_size, or use fit_svi."
            )
        warmup = target.default_warmup if warmup is None else warmup
        request = NutsRequest(chains, draws, warmup, target_accept, max_treedepth, init, cores, progress)
        sample = run_nuts(target, request, sequence)
        settings: dict[str, str | int | float] = {
            "seed": cast(int, sequence.entropy),
            "warmup": int(warmup),
            **sample.settings,
            "max_treedepth": int(max_treedepth),
            "engine": target.engine,
            "device": str(device),
        }
        seconds = stopwatch.read()
        return warn_of_problems(
            self._reviewed(
                Fit(target.source, sample.draws, "nuts", sample.diagnostics, seconds, settings, sample.statistics)
            )
        )

    @serial_blas()
    def fit_svi(
        self,
        *,
        draws: int = 4000,
        guide: Literal["auto", "meanfield", "fullrank"] | GuideFactory = "auto",
        max_steps: int | None = None,
        batch_size: int | None = None,
        cores: int | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        progress: bool = True,
    ) -> Fit:
        """Approximate the posterior by variational inference, and judge the approximation.

        Args:
            guide: A built-in guide, or a function from a Pyro model to a Pyro guide, such as `AutoNormal`. For a
                `PyroModel`, also a guide that takes the model's arguments.
            max_steps: Stop here at the latest. A fit that this cuts short is not ok.
            batch_size: Take most steps on random batches of this many rows.
            cores: Threads for the particles, the checks and the search for modes, as in `fit_nuts`.
        """
        stopwatch, sequence = Stopwatch(), seed_sequence(seed)
        size = RunSize(draws)
        check_flag("progress", progress)
        for name, count in {"max_steps": max_steps, "batch_size": batch_size}.items():
            if count is not None:
                check_count(name, count)
        if not callable(guide):
            check_choice("guide", guide, GUIDES)
        cores, device = _resolve_cores(cores), _resolve_device(device)

        if null := self._without_unknowns():
            return _exact_fit(null, 1, draws, sequence)
        target = self._target_with_room(size, "auto", device, cores)
        request = SviRequest(draws, guide, max_steps, batch_size, cores, progress)
        posterior, fitted, elbo, diagnostics = run_svi(target, request, sequence)
        settings: dict[str, str | int | float] = {
            "seed": cast(int, sequence.entropy),
            "guide": guide if isinstance(guide, str) else getattr(guide, "__name__", "custom").strip("<>"),
            "steps": len(elbo) - 1,
            "device": str(device),
        }
        seconds = stopwatch.read()
        return warn_of_problems(
            self._reviewed(
                Fit(target.source, posterior, "svi", diagnostics, seconds, settings, guide=fitted, elbo=elbo)
            )
        )


@contextmanager
def no_diagnostic_warnings() -> Iterator[None]:
    """For code that reads the diagnostics itself. Unlike a warnings filter, this leaves other threads alone."""
    token = _WARNS.set(False)
    try:
        yield
    finally:
        _WARNS.reset(token)


def warn_of_problems(fit: Fit) -> Fit:
    if _WARNS.get() and not fit.diagnostics.ok:
        warn(" ".join(fit.diagnostics.problems), DiagnosticWarning)
    return fit


def _exact_fit(program: Program, chains: int, draws: int, sequence: np.random.SeedSequence) -> Fit:
    settings = {"seed": cast(int, sequence.entropy)}
    return Fit(program, program.constant_draws(chains, draws), "exact", Diagnostics(), 0.0, settings)


def _resolve_cores(cores: int | None) -> int:
    if cores is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    check_count("cores", cores)
    return cores


def _resolve_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"Unknown device {name!r}. Use 'cpu', 'cuda' or 'cuda:1'.") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"The device {str(name)!r} is not supported. Use 'cpu' or 'cuda'.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device {str(name)!r} is not available: this build of torch ({torch.__version__}) sees "
            f"{torch.cuda.device_count()} CUDA GPUs. Use device='cpu', or install a CUDA build on a machine with a GPU."
        )
    return device
