"""Draws from a posterior with several modes: sample each part of it, weigh the parts, and mix their draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from torchbayes.inference.bridge_sampling import Integral, has_moved, integrate
from torchbayes.inference.modes.laplace import Mode
from torchbayes.inference.modes.partition import Share, part_of
from torchbayes.inference.modes.stranded_effects import stranded_effects
from torchbayes.inference.nuts.runs import NutsRequest, Runner, Sample, checked
from torchbayes.inference.progress import progress_bar
from torchbayes.inference.targets import Target
from torchbayes.model import Draws
from torchbayes.numerics.arrays import Floats
from torchbayes.results.diagnostics import MIN_ESS, Diagnostics, check_nuts

MOST_MODES = 6
# A part with less than this share has too few draws for its own chains' faults to show in a result.
_SMALL_SHARE = 0.02
# A mode with less than this share is not spoken of, and one guide may leave it out.
LEAST_SHARE = 0.002
_WORTH_PERSISTING = 2e-4  # The share, by Laplace's approximation, below which a part gets a single run.
_FEWEST_TO_WEIGH = 100  # Draws in each chain.
_LAPLACE_ERROR = 10.0  # In nats, for a part whose chains did not move.
_NAMED_MODES, _NAMED_PARAMETERS = 4, 3


@dataclass(frozen=True, eq=False)
class Mixture:
    """A sample of each part, and its integral."""

    targets: Sequence[Target]
    samples: list[Sample]
    integrals: list[Integral]

    @property
    def shares(self) -> Floats:
        return special.softmax([each.log_value for each in self.integrals])

    @property
    def integral(self) -> Integral:
        logs, errors = np.transpose(self.integrals)
        return Integral(float(special.logsumexp(logs)), float(np.linalg.norm(self.shares * errors)))

    @property
    def description(self) -> str:
        return _describe([each.draws for each in self.samples], self.shares)

    @property
    def problems(self) -> list[str]:
        """A share must be as exact as the fewest effective draws that pass would make it."""
        shares, errors = self.shares, np.array([each.error for each in self.integrals])
        share_errors = shares * np.linalg.norm((np.eye(len(shares)) - shares) * errors, axis=1)
        problems = [
            f"At the mode that has {_percentage(share)} of the mass: {problem}"
            for share, sample in zip(shares, self.samples, strict=True)
            if share > _SMALL_SHARE
            for problem in stranded_effects(self.targets[0].source, sample.draws) or sample.diagnostics.problems[:1]
        ]
        if not (share_errors <= np.sqrt(np.maximum(shares * (1 - shares), LEAST_SHARE) / MIN_ESS)).all():
            problems.append(f"The shares of the posterior's modes are uncertain: {self.description}. Raise draws.")
        return problems


def has_one_mode(targets: Sequence[Target]) -> bool:
    return len(targets) == 1 and targets[0].has_every_mode


def can_mix(targets: Sequence[Target]) -> bool:
    has_shapes = all(len(mode.geometry.dense_scale) for mode in _modes(targets))
    return 1 < len(targets) <= MOST_MODES and targets[0].has_every_mode and has_shapes


def sample_parts(targets: Sequence[Target], runner: Runner) -> Mixture:
    modes, samples, integrals = _modes(targets), [], []
    request = replace(runner.request, draws=max(runner.request.draws, _FEWEST_TO_WEIGH))
    runner, rng = replace(runner, request=request, keeps_points=True), np.random.default_rng(runner.seed.spawn(1)[0])
    for number, (target, share) in enumerate(zip(targets, laplace_shares(targets), strict=True)):
        runner.bar.set_postfix_str(f"mode {number + 1} of {len(targets)}")
        chains = runner.start(target, part := part_of(target.density, modes, number))
        sample = runner.persist(target, chains) if share > _WORTH_PERSISTING else runner.draw(target, chains)
        assert sample.points is not None
        by_laplace = Integral(modes[number].log_mass, _LAPLACE_ERROR)
        integrals.append(integrate(part, sample.points, rng) if has_moved(sample.points) else by_laplace)
        samples.append(replace(sample, points=None))
    return Mixture(targets, samples, integrals)


def weigh(targets: Sequence[Target], draws: int, *, seed: np.random.SeedSequence, cores: int) -> Mixture:
    """`sample_parts` under the default settings, and in silence."""
    with progress_bar("", total=None, unit="", show=False) as bar:
        return sample_parts(targets, Runner(NutsRequest.default(targets[0], draws, cores), seed, bar))


def mix(mixture: Mixture, runner: Runner) -> Sample:
    """Each draw of each chain is that of one part. The parts get their shares exactly, in a random order."""
    request, samples, shares = runner.request, mixture.samples, mixture.shares
    rng, shape = np.random.default_rng(runner.seed.spawn(1)[0]), (request.chains, request.draws)
    count = math.prod(shape)
    labels = np.searchsorted(np.cumsum(shares[:-1]), (rng.permutation(count) + rng.random()) / count).reshape(shape)

    def choose(arrays: Sequence[np.ndarray]) -> np.ndarray:
        chosen = arrays[0][:, : request.draws].copy()
        for number, array in enumerate(arrays[1:], start=1):
            chosen[labels == number] = array[:, : request.draws][labels == number]
        return chosen

    parts = [sample.draws for sample in samples]
    effects = tuple(map(choose, zip(*(part.effects for part in parts), strict=True)))
    draws = Draws(parts[0].names, choose([part.values for part in parts]), effects)
    statistics = {name: choose([sample.statistics[name] for sample in samples]) for name in samples[0].statistics}
    settings = {name: max(sample.settings[name] for sample in samples) for name in samples[0].settings}
    whole = check_nuts(
        *checked(mixture.targets[0], draws),
        statistics,
        max_depth=request.max_treedepth,
        target_accept=float(settings["target_accept"]),
    )
    if (shares > LEAST_SHARE).sum() > 1:
        settings["modes"] = mixture.description
    return Sample(draws, statistics, Diagnostics(mixture.problems or whole.problems, whole.divergences), settings)


def unvisited_modes(targets: Sequence[Target], draws: Draws) -> list[str]:
    """For modes that are not mixed: a problem, unless every chain went to nearly all of their mass by itself."""
    if has_one_mode(targets):
        return []
    modes, masses = _modes(targets), laplace_shares(targets)
    if targets[0].has_every_mode and len(modes[0].geometry.dense_scale):
        shares = [Share(modes, number) for number in range(len(modes))]
        nearest = [np.argmax([share(chain)[0] for share in shares], axis=0) for chain in targets[0].points(draws)]
        if all(masses[np.unique(chain)].sum() > 1 - _SMALL_SHARE for chain in nearest):
            return []
    return [
        "The posterior has too many modes to list and weigh, and the chains do not move among them. Those that were "
        f"found hold {describe_roughly(targets)}. Set priors or constraints that tell them apart, such as an order on "
        "the components of a mixture."
    ]


def laplace_shares(targets: Sequence[Target]) -> Floats:
    return special.softmax([mode.log_mass for mode in _modes(targets)])


def describe_roughly(targets: Sequence[Target]) -> str:
    """By their Laplace approximations."""
    noise, draws = np.random.default_rng(0).normal(size=(1, 32, targets[0].density.size)), []
    for target, mode in zip(targets, _modes(targets), strict=True):
        points = mode.geometry.unwhiten(0.1 * np.hstack([noise, -noise]))
        draws.append(target.draws(points, seed=np.random.SeedSequence(0), cores=1))
    return _describe(draws, laplace_shares(targets))


def _describe(parts: Sequence[Draws], shares: Floats) -> str:
    """The largest modes, by the parameters in which they differ most."""
    largest = [number for number in np.argsort(-shares) if shares[number] > LEAST_SHARE]
    named = np.argsort(-shares)[: np.clip(len(largest), 2, _NAMED_MODES)]
    low, middle, high = np.stack([np.quantile(parts[each].values, [0.25, 0.5, 0.75], axis=(0, 1)) for each in named], 1)
    gaps = np.ptp(middle, axis=0) / np.maximum((high - low).mean(axis=0), 1e-300)
    # Without predictors, the intercept has two names.
    distinct = np.unique(middle, axis=1, return_index=True)[1]
    telling = [at for at in distinct[np.argsort(-gaps[distinct])[:_NAMED_PARAMETERS]] if gaps[at] >= gaps.max() / 10]
    texts = [
        f"{_percentage(shares[number])} near " + ", ".join(f"{parts[0].names[at]} = {own[at]:.4g}" for at in telling)
        for number, own in zip(named, middle, strict=True)
    ]
    return "; ".join(texts) + f"; and {len(largest) - len(named)} more" * (len(largest) > len(named))


def _percentage(share: float) -> str:
    return f"{share:.0%}" if 0.05 < share < 0.95 else f"{share:.1%}"


def _modes(targets: Sequence[Target]) -> list[Mode]:
    return [target.mode for target in targets if target.mode]
