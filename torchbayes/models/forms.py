"""The two forms of a model that a guide can be fitted to. Both give the same ELBO."""

from collections.abc import Callable, Iterator

import numpy as np

from torchbayes.densities.compiled import CompiledDensity
from torchbayes.formula.design import Floats
from torchbayes.inference.elbo import BroadcastModel, DensityModel, Model, Particles
from torchbayes.inference.guide import Guide
from torchbayes.inference.guide_draws import draw_sites
from torchbayes.models.targets import RegressionTarget, Target, Values
from torchbayes.program import Draws
from torchbayes.structure.model import Structure

# Numbers that compiled code works through in the time that torch takes for one.
_COMPILED_SPEED = 32


class PyroForm:
    """The Pyro model itself, for any guide on any device."""

    reads_rows = True

    def __init__(self, target: Target, guide: Callable[[], object]) -> None:
        self.target, program = target, target.pyro
        self.model = program.model if isinstance(target, RegressionTarget) else BroadcastModel(program)
        self.particles = Particles(guide, program.plate_depth, program.cost, program.device)

    def model_of(self, batch: Structure) -> Model:
        return batch.program.equations(batch.design, self.particles.device)

    def draw(self, count: int, seed: np.random.SeedSequence) -> tuple[Draws, Floats]:
        """Fresh draws from the guide and, for as many of the first as are cheap, log p - log q."""
        ratios: list[Floats] = []

        def chunks() -> Iterator[Values]:
            for values, log_ratios in draw_sites(self.model, self.particles, self.target.pyro.latents, count):
                ratios.extend([] if log_ratios is None else [log_ratios])
                yield values

        return self.target.draws_from_sites(chunks(), count), np.concatenate(ratios)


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

    def model_of(self, batch: Structure) -> Model:
        return DensityModel(CompiledDensity(batch), self.cores)

    def draw(self, count: int, seed: np.random.SeedSequence) -> tuple[Draws, Floats]:
        points, ratios, start = np.empty((1, count, self.model.site.size)), [], 0
        for values, log_ratios in draw_sites(self.model, self.particles, [self.model.site], count):
            (some,) = values.values()
            points[0, start : (start := start + len(some))] = some
            ratios.extend([] if log_ratios is None else [log_ratios])
        return self.target.draws(points, seed=seed, cores=self.cores), np.concatenate(ratios)


Form = PyroForm | CompiledForm
