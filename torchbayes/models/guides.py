"""The built-in guides, set up for a regression or for any Pyro model."""

import numpy as np
import torch
from torch import Tensor

from torchbayes.densities import Geometry
from torchbayes.densities.pilot import Approximator
from torchbayes.errors import InputError
from torchbayes.inference.flow import Flow
from torchbayes.inference.guide import Guide
from torchbayes.models.targets import RegressionTarget, Target
from torchbayes.program import PyroProgram
from torchbayes.structure.coordinates import StructuredCoordinates

GUIDES = ("auto", "meanfield", "fullrank")
_MOST_FULL_RANK = 1500
# Past this size the automatic guide of a Pyro model correlates every coordinate with only the first few.
_MOST_LINKED, _FEW = 128, 16
_REFRESH_STEPS = 3


def build_guide(target: Target, kind: str) -> Guide:
    size = target.pyro.size
    if kind == "fullrank" and size > _MOST_FULL_RANK:
        raise InputError(
            f"A full-rank guide over {size:,} latent values is too large (the limit is {_MOST_FULL_RANK:,}). "
            "Use guide='auto'."
        )
    if not isinstance(target, RegressionTarget):
        return _for_pyro_model(target.pyro, kind)
    return _structured(target) if kind == "auto" else _plain(target, kind)


class Refresher:
    """Refits q(u | θ) around a guide's centre, where that depends on the centre."""

    def __init__(self, target: RegressionTarget) -> None:
        self.target, self.structure = target, target.structure
        self.approximator = Approximator(target.structure)

    def __call__(self, guide: Guide) -> None:
        centre = guide.flow.centre.numpy(force=True)
        for _ in range(1 if self.structure.is_exact else _REFRESH_STEPS):
            self.structure = self.approximator.build(centre, self.structure)
        guide.constrain = StructuredCoordinates(self.structure, self.target.device, joint=True).constrain


def _structured(target: RegressionTarget) -> Guide:
    structure, mode = target.structure, target.pilot.geometry
    num_scales = sum(site.role in ("auxiliary", "sd") for site in target.source.sites)
    laplace = Geometry(mode.centre[: structure.num_globals], mode.dense_scale, np.zeros(0))
    flow = Flow(laplace, num_linked=structure.num_globals, num_scales=num_scales).to(target.device)
    return Guide(
        flow, StructuredCoordinates(structure, target.device, joint=True).constrain, target.pyro.latents
    )


def _plain(target: RegressionTarget, kind: str) -> Guide:
    """A normal guide over the Pyro model's own sites, started from the moments of the structured one."""
    coordinates = StructuredCoordinates(target.structure, target.device)
    terms, size = target.source.terms, target.pyro.size

    def constrain(points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        head, *rest = points.split(
            [target.structure.num_globals, *(len(term.levels) * len(sites.sds) for term, sites in terms)],
            dim=-1,
        )
        values, log_jacobian = coordinates.globals.constrain(head)
        for (term, sites), piece in zip(terms, rest, strict=True):
            values[sites.standard_site] = piece.unflatten(-1, (len(term.levels), -1))
        return values, log_jacobian

    with torch.no_grad():
        start = _structured(target).flow
        noise = torch.randn(
            max(200, 4 * size * (kind == "fullrank")), size, dtype=torch.float64, device=target.device
        )
        head, _ = start(noise[:, : start.size])
        values, _ = coordinates.constrain(torch.cat([head, noise[:, start.size :]], dim=-1))
        points = torch.cat(
            [head, *(values[sites.standard_site].flatten(1) for _, sites in terms)], dim=-1
        ).numpy(force=True)
    centre = points.mean(axis=0)
    if kind == "fullrank":
        geometry = Geometry(
            centre, np.linalg.qr(points - centre, mode="r").T / np.sqrt(len(points)), np.zeros(0)
        )
    else:
        geometry = Geometry(centre, np.zeros((0, 0)), points.std(axis=0))
    flow = Flow(geometry, num_linked=len(geometry.dense_scale), num_scales=None)
    return Guide(flow.to(target.device), constrain, target.pyro.latents)


def _for_pyro_model(program: PyroProgram, kind: str) -> Guide:
    size = program.size
    num_linked = {"meanfield": 0, "fullrank": size, "auto": size if size <= _MOST_LINKED else _FEW}[kind]
    num_scales = min(_FEW, sum(latent.size for latent in program.latents if latent.is_scale))
    start = Geometry(np.zeros(size), np.zeros((0, 0)), np.full(size, 0.1)).with_dense(
        size * (num_linked == size)
    )
    flow = Flow(start, num_linked=num_linked, num_scales=num_scales if kind == "auto" else None)
    return Guide(flow.to(program.device), program.constrain_batch, program.latents)
