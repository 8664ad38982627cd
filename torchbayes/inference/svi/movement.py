"""How far a flow's global parameters have moved, in their means and the widths of their intervals."""

from typing import NamedTuple

import numpy as np

from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.noise import even_normals
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Marginals, gaps, limits_for, marginals

_NUM_DRAWS = 1024


class Moves(NamedTuple):
    """By global parameter, as shares of their limits."""

    of_means: Floats
    of_widths: Floats  # Positive where the interval has widened.

    @property
    def largest(self) -> float:
        return float(np.nanmax(np.abs(self), initial=0))


class Movement:
    """From where the flow stands when this is made. One noise serves throughout, so its errors cancel."""

    def __init__(self, target: RegressionTarget, flow: Flow, rng: np.random.Generator) -> None:
        self._target, self._flow, self._noise = target, flow, even_normals(_NUM_DRAWS, flow.size, rng)
        self._start = self._marginals()

    def so_far(self) -> Moves:
        limits = limits_for(self._target.source)
        shifts, ratios, _ = gaps(self._start, self._marginals(), limits)
        return Moves(-shifts / limits.shift, -np.log(ratios) / np.log(limits.width))

    def _marginals(self) -> Marginals:
        return marginals(self._target.parameters(self._flow(self._noise)[0][None]), is_markov=False)
