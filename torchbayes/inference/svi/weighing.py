"""Passes a regression's guide by importance sampling, where it is well within its limits.

Weights need no warm-up, and the closer the guide, the fewer draws they need: often a tenth of what Markov chains do.
But they know the posterior only where the draws go. So the draws reach far beyond the guide, as in defensive importance
sampling (Hesterberg 1995), and a pass needs room to spare. To show that a guide is off is left to the chains.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.decision import PROBABLY, WORTH_REFINING
from torchbayes.inference.svi.guide import Shape
from torchbayes.inference.svi.noise import fresh_noise
from torchbayes.inference.svi.ridges import loose_in_family, may_have_ridge, spread_in_tails
from torchbayes.inference.svi.stretching import Stretching
from torchbayes.inference.svi.watched import Watched
from torchbayes.inference.svi.weighted_errors import normalised_weights, upper_spread, weighted_errors
from torchbayes.inference.targets import RegressionTarget
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.threads import serial_torch
from torchbayes.results.agreement import Limits, limits_for
from torchbayes.results.summary import chunks

# Mass that the draws miss makes an error seem smaller than it is. So this multiple of each, plus so many Monte Carlo
# errors, must be within its limit.
_UNDERSTATEMENT, _MARGIN = 1.5, 2.0
_RIDGE_UNDERSTATEMENT = 3.0
# The first draws: as many as this much work affords, in the units of `Target.cost`, within these bounds.
_FIRST_WORK, _FIRST_COUNTS = 5_000_000, (256, 1024)
_IF_NOT_CONCAVE = (256, 2048)  # Such a posterior can have a far shoulder, which only a few draws reach.
_MOST_DRAWS, _GROWTH = 6144, 1.5
_AFTER_REFINING = 2  # Times as many, first and at most. A guide that needed it is the likelier to lack a tail.
_FEWEST_ESS, _LEAST_SHARE = 50, 0.1  # The weights' effective draws, and those as a share of the guide's.
# Weights whose logs have a larger sd need more draws than chains do, and a short run does not show how uneven they are.
_WIDEST_SPREAD = 1.3
# A family's own parameter changes the shape of every effect. Where the log ratios in its tail have this sd, and so many
# times their usual one, the guide has lost its ridge. The weights cannot tell what mass lies along it.
_LOST_SPREAD, _LOST_OVER_ALL = 1.3, 1.55
_SUSPICIOUS, _DRAWS_FOR_RIDGES = 0.75, 4096  # From this share of that sd, the guide is judged on so many draws.
_ESS_TO_BLAME = 200
# Among so many quantities some seem off by chance. So an error is taken to be likely only less so many of its doubts.
_LIKELY = 1.5


class Weighing(NamedTuple):
    log_ratios: Floats  # log p - log q, at draws of the guide.
    passes: bool = False
    wants_refining: bool = False
    # The draws found mass that the guide lacks, or a ridge may be beyond its limit. Chains can be slow to enter either.
    suspects_tail: bool = False


@serial_torch()
def weigh_guide(
    target: RegressionTarget,
    shape: Shape,
    *,
    can_refine: bool,
    can_pass: bool = True,
    seed: np.random.SeedSequence,
    cores: int,
) -> Weighing:
    """Of a guide that can be neither passed nor refined, the first draws say all that is wanted."""
    sample, is_refined = _Sample(target, shape, np.random.default_rng(seed), cores), shape.flow.warp is not None
    bounds = _FIRST_COUNTS if target.source.sites.is_log_concave else _IF_NOT_CONCAVE
    effort = _AFTER_REFINING if is_refined else 1
    count = effort * int(np.clip(_FIRST_WORK // target.cost, *bounds))
    most_draws = effort * _MOST_DRAWS if can_pass or can_refine else count
    weigh = partial(_weigh, sample, limits_for(target.source), most_draws=most_draws, can_refine=can_refine)
    weighing = weigh(count)
    if not weighing.wants_refining and sample.ridge_spread() > _SUSPICIOUS:
        if len(sample.log_ratios) < _DRAWS_FOR_RIDGES:
            weighing = weigh(_DRAWS_FOR_RIDGES)
        if not weighing.wants_refining and sample.ridge_spread() > 1:
            wants_refining = can_refine and weighing.passes and not is_refined
            return Weighing(weighing.log_ratios, wants_refining=wants_refining, suspects_tail=True)
    return weighing._replace(passes=weighing.passes and can_pass)


def _weigh(sample: "_Sample", limits: Limits, count: int, *, most_draws: int, can_refine: bool) -> Weighing:
    """From so many, more is drawn until the guide passes, is worth refining, or cannot be expected to pass in time."""
    suspects_tail = False
    while True:
        sample.extend_to(count)
        weights = normalised_weights(sample.log_weights, sample.log_ratios)
        guides_ess, ess = (1 / (each @ each) for each in weights)
        if not upper_spread(sample.plain_log_ratios) < _WIDEST_SPREAD:
            return Weighing(sample.plain_log_ratios, suspects_tail=suspects_tail)
        if not ess > _LEAST_SHARE * guides_ess:
            # Most weights are even, so a few draws have found mass that the guide lacks.
            return Weighing(sample.plain_log_ratios, wants_refining=can_refine, suspects_tail=True)
        sizes, doubts = weighted_errors(sample.values, *weights, limits)
        on_ridge = sample.may_have_ridge
        factors = np.where(on_ridge, _RIDGE_UNDERSTATEMENT, _UNDERSTATEMENT)
        is_within = (factors * sizes + _MARGIN * doubts < 1).all(axis=0) & (ess > _FEWEST_ESS)
        if is_within.all():
            return Weighing(sample.plain_log_ratios, passes=True)
        suspects_tail = bool((factors * sizes * on_ridge).max() > 1)
        with np.errstate(invalid="ignore"):
            likely, least = ((sizes - each * doubts).clip(min=0) for each in (_LIKELY, PROBABLY))
        seems_off = bool(can_refine and ess > _ESS_TO_BLAME and least.max() > WORTH_REFINING)
        may_pass = (factors * likely + _MARGIN * doubts * math.sqrt(count / most_draws) < 1).all()
        if seems_off or count >= most_draws or (ess > _ESS_TO_BLAME and not may_pass):
            return Weighing(sample.plain_log_ratios, wants_refining=can_refine, suspects_tail=suspects_tail)
        # A later draw may yet show a tail of θ, so the global parameters are judged to the end.
        sample.keep_effects(~is_within)
        count = min(round(_GROWTH * count), most_draws)


class _Sample:
    """Draws from the guide with stretched noise, whose density is r."""

    _watched: Watched
    _effects: Integers  # Those of the watched ones that are still worked out.

    def __init__(self, target: RegressionTarget, shape: Shape, rng: np.random.Generator, cores: int) -> None:
        self._target, self._rng, self._cores = target, rng, cores
        self._particles = CompiledParticles(shape, target.density.size, target.cost, cores)
        self._stretching = Stretching.to_judge(target, seeks_shoulder=True)
        self.log_weights, self.log_ratios = np.zeros(0), np.zeros(0)  # log q - log r, and log p - log q
        self.plain_log_ratios = np.zeros(0)  # Where nothing was stretched.
        self._pieces: list[Floats] = []

    @property
    def values(self) -> Floats:
        """(draw, quantity)"""
        (whole,) = self._pieces
        return whole

    @property
    def num_globals(self) -> int:
        """They are the first quantities."""
        return len(self._watched.global_names)

    @property
    def may_have_ridge(self) -> NDArray[np.bool_]:
        """By quantity."""
        return may_have_ridge(self._target.source.sites, self._watched.global_names, self.values)

    def ridge_spread(self) -> float:
        """The log ratios' largest sd in a tail of a family's loose parameter, over that of a lost ridge."""
        loose = self.values[:, loose_in_family(self._target.source.sites, self._watched.global_names, self.values)]
        if not loose.size:
            return 0.0
        of_guide = special.softmax(self.log_weights)
        largest = max(spread_in_tails(each, of_guide, self.log_ratios) for each in loose.T)
        return largest / max(_LOST_SPREAD, _LOST_OVER_ALL * upper_spread(self.plain_log_ratios))

    def keep_effects(self, is_wanted: NDArray[np.bool_]) -> None:
        """Given a flag for each quantity. The other effects are no longer worked out."""
        self._effects = self._effects[is_wanted[self.num_globals :]]
        self._pieces = [self.values[:, is_wanted | (np.arange(len(is_wanted)) < self.num_globals)]]

    def extend_to(self, total: int) -> None:
        particles, rng, count = self._particles, self._rng, total - len(self.log_weights)
        if count <= 0:
            return
        first, is_stretched = self._stretching.draw(count, rng)
        log_ratios = np.concatenate([self._add(first[some]) for some in chunks(count, particles.size)])
        self._pieces = [np.vstack(self._pieces)]
        self.log_weights = np.append(self.log_weights, self._stretching.log_weights(first))
        self.log_ratios = np.append(self.log_ratios, log_ratios)
        self.plain_log_ratios = np.append(self.plain_log_ratios, log_ratios[~is_stretched])

    def _add(self, first: Floats) -> Floats:
        """Note the quantities with this noise in the stretched coordinates, and give the log ratios."""
        target, particles = self._target, self._particles
        noise = fresh_noise(len(first), particles.size, self._rng)
        noise[:, self._stretching.coordinates] = first
        with np.errstate(all="ignore"):
            points, log_ratios = particles.weigh(target.pilot.density, noise)
            if self._pieces and not len(self._effects):
                self._pieces.append(self._watched.globals(target.unjoined_parameters(points[None]))[0])
                return log_ratios
            seed = np.random.SeedSequence(int(self._rng.integers(2**62)))
            draws = target.unjoined_draws(points[None], seed=seed, cores=self._cores)
        if not self._pieces:
            self._watched = Watched(target.source, draws)
            self._effects = np.arange(len(self._watched.effect_names))
        effects = [self._watched.effects(draws)[0][:, self._effects]] if len(self._effects) else []
        self._pieces.append(np.hstack([self._watched.globals(draws.values)[0], *effects]))
        return log_ratios
