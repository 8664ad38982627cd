"""The built-in guides, set up for a regression or for any Pyro model.

Fixed particles must outnumber what a guide can bend to, or it fits them and not the posterior. So each guide is
built together with its number of particles, and is only as flexible as that number can support.
"""

from collections.abc import Hashable
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch

from torchbayes.coordinates.structure import Structure
from torchbayes.engines import Geometry
from torchbayes.errors import InputError
from torchbayes.inference.svi.ascent import affordable_particles
from torchbayes.inference.svi.corrections import Context, Corrections
from torchbayes.inference.svi.flow import Flow
from torchbayes.inference.svi.guide import Guide, Shape, Sites, StructuredSites
from torchbayes.inference.svi.low_rank import NEGLIGIBLE_NATS, LowRankMove
from torchbayes.inference.targets import RegressionTarget, Target
from torchbayes.model import PyroProgram
from torchbayes.numerics.arrays import Integers
from torchbayes.numerics.roots import triangular_root
from torchbayes.terms import ScaledTerm

GUIDES = ("auto", "meanfield", "fullrank")
_MOST_FULL_RANK = 1500
# Past this size, the automatic guide of a Pyro model correlates every coordinate with only the first few.
_MOST_LINKED, _FEW = 128, 16
# Particles for each column of the flow's links, and for each of its funnel and bend.
_PER_LINK, _PER_SHAPE = 4, 16
# Each funnel and bend gains a little from the particles' noise, and the sum of those gains distorts the rest.
_CORRECTIONS_PER_PARTICLE = 16
# For a regression: the particles, for gradients that cost up to so much.
_PARTICLES_BY_COST = {100_000: 128, 400_000: 64, np.inf: 32}
# An sd that rests on few levels has a long tail, which is learnt only from the larger number.
_FEW_LEVELS, _PARTICLES_IF_FEW_LEVELS = 20, {400_000: 128, np.inf: 32}
_MOST_ALL_SHAPING = 10
# The most coordinates of θ that the corrections follow, and the most effects for which they follow it along curves.
_MOST_FOLLOWED, _MOST_CURVED = 12, 3000
_MOST_PAIRS = 21
# Under a quadratic likelihood the correlations left out are all that makes the weights uneven, and slow to judge.
_NATS_IF_EXACT = 0.1


def build_guide(target: Target, kind: str, cores: int = 1) -> tuple[Guide, int]:
    """The guide, and the number of particles to fit it with."""
    if kind == "fullrank" and (size := target.pyro.size) > _MOST_FULL_RANK:
        raise InputError(
            f"A full-rank guide over {size:,} latent values is too large (the limit is {_MOST_FULL_RANK:,}). "
            "Use guide='auto'."
        )
    if not isinstance(target, RegressionTarget):
        guide, count = _for_pyro_model(target, kind)
    else:
        guide, count = _structured(target, cores) if kind == "auto" else _plain(target, kind)
    return guide.to(target.device), count


def _particles(program: PyroProgram, num_linked: int) -> int:
    return max(affordable_particles(program.cost), _PER_LINK * num_linked)


def _structured(target: RegressionTarget, cores: int) -> tuple[Guide, int]:
    """The flow over θ, and q(u | θ) with what it misses put back into its noise.

    Outside a joint block, levels of the smaller factors are independent in q(u | θ), but not in the posterior: their
    mean trades off against the largest factor's. They are then many, and their sd is known well enough for the Laplace
    approximation in these coordinates to supply that correlation.
    """
    structure = target.structure
    num_globals, move = structure.num_globals, None
    start = target.pilot.mode.geometry.head(num_globals)
    columns, smaller = _columns(structure), structure.smaller_effects
    is_coupled = sum(bool(each and each.stages) for each in structure.conditionals) > 1
    if smaller or is_coupled:
        laplace, negligible = target.pilot.geometry, _NATS_IF_EXACT if structure.is_exact else NEGLIGIBLE_NATS
        own = [at - num_globals for at in smaller]
        move = LowRankMove(target.pilot.density, laplace, own, cores, negligible, columns if is_coupled else ())
        start = replace(laplace.head(), dense_scale=move.global_scale)
    # With many coordinates only the scales and the intercept shape the rest. The pilot has given every pair its
    # correlation, so the later links can be done without too.
    num_shaping = min(num_globals, _FEW, structure.num_scales + 1 if num_globals > _MOST_ALL_SHAPING else _FEW)
    num_linked = num_globals if num_globals <= _FEW else max(num_shaping, _FEW // 2)
    has_few_levels = any(stage.shape[1] <= _FEW_LEVELS for stage in structure.stages)
    by_cost = _PARTICLES_IF_FEW_LEVELS if has_few_levels else _PARTICLES_BY_COST
    count = next(count for cost, count in by_cost.items() if target.cost <= cost)
    count = max(count, _PER_LINK * (num_linked + num_shaping))
    flow = Flow(start, num_linked=num_linked, num_shaping=num_shaping, order=_order(structure, start))
    shape = Shape(flow, Corrections(context_for(structure), columns) if columns else None, move)
    return Guide(shape, StructuredSites(structure, target.device)), count


def _order(structure: Structure, start: Geometry) -> Integers:
    """A coordinate can follow earlier ones along a curved ridge.

    So the family's own parameters go from the least known to the best, and a term's sd comes after its length scales.
    """
    sites, where = structure.program.sites, structure.coordinates.positions
    count = sum(block.size for block in takewhile(lambda block: block.size <= 1, sites.family_blocks))
    order = np.concatenate([np.argsort(-start.sds[:count]), np.arange(count, len(start.dense_scale))])
    for term in sites.terms:
        if isinstance(term, ScaledTerm) and (sd := term.common_sd):
            own = np.concatenate([where[block.name] for block in (*term.beside_sd, sd)])
            order[np.sort(own)] = own
    return order


def _columns(structure: Structure) -> list[tuple[Hashable, int]]:
    """For each coefficient of each stage that is not integrated out: its grouping factor, and its number of levels."""
    terms = [term for term, _ in structure.program.groups]
    return [
        (terms[structure.numbers_of(stage)[0]].group, stage.shape[1])
        for stage in structure.stages
        if stage is not structure.integrated
        for _ in range(stage.shape[0])
    ]


def context_for(structure: Structure, *, is_thorough: bool = False) -> Context:
    """The effects follow the scales along curves. A thorough context has all of θ do so, and pairs act together."""
    num_linear = min(structure.num_globals, _MOST_FOLLOWED)
    if structure.num_sampled > _MOST_CURVED:
        return Context(num_linear)
    if not is_thorough:
        return Context(num_linear, min(structure.num_scales, num_linear))
    pairs = [(first, second) for second in range(num_linear) for first in range(min(second, structure.num_scales))]
    return Context(num_linear, num_linear, pairs[:_MOST_PAIRS])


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
    return Guide(Shape(flow), Sites(target.pyro.latents, to_sites)), _particles(target.pyro, len(geometry.dense_scale))


def _for_pyro_model(target: Target, kind: str) -> tuple[Guide, int]:
    program, size = target.pyro, target.pyro.size
    num_linked = {"meanfield": 0, "fullrank": size, "auto": size if size <= _MOST_LINKED else _FEW}[kind]
    count = _particles(program, num_linked)
    num_shaping = min(size, _FEW, count // _PER_SHAPE, _CORRECTIONS_PER_PARTICLE * count // (2 * size))
    # At a mode that the search has found, the guide starts narrow enough to stay there.
    scale = np.minimum(0.1, target.geometry.sds) if target.mode else np.full(size, 0.1)
    start = Geometry(target.geometry.centre, np.zeros((0, 0)), scale).with_dense(size * (num_linked == size))
    flow = Flow(start, num_linked=num_linked, num_shaping=num_shaping if kind == "auto" else None)
    return Guide(Shape(flow), Sites(program.latents, program.constrain_batch)), count
