"""A user's own Pyro model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from torchbayes.errors import InputError
from torchbayes.inference.run_size import RunSize
from torchbayes.inference.targets import PyroTarget, Target
from torchbayes.interface.base import Model
from torchbayes.model import Draws, PyroProgram
from torchbayes.model.bound_model import BoundModel
from torchbayes.model.pyro_simulation import prior_parameters
from torchbayes.numerics.native import Stopwatch
from torchbayes.numerics.seeding import seed_sequence
from torchbayes.results import Diagnostics, Fit


class PyroModel(Model):
    """Any Pyro model. Its discrete latent variables are summed out, and its arithmetic is done in double precision.

    Parameters are named `site`, or `site[i]` from 0; `pyro.deterministic` sites are reported too.
    """

    def __init__(
        self, fn: Callable[..., object], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        if not callable(fn):
            raise InputError(f"PyroModel needs the model's function, not {fn!r}.")
        bound = BoundModel.copying(fn, args, kwargs)
        self.fn, self.args, self.kwargs = fn, bound.args, bound.kwargs

    def pyro_model(self) -> object:
        """The model, with its arguments bound."""
        return self.fn(*self.args, **self.kwargs)

    def sample_prior(self, *, draws: int = 4000, seed: int | None = None) -> Fit:
        """Exact draws from the prior, as a fit that can predict and be plotted."""
        stopwatch, sequence, size = Stopwatch(), seed_sequence(seed), RunSize(draws)
        size.check_memory(program := self._program(torch.device("cpu")))
        values = prior_parameters(program, draws, seed=int(sequence.generate_state(1)[0]))
        prior, settings = Draws(program.parameter_names, values[None]), {"seed": cast(int, sequence.entropy)}
        return Fit(program, prior, "prior", Diagnostics(), stopwatch.read(), settings)

    def __repr__(self) -> str:
        return f"PyroModel({getattr(self.fn, '__name__', self.fn)})"

    def _target(self, engine: str, device: torch.device, cores: int = 1) -> Target:
        return PyroTarget(self._program(device), engine)

    def _program(self, device: torch.device) -> PyroProgram:
        def build(model: BoundModel) -> PyroProgram:
            program = PyroProgram(model, device)
            # NumPy's arithmetic on a latent variable fails only once that needs a gradient, as it does here.
            assert program.largest_tensor
            return program

        return BoundModel(self.fn, self.args, self.kwargs).to(device).use(build)


def pyro_target(model: Callable[[], object], engine: str, device: torch.device) -> Target:
    return PyroTarget(PyroProgram(model, device), engine)
