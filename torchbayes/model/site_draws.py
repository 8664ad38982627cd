"""A draw from a site's distribution, in a way that is exact and that `torch.vmap` can batch."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchbayes.model.transforms import transform_to

_IN_PLACE = {Tensor.normal_, Tensor.cauchy_, Tensor.exponential_, Tensor.uniform_}


def draw_from(distribution: Any) -> Tensor:
    if isinstance(distribution, torch.distributions.Independent):
        return draw_from(distribution.base_dist)
    if isinstance(distribution, dist.LKJ):
        return (factor := draw_from(distribution.base_dist)) @ factor.mT
    if isinstance(distribution, torch.distributions.LKJCholesky):
        # Torch's own draws are biased from three dimensions up. The partial correlations of a vine are independent
        # (Lewandowski, Kurowicka and Joe 2009).
        size, concentration = distribution.dim, distribution.concentration.expand(distribution.batch_shape)
        shapes = concentration[..., None] + (size - 2 - torch.tril_indices(size, size, -1)[1]) / 2
        return transform_to(distribution.support)(draw_from(dist.Beta(shapes, shapes)).logit() / 2)
    if type(distribution) is dist.Beta:
        return draw_from(distribution._dirichlet)[..., 0]
    if type(distribution) in (dist.Dirichlet, torch.distributions.Dirichlet):
        return torch._sample_dirichlet(distribution.concentration + 0 * torch.rand(()))
    if not type(distribution).__module__.startswith(("torch.", "pyro.")):
        return distribution.sample()
    with _FreshNoise():
        return distribution.sample()


class _FreshNoise(TorchFunctionMode):
    """Torch's samplers fill an empty tensor with noise, and use what that call returns.

    Under `vmap` the tensor is one for the whole batch. Adding a random zero gives each member its own.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _IN_PLACE:
            args = (args[0].fill_(math.nan) + 0 * torch.rand(()), *args[1:])
        return function(*args, **(kwargs or {}))
