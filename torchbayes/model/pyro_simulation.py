"""Runs a Pyro model forwards: from its prior, or from a fit's draws at new inputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from torchbayes.errors import InputError, PriorError, listing, warn
from torchbayes.model.pyro_program import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.model.site_draws import draw_from
from torchbayes.model.trace_sites import MISSING_SUFFIX, is_data, row_shape, sample_sites
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values
from torchbayes.priors.distribution import PriorDistribution


def prior_parameters(program: PyroProgram, count: int, *, seed: int) -> Floats:
    """As (draw, parameter)."""
    with isolated_pyro():
        trace = program.run(program.constrain(torch.zeros(program.size, dtype=torch.float64))[0])
    if flat := [latent.name for latent in program.latents if is_flat(trace.nodes[latent.name], latent.rows is None)]:
        raise PriorError(
            f"Drawing from the prior needs proper priors, but the prior is flat for {listing(flat, 20)}. "
            "Draw each from a proper distribution."
        )
    if factors := [site["name"] for site in sample_sites(trace) if isinstance(site["fn"], dist.Unit)]:
        warn(f"The prior draws take no account of the `pyro.factor` {listing(factors)}, which is read as likelihood.")

    def draw(_: Values) -> Tensor:
        return program.reported.flatten(program.trace(lambda site: draw_from(site["fn"])))

    return program.map(draw, {"number": torch.zeros(count, dtype=torch.float64)}, seed=seed)


def is_flat(site: Any, heeds_mask: bool) -> bool:
    distribution = site["fn"]
    while distribution is not None:
        is_masked = isinstance(distribution, dist.MaskedDistribution) and not torch.as_tensor(distribution._mask).all()
        is_improper = isinstance(distribution, PriorDistribution) and not distribution.prior.proper
        if is_masked or is_improper or isinstance(distribution, dist.ImproperUniform):
            return True
        distribution = getattr(distribution, "base_dist", None)
    return heeds_mask and site["mask"] is False


def predictions_of(program: PyroProgram, model: Callable[[], object], parameters: Floats, *, seed: int) -> Floats:
    """As (draw, element), of the sites that `program` observes. `model` is its function with other arguments."""
    observed = {name for site in program.data_sites for name in (site["name"], site["name"].removesuffix("_observed"))}

    def predict(values: Values) -> Tensor:
        def place(site: Any) -> Tensor:
            name, distribution = site["name"], site["fn"]
            if name not in values or name.endswith(MISSING_SUFFIX):
                return draw_from(distribution)
            if (shape := distribution.shape()) != values[name].shape:
                raise InputError(
                    f"The latent variable {name!r} has the shape {tuple(shape)} at the new inputs, and had "
                    f"{tuple(values[name].shape)} in the fit. Keep its size, and index it by the new rows; or give "
                    "a variable that is to be drawn afresh a site of another name."
                )
            return values[name]

        with program.converting():
            drawn = [
                _draw_again(site) if site["is_observed"] else site["value"]
                for site in sample_sites(program.trace(place, model))
                if is_data(site) or (site["name"] in observed and not site["is_observed"])
            ]
            if not drawn:
                raise InputError("The model has no observed site to predict. Use fit.samples() with Pyro's Predictive.")
            return torch.cat([each.flatten().double() for each in drawn])

    return program.map(predict, program.site_values(parameters), seed=seed)


def _draw_again(site: Any) -> Tensor:
    # The observations passed may be the old ones, which say nothing of the new shape.
    with suppress(ValueError):
        return draw_from(site["fn"].expand(row_shape(site)))
    return draw_from(site["fn"])
