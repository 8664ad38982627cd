"""A prior on one number: its kind, its arguments and the interval that it is truncated to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchbayes.errors import InputError, PriorError, listing, suggestion
from torchbayes.numerics.inversion import invert_tails, tails_of_shares
from torchbayes.numerics.ops import Value
from torchbayes.numerics.tails import Tails, log_between
from torchbayes.priors.distribution import PriorDistribution
from torchbayes.priors.kinds import KINDS, OPTIONAL_ARGUMENTS, SIGNED_ARGUMENTS, Formulas

# SciPy inverts tail probabilities, not their logarithms, and some of its inverses are rough this far out.
_FAR_TAIL = math.log(1e-10)


@dataclass(frozen=True)
class Prior:
    """A distribution in Stan's spelling, truncated to (lower, upper).

    >>> prior = Prior("normal", (0, 2)).truncated(0, math.inf)
    >>> print(prior, prior.lower, round(prior.quantile(0.5), 3))
    normal(0, 2) 0.0 1.349
    """

    kind: str
    arguments: tuple[float, ...] = ()
    lower: float = -math.inf
    upper: float = math.inf

    def __post_init__(self) -> None:
        object.__setattr__(self, "arguments", tuple(float(value) + 0.0 for value in self.arguments))
        self._check_arguments()
        start, end = KINDS[self.kind].support(*self.arguments)
        if not start < end:
            raise PriorError(f"In the prior {self}, lower must be less than upper.")
        self._check_overlap((start, end), self.lower, self.upper)
        if self.is_constant and not self.lower < self.arguments[0] < self.upper:
            raise PriorError(f"{self} is not between {self.lower:g} and {self.upper:g}, where the parameter lies.")
        object.__setattr__(self, "lower", float(max(start, self.lower)))
        object.__setattr__(self, "upper", float(min(end, self.upper)))
        if not math.isfinite(self.log_constant):
            raise PriorError(
                f"The prior {self} is too extreme to compute between {self.lower:g} and {self.upper:g}. "
                "Choose milder arguments, or rescale the data."
            )

    def _check_arguments(self) -> None:
        check_kind(self.kind)
        names = KINDS[self.kind].arguments
        usage = f"{self.kind}({', '.join(names)})"
        names *= max(1, len(self.arguments)) if KINDS[self.kind].is_repeated else 1
        if len(self.arguments) != len(names):
            raise PriorError(
                f"The prior {usage} takes {len(names)} argument{'s' * (len(names) != 1)}, "
                f"but {self} has {len(self.arguments)}."
            )
        for name, value in zip(names, self.arguments, strict=True):
            if not math.isfinite(value):
                raise PriorError(f"In the prior {self}, {name} must be a finite number. The form is {usage}.")
            if name == "mean_R2" and value >= 1:
                raise PriorError(f"In the prior {self}, mean_R2 must be below 1.")
            if value <= 0 and name not in SIGNED_ARGUMENTS and not (value == 0 and name in OPTIONAL_ARGUMENTS):
                raise PriorError(f"In the prior {self}, {name} must be above 0. The form is {usage}.")

    def _check_overlap(self, support: tuple[float, float], lower: float, upper: float) -> None:
        if not max(lower, support[0]) < min(upper, support[1]):
            raise PriorError(
                f"The prior {self} has no mass between {lower:g} and {upper:g}, where the parameter lies. "
                "Choose a prior that covers that range."
            )

    def __str__(self) -> str:
        texts, defaults = [repr(value).removesuffix(".0") for value in self.arguments], KINDS[self.kind].defaults
        if len(defaults) == len(texts) > 0:  # Only what was chosen, by name.
            chosen = zip(defaults, self.arguments, texts, strict=True)
            named = (f"{name} = {text}" for name, value, text in chosen if value != defaults[name])
            return f"{self.kind}({', '.join(named)})"
        numbers = ", ".join(texts)
        return f"{self.kind}({numbers})" if numbers else self.kind

    @property
    def block_class(self) -> tuple[str, str] | None:
        return KINDS[self.kind].block_class

    @property
    def proper(self) -> bool:
        """A flat prior is proper only between two finite bounds."""
        return self.kind != "flat" or math.isfinite(self.upper - self.lower)

    @property
    def is_constant(self) -> bool:
        return self.kind == "constant"

    @property
    def is_shrinkage(self) -> bool:
        return bool(KINDS[self.kind].defaults)

    @property
    def is_unbounded(self) -> bool:
        return self.lower == -self.upper == -math.inf

    @property
    def location_and_scale(self) -> tuple[float, float]:
        """Of an unbounded prior. Every proper kind ends with these two, and a flat one is infinitely wide."""
        return (self.arguments[-2], self.arguments[-1]) if self.proper else (0.0, math.inf)

    def truncated(self, lower: float, upper: float) -> "Prior":
        """This prior on the part of its support that lies between the bounds."""
        self._check_overlap((self.lower, self.upper), lower, upper)
        return replace(self, lower=max(lower, self.lower), upper=min(upper, self.upper))

    def log_kernel(self, x: Value) -> Value:
        """The log density within the bounds, less `log_constant`, in portable arithmetic."""
        return 0 * x if self.kind == "flat" else self._formulas.log_kernel(x, *self.arguments)

    @cached_property
    def log_constant(self) -> float:
        """What normalises `log_kernel`, truncation included; zero for an improper prior."""
        if KINDS[self.kind].formulas is None:
            return -math.log(self.upper - self.lower) if self.kind == "flat" and self.proper else 0.0
        with np.errstate(all="ignore"):
            return float(self._formulas.log_normaliser(*np.array(self.arguments)) - self._log_mass)

    def log_density(self, x: ArrayLike) -> NDArray[np.float64]:
        """Normalised, and -inf outside the bounds."""
        values = np.asarray(x, dtype=float)
        with np.errstate(all="ignore"):
            inside = self.log_kernel(self._interior(values)) + self.log_constant
        return np.where((values < self.lower) | (values > self.upper), -np.inf, inside)

    def log_tails(self, x: Any) -> Tails:
        """Of the whole distribution, before truncation."""
        return self._formulas.log_tails(x, *np.array(self.arguments))

    def shares_beside(self, x: float) -> tuple[float, float]:
        """The shares of the prior that lie below and above x, which is within its bounds."""
        (start, end), here = self._cuts, self.log_tails(np.float64(x))
        below, above = (np.exp(log_between(*pair) - self._log_mass) for pair in ((start, here), (here, end)))
        return float(below), float(above)

    def quantile(self, p: ArrayLike) -> Any:
        """The value below which a share `p` of the prior lies: a float for a float, else an array."""
        shares = np.asarray(p, dtype=float)
        if not np.all((shares >= 0) & (shares <= 1)):
            raise InputError(f"A quantile's probability must lie between 0 and 1, not {p!r}.")
        if not self.proper:
            raise PriorError("A flat prior has no draws and no quantiles. Set a proper prior, such as 'normal(0, 10)'.")
        if self.is_constant:
            return np.full_like(shares, self.arguments[0])[()]
        if self.kind == "flat":
            values = self.lower + shares * (self.upper - self.lower)
        else:
            with np.errstate(all="ignore"):
                values = self._invert(shares)
        values = np.where(shares == 0, self.lower, np.where(shares == 1, self.upper, self._interior(values)))
        return values if values.ndim else float(values)

    def sample(self, rng: np.random.Generator, size: int | tuple[int, ...]) -> NDArray[np.float64]:
        """Exact draws, strictly within the bounds, by inverting the distribution function."""
        return np.asarray(self.quantile(rng.uniform(2.0**-54, 1, size)))

    def distribution(self, like: Tensor) -> PriorDistribution:
        """This prior as a scalar Pyro distribution, in float64 on the device of `like`."""
        return PriorDistribution(self, like.device)

    @property
    def _formulas(self) -> Formulas:
        formulas = KINDS[self.kind].formulas
        if formulas is None:
            if not self.block_class:
                raise PriorError(f"The prior {self} has no density. Use one that has, such as 'normal(0, 1)'.")
            what, key = self.block_class
            raise PriorError(f"{self} is a prior for {what}, so it suits only the class {key!r}.")
        return formulas

    def _interior(self, x: Any) -> Any:
        return np.clip(x, np.nextafter(self.lower, np.inf), np.nextafter(self.upper, -np.inf))

    @cached_property
    def _cuts(self) -> tuple[Tails, Tails]:
        """The tails of the whole distribution at the two bounds."""
        start, end = KINDS[self.kind].support(*self.arguments)
        return (
            _tails_at(self.kind, self.arguments, self.lower) if self.lower > start else Tails(-np.inf, 0.0),
            _tails_at(self.kind, self.arguments, self.upper) if self.upper < end else Tails(0.0, -np.inf),
        )

    @cached_property
    def _log_mass(self) -> float:
        return float(log_between(*self._cuts))

    def _invert(self, shares: NDArray[np.float64]) -> Any:
        target = tails_of_shares(*self._cuts, self._log_mass, shares)
        if self._log_mass < _FAR_TAIL:
            return invert_tails(self.log_tails, target, self.lower, self.upper)
        from scipy import stats

        whole, *given = self._formulas.in_scipy(stats, *self.arguments)
        on_left = target.below < target.above
        return np.where(on_left, whole.ppf(np.exp(target.below), *given), whole.isf(np.exp(target.above), *given))


def check_kind(name: str) -> None:
    if name not in KINDS:
        raise PriorError(f"Unknown prior {name!r}.{suggestion(name, KINDS)} Choose from {listing(KINDS, limit=20)}.")


def flat() -> Prior:
    return Prior("flat")


@lru_cache(maxsize=256)
def _tails_at(kind: str, arguments: tuple[float, ...], bound: float) -> Tails:
    """A model's many sds cut one distribution at one bound, and a tail can take a quadrature."""
    formulas = KINDS[kind].formulas
    assert formulas is not None
    return formulas.log_tails(np.float64(bound), *np.array(arguments))
