"""Runs work of fixed shapes on a GPU as one CUDA graph, which costs the host a single launch."""

import math
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.utils._triton import has_triton

from torchbayes.errors import warn

Work = Callable[[], None]
# About what torch's compiler takes. Fusing saves about half a graph's time, so it has paid after twice as long.
_COMPILING_SECONDS, _SECONDS_PER_OPERATION, _PATIENCE = 10, 0.02, 2


def captured(work: Work, device: torch.device) -> Work:
    """`work` reads and writes tensors that stay in place. It is run a few times first, so that must do no harm."""
    if device.type != "cuda":
        return work
    try:
        graph = _capture(work, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        warn(f"A step cannot be captured as a CUDA graph, so it is slower. Torch said: {first_line(error)}")
        return work

    # The default argument keeps alive the tensors that the graph's kernels read.
    def replay(work: Work = work) -> None:
        graph.replay()

    return replay


def _capture(work: Work, device: torch.device) -> "torch.cuda.CUDAGraph":
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                # Libraries set themselves up on their first call in a stream, which cannot be captured.
                work()
                _without_waiting(work)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    return graph


def _without_waiting(work: Work) -> None:
    """An operation that waits for the device raises its error here, before it can leave a capture half made."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class DeviceReplay:
    """A traced graph whose argument and result stay on the device. Each call overwrites the last one's result.

    Torch's compiler fuses a graph to make fewer passes over its tensors, but takes longer than most fits do. So it is
    called only once the graph has run for so long that fusing would already have paid.
    """

    def __init__(self, graph: fx.GraphModule, example: Tensor) -> None:
        self._graph, self._input = graph, example.clone()
        with torch.no_grad():
            self._output = graph(self._input).clone()
        self._capture(graph)
        compiling = _COMPILING_SECONDS + _SECONDS_PER_OPERATION * len(graph.graph.nodes)
        self._calls_until_fused = math.ceil(_PATIENCE * compiling / _seconds(self._run, example.device))

    def __call__(self, points: Tensor) -> Tensor:
        self._input.copy_(points)
        if self._calls_until_fused == 0 and (fused := _fused(self._graph, self._input)) is not None:
            self._capture(fused)
        self._calls_until_fused -= 1
        self._run()
        return self._output

    def _capture(self, function: Callable[[Tensor], Tensor]) -> None:
        argument, result = self._input, self._output

        def work() -> None:
            with torch.no_grad():
                result.copy_(function(argument))

        self._run = captured(work, argument.device)


def _seconds(work: Work, device: torch.device) -> float:
    """Of a second run, since the first sets the graph up."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter() - start


@torch.no_grad()
def _fused(graph: fx.GraphModule, example: Tensor) -> Callable[[Tensor], Tensor] | None:
    if example.is_cuda and not has_triton():
        return None
    try:
        (function := torch.compile(graph, dynamic=False))(example)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The compiler's errors have no common class, and the graph runs without it.
        warn(f"torch.compile failed, so the model's operations are not fused. Torch said: {first_line(error)}")
        return None
    return function


def first_line(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)
