"""Exact draws from a regression's prior."""

import numpy as np
import torch

from torchbayes.errors import PriorError, listing
from torchbayes.model.draws import Draws
from torchbayes.model.program import Program


def check_priors_are_proper(program: Program, purpose: str) -> None:
    """`purpose` completes "... needs proper priors"."""
    if flat := [site.name for site in program.sites if not site.is_proper]:
        raise PriorError(
            f"{purpose} needs proper priors, but the prior is flat for {listing(flat, 20)}. "
            f"Set one for each, or for its class, such as priors={{{flat[0]!r}: 'normal(0, 1)'}}."
        )


def draw_from_prior(program: Program, num_draws: int, rng: np.random.Generator) -> Draws:
    if not program.has_unknowns:
        return program.constant_draws(1, num_draws)
    check_priors_are_proper(program, "Drawing from the prior")
    values = {block.name: torch.from_numpy(block.draw(rng, (num_draws,))) for block in program.sites}
    by_level = {name: value[:, None] for name, value in values.items()}
    for group in program.sites.groups:
        values[group.standard_site] = torch.from_numpy(
            group.draw_standard(rng, by_level, (num_draws, group.num_levels))
        )
    return program.draws_from_sites([values], num_draws)
