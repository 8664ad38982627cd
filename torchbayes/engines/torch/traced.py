"""Any Pyro model's posterior as one batched call of torch, on any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbayes.engines.density import DeviceDensity
from torchbayes.engines.torch.capture import first_line
from torchbayes.engines.torch.graphs import Function
from torchbayes.engines.torch.replay import replayed
from torchbayes.errors import warn
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro

Constrain = Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]
# A batch is split so that no tensor holds many more numbers than this.
_LARGEST_TENSOR = {"cpu": 1_000_000, "cuda": 140_000_000}


class TorchDensity(DeviceDensity):
    """The model is traced once, for the first size of batch, to tensor operations without Pyro's handlers."""

    def __init__(self, program: PyroProgram, constrain: Constrain | None, size: int) -> None:
        """`constrain` maps one point to the value of each latent variable, and the log Jacobian.

        By default the points are the program's own.
        """
        self.program, self.constrain, self.size, self.device = program, constrain, size, program.device
        self._traced: Function | None = None
        self._batch_size = 0

    def on_device(self, points: Tensor) -> Tensor:
        if self._traced is None:
            most = max(1, _LARGEST_TENSOR.get(self.device.type, _LARGEST_TENSOR["cuda"]) // self.program.footprint)
            self._batch_size = math.ceil(len(points) / math.ceil(len(points) / most))
            self._traced = self._trace(points[: self._batch_size].clone())
        size = self._batch_size if self.program.can_batch else 1
        answers = points.new_empty(len(points), 1 + self.size)
        for batch, own in zip(points.split(size), answers.split(size), strict=True):
            padded = batch if len(batch) == size else torch.cat([batch, batch[:1].expand(size - len(batch), -1)])
            own.copy_(self._traced(padded)[: len(own)])
        return answers

    def evaluate(self, points: Tensor) -> Tensor:
        """Without tracing: from (point, coordinate) to rows of the log density followed by its gradient."""

        def log_density(point: Tensor) -> Tensor:
            if self.constrain is None:
                return self.program.log_density(point)[0]
            values, log_jacobian = self.constrain(point)
            return self.program.log_joint(values) + log_jacobian

        with isolated_pyro():
            points = points.detach().requires_grad_()
            log_densities = self.program.batched(log_density)(points)
            (gradients,) = torch.autograd.grad(log_densities.sum(), points)
        return torch.cat([log_densities.detach()[:, None], gradients], dim=1)

    def _trace(self, example: Tensor) -> Function:
        if not self.program.can_batch:
            return self.evaluate
        try:
            with isolated_pyro():
                # vmap has shown that no latent's value is read.
                return replayed(self.evaluate, example)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            warn(
                "The model cannot be traced, so each step runs it through Pyro, which is slower. "
                f"Torch said: {first_line(error)}"
            )
            return self.evaluate
