"""Runs a user's torch code in double precision and on one device, whatever its tensors are and wherever they live."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchbayes.model.pyro_handlers import plain_logarithm
from torchbayes.model.pyro_state import default_device

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_FRESH = {torch.zeros, torch.ones, torch.empty, torch.full, torch.eye, torch.clone, Tensor.clone, Tensor.new_zeros}
_FRESH |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like, Tensor.new_empty, Tensor.new_ones}
_ON_THE_HOST = {Tensor.numpy, Tensor.tolist, Tensor.__array__}
# Pyro's store calls these on a module's parameter, and must get that very tensor back.
_REGISTERING = {Tensor.contiguous, Tensor.requires_grad_, Tensor.requires_grad.__get__}  # type: ignore[attr-defined]


def _or_nan(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """Where a factorisation fails, torch would raise an error and lose the run. This gives no density instead."""
    result, status = function(*args, **kwargs)
    factor = torch.ones_like(status, dtype=result.dtype).masked_fill(status != 0, math.nan)
    return result * factor.reshape(*status.shape, *[1] * (result.dim() - status.dim()))


def _cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    return _or_nan(torch.linalg.cholesky_ex, matrix, upper=upper)


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    """By a mask, torch would count the true elements, which neither a batch nor a GPU's graph allows."""
    if isinstance(index, Tensor) and index.dtype == torch.bool and isinstance(value, int | float):
        tensor.masked_fill_(index[(..., *[None] * (tensor.dim() - index.dim()))], value)
    else:
        tensor[index] = value


_REPLACED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.linalg.cholesky, torch.cholesky, Tensor.cholesky), _cholesky),
    **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), partial(_or_nan, torch.linalg.inv_ex)),
    torch.linalg.solve: partial(_or_nan, torch.linalg.solve_ex),
    Tensor.float: Tensor.double,
    # The same as these, in forms that `torch.vmap` can run.
    Tensor.__setitem__: _assign,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.clamp_: lambda tensor, *args, **kwargs: tensor.copy_(tensor.clamp(*args, **kwargs)),
    # How a distribution validates. One that was made outside the model does so even with validation off.
    torch._is_all_true: lambda checks: True,
}


class DoublePrecision(TorchFunctionMode):
    """Converts each tensor as it is used, so those of a closure or a module need no moving, and are left as they were.

    Torch's default type would do some of this, but it is the whole process's, and a mode is one thread's.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.largest = 0  # The most numbers in any result that needs a gradient.
        # Any tensor that `torch.vmap` is batching. Fresh tensors are then batched too, so that they can be written to.
        self.member: Tensor | None = None
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # With the original, so that its id stays taken.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ON_THE_HOST or (function in _REGISTERING and args[0].requires_grad):
            return function(*args, **(kwargs or {}))
        function, args = _REPLACED.get(function, function), self._converted(args)
        kwargs = {key: self._converted(each) for key, each in kwargs.items()} if kwargs else {}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if result.dtype in _NARROW:
                result = _widened(result, function, args, kwargs)
            if self.member is not None and function in _FRESH and result.is_floating_point():
                result = result + self.member.new_zeros((), dtype=result.dtype)
            if result.requires_grad:
                self.largest = max(self.largest, result.numel())
        return result

    def _converted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _NARROW and value.device.type == self.device.type:
                return value
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.to(self.device, self._converted(value.dtype))
            return self._copies[id(value)][1]
        if type(value) in (tuple, list):
            return type(value)([self._converted(each) for each in value])
        return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


_ACTIVE: ContextVar[DoublePrecision | None] = ContextVar("active", default=None)


@contextmanager
def converting(device: torch.device) -> Iterator[DoublePrecision]:
    """The mode that is on, or else a new one, with the default device and a logarithm that can be batched."""
    if (mode := _ACTIVE.get()) is not None:
        yield mode
        return
    token = _ACTIVE.set(mode := DoublePrecision(device))
    try:
        with default_device(device), plain_logarithm(), mode:
            yield mode
    finally:
        _ACTIVE.reset(token)


def _widened(result: Tensor, function: Any, args: Any, kwargs: Any) -> Tensor:
    """A result in torch's default type, which it gives to plain numbers and to functions of whole ones."""
    with suppress(TypeError, RuntimeError):
        if not any(isinstance(each, Tensor) for each in args):
            return function(*args, **{**kwargs, "dtype": torch.float64})
        whole = (torch.int64, torch.int32)
        result = function(
            *(each.double() if getattr(each, "dtype", None) in whole else each for each in args), **kwargs
        )
    return result.double()
