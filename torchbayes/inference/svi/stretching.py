"""A density r of a guide's noise whose tails reach far beyond a normal's, to find what the guide lacks."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from torchbayes.inference.svi.noise import even_normals, latin
from torchbayes.inference.svi.ridges import ridge_coordinates
from torchbayes.inference.svi.watched import sparsest
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats

_STRETCH, _HIGHEST_CHANCE = 3.0, 0.3
# So many coordinates are stretched on average: of all θ, of each ridge besides, and of the effects.
_OF_THETA, _OF_RIDGE, _OF_EFFECTS = 0.6, 0.4, 0.4
# A shoulder can lie a little way out in many coordinates at once. So this share of the draws widen all of θ, by as much
# as takes them so many sds further from its centre. Chains need all their jumps for the ridges.
_TOGETHER, _FURTHER = 0.25, 2.4


class Stretching:
    """Each of its `coordinates` has a chance to be stretched.

    Those of a ridge have a higher one, so that two are often stretched together, as it takes to follow a curve.
    """

    def __init__(
        self, num_globals: int, ridges: Iterable[Sequence[int]] = (), effects: Sequence[int] = (), together: float = 0.0
    ) -> None:
        self.coordinates = [*range(num_globals), *effects]
        chances = np.full(len(self.coordinates), _OF_THETA / max(1, num_globals))
        for own in ridges:
            chances[own] += _OF_RIDGE / max(1, len(own))
        chances[num_globals:] = _OF_EFFECTS / max(1, len(effects))
        self._chances, self._together = chances.clip(max=_HIGHEST_CHANCE), together
        self._widening = np.where(np.arange(len(chances)) < num_globals, 1 + _FURTHER / max(1, num_globals) ** 0.5, 1)

    @classmethod
    def to_judge(cls, target: RegressionTarget, *, seeks_shoulder: bool = False) -> "Stretching":
        """Unless the likelihood is log-concave, an effect that has few rows can have long tails of its own."""
        structure = target.structure
        effects: list[int] = []
        if not (structure.is_exact or structure.program.sites.is_log_concave):
            for stage, end in zip(structure.stages, structure.ends, strict=True):
                effects += (end - len(stage.shift) + sparsest(structure.program.groups[stage.term][0])).tolist()
        together = _TOGETHER if seeks_shoulder and not structure.program.sites.is_log_concave else 0.0
        return cls(structure.num_globals, ridge_coordinates(target), effects, together)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Floats, NDArray[np.bool_]]:
        """The noise of its coordinates, and whether each draw has any that is stretched."""
        is_stretched = latin(count, len(self._chances), rng) < self._chances
        stretches = np.where(is_stretched, _STRETCH, 1)
        if self._together:
            stretches[latin(count, 1, rng)[:, 0] < self._together] = self._widening
        return even_normals(count, len(self._chances), rng) * stretches, np.asarray((stretches > 1).any(axis=1))

    def log_weights(self, noise: Floats) -> Floats:
        """log Normal(ε) - log r(ε), given the noise of its coordinates."""
        of_stretched = np.log(self._chances / _STRETCH) + (1 - _STRETCH**-2) * noise**2 / 2
        apart = np.logaddexp(np.log1p(-self._chances), of_stretched).sum(axis=1)
        if not self._together:
            return -apart
        together = noise**2 @ (1 - self._widening**-2) / 2 - np.log(self._widening).sum()
        return -np.logaddexp(np.log1p(-self._together) + apart, np.log(self._together) + together)
