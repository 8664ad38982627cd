"""The posterior by adaptive importance sampling, from a mixture of Student's t densities that starts at the modes.

The mixture is fitted by weighted EM (Cappé, Douc, Guillin, Marin and Robert 2008), and grows a part wherever the
weights show that it falls short (Raftery and Bao 2010). The answer comes from fresh draws of the final mixture.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from experiments.modes.posterior import Posterior, Problem, log_densities, parameters, posterior_of
from experiments.modes.search import Mode, find_modes

# The shares at which an answer holds each quantile.
SHARES = np.linspace(0, 1, 1001)
# Below this effective sample size, the judge says that it does not know.
MIN_ESS = 4000
_DEGREES = 6
_ROUND_DRAWS, _MIN_ROUNDS, _MAX_ROUNDS, _GOOD_EFFICIENCY = 3000, 4, 8, 0.65
_FINAL_DRAWS, _MAX_ATTEMPTS, _WANTED_ESS = 40_000, 4, 16_000


class Answer(NamedTuple):
    """Arrays are by parameter, in their last axis."""

    names: np.ndarray
    mean: np.ndarray
    mean_error: np.ndarray
    sd: np.ndarray
    quantiles: np.ndarray
    share_errors: np.ndarray  # The standard error of the share of mass below each quantile.
    ess: float
    modes: np.ndarray
    mode_shares: np.ndarray  # Descending. Where modes overlap, the split between them is rough.

    @property
    def is_known(self) -> bool:
        return bool(self.ess >= MIN_ESS)


@dataclass(frozen=True)
class Mixture:
    shares: np.ndarray
    centres: np.ndarray
    roots: np.ndarray

    @classmethod
    def at(cls, modes: list[Mode]) -> Self:
        """Every mode gets draws, since its Laplace approximation may understate its mass."""
        shares = 0.7 * softmax([mode.log_mass for mode in modes]) + 0.3 / len(modes)
        return cls(shares, np.array([mode.point for mode in modes]), np.array([mode.root for mode in modes]))

    def blended(self, other: Self, share: float) -> Self:
        shares = np.r_[(1 - share) * self.shares, share * other.shares]
        return type(self)(shares, np.r_[self.centres, other.centres], np.r_[self.roots, other.roots])

    def widened(self, factor: float) -> Self:
        return type(self)(self.shares, self.centres, factor * self.roots)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        parts = rng.choice(len(self.shares), count, p=self.shares)
        standard = rng.normal(size=(count, self.centres.shape[1]))
        standard /= np.sqrt(rng.chisquare(_DEGREES, (count, 1)) / _DEGREES)
        return self.centres[parts] + np.einsum("nij,nj->ni", self.roots[parts], standard)

    def densities(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By part and point: share × density, up to a constant; and 1 + squared distance / degrees of freedom."""
        standard = np.linalg.inv(self.roots) @ (np.ascontiguousarray(points.T) - self.centres[:, :, None])
        spread = 1 + np.einsum("kin,kin->kn", standard, standard) / _DEGREES
        heights = self.shares / np.abs(np.linalg.det(self.roots))
        return heights[:, None] * spread ** (-(_DEGREES + points.shape[1]) / 2), spread

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> Self:
        """One step of EM. A part that few draws inform stays near where it was, and one with no mass is dropped."""
        densities, spread = self.densities(points)
        owned, dimension = weights * densities / densities.sum(axis=0), points.shape[1]
        parts = []
        for mine, distance, centre, root in zip(owned, spread, self.centres, self.roots, strict=True):
            if (share := mine.sum()) < 1e-5:
                continue
            trust = 1 / (1 + 2 * dimension * ((mine / share) ** 2).sum())
            pull = mine / share * (1 + dimension / _DEGREES) / distance
            standard = (points - centre) @ np.linalg.inv(root).T
            shift = trust * pull @ standard / pull.sum()
            scatter = ((standard - shift).T * pull) @ (standard - shift)
            change = np.linalg.cholesky(trust * scatter + (1 - trust) * np.eye(dimension))
            parts.append((share, centre + root @ shift, root @ change))
        shares, centres, roots = map(np.array, zip(*parts, strict=True))
        return type(self)(shares / shares.sum(), centres, roots)

    def grown(self, points: np.ndarray) -> Self:
        """With a new part at each point, shaped like the part that is strongest there."""
        nearest = self.densities(points)[0].argmax(axis=0)
        return self.blended(type(self)(np.full(len(points), 1 / len(points)), points, self.roots[nearest]), 0.1)


