"""What every block of parameters is: one `pyro.sample` statement, with its constraint and its prior."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions.constraints import Constraint

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value
from torchbayes.numerics.seeding import generator_from_torch
from torchbayes.priors import Prior

Source = Literal["user", "default", "widened default"]
Values = Mapping[str, Value]  # By the name of the site.


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """Its value has the `shape`, after any leading dimensions for draws.

    `constrain`, `log_prior` and `reported` are portable arithmetic, so the Pyro model and the compiled density run the
    same lines. The other methods take NumPy arrays.
    """

    name: str
    parameter_names: tuple[str, ...]  # Of the numbers that a fit reports.
    prior: Prior
    source: Source
    # Those of each entry, which its prior is truncated to. The prior's own may be narrower.
    bounds: tuple[float, float] = field(default=(-math.inf, math.inf), kw_only=True)
    own_priors: Mapping[str, Prior] = field(default_factory=dict, kw_only=True)  # That the user set for single entries.
    is_detail: bool = field(default=False, kw_only=True)  # Whether summaries leave it out.

    support: ClassVar[Constraint]

    @property
    def is_default(self) -> bool:
        return self.source != "user"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parameter_names),)

    @property
    def size(self) -> int:
        """The number of its unconstrained coordinates."""
        return len(self.parameter_names)

    @property
    def priors(self) -> list[Prior]:
        """One for each parameter."""
        return [self.own_priors.get(name, self.prior) for name in self.parameter_names]

    @property
    def is_proper(self) -> bool:
        return all(prior.proper for prior in self.priors) if self.own_priors else self.prior.proper

    def prior_text(self, number: int) -> str:
        return str(self.priors[number])

    @property
    def is_movable(self) -> bool:
        """Whether its first coordinate is simply added to all its entries, which can then take any value."""
        return False

    @classmethod
    def under(cls, prior: Prior) -> type[Self]:
        """The class that does this one's work under that prior."""
        return cls

    @classmethod
    @abstractmethod
    def suited(cls, prior: Prior, key: str, size: int) -> Prior:
        """The prior that `key` sets, as a block of `size` parameters takes it; or an error that says why it cannot."""

    @abstractmethod
    def constrain(self, x: Value) -> tuple[Value, Value]:
        """From (..., size) to the value, and the log Jacobian."""

    @abstractmethod
    def unconstrain(self, value: Floats) -> Floats: ...

    @abstractmethod
    def log_prior(self, value: Value) -> Value:
        """Normalised, unless the prior is improper."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        """Exact draws from the prior."""

    @abstractmethod
    def prior_quantiles(self, number: int, shares: Floats) -> Floats:
        """Of one of its parameters."""

    def reported(self, value: Value) -> Value:
        """(..., parameter)"""
        return value

    def derived(self, value: Tensor) -> dict[str, Tensor]:
        """Its parameters by name, if they are not simply the entries of its value."""
        return {}

    def from_reported(self, parameters: Floats) -> Floats:
        return parameters

    def nearest_allowed(self, value: Floats) -> Floats:
        """A value that the constraint and the prior allow, in place of a guess that they may not."""
        return value

    def prior_side(self, value: Floats) -> float | None:
        """If the value lies in the prior's tail, the value that the prior would have. Either could be a mode."""
        return None

    def distribution(self, zero: Tensor) -> TorchDistribution:
        """The prior, on the device of `zero`."""
        return BlockDistribution(self, zero)

    def sample(self, shape: tuple[int, ...], zero: Tensor) -> Tensor:
        """`draw`, as Pyro asks for it."""
        return zero.new_tensor(self.draw(generator_from_torch(), shape))


class BlockDistribution(TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, block: Block, zero: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.block, self.zero = block, zero
        super().__init__(torch.Size(batch_shape), torch.Size(block.shape), validate_args=False)

    def __repr__(self) -> str:
        return f"{self.block.prior} on {self.support}"

    @property
    def support(self) -> Constraint:
        return self.block.support

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "BlockDistribution":
        return BlockDistribution(self.block, self.zero, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        result = self.block.log_prior(value)
        return result.expand(np.broadcast_shapes(result.shape, self.batch_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.block.sample((*sample_shape, *self.batch_shape), self.zero)
