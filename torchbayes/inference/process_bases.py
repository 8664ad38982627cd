"""Where `gp()` was given no `k`, finds a basis that is fine enough before the fit, and checks it afterwards."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torchbayes.coordinates.merging import row_weights
from torchbayes.formula import Encoder
from torchbayes.formula.bases.hilbert import Resolution
from torchbayes.formula.bases.processes import with_resolutions
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model import Draws, Program
from torchbayes.numerics.arrays import Integers
from torchbayes.results.prediction import pieces
from torchbayes.terms import GaussianProcess

_DRAWS = 64


class _Shortfall(NamedTuple):
    term: GaussianProcess
    better: Resolution


def has_free_basis(program: Program) -> bool:
    return any(isinstance(term, GaussianProcess) and term.basis.stands_for_exact for term in program.sites.terms)


def finer_encoder(target: RegressionTarget) -> Encoder | None:
    """By the pilot's normal approximation. None if the bases will do, or cannot be bettered."""
    program, geometry = target.source, target.pilot.geometry
    points = geometry.unwhiten(np.random.default_rng(0).standard_normal((1, _DRAWS, len(geometry.centre))))
    found = _shortfalls(program, target.draws(points, seed=np.random.SeedSequence(0), cores=1))
    if not (better := [(term.basis, wanted) for term, wanted in found if wanted != term.basis.resolution]):
        return None
    old = program.encoder
    learned = old.learned._replace(terms=with_resolutions(old.learned.terms, better))
    return Encoder.restored(old.formula, old.response_kind, old.data, learned, old.dropped)


def coarse_bases(program: Program, draws: Draws) -> list[str]:
    """A problem for each process whose basis falls short."""
    return [
        f"The {term.standard.size} basis functions of {term.label} are too few for the length scales that the data "
        "allow, so this is not the posterior of the exact process. Give gp() a larger k, and a larger c if the length "
        "scale is long; or use a smoother kernel, or a prior that rules out the shortest length scales."
        for term, _ in _shortfalls(program, draws)
    ]


def _shortfalls(program: Program, draws: Draws) -> Iterator[_Shortfall]:
    if not has_free_basis(program):
        return
    chosen = np.unique(np.linspace(0, draws.values[..., 0].size - 1, _DRAWS).astype(np.intp))
    values = program.site_values(draws.values.reshape(-1, len(draws.names))[chosen])
    information = _information(program, draws, chosen)
    for rows, predictor in zip(program.design.predictors, program.sites.predictors, strict=True):
        for term in predictor.terms:
            if isinstance(term, GaussianProcess) and term.basis.stands_for_exact:
                lscales = np.column_stack([values[block.name] for block in term.lscales])
                # The process's prior variance in each row, times that row's information.
                signal = term.sds(values).numpy() ** 2 @ (information[rows.parameter] @ term.columns(rows) ** 2)
                if not term.basis.is_fine_enough(lscales, signal):
                    yield _Shortfall(term, term.basis.resolution_for(lscales, signal))


def _information(program: Program, draws: Draws, chosen: Integers) -> dict[str, np.ndarray]:
    """About each linear predictor, by row: the mean square of the gradient of the log-likelihood."""
    squares: dict[str, list[np.ndarray]] = {}
    for piece in pieces(program, draws, program.design, chosen=chosen, seed=np.random.SeedSequence(0)):
        with torch.enable_grad():
            shape = (len(chosen), piece.equations.design.num_rows)
            etas = {name: eta.expand(shape).clone().requires_grad_() for name, eta in piece.etas.items()}
            total = piece.equations.response(piece.values, etas).log_prob(cast(Tensor, piece.equations.y)).sum()
            for name, gradient in zip(etas, torch.autograd.grad(total, list(etas.values())), strict=True):
                squares.setdefault(name, []).append(gradient.nan_to_num().square().mean(0).numpy())
    return {name: row_weights(program.design.response) * np.concatenate(parts) for name, parts in squares.items()}