def judge(problem: Problem, *, seed: int = 0) -> Answer:
    posterior, rng = posterior_of(problem), np.random.default_rng(seed)
    modes = find_modes(posterior, rng)
    laplace = Mixture.at(modes)
    mixture = laplace
    for _ in range(_MAX_ATTEMPTS):
        mixture = _adapt(posterior, mixture, laplace, rng)
        # The wide copy and the modes keep the weights bounded where the fit is poor (Hesterberg 1995).
        proposal = mixture.blended(mixture.widened(2), 0.1).blended(laplace, 0.05)
        points, log_weights = _sample(posterior, proposal, rng, _FINAL_DRAWS)
        if _ess(weights := softmax(log_weights)) >= _WANTED_ESS:
            break
        mixture = mixture.grown(points[np.argsort(weights)[-5:]])
    points, weights = points[weights > 0], weights[weights > 0]

    values = parameters(posterior, points)
    mean = weights @ values
    quantiles, share_errors = np.stack([_quantiles(column, weights) for column in values.T], axis=-1)
    mode_shares = np.bincount(laplace.densities(points)[0].argmax(axis=0), weights, len(modes))
    order = np.argsort(-mode_shares)
    return Answer(
        names=np.array(["b_Intercept", *problem.names[1:]]),
        mean=mean,
        mean_error=np.sqrt(weights**2 @ (values - mean) ** 2),
        sd=np.sqrt(weights @ (values - mean) ** 2),
        quantiles=quantiles,
        share_errors=share_errors,
        ess=_ess(weights),
        modes=parameters(posterior, laplace.centres[order]),
        mode_shares=mode_shares[order],
    )


def _adapt(posterior: Posterior, mixture: Mixture, laplace: Mixture, rng: np.random.Generator) -> Mixture:
    rounds = []
    for _ in range(_MAX_ROUNDS):
        points, log_weights = _sample(posterior, mixture.blended(laplace.widened(3), 0.15), rng, _ROUND_DRAWS)
        weights = softmax(log_weights)
        # Rounds are pooled by their precision, and none of their draws may outweigh the rest (Ionides 2008).
        is_useful = weights > 1e-3 / _ROUND_DRAWS
        rounds.append((points[is_useful], _ess(weights) * np.minimum(weights[is_useful], _ROUND_DRAWS**-0.5)))
        pooled, pooled_weights = map(np.concatenate, zip(*rounds[-3:], strict=True))
        mixture = mixture.grown(points[np.argsort(weights)[-2:]])
        for _ in range(2):
            mixture = mixture.refitted(pooled, pooled_weights / pooled_weights.sum())
        if len(rounds) >= _MIN_ROUNDS and _ess(weights) > _GOOD_EFFICIENCY * _ROUND_DRAWS:
            break
    return mixture


def _sample(posterior: Posterior, proposal: Mixture, rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
    points = proposal.draw(rng, count)
    return points, log_densities(posterior, points) - np.log(proposal.densities(points)[0].sum(axis=0))


def _ess(weights: np.ndarray) -> float:
    return float(1 / (weights**2).sum())


def _quantiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """At SHARES; and the error of each share p, which is √Σ w² (1[value ≤ quantile] - p)²."""
    order = np.argsort(values)
    places = np.searchsorted(np.cumsum(weights[order]), SHARES).clip(max=len(values) - 1)
    squares = np.cumsum(weights[order] ** 2)
    variances = squares[places] * (1 - SHARES) ** 2 + (squares[-1] - squares[places]) * SHARES**2
    return np.stack([values[order][places], np.sqrt(variances)])
