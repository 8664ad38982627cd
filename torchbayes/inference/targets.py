"""A model made ready for inference: its density, where to start, and the way from points back to parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from torchbayes.coordinates.maps import StructuredCoordinates
from torchbayes.coordinates.merging import merge_rows
from torchbayes.engines import Density, Geometry
from torchbayes.engines.graph.density import GraphDensity
from torchbayes.engines.graph.schedule import Untraceable
from torchbayes.engines.torch.traced import TorchDensity
from torchbayes.errors import InputError, check_choice, warn
from torchbayes.formula.design import Design
from torchbayes.inference.modes.laplace import Mode
from torchbayes.inference.modes.search import search_anywhere
from torchbayes.inference.pilot.joining import LARGEST_BUDGET, join, joined_if_needed, stacked_if_possible
from torchbayes.inference.pilot.pilot import Pilot
from torchbayes.inference.pilot.search import run_pilots
from torchbayes.model import Draws, Program, PyroProgram
from torchbayes.model.draws import WORTH_DEFERRING, DeferredEffects
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.threads import serial_torch
from torchbayes.results.summary import chunks

Values = dict[str, Tensor]
# A dense metric costs the square of this in every step.
_MOST_DENSE = 128
# In the units of `Target.cost`: the sampler's own work in a step, and a traced graph's work for each unit.
_COST_OF_A_STEP, _WORK_PER_NUMBER = 1000, 8
_WORK_PER_SITE_NUMBER = 128  # The same for `PyroProgram.cost`.


class Target(ABC):
    source: Program | PyroProgram
    engine: str
    device: torch.device
    pyro: PyroProgram  # On the chosen device.
    density: Density
    geometry: Geometry
    default_warmup: int
    shortest_warmup: int  # That will do for a short chain.
    accept_rates: tuple[float, ...]  # The default target acceptance rate, and those to try if it diverges.
    cost: int  # Roughly the numbers that one gradient works through.
    mode: Mode | None  # The one that `geometry` describes, if any.
    has_every_mode = True  # As far as the search could tell.
    _scratch = 0  # Numbers in the tensors that the coordinates need for one point, beside the point's own.

    @abstractmethod
    def at_modes(self, batch_size: int) -> list["Target"]:
        """One target for each mode that may matter, the main one first. Densities will be asked in such batches."""

    def in_other_coordinates(self) -> "Target | None":
        """The same posterior in coordinates that cost more and are harder to defeat, if there are any."""
        return None

    @abstractmethod
    def draws(self, points: Floats, *, seed: np.random.SeedSequence, cores: int) -> Draws:
        """From the density's coordinates, (chain, draw, coordinate), which may be overwritten."""

    @abstractmethod
    def draws_from_sites(self, chunks: Iterable[Values], count: int) -> Draws:
        """From `count` draws of the Pyro model's latent variables, as one chain."""

    def points(self, draws: Draws) -> Floats:
        """The inverse of `draws`."""
        per_draw = sum(each[:, 0].size for each in (draws.values, *draws.effects)) + len(draws.values) * self._scratch
        return np.concatenate([self._points(draws, some) for some in chunks(draws.values.shape[1], per_draw)], axis=1)

    @abstractmethod
    def _points(self, draws: Draws, chosen: slice) -> Floats:
        """For some draws of each chain."""

    @abstractmethod
    def with_values(self, point: Floats, given: Mapping[str, object]) -> Floats:
        """The point, with some sites moved to the given values."""


