"""Coordinates for the correlations of group effects, where some of those may hardly vary.

The data say nothing of an effect's correlations while its sd is near zero, and more and more as it grows. That bends
the posterior of the usual coordinates, the partial correlations, in two ways.

A correlation that is well known makes a curved ridge among those that hold a weak effect constant. So the effects are
taken from the best known to the least.

And each coordinate x forms a funnel with the sds. Let r = sd² / (sd² + e²) be the reliability of an effect whose levels
have the standard error e. The data then add about s² = c² r_i r_j times the prior's precision to x, so that

    x = (b s + t √(1 + s²)) / (1 + s²)

leaves t with about the same normal distribution at any sds. b is the strength of the evidence for a correlation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.correlations import reordered_factor
from torchbayes.numerics.ops import Value, concatenate, like, log, sqrt, stack
from torchbayes.parameters import Correlation, Values

_NO_SIGNAL = 1e-6
# The map is used where some log √r has a posterior sd above the first, and one of that effect's s is above the second.
# With less to go on, e is itself too uncertain.
_WEAK, _DEEP = 0.1, 2.5


@dataclass(frozen=True, eq=False)
class CorrelationMap:
    block: Correlation
    order: tuple[int, ...]  # The rows of its L, from the best known effect to the least. In that order:
    sds: tuple[str, ...]  # the names of their sds,
    errors: Floats  # e,
    gains: Floats  # and for each pair c
    evidence: Floats  # and b.

    def constrain(self, t: Value, values: Values) -> tuple[Value, Value]:
        """Given the sds: L and the log Jacobian, in portable arithmetic. The LKJ prior is the same in any order."""
        centre, spread = self._centre_and_spread(values)
        own, log_jacobian = self.block.constrain(centre + spread * t)
        factor = reordered_factor(own, np.argsort(self.order).tolist())
        if factor is not own:
            log_jacobian = log_jacobian + self.block.log_prior(own) - self.block.log_prior(factor)
        return factor, log_jacobian + log(spread).sum(-1)

    def unconstrain(self, values: Values) -> Floats:
        centre, spread = self._centre_and_spread(values)
        return (self.block.unconstrain(reordered_factor(values[self.block.name], self.order)) - centre) / spread

    def _centre_and_spread(self, values: Values) -> tuple[Value, Value]:
        sds = stack([values[name] for name in self.sds])
        roots = sds / sqrt(sds * sds + like(sds, self.errors**2))
        s = like(sds, self.gains) * concatenate([roots[..., i, None] * roots[..., :i] for i in range(1, len(self.sds))])
        variance = 1 / (1 + s * s)
        return like(sds, self.evidence) * s * variance, sqrt(variance)


def find_correlation_map(
    block: Correlation, sds: Sequence[str], signals: Floats, log_spreads: Floats, values: Values
) -> CorrelationMap | None:
    """From sd² / e² as (effect, level), and the posterior sd of each log sd. None if no effect is weak."""
    if not (signals.max(axis=1) > _NO_SIGNAL).all():
        return None
    # Weighted as the information about an sd² near zero is.
    signal = (signals**2).sum(axis=1) / signals.sum(axis=1)
    is_weak = log_spreads / (1 + signal) > _WEAK
    by_level, typical = signals / (1 + signals), signal / (1 + signal)
    errors, order = np.array([values[name] for name in sds]) / np.sqrt(signal), np.argsort(-by_level.sum(axis=1))
    later, earlier = (order[each] for each in np.tril_indices(len(sds), -1))
    s = np.sqrt((by_level[later] * by_level[earlier]).sum(axis=1) * block.coordinate_variances + _NO_SIGNAL)
    if not ((is_weak[later] | is_weak[earlier]) & (s > _DEEP)).any():
        return None
    found = CorrelationMap(
        block,
        tuple(order.tolist()),
        tuple(sds[at] for at in order),
        errors[order],
        s / np.sqrt(typical[later] * typical[earlier]),
        np.zeros(len(s)),
    )
    return replace(found, evidence=found.unconstrain(values) * np.sqrt(1 + s**2) / s)
