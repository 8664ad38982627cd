"""A log density written in torch, as one that compiled code can call."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbayes.engines.graph.executor import executor
from torchbayes.engines.graph.recorder import record
from torchbayes.engines.graph.schedule import Schedule, Untraceable
from torchbayes.engines.graph.steps import ZERO
from torchbayes.engines.native.density import NativeDensity, call_for_each
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.native import Packed
from torchbayes.numerics.threads import serial_torch

# From a point to its log density, and to a vector of other quantities.
Function = Callable[[Tensor], tuple[Tensor, Tensor]]
# Wide, since two ways of factorising a nearly singular matrix differ by far more than rounding.
_TOLERANCE, _TRIALS = 1e-4, 3


class GraphDensity(NativeDensity):
    """The function is run twice: once to record it, and once at another point to check the record.

    Raises `Untraceable` if it has no compiled form.
    """

    def __init__(self, function: Function, size: int, valid: Callable[[Tensor], Tensor] | None = None) -> None:
        """`valid` maps any vector of this size to a point that the function can take, where not all will do."""
        self._function, self.size = function, size
        first, *others = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (1 + _TRIALS, size)))
        with isolated_pyro(), serial_torch():
            if valid:
                first, *others = map(valid, (first, *others))
            steps, (value, gradient, quantities) = record(self._by_torch, first)
        self._schedule = Schedule(steps, int(value), gradient)
        self.address, self.work = executor().address, self._schedule.work
        try:
            self._quantities: Schedule | None = Schedule(steps, ZERO, quantities)
        except Untraceable:
            self._quantities = None
        # A point that has no density shows nothing, and one may be too ill-conditioned to agree.
        verdicts = (verdict for verdict in map(self._agrees_with_torch, others) if verdict is not None)
        if not (next(verdicts, True) or any(verdicts)):
            raise Untraceable("it does not do the same arithmetic every time that it is run")

    def workspace(self) -> Packed:
        return self._schedule.workspace()

    @property
    def has_quantities(self) -> bool:
        return self._quantities is not None

    def quantities(self, points: Floats) -> Floats:
        """As (point, quantity). Only the steps that they need are run."""
        assert self._quantities
        results = np.empty((len(points), self._quantities.num_outputs))
        call_for_each(self.address, self._quantities.workspace(), np.ascontiguousarray(points), results)
        return results

    def _by_torch(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        value, quantities = self._function(point.requires_grad_())
        gradient = torch.autograd.grad(value, point, materialize_grads=True)[0] if value.requires_grad else 0 * point
        return value, gradient, quantities

    def _agrees_with_torch(self, point: Tensor) -> bool | None:
        with isolated_pyro(), serial_torch():
            expected = [each.numpy(force=True) for each in self._by_torch(point.clone())]
        if not np.isfinite(expected[0]):
            return None
        found = [*self(point.numpy()[None]), *([self.quantities(point.numpy()[None])] if self._quantities else [])]
        return all(_is_close(ours[0], torchs) for ours, torchs in zip(found, expected, strict=False))


def _is_close(ours: Floats, torchs: Floats) -> bool:
    """Where torch has 0 × ∞ we may have left the product out, so its NaNs bind us to nothing."""
    size = np.abs(torchs[np.isfinite(torchs)]).max(initial=1.0)
    return bool((np.isclose(ours, torchs, rtol=0, atol=_TOLERANCE * size) | np.isnan(torchs)).all())
