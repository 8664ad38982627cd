"""What every family is: a density in portable arithmetic, and what a regression must know about it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from torchbayes.errors import DataError, InputError, check_choice, listing
from torchbayes.families.defaults import scaled_student_t
from torchbayes.families.distribution import UNBOUNDED, FamilyDistribution
from torchbayes.families.intervals import Bounds
from torchbayes.families.links import LINKS, Link
from torchbayes.families.moments import sample_sd
from torchbayes.families.parameter import Auxiliary
from torchbayes.families.row import Row
from torchbayes.families.tidying import with_outer_bins_censored, with_whole_counts
from torchbayes.families.truncation import Truncated
from torchbayes.formula.design import INTERVAL_CENSORED, LEFT_CENSORED, RIGHT_CENSORED, Design, Response
from torchbayes.formula.response import ResponseKind
from torchbayes.numerics.arrays import Floats, Integers
from torchbayes.numerics.ops import Value
from torchbayes.numerics.tails import Tails, other_tail
from torchbayes.priors import Prior

Mask = NDArray[np.bool_]

# What holds for one density, and need not for another.
_FOLLOW_FROM_DENSITY = (
    *("draw", "mean", "variance", "log_tails", "has_tails", "log_at_zero", "stein_kernel", "truncated_mean"),
    *("concave_links", "has_kink", "has_precise_zero", "to_gaussian", "from_gaussian", "equation"),
)


def observed(response: Response) -> Floats:
    if response.values is None:
        raise DataError(f"This needs the response {response.name!r}. Add it to the data.")
    return response.values


class Evidence(NamedTuple):
    rows: Mask
    ends: Integers  # See `Family.separable_ends`.
    where: str = ""  # The rows in words, if they are not simply all.


@dataclass(frozen=True)
class Family(ABC):
    """A distribution of the response, bound to the links of its parameters."""

    link: Link = None  # type: ignore[assignment]  # Of mu. It may be given by name, and by default is the first.
    other_links: tuple[tuple[str, Link], ...] = field(default=(), kw_only=True)  # Those that are not the default.

    name: ClassVar[str]
    equation: ClassVar[str] = ""  # As `print(model)` shows it.
    links: ClassVar[tuple[str, ...]]  # The default first.
    # The links under which the log density is concave in eta. Under any other, more starts are tried for the modes.
    concave_links: ClassVar[tuple[str, ...]] = ()
    has_kink: ClassVar[bool] = False  # Whether its gradient by eta jumps, so that differences of that are rough.
    has_precise_zero: ClassVar[bool] = False  # Whether `log_at_zero` is known to keep its digits.
    auxiliary: ClassVar[tuple[Auxiliary, ...]] = ()
    shares: ClassVar[tuple[str, int] | None] = None  # The name and size of a simplex, whose entries follow those.
    response_kind: ClassVar[ResponseKind] = "numeric"
    discrete: ClassVar[bool] = False
    support: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # The ends of the response's range.
    additions: ClassVar[frozenset[str]] = frozenset({"weights"})  # Beside those that its tails allow.
    required_additions: ClassVar[frozenset[str]] = frozenset()
    mu_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    on_log_scale: ClassVar[bool] = False  # Whether mu and sigma describe log(y).
    scaled_by_sigma: ClassVar[bool] = False  # Whether the information about eta is proportional to 1 / sigma².
    has_heavy_tails: ClassVar[bool] = False  # Whether far rows have little say about mu and sigma.

    def __init_subclass__(cls) -> None:
        """A user's class that changes the density of a finished family inherits nothing that follows from that."""
        parent = next((each for each in cls.__mro__ if _has_other_density(each, cls)), None)
        author = next(each for each in cls.__mro__ if "log_density" in vars(each))
        if parent is None or author.__module__.startswith("torchbayes."):
            return
        own = {name for each in cls.__mro__[: cls.__mro__.index(parent)] for name in vars(each)}
        for name in _FOLLOW_FROM_DENSITY:
            if name not in own and getattr(parent, name) is not getattr(Family, name):
                setattr(cls, name, _refusal(name, parent) if name in ("draw", "mean") else vars(Family)[name])

    def __post_init__(self) -> None:
        if not isinstance(self.link, Link):
            check_choice(f"{self.name} link", name := self.link or self.links[0], LINKS.keys() & self.links)
            object.__setattr__(self, "link", LINKS[name])

    @abstractmethod
    def log_density(self, y: Value, row: Row) -> Value:
        """log p(y), normalised, in portable arithmetic. NaN or -inf where the link's mean is invalid."""

    def log_tails(self, y: Value, row: Row) -> Tails:
        """log P(Y ≤ y) and log P(Y > y), in portable arithmetic, for a family that allows `cens` and `trunc`."""
        raise NotImplementedError(f"The {self.name} family has no tails.")

    def log_at_zero(self, row: Row) -> Value:
        """Of a count. A hurdle divides by 1 - p(0), so this must keep its digits as it nears 0."""
        return self.log_density(0 * row.eta, row)

    def tails_at_zero(self, row: Row) -> Tails:
        log_zero = self.log_at_zero(row)
        return Tails(log_zero, other_tail(log_zero))

    @abstractmethod
    def draw(self, rng: np.random.Generator, row: Row) -> Floats:
        """One response for each element of the row's arrays, which all have the same shape."""

    def mean(self, row: Row) -> Value:
        return self.link.mean(row.eta)

    def variance(self, row: Row) -> Value:
        raise NotImplementedError(f"A {self.name} response has no variance.")

    def stein_kernel(self, y: Floats, row: Row) -> Floats:
        """E[(Y - mean) 1(Y > y)] / p(y) (Ley, Reinert and Swan 2017). With it, a truncated mean needs no integral."""
        raise NotImplementedError

    def truncated_mean(self, row: Row, bounds: Bounds) -> Floats:
        truncated = Truncated(self, row, bounds)
        if type(self).stein_kernel is not Family.stein_kernel:
            return truncated.mean_by_stein_kernel(self.stein_kernel)
        return truncated.mean_by_tails()

    def variance_function(self, mu: Floats) -> Floats:
        """Roughly how the variance changes with mu, up to a factor. It weights the rows of a rough fit."""
        return np.ones_like(mu)

    def violations(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        """For each rule of the support: the rows that break it, and what the values must be, with advice."""
        low, high = self.support
        if self.discrete:
            yield (
                (y < 0) | (y != np.floor(y)),
                "a whole number of at least 0. Give the counts themselves, not rates or proportions.",
            )
        yield (y < low) | (y > high), f"from {low:g} to {high:g}. Correct or drop those rows."

    def allows(self, y: Floats, response: Response) -> Mask:
        return ~np.logical_or.reduce([~np.isfinite(y), *(broken for broken, _ in self.violations(y, response))])

    def rough_mu(self, response: Response) -> Floats:
        """A guess at each row's mu from that row alone."""
        return observed(response)

    def extremes(self, response: Response) -> tuple[Mask, Mask]:
        """The rows that are likeliest with mu as low as it can be, and as high."""
        censoring = np.zeros_like(observed(response)) if response.censoring is None else response.censoring
        return censoring == LEFT_CENSORED, censoring == RIGHT_CENSORED

    def evidence(self, response: Response, parameter: str) -> Evidence:
        """Which rows bear on a parameter's linear predictor, and which of them would have it infinite."""
        counts = [each > 0 for each in (response.weights, response.trials) if each is not None]
        rows = np.logical_and.reduce([np.ones(len(observed(response)), bool), *counts])
        return Evidence(rows, self.separable_ends(response) if parameter == "mu" else np.zeros(len(rows), np.int64))

    def stand_in(self, response: Response, number: int = 0) -> tuple["Family", Response]:
        """A plain family and response that say roughly the same of one mean. Estimates and starts come from them."""
        return self, response

    def other_intercepts(self, response: Response) -> tuple[float, ...]:
        """Values of mu's intercept near which the posterior may have other modes."""
        return ()

    def for_response(self, response: Response) -> Self:
        """The family, ready for these rows."""
        return self

    def for_formulas(self, parameters: tuple[str, ...]) -> Self:
        """The family, given that these of its parameters have formulas."""
        return self

    def of_mean(self, number: int) -> "Family":
        """The family whose link and default priors one of its means has."""
        return self

    def with_link(self, parameter: str, link: str) -> Self:
        check_choice(f"{self.name} parameter", parameter, ["mu", *(each.name for each in self.auxiliary)])
        if parameter == "mu":
            check_choice(f"{self.name} link", link, self.links)
            return replace(self, link=LINKS[link])
        check_choice(f"link of {parameter}", link, links := self.definition(parameter).links)
        others = {name: each for name, each in self.other_links if name != parameter}
        return replace(
            self, other_links=tuple(sorted((others | ({} if link == links[0] else {parameter: LINKS[link]})).items()))
        )

    def with_default_links(self) -> Self:
        return type(self)()

    @property
    def chosen_links(self) -> dict[str, str]:
        """That of mu, and any other that is not the default."""
        return {"mu": self.link.name} | {name: link.name for name, link in self.other_links}

    @property
    def share_names(self) -> tuple[str, ...]:
        """Of the entries of its simplex."""
        name, size = self.shares or ("", 0)
        return tuple(f"{name}[{number}]" for number in range(1, size + 1))

    @property
    def has_points(self) -> bool:
        """Whether a response that is otherwise continuous has some values with a probability of their own."""
        return False

    def learn(self, response: Response) -> tuple[float, ...]:
        """Numbers that it takes from the fitted response, and that come last in `Row.auxiliary`."""
        return ()

    def definition(self, name: str) -> Auxiliary:
        return next(each for each in self.auxiliary if each.name == name)

    def link_of(self, name: str) -> Link:
        """Of a parameter beside the mean."""
        return dict(self.other_links).get(name) or self.definition(name).default_link

    def start(self, name: str, response: Response) -> float:
        """A rough value of such a parameter."""
        plain, its_response = self.stand_in(response)
        if all(each.name != name for each in plain.auxiliary):
            plain, its_response = self, response
        return plain.definition(name).start(plain, its_response)

    @property
    def is_log_concave(self) -> bool:
        return self.link.name in self.concave_links

    @property
    def has_tails(self) -> bool:
        return type(self).log_tails is not Family.log_tails

    @property
    def allowed_additions(self) -> frozenset[str]:
        is_continuous = self.response_kind == "numeric" and not (
            self.discrete or self.required_additions or self.shares
        )
        implied = {"subset", *("cens", "trunc") * self.has_tails, *["mi"] * is_continuous}
        return frozenset(self.additions) | self.required_additions | implied

    @property
    def has_categories(self) -> bool:
        """Whether its mean has an entry for each category."""
        return self.response_kind in ("ordinal", "categorical", "columns")

    @property
    def has_several_means(self) -> bool:
        return self.response_kind in ("categorical", "columns")

    @property
    def has_columns(self) -> bool:
        """Whether a row's response is a number for each category. `log_density` gets them as a tuple."""
        return self.response_kind == "columns"

    @property
    def to_gaussian(self) -> Callable[[Any], Any] | None:
        """The map under which the response is exactly Normal(eta, sigma), if there is one."""
        return None

    @property
    def from_gaussian(self) -> Callable[[Any], Any] | None:
        return None

    def distribution(
        self,
        eta: Tensor | tuple[Tensor, ...],
        parameters: Sequence[Tensor],
        *,
        known: Tensor | None,
        censoring: Tensor | None = None,
        upper: Tensor | None = None,
        censored_rows: Tensor | None = None,
        bounds: Bounds = UNBOUNDED,
    ) -> FamilyDistribution:
        """The response's distribution. Rows are the last dimension, and `parameters` follow `auxiliary`.

        Two things save time: `upper=None` where no row is censored to an interval, and `censored_rows`, the
        positions at which `censoring` is not zero.
        """
        return FamilyDistribution(self, Row(eta, tuple(parameters), known), censoring, upper, censored_rows, bounds)

    def bounds(self, response: Response) -> Bounds:
        """From `trunc()`, whose own bounds are both inclusive. One that cuts nothing off is left out."""
        (low, high), start, end = self.support, None, None
        if (lb := response.lb) is not None:
            # A user's family may show that it is positive by its `violations` alone.
            cuts = (lb > low) & ((lb > 0) | (not self.discrete and self.allows(lb, response)))
            start = np.where(cuts, np.ceil(lb) - 1 if self.discrete else lb, -math.inf) if cuts.any() else None
        if (
            response.ub is not None
            and (cuts := response.ub < (high if response.trials is None else response.trials)).any()
        ):
            end = np.where(cuts, np.floor(response.ub) if self.discrete else response.ub, math.inf)
        return Bounds(start, end)

    def checked(self, design: Design) -> Design:
        """With the response as this family needs it. That is the same design, if nothing had to be rewritten."""
        given, (low, high) = design.response, self.support
        response = with_whole_counts(given) if self.discrete or given.trials is not None else given
        # An interval excludes its lower end, so one that takes in a count of 0 starts at -1.
        ends = (-1.0 if self.discrete else low if low > -math.inf else 0.0, high)
        response = with_outer_bins_censored(response, ends, lambda values: self.allows(values, given))
        self.check_response(response, design.row_labels)
        return design if response is given else design.with_response(response)

    def check_response(self, response: Response, row_labels: pd.Index) -> None:
        """Refuse values outside the support."""
        if response.values is None:
            return
        columns = {f"The response {response.name!r}": response.values}
        if response.upper is not None and np.any(response.censoring == INTERVAL_CENSORED):
            columns[f"The upper end of the censored response {response.name!r}"] = response.upper
        for subject, values in columns.items():
            rules = chain(
                zip(repeat(f"the {self.name} family"), self.violations(values, response)),
                zip(repeat("trunc()"), self._out_of_bounds(values, response)),
            )
            for under, (broken, rule) in rules:
                if broken.any():
                    shown = ", ".join(map(_cell_text, values[broken][:5]))
                    rows = f"row{'s' * (int(broken.sum()) > 1)} {listing(row_labels[broken])}"
                    raise DataError(f"{subject} is {shown} in {rows}, but under {under} it must be {rule}")

    def _out_of_bounds(self, y: Floats, response: Response) -> Iterator[tuple[Mask, str]]:
        advice = "Correct the bounds, or drop those rows."
        if response.lb is not None:
            yield y < response.lb, f"at least the lower bound. {advice}"
        if response.ub is not None:
            yield y > response.ub, f"at most the upper bound. {advice}"
        for bound, side in zip(self.bounds(response), (LEFT_CENSORED, RIGHT_CENSORED), strict=True):
            if bound is not None and response.censoring is not None:
                yield (response.censoring == side) & (y == bound), f"inside the bounds where it is censored. {advice}"

    def scaled_prior(self, response: Response, link: str, *, centred: bool = True, offset: float = 0.0) -> Prior:
        """brms's default for a parameter that has this link."""
        link = "log" if self.on_log_scale else link
        # brms takes no scale from a response that has missing values.
        values = observed(response) if response.is_missing is None else np.full(1, math.nan)
        return scaled_student_t(values, link, centred=centred, offset=offset)

    def default_intercept_prior(self, response: Response, *, offset: float = 0.0) -> Prior:
        """`offset` is the mean of mu's offset, which brms takes off the prior's location."""
        return self.scaled_prior(response, self.link.name, centred=False, offset=offset)

    def default_scale_prior(self, response: Response) -> Prior:
        """For the sd of group effects, before truncation at zero."""
        return self.scaled_prior(response, self.link.name)

    def working_response(self, response: Response) -> Floats:
        """A rough, finite value of eta for each row. Ask it of the `stand_in`."""
        mu = self.rough_mu(response)
        with np.errstate(all="ignore"):
            eta = np.asarray(self.link.forward(mu), dtype=float)
        low, high = self.link.limits or self.mu_range
        valid = np.isfinite(eta) & (mu > low) & (mu < high) & (response.weights is None or response.weights > 0)
        return np.where(valid, eta, np.median(eta[valid]) if valid.any() else 1.0)

    def rough_eta(self, response: Response) -> Floats:
        """A value for each row that shows how far eta varies."""
        return self.working_response(response)

    def separable_ends(self, response: Response) -> Integers:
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


def _has_other_density(parent: type, child: type[Family]) -> bool:
    density = getattr(parent, "log_density", Family.log_density)
    return issubclass(parent, Family) and density not in (Family.log_density, child.log_density)


def _refusal(method: str, parent: type) -> Callable[..., NoReturn]:
    """A model can be fitted without this method, so its absence is an error only when it is needed."""

    def refuse(family: Family, *arguments: object) -> NoReturn:
        raise InputError(
            f"{type(family).__name__} changes the density of {parent.__name__}, so it needs its own {method}(). "
            f"If the old one still holds, write `{method} = {parent.__name__}.{method}` in the class."
        )

    return refuse


def _cell_text(value: Floats) -> str:
    return f"({', '.join(map(_cell_text, value))})" if value.ndim else f"{value:.12g}"
