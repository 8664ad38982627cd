"""A guide keeps its numbers in tensors, and its maps are portable arithmetic, so they also run on arrays."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchbayes.numerics.ops import Value


def reader(example: Value) -> Callable[[Tensor], Value]:
    """Gives a tensor as what can be combined with the example. On the CPU, an array shares the tensor's memory."""
    if isinstance(example, torch.Tensor):
        return lambda each: each
    return lambda each: each.numpy(force=True).astype(example.dtype, copy=False)
