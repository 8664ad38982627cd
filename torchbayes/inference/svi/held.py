"""A guide keeps its numbers in tensors, and its maps are portable arithmetic, so they also run on arrays.

With an array of noise in single precision, the effects are worked out in that precision, which takes half the time.
Their rounding is then about 1e-7 sds. θ has units, and can lie many sds from zero, so it is always a double.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchbayes.numerics.ops import Value


def reader(example: Value) -> Callable[[Tensor], Value]:
    """Gives a tensor as what can be combined with the example. On the CPU, an array shares the tensor's memory."""
    if isinstance(example, torch.Tensor):
        return lambda each: each
    return lambda each: in_precision_of(example, each.numpy(force=True))


def in_precision_of(example: Value, values: Value) -> Value:
    return values.astype(example.dtype, copy=False) if isinstance(values, np.ndarray) else values


def as_doubles(values: Value) -> Value:
    return values.astype(float, copy=False) if isinstance(values, np.ndarray) else values
