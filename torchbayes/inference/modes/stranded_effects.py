"""Looks for a group effect that has a second mode, which the draws seldom or never went to and from.

Under a heavy-tailed family, a level whose rows form two clusters can follow either. Such modes multiply over the
levels, so no search can list them. But each shows in its level's own conditional: the effect is moved to fit one of
the level's rows exactly, and Metropolis's rule says how often a chain would take that move. If that is
often enough to matter, the draws must have crossed the point halfway many times.
"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch

from torchbayes.coordinates.merging import row_weights
from torchbayes.errors import listing
from torchbayes.families import Ordinal
from torchbayes.families.family import observed
from torchbayes.model import Draws, Program, PyroProgram
from torchbayes.numerics.arrays import Floats, Integers, evenly_spaced
from torchbayes.numerics.threads import serial_torch
from torchbayes.results.prediction import pieces

_DRAWS, _DRAWS_FOR_MEDIAN = 16, 200
_QUANTILES = (0.0, 0.25, 0.5, 0.75, 1.0)  # Of a level's residuals.
# A category places its row only roughly, so there each move goes on uphill by these steps on the latent scale.
_STEPS = (2.0, 2.0, 1.0, 0.5, 0.25)
_LEAST_CHANCE, _ENOUGH_CROSSINGS = 0.01, 40
# With many rows θ hardly varies, so a few draws can show that no level comes near being stranded.
_MANY_ROWS, _DRAWS_TO_SCREEN, _LEEWAY = 10_000, 2, 10.0


@serial_torch()
def stranded_effects(program: Program | PyroProgram, draws: Draws) -> list[str]:
    """A problem that names them, if there are any among the intercepts of mu."""
    names = [name for part in parts_that_may_strand(program) for name in _stranded(part, part.own_draws(draws))]
    if not names:
        return []
    return [
        f"The posterior has a second mode for {listing(names)}, which the draws did not move to and from: the "
        "rows of each such level form separate clusters. Add a predictor that tells the clusters apart, or correct the "
        "stray rows."
    ]


def parts_that_may_strand(program: Program | PyroProgram) -> list[Program]:
    """Of one response each."""
    parts = map(program.of_response, program.response_names) if isinstance(program, Program) else ()
    with_one_mean = (part for part in parts if isinstance(part.family, Ordinal) or not part.family.has_categories)
    return [part for part in with_one_mean if part.groups and not part.family.is_log_concave]


def _stranded(program: Program, draws: Draws) -> list[str]:
    names, first = [], program.sites.predictors[0].population.intercept_names
    intercept = draws.values[..., [draws.names.index(first[0])]] if first else 0
    intercept = -intercept if isinstance(program.family, Ordinal) else intercept  # A threshold.
    for number, term in enumerate(program.design.predictors[0].groups):
        if term.is_plain and (term.matrix[:, 0] == 1).all():
            # With the intercept, which can be far less certain than the sum.
            find = partial(_levels, program, draws, number, draws.effects[number][..., 0] + intercept)
            levels = np.arange(len(term.levels))
            if program.design.num_rows >= _MANY_ROWS and not program.sites.is_recorded:
                levels = find(levels, _DRAWS_TO_SCREEN, _LEEWAY)
            if len(levels):
                names += np.array(program.effect_names(number), dtype=object)[find(levels, _DRAWS, 1.0)].tolist()
    return names


def _levels(
    program: Program, draws: Draws, number: int, own: Floats, levels: Integers, num_draws: int, leeway: float
) -> Integers:
    """Those of the `levels` that are stranded, if each chance is `leeway` times what so many draws show."""
    chosen, many = (evenly_spaced(own[..., 0].size, count) for count in (num_draws, _DRAWS_FOR_MEDIAN))
    chances, shifts = _moves(program, draws, number, levels, chosen, at_chosen := own[np.divmod(chosen, own.shape[1])])
    chances, ends, own = leeway * chances[:, levels], (at_chosen.mean(axis=0) + shifts)[:, levels], own[..., levels]
    halfway = (ends + np.median(own[np.divmod(many, own.shape[1])], axis=0)) / 2
    crossings = np.array([np.diff(own > each, axis=1).sum(axis=(0, 1)) for each in halfway])
    enough = np.minimum(_ENOUGH_CROSSINGS, chances * own[..., 0].size / 4)
    return levels[((chances > _LEAST_CHANCE) & (crossings < enough)).any(axis=0)]


def _moves(
    program: Program, draws: Draws, number: int, levels: Integers, chosen: Integers, places: Floats
) -> tuple[Floats, Floats]:
    """The chance of each move, and its end as measured from the mean of the chosen draws' `places`.

    Both are (quantile, level), and hold only for these `levels`.
    """
    design, (term, sites) = program.design, program.groups[number]
    # From all the rows, since a category's place depends on the shares of the others.
    apparent = program.sites.likelihood.apparent_eta(design.response)
    if len(levels) < len(term.levels):
        rows = np.flatnonzero(np.isin(term.index, levels))
        design, term, apparent = design.take(rows), term.take(rows), apparent[rows]
    mean = design.means[0]
    parts = list(pieces(program, draws, design, chosen=chosen, seed=np.random.SeedSequence(0)))
    etas = {
        name: torch.cat([part.etas[name].expand(len(chosen), -1) for part in parts], dim=1) for name in parts[0].etas
    }
    # All levels are moved at once, so a row must not be conditioned on those of another level.
    series = design.response.series
    is_crossed = series is not None and (pd.Series(term.index).groupby(series).nunique() > 1).any()
    alone = design.without_series() if is_crossed else design
    values, equations = parts[0].values, program.equations(alone.without_groups())
    effects = torch.from_numpy(draws.effects[number][np.divmod(chosen, draws.values.shape[1])])
    y, weights, index = map(torch.tensor, (observed(design.response), row_weights(design.response), term.index))

    def log_conditional(shifts: Floats) -> torch.Tensor:
        own = torch.from_numpy(shifts)
        rows = equations.response(values, etas | {mean: etas[mean] + own[:, index]}).log_prob(y)
        moved = torch.cat([effects[..., :1] + own[..., None], effects[..., 1:]], dim=-1)
        standard = torch.linalg.solve_triangular(sites.scale_factor(values)[:, 0], moved.mT, upper=False)
        return (-0.5 * standard.square().sum(1)).index_add(1, index, (weights * rows).where(weights > 0, 0))

    residuals = pd.Series(apparent - etas[mean].mean(0).numpy())
    by_level, every = residuals.groupby(term.index), range(len(term.levels))
    ends = np.array([by_level.quantile(share, "nearest").reindex(every, fill_value=0) for share in _QUANTILES])
    here, to_mean = log_conditional(np.zeros_like(places)), places.mean(axis=0) - places
    for end, step in product(ends, _STEPS if isinstance(program.family, Ordinal) else ()):
        heights = [log_conditional(to_mean + end + each).nan_to_num(-np.inf).mean(0) for each in (0, -step, step)]
        end += np.array([0, -step, step])[torch.stack(heights).argmax(0).numpy()]
    chances = [(log_conditional(to_mean + end) - here).clamp(max=0).exp().nan_to_num().mean(0) for end in ends]
    return torch.stack(chances).numpy(), ends
