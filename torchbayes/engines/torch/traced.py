"""Any Pyro model's posterior as one batched call of torch, on any device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from torchbayes.engines.density import Density
from torchbayes.engines.torch.replay import CpuReplay, CudaReplay, Function
from torchbayes.errors import warn
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.numerics.arrays import Floats

Constrain = Callable[[Tensor], tuple[dict[str, Tensor], Tensor]]
# A batch is split so that no tensor holds many more numbers than this.
_LARGEST_TENSOR = {"cpu": 1_000_000, "cuda": 140_000_000}
_WORTH_FUSING = 20_000_000


class TorchDensity(Density):
    """The model is traced once, for the first size of batch, to tensor operations without Pyro's handlers."""

    def __init__(self, program: PyroProgram, constrain: Constrain | None, size: int) -> None:
        """`constrain` maps one point to the value of each latent variable, and the log Jacobian.

        By default the points are the program's own.
        """
        self.program, self.constrain, self.size = program, constrain, size
        self._traced: Function | None = None
        self._batch_size = 0

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        if self._traced is None:
            most = max(1, _LARGEST_TENSOR[self.program.device.type] // self.program.footprint)
            self._batch_size = math.ceil(len(points) / math.ceil(len(points) / most))
            self._traced = self._trace(torch.tensor(points[: self._batch_size], device=self.program.device))
        size = self._batch_size if self.program.can_batch else 1
        padded = np.resize(points, (-(-len(points) // size), size, self.size))
        answers = np.concatenate([self._traced(torch.from_numpy(batch)).numpy() for batch in padded])
        return answers[: len(points), 0], answers[: len(points), 1:]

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
        def untraced(points: Tensor) -> Tensor:
            return self.evaluate(points.to(example.device)).cpu()

        if not self.program.can_batch:
            return untraced
        try:
            with isolated_pyro():
                # vmap has shown that no latent's value is read, so whatever else is read is a constant.
                graph = make_fx(lambda points: self.evaluate(points), _error_on_data_dependent_ops=False)(example)
                graph = _pruned(make_fx(torch.func.functionalize(_pruned(graph)))(example))
            if example.is_cuda:
                return CudaReplay(graph, example, fuse=len(example) * self.program.cost >= _WORTH_FUSING)
            return CpuReplay(graph, example)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            warn(
                "The model cannot be traced, so each step runs it through Pyro, which is slower. "
                f"Torch said: {str(error).splitlines()[0]}"
            )
            return untraced


def _pruned(graph: GraphModule) -> GraphModule:
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph
