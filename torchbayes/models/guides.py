"""The built-in guides, set up for a regression or for any Pyro model.

Fixed particles must outnumber what a guide can bend to, or it fits them and not the posterior. So each guide is
built together with its number of particles, and is only as flexible as that number can support.
"""

import numpy as np
import torch

from torchbayes.densities import Geometry
from torchbayes.densities.mode import rescale_by_curvature
from torchbayes.densities.pilot import Approximator
from torchbayes.errors import InputError
from torchbayes.inference.flow import Flow
from torchbayes.inference.guide import Guide
from torchbayes.inference.svi import affordable_particles
from torchbayes.models.targets import RegressionTarget, Target
from torchbayes.numerics.roots import triangular_root
from torchbayes.program import PyroProgram
from torchbayes.structure.coordinates import StructuredCoordinates
from torchbayes.structure.spread import SpreadCoordinates

GUIDES = ("auto", "meanfield", "fullrank")
_MOST_FULL_RANK = 1500
# Coefficients up to which a Cholesky factor for each particle is cheap.
_MOST_SPREAD = 40
# The smaller factors are drawn jointly up to this many effects, if that costs at most so many runs of the model.
_MOST_JOINT, _JOINT_COST = 24, 12
# Past this size, the automatic guide of a Pyro model correlates every coordinate with only the first few.
_MOST_LINKED, _FEW = 128, 16
# Particles for each column of the flow's links, and for each of its funnel and bend.
_PER_LINK, _PER_SHAPE = 4, 16
# Each effect's correction gains a little from the particles' noise, and the sum of those gains distorts θ.
_CORRECTIONS_PER_PARTICLE = 16
# Steps from the normal at the effects' mode, which the pilot gives, towards the one with the best ELBO.
_REFINEMENTS = 3
# Without effects to draw, a small model can have many more particles at almost no cost in time.
_MOST_PARTICLES, _COST_OF_CHEAP = 4096, 8


def build_guide(target: Target, kind: str) -> tuple[Guide, int]:
    """The guide, and the number of particles to fit it with."""
    size = target.pyro.size
    if kind == "fullrank" and size > _MOST_FULL_RANK:
        raise InputError(
            f"A full-rank guide over {size:,} latent values is too large (the limit is {_MOST_FULL_RANK:,}). "
            "Use guide='auto'."
        )
    if not isinstance(target, RegressionTarget):
        guide, count = _for_pyro_model(target.pyro, kind)
    else:
        guide, count = _structured(target) if kind == "auto" else _plain(target, kind)
    return guide.to(target.pyro.device), count


def _particles(program: PyroProgram, num_linked: int) -> int:
    return max(affordable_particles(program.cost), _PER_LINK * num_linked)


def _structured(target: RegressionTarget) -> tuple[Guide, int]:
    """The flow over θ, and q(u | θ) with what it misses put back into its noise.

    Levels of the smaller factors are independent in q(u | θ), but not in the posterior: their mean trades off
    against the largest factor's. With few levels they are drawn jointly instead. With many, their sd is known well
    enough for the Laplace approximation in these coordinates to supply that correlation.
    The flow also learns a correction for each effect whose conditional is inexact, in as many stages as it can afford.
    """
    structure, mode, program = target.structure, target.pilot.geometry, target.pyro
    num_globals = structure.num_globals
    smaller = [stage for each in structure.conditionals if each for stage in each.stages[:-1]]
    num_smaller = sum(len(stage.shift) for stage in smaller)
    num_coupled = num_globals + num_smaller
    joint = num_smaller <= _MOST_JOINT and num_smaller * program.size <= program.cost * _JOINT_COST
    if not joint and num_coupled <= _MOST_FULL_RANK:
        mode, _ = rescale_by_curvature(target.pilot.density, mode.with_dense(num_coupled))
    centre = np.pad(mode.centre[:num_globals], (0, program.size - num_globals))
    if not structure.is_exact:
        approximator = Approximator(structure)
        for _ in range(_REFINEMENTS):
            structure = approximator.build(centre[:num_globals], structure)

    count, num_learnt = _particles(program, num_globals), num_globals
    if not structure.stages:
        count = max(count, affordable_particles(_COST_OF_CHEAP * program.cost, most=_MOST_PARTICLES))
    num_shaping = min(num_globals, _FEW, count // _PER_SHAPE)
    most_particles = affordable_particles(program.cost, most=_MOST_PARTICLES)
    for end in structure.ends:
        is_already_exact = structure.is_exact and (joint or end > structure.num_sampled)
        corrections = (end - num_globals) * (num_globals + 2 * num_shaping + 4)
        needed = 2 ** int(np.ceil(np.log2(1 + corrections / _CORRECTIONS_PER_PARTICLE)))
        if not is_already_exact and needed <= most_particles:
            count, num_learnt = max(count, needed), end
    geometry = Geometry(centre, mode.dense_scale, np.ones(program.size - len(mode.dense_scale)))
    flow = Flow(geometry, num_linked=num_globals, num_shaping=num_shaping, num_learnt=num_learnt)
    coordinates = StructuredCoordinates(structure, target.device, joint=joint)
    constrain = coordinates.constrain
    if structure.stages and 0 < len(structure.inputs[0].columns) <= _MOST_SPREAD:
        laplace = target.pilot.geometry
        constrain = SpreadCoordinates(coordinates, laplace.centre[:num_globals], laplace.dense_scale).constrain
    return Guide(flow, constrain, program.latents), count


def _plain(target: RegressionTarget, kind: str) -> tuple[Guide, int]:
    """A normal guide over the Pyro model's own sites, started from the moments of the pilot's approximation."""
    structure, size, coordinates = target.structure, target.pyro.size, target.coordinates
    noise = torch.randn(max(200, _PER_LINK * size * (kind == "fullrank")), size, dtype=torch.float64)
    sampled = slice(structure.num_sampled)
    noise[:, sampled] = torch.from_numpy(target.pilot.geometry.unwhiten(noise[:, sampled].numpy()))
    values, _ = coordinates.constrain(noise)
    effects = (values[sites.standard_site].flatten(1) for sites in target.source.sites.terms)
    points = torch.cat([noise[:, : structure.num_globals], *effects], dim=-1).numpy()
    centre = points.mean(axis=0)
    if kind == "fullrank":
        geometry = Geometry(centre, triangular_root((points - centre).T) / np.sqrt(len(points)), np.zeros(0))
    else:
        geometry = Geometry(centre, np.zeros((0, 0)), points.std(axis=0))
    flow = Flow(geometry, num_linked=len(geometry.dense_scale), num_shaping=None)
    constrain = StructuredCoordinates(structure, target.device).constrain_sites
    return Guide(flow, constrain, target.pyro.latents), _particles(target.pyro, len(geometry.dense_scale))


def _for_pyro_model(program: PyroProgram, kind: str) -> tuple[Guide, int]:
    size = program.size
    num_linked = {"meanfield": 0, "fullrank": size, "auto": size if size <= _MOST_LINKED else _FEW}[kind]
    count = _particles(program, num_linked)
    num_shaping = min(size, _FEW, count // _PER_SHAPE, _CORRECTIONS_PER_PARTICLE * count // (2 * size))
    start = Geometry(np.zeros(size), np.zeros((0, 0)), np.full(size, 0.1)).with_dense(size * (num_linked == size))
    flow = Flow(start, num_linked=num_linked, num_shaping=num_shaping if kind == "auto" else None)
    return Guide(flow, program.constrain_batch, program.latents), count
