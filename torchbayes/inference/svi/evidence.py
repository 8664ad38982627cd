"""The draws by which a guide is judged: its own, and those of the chains so far."""

from collections.abc import Iterator

import numpy as np

from torchbayes.inference.nuts.chains import Run
from torchbayes.inference.svi.decision import Decision, decide
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws, Program
from torchbayes.model.draws import DeferredEffects
from torchbayes.numerics.arrays import Floats
from torchbayes.results.agreement import Limits, limits_for

_EFFECTS_PER_TERM = 16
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

    def decide(self, limits: Limits) -> Decision:
        own = self._in_doubt
        of_chains = np.hstack([each[..., own] for each in self.of_chains])
        wanted = min(_GUIDE_DRAWS_PER_DRAW * of_chains[..., 0].size, _MOST_GUIDE_DRAWS)
        while self.of_guide.shape[1] < wanted and (batch := next(self._more, None)) is not None:
            self.of_guide = np.hstack([self.of_guide, batch])
        decision = decide(list(self.names[own]), self.of_guide[..., own], of_chains, np.hstack(self.diverging), limits)
        # Chains that have not mixed may be all that is wrong, and then nothing has been shown.
        self._in_doubt = own[decision.in_doubt] if decision.has_mixed else np.arange(len(self.names))
        return decision


class Evidence:
    """On every global parameter, and on an even spread of each term's effects until those have passed.

    The effects are known sooner than their sds, and take longer to work out.
    """

    def __init__(self, target: Target, guide: GuideDraws, seed: np.random.SeedSequence, cores: int) -> None:
        self._target, self._seed, self._cores = target, seed, cores
        source = target.source
        self.limits = limits_for(source)
        self._has_globals = not isinstance(source, Program) or any(block.size for block in source.sites)
        # No summary shows a scale such as a horseshoe's local one, and all that it does shows in the coefficients.
        scales = source.sites.scales if isinstance(source, Program) else ()
        hidden = {name for block in scales if block.is_detail for name in block.parameter_names}
        self._columns = [number for number, name in enumerate(guide.first.names) if name not in hidden]
        names, self._places = [], []
        # Effects that are still deferred come from their exact conditional, and with so many levels θ is nearly fixed.
        for number, effects in enumerate(
            () if isinstance(guide.first.effects, DeferredEffects) else guide.first.effects
        ):
            assert isinstance(target.source, Program)
            every = target.source.effect_names(number)
            chosen = np.unique(np.linspace(0, len(every) - 1, _EFFECTS_PER_TERM).astype(int))
            names += [every[each] for each in chosen]
            self._places.append(np.divmod(chosen, effects.shape[2]))
        self._globals, self._effects = _Trial([guide.first.names[each] for each in self._columns]), _Trial(names)
        self.turn_to(guide)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(trial.of_guide).all() for trial in self._open)

    def turn_to(self, guide: GuideDraws) -> None:
        """Judge this guide from now on. The chains' draws still hold."""
        self._open = [self._globals] * self._has_globals + [self._effects] * bool(self._places)
        self._globals.turn_to(self._chosen(guide.first.values), map(self._chosen, guide.more_values))
        if self._places:
            self._effects.turn_to(self._watched(guide.first), map(self._watched, guide.more))

    def add(self, run: Run) -> None:
        if isinstance(self._target, RegressionTarget) and self._effects not in self._open:
            self._globals.add(self._chosen(self._target.parameters(run.points)), run)
            return
        draws = self._target.draws(run.points, seed=self._seed.spawn(1)[0], cores=self._cores)
        self._globals.add(self._chosen(draws.values), run)
        if self._places:
            self._effects.add(self._watched(draws), run)

    def decide(self) -> Decision:
        """The gravest: a final failure, then one that is still open, then a pass."""
        decisions = [trial.decide(self.limits) for trial in self._open]
        ess, least_error = min(each.ess for each in decisions), max(each.least_error for each in decisions)
        if decisions[0].has_mixed and not decisions[-1].problems:
            self._open = self._open[:1]
        gravest = max(decisions, key=lambda each: (bool(each.problems), each.is_final))
        return gravest._replace(ess=ess, least_error=least_error)

    def _chosen(self, values: Floats) -> Floats:
        return values[..., self._columns]

    def _watched(self, draws: Draws) -> Floats:
        pairs = zip(draws.effects, self._places, strict=True)
        return np.concatenate([each[:, :, levels, coefficients] for each, (coefficients, levels) in pairs], axis=-1)
