"""Markov chains on the true posterior for any guide, of which they need nothing but draws."""

import math
from dataclasses import replace

import numpy as np

from torchbayes.engines import Geometry
from torchbayes.inference.nuts.chains import Chains, NutsOptions, dispersed_starts
from torchbayes.inference.nuts.runs import CHAINS
from torchbayes.inference.svi.evidence import Round
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits

_FIRST_DRAWS = 8.0  # Times the square of the limit on the log width.
_CAREFUL = 0.9  # The acceptance rate of NUTS, which takes over where quarter turns are slow.
# NUTS goes on for half a turn, which takes x to near -x: good for a mean, but no news of |x|. A quarter turn gives an
# independent draw. A little more suits the coordinates that are wider than the metric has them.
_QUARTER_TURN = 1.7


class NutsChains:
    """See `short_chains.ShortChains`."""

    num_chains = CHAINS
    least_prospect = 0  # Their pace changes too much after a warm-up to be foreseen.
    most_gradients = most_if_doubtful = 200_000

    def __init__(self, target: Target, of_guide: Draws, seed: np.random.SeedSequence, cores: int) -> None:
        for_starts, for_chains = seed.spawn(2)
        geometry, starts = _starts(target, of_guide, np.random.default_rng(for_starts))
        self._chains = Chains(target.density, geometry, starts, NutsOptions(0.8, 9, cores), seed=for_chains)
        # Quarter turns rely on the pilot's scales.
        self._is_short, self._warmup = isinstance(target, RegressionTarget), target.default_warmup // 2
        self._chains.warm_up(*(target.shortest_warmup, 2) if self._is_short else (self._warmup,))

    @property
    def num_gradients(self) -> int:
        return self._chains.num_gradients

    def first_length(self, limits: Limits) -> int:
        return math.ceil(_FIRST_DRAWS / math.log(limits.width) ** 2)

    def sample(self, length: int, *, is_slow: bool = False) -> Round:
        if is_slow and self._is_short:
            self._chains.options, self._is_short = replace(self._chains.options, target_accept=_CAREFUL), False
            self._chains.warm_up(self._warmup)
        run = self._chains.sample_turns(length, _QUARTER_TURN) if self._is_short else self._chains.sample(length)
        return Round(run.points, run.statistics["diverging"])


def _starts(target: Target, of_guide: Draws, rng: np.random.Generator) -> tuple[Geometry, Floats]:
    """The chains' first scales and points. They start around a regression's pilot, or else half around the guide."""
    geometry, starts = target.geometry, dispersed_starts(target.density, target.geometry, CHAINS, rng)
    if not isinstance(target, RegressionTarget):
        points = target.points(of_guide.first(200))[0]
        spread = np.where(points.std(axis=0) > 0, points.std(axis=0), 0.1)
        geometry = Geometry(points.mean(axis=0), np.zeros((0, 0)), spread).with_dense(len(geometry.dense_scale))
        starts[: CHAINS // 2] = dispersed_starts(target.density, geometry, CHAINS // 2, rng)
    return geometry, starts
