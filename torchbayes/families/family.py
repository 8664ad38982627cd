"""What every family is: a density in portable arithmetic, and what a regression must know about it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from torchbayes.errors import DataError, listing
from torchbayes.families.defaults import scaled_student_t
from torchbayes.families.distribution import FamilyDistribution, Row
from torchbayes.families.links import Link
from torchbayes.families.moments import Estimate, Residuals, sample_sd
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, RIGHT_CENSORED, Response
from torchbayes.numerics.arrays import Floats
from torchbayes.numerics.ops import Value, exp, log
from torchbayes.numerics.tails import Tails
from torchbayes.priors import Prior

Mask = NDArray[np.bool_]


def observed(response: Response) -> Floats:
    if response.values is None:
        raise DataError(f"This needs the response {response.name!r}. Add it to the data.")
    return response.values


@dataclass(frozen=True)
class Auxiliary:
    """A parameter beside the mean."""

    name: str
    default_prior: Callable[["Family", Response], Prior]
    default_intercept_prior: Callable[["Family", Response], Prior]  # Under a formula.
    initial: Callable[["Family", Response], float]  # A rough value within the bounds, to start from.
    lower: float = 0.0
    upper: Callable[[Response], float] = lambda response: math.inf
    is_shift: bool = False  # Whether mu is the mean of log(y - this).
    # What the data say of it, so that a default prior can be widened where it would fight them.
    estimate: Callable[[Residuals], Estimate] | None = None
    is_precision: bool = False  # Whether its default fights small residuals, and not large ones.

    def from_eta(self, eta: Value) -> Value:
        return self.lower + exp(eta)

    def to_eta(self, value: Value) -> Value:
        return log(value - self.lower)

    @property
    def link_text(self) -> str:
        return f"log({self.name}{f' - {self.lower:g}' * bool(self.lower)})"


@dataclass(frozen=True)
class Family(ABC):
    """A distribution of the response, bound to the link of its parameter `mu`."""

    link: Link

    name: ClassVar[str]
    equation: ClassVar[str]
    links: ClassVar[tuple[str, ...]]  # The default first.
    # The links under which the log density is concave in eta. Under any other, more starts are tried for the modes.
    concave_links: ClassVar[tuple[str, ...]] = ()
    auxiliary: ClassVar[tuple[Auxiliary, ...]] = ()  # At most two.
    response_kind: ClassVar[Literal["numeric", "binary", "ordinal"]] = "numeric"
    discrete: ClassVar[bool] = False
    additions: ClassVar[frozenset[str]] = frozenset({"weights", "cens"})
    required_additions: ClassVar[frozenset[str]] = frozenset()
    mu_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    on_log_scale: ClassVar[bool] = False  # Whether mu and sigma describe log(y).
    scaled_by_sigma: ClassVar[bool] = False  # Whether the information about eta is proportional to 1 / sigma².
    has_heavy_tails: ClassVar[bool] = False  # Whether far rows have little say about mu and sigma.

    @abstractmethod
    def log_density(self, y: Value, row: Row) -> Value:
        """log p(y), normalised, in portable arithmetic. NaN or -inf where the link's mean is invalid."""

    def log_tails(self, y: Value, row: Row) -> Tails:
        """log P(Y ≤ y) and log P(Y > y), in portable arithmetic, for a family that allows `cens`."""
        raise NotImplementedError(f"The {self.name} family has no censoring.")

    @abstractmethod
    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        """One response for each element of the row's arrays, which all have the same shape."""

    def mean(self, row: Row) -> Tensor:
        return self.link.mean(row.eta)

    def variance(self, row: Row) -> Tensor:
        raise NotImplementedError(f"A {self.name} response has no variance.")

    def variance_function(self, mu: Floats) -> Floats:
        """Roughly how the variance changes with mu, up to a factor. It weights the rows of a rough fit."""
        return np.ones_like(mu)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        """For each rule of the support: the rows that break it, and what the values must be, with advice."""
        return iter(())

    def rough_mu(self, response: Response) -> Floats:
        """A guess at each row's mu from that row alone."""
        return observed(response)

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        """The rows that are likeliest with mu as low as it can be, and as high."""
        censoring = np.zeros_like(observed(response)) if response.censoring is None else response.censoring
        return censoring == LEFT_CENSORED, censoring == RIGHT_CENSORED

    def known(self, response: Response) -> Floats:
        """The number that the data give for each row: trials, standard error, or number of categories.

        New data may have no response to count the rows by. The result then has one element, and broadcasts.
        """
        given = response.se if response.trials is None else response.trials
        return np.zeros(1 if response.values is None else len(response.values)) if given is None else given

    def definition(self, name: str) -> Auxiliary:
        return next(each for each in self.auxiliary if each.name == name)

    @property
    def is_log_concave(self) -> bool:
        return self.link.name in self.concave_links

    @property
    def num_inputs(self) -> int:
        """How many numbers of a row depend on the model's parameters."""
        return 1 + len(self.auxiliary)

    @property
    def to_gaussian(self) -> Callable[[Any], Any] | None:
        """The map under which the response is exactly Normal(eta, sigma), if there is one."""
        return None

    @property
    def from_gaussian(self) -> Callable[[Any], Any] | None:
        return None

    def distribution(
        self,
        eta: Tensor,
        parameters: Sequence[Tensor],
        *,
        known: Tensor | None,
        censoring: Tensor | None = None,
        upper: Tensor | None = None,
        censored_rows: Tensor | None = None,
    ) -> FamilyDistribution:
        """The response's distribution. Rows are the last dimension, and `parameters` follow `auxiliary`.

        Three things save time: `known=None` where it is all zeros, `upper=None` where no row is censored to
        an interval, and `censored_rows`, the positions at which `censoring` is not zero.
        """
        return FamilyDistribution(self, Row(eta, tuple(parameters), known), censoring, upper, censored_rows)

    def check_response(self, response: Response, row_labels: pd.Index) -> None:
        """Refuse values outside the support."""
        if response.values is None:
            return
        columns = {f"The response {response.name!r}": response.values}
        if response.upper is not None and np.any(response.censoring == INTERVAL_CENSORED):
            columns[f"The upper end of the censored response {response.name!r}"] = response.upper
        for subject, values in columns.items():
            for broken, rule in self.violations(values, response):
                if broken.any():
                    shown = ", ".join(f"{value:.12g}" for value in values[broken][:5])
                    raise DataError(
                        f"{subject} is {shown} in "
                        f"row{'s' * (int(broken.sum()) > 1)} {listing(row_labels[broken])}, but under the "
                        f"{self.name} family it must be {rule}"
                    )

    def scaled_prior(self, response: Response, link: str, *, centred: bool = True, offset: float = 0.0) -> Prior:
        """brms's default for a parameter that has this link."""
        link = "log" if self.on_log_scale else link
        return scaled_student_t(observed(response), link, centred=centred, offset=offset)

    def default_intercept_prior(self, response: Response, *, offset: float = 0.0) -> Prior:
        """`offset` is the mean of mu's offset, which brms takes off the prior's location."""
        return self.scaled_prior(response, self.link.name, centred=False, offset=offset)

    def default_scale_prior(self, response: Response) -> Prior:
        """For the sd of group effects, before truncation at zero."""
        return self.scaled_prior(response, self.link.name)

    def working_response(self, response: Response) -> Floats:
        """A rough, finite value of eta for each row."""
        mu = self.rough_mu(response)
        with np.errstate(all="ignore"):
            eta = np.asarray(self.link.forward(mu), dtype=float)
        low, high = self.link.limits or self.mu_range
        valid = np.isfinite(eta) & (mu > low) & (mu < high)
        return np.where(valid, eta, np.median(eta[valid]) if valid.any() else 1.0)

    def rough_eta(self, response: Response) -> Floats:
        """A value for each row that shows how far eta varies."""
        return self.working_response(response)

    def separable_ends(self, response: Response) -> NDArray[np.int64]:
        """+1 for a row whose likelihood rises for ever with eta, -1 for one where it rises as eta falls."""
        lowest, highest = self.extremes(response)
        if self.link.limits is None:
            return np.zeros(len(lowest), np.int64)
        (start, end), (low, high) = self.link.limits, self.mu_range
        return (highest & (end <= high)).astype(np.int64) - (lowest & (start >= low))

    def rope_scale(self, response: Response) -> float:
        """Half the width of the default region of practical equivalence (Kruschke 2018; bayestestR)."""
        if self.link.name == "identity":
            values = observed(response) if response.trials is None else self.rough_mu(response)
            return 0.1 * sample_sd(np.log(values) if self.on_log_scale else values, response.weights)
        if self.link.name == "log" and self.mu_range[0] < 0:
            return 0.01
        return 0.1 * math.pi / math.sqrt(3) if self.link.name == "logit" else 0.1
