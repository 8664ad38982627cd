"""Any Pyro model, seen as a function of one unconstrained vector."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from torchbayes.errors import InputError
from torchbayes.formula.design import Floats
from torchbayes.program.pyro_state import isolated_pyro
from torchbayes.program.transforms import transform_to

Values = Mapping[str, Tensor]
_NUMBERS_PER_BATCH = 1_000_000


@dataclass(frozen=True)
class Latent:
    name: str
    shape: torch.Size
    free_shape: torch.Size  # Unconstrained.
    event_dims: int
    plates: tuple[tuple[str, int, int], ...]  # Name, size and dimension.
    is_scale: bool  # Positive, so probably the spread of other variables.

    @property
    def size(self) -> int:
        return self.free_shape.numel()


class PyroProgram:
    """A Pyro model that takes no arguments and has only continuous latent variables.

    Methods that take tensors must be called inside `isolated_pyro`. Those that take arrays see to it.
    """

    def __init__(self, model: Callable[[], object], device: torch.device | str = "cpu") -> None:
        self.model, self.device = model, torch.device(device)
        with isolated_pyro():
            try:
                self.dtype = torch.float64
                first = self._prototype()
            except RuntimeError:
                # Single-precision data, which cannot be multiplied by double-precision coefficients.
                self.dtype = torch.float32
                first = self._prototype()
        latents = [_describe(site) for site in _sample_sites(first) if not site["is_observed"]]
        if not latents:
            raise InputError("The Pyro model has no latent variable. Add a `pyro.sample` without `obs`.")
        # Scales and then the small sites come first: a guide lets later coordinates depend on the first few.
        self.latents = tuple(sorted(latents, key=lambda latent: (not latent.is_scale, latent.size)))
        self.size = sum(latent.size for latent in latents)
        derived = [site for site in _sample_sites(first) if site["infer"].get("_deterministic")]
        self._reported = {latent.name: latent.shape for latent in latents}
        self._reported |= {site["name"]: site["value"].shape for site in derived}
        self._observed = [site for site in _sample_sites(first) if _is_pointwise(site)]
        self.plate_depth = max(len(site["fn"].batch_shape) for site in _sample_sites(first))
        # A measure of the work in one run, for sizing batches.
        self.cost = sum(site["value"].numel() for site in _sample_sites(first))
        self.batch_size = max(1, _NUMBERS_PER_BATCH // self.cost)

    # The joint density.

    def run(self, values: Values) -> Any:
        """The model's trace at one value of each latent variable."""
        return self._trace(lambda site: values[site["name"]].to(self.dtype))

    def log_joint(self, values: Values) -> Tensor:
        terms = (_log_prob(site) for site in _sample_sites(self.run(values)) if _adds_to_density(site))
        return sum(term.sum(dtype=torch.float64) for term in terms)  # type: ignore[return-value]

    def constrain(self, point: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """From one unconstrained vector to each latent's value, and the log Jacobian.

        This runs the model, since one variable's support can depend on another's value.
        """
        pieces = dict(zip((latent.name for latent in self.latents), self._split(point), strict=True))
        values, log_jacobians = {}, []

        def place(site: Any) -> Tensor:
            transform, piece = transform_to(site["fn"].support), pieces[site["name"]].to(self.dtype)
            value = values[site["name"]] = transform(piece)
            log_jacobians.append(transform.log_abs_det_jacobian(piece, value).sum(dtype=torch.float64))
            return value

        self._trace(place)
        return values, sum(log_jacobians)  # type: ignore[return-value]

    def constrain_batch(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The same for (point, coordinate). It needs no `isolated_pyro`, so a fitted guide can call it."""
        with pyro.validation_enabled(False):
            return self.batched(self.constrain)(points)

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of `constrain`."""
        nodes = self.run(values).nodes
        sites = [nodes[latent.name] for latent in self.latents]
        return torch.cat([transform_to(site["fn"].support).inv(site["value"]).flatten() for site in sites]).double()

    @cached_property
    def can_batch(self) -> bool:
        """Whether `torch.vmap` can run the model, which it cannot if control flow depends on a latent."""
        points = torch.zeros(2, self.size, dtype=torch.float64, device=self.device)
        try:
            with isolated_pyro():
                torch.vmap(lambda point: self.log_joint(self.constrain(point)[0]))(points)
        except (RuntimeError, TypeError, ValueError):
            return False
        return True

    def batched(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Map a function of one point over a batch: at once where the model allows it, or else in a loop."""
        if self.can_batch:
            return torch.vmap(function, randomness="different")

        def loop(batch: Any) -> Any:
            leaves, structure = torch.utils._pytree.tree_flatten(batch)
            results = [function(structure.unflatten(each)) for each in zip(*leaves, strict=True)]
            return torch.utils._pytree.tree_map(lambda *each: torch.stack(each), *results)

        return loop

    # Draws, as a fit holds them.

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """`site` or `site[i,j]`, for the latent variables and then the `pyro.deterministic` sites."""
        return tuple(
            f"{name}[{','.join(map(str, index))}]" if index else name
            for name, shape in self._reported.items()
            for index in np.ndindex(*shape)
        )

    def parameters(self, values: Values) -> Floats:
        """From the latents' values, with one leading dimension, to (draw, parameter)."""

        def flatten(one: Values) -> Tensor:
            nodes = self.run(one).nodes
            return torch.cat([nodes[name]["value"].flatten().double() for name in self._reported])

        return self.map(flatten, values)

    def site_values(self, parameters: Floats) -> dict[str, Tensor]:
        """The inverse of `parameters`."""
        sizes = [shape.numel() for shape in self._reported.values()]
        columns = dict(zip(self._reported, torch.tensor(parameters).split(sizes, dim=-1), strict=True))
        return {each.name: columns[each.name].reshape(-1, *each.shape).to(self.device) for each in self.latents}

    @property
    def observed(self) -> Floats | None:
        """The observations that lie in plates, end to end. None if there are none."""
        if not self._observed:
            return None
        return torch.cat([_pointwise(site, site["value"]) for site in self._observed]).numpy(force=True)

    def log_likelihood(self, parameters: Floats) -> Floats:
        """From (draw, parameter) to (draw, observation)."""
        self._check_has_observations()

        def pointwise(one: Values) -> Tensor:
            nodes = self.run(one).nodes
            terms = (_log_prob(nodes[site["name"]]) for site in self._observed)
            return torch.cat([_pointwise(*each) for each in zip(self._observed, terms, strict=True)])

        return self.map(pointwise, self.site_values(parameters))

    def predictions(self, parameters: Floats, *, seed: int) -> Floats:
        """From (draw, parameter) to predictive draws, (draw, observation)."""
        self._check_has_observations()
        values = self.site_values(parameters)
        rows = []
        with isolated_pyro(seed=seed, device=self.device):
            for number in range(len(parameters)):
                nodes = self.run({name: value[number] for name, value in values.items()}).nodes
                drawn = (nodes[site["name"]]["fn"].expand(_row_shape(site)).sample() for site in self._observed)
                rows.append(torch.cat([_pointwise(*each) for each in zip(self._observed, drawn, strict=True)]))
        return torch.stack(rows).numpy(force=True)

    def _check_has_observations(self) -> None:
        if not self._observed:
            raise InputError(
                "The model has no observations in a plate, so they cannot be taken one by one. "
                "Put the `pyro.sample(..., obs=...)` inside `with pyro.plate(...)`."
            )

    def map(self, function: Callable[[Values], Tensor], values: Values) -> Floats:
        """Apply a function of one draw to many."""
        chunks = zip(*(value.split(self.batch_size) for value in values.values()), strict=True)
        with isolated_pyro(), torch.no_grad():
            mapped = self.batched(function)
            return torch.cat([mapped(dict(zip(values, each, strict=True))).cpu() for each in chunks]).numpy()

    def _split(self, point: Tensor) -> Iterator[Tensor]:
        pieces = point.split([latent.size for latent in self.latents])
        return (piece.reshape(each.free_shape) for piece, each in zip(pieces, self.latents, strict=True))

    def _prototype(self) -> Any:
        def place(site: Any) -> Tensor:
            free = torch.zeros(_describe(site).free_shape, dtype=self.dtype, device=self.device)
            return transform_to(site["fn"].support)(free)

        trace = self._trace(place)
        for name, site in trace.nodes.items():
            if site["type"] == "param":
                raise InputError(
                    f"The model's `pyro.param` {name!r} has no prior, so it has no posterior. "
                    "Make it a `pyro.sample`, or a constant."
                )
        for site in filter(_adds_to_density, _sample_sites(trace)):
            _log_prob(site)
            if _is_pointwise(site) and site["value"].dtype == torch.float32:
                with suppress(NotImplementedError):
                    site["fn"].sample()
        return trace

    def _trace(self, place: Callable[[Any], Tensor]) -> Any:
        default_device: AbstractContextManager[Any] = nullcontext() if self.device.type == "cpu" else self.device
        # Blocked, so that a guide or a model can call this without the sites leaking into its own trace.
        with default_device, poutine.block(), poutine.trace() as tracer, _Place(place):
            self.model()
        return tracer.trace


class _Place(Messenger):
    """Gives each latent variable its value, and each subsampling plate all its rows."""

    def __init__(self, place: Callable[[Any], Tensor]) -> None:
        self.place = place

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None:
            return
        if site_is_subsample(msg):
            if msg["fn"].subsample_size not in (None, msg["fn"].size):
                raise InputError(
                    f"The plate {msg['name']!r} subsamples its rows, which would make the posterior density "
                    "random. Remove its subsample_size."
                )
        else:
            msg["value"] = self.place(msg)


def _describe(site: Any) -> Latent:
    name, distribution = site["name"], site["fn"]
    support = distribution.support
    if support.is_discrete:
        raise InputError(
            f"The latent variable {name!r} is discrete, and NUTS and SVI need gradients. "
            "Sum it out, for instance with `MixtureSameFamily`."
        )
    try:
        transform = transform_to(support)
    except NotImplementedError:
        raise InputError(f"The support of {name!r}, {support}, has no map from unconstrained space.") from None
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    is_scale = hasattr(support, "lower_bound") and not hasattr(support, "upper_bound")
    shape = torch.Size([*distribution.batch_shape, *distribution.event_shape])
    plates = tuple((frame.name, frame.size, frame.dim) for frame in site["cond_indep_stack"] if frame.vectorized)
    return Latent(name, shape, torch.Size(transform.inverse_shape(shape)), distribution.event_dim, plates, is_scale)


def _sample_sites(trace: Any) -> Iterator[Any]:
    return (site for site in trace.nodes.values() if site["type"] == "sample" and not site_is_subsample(site))


def _adds_to_density(site: Any) -> bool:
    return not site["infer"].get("_deterministic")


def _is_pointwise(site: Any) -> bool:
    is_data = site["is_observed"] and _adds_to_density(site) and not isinstance(site["fn"], dist.Unit)
    return is_data and bool(site["cond_indep_stack"])


def _log_prob(site: Any) -> Tensor:
    value, mask = site["value"], site["mask"]
    if site["is_observed"] and torch.is_tensor(mask) and value.is_floating_point():
        # A masked NaN, the usual mark of a missing value, would still reach the gradient.
        is_hidden = value.isnan() & ~mask[(..., *[None] * site["fn"].event_dim)]
        value = torch.where(is_hidden, value.nanmedian(), value)
    return dist.util.scale_and_mask(site["fn"].log_prob(value), site["scale"], mask)


def _row_shape(site: Any) -> torch.Size:
    value, distribution = site["value"], site["fn"]
    return torch.broadcast_shapes(value.shape[: value.dim() - distribution.event_dim], distribution.batch_shape)


def _pointwise(site: Any, tensor: Tensor) -> Tensor:
    """One number for each of a site's unmasked observations; for a vector observation, its mean."""
    shape = _row_shape(site)
    event_shape = site["fn"].event_shape
    if event_shape and tensor.dim() > len(shape):
        tensor = tensor.double().reshape(*tensor.shape[: -len(event_shape)], math.prod(event_shape)).mean(-1)
    flat = tensor.double().expand(shape).flatten()
    return flat[site["mask"].expand(shape).flatten().nonzero()[:, 0]] if torch.is_tensor(site["mask"]) else flat
