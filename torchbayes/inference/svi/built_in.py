"""The built-in guides, set up for a regression or for any Pyro model.

Fixed particles must outnumber what a guide can bend to, or it fits them and not the posterior. So each guide is
built together with its number of particles, and is only as flexible as that number can support.
"""

import numpy as np
import torch

from torchbayes.coordinates.structure import Structure
from torchbayes.engines import Geometry
from torchbayes.errors import InputError
from torchbayes.inference.svi.ascent import affordable_particles
from torchbayes.inference.svi.corrections import Corrections
from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.guide import Guide, Move
from torchbayes.inference.svi.low_rank import LowRankMove
from torchbayes.inference.svi.spread import SpreadMove
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import PyroProgram
from torchbayes.numerics.roots import triangular_root

GUIDES = ("auto", "meanfield", "fullrank")
_MOST_FULL_RANK = 1500
# Coefficients up to which a Cholesky factor for each particle is cheap.
_MOST_SPREAD = 40
# Past this size, the automatic guide of a Pyro model correlates every coordinate with only the first few.
_MOST_LINKED, _FEW = 128, 16
# Particles for each column of the flow's links, and for each of its funnel and bend.
_PER_LINK, _PER_SHAPE = 4, 16
# Each effect's correction gains a little from the particles' noise, and the sum of those gains distorts θ.
_CORRECTIONS_PER_PARTICLE = 16
# A quarter of the particles have their own noise for the effects, and it reaches θ wherever q(u | θ) is inexact.
_FEWEST_FOR_INEXACT = 32
# Without effects to draw, a small model can have many more particles at almost no cost in time.
_MOST_PARTICLES, _COST_OF_CHEAP = 4096, 8


def build_guide(target: Target, kind: str, cores: int = 1) -> tuple[Guide, int]:
    """The guide, and the number of particles to fit it with."""
    size = target.pyro.size
    if kind == "fullrank" and size > _MOST_FULL_RANK:
        raise InputError(
            f"A full-rank guide over {size:,} latent values is too large (the limit is {_MOST_FULL_RANK:,}). "
            "Use guide='auto'."
        )
    if not isinstance(target, RegressionTarget):
        guide, count = _for_pyro_model(target, kind)
    else:
        guide, count = _structured(target, cores) if kind == "auto" else _plain(target, kind)
    return guide.to(target.pyro.device), count


def _particles(program: PyroProgram, num_linked: int) -> int:
    return max(affordable_particles(program.cost), _PER_LINK * num_linked)


def _structured(target: RegressionTarget, cores: int) -> tuple[Guide, int]:
    """The flow over θ, and q(u | θ) with what it misses put back into its noise.

    Outside a joint block, levels of the smaller factors are independent in q(u | θ), but not in the posterior: their
    mean trades off against the largest factor's. They are then many, and their sd is known well enough for the Laplace
    approximation in these coordinates to supply that correlation.
    """
    structure, laplace, program = target.structure, target.pilot.geometry, target.pyro
    num_globals = structure.num_globals
    centre = laplace.centre[:num_globals]
    coordinates = target.coordinates.to(target.device)

    smaller = structure.smaller_effects
    moves: list[Move] = []
    reach, dense_scale = smaller[-1] + 1 if smaller else num_globals, laplace.dense_scale
    if structure.stages and not structure.blocks and 0 < len(structure.inputs[0].origin) <= _MOST_SPREAD:
        moves.append(SpreadMove(coordinates, centre, dense_scale))
    if smaller:
        moves.append(low_rank := LowRankMove(target.pilot.density, laplace, reach, coordinates.zero, cores))
        dense_scale = low_rank.global_scale

    count, num_shaping, num_learnt = _flexibility(structure, program)
    size = max(reach, num_learnt)
    geometry = Geometry(np.pad(centre, (0, size - num_globals)), dense_scale, np.ones(size - len(dense_scale)))
    flow = Flow(geometry, num_linked=num_globals, num_shaping=num_shaping, num_learnt=num_learnt)
    unlearnt = [stage.shape for stage, end in zip(structure.stages, structure.ends, strict=True) if end > num_learnt]
    corrections = Corrections(num_learnt, unlearnt) if unlearnt and not structure.integrated else None
    return Guide(flow, coordinates.constrain, program.latents, moves, corrections), count