class RegressionTarget(Target):
    # The pilot has already found the mode and the curvature.
    default_warmup, shortest_warmup = 200, 20
    accept_rates = (0.8, 0.95, 0.99, 0.999)
    _staged: Pilot | None = None  # Before any joint block was made.

    def __init__(
        self,
        program: Program,
        engine: str,
        device: torch.device,
        pilots: Sequence[Pilot] | None = None,
        *,
        cores: int = 1,
    ) -> None:
        """It is at the first of the `pilots`, which by default are those of the modes that may matter."""
        self.source: Program = program
        self.engine, self.device = engine, device
        if pilots is None:
            staged = stacked_if_possible(run_pilots(program, cores))
            pilots, self._staged = joined_if_needed(staged), staged[0]
        pilot, *self._rivals = pilots
        self.pilot, self.mode = pilot, pilot.mode
        structure = self.structure = pilot.structure
        most_dense = min(_MOST_DENSE, structure.num_sampled)
        ends = (structure.num_globals, *structure.ends)
        num_dense = max((end for end in ends if end <= most_dense), default=structure.num_dense)
        self.geometry = pilot.mode.geometry.with_dense(num_dense)
        self.cost, self.density = structure.cost, pilot.density
        self._scratch = sum(block.gram.size for block in structure.blocks)
        if engine == "torch":
            coordinates = self.coordinates.to(device)
            self.density = TorchDensity(self.pyro, coordinates.constrain_sampled, structure.num_sampled)

    def at_modes(self, batch_size: int) -> list[Target]:
        return [self, *(RegressionTarget(self.source, self.engine, self.device, [each]) for each in self._rivals)]

    def in_other_coordinates(self) -> "RegressionTarget | None":
        joined = join(self._staged, LARGEST_BUDGET) if self._staged and not self._rivals else None
        if joined is None or joined.structure.cost == self.cost:
            return None
        return RegressionTarget(self.source, self.engine, self.device, [joined])

    @cached_property
    def pyro(self) -> PyroProgram:  # type: ignore[override]
        return _pyro_program(self.source, self.structure.design, self.device)

    @cached_property
    def coordinates(self) -> StructuredCoordinates:
        """On the CPU."""
        return StructuredCoordinates(self.structure)

    def parameters(self, points: Floats) -> Floats:
        """`Draws.values`, for which θ is enough."""
        if self.structure.blocks:
            head = points[..., : self.structure.num_globals]
            pieces = (head[:, some] for some in chunks(head.shape[1], len(head) * self.density.size))
            padding = ((0, 0), (0, 0), (0, self.density.size - head.shape[-1]))
            unjoined = (self.pilot.density.unjoin(np.pad(each, padding)) for each in pieces)
            points = np.concatenate([each[..., : head.shape[-1]].copy() for each in unjoined], axis=1)
        return self.unjoined_parameters(points)

    def unjoined_parameters(self, unjoined: Floats) -> Floats:
        values, _ = self.coordinates.globals.constrain(torch.from_numpy(unjoined[..., : self.structure.num_globals]))
        return self.source.parameters(values)

    def draws(self, points: Floats, *, seed: np.random.SeedSequence, cores: int) -> Draws:
        if self.structure.blocks:
            for chain in points:
                chain[:] = self.pilot.density.unjoin(chain, cores)
        return self.unjoined_draws(points, seed=seed, cores=cores)

    def unjoined_draws(self, points: Floats, *, seed: np.random.SeedSequence, cores: int) -> Draws:
        density, stages, parameters = self.pilot.density, self.structure.stages, self.unjoined_parameters(points)

        def effects() -> tuple[Floats, ...]:
            return density.effects(points, seed=copy(seed), cores=cores)

        # Effects that NUTS never sampled need no check, so a fit that is only summarised need not hold them at all.
        can_wait = stages == [self.structure.integrated] and len(stages[0].shift) >= WORTH_DEFERRING
        drawn = DeferredEffects(effects, len(self.source.groups)) if can_wait else effects()
        return Draws(self.source.parameter_names, parameters, drawn)

    def draws_from_sites(self, chunks: Iterable[Values], count: int) -> Draws:
        return self.source.draws_from_sites(chunks, count)

    def _points(self, draws: Draws, chosen: slice) -> Floats:
        return self.coordinates.unconstrain(self.source.sites_of_draws(draws, chosen))[..., : self.density.size].numpy()

    def with_values(self, point: Floats, given: Mapping[str, object]) -> Floats:
        coordinates, count = self.coordinates.globals, self.structure.num_globals
        unjoined = torch.tensor(self.pilot.density.unjoin(point))
        unjoined[:count] = torch.from_numpy(
            coordinates.unconstrain(_override(coordinates.constrain(unjoined.clone())[0], given))
        )
        return self.coordinates.join(unjoined).numpy()


