"""What the sites of a Pyro trace say: which are latent or observed, their shapes, and their densities."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from torchbayes.errors import DataError, InputError
from torchbayes.model.transforms import transform_to

_WRAPPERS = (MaskedDistribution, ExpandedDistribution, torch.distributions.Independent)
# Of the site that Pyro makes for the values that an `obs_mask` marks as missing.
MISSING_SUFFIX = "_unobserved"


@dataclass(frozen=True, eq=False)
class Latent:
    """A continuous latent variable."""

    name: str
    shape: torch.Size
    free_shape: torch.Size  # Unconstrained.
    event_dims: int
    plates: tuple[tuple[str, int, int], ...]  # Name, size and dimension.
    is_scale: bool  # Positive, so probably the spread of other variables.
    # Under `obs_mask`, the flattened batch's missing rows. The others have no density and no use, so no coordinates.
    rows: Tensor | None = None

    @property
    def size(self) -> int:
        return self.free_shape.numel() if self.rows is None else len(self.rows) * self._free_per_row

    def constrain(self, site: Any, piece: Tensor) -> tuple[Tensor, Tensor]:
        """From its coordinates to its value, and the log Jacobian."""
        if self.rows is not None:
            whole = piece.new_zeros(self._num_rows, self._free_per_row)
            piece = whole.index_put((self.rows,), piece.reshape(len(self.rows), self._free_per_row))
        transform, free = transform_to(site["fn"].support), piece.reshape(self.free_shape)
        if (value := transform(free)).shape != self.shape:
            raise InputError(
                f"The bounds of {self.name!r} depend on a discrete variable, so that cannot be summed out. "
                "Draw it within fixed bounds, and rescale it."
            )
        return value, self.by_row(transform.log_abs_det_jacobian(free, value)).sum()

    def unconstrain(self, site: Any, value: Tensor) -> Tensor:
        return self.by_row(transform_to(site["fn"].support).inv(value)).flatten()

    def log_padding(self, site: Any) -> Tensor:
        """A density for the rows without coordinates, which is standard normal when unconstrained."""
        transform, value = transform_to(site["fn"].support), site["value"]
        free = transform.inv(value)
        terms = (free.square() + math.log(2 * math.pi)) / 2, transform.log_abs_det_jacobian(free, value)
        return sum(self.by_row(term).sum() - term.sum() for term in terms)  # type: ignore[return-value]

    def by_row(self, tensor: Tensor) -> Tensor:
        """The part of a tensor, whose leading dimensions are the batch, that belongs to rows with coordinates."""
        return tensor if self.rows is None else tensor.reshape(self._num_rows, -1)[self.rows]

    @property
    def _num_rows(self) -> int:
        return math.prod(self.shape[: len(self.shape) - self.event_dims])

    @property
    def _free_per_row(self) -> int:
        return self.free_shape.numel() // self._num_rows


def is_discrete(site: Any) -> bool:
    """Of a latent variable. One that cannot be summed out is refused."""
    name, distribution = site["name"], site["fn"]
    if not distribution.support.is_discrete:
        return False
    if not distribution.has_enumerate_support:
        advice = "give it a `Categorical` distribution, or put its elements in a `pyro.plate` in place of `to_event`"
        if name.endswith(MISSING_SUFFIX):
            advice = "leave the missing values out with `poutine.mask` in place of `obs_mask`"
        raise InputError(
            f"The latent variable {name!r} is discrete, and Pyro cannot list its values to sum it out. "
            f"NUTS and SVI need gradients, so {advice}."
        )
    return True


def describe(site: Any) -> Latent:
    name, distribution = site["name"], site["fn"]
    support = distribution.support
    try:
        transform = transform_to(support)
    except NotImplementedError:
        raise InputError(f"The support of {name!r}, {support}, has no map from unconstrained space.") from None
    support = _innermost(support)
    is_scale = hasattr(support, "lower_bound") and not hasattr(support, "upper_bound")
    shape = torch.Size([*distribution.batch_shape, *distribution.event_shape])
    plates = tuple((frame.name, frame.size, frame.dim) for frame in site["cond_indep_stack"] if frame.vectorized)
    # Asked of a scalar map, torch would import SymPy to broadcast its bounds, which takes longer than a small fit.
    free_shape = torch.Size(transform.inverse_shape(shape)) if support.event_dim else shape
    rows = None
    if name.endswith(MISSING_SUFFIX) and torch.is_tensor(mask := site["mask"]):
        if np.broadcast_shapes(mask.shape, distribution.batch_shape) != distribution.batch_shape:
            raise InputError(
                f"The obs_mask of {name.removesuffix(MISSING_SUFFIX)!r} has the shape {tuple(mask.shape)}, but its "
                f"distribution has the batch shape {tuple(distribution.batch_shape)}. Put the site in a `pyro.plate`."
            )
        rows = mask.expand(distribution.batch_shape).flatten().nonzero()[:, 0]
    return Latent(name, shape, free_shape, distribution.event_dim, plates, is_scale and rows is None, rows)


def sample_sites(trace: Any) -> Iterator[Any]:
    return (site for site in trace.nodes.values() if site["type"] == "sample" and not site_is_subsample(site))


def adds_to_density(site: Any) -> bool:
    return not site["infer"].get("_deterministic")


def is_derived(site: Any) -> bool:
    """Whether its value is a function of other sites.

    `pyro.deterministic` makes such a site, and a reparameteriser leaves one in the place of a latent variable.
    Both are marked as observed, with a point mass as their distribution.
    """
    distribution = site["fn"]
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return site["is_observed"] and isinstance(distribution, dist.Delta)


def is_data(site: Any) -> bool:
    return site["is_observed"] and not is_derived(site) and not isinstance(site["fn"], dist.Unit)


def is_pointwise(site: Any) -> bool:
    return is_data(site) and bool(site["cond_indep_stack"])


def _innermost(support: Any) -> Any:
    return _innermost(support.base_constraint) if isinstance(support, constraints.independent) else support


def has_moving_support(site: Any) -> bool:
    """Whether its bounds are tensors, which can depend on a latent variable."""
    return any(map(torch.is_tensor, vars(_innermost(declared_support(site))).values()))


def declared_support(site: Any) -> Any:
    try:
        support = site["fn"].support
    except NotImplementedError:
        support = None
    # A user's own distribution need not declare one.
    return constraints.real if support is None or constraints.is_dependent(support) else support


def site_log_prob(site: Any) -> Tensor:
    value, mask = site["value"], site["mask"]
    if site["is_observed"] and torch.is_tensor(mask) and value.is_floating_point():
        # A masked NaN, the usual mark of a missing value, would still reach the gradient.
        is_hidden = value.isnan() & ~mask[(..., *[None] * site["fn"].event_dim)]
        value = torch.where(is_hidden, value.nanmedian(), value)
    try:
        log_prob = site["fn"].log_prob(value)
    except RuntimeError:
        if value.is_floating_point():
            raise
        # Some distributions of counts, such as Bernoulli, take them only as floats.
        log_prob = site["fn"].log_prob(value.double())
    if site["is_observed"] and has_moving_support(site):
        # Torch's formulas go on giving finite numbers outside the support.
        log_prob = torch.where(site["fn"].support.check(value), log_prob, -math.inf)
    return dist.util.scale_and_mask(log_prob, site["scale"], mask)


def check_broadcasting(site: Any) -> None:
    """Refuse observations that would each be counted several times, as a column is against a row of means.

    They may repeat along their plates where those are all the dimensions that the site has. Outside any plate, a
    single number may stand for a whole batch.
    """
    value, distribution = site["value"], site["fn"]
    event_dims = distribution.event_dim
    # A mask or a scale can be made of a column just as the observations can.
    others = {name: tuple(site[name].shape) for name in ("mask", "scale") if torch.is_tensor(site[name])}
    own = (*distribution.batch_shape, *distribution.event_shape)
    shapes = [value.shape, own, *((*each, *[1] * event_dims) for each in others.values())]
    try:
        whole = np.broadcast_shapes(*shapes)
    except ValueError:
        return  # The distribution's own `log_prob` is the judge of such shapes.
    given = (1,) * (len(whole) - value.dim()) + tuple(value.shape)
    plates = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    undeclared = {dim for dim in range(-len(whole), -event_dims) if whole[dim] > 1}
    undeclared -= {frame.dim - event_dims for frame in plates}
    if value.numel() == 1:
        is_wrong = bool(plates and undeclared)
    else:
        repeated = [dim for dim in range(-len(whole), 0) if given[dim] < whole[dim]]
        is_wrong = any(undeclared or dim >= -event_dims for dim in repeated)
    if is_wrong:
        place = "".join(f" in the plate {frame.name!r}" for frame in plates[:1])
        beside = "".join(f" and its {name} {shape}" for name, shape in others.items() if shape)
        raise DataError(
            f"The observations of {site['name']!r}{place} have the shape {tuple(value.shape)}, but its distribution "
            f"has {own}{beside}. These broadcast to {whole}, which counts each observation "
            f"{math.prod(whole) // value.numel():,} times. Give them the same shape, as `.squeeze(-1)` does for a "
            "column, or declare each dimension with a `pyro.plate`."
        )


def row_shape(site: Any) -> torch.Size:
    value, distribution = site["value"], site["fn"]
    return torch.Size(
        np.broadcast_shapes(value.shape[: value.dim() - distribution.event_dim], distribution.batch_shape)
    )


def by_observation(site: Any, tensor: Tensor) -> Tensor:
    """One number for each of a site's unmasked observations; for a vector observation, its mean."""
    shape = row_shape(site)
    event_shape = site["fn"].event_shape
    if event_shape and tensor.dim() > len(shape):
        tensor = tensor.double().reshape(*tensor.shape[: -len(event_shape)], math.prod(event_shape)).mean(-1)
    flat = tensor.double().expand(shape).flatten()
    return flat[site["mask"].expand(shape).flatten().nonzero()[:, 0]] if torch.is_tensor(site["mask"]) else flat
