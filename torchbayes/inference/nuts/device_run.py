"""Drives chains whose state is on a GPU. It goes there when a run begins, and comes back when the run ends."""

from collections.abc import Callable

import numpy as np
import torch

from torchbayes.engines.density import DeviceDensity
from torchbayes.engines.torch.capture import captured
from torchbayes.inference.nuts.device_kernel import DeviceKernel
from torchbayes.inference.nuts.state import STATE
from torchbayes.numerics.arrays import Floats

# The host reads one number in so many steps, and otherwise runs ahead of the device.
STEPS_BETWEEN_READS = 16


class DeviceRun:
    def __init__(self, density: DeviceDensity, kernel: DeviceKernel, generator: torch.Generator | None) -> None:
        self.density, self.kernel, self._generator = density, kernel, generator
        # No chain of a new kernel is running, so the trial steps that a capture takes change nothing that lasts.
        self._advance = captured(kernel.advance, density.device)

    def step(self) -> None:
        kernel = self.kernel
        kernel.answers.copy_(self.density.on_device(kernel.queries))
        kernel.uniforms.uniform_(generator=self._generator)
        kernel.normals.normal_(generator=self._generator)
        self._advance()

    def run(self, iterations: int, on_progress: Callable[[int], None]) -> None:
        """Until the chains' iterations add up to this many."""
        done = -1
        while done < iterations:
            for _ in range(STEPS_BETWEEN_READS):
                self.step()
            on_progress(done := int(self.kernel.state["iteration"].sum()))

    def fetch_state(self, states: np.ndarray, positions: Floats, moments: Floats) -> None:
        """Into the arrays that the compiled kernel would have written. Likewise the next."""
        for name in STATE.names or ():
            states[name] = self.kernel.state[name].numpy(force=True)
        positions[:], moments[:] = (
            each.numpy(force=True) for each in (self.kernel.state["current_y"], self.kernel.moments)
        )

    def fetch_records(self, rows: slice, statistics: Floats, traces: list[Floats], draws: Floats) -> None:
        kernel = self.kernel
        statistics[:, rows] = kernel.statistics[:, rows].numpy(force=True)
        if kernel.is_adapting:
            for trace, recorded in zip(traces, (kernel.positions, kernel.gradients), strict=True):
                trace[:, rows] = recorded[:, rows].numpy(force=True)
        else:
            # A chain at a time, so that the device never holds the draws twice.
            for own, recorded in zip(draws, kernel.positions, strict=True):
                own[rows] = kernel.unwhiten(recorded[rows]).numpy(force=True)
