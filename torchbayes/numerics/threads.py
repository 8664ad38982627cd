"""Keeps the linear-algebra libraries' thread pools out of small work.

Their threads spin for a while after each call. That takes cores from the chains, and on a busy machine makes a
product of two tiny matrices a hundred times slower.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_LIMIT = ExitStack()
_USERS: list[None] = []


@contextmanager
def serial_blas() -> Iterator[None]:
    """For NumPy and SciPy. The limit is the process's, so the first thread in sets it and the last out lifts it."""
    with _LOCK:
        if not _USERS:
            _LIMIT.enter_context(_blas().limit(limits=1))
        _USERS.append(None)
    try:
        yield
    finally:
        with _LOCK:
            _USERS.pop()
            if not _USERS:
                _LIMIT.close()


@contextmanager
def serial_torch() -> Iterator[None]:
    """For torch, in the calling thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
