"""A fit's draws as Pyro takes them, and a Pyro model's predictions at new inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from torchbayes.errors import InputError
from torchbayes.model import Program, PyroProgram
from torchbayes.model.bound_model import BoundModel
from torchbayes.model.pyro_simulation import predictions_of
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.numerics.arrays import Floats
from torchbayes.results.record import FitRecord


def site_samples(fit: FitRecord) -> dict[str, Tensor]:
    """Each latent site's draws, on the CPU, with the chains end to end."""
    source = fit.source
    if isinstance(source, Program):
        return {name: each.flatten(0, 1) for name, each in source.sites_of_draws(fit.posterior, slice(None)).items()}
    if not isinstance(source, PyroProgram):
        raise InputError(
            "A saved fit of a Pyro model does not know which of its sites are latent. Work from fit.draws(), or keep "
            "fit.samples() with torch.save before the fit is saved."
        )
    # With the sites that a reparameteriser replaced, since Pyro would choose another degree of centring.
    names = [*(latent.name for latent in source.latents), *source.reported.reparameterised]
    values = source.reported.unflatten(fit.posterior.values.reshape(fit.num_draws, -1), names)
    dtype = torch.float64 if _takes_doubles(source, values) else torch.float32
    return {name: each.to("cpu", dtype) for name, each in values.items()}


def _takes_doubles(program: PyroProgram, values: Mapping[str, Tensor]) -> bool:
    """As it stands, that is. Torch will not multiply a matrix of single precision by a vector of double."""
    try:
        with isolated_pyro(), poutine.block():
            poutine.condition(program.model, {name: each[0] for name, each in values.items()})()
    except RuntimeError:
        return False
    return True


def pyro_predictions(
    fit: FitRecord, parameters: Floats, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, *, seed: int
) -> Floats:
    """As (draw, element). Given either `args` or `kwargs`, the model is called with those alone."""
    program = fit.source
    if isinstance(program, PyroProgram) and args is None and kwargs is None:
        return program.predictions(parameters, seed=seed)
    if not (isinstance(program, PyroProgram) and isinstance(old := program.model, BoundModel)):
        raise InputError(
            "args and kwargs are for the fit of a PyroModel that has not been saved and loaded. "
            "A regression predicts from newdata."
        )
    new = BoundModel.copying(old.fn, () if args is None else args, kwargs)
    new.check_signature()
    return new.to(program.device).use(lambda model: predictions_of(program, model, parameters, seed=seed))
