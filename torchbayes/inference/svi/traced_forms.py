"""The form of a model for a guide of the user's, compiled where that can be done."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from torchbayes.engines.graph.density import GraphDensity
from torchbayes.engines.graph.schedule import Untraceable
from torchbayes.inference.svi.elbo import BroadcastModel, log_densities
from torchbayes.inference.svi.forms import PyroForm
from torchbayes.inference.svi.users_guide import UsersGuide
from torchbayes.inference.targets import Target
from torchbayes.model import PyroProgram


def form_for_users_guide(target: Target, guide: UsersGuide, cores: int) -> PyroForm:
    """Such a guide gives each site's value and not a point, so the model is traced as a function of those."""
    form, program = PyroForm(target, guide), target.pyro
    if isinstance(form.model, BroadcastModel):
        unmasked = [name for name, site in guide.sites.items() if site["mask"] is None]
        joint = partial(_log_joint, program, unmasked)
        form.model = BroadcastModel(program, program.batched(lambda values: joint(values)[0]))
        if target.engine == "compiled":
            with suppress(Untraceable):
                density = GraphDensity(
                    joint, sum(each.shape.numel() for each in program.latents), partial(_values, program)
                )
                form.model = BroadcastModel(program, partial(log_densities, density, cores=cores))
    return form


def _log_joint(program: PyroProgram, unmasked: Collection[str], flat: Tensor) -> tuple[Tensor, Tensor]:
    pieces = flat.split([latent.shape.numel() for latent in program.latents])
    values = {latent.name: piece.reshape(latent.shape) for latent, piece in zip(program.latents, pieces, strict=True)}
    return program.log_joint(values, padded=unmasked), flat[:0]


def _values(program: PyroProgram, point: Tensor) -> Tensor:
    values = program.constrain(point[: program.size])[0]
    return torch.cat([values[latent.name].flatten() for latent in program.latents])
