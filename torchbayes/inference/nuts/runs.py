"""Runs NUTS at one mode, and tries again as a careful user would where the run is not good enough.

The remedies, in order: other coordinates; smaller steps, for divergences; and longer chains, thinned, for slow mixing.
A run that is made again is thrown away, so the draws always come from one fixed kernel.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchbayes.engines import Density
from torchbayes.inference.nuts.chains import Chains, NutsOptions, Run, dispersed_starts
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws, Program
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import in_threads
from torchbayes.results.convergence import chain_moments, r_hat_of_moments
from torchbayes.results.diagnostics import MAX_R_HAT, MIN_ESS, Diagnostics, check_nuts, mixing
from torchbayes.results.summary import CHUNK_SIZE, chunks

Init = Mapping[str, object] | Sequence[Mapping[str, object]] | None
CHAINS = 4
# The metric is known by the time that a run is made again, so its warm-up is short.
_REPEATED_WARMUP = 100
# Where this many diverge even with small steps, the cause is a wall that smaller ones will not mend.
_HIGH_RATE, _HOPELESS_SHARE = 0.99, 0.005
# The step that good coordinates allow a regression, that at which others are weighed, and that at which they are taken
# at any price. The warm-up that shows it has shallow trees, to show it soon.
_GOOD_STEP, _SMALL_STEP, _BAD_STEP, _TRIAL_DEPTH = 0.8, 0.4, 0.15, 7
# Chains are lengthened to give so many effective draws, at which R-hat seldom fails by chance. That is only for runs
# of enough draws to pass, that have begun to mix, and whose gradients times their cost stay within the budget.
_AIMED_ESS, _FEWEST_DRAWS, _FEWEST_ESS = 1200, 2000, 25
_LONGEST_STRIDE, _STRIDE_BUDGET = 16, 3e10
_EFFECTS_CHECKED = 2


@dataclass(frozen=True)
class NutsRequest:
    chains: int
    draws: int
    warmup: int
    target_accept: float | None
    max_treedepth: int
    init: Init
    cores: int
    progress: bool

    @classmethod
    def default(cls, target: Target, draws: int, cores: int) -> "NutsRequest":
        return cls(CHAINS, draws, target.default_warmup, None, 10, None, cores, progress=False)


@dataclass(frozen=True, eq=False)
class Sample:
    draws: Draws
    statistics: dict[str, np.ndarray]  # (chain, draw), under ArviZ's names.
    diagnostics: Diagnostics
    settings: dict[str, str | int | float]  # Those that the run chose for itself.
    points: Floats | None = None  # In the density's coordinates, if they were asked for.


@dataclass(frozen=True, eq=False)
class Runner:
    request: NutsRequest
    seed: np.random.SeedSequence
    bar: Any
    keeps_points: bool = False

    def sample(self, target: Target) -> Sample:
        """With every remedy."""
        chains = self.start(target, max_depth=_TRIAL_DEPTH if isinstance(target, RegressionTarget) else None)
        step = chains.step_size if self.request.warmup else math.inf
        other = target.in_other_coordinates() if step < _SMALL_STEP else None
        # A draw costs about the gradient's cost over the step size.
        if not (other and (step < _BAD_STEP or other.cost / _GOOD_STEP < target.cost / step)):
            sample = self._attempt(target, chains)
            if sample and not self._needs_remedy(sample):
                return sample
            if not (other := other or target.in_other_coordinates()):
                return self._remedy(target, chains, sample)
        self.bar.set_postfix_str("again in other coordinates")
        return self.persist(other, self.start(other))

    def start(
        self, target: Target, density: Density | None = None, starts: Floats | None = None, max_depth: int | None = None
    ) -> Chains:
        """Chains that are warmed up, on the target's density or on another in its coordinates."""
        request, (for_starts, for_chains), done = self.request, self.seed.spawn(2), self.bar.n
        density = density or target.density
        if starts is None:
            starts = dispersed_starts(density, target.geometry, request.chains, np.random.default_rng(for_starts))
        options = NutsOptions(request.target_accept or target.accept_rates[0], request.max_treedepth, request.cores)
        chains = Chains(
            density,
            target.geometry,
            starts,
            options,
            seed=for_chains,
            on_progress=lambda iterations: self.bar.update(done + iterations - self.bar.n),
        )
        self._expect(request.warmup + request.draws)
        chains.warm_up(request.warmup, max_depth)
        return chains

    def draw(self, target: Target, chains: Chains) -> Sample:
        self._expect(self.request.draws)
        return self._checked_sample(target, chains, chains.sample(self.request.draws), stride=1)

    def persist(self, target: Target, chains: Chains, sample: Sample | None = None) -> Sample:
        """With the remedies that keep the coordinates. `sample` is the chains' first, if it has been drawn."""
        return self._remedy(target, chains, sample or self._attempt(target, chains))

    def _remedy(self, target: Target, chains: Chains, sample: Sample | None) -> Sample:
        """From a first attempt."""
        request, stride = self.request, 1
        while not sample or self._needs_remedy(sample):
            share = sample.statistics["diverging"].mean() / stride if sample else 1
            is_hopeless = chains.options.target_accept >= _HIGH_RATE and share > _HOPELESS_SHARE
            if share and not is_hopeless and (rate := self._next_rate(target, chains)):
                self.bar.set_postfix_str(f"divergences: again with target_accept={rate}")
                chains.options = replace(chains.options, target_accept=rate)
                self._expect((warmup := min(request.warmup, _REPEATED_WARMUP)) + stride * request.draws)
                chains.warm_up(warmup)
            elif sample and not share and (longer := _longer_stride(target, sample, stride)) > stride:
                self.bar.set_postfix_str(f"slow mixing: again, keeping 1 draw in {(stride := longer)}")
            elif sample:
                break
            sample = self._attempt(target, chains, stride)
        return sample

    def _attempt(self, target: Target, chains: Chains, stride: int = 1) -> Sample | None:
        """None if the run diverged and is sure to be made again, in which case it is neither finished nor checked."""
        has_remedy = chains.options.target_accept < _HIGH_RATE and self._next_rate(target, chains) is not None
        self._expect(stride * self.request.draws)
        run = chains.sample_thinned(self.request.draws, stride, until_divergence=has_remedy)
        if has_remedy and run.statistics["diverging"].any():
            return None
        return self._checked_sample(target, chains, run, stride)

    def _next_rate(self, target: Target, chains: Chains) -> float | None:
        if self.request.target_accept is not None or not self.request.warmup:
            return None
        return next((rate for rate in target.accept_rates if rate > chains.options.target_accept), None)

    def _checked_sample(self, target: Target, chains: Chains, run: Run, stride: int) -> Sample:
        request, rate = self.request, chains.options.target_accept
        points = run.points.copy() if self.keeps_points else None
        draws = target.draws(run.points, seed=self.seed.spawn(1)[0], cores=request.cores)
        diagnostics = check_nuts(
            *checked(target, draws, request.cores),
            run.statistics,
            max_depth=request.max_treedepth,
            target_accept=rate,
            cores=request.cores,
        )
        return Sample(draws, run.statistics, diagnostics, {"target_accept": float(rate), "thin": stride}, points)

    def _needs_remedy(self, sample: Sample) -> bool:
        """A short run is not ok whatever is done, so it gets a remedy only for divergences."""
        is_long = self.request.chains * self.request.draws >= _FEWEST_DRAWS
        diagnostics = sample.diagnostics
        return self.request.warmup > 0 and not diagnostics.ok and (is_long or diagnostics.divergences > 0)

    def _expect(self, iterations: int) -> None:
        self.bar.total = self.bar.n + self.request.chains * iterations


