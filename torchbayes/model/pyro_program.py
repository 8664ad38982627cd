"""Any Pyro model, seen as a function of one unconstrained vector."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from torchbayes.errors import DataError, InputError
from torchbayes.model.pyro_state import default_device, isolated_pyro
from torchbayes.model.trace_sites import (
    adds_to_density,
    by_observation,
    check_broadcasting,
    declared_support,
    describe,
    has_moving_support,
    is_data,
    is_derived,
    is_pointwise,
    row_shape,
    sample_sites,
    site_log_prob,
)
from torchbayes.model.transforms import transform_to
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values

_NUMBERS_PER_BATCH = 1_000_000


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
        latents = [describe(site) for site in sample_sites(first) if not site["is_observed"]]
        if not latents:
            raise InputError("The Pyro model has no latent variable. Add a `pyro.sample` without `obs`.")
        # Scales and then the small sites come first: a guide lets later coordinates depend on the first few.
        self.latents = tuple(sorted(latents, key=lambda latent: (not latent.is_scale, latent.size)))
        self.size = sum(latent.size for latent in latents)
        self._reported = {latent.name: latent.shape for latent in latents}
        self._reported |= {site["name"]: site["value"].shape for site in filter(is_derived, sample_sites(first))}
        self._data = [site for site in sample_sites(first) if is_data(site)]
        self._observed = list(filter(is_pointwise, self._data))
        self.plate_depth = max(len(site["fn"].batch_shape) for site in sample_sites(first))
        # A measure of the work in one run, for sizing batches.
        self.cost = sum(site["value"].numel() for site in sample_sites(first))
        self.batch_size = max(1, _NUMBERS_PER_BATCH // self.cost)

    def check_observations(self) -> None:
        """Refuse data outside a fixed support. Pyro's own check is off while the model runs."""
        for site in self._data:
            is_outside = ~declared_support(site).check(site["value"])
            if not has_moving_support(site) and (is_outside & (site["mask"] is None or site["mask"])).any():
                raise DataError(
                    f"Some observations of {site['name']!r} are missing or lie outside its support, "
                    f"{declared_support(site)}. Correct or mask them, or choose another distribution."
                )

    # The joint density.

    def run(self, values: Values) -> Any:
        """The model's trace at one value of each latent variable."""
        return self._trace(lambda site: values[site["name"]].to(self.dtype))

    def draw_from_prior(self) -> dict[str, Tensor]:
        nodes = self._trace(lambda site: site["fn"].sample().to(self.dtype)).nodes
        return {latent.name: nodes[latent.name]["value"] for latent in self.latents}

    def log_joint(self, values: Values) -> Tensor:
        terms = (site_log_prob(site) for site in sample_sites(self.run(values)) if adds_to_density(site))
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
        """`site` or `site[i,j]`, for the latent variables and then the deterministic and reparameterised sites."""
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
        return torch.cat([by_observation(site, site["value"]) for site in self._observed]).numpy(force=True)

    def log_likelihood(self, parameters: Floats) -> Floats:
        """From (draw, parameter) to (draw, observation)."""
        self._check_has_observations()

        def pointwise(one: Values) -> Tensor:
            nodes = self.run(one).nodes
            terms = (site_log_prob(nodes[site["name"]]) for site in self._observed)
            return torch.cat([by_observation(*each) for each in zip(self._observed, terms, strict=True)])

        return self.map(pointwise, self.site_values(parameters))

    def predictions(self, parameters: Floats, *, seed: int) -> Floats:
        """From (draw, parameter) to predictive draws, (draw, observation)."""
        self._check_has_observations()
        values = self.site_values(parameters)
        rows = []
        with isolated_pyro(seed=seed, device=self.device):
            for number in range(len(parameters)):
                nodes = self.run({name: value[number] for name, value in values.items()}).nodes
                drawn = (nodes[site["name"]]["fn"].expand(row_shape(site)).sample() for site in self._observed)
                rows.append(torch.cat([by_observation(*each) for each in zip(self._observed, drawn, strict=True)]))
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
            free = torch.zeros(describe(site).free_shape, dtype=self.dtype, device=self.device)
            return transform_to(site["fn"].support)(free)

        trace = self._trace(place)
        for name, site in trace.nodes.items():
            if site["type"] == "param":
                raise InputError(
                    f"The model's `pyro.param` {name!r} has no prior, so it has no posterior. "
                    "Make it a `pyro.sample`, or a constant."
                )
        for site in filter(adds_to_density, sample_sites(trace)):
            if is_data(site):
                check_broadcasting(site)
            site_log_prob(site)
            if is_pointwise(site) and site["value"].dtype == torch.float32:
                with suppress(NotImplementedError):
                    site["fn"].sample()
        return trace

    def _trace(self, place: Callable[[Any], Tensor]) -> Any:
        # Blocked, so that a guide or a model can call this without the sites leaking into its own trace.
        with default_device(self.device), poutine.block(), poutine.trace() as tracer, _Place(place):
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
