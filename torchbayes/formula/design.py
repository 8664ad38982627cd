"""A formula and a table, as arrays and names. Nothing above this layer reads a DataFrame's columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from torchbayes.errors import InputError, listing
from torchbayes.numerics.arrays import Floats, Integers

T = TypeVar("T")

# brms's codes.
LEFT_CENSORED, OBSERVED, RIGHT_CENSORED, INTERVAL_CENSORED = -1, 0, 1, 2
# The labels of the `Special` columns of cs(), and of the indicators of the levels in thres(gr = ).
CATEGORY_SPECIFIC, THRESHOLD_SETS = "cs", "thres"


def qualified(parameter: str, response: str, *, is_nonlinear: bool = False) -> str:
    """A parameter's name among several responses, as in brms.

    >>> qualified("mu", ""), qualified("mu", "y"), qualified("sigma", "y"), qualified("a", "y", is_nonlinear=True)
    ('mu', 'y', 'sigma_y', 'y_a')
    """
    parts = (response, parameter) if is_nonlinear else (parameter * (parameter != "mu"), response)
    return "_".join(filter(None, parts)) or "mu"


def only_one(items: Sequence[T], names: Iterable[str]) -> T:
    """For code that is written for one response."""
    if len(items) > 1:
        raise InputError(
            f"This works on one response at a time. Pass response=, with one of {listing(list(names), 20)}."
        )
    return items[0]


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """All that one grouping factor adds to one linear predictor: `matrix[row] @ effects[index[row]]`."""

    group: str  # As typed: "Subject", "batch:cask".
    levels: tuple[str, ...]
    coefficients: tuple[str, ...]  # "Intercept", "Days".
    # Sizes of the runs of coefficients that are correlated: (2,) for (x | g), and (1, 1) for (x || g).
    blocks: tuple[int, ...]
    index: Integers  # (row,). In new data, levels that the fit never saw count on from len(levels).
    matrix: Floats  # (row, coefficient)
    others: tuple[tuple[Integers, Floats], ...] = ()  # Under mm(), the index and matrix of each further member.
    covariance: Floats | None = None  # (level, level), under `cov =`.
    is_student: bool = False
    shared_as: str | None = None  # The p of (1 | p | g).
    # Under `by =`, the coefficients come once for each of its levels. A level of the group uses only one such copy,
    # whose number this is, and the matrix is zero in the others.
    copy_of_level: Integers | None = None
    reported_coefficients: tuple[str, ...] = ()  # Those of one copy, without its name.
    is_latent: bool = (
        False  # Whether it stands for the unknown part of me() or mi(), and so is no factor of the user's.
    )

    def __post_init__(self) -> None:
        if self.copy_of_level is None:
            object.__setattr__(self, "reported_coefficients", self.coefficients)

    @property
    def members(self) -> tuple[tuple[Integers, Floats], ...]:
        return (self.index, self.matrix), *self.others

    @property
    def num_effects(self) -> int:
        return len(self.levels) * len(self.coefficients)

    @property
    def is_plain(self) -> bool:
        """Whether its levels' effects are normal and independent of all others, and each row has one level."""
        return not (self.others or self.is_student or self.shared_as or self.covariance is not None)

    def reported(self, effects: np.ndarray) -> np.ndarray:
        """From (..., level, coefficient) to the coefficients that each level uses."""
        if self.copy_of_level is None:
            return effects
        size = len(self.reported_coefficients)
        return effects[..., np.arange(len(self.levels))[:, None], size * self.copy_of_level[:, None] + np.arange(size)]

    def take(self, rows: Integers | slice) -> Self:
        return self._with_members([(index[rows], matrix[rows]) for index, matrix in self.members])

    @property
    def used_levels(self) -> Integers:
        return np.unique(np.concatenate([index for index, _ in self.members]))

    def among(self, levels: Integers) -> Self:
        """With indices that count only these levels, which are in rising order."""
        return self._with_members([(np.searchsorted(levels, index), matrix) for index, matrix in self.members])

    def _with_members(self, members: list[tuple[Integers, Floats]]) -> Self:
        return replace(self, index=members[0][0], matrix=members[0][1], others=tuple(members[1:]))


def is_nested(inner: Integers, outer: Integers) -> bool:
    """Given each row's level of two factors: whether all rows of a level of `inner` have the same level of `outer`."""
    parents = np.empty(inner.max() + 1, outer.dtype)
    parents[inner] = outer
    return bool((parents[inner] == outer).all())


@dataclass(frozen=True, eq=False)
class Special:
    """The columns of a term that has parameters of its own."""

    function: str  # "mo"
    label: str  # "mo(Age)"
    matrix: Floats  # (row, column)
    names: tuple[str, ...] = ()  # Of the columns, where parameters are named after them.
    details: Any = None  # Whatever else its term needs, which must not depend on the rows.


