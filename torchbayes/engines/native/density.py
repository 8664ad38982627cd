"""A density that compiled code can call."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numba import types

from torchbayes.engines.density import Density
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.native import Packed, c_function, call, vector_at
from torchbayes.numerics.threads import in_threads

SIGNATURE = types.float64(types.int64, types.CPointer(types.float64), types.CPointer(types.float64))


class NativeDensity(Density):
    """At `address` is the C function `double f(workspace, point, gradient)`."""

    address: int

    @abstractmethod
    def workspace(self) -> Packed:
        """For one thread's use."""

    def __call__(self, points: Floats, cores: int = 1) -> tuple[Floats, Floats]:
        """The points can be shared out among threads, and several threads can call at once."""
        return share_out(self.address, self._workspaces, self.workspace, points, cores)

    @cached_property
    def _workspaces(self) -> "Workspaces":
        return Workspaces()


class Workspaces:
    """Lends each call one that no other thread is using. They are kept, since a large model's are slow to make."""

    def __init__(self) -> None:
        self._spare: list[Packed] = []

    def call(self, function: int, make: Callable[[], Packed], points: Floats, results: Floats) -> Floats:
        """As `call_for_each`."""
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = make()
        values = call_for_each(function, workspace, points, results)
        self._spare.append(workspace)
        return values


def share_out(
    function: int, workspaces: Workspaces, make: Callable[[], Packed], points: Floats, cores: int
) -> tuple[Floats, Floats]:
    """The values of a C function of the `SIGNATURE`, and what it writes."""
    points, call = np.ascontiguousarray(points), partial(workspaces.call, function, make)
    results = np.empty_like(points)
    if (cores := min(cores, len(points))) <= 1:
        return call(points, results), results
    shares = (np.array_split(each, cores) for each in (points, results))
    return np.concatenate(in_threads(cores, call, *shares)), results


def call_for_each(function: int, workspace: Packed, points: Floats, results: Floats) -> Floats:
    """The values of a C function of the `SIGNATURE`, which is given each row of `points` and of `results`."""
    if not all(each.flags.c_contiguous and each.dtype == np.float64 for each in (points, results)):
        raise TypeError("Compiled code needs C-contiguous arrays of doubles.")
    values = np.empty(len(points))
    arrays = (each.__array_interface__["data"][0] for each in (points, results, values))
    _compiled_loop()[0](function, workspace.address, len(points), points.shape[1], results.shape[1], *arrays)
    return values


def _density_loop(
    function: int, workspace: int, count: int, size: int, result_size: int, points: Any, results: Any, values: Any
) -> None:
    rows, result_rows = vector_at(points, count * size), vector_at(results, count * result_size)
    for i in range(count):
        values[i] = call(function, (workspace, rows[i * size :], result_rows[i * result_size :]))


@cache
def _compiled_loop() -> tuple[Any, Any]:
    """The function, and the owner of its code."""
    pointer = types.CPointer(types.float64)
    compiled = c_function(_density_loop, types.void(*[types.int64] * 5, pointer, pointer, pointer))
    # With plain addresses for the pointers, which are far quicker to pass.
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5, *[ctypes.c_void_p] * 3)(compiled.address), compiled
