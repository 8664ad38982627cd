"""The handlers under which a user's Pyro model is run."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyro.ops.special
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from torchbayes.errors import InputError

# From a latent variable's site to its value. With None, its values are enumerated.
Placing = Callable[[Any], Tensor | None]


class Finished(BaseException):
    """Ends a run of which no more is needed. A model's own `except Exception` lets it pass."""


class Place(Messenger):
    """Gives each latent variable its value, if there is a `place`, and makes tensors of observations."""

    def __init__(self, place: Placing | None) -> None:
        self.place = place

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        if msg["value"] is None and self.place:
            msg["value"] = self.place(msg)
            how = "parallel" if msg["value"] is None else None
            msg["infer"] = {**msg["infer"], "enumerate": how, "expand": False, "num_samples": None}
        elif (value := msg["value"]) is not None:
            # Even for a tensor, since `DoublePrecision` converts what passes through torch.
            msg["value"] = torch.as_tensor(value if isinstance(value, Tensor) else np.array(value))


class FixedCentring(Messenger):
    """Sets the degree of centring that `AutoReparam` and `LocScaleReparam` would learn.

    Every degree gives the same posterior. None at all removes the funnel for which they are used.
    """

    def _pyro_param(self, msg: Any) -> None:
        if getattr(start := msg["args"][-1], "__module__", "").startswith("pyro.infer.reparam"):
            msg["value"], msg["done"], msg["stop"] = torch.zeros_like(start()), True, True


class NoParameters(Messenger):
    def _pyro_param(self, msg: Any) -> None:
        raise InputError(
            f"The model's `pyro.param` {msg['name']!r} has no prior, so it has no posterior. "
            "Make it a `pyro.sample`, or a constant."
        )


@contextmanager
def all_rows() -> Iterator[list[str]]:
    """Gives every plate all its rows. Yields a list of those that would have drawn a random few.

    No handler can do it, since a plate checks the number of its rows against its own `subsample_size`. Pyro's
    handlers are as global as this is, and the same lock guards both.
    """
    original, subsampled = SubsampleMessenger._subsample, []

    def whole(name: str, size: Any = None, subsample_size: Any = None, subsample: Any = None, *rest: Any) -> Any:
        if subsample is None and subsample_size is not None and subsample_size < size:
            subsampled.append(name)
        return original(name, size, None if subsample is None else subsample_size, subsample, *rest)

    with _replaced(SubsampleMessenger, "_subsample", staticmethod(whole)):
        yield subsampled


def plain_logarithm() -> AbstractContextManager[None]:
    """Pyro sums out discrete variables with a logarithm that `torch.vmap` cannot run, and whose slope it caps."""

    def log(x: Tensor) -> Tensor:
        return torch.where(x == 0, -math.inf, x.clamp(min=torch.finfo(x.dtype).tiny).log())

    return _replaced(pyro.ops.special, "_SafeLog", SimpleNamespace(apply=log))


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