def _longer_stride(target: Target, sample: Sample, stride: int) -> int:
    _, r_hat, ess = mixing(checked(target, sample.draws)[1])
    if not ess.min() >= _FEWEST_ESS or (r_hat.max() <= MAX_R_HAT and ess.min() >= MIN_ESS):
        return stride
    affordable = max(2, _STRIDE_BUDGET * stride // (sample.statistics["n_steps"].sum() * target.cost))
    return int(min(stride * max(2, math.ceil(_AIMED_ESS / ess.min())), _LONGEST_STRIDE, affordable))


def checked(target: Target, draws: Draws, cores: int = 1) -> tuple[list[str], Floats]:
    """Every global parameter and, of each term's sampled effects, those on which the chains agree least."""
    names, blocks = list(draws.names), [draws.values]
    terms: Sequence[int] = range(len(draws.effects))
    if isinstance(target, RegressionTarget):
        structure = target.structure
        sampled = (stage for stage in structure.stages if stage is not structure.integrated)
        terms = [term for stage in sampled for term in structure.numbers_of(stage)]
    for term in terms if draws.values.shape[1] >= 4 else ():
        assert isinstance(target.source, Program)
        effects = draws.effects[term]
        r_hat = _split_r_hat(effects.reshape(*effects.shape[:2], -1), cores).reshape(effects.shape[2:])
        # Their names go by coefficient, and then by level.
        worst = np.argsort(r_hat.T, axis=None)[-_EFFECTS_CHECKED:]
        coefficients, levels = np.divmod(worst, len(r_hat))
        effect_names = target.source.effect_names(term)
        names += [effect_names[number] for number in worst]
        blocks.append(effects[:, :, levels, coefficients])
    return names, np.concatenate(blocks, axis=-1)


def _split_r_hat(draws: Floats, cores: int) -> Floats:
    """From (chain, draw, parameter). It reads half a chain at a time, in the order of memory."""
    half = draws.shape[1] // 2

    def moments(own: Floats) -> Floats:
        return np.hstack([chain_moments(own[:, some].T) for some in chunks(own.shape[1], half)])

    halves = [chain[start : start + half] for chain in draws for start in (0, half)]
    means, variances = np.stack(in_threads(cores if draws.size > CHUNK_SIZE else 1, moments, halves), axis=-1)
    return r_hat_of_moments(means, variances, half)
