"""What a sampler or an optimiser sees of a posterior."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchbayes.numerics.arrays import Floats


class Density(ABC):
    """A log density on unconstrained vectors of length `size`. Its integral is the marginal likelihood."""

    size: int

    @abstractmethod
    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        """From (point, coordinate) to the log densities and their gradients."""


class DeviceDensity(Density):
    """One that can be asked without a copy to or from the host."""

    device: torch.device

    @abstractmethod
    def on_device(self, points: torch.Tensor) -> torch.Tensor:
        """From (point, coordinate) to rows of the log density followed by its gradient."""

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        answers = self.on_device(torch.tensor(points, device=self.device)).numpy(force=True)
        return answers[:, 0], answers[:, 1:]


@dataclass(frozen=True, eq=False)
class Geometry:
    """Roughly where a density's mass lies: x = centre + T y, with y about standard normal."""

    centre: Floats
    dense_scale: Floats  # T's leading block.
    scale: Floats  # T's diagonal after that block.

    @property
    def log_volume(self) -> float:
        """log |T|"""
        return float(np.linalg.slogdet(self.dense_scale)[1] + np.log(self.scale).sum())

    @property
    def sds(self) -> Floats:
        return np.concatenate([np.linalg.norm(self.dense_scale, axis=1), self.scale])

    def unwhiten(self, whitened: Floats) -> Floats:
        return self.centre + self.stretch(whitened)

    def stretch(self, whitened: Floats) -> Floats:
        """T y"""
        head, tail = self._split(whitened)
        return np.concatenate([head @ self.dense_scale.T, tail * self.scale], axis=-1)

    def whiten(self, points: Floats) -> Floats:
        head, tail = self._split(points - self.centre)
        # Rows are equilibrated first: the parameters' units can differ by many orders of magnitude.
        units = np.abs(self.dense_scale).max(axis=1, initial=0)
        head = np.linalg.solve(self.dense_scale / units[:, None], (head / units).T).T
        return np.concatenate([head, tail / self.scale], axis=-1)

    def whiten_gradient(self, gradients: Floats) -> Floats:
        head, tail = self._split(gradients)
        return np.concatenate([head @ self.dense_scale, tail * self.scale], axis=-1)

    def whitening(self) -> Floats:
        """The inverse of T's leading block."""
        size = len(self.dense_scale)
        return Geometry(np.zeros(size), self.dense_scale, np.zeros(0)).whiten(np.eye(size)).T

    def head(self, size: int | None = None) -> "Geometry":
        """Of the dense block alone, or of the first `size` coordinates, which include it."""
        size = len(self.dense_scale) if size is None else size
        return Geometry(self.centre[:size], self.dense_scale, self.scale[: size - len(self.dense_scale)])

    def given(self, held: Sequence[int]) -> "Geometry":
        """With these coordinates of the dense block fixed. T is then singular, and can only unwhiten."""
        if not (held := list(held)):
            return self
        across = np.linalg.qr(self.dense_scale[held].T).Q
        dense_scale = self.dense_scale - self.dense_scale @ across @ across.T
        dense_scale[held] = 0
        return replace(self, dense_scale=dense_scale)

    def with_dense(self, size: int) -> "Geometry":
        """The same, with room for correlations among the first `size` coordinates."""
        known = len(self.dense_scale)
        dense_scale = np.diag(np.concatenate([np.zeros(known), self.scale[: size - known]]))
        dense_scale[:known, :known] = self.dense_scale
        return Geometry(self.centre, dense_scale, self.scale[size - known :])

    def _split(self, vectors: Floats) -> tuple[Floats, Floats]:
        return vectors[..., : len(self.dense_scale)], vectors[..., len(self.dense_scale) :]
