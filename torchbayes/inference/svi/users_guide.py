"""A guide that the user wrote, or that one of Pyro's classes makes."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.guide import GuideMessenger

from torchbayes.errors import InputError, listing
from torchbayes.model import PyroProgram
from torchbayes.model.bound_model import BoundModel
from torchbayes.model.pyro_handlers import FixedCentring, Place
from torchbayes.model.trace_sites import sample_sites


class UsersGuide:
    """Calling this runs the guide, with the model's arguments if it takes them. Use it inside `isolated_pyro`."""

    def __init__(self, given: Any, program: PyroProgram, *, is_regression: bool) -> None:
        """`given` is a function from a model to a guide or, for a `PyroModel`, a guide."""
        self.program, self._is_regression = program, is_regression
        self._arguments = (program.model.args, program.model.kwargs) if isinstance(program.model, BoundModel) else None
        self.guide = self._made_from(given)
        if not callable(self.guide):
            raise InputError(
                f"guide must be a function from a Pyro model to a guide, such as AutoNormal; it gave {self.guide!r}."
            )
        self._takes_arguments = self._wants_arguments(self.guide)
        # This first run creates its parameters.
        self.sites = {site["name"]: site for site in sample_sites(poutine.trace(self).get_trace())}
        self._check_sites()

    def __call__(self) -> object:
        args, kwargs = self._arguments if self._arguments and self._takes_arguments else ((), {})
        # Such a guide runs the model, whose observations are no part of its own density.
        runs_model = isinstance(self.guide, GuideMessenger)
        with (
            nullcontext() if self._is_regression else self.program.prepared(),
            poutine.block(hide_types=["observe"]) if runs_model else nullcontext(),
        ):
            return self.guide(*args, **kwargs)

    @property
    def parameters(self) -> list[torch.Tensor]:
        parameters = [value for _, value in pyro.get_param_store().named_parameters()]
        parameters += self.guide.parameters() if isinstance(self.guide, torch.nn.Module) else []
        if not parameters:
            raise InputError("The guide has no parameters to fit. Declare them with `pyro.param`.")
        return list({id(each): each for each in parameters}.values())

    def fitted(self, store: Any) -> Callable[..., object]:
        return self.guide if isinstance(self.guide, torch.nn.Module) else _WithParameters(self.guide, store)

    def _made_from(self, given: Any) -> Any:
        model = self.program.model if self._is_regression else _ContinuousPart(self.program)
        if isinstance(given, torch.nn.Module):
            if self._arguments is None:
                raise InputError(
                    f"guide must make a guide from a model. Pass {type(given).__name__} itself, or a lambda."
                )
            return given
        if self._arguments is None or inspect.isclass(given) or not _accepts(given, *self._arguments):
            return given(model)
        if _accepts(given, (model,), {}):
            # With one argument it could be either. A guide fails on a model, or else returns no function.
            with suppress(TypeError, AttributeError, ValueError, RuntimeError):
                with pyro.get_param_store().scope():
                    makes_guides = callable(given(model))
                if makes_guides:
                    return given(model)
        return given

    def _wants_arguments(self, guide: Any) -> bool:
        function = guide.forward if isinstance(guide, torch.nn.Module) else guide
        return self._arguments is not None and _accepts(function, *self._arguments)

    def _check_sites(self) -> None:
        if missing := [latent.name for latent in self.program.latents if latent.name not in self.sites]:
            raise InputError(
                f"The guide does not sample {listing(missing)}. It must sample every latent site of the model."
            )
        if discrete := [name for name in self.program.discrete if name in self.sites]:
            raise InputError(f"The discrete {listing(discrete)} is summed out of the model. Leave it out of the guide.")
        if rough := [name for name, site in self.sites.items() if not (site["is_observed"] or site["fn"].has_rsample)]:
            raise InputError(
                f"The guide's {listing(rough)} cannot be reparameterised. Use distributions that have `rsample`."
            )


def _accepts(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


@dataclass(frozen=True, eq=False)
class _ContinuousPart:
    """The model as a guide should see it. It has its own arguments, and ignores any that a guide passes on."""

    program: PyroProgram

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        hidden = poutine.block(hide_fn=lambda site: site["name"] in self.program.discrete)
        with self.program.prepared(), hidden, FixedCentring(), Place(None):
            return self.program.model()


@dataclass(frozen=True, eq=False)
class _WithParameters:
    """A guide function with the parameters that were fitted for it, which are not in Pyro's global store."""

    guide: Callable[..., object]
    store: Any

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        with pyro.get_param_store().scope(self.store):
            return self.guide(*args, **kwargs)
