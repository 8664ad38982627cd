"""The prior of an ordinal model's thresholds."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor


class OrderedDraws(dist.TorchDistribution):
    """`size` independent draws from `base`, sorted. Each of their size! orders gives the same vector."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.ordered_vector

    def __init__(self, base: dist.TorchDistribution, size: int) -> None:
        self.base = base
        super().__init__(base.batch_shape, torch.Size([size]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample((*self.event_shape, *sample_shape)).movedim(0, -1).sort().values

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value).sum(-1) + math.lgamma(self.event_shape[0] + 1)
