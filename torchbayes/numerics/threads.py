"""Shares work among threads, and keeps the linear-algebra libraries' own thread pools out of small work.

Their threads spin for a while after each call. That takes cores from the chains, and on a busy machine makes a
product of two tiny matrices a hundred times slower. The limits are the process's, so of several threads the first
in notes what to restore.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_DEPTHS: Counter[object] = Counter()
_ORIGINAL: dict[str, Any] = {}
Result = TypeVar("Result")


def in_threads(cores: int, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
    """As `map`. One core or one call gets no new thread, which would cost more than a small call does."""
    return list(lazily_in_threads(cores, function, *arguments))


def lazily_in_threads(cores: int, function: Callable[..., Result], *arguments: Sequence[Any]) -> Iterator[Result]:
    """Each result is given once those before it are ready. The calls share the caller's `np.errstate`."""
    if min(cores, len(arguments[0])) <= 1:
        yield from map(function, *arguments)
        return
    context = copy_context()
    with ThreadPoolExecutor(cores) as threads:
        yield from threads.map(lambda *own: context.copy().run(function, *own), *arguments)


@contextmanager
def serial_blas() -> Iterator[None]:
    """For NumPy and SciPy."""
    with _LOCK:
        if not _DEPTHS["blas"]:
            _ORIGINAL["blas"] = _blas().limit(limits=1)
        _DEPTHS["blas"] += 1
    try:
        yield
    finally:
        with _LOCK:
            _DEPTHS["blas"] -= 1
            if not _DEPTHS["blas"]:
                _ORIGINAL["blas"].restore_original_limits()


@contextmanager
def serial_torch() -> Iterator[None]:
    """For torch, which keeps a count for each thread, and starts a new thread's from the last one set."""
    thread = threading.get_ident()
    with _LOCK:
        # Asked in every thread, since the first call sets that thread up, which would undo the limit.
        current = torch.get_num_threads()
        if not _DEPTHS["torch"]:
            _ORIGINAL["torch"] = current
        _DEPTHS.update(["torch", thread])
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _LOCK:
            _DEPTHS.subtract(["torch", thread])
            if not _DEPTHS[thread]:
                del _DEPTHS[thread]
                torch.set_num_threads(_ORIGINAL["torch"])


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
