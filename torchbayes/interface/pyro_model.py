"""A user's own Pyro model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torchbayes.errors import InputError
from torchbayes.inference.targets import PyroTarget, Target
from torchbayes.interface.base import Model
from torchbayes.model import PyroProgram


class PyroModel(Model):
    """Any Pyro model whose latent variables are continuous.

    Parameters are named `site`, or `site[i]` from 0; `pyro.deterministic` sites are reported too. For a GPU,
    pass the data in `args` or `kwargs`, so that they can be moved there.
    """

    def __init__(
        self, fn: Callable[..., object], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        if not callable(fn):
            raise InputError(f"PyroModel needs the model's function, not {fn!r}.")
        if not isinstance(args, tuple | list):
            raise InputError("args must be a tuple of the model's arguments. Write one argument as `args=(data,)`.")
        # Copies, so that the caller's later edits reach neither this model nor its fits.
        self.fn = fn
        self.args, self.kwargs = tree_map_only(torch.Tensor, torch.clone, (tuple(args), dict(kwargs or {})))

    def pyro_model(self) -> object:
        """The model, with its arguments bound."""
        return self.fn(*self.args, **self.kwargs)

    def __repr__(self) -> str:
        return f"PyroModel({getattr(self.fn, '__name__', self.fn)})"

    def _target(self, engine: str, device: torch.device) -> Target:
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(device), (self.args, self.kwargs))
        return pyro_target(partial(self.fn, *args, **kwargs), engine, device)


def pyro_target(model: Callable[[], object], engine: str, device: torch.device) -> Target:
    if engine == "compiled":
        raise InputError("The compiled engine covers only regressions with their own Pyro model. Use engine='torch'.")
    return PyroTarget(PyroProgram(model, device))
