"""The draws by which a guide is judged: its own, and those of the chains so far."""

from collections.abc import Iterator

import numpy as np

from torchbayes.inference.nuts.chains import Run
from torchbayes.inference.svi.decision import Decision, decide
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.svi.watched import Watched
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits, limits_for

# The guide's draws cost far less than the chains', so they are kept the more numerous, up to a point.
_GUIDE_DRAWS_PER_DRAW, _MOST_GUIDE_DRAWS = 1.25, 40_000


class _Trial:
    """For some of the parameters. Draws are (chain, draw, parameter)."""

    def __init__(self, names: list[str]) -> None:
        self.names = np.array(names, dtype=object)
        self.of_chains: list[Floats] = []
        self.diverging: list[np.ndarray] = []

    def turn_to(self, first: Floats, more: Iterator[Floats]) -> None:
        self.of_guide, self._more, self._in_doubt = first, more, np.arange(len(self.names))

    def add(self, draws: Floats, run: Run) -> None:
        self.of_chains.append(draws)
        self.diverging.append(run.statistics["diverging"])

    def decide(self, limits: Limits, *, suspects_tail: bool) -> Decision:
        own = self._in_doubt
        of_chains = np.hstack([each[..., own] for each in self.of_chains])
        wanted = min(_GUIDE_DRAWS_PER_DRAW * of_chains[..., 0].size, _MOST_GUIDE_DRAWS)
        while self.of_guide.shape[1] < wanted and (batch := next(self._more, None)) is not None:
            self.of_guide = np.hstack([self.of_guide, batch])
        names, diverging = list(self.names[own]), np.hstack(self.diverging)
        decision = decide(names, self.of_guide[..., own], of_chains, diverging, limits, suspects_tail=suspects_tail)
        # Chains that have not mixed may be all that is wrong, and then nothing has been shown.
        self._in_doubt = own[decision.in_doubt] if decision.has_mixed else np.arange(len(self.names))
        return decision


class Evidence:
    """The effects are dropped once they have passed: they are known sooner than their sds, and cost more to find."""

    def __init__(
        self, target: Target, guide: GuideDraws, seed: np.random.SeedSequence, cores: int, *, suspects_tail: bool
    ) -> None:
        self._target, self._seed, self._cores, self._suspects_tail = target, seed, cores, suspects_tail
        source = target.source
        self.limits = limits_for(source)
        self._has_globals = not isinstance(source, Program) or any(block.size for block in source.sites)
        self._watched = watched = Watched(source, guide.first)
        self._globals, self._effects = _Trial(watched.global_names), _Trial(watched.effect_names)
        self.turn_to(guide)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(trial.of_guide).all() for trial in self._open)

    def turn_to(self, guide: GuideDraws) -> None:
        """Judge this guide from now on. The chains' draws still hold."""
        self._open = [self._globals] * self._has_globals + [self._effects] * bool(self._watched.effect_names)
        self._globals.turn_to(self._watched.globals(guide.first.values), map(self._watched.globals, guide.more_values))
        if self._watched.effect_names:
            self._effects.turn_to(self._watched.effects(guide.first), map(self._watched.effects, guide.more))

    def add(self, run: Run) -> None:
        if isinstance(self._target, RegressionTarget) and self._effects not in self._open:
            self._globals.add(self._watched.globals(self._target.parameters(run.points)), run)
            return
        draws = self._target.draws(run.points, seed=self._seed.spawn(1)[0], cores=self._cores)
        self._globals.add(self._watched.globals(draws.values), run)
        if self._watched.effect_names:
            self._effects.add(self._watched.effects(draws), run)

    def decide(self) -> Decision:
        """The gravest: a final failure, then one that is still open, then a pass."""
        decisions = [trial.decide(self.limits, suspects_tail=self._suspects_tail) for trial in self._open]
        ess, least_error = min(each.ess for each in decisions), max(each.least_error for each in decisions)
        if decisions[0].has_mixed and not decisions[-1].problems:
            self._open = self._open[:1]
        gravest = max(decisions, key=lambda each: (bool(each.problems), each.is_final))
        return gravest._replace(ess=ess, least_error=least_error)
