"""Any Pyro model's posterior as one batched call of torch, on any device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from torchbayes.densities.density import Density
from torchbayes.formula.design import Floats
from torchbayes.program import PyroProgram
from torchbayes.program.pyro_state import isolated_pyro

Constrain = Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]
Batched = Callable[[Tensor], Tensor]


class TorchDensity(Density):
    """The model is traced once for each size of batch, to plain tensor operations without Pyro's handlers."""

    def __init__(self, program: PyroProgram, constrain: Constrain, size: int) -> None:
        """`constrain` maps one point to the value of each latent variable, and the log Jacobian."""
        self.program, self.constrain, self.size = program, constrain, size
        self._traces: dict[int, Batched] = {}

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        if len(points) not in self._traces:
            self._traces[len(points)] = self._trace(len(points))
        with torch.no_grad():
            answers = self._traces[len(points)](torch.from_numpy(np.ascontiguousarray(points))).numpy()
        return answers[:, 0], answers[:, 1:]

    def evaluate(self, points: Tensor) -> Tensor:
        """Without tracing: from (point, coordinate) to rows of the log density followed by its gradient."""

        def log_density(point: Tensor) -> Tensor:
            values, log_jacobian = self.constrain(point)
            return self.program.log_joint(values) + log_jacobian

        with isolated_pyro():
            points = points.detach().requires_grad_()
            log_densities = self.program.batched(log_density)(points)
            (gradients,) = torch.autograd.grad(log_densities.sum(), points)
        return torch.cat([log_densities.detach()[:, None], gradients], dim=1)

    def _trace(self, num_points: int) -> Batched:
        device = self.program.device
        if not self.program.can_batch:
            return lambda points: self.evaluate(points.to(device)).cpu()
        example = torch.zeros(num_points, self.size, dtype=torch.float64, device=device)
        # vmap has shown that no latent's value is read, so whatever else is read is a constant.
        graph = make_fx(lambda points: self.evaluate(points), _error_on_data_dependent_ops=False)(example)
        return graph
