"""Looks for a group effect that has a second mode, which the draws never reached.

Under a heavy-tailed family, a level whose rows form two clusters can follow either. Such modes multiply over the
levels, so no search can list them. But each shows in its level's own conditional: the effect is moved to fit one of
the level's rows exactly, and Metropolis's rule says how often a chain would take that move.
"""

import numpy as np
import pandas as pd
import torch

from torchbayes.errors import listing
from torchbayes.families.family import observed
from torchbayes.fit.prediction import pieces
from torchbayes.formula.design import Floats, Integers
from torchbayes.program import Draws, Program, PyroProgram
from torchbayes.program.equations import scale_factor
from torchbayes.structure.merging import row_weights

_DRAWS = 16
_QUANTILES = (0.0, 0.25, 0.5, 0.75, 1.0)  # Of a level's residuals.
_BEYOND = 2.0  # In the effect's sds, past all of its draws.
_LEAST_CHANCE = 0.01


def stranded_effects(program: Program | PyroProgram, draws: Draws) -> list[str]:
    """A problem that names them, if there are any among the intercepts of mu."""
    if not isinstance(program, Program) or program.family.is_log_concave:
        return []
    names = []
    intercept = draws.values[..., [draws.names.index("Intercept")]] if "Intercept" in draws.names else 0
    for number, term in enumerate(program.design.predictors[0].groups):
        if (term.matrix[:, 0] == 1).all():
            # With the intercept, which can be far less certain than the sum.
            own = draws.effects[number][..., 0] + intercept
            chosen = np.unique(np.linspace(0, own[..., 0].size - 1, _DRAWS).astype(np.intp))
            chances, shifts = _moves(program, draws, number, chosen)
            places = own[np.divmod(chosen, own.shape[1])] + shifts[:, None]
            margin = _BEYOND * own.std(axis=(0, 1))
            is_new = (places < own.min(axis=(0, 1)) - margin) | (places > own.max(axis=(0, 1)) + margin)
            levels = np.flatnonzero((chances * is_new).mean(axis=1).max(axis=0) > _LEAST_CHANCE)
            names += np.array(program.effect_names(number), dtype=object)[levels].tolist()
    if not names:
        return []
    return [
        f"The posterior has a second mode for {listing(names)}, which the draws did not reach: the rows of each such "
        "level form separate clusters. Add a predictor that tells the clusters apart, or correct the stray rows."
    ]


def _moves(program: Program, draws: Draws, number: int, chosen: Integers) -> tuple[Floats, Floats]:
    """The chance of each move, as (quantile, draw, level), and its length, as (quantile, level)."""
    design, (term, sites) = program.design, program.terms[number]
    num_levels = len(term.levels)
    parts = list(pieces(program, draws, design, chosen=chosen, seed=np.random.SeedSequence(0)))
    etas = {name: torch.cat([part.linear(name) for part in parts], dim=1) for name in parts[0].etas}
    values, equations = parts[0].values, program.equations(design.without_groups())
    effects = torch.from_numpy(draws.effects[number][np.divmod(chosen, draws.values.shape[1])])
    y, weights, index = map(torch.tensor, (observed(design.response), row_weights(design.response), term.index))

    def log_conditional(shifts: torch.Tensor) -> torch.Tensor:
        rows = equations.response(values, etas | {"mu": etas["mu"] + shifts[index]}).log_prob(y)
        moved = torch.cat([effects[..., :1] + shifts[:, None], effects[..., 1:]], dim=-1)
        standard = torch.linalg.solve_triangular(scale_factor(sites, values)[:, 0], moved.mT, upper=False)
        return (-0.5 * standard.square().sum(1)).index_add(1, index, (weights * rows).where(weights > 0, 0))

    residuals = pd.Series(program.family.working_response(design.response) - etas["mu"].mean(0).numpy())
    by_level, here = residuals.groupby(term.index), log_conditional(torch.zeros(num_levels, dtype=torch.float64))
    shifts = [by_level.quantile(share, "nearest").reindex(range(num_levels), fill_value=0) for share in _QUANTILES]
    moves = torch.tensor(np.array(shifts))
    chances = torch.stack([(log_conditional(each) - here).clamp(max=0).exp().nan_to_num() for each in moves])
    return chances.numpy(), moves.numpy()
