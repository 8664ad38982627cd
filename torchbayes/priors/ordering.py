"""Independent draws from different priors, given that they come out in increasing order."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from torchbayes.errors import PriorError
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.tails import Tails, log_between
from torchbayes.priors.prior import Prior

_SHARES = special.ndtr(np.linspace(-8, 8, 8001))


class InOrder:
    """The chance that the first k are in order and below x is G_k(x) = ∫ G_k-1 dF_k, up to x.

    That is found by the trapezoid rule, on a grid of all the priors' quantiles. The priors must be unbounded.
    """

    def __init__(self, priors: Sequence[Prior]) -> None:
        distinct = set(priors)
        self._grid = np.unique(np.concatenate([each.quantile(_SHARES) for each in distinct]))
        masses = {each: self._cell_masses(each) for each in distinct}
        self._masses = [masses[each] for each in priors]
        self._below, self.log_chance = _accumulated(self._masses)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        """From the last down, each given that it lies below the one after it."""
        drawn = [np.full(shape, np.inf)]
        for below in self._below[:0:-1]:
            drawn.append(np.interp(rng.random(shape) * np.interp(drawn[-1], self._grid, below), below, self._grid))
        return np.stack(drawn[:0:-1], axis=-1)

    def quantiles(self, number: int, shares: Floats) -> Floats:
        above = _accumulated([each[::-1] for each in self._masses[::-1]])[0][len(self._masses) - 1 - number][::-1]
        totals = np.append(0, np.cumsum(np.diff(self._below[number + 1]) * (above[1:] + above[:-1])))
        return np.interp(shares * totals[-1], totals, self._grid)

    def _cell_masses(self, prior: Prior) -> Floats:
        with np.errstate(all="ignore"):
            below, above = prior.log_tails(self._grid)
            return np.nan_to_num(np.exp(log_between(Tails(below[:-1], above[:-1]), Tails(below[1:], above[1:]))))


def _accumulated(masses: Sequence[Floats]) -> tuple[list[Floats], float]:
    """G_0 = 1 and each later G_k, scaled to end at 1; and the logarithm of the last one's true end."""
    below, log_chance = [np.ones(len(masses[0]) + 1)], 0.0
    for mass in masses:
        totals = np.append(0, np.cumsum(mass * (below[-1][1:] + below[-1][:-1]) / 2))
        if not totals[-1] > 1e-12:
            raise PriorError(
                "The priors of the thresholds or intercepts all but rule out their order. Let their locations increase."
            )
        below.append(totals / totals[-1])
        log_chance += float(np.log(totals[-1]))
    return below, log_chance
