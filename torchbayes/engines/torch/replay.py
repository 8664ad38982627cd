"""Runs a traced graph of fixed shapes again and again, with as little overhead as each device allows."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from torchbayes.engines.torch.capture import DeviceReplay
from torchbayes.engines.torch.graphs import Function, trace
from torchbayes.numerics.threads import serial_torch

_ARITHMETIC = {getattr(torch.ops.aten, name) for name in ("add", "sub", "mul", "div")}
_WORTH_THREADS = 100_000


def replayed(function: Function, example: Tensor) -> Function:
    """The function, traced for tensors like this one. On a GPU, each call overwrites the last one's result."""
    graph = trace(function, example)
    return CpuReplay(graph, example) if example.is_cpu else DeviceReplay(graph, example)


class CpuReplay(fx.Interpreter):
    """Each operation writes into the tensor that it made the first time, as in a CUDA graph.

    Views then stay valid, so only the arithmetic is repeated. On small tensors,
    where the cost is all in dispatch, that is several times quicker than running the graph, which
    must have no operation that works in place.
    """

    def __init__(self, graph: fx.GraphModule, example: Tensor) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.steps: list[Callable[[], object]] = []
        with torch.inference_mode():
            self._input = example.clone()
            self._output: Tensor = self.run(self._input)
        self._is_small = all(each.numel() < _WORTH_THREADS for each in self.env.values() if torch.is_tensor(each))

    def __call__(self, points: Tensor) -> Tensor:
        with torch.inference_mode(), serial_torch() if self._is_small else nullcontext():
            self._input.copy_(points)
            for step in self.steps:
                step()
            return self._output.clone()

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        arguments, options = self.fetch_args_kwargs_from_env(node)
        if node.op == "call_function" and not _is_view(result, arguments):
            self.steps.append(_writing_into(result, node.target, arguments, options))
        return result


def _is_view(result: Any, arguments: Any) -> bool:
    def storages(tree: Any) -> set[int]:
        return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}

    return storages(result) <= storages(arguments)


def _writing_into(result: Any, operation: Any, arguments: Any, options: Any) -> Callable[[], object]:
    """Torch's own function with `out=`, where that gives the same result; otherwise compute and copy."""

    def compute_and_copy() -> None:
        for target, value in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
            if target is not None:
                target.copy_(value)

    if not isinstance(result, Tensor):
        return compute_and_copy
    if operation is torch.ops.aten._to_copy.default or operation is torch.ops.aten.clone.default:
        return partial(result.copy_, arguments[0])
    direct = arguments
    if operation.overloadpacket in _ARITHMETIC:
        direct = [result.new_tensor(each) if isinstance(each, int | float) else each for each in arguments]
    function: Any = getattr(torch, operation.overloadpacket.__name__, None)
    trial = torch.empty_like(result)
    try:
        function(*direct, **options, out=trial)
    except (TypeError, RuntimeError):
        return compute_and_copy
    is_same = trial.shape == result.shape and torch.allclose(trial, result, equal_nan=True)
    return partial(function, *direct, **options, out=result) if is_same else compute_and_copy