@dataclass(frozen=True, eq=False)
class Predictor:
    """The linear predictor of one parameter of the family."""

    # "mu", "muHigh", or the left side of a formula. Unless it is of the design's only response, this is its `label`.
    parameter: str
    has_intercept: bool  # False under `0 + x`, and under `0 + Intercept`, where it is a column like any other.
    coefficients: tuple[str, ...]  # "Days", "GenderM", "zBase:Trt".
    matrix: Floats  # (row, coefficient), not centred, and without the intercept.
    offset: Floats  # (row,), zero where there is none.
    groups: tuple[GroupTerm, ...]  # One for each grouping factor, sorted by its name.
    specials: tuple[Special, ...] = ()
    is_mean: bool = True  # Whether it is of mu, or of one category's mu.
    crossed: frozenset[str] = frozenset()  # The names of columns that come from an interaction with a factor.
    owner: str = ""  # In a model of several responses, the name of its own.
    role: str = ""  # What that response calls it.
    is_nonlinear: bool = False  # Whether it is a parameter of a non-linear formula.
    is_latent: bool = False  # Whether it holds a variable of me() or mi(), and belongs to no response.
    series: Any = None  # The `SeriesFormula` among its terms, if there is one.

    def __post_init__(self) -> None:
        if not self.role:
            object.__setattr__(self, "role", self.parameter)

    @property
    def label(self) -> str:
        """As the names of its parameters have it."""
        return qualified(self.role, self.owner, is_nonlinear=self.is_nonlinear)

    @property
    def is_of_location(self) -> bool:
        """Whether it goes into a mean. The plain classes of priors, such as `b`, reach these."""
        return self.is_mean or self.is_nonlinear

    def special(self, label: str) -> Special:
        return next(each for each in self.specials if each.label == label)

    def take(self, rows: Integers | slice) -> Self:
        groups = tuple(term.take(rows) for term in self.groups)
        specials = tuple(replace(each, matrix=each.matrix[rows]) for each in self.specials)
        return replace(self, matrix=self.matrix[rows], offset=self.offset[rows], groups=groups, specials=specials)


@dataclass(frozen=True, eq=False)
class Response:
    """The left side of the formula. Every array is (row,), and is None where it was not asked for."""

    name: str  # As typed: "RT", "log(RT)".
    values: Floats | None  # Binary: 0 or 1. Categories: 1 to len(levels). From cbind(): (row, level).
    levels: tuple[str, ...] = ()  # Its categories or columns, if it has any. A binary one has them if given as text.
    trials: Floats | None = None
    se: Floats | None = None
    se_with_sigma: bool = False  # `se(x, sigma = TRUE)`
    weights: Floats | None = None
    censoring: Floats | None = None  # The codes above.
    upper: Floats | None = None  # Given with `censoring`: an interval's upper end, and `values` elsewhere.
    lb: Floats | None = None  # From trunc(). They may be infinite.
    ub: Floats | None = None
    decision: Floats | None = None  # From dec(): 1 for the upper boundary, and 0 for the lower.
    covariate: Floats | None = None  # From vreal() or vint().
    num_categories: Floats | None = None  # Under thres(gr = ), that of the row's level,
    threshold_set: Floats | None = None  # and the number of that level.
    is_missing: Floats | None = None  # From mi(): 1 where `values` has a stand-in, and the weight is 0.
    is_outside: Floats | None = None  # From subset(): 1 where the whole row is a stand-in, and the weight is 0.
    series: Floats | None = None  # From ar() and its kind: a number for each series,
    time: Floats | None = None  # and one that orders its rows.
    past: Floats | None = None  # In place of `values` for a prediction of a series. NaN where it is not known.
    times: tuple[str, ...] = ()  # Under unstr(), the labels that `time` numbers.
    label: str = ""  # Its name in a model of several responses.

    @property
    def known(self) -> Floats:
        """The one number that a family gets from the data for each row, beside the response. It broadcasts."""
        given = (self.trials, self.se, self.decision, self.covariate, self.num_categories)
        return next((each for each in given if each is not None), np.full(1, float(len(self.levels))))

    @property
    def columns(self) -> dict[str, Floats]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def take(self, rows: Integers | slice) -> Self:
        arrays = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, **arrays)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Design:
    """The rows of one table, ready for arithmetic."""

    responses: tuple[Response, ...]
    predictors: tuple[Predictor, ...]  # Each response's together, with those of its mean first.
    row_labels: pd.Index

    @property
    def response(self) -> Response:
        return only_one(self.responses, (each.label for each in self.responses))

    @property
    def num_rows(self) -> int:
        return len(self.row_labels)

    @property
    def means(self) -> tuple[str, ...]:
        return tuple(predictor.parameter for predictor in self.predictors if predictor.is_mean)

    @property
    def is_estimable(self) -> np.ndarray:
        """By row. It is false for a new row in a cell that the model has no coefficient for."""
        return ~np.isnan(sum(predictor.offset for predictor in self.predictors))

    def with_weights(self, weights: Floats | None) -> "Design":
        return self.with_response(replace(self.response, weights=weights))

    def with_response(self, response: Response) -> "Design":
        return replace(self, responses=(response,))

    def of_response(self, label: str) -> "Design":
        """With that response and its own predictors alone, under the names that it has for them."""
        own = (replace(each, parameter=each.role) for each in self.predictors if each.owner == label)
        return Design(tuple(each for each in self.responses if each.label == label), tuple(own), self.row_labels)

    def take(self, rows: Integers | slice) -> "Design":
        """The same design on these rows, by position."""
        predictors = tuple(predictor.take(rows) for predictor in self.predictors)
        return Design(tuple(each.take(rows) for each in self.responses), predictors, self.row_labels[rows])

    def without_groups(self) -> "Design":
        return replace(self, predictors=tuple(replace(predictor, groups=()) for predictor in self.predictors))

    def without_series(self) -> "Design":
        """Each row is taken alone, with no past."""
        alone = (replace(each, series=None, time=None, past=None) for each in self.responses)
        return replace(self, responses=tuple(alone))
