"""Any Pyro model, seen as a function of one unconstrained vector."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from torchbayes.errors import DataError, InputError, listing
from torchbayes.model.batching import Batching, in_a_loop
from torchbayes.model.double_precision import DoublePrecision, converting
from torchbayes.model.enumeration import given_the_rest, held_at, summed_out
from torchbayes.model.pyro_handlers import Finished, FixedCentring, NoParameters, Place, Placing, all_rows
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.model.reported_sites import ReportedSites
from torchbayes.model.site_draws import draw_from
from torchbayes.model.trace_sites import (
    Latent,
    adds_to_density,
    by_observation,
    check_broadcasting,
    declared_support,
    describe,
    has_moving_support,
    is_data,
    is_discrete,
    is_pointwise,
    row_shape,
    sample_sites,
    site_log_prob,
)
from torchbayes.numerics.arrays import Floats
from torchbayes.parameters import Values

_NUMBERS_PER_BATCH = 1_000_000
_MOST_DIMENSIONS = 64  # Of any tensor.


class PyroProgram:
    """A Pyro model that takes no arguments. Its `latents` are continuous, and any discrete ones are summed out.

    Methods that take tensors must be called inside `isolated_pyro`. Those that take arrays see to it.
    """

    def __init__(self, model: Callable[[], object], device: torch.device | str = "cpu") -> None:
        self.model, self.device = model, torch.device(device)
        self.discrete: tuple[str, ...] = ()
        with isolated_pyro(), self.converting():
            with all_rows() as subsampled:
                self.subsampled_plates: tuple[str, ...] = ()
                sites = list(sample_sites(first := self._prototype()))
            self.subsampled_plates = tuple(subsampled)
            hidden = [site for site in sites if not site["is_observed"]]
            self.discrete = tuple(site["name"] for site in hidden if is_discrete(site))
            latents = [describe(site) for site in hidden if not is_discrete(site)]
            self.size = sum(latent.size for latent in latents)
            if not self.size:
                which = f": {listing(self.discrete)} is discrete" if self.discrete else ""
                raise InputError(
                    f"The Pyro model has no latent variable that is continuous{which}. "
                    "Add a `pyro.sample` without `obs`."
                )
            self._last = latents[-1].name
            # Scales and then the small sites come first: a guide lets later coordinates depend on the first few.
            self.latents = tuple(sorted(latents, key=lambda latent: (not latent.is_scale, latent.size)))
            self.data_sites = list(filter(is_data, sites))
            self._observed = list(filter(is_pointwise, self.data_sites))
            self.plate_depth = max(len(site["fn"].batch_shape) for site in sites)
            self._row_depth = max([self.plate_depth, *(len(row_shape(site)) for site in self.data_sites)])
            self.reported = ReportedSites(latents, first, self._enumerated(first) if self.discrete else first)
            # A measure of the work in one run.
            self.cost = sum(site["value"].numel() for site in sites)

    def check_observations(self) -> None:
        """Refuse data outside a fixed support. Pyro's own check is off while the model runs."""
        for site in self.data_sites:
            with self.converting():
                is_outside = ~declared_support(site).check(site["value"]) & (site["mask"] is None or site["mask"])
            if not has_moving_support(site) and is_outside.any():
                raise DataError(
                    f"Some observations of {site['name']!r} are missing or lie outside its support, "
                    f"{declared_support(site)}. Correct or mask them, or choose another distribution."
                )

    # Runs of the model.

    def converting(self) -> AbstractContextManager[DoublePrecision]:
        """For all that touches the model's tensors, some of which its distributions keep as they were given."""
        return converting(self.device)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """For the model, or a guide of it: in double precision, on the device, and with all its rows."""
        with self.converting(), all_rows() if self.subsampled_plates else nullcontext():
            yield

    def trace(self, place: Placing, model: Callable[[], object] | None = None) -> Any:
        """`place` gives each latent variable its value. It can end the run by raising `Finished`."""
        with ExitStack() as stack:
            # Blocked, so that a guide or a model can call this without the sites leaking into its own trace.
            for context in (suppress(Finished), self.prepared(), poutine.block(), tracer := poutine.trace()):
                stack.enter_context(context)
            if self.discrete:
                stack.enter_context(poutine.enum(first_available_dim=-1 - self._row_depth))
            with NoParameters(), FixedCentring(), Place(place):
                (model or self.model)()
        return tracer.trace

    def run(self, values: Values) -> Any:
        """The model's trace at one value of each continuous latent variable."""
        return self.trace(lambda site: None if site["name"] in self.discrete else values[site["name"]].double())

    def _until_placed(
        self, place: Callable[[Any, Latent], Tensor], discrete: Placing = lambda site: None
    ) -> dict[str, Tensor]:
        """Each latent's value. The model is not run past the last, which spares most of a likelihood."""
        values: dict[str, Tensor] = {}

        def note(site: Any) -> Tensor | None:
            if (name := site["name"]) in self.discrete:
                return discrete(site)
            values[name] = place(site, self._by_name[name])
            if name == self._last:
                raise Finished
            return values[name]

        self.trace(note)
        return values

    @cached_property
    def _by_name(self) -> dict[str, Latent]:
        return {latent.name: latent for latent in self.latents}

    # The joint density.

    def log_joint(self, values: Values, padded: Collection[str] = ()) -> Tensor:
        """In the `padded` sites, rows that `obs_mask` leaves unused get a density, for a guide that draws them too."""
        with self.converting():
            trace, own = self.run(values), (each for each in self.latents if each.rows is not None)
            padding = sum(each.log_padding(trace.nodes[each.name]) for each in own if each.name in padded)
            return summed_out(trace, _terms(trace), self._depth) + padding

    def log_density(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Of an unconstrained vector, and the parameters there, from one run of the model."""
        place, log_jacobians = self._placing(point)
        with self.converting():
            trace = self.trace(
                lambda site: None if site["name"] in self.discrete else place(site, self._by_name[site["name"]])
            )
            return summed_out(trace, _terms(trace), self._depth) + sum(log_jacobians), self.reported.flatten(trace)

    def constrain(self, point: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """From one unconstrained vector to each latent's value, and the log Jacobian.

        This runs the model, since one variable's support can depend on another's value.
        """
        place, log_jacobians = self._placing(point)
        return self._until_placed(place), sum(log_jacobians)  # type: ignore[return-value]

    def constrain_batch(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The same for (point, coordinate). It needs no `isolated_pyro`, so a fitted guide can call it."""
        with pyro.validation_enabled(False):
            return self.batched(self.constrain)(points)

    def unconstrain(self, values: Values) -> Tensor:
        """The inverse of `constrain`."""
        return self._point(lambda site: values[site["name"]].double())

    def point_from_prior(self) -> Tensor:
        def draw(site: Any) -> Tensor:
            return draw_from(site["fn"])

        return self._point(draw, draw)

    def _point(self, value_of: Callable[[Any], Tensor], discrete: Placing = lambda site: None) -> Tensor:
        pieces = {}

        def place(site: Any, latent: Latent) -> Tensor:
            pieces[latent.name] = latent.unconstrain(site, value := value_of(site))
            return value

        self._until_placed(place, discrete)
        return torch.cat([pieces[latent.name] for latent in self.latents])

    def _placing(self, point: Tensor) -> tuple[Callable[[Any, Latent], Tensor], list[Tensor]]:
        """A function that constrains each latent's part of the point, and a list to which it adds the log Jacobian."""
        pieces = dict(zip(self._by_name, point.split([latent.size for latent in self.latents]), strict=True))
        log_jacobians = []

        def place(site: Any, latent: Latent) -> Tensor:
            value, log_jacobian = latent.constrain(site, pieces[latent.name])
            log_jacobians.append(log_jacobian)
            return value

        return place, log_jacobians

    @property
    def _depth(self) -> int:
        """The dimensions that a site's log density can have without any being a discrete variable's."""
        return self._row_depth if self.discrete else _MOST_DIMENSIONS

    # Batches.

    @cached_property
    def largest_tensor(self) -> int:
        """The most numbers in any tensor that depends on the latent variables, in one run."""
        with isolated_pyro(), self.converting() as mode:
            self.log_density(torch.zeros(self.size, requires_grad=True))
        return mode.largest

    @property
    def footprint(self) -> int:
        """For sizing batches. A covariance matrix can be far larger than any site."""
        return max(self.cost, self.largest_tensor)

    @property
    def batch_size(self) -> int:
        return max(1, _NUMBERS_PER_BATCH // self.footprint)

    @cached_property
    def batched(self) -> Batching:
        """Maps a function of one point over a batch."""
        points = torch.zeros(2, self.size, dtype=torch.float64, device=self.device)
        return Batching(self.device, self.log_density, points)

    @property
    def can_batch(self) -> bool:
        return not self.batched.obstacle

    def map(self, function: Callable[[Values], Tensor], values: Values, *, seed: int | None = None) -> Floats:
        """Apply a function of one draw to many. One that draws random numbers is given a seed."""
        size = self.batch_size

        def run(mapped: Callable[[Any], Any]) -> Floats:
            chunks = zip(*(value.split(size) for value in values.values()), strict=True)
            with isolated_pyro(seed=seed or 0, device=self.device), torch.no_grad():
                return torch.cat([mapped(dict(zip(values, each, strict=True))).cpu() for each in chunks]).numpy()

        # Some of torch's samplers cannot be batched.
        with suppress(*(() if seed is None else (RuntimeError,))):
            return run(self.batched(function))
        return run(in_a_loop(function))

    # Draws, as a fit holds them.

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return self.reported.names

    def parameters(self, values: Values) -> Floats:
        """From the latents' values, with one leading dimension, to (draw, parameter)."""
        return self.map(lambda one: self.reported.flatten(self.run(one)), values)

    def site_values(self, parameters: Floats) -> dict[str, Tensor]:
        """The inverse of `parameters`."""
        return self.reported.unflatten(parameters, self._by_name)

    @property
    def observed(self) -> Floats | None:
        """The observations that lie in plates, end to end. None if there are none."""
        if not self._observed:
            return None
        with self.converting():
            return torch.cat([by_observation(site, site["value"]) for site in self._observed]).numpy(force=True)

    def log_likelihood(self, parameters: Floats) -> Floats:
        """From (draw, parameter) to (draw, observation)."""
        names = [site["name"] for site in self.pointwise_sites()]

        def pointwise(one: Values) -> Tensor:
            with self.converting():
                terms = given_the_rest(trace := self.run(one), _terms(trace), names, self._depth)
                return torch.cat([by_observation(*each) for each in zip(self._observed, terms, strict=True)])

        return self.map(pointwise, self.site_values(parameters))

    def predictions(self, parameters: Floats, *, seed: int) -> Floats:
        """From (draw, parameter) to predictive draws, (draw, observation). Discrete latents are drawn afresh."""
        sites = self.pointwise_sites()

        def predict(one: Values) -> Tensor:
            with self.converting():
                nodes = self.trace(
                    lambda site: one[site["name"]] if site["name"] in one else draw_from(site["fn"])
                ).nodes
                drawn = (draw_from(nodes[site["name"]]["fn"].expand(row_shape(site))) for site in sites)
                return torch.cat([by_observation(*each) for each in zip(sites, drawn, strict=True)])

        return self.map(predict, self.site_values(parameters), seed=seed)

    def pointwise_sites(self) -> list[Any]:
        if not self._observed:
            raise InputError(
                "The model has no observations in a plate, so they cannot be taken one by one. "
                "Put the `pyro.sample(..., obs=...)` inside `with pyro.plate(...)`."
            )
        return self._observed

    # The first runs, which find the sites.

    def _prototype(self) -> Any:
        def place(site: Any) -> Tensor:
            if is_discrete(site):
                return site["fn"].sample()
            return (latent := describe(site)).constrain(site, torch.zeros(latent.size))[0]

        trace = self.trace(place)
        for site in filter(adds_to_density, sample_sites(trace)):
            if is_data(site):
                check_broadcasting(site)
            site_log_prob(site)
        return trace

    def _enumerated(self, first: Any) -> Any:
        """The same run with every value of the discrete variables, which must agree with it at the values it had."""
        values = {name: site["value"] for name, site in first.nodes.items() if site["type"] == "sample"}
        advice = (
            f"The discrete {listing(self.discrete)} cannot be summed out. The model must take all its values at once, "
            "along a new dimension on the left: index from the right or with `Vindex`, declare each batch dimension "
            "with a `pyro.plate`, and neither branch on it nor combine its rows."
        )
        try:
            trace = self.run(values)
            held = held_at(trace, _terms(trace), {name: values[name] for name in self.discrete})
            found = summed_out(trace, held, self._depth)
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError, NotImplementedError) as error:
            raise InputError(f"{advice} It failed with: {str(error).splitlines()[0]}") from error
        if not np.isclose(found.item(), summed_out(first, _terms(first), _MOST_DIMENSIONS).item(), equal_nan=True):
            raise InputError(advice)
        return trace


def _terms(trace: Any) -> dict[str, Tensor]:
    return {site["name"]: site_log_prob(site) for site in sample_sites(trace) if adds_to_density(site)}