def _flexibility(structure: Structure, program: PyroProgram) -> tuple[int, int, int]:
    """The number of particles, of coordinates that shape the later ones, and of coordinates that the flow learns.

    Beside θ it learns a correction for each effect whose conditional is inexact, in as many stages as it can afford.
    """
    num_globals = structure.num_globals
    count, num_learnt = _particles(program, num_globals), num_globals
    if not structure.stages:
        count = max(count, affordable_particles(_COST_OF_CHEAP * program.cost, most=_MOST_PARTICLES))
    if not structure.is_exact or (structure.stages and not structure.integrated):
        count = max(count, _FEWEST_FOR_INEXACT)
    num_shaping = min(num_globals, _FEW, count // _PER_SHAPE)
    most_particles = affordable_particles(program.cost, most=_MOST_PARTICLES)
    for end in structure.ends:
        is_already_exact = structure.integrated is not None and (
            not structure.smaller_effects or end > structure.num_sampled
        )
        corrections = (end - num_globals) * (num_globals + 2 * num_shaping + 4)
        needed = 2 ** int(np.ceil(np.log2(1 + corrections / _CORRECTIONS_PER_PARTICLE)))
        if not is_already_exact and needed <= most_particles:
            count, num_learnt = max(count, needed), end
    return count, num_shaping, num_learnt


def _plain(target: RegressionTarget, kind: str) -> tuple[Guide, int]:
    """A normal guide over the Pyro model's own sites, started from the moments of the pilot's approximation."""
    structure, size, coordinates = target.structure, target.pyro.size, target.coordinates
    noise = torch.randn(max(200, _PER_LINK * size * (kind == "fullrank")), size, dtype=torch.float64)
    sampled = slice(structure.num_sampled)
    noise[:, sampled] = torch.from_numpy(target.pilot.geometry.unwhiten(noise[:, sampled].numpy()))
    values, _ = coordinates.constrain(noise)
    effects = (values[sites.standard_site].flatten(1) for sites in target.source.sites.groups)
    points = torch.cat([torch.from_numpy(coordinates.globals.unconstrain(values)), *effects], dim=-1).numpy()
    centre = points.mean(axis=0)
    if kind == "fullrank":
        geometry = Geometry(centre, triangular_root((points - centre).T) / np.sqrt(len(points)), np.zeros(0))
    else:
        geometry = Geometry(centre, np.zeros((0, 0)), points.std(axis=0))
    flow = Flow(geometry, num_linked=len(geometry.dense_scale), num_shaping=None)
    to_sites = coordinates.to(target.device).constrain_sites
    return Guide(flow, to_sites, target.pyro.latents), _particles(target.pyro, len(geometry.dense_scale))


def _for_pyro_model(target: Target, kind: str) -> tuple[Guide, int]:
    program, size = target.pyro, target.pyro.size
    num_linked = {"meanfield": 0, "fullrank": size, "auto": size if size <= _MOST_LINKED else _FEW}[kind]
    count = _particles(program, num_linked)
    num_shaping = min(size, _FEW, count // _PER_SHAPE, _CORRECTIONS_PER_PARTICLE * count // (2 * size))
    # At a mode that the search has found, the guide starts narrow enough to stay there.
    scale = np.minimum(0.1, target.geometry.sds) if target.mode else np.full(size, 0.1)
    start = Geometry(target.geometry.centre, np.zeros((0, 0)), scale).with_dense(size * (num_linked == size))
    flow = Flow(start, num_linked=num_linked, num_shaping=num_shaping if kind == "auto" else None)
    return Guide(flow, program.constrain_batch, program.latents), count
