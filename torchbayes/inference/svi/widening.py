"""How much a refinement has widened the intervals of a flow's global parameters."""

import numpy as np

from torchbayes.inference.svi.compiled_elbo import cached_chunks
from torchbayes.inference.svi.decision import TAIL
from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.noise import even_normals
from torchbayes.inference.svi.watched import shown_columns
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import limits_for

_NUM_DRAWS = 2048


class Widening:
    """From where the flow stands when this is made. One noise serves throughout, so that its errors cancel."""

    def __init__(self, target: RegressionTarget, flow: Flow, rng: np.random.Generator) -> None:
        self._target, self._flow, self._noise = target, flow, even_normals(_NUM_DRAWS, flow.size, rng)
        self._start = self._widths()

    def so_far(self) -> float:
        """The most, as a share of the limit. A width that is no longer a number has widened without bound."""
        varies = self._start > 0
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(np.log(self._widths()[varies] / self._start[varies]), nan=np.inf)
        return float(logs.max(initial=0) / np.log(limits_for(self._target.source).width))

    def _widths(self) -> Floats:
        target, noise = self._target, self._noise
        theta = np.vstack([self._flow(noise[some])[0] for some in cached_chunks(*noise.shape)])
        values = target.parameters(theta[None])[0][:, shown_columns(target.source, target.source.parameter_names)]
        return np.ptp(np.quantile(values, [TAIL, 1 - TAIL], axis=0), axis=0)
