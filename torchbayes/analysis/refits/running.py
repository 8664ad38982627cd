"""Runs refits, here or on an executor, so that one's failure costs no other."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from torchbayes.analysis.refits.results import Refits
from torchbayes.errors import DiagnosticWarning, InputError, check_choice, check_flag, warn
from torchbayes.inference.progress import progress_bar
from torchbayes.interface import PyroModel, Regression
from torchbayes.interface.base import no_diagnostic_warnings
from torchbayes.model import Program
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.numerics.threads import serial_blas, serial_torch
from torchbayes.results import Fit
from torchbayes.results.pooled import check_has_rows

Method = Literal["nuts", "svi"]
Result = TypeVar("Result", bound=Refits)


def program_of(model: Regression | Fit, function: str) -> Program:
    """What to refit. Only a formula says which rows and priors a model has."""
    if not isinstance(model, Regression | PyroModel | Fit):
        raise InputError(f"{function} needs a regression or a fit of one, not {type(model).__name__}.")
    if isinstance(model, Fit) and model.is_regression:
        check_has_rows(model, function)
        if model.whole:
            raise InputError(f"{function} refits all the responses, and this fit is the part of one. Pass the whole.")
        return model.program
    if isinstance(model, Regression) and not model.is_overridden:
        return model.program
    raise InputError(
        f"{function} refits a regression from its formula, data and priors, but this model is Pyro code (a "
        "PyroModel, or a subclass that overrides pyro_model). Build each variant of it, and fit those."
    )


@dataclass(frozen=True)
class Fitter:
    """Fits any program in one way, with one seed."""

    method: str
    options: Mapping[str, Any]
    seed: int

    def __call__(self, program: Program) -> Fit:
        fit = getattr(Regression.from_program(program), f"fit_{self.method}")
        return fit(seed=self.seed, progress=False, **self.options)


# A task returns what is wanted of its fit, and that fit's problems. Whole fits stay in the worker.
Task = Callable[[Fitter], tuple[Any, list[str]]]


class _Failure(NamedTuple):
    cause: str
    is_bad_input: bool


def run_refits(
    tasks: Mapping[str, Task],
    *,
    label: str,
    method: Method,
    options: Mapping[str, Any],
    seed: int | None,
    executor: Executor | None,
    progress: bool,
) -> tuple[dict[str, Any], Refits]:
    """The results of the tasks that gave one, in the tasks' order, and how the refits went."""
    check_choice("method", method, ("nuts", "svi"))
    check_flag("progress", progress)
    valid = list(inspect.signature(getattr(Regression, f"fit_{method}")).parameters)[1:]
    for name in options:
        check_choice(f"option of fit_{method}", name, valid)
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if executor is not None and method == "nuts":
        options = {"cores": 1, **options}
    seeds = (int(each.generate_state(1, "uint64")[0]) for each in seed_sequence(seed).spawn(len(tasks)))
    jobs = {name: (task, Fitter(method, options, next(seeds))) for name, task in tasks.items()}

    outcomes: dict[str, Any] = dict.fromkeys(tasks)
    with progress_bar(label, total=len(tasks), unit="fits", show=progress) as bar:
        for name, outcome in _outcomes(jobs, executor):
            outcomes[name] = outcome
            bar.update()
    failed = {name: each for name, each in outcomes.items() if isinstance(each, _Failure)}
    done = {name: each for name, each in outcomes.items() if name not in failed}
    if not done:
        first = next(iter(failed.values()))
        raise (InputError if first.is_bad_input else RuntimeError)(f"Every refit failed. {first.cause}")
    causes = {name: each.cause for name, each in failed.items()}
    problems = {name: found for name, (_, found) in done.items() if found}
    return {name: value for name, (value, _) in done.items()}, Refits(len(tasks), causes, problems)


def warn_once(result: Result) -> Result:
    if result.notes:
        warn(" ".join(result.notes), DiagnosticWarning)
    return result


def _outcomes(jobs: Mapping[str, tuple[Task, Fitter]], executor: Executor | None) -> Iterator[tuple[str, Any]]:
    if executor is None:
        yield from ((name, _attempt(*job)) for name, job in jobs.items())
        return
    futures: dict[Future[Any], str] = {}
    try:
        for name, job in jobs.items():
            try:
                futures[executor.submit(_attempt, *job)] = name
            except Exception as error:  # A pool breaks when one of its workers dies.
                yield name, _failure(error)
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except Exception as error:
                yield futures[future], _failure(error)
    finally:
        # After Ctrl-C, the executor is not left with a queue of unwanted work.
        for future in futures:
            future.cancel()


def _attempt(task: Task, fitter: Fitter) -> Any:
    try:
        # The number of threads decides the order of sums, and so the last digits, which a sampler amplifies.
        # One thread also keeps a forked process away from its parent's thread pool, where it would hang.
        with serial_blas(), serial_torch(), no_diagnostic_warnings():
            return task(fitter)
    except Exception as error:  # As text, since not every exception can be sent between processes.
        return _failure(error)


def _failure(error: Exception) -> _Failure:
    return _Failure(f"{type(error).__name__}: {error}", isinstance(error, InputError))
