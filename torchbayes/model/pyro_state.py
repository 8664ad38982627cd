"""Pyro's handler stack, parameter store and validation flag are global, as is torch's random state."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyro
import torch

_LOCK = threading.RLock()


@contextmanager
def isolated_pyro(*, seed: int = 0, device: torch.device | str = "cpu", store: Any = None) -> Iterator[Any]:
    """Use Pyro as if alone, and leave everything as it was found. Threads take turns.

    Yields the state of the parameter store, which is empty unless `store` is one yielded earlier. Validation
    is off: it reads the values of tensors, which tracing and batching forbid.
    """
    device = torch.device(device)
    gpus = [device] if device.type == "cuda" else []
    with (
        _LOCK,
        torch.random.fork_rng(devices=gpus),
        pyro.validation_enabled(False),
        pyro.get_param_store().scope(store) as state,
        torch.enable_grad(),
    ):
        seed_torch(seed, device)
        yield state


def default_device(device: torch.device) -> AbstractContextManager[Any]:
    """Puts the tensors that a user's code makes from plain numbers on this device. It slows every operation."""
    return nullcontext() if device.type == "cpu" else device


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators that `isolated_pyro` restores; `torch.manual_seed` would seed every GPU's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
