"""The ELBO of our own guides and its gradient, traced in a long climb so that a GPU gets one launch for each chunk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchbayes.engines.torch.capture import first_line
from torchbayes.engines.torch.graphs import Function
from torchbayes.engines.torch.replay import replayed
from torchbayes.errors import warn
from torchbayes.inference.svi.elbo import Particles, PyroFunction
from torchbayes.inference.svi.guide import Guide

# Tracing takes about as long as this many calls, which is more than a guide that starts near its top makes in all.
_CALLS_BEFORE_TRACING = 150


class CapturedLoss:
    """The guide's whole state is an input of the graph, since a climb changes its fixed parts as well as the learnt."""

    def __init__(self, particles: Particles, model: PyroFunction) -> None:
        assert isinstance(particles.guide, Guide)
        self._particles, self._guide, self.model = particles, particles.guide, model
        self._graphs: dict[tuple[int, int], Function] = {}  # By the numbers of particles, and of inputs.
        self._calls: Counter[tuple[int, int]] = Counter()

    def __call__(self, noise: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Minus the sum of these particles' log p - log q, followed by its gradient."""
        state = self._state()
        packed = torch.cat([each.detach().flatten() for each in (*state.values(), noise)])
        if self._calls[sizes := (len(noise), len(packed))] == _CALLS_BEFORE_TRACING:
            self._graphs[sizes] = self._trace(packed)
        self._calls[sizes] += 1
        answer = self._graphs.get(sizes, self._evaluate)(packed)
        loss, *gradients = answer.split([1, *(each.numel() for each in self._guide.parameters())])
        by_parameter = dict(zip(map(id, self._guide.parameters()), gradients, strict=True))
        return torch.cat([loss, *(by_parameter[id(each)] for each in parameters)])

    def _state(self) -> dict[str, Tensor]:
        return dict(self._guide.named_parameters()) | dict(self._guide.named_buffers())

    def _trace(self, example: Tensor) -> Function:
        try:
            return replayed(self._evaluate, example)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            warn(f"SVI's step cannot be traced, so it is slower. Torch said: {first_line(error)}")
            return self._evaluate

    def _evaluate(self, packed: Tensor) -> Tensor:
        shapes = {name: each.shape for name, each in self._state().items()}
        sizes = [shape.numel() for shape in shapes.values()]
        *pieces, noise = packed.split([*sizes, len(packed) - sum(sizes)])
        state = {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
        learnt = [state[name].requires_grad_() for name, _ in self._guide.named_parameters()]
        particles = replace(self._particles, guide=lambda: torch.func.functional_call(self._guide, state, ()))
        noise = noise.reshape(-1, self._guide.size)
        loss = -particles.differentiable_ratios(self.model, len(noise), noise).sum()
        gradients = torch.autograd.grad(loss, learnt, materialize_grads=True)
        return torch.cat([loss.detach()[None], *(each.flatten() for each in gradients)])
