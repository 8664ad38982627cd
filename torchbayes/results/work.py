"""Long work in small steps: on threads, and with a bar once it has gone on for a while."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import torch
from tqdm import tqdm

from torchbayes.numerics.threads import serial_blas, serial_torch

Item = TypeVar("Item")
Result = TypeVar("Result")

SECONDS_BEFORE_BAR = 2.0
_SHOWS_BARS = ContextVar("shows_bars", default=True)
_STEPS_FOR_THREADS = 4
# Each holds a dozen arrays of a step's size, and more of them would mostly wait for Python's lock.
_MOST_THREADS = 6


@contextmanager
def slow_work_bars(*, show: bool) -> Iterator[None]:
    token = _SHOWS_BARS.set(show)
    try:
        yield
    finally:
        _SHOWS_BARS.reset(token)


def with_progress(steps: Iterable[Item], label: str | None, total: int) -> Iterable[Item]:
    """Without a label there is no bar. It is on standard error, and is wiped at the end."""
    if label is None or not _SHOWS_BARS.get():
        return steps
    form = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    return tqdm(steps, label, total, leave=False, delay=SECONDS_BEFORE_BAR, bar_format=form, dynamic_ncols=True)


def in_order(function: Callable[[Item], Result], items: Sequence[Item], label: str | None) -> Iterator[Result]:
    """As `map`, on as many threads as torch may use. Only a few results wait to be read, so memory stays small."""
    _keep_freed_memory()
    threads = min(torch.get_num_threads(), _MOST_THREADS) if len(items) >= _STEPS_FOR_THREADS else 1
    results = map(function, items) if threads == 1 else _on_threads(function, items, threads)
    yield from with_progress(results, label, len(items))


def _keep_freed_memory() -> None:
    """Glibc hands freed memory back to the system, and each step then pays for its pages again, which can cost more
    than its arithmetic. It keeps twice the largest block that it has seen freed, up to 32 MB (see mallopt(3))."""
    np.empty(30 * 2**20, np.uint8)


def _on_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
    def alone(item: Item) -> Result:
        with serial_torch(), serial_blas():
            return function(item)

    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(alone, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