class PyroTarget(Target):
    default_warmup, shortest_warmup = 400, 80
    accept_rates = (0.9, 0.99)
    mode: Mode | None = None

    def __init__(self, program: PyroProgram, engine: str = "auto") -> None:
        program.check_observations()
        self.source = self.pyro = program
        self.device = program.device
        # No pilot: the mode of an arbitrary model can lie at the tip of a funnel, far from its mass.
        unit = Geometry(np.zeros(program.size), np.zeros((0, 0)), np.ones(program.size))
        self.geometry = unit.with_dense(program.size if program.size <= _MOST_DENSE else 0)
        _check_engine_suits(engine, program.device)
        if engine != "torch" and program.device.type == "cpu":
            try:
                self.density = graph = GraphDensity(program.log_density, program.size)
            except Untraceable as cause:
                problem = f"The model cannot run as compiled code, because {cause}."
                if engine == "compiled":
                    raise InputError(f"{problem} Use engine='torch'.") from None
                self._use_torch(problem)
            else:
                self.engine, self.cost = "compiled", _COST_OF_A_STEP + graph.work // _WORK_PER_NUMBER
                # A guide has as many particles as this affords, and a factorisation can cost far more than its site.
                program.cost = max(program.cost, graph.work // _WORK_PER_SITE_NUMBER)
        else:
            self._use_torch()

    def _use_torch(self, problem: str = "") -> None:
        program = self.pyro
        self.engine, self.density = "torch", TorchDensity(program, None, program.size)
        # Even a tiny model pays for some hundred torch operations.
        program.cost = program.footprint
        self.cost = 20_000 + 20 * program.cost
        if not program.can_batch:
            # A run of the model through Pyro's handlers takes as long as arithmetic on this many numbers.
            program.cost, self.cost = max(program.cost, 100_000), max(self.cost, 1_000_000)
            cause = "" if problem else f" Torch said: {program.batched.obstacle}."
            warn(
                f"{problem or 'The model is run by torch.'} It cannot be batched{' either' * bool(problem)}, so it "
                f"runs one chain or particle at a time, which is much slower.{cause} In place of a branch on a latent "
                "variable, use `torch.where`."
            )
        elif problem:
            warn(f"{problem} It runs on the torch engine, which is slower.")

    def at_modes(self, batch_size: int) -> list[Target]:
        # On the torch engine, the first call settles the size of batch that is traced.
        self.density(np.zeros((batch_size if self.engine == "torch" else 1, self.density.size)))
        modes, self.has_every_mode = search_anywhere(self.density, self._starts())
        return [self._at(mode) for mode in modes] or [self]

    def _at(self, mode: Mode) -> "PyroTarget":
        target, laplace = copy(self), mode.geometry
        target.mode, target.geometry = mode, laplace
        if len(laplace.dense_scale) > _MOST_DENSE:
            target.geometry = Geometry(laplace.centre, np.zeros((0, 0)), laplace.sds)
        return target

    def _starts(self) -> Iterator[Floats]:
        """By turns, a draw from the prior and a point around the origin: near it, as in Stan, or far out."""
        program, rng = self.pyro, np.random.default_rng(0)
        for reach in cycle((2, 2, 20, 2, 200)):
            yield rng.uniform(-reach, reach, program.size)
            # An improper prior has no draws, and an extreme draw can break the model's own arithmetic.
            with suppress(NotImplementedError, RuntimeError, ValueError):
                with isolated_pyro(seed=int(rng.integers(2**31)), device=program.device), torch.no_grad():
                    point = program.point_from_prior()
                yield point.numpy(force=True)

    def draws(self, points: Floats, *, seed: np.random.SeedSequence, cores: int) -> Draws:
        if isinstance(self.density, GraphDensity) and self.density.has_quantities and self.source is self.pyro:
            parameters = self.density.quantities(points.reshape(-1, self.pyro.size))
            return Draws(self.pyro.parameter_names, parameters.reshape(*points.shape[:2], -1))
        flat = torch.from_numpy(points.reshape(-1, self.pyro.size)).to(self.pyro.device)
        with isolated_pyro(), torch.no_grad():
            chunks = [self.pyro.constrain_batch(some)[0] for some in flat.split(self.pyro.batch_size)]
        draws = self.draws_from_sites(chunks, len(flat))
        values, *effects = (each.reshape(*points.shape[:2], *each.shape[2:]) for each in (draws.values, *draws.effects))
        return Draws(draws.names, values, tuple(effects))

    def draws_from_sites(self, chunks: Iterable[Values], count: int) -> Draws:
        return Draws(self.pyro.parameter_names, np.concatenate([self.pyro.parameters(each) for each in chunks])[None])

    def _points(self, draws: Draws, chosen: slice) -> Floats:
        parameters = draws.values[:, chosen]
        values = self.pyro.site_values(parameters.reshape(-1, parameters.shape[-1]))
        return self.pyro.map(self.pyro.unconstrain, values).reshape(*parameters.shape[:2], -1)

    def with_values(self, point: Floats, given: Mapping[str, object]) -> Floats:
        with isolated_pyro():
            values = _override(self.pyro.constrain(torch.tensor(point, device=self.pyro.device))[0], given)
            return self.pyro.unconstrain(values).numpy(force=True)


class PlainRegressionTarget(PyroTarget):
    """A regression that the pilot fit cannot serve, as with a term that is not linear. It is fitted as a Pyro model."""

    def __init__(self, program: Program, engine: str, device: torch.device) -> None:
        super().__init__(_pyro_program(program, merge_rows(program), device), engine)
        self.source: Program = program

    def draws_from_sites(self, chunks: Iterable[Values], count: int) -> Draws:
        return self.source.draws_from_sites(chunks, count)

    def _points(self, draws: Draws, chosen: slice) -> Floats:
        values = self.source.sites_of_draws(draws, chosen)
        flat = {name: value.flatten(0, 1).to(self.pyro.device) for name, value in values.items()}
        return self.pyro.map(self.pyro.unconstrain, flat).reshape(len(draws.values), -1, self.pyro.size)


@serial_torch()
def regression_target(program: Program, engine: str, device: torch.device, cores: int = 1) -> Target:
    """By the quickest way that every term has declared safe."""
    _check_engine_suits(engine, device)
    # The pilot fit needs some θ beside the group effects.
    if program.sites.is_linear and any(block.size for block in program.sites):
        # A likelihood that cannot be recorded is left to the Pyro model, which then says why.
        with suppress(Untraceable):
            return RegressionTarget(
                program, "torch" if engine == "torch" or device.type != "cpu" else "compiled", device, cores=cores
            )
    return PlainRegressionTarget(program, engine, device)


def _check_engine_suits(engine: str, device: torch.device) -> None:
    if engine == "compiled" and device.type != "cpu":
        raise InputError("The compiled engine runs only on the CPU. Use engine='torch', or device='cpu'.")


def _pyro_program(program: Program, design: Design, device: torch.device) -> PyroProgram:
    result = PyroProgram(program.equations(design, device), device)
    # Most families find a tail probability by a quadrature with this many nodes.
    result.cost += 64 * sum(
        int(np.count_nonzero(each.censoring)) for each in design.responses if each.censoring is not None
    )
    return result


def _override(values: Values, given: Mapping[str, object]) -> Values:
    for name, value in given.items():
        check_choice("name in init", name, values)
        try:
            values[name] = torch.as_tensor(value, dtype=torch.float64).to(values[name]).expand(values[name].shape)
        except (RuntimeError, TypeError, ValueError):
            shape = tuple(values[name].shape)
            raise InputError(f"init[{name!r}] must be a number or an array of shape {shape}, not {value!r}.") from None
    return values
