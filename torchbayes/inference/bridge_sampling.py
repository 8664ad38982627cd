"""The integral of a density, from draws of it (Meng and Wong 1996).

Half of the draws fit a normal proposal g. The density is averaged with its mirror image about g's centre,
which keeps its integral Z and removes its skew (warp III; Meng and Schilling 2002). With l = p / g at the
other half and at draws from g, in effective shares s₁ and s₂, Z solves

    mean over g of l / (s₁ l + s₂ Z)  =  mean over p of Z / (s₁ l + s₂ Z).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from torchbayes.engines import Density, Geometry
from torchbayes.numerics.arrays import Floats
from torchbayes.results.convergence import ess_mean
from torchbayes.results.summary import chunks

# With fewer draws than this for each coordinate, a correlation matrix holds more noise than it removes.
_DRAWS_PER_DENSE = 20
_PROPOSALS_PER_DRAW = 4
_POINTS_PER_CALL = 256


class Integral(NamedTuple):
    log_value: float
    error: float  # The Monte Carlo standard error of `log_value`.


def has_moved(points: Floats) -> bool:
    """Whether these chains can be integrated."""
    return bool((points[:, : points.shape[1] // 2].std(axis=(0, 1)) > 0).all())


def integrate(density: Density, points: Floats, rng: np.random.Generator) -> Integral:
    """`points` are Markov chains on the density, (chain, draw, coordinate)."""
    num_chains, length, size = points.shape
    proposal = _fit_normal(points[:, : length // 2].reshape(-1, size))
    kept = points[:, length // 2 :].reshape(-1, size)

    def batches(count: int) -> list[slice]:
        return list(chunks(count, max(size, 1_000_000 // _POINTS_PER_CALL)))

    at_draws = np.concatenate(
        [_log_ratios(density, proposal, proposal.whiten(kept[some])) for some in batches(len(kept))]
    )
    at_proposals = np.concatenate(
        [
            _log_ratios(density, proposal, rng.standard_normal((some.stop - some.start, size)))
            for some in batches(_PROPOSALS_PER_DRAW * len(kept))
        ]
    )
    return _solve(at_draws.reshape(num_chains, -1), at_proposals)


def _fit_normal(points: Floats) -> Geometry:
    """The leading coordinates, where the global parameters are, may be correlated."""
    centre, sd = points.mean(axis=0), points.std(axis=0)
    num_dense = min(len(sd), len(points) // _DRAWS_PER_DENSE)
    standard = (points[:, :num_dense] - centre[:num_dense]) / sd[:num_dense]
    factor = np.linalg.cholesky(standard.T @ standard / len(points) + 1e-12 * np.eye(num_dense))
    return Geometry(centre, sd[:num_dense, None] * factor, sd[num_dense:])


def _log_ratios(density: Density, proposal: Geometry, whitened: Floats) -> Floats:
    """log l"""
    sides = [density(proposal.unwhiten(sign * whitened))[0] for sign in (1, -1)]
    log_p = np.logaddexp.reduce(np.where(np.isnan(sides), -np.inf, sides)) - math.log(2)
    log_g = -0.5 * (whitened**2 + math.log(2 * math.pi)).sum(axis=1) - proposal.log_volume
    return log_p - log_g


def _solve(at_draws: Floats, at_proposals: Floats) -> Integral:
    """`at_draws` is (chain, draw). The error is Frühwirth-Schnatter's (2004)."""
    log_odds = math.log(_effective_size(at_draws) / len(at_proposals))  # s₁ / s₂
    centre = float(np.median(at_draws))
    at_draws, at_proposals = at_draws - centre, at_proposals - centre

    def log_terms(log_z: float) -> tuple[Floats, Floats]:
        return (
            special.log_expit(at_proposals - log_z + log_odds) - log_odds,
            special.log_expit(log_z - at_draws - log_odds),
        )

    def imbalance(log_z: float) -> float:
        left, right = (special.logsumexp(each) - math.log(each.size) for each in log_terms(log_z))
        return left - right

    reach = 50 + abs(at_proposals.max()) + np.abs(at_draws).max()
    log_z = optimize.brentq(imbalance, -reach, reach)
    # Each side's terms, over their mean.
    left, right = (special.softmax(each) * each.size for each in log_terms(log_z))
    return Integral(centre + log_z, math.sqrt(left.var() / left.size + right.var() / _effective_size(right)))


def _effective_size(chains: Floats) -> float:
    return float(np.fmin(ess_mean(chains[None])[0], chains.size))
