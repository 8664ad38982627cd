"""Markov chains on a regression's true posterior, in the coordinates of its guide's noise.

There the posterior is a standard normal times exp δ, with δ = log p - log q (as in Hoffman et al. 2019, arXiv
1903.03704). Under the normal alone, Hamiltonian motion is a rotation. So each step rotates exactly, between two kicks
by the gradient of δ (Shahbaba, Lan, Johnson and Neal 2014):

    m += h ∇δ / 2,    (ε, m) = (ε cos h + m sin h, m cos h - ε sin h),    m += h ∇δ / 2

Only δ brings any error, so a few steps make a quarter turn however many effects there are, and no scale has to be
learnt. Metropolis's rule makes the chains exact whatever the guide, once their steps have stopped growing finer. Many
run side by side, as the rows of one array.

With no kicks, a quarter turn would end at its first momentum, which is an exact draw of the guide. That draw is the
point's partner: each coordinate of the two differs only by as much as the guide is wrong in it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbayes.inference.nuts.kernel import DIVERGENT_ENERGY
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.evidence import Round
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import fresh_noise
from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.weighted_errors import upper_spread
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits

_FIRST_LENGTH, _BURN_IN = 10, 2  # In turns.
# Their gradients: as many as this much work affords, within these bounds. The lower is about what NUTS would take.
_WORK, _BUDGETS = 5_000_000_000, (50_000, 150_000)
# A turn gets more steps until this share of them is accepted. A likelihood with kinks needs the most.
_FEWEST_STEPS, _MOST_STEPS, _LEAST_ACCEPTANCE = 2, 32, 0.75
# Before every so many turns, the noise may jump to a stretched draw, which takes it into a far tail or out of one.
_JUMP_EVERY = 2
# Steps that suit the bulk can be too coarse for a narrow ridge, and chains that cannot enter one seem to mix well. So
# the few farthest chains must be accepted as often. The steps grow finer whenever their shortfalls add up to this (a
# cusum: Page 1954), but no more than so many times.
_FARTHEST, _MOST_SHORTFALL, _MOST_FINER = 2, 1.0, 6
# With a fresh momentum for each turn, a chain would wander along a ridge at random. So one that is far keeps this share
# of its momentum (Horowitz 1991). Its δ is then above the median by so many sds, and by as many nats.
_PERSISTENCE, _FAR = 0.85, 2.0


class _State(NamedTuple):
    """By chain."""

    noise: Floats
    points: Floats
    log_ratios: Floats  # δ
    pulls: Floats  # ∇δ


class GuidedChains:
    """See `short_chains.ShortChains`. Making them warms them up."""

    num_chains, least_prospect, most_if_doubtful = 64, 1000, 25_000

    def __init__(self, target: RegressionTarget, shape: Shape, seed: np.random.SeedSequence, cores: int) -> None:
        self._density, self._rng = target.pilot.density, np.random.default_rng(seed)
        self._particles = CompiledParticles(shape, self._density.size, target.cost, cores)
        self._stretching = Stretching.to_judge(target)
        self.most_gradients = int(np.clip(_WORK // target.cost, *_BUDGETS))
        self.num_gradients, self._num_turns, self._num_steps, self._shortfall = 0, 0, _FEWEST_STEPS, 0.0
        self._state = self._at(self._fresh_noise())
        self._momentum = np.zeros_like(self._state.noise)  # At the end of the last turn.
        self._jump()
        num_settled = 0
        while num_settled < _BURN_IN:
            num_settled += 1
            if np.exp(self._turn(self._fresh_noise())).mean() < _LEAST_ACCEPTANCE and self._num_steps < _MOST_STEPS:
                self._num_steps, num_settled = min(math.ceil(1.5 * self._num_steps), _MOST_STEPS), 1
        self._most_steps = min(_MOST_FINER * self._num_steps, _MOST_STEPS)
        self._far = np.median(self._state.log_ratios) + _FAR * max(1, upper_spread(self._state.log_ratios))

    def first_length(self, limits: Limits) -> int:
        return _FIRST_LENGTH

    @np.errstate(all="ignore")
    def sample(self, length: int, *, is_slow: bool = False) -> Round:
        """Their steps do not wait for them to seem slow, which they need not where they are blind."""
        points, partners = np.empty((2, self.num_chains, length, self._density.size))
        log_chances = np.empty((self.num_chains, length))
        for number in range(length):
            self._num_turns += 1
            if self._num_turns % _JUMP_EVERY == 0:
                self._jump()
            momentum, log_ratios = self._fresh_noise(), self._state.log_ratios
            partners[:, number], is_far = self._particles.points(momentum)[0], log_ratios > self._far
            momentum[is_far] = _PERSISTENCE * self._momentum[is_far] + math.sqrt(1 - _PERSISTENCE**2) * momentum[is_far]
            log_chances[:, number] = self._turn(momentum)
            self._adapt(log_chances[np.argsort(log_ratios)[-_FARTHEST:], number])
            points[:, number] = self._state.points
        return Round(points, log_chances < -DIVERGENT_ENERGY, partners)

    def _adapt(self, log_chances: Floats) -> None:
        self._shortfall = max(0, self._shortfall + _LEAST_ACCEPTANCE - np.exp(log_chances).mean())
        if self._shortfall > _MOST_SHORTFALL:
            self._num_steps, self._shortfall = min(math.ceil(1.5 * self._num_steps), self._most_steps), 0.0

    @np.errstate(all="ignore")
    def _turn(self, first: Floats) -> Floats:
        """From this momentum. Gives each chain's log chance of moving."""
        state, step, momentum = self._state, math.pi / 2 / self._num_steps, first.copy()
        for _ in range(self._num_steps):
            momentum += step / 2 * state.pulls
            noise = math.cos(step) * state.noise + math.sin(step) * momentum
            momentum = math.cos(step) * momentum - math.sin(step) * state.noise
            state = self._at(noise)
            momentum += step / 2 * state.pulls
        log_chances, stays = self._accept(state, _energy(self._state, first) - _energy(state, momentum))
        self._momentum = np.where(stays[:, None], -first, momentum)
        return log_chances

    @np.errstate(all="ignore")
    def _jump(self) -> None:
        """An independence proposal for the stretched coordinates alone (Tierney 1994)."""
        noise, stretching, own = self._state.noise.copy(), self._stretching, self._stretching.coordinates
        noise[:, own] = stretching.draw(self.num_chains, self._rng)[0]
        proposed = self._at(noise)
        before, after = (
            each.log_ratios + stretching.log_weights(each.noise[:, own]) for each in (self._state, proposed)
        )
        self._accept(proposed, after - before)

    def _accept(self, proposed: _State, log_odds: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """Gives each chain's log chance of moving, and whether it stayed."""
        log_chances = np.where(np.isnan(log_odds), -np.inf, log_odds.clip(max=0))
        stays = self._rng.random(self.num_chains) >= np.exp(log_chances)
        for new, old in zip(proposed, self._state, strict=True):
            new[stays] = old[stays]
        self._state = proposed
        return log_chances, stays

    @np.errstate(all="ignore")
    def _at(self, noise: Floats) -> _State:
        """The posterior has no mass where its density is not finite."""
        self.num_gradients += len(noise)
        points, log_ratios, pulls = self._particles.pulls(self._density, noise)
        return _State(noise, points, np.where(np.isfinite(log_ratios), log_ratios, -np.inf), pulls)

    def _fresh_noise(self) -> Floats:
        return fresh_noise(self.num_chains, self._density.size, self._rng)


def _energy(state: _State, momentum: Floats) -> Floats:
    squares = np.vecdot(state.noise, state.noise, dtype=float) + np.vecdot(momentum, momentum, dtype=float)
    return squares / 2 - state.log_ratios
