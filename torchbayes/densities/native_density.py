"""A density that compiled code can call."""

from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numba import types

from torchbayes.densities.density import Density
from torchbayes.formula.design import Floats
from torchbayes.numerics.native import Matrix, Packed, Vector, c_function, call, load

SIGNATURE = types.float64(types.int64, types.CPointer(types.float64), types.CPointer(types.float64))


class NativeDensity(Density):
    """At `address` is the C function `double f(workspace, point, gradient)`."""

    address: int

    @abstractmethod
    def workspace(self) -> Packed:
        """For one thread's use."""

    def __call__(self, points: Floats, cores: int = 1) -> tuple[Floats, Floats]:
        """The points can be shared out among threads."""
        return self._share_out(self.address, points, cores)

    @cached_property
    def _workspaces(self) -> list[Packed]:
        return [self.workspace()]

    def _share_out(self, function: int, points: Floats, cores: int) -> tuple[Floats, Floats]:
        points, workspaces = np.ascontiguousarray(points), self._workspaces
        results = np.empty_like(points)
        if cores == 1:
            return call_for_each(function, workspaces[0], points, results), results
        workspaces += [self.workspace() for _ in range(cores - len(workspaces))]
        with ThreadPoolExecutor(cores) as threads:
            shares = (np.array_split(each, cores) for each in (points, results))
            return np.concatenate(list(threads.map(partial(call_for_each, function), workspaces, *shares))), results


def call_for_each(function: int, workspace: Packed, points: Floats, results: Floats) -> Floats:
    """The values of a C function of the `SIGNATURE`, which is given each row of `points` and of `results`."""
    values = np.empty(len(points))
    batch = Packed(_Batch(function, workspace.address, points, results, values))
    _compiled_loop()(batch.address)
    return values


class _Batch(NamedTuple):
    function: int
    workspace: int
    points: Matrix
    results: Matrix
    values: Vector


def _density_loop(address: int) -> None:
    batch = load(_Batch, address)
    for i in range(len(batch.points)):
        batch.values[i] = call(batch.function, (batch.workspace, batch.points[i], batch.results[i]))


@cache
def _compiled_loop() -> Any:
    return c_function(_density_loop, types.void(types.int64)).ctypes
