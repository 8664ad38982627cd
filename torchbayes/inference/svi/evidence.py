"""The draws by which a guide is judged: its own, and those of the chains so far."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchbayes.inference.svi.decision import Decision, decide
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.svi.watched import Watched
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Program
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits, limits_for

# The guide's draws cost far less than the chains', so they are kept the more numerous, up to a point.
_GUIDE_DRAWS_PER_DRAW, _MOST_GUIDE_DRAWS = 1.25, 40_000


class Round(NamedTuple):
    """Some more of the chains. Points are those of the target's density, as (chain, draw, coordinate)."""

    points: Floats
    diverging: NDArray[np.bool_]
    partners: Floats | None = None  # For each point, a draw of the guide that is made to lie near it.


class _Trial:
    """For some of the parameters. Draws are (chain, draw, parameter)."""

    def __init__(self, names: list[str], of_guide: Floats | None, more: Iterator[Floats]) -> None:
        """With no draws of the guide, those of the chains will come with partners."""
        self.names, self._in_doubt = np.array(names, dtype=object), np.arange(len(names))
        self._are_paired, self._more = of_guide is None, more
        self._of_guide = [] if of_guide is None else [of_guide]
        self._of_chains: list[Floats] = []

    def add(self, draws: Floats, *partners: Floats) -> None:
        self._of_chains.append(draws)
        self._of_guide += partners

    def decide(self, diverging: NDArray[np.bool_], limits: Limits, *, suspects_tail: bool) -> Decision:
        own = self._in_doubt
        of_chains = np.hstack([each[..., own] for each in self._of_chains])
        wanted = min(_GUIDE_DRAWS_PER_DRAW * of_chains[..., 0].size, _MOST_GUIDE_DRAWS)
        while sum(each.shape[1] for each in self._of_guide) < wanted and (batch := next(self._more, None)) is not None:
            self._of_guide.append(batch)
        of_guide, names = np.hstack([each[..., own] for each in self._of_guide]), list(self.names[own])
        decision = decide(
            names, of_guide, of_chains, diverging, limits, are_paired=self._are_paired, suspects_tail=suspects_tail
        )
        # Chains that have not mixed may be all that is wrong, and then nothing has been shown.
        self._in_doubt = own[decision.in_doubt] if decision.has_mixed else np.arange(len(self.names))
        return decision


class Evidence:
    """The effects are dropped once they have passed: they are known sooner than their sds, and cost more to find."""

    def __init__(self, target: Target, guide: GuideDraws | None, seed: np.random.SeedSequence, cores: int) -> None:
        """`guide` is None where each round will have partners."""
        self._target, self._seed, self._cores, source = target, seed, cores, target.source
        self.limits = limits_for(source)
        example = guide.first if guide else target.draws(target.geometry.centre[None, None].copy(), seed=seed, cores=1)
        self._watched = watched = Watched(source, example)
        more = map(watched.globals, guide.more_values if guide else ())
        self._globals = _Trial(watched.global_names, watched.globals(example.values) if guide else None, more)
        self._effects = _Trial(watched.effect_names, watched.effects(example) if guide else None, iter(()))
        has_globals = not isinstance(source, Program) or any(block.size for block in source.sites)
        self._open = [self._globals] * has_globals + [self._effects] * bool(watched.effect_names)
        self._diverging: list[NDArray[np.bool_]] = []

    def add(self, latest: Round) -> None:
        target, watched, shape = self._target, self._watched, latest.diverging.shape
        # As one chain, which is far quicker to work through than many short ones.
        sets = [each.reshape(1, -1, each.shape[-1]) for each in (latest.points, latest.partners) if each is not None]
        self._diverging.append(latest.diverging)
        if isinstance(target, RegressionTarget) and self._effects not in self._open:
            values = [target.parameters(each) for each in sets]
        else:
            # With one seed, the effects that are drawn from their exact conditional are paired too.
            (seed,) = self._seed.spawn(1)
            draws = [target.draws(each, seed=seed, cores=self._cores) for each in sets]
            values = [each.values for each in draws]
            self._effects.add(*(watched.effects(each).reshape(*shape, len(watched.effect_names)) for each in draws))
        self._globals.add(*(watched.globals(each).reshape(*shape, len(watched.global_names)) for each in values))

    def decide(self, *, suspects_tail: bool) -> Decision:
        """The gravest: a final failure, then one that is still open, then a pass."""
        diverging = np.hstack(self._diverging)
        decisions = [trial.decide(diverging, self.limits, suspects_tail=suspects_tail) for trial in self._open]
        ess, least_error = min(each.ess for each in decisions), max(each.least_error for each in decisions)
        if decisions[0].has_mixed and not decisions[-1].problems:
            self._open = self._open[:1]
        gravest = max(decisions, key=lambda each: (bool(each.problems), each.is_final))
        return gravest._replace(ess=ess, least_error=least_error)
