"""The two forms of a model that a guide can be fitted to. Both give the same ELBO."""

from collections.abc import Callable
from itertools import chain, repeat

import numpy as np

from torchbayes.coordinates.structure import Structure
from torchbayes.engines import NativeDensity
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.elbo import BroadcastModel, Particles, PyroFunction
from torchbayes.inference.svi.guide import Guide, Shape, Sites
from torchbayes.inference.svi.guide_draws import GuideDraws, PointDraws, draw_sites
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.model.draws import DeferredEffects

# However few draws are asked for, the guide is judged on batches of this many.
_BATCH = 1000
# Where it gets only one batch, that is this large, unless it would have more than so many numbers.
_ONLY_BATCH, _MOST_NUMBERS = 4000, 40_000_000
_WORTH_DEFERRING = 50  # Sampled effects.


class PyroForm:
    """The Pyro model itself, for any guide on any device."""

    def __init__(self, target: Target, guide: Callable[[], object]) -> None:
        self.target, program = target, target.pyro
        self.model = program.model if isinstance(target, RegressionTarget) else BroadcastModel(program)
        if isinstance(guide, Guide):
            guide.sites = Sites(program.latents, guide.sites.constrain)  # Now, and not in the middle of a step.
        self.particles = Particles(guide, program.plate_depth, program.cost, program.device)
        self.reads_rows = True

    def model_of(self, batch: Structure) -> PyroFunction:
        return batch.program.equations(batch.design, self.particles.device)

    def draw(self, num_draws: int, rng: np.random.Generator) -> tuple[Draws, Callable[[], GuideDraws]]:
        """Draws for the fit, and the way to draws to judge the guide by."""
        program = self.target.pyro
        total = max(num_draws, _ONLY_BATCH if program.size * _ONLY_BATCH <= _MOST_NUMBERS else _BATCH)
        judged = self.target.draws_from_sites(draw_sites(self.particles, program.latents, total, rng), total)
        return judged.first(num_draws), lambda: GuideDraws.of(judged)


class CompiledForm:
    """The compiled density, for one of our guides whose points are that density's.

    It needs no tensor of particles by rows, and leaves out the effects that are integrated out: the guide draws
    those from their exact conditional, so they add nothing to the ELBO.
    """

    def __init__(self, target: Target, shape: Shape, cores: int) -> None:
        density = target.pilot.density if isinstance(target, RegressionTarget) else target.density
        assert isinstance(density, NativeDensity)
        self.target, self.cores, self.model = target, cores, density
        self.reads_rows = isinstance(target, RegressionTarget) and not target.structure.is_exact
        self.particles = CompiledParticles(shape, density.size, target.cost, cores)

    def model_of(self, batch: Structure) -> NativeDensity:
        return CompiledDensity(batch)

    def draw(self, num_draws: int, rng: np.random.Generator) -> tuple[Draws, Callable[[], GuideDraws]]:
        """Draws for the fit, and the way to as many more as it takes to judge it. Many effects are drawn when read."""
        shape, size = self.particles.shape, self.particles.size
        defers = num_draws > _BATCH and size - shape.flow.size >= _WORTH_DEFERRING
        kept = self._batch(num_draws, rng, defers=defers)

        def to_judge() -> GuideDraws:
            first = self._batch(_BATCH, rng, defers=False) if defers or num_draws < _BATCH else kept
            values = (self._batch(_BATCH, rng, defers=True).values for _ in repeat(None))
            return GuideDraws(first, values if first is kept else chain([kept.values], values))

        return kept, to_judge

    def _batch(self, count: int, rng: np.random.Generator, *, defers: bool) -> Draws:
        target, cores = self.target, self.cores
        points, seed = PointDraws(self.particles.shape, self.particles.size, count, rng), int(rng.integers(2**62))

        def complete() -> Draws:
            return target.draws(points.whole(cores)[None], seed=np.random.SeedSequence(seed), cores=cores)

        if not (defers and isinstance(target, RegressionTarget) and target.structure.stages):
            return complete()
        effects = DeferredEffects(lambda: tuple(complete().effects), len(target.source.groups))
        return Draws(target.source.parameter_names, target.parameters(points.first[None]), effects)


Form = PyroForm | CompiledForm
