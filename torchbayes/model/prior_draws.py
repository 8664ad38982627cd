"""Exact draws from a regression's prior."""

import numpy as np
import torch

from torchbayes.errors import PriorError, listing
from torchbayes.model.draws import Draws
from torchbayes.model.equations import scale_factor
from torchbayes.model.program import Program
from torchbayes.model.sites import Site
from torchbayes.priors import sample_correlation_cholesky


def check_priors_are_proper(program: Program, purpose: str) -> None:
    """`purpose` completes "... needs proper priors"."""
    if flat := [site.name for site in program.sites if not site.prior.proper]:
        raise PriorError(
            f"{purpose} needs proper priors, but the prior is flat for {listing(flat, 20)}. "
            f"Set one for each, or for its class, such as priors={{{flat[0]!r}: 'normal(0, 1)'}}."
        )


def draw_site(site: Site, num_draws: int, rng: np.random.Generator) -> torch.Tensor:
    """The site's value under its prior, as (draw, ...)."""
    if site.role == "correlation":
        value = sample_correlation_cholesky(rng, site.dimension, site.prior.arguments[0], num_draws)
    elif site.role == "thresholds":
        value = np.sort(site.prior.sample(rng, (num_draws, site.size)))
    else:
        value = site.prior.sample(rng, num_draws)
    return torch.from_numpy(value)


def draw_from_prior(program: Program, num_draws: int, rng: np.random.Generator) -> Draws:
    check_priors_are_proper(program, "Drawing from the prior")
    values = {site.name: draw_site(site, num_draws, rng)[None] for site in program.sites}
    effects = tuple(
        rng.standard_normal((1, num_draws, len(term.levels), len(sites.sds))) @ scale_factor(sites, values).mT.numpy()
        for term, sites in program.terms
    )
    return Draws(program.parameter_names, program.parameters(values), effects)
