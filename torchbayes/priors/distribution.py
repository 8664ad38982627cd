"""A prior as a Pyro distribution."""

import math
import traceback
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import biject_to, constraints

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.numerics.seeding import generator_from_torch

# Where Pyro samples a site only to learn its shape or to find a start: two modules and a function.
_PROBES = frozenset({"pyro.infer.autoguide.initialization", "pyro.infer.inspect", "_guess_max_plate_nesting"})


class ScalarPrior(Protocol):
    """What a distribution needs of a `Prior`."""

    @property
    def lower(self) -> float: ...
    @property
    def upper(self) -> float: ...
    @property
    def proper(self) -> bool: ...
    @property
    def log_constant(self) -> float: ...
    def log_kernel(self, x: Value) -> Value: ...
    def sample(self, rng: np.random.Generator, size: tuple[int, ...]) -> Floats: ...


PriorType = TypeVar("PriorType", bound=ScalarPrior)


class PriorDistribution(TorchDistribution, Generic[PriorType]):
    """Independent copies of a prior, in float64.

    A flat prior has no draws, yet Pyro's samplers and guides sample every site while they set up. They get an
    arbitrary point of the support. Anyone else gets a `PriorError`, so no false prior draw reaches a result.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, prior: PriorType, device: torch.device, batch_shape: Sequence[int] = ()) -> None:
        self.prior = prior
        self.device = device
        super().__init__(torch.Size(batch_shape), validate_args=False)

    def __repr__(self) -> str:
        return f"{self.prior} on {self.support}"

    @property
    def support(self) -> constraints.Constraint:
        lower, upper = self.prior.lower, self.prior.upper
        if math.isfinite(lower):
            return constraints.interval(lower, upper) if math.isfinite(upper) else constraints.greater_than(lower)
        return constraints.less_than(upper) if math.isfinite(upper) else constraints.real

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "PriorDistribution[PriorType]":
        return PriorDistribution(self.prior, self.device, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        result = self.prior.log_kernel(value) + self.prior.log_constant
        if math.isfinite(self.prior.lower):
            result = result.masked_fill(value < self.prior.lower, -math.inf)
        if math.isfinite(self.prior.upper):
            result = result.masked_fill(value > self.prior.upper, -math.inf)
        return result.expand(np.broadcast_shapes(value.shape, self.batch_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, rng = (*sample_shape, *self.batch_shape), generator_from_torch()
        if not self.prior.proper and _pyro_is_probing():
            return biject_to(self.support)(torch.as_tensor(rng.uniform(-2, 2, shape), device=self.device))
        return torch.as_tensor(self.prior.sample(rng, shape), device=self.device)


def _pyro_is_probing() -> bool:
    # Only the call stack can tell. MCMC probes under the same handlers as a user's blocked trace, which must be
    # refused, and a NaN in place of a draw fails the model's own checks. If Pyro renames a probe, it gets the error.
    callers = (frame for frame, _ in traceback.walk_stack(None))
    return any(_PROBES & {frame.f_globals.get("__name__"), frame.f_code.co_name} for frame in callers)
