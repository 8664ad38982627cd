"""The two forms of a model that a guide can be fitted to. Both give the same ELBO."""

from collections.abc import Callable

import numpy as np

from torchbayes.coordinates.structure import Structure
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.svi.elbo import BroadcastModel, DensityModel, Particles, PyroFunction
from torchbayes.inference.svi.guide import Guide
from torchbayes.inference.svi.guide_draws import PointDraws, draw_sites
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import Draws
from torchbayes.model.draws import WORTH_DEFERRING, DeferredEffects

# Numbers that compiled code works through in the time that torch takes for one.
_COMPILED_SPEED = 32
# However few draws are asked for, the guide is judged on this many.
JUDGED_DRAWS = 1000


class PyroForm:
    """The Pyro model itself, for any guide on any device."""

    reads_rows = True

    def __init__(self, target: Target, guide: Callable[[], object]) -> None:
        self.target, program = target, target.pyro
        self.model = program.model if isinstance(target, RegressionTarget) else BroadcastModel(program)
        self.particles = Particles(guide, program.plate_depth, program.cost, program.device)

    def model_of(self, batch: Structure) -> PyroFunction:
        return batch.program.equations(batch.design, self.particles.device)

    def draw(self, count: int, seed: np.random.SeedSequence) -> tuple[Draws, Draws]:
        """Draws for the fit, and draws to judge the guide by."""
        total = max(count, JUDGED_DRAWS)
        judged = self.target.draws_from_sites(draw_sites(self.particles, self.target.pyro.latents, total), total)
        return judged.first(count), judged


class CompiledForm:
    """The compiled density, for a guide over a regression's standardised coordinates.

    It needs no tensor of particles by rows, and leaves out the effects that are integrated out: the guide draws
    those from their exact conditional, so they add nothing to the ELBO.
    """

    def __init__(self, target: RegressionTarget, guide: Guide, cores: int) -> None:
        self.target, self.cores, self.reads_rows = target, cores, not target.structure.is_exact
        self.model = DensityModel(target.pilot.density, cores)
        cost = target.structure.num_sampled + target.cost // _COMPILED_SPEED
        self.particles = Particles(self.model.guide_like(guide), 0, cost, target.device)

    def model_of(self, batch: Structure) -> PyroFunction:
        return DensityModel(CompiledDensity(batch), self.cores)

    def draw(self, count: int, seed: np.random.SeedSequence) -> tuple[Draws, Draws]:
        """Draws for the fit, and draws to judge the guide by. Where the effects are many, the fit's are deferred."""
        target, cores, (for_judged, for_kept) = self.target, self.cores, seed.spawn(2)

        def complete(points: PointDraws, own_seed: np.random.SeedSequence) -> Draws:
            return target.draws(points.whole(cores)[None], seed=own_seed, cores=cores)

        if count <= JUDGED_DRAWS or target.density.size < WORTH_DEFERRING:
            judged = complete(PointDraws(self.particles, max(count, JUDGED_DRAWS)), for_judged)
            return judged.first(count), judged
        kept = PointDraws(self.particles, count)
        effects = DeferredEffects(lambda: tuple(complete(kept, for_kept).effects), len(target.structure.stages))
        draws = Draws(target.source.parameter_names, target.parameters(kept.linked()[None]), effects)
        return draws, complete(PointDraws(self.particles, JUDGED_DRAWS), for_judged)


Form = PyroForm | CompiledForm
