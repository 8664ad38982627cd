"""Splits a posterior with several modes into parts that have one each.

With t_k a Student density at mode k, weighted by that mode's Laplace mass, the shares r_k = t_k / Σ t are smooth and
add up to one. So p = Σ p r_k exactly, however rough the t_k are. Each part p r_k can be sampled in the coordinates and
metric that suit it, and its integral is its weight in the mixture (umbrella sampling: Torrie and Valleau 1977).
"""

from collections.abc import Sequence

import numpy as np

from torchbayes.densities.density import Density
from torchbayes.densities.mode import Mode
from torchbayes.formula.design import Floats

# With normal tails, a share would fall like a wall between two modes. With very heavy ones, a part would have mass at
# the other modes, which its chains could not reach.
_DEGREES = 16


class Partition:
    def __init__(self, modes: Sequence[Mode]) -> None:
        heads = [mode.geometry.head() for mode in modes]
        self._centres = np.stack([head.centre for head in heads])[:, None]
        self._whitenings = np.stack([head.whitening() for head in heads])
        self._log_weights = np.array(
            [[mode.log_mass - head.log_volume] for mode, head in zip(modes, heads, strict=True)]
        )
        self.size = self._centres.shape[-1]  # The leading coordinates, on which the shares depend.

    def log_shares(self, points: Floats) -> tuple[Floats, Floats]:
        """log r as (mode, point), and its gradient as (mode, point, coordinate)."""
        whitened = (points[:, : self.size] - self._centres) @ self._whitenings.mT
        spread, power = _DEGREES + (whitened * whitened).sum(axis=-1), _DEGREES + self.size
        log_shares = self._log_weights - power / 2 * np.log(spread)
        log_shares -= np.logaddexp.reduce(log_shares)
        gradients = (-power / spread)[..., None] * whitened @ self._whitenings
        return log_shares, gradients - (np.exp(log_shares)[..., None] * gradients).sum(axis=0)


class Part(Density):
    """p r_k"""

    def __init__(self, density: Density, partition: Partition, number: int) -> None:
        self.density, self.size, self.partition, self.number = density, density.size, partition, number

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        log_densities, gradients = self.density(points)
        with np.errstate(all="ignore"):
            log_shares, share_gradients = self.partition.log_shares(points)
            gradients[:, : self.partition.size] += share_gradients[self.number]
            return log_densities + log_shares[self.number], gradients
