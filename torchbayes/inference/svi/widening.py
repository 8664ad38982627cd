"""How much a refinement has widened the intervals of a flow's global parameters."""

import numpy as np

from torchbayes.inference.svi.decision import TAIL
from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.noise import even_normals
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import limits_for

_NUM_DRAWS = 2048


class Widening:
    """From where the flow stands when this is made. One noise serves throughout, so that its errors cancel."""

    def __init__(self, target: RegressionTarget, flow: Flow, rng: np.random.Generator) -> None:
        self._target, self._flow, self._noise = target, flow, even_normals(_NUM_DRAWS, flow.size, rng)
        self._start = self._widths()

    def so_far(self) -> Floats:
        """By parameter, as a share of the limit. A constant has none."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(np.log(self._widths() / self._start)) / np.log(limits_for(self._target.source).width)

    def _widths(self) -> Floats:
        values = self._target.parameters(self._flow(self._noise)[0][None])[0]
        return np.ptp(np.quantile(values, [TAIL, 1 - TAIL], axis=0), axis=0)
