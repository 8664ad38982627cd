"""Categorical variables: their levels, in order, and how other data are matched to them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, listing
from torchbayes.numerics.arrays import Floats, Integers

_NUMBER = re.compile(r"\s*[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?\s*")
_TRUTH = {"true": Decimal(1), "false": Decimal(0)}
_MISSING_MARKS = {"", ".", "..", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "missing"}

NAMED_CONTRASTS = ("treatment", "sum", "helmert", "poly", "sdif")
MAX_DEGREE = 25  # Of polynomials and polynomial contrasts.


@dataclass(frozen=True, eq=False)
class ContrastMatrix:
    names: tuple[str, ...]  # What each column adds to the factor's name.
    values: Floats  # (level, column)


@dataclass(frozen=True, eq=False)
class Factor:
    """The value of a row is `levels[codes[row]]`."""

    codes: Integers
    levels: tuple[str, ...]
    contrasts: str | ContrastMatrix = "treatment"
    ordered: bool = False
    is_text: bool = False  # The levels were text in the data, and not numbers or booleans.
    declared: bool = True  # False for plain text, which nobody has said to be categorical.
    listed: tuple[str, ...] = ()  # What the formula gave as `levels =`, whether they occur or not.

    def with_levels(self, order: Sequence[int] | Integers) -> Self:
        """Keep the levels at these positions, in this order. Rows of other levels get the code -1."""
        recode = np.full(len(self.levels), -1, dtype=np.intp)
        recode[order] = np.arange(len(order))
        return replace(self, codes=recode[self.codes], levels=tuple(self.levels[i] for i in order))

    def without_rows(self) -> Self:
        return replace(self, codes=np.empty(0, dtype=np.intp))

    def without_unused(self) -> Self:
        return self.with_levels(np.flatnonzero(np.bincount(self.codes)))

    def with_listed(self) -> Self:
        """With every level that the formula lists, also those that no row has."""
        if not self.listed:
            return self
        positions = np.array([self.listed.index(level) for level in self.levels], dtype=np.intp)
        return replace(self, codes=positions[self.codes], levels=self.listed)


def _is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal | np.bool_)


def label_of(value: Any) -> str:
    """The name of a level.

    >>> label_of(10.0), label_of(0.5), label_of(True)
    ('10', '0.5', 'TRUE')
    """
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, pd.Timestamp) else str(value)


def number_in(label: str) -> Decimal | None:
    """The number that a label spells, if any; exact, since identifiers can be longer than a float."""
    return Decimal(label) if _NUMBER.fullmatch(label) else _TRUTH.get(label.lower())


def is_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def factorize(column: pd.Series) -> Factor:
    """The levels that occur in a column without missing values. A Categorical keeps its order."""
    has_order = is_categorical(column) or column.dtype.kind in "biufmM"
    try:
        codes, distinct = pd.factorize(column, sort=has_order)
    except (TypeError, NotImplementedError):
        raise DataError(f"Column {column.name!r} holds lists or the like. Give each cell one value.") from None
    # Iterating over an index would widen a float32 0.1 to 0.10000000149.
    values = list(distinct.to_numpy()) if distinct.dtype.kind == "f" else distinct.tolist()
    labels = [label_of(value) for value in values]
    is_text = not all(map(_is_number, values))
    factor = Factor(codes, tuple(labels), is_text=is_text)
    if is_categorical(column) and column.cat.ordered:
        factor = replace(factor, ordered=True, contrasts="poly")
    if not has_order:
        keys = [_alphabetical(label) for label in labels] if is_text else values
        factor = replace(factor.with_levels(sorted(range(len(keys)), key=keys.__getitem__)), declared=False)
    # Cells such as 1 and "1", which spreadsheets mix, are one level.
    merged, levels = pd.factorize(np.array(factor.levels, dtype=object))
    return replace(factor, codes=merged[factor.codes], levels=tuple(levels))


def _alphabetical(label: str) -> tuple[str, str]:
    """Sort key that ignores case and accents. Ties put lower case first, as R does in most locales."""
    letters = re.sub("[\u0300-\u036f]", "", normalize("NFKD", label)).casefold()
    return letters, label.swapcase()


def match_levels(factor: Factor, known: Factor, name: str) -> Integers:
    """The position of each of `factor`'s levels among the known ones, or -1 for a new one.

    One level can come back in another type: 16 as 16.0 or "16", TRUE as 1, a float32 as a float64.
    """
    position = {level: i for i, level in enumerate(known.levels)}
    found = np.array([position.get(level, -1) for level in factor.levels], dtype=np.intp)
    if (found >= 0).all():
        return found
    by_number = defaultdict(list)
    for level in known.levels:
        if (number := number_in(level)) is not None:
            by_number[_without_widening(number)].append(level)
    for i in np.flatnonzero(found < 0):
        number = number_in(factor.levels[i])
        if number is None or not (alike := by_number.get(_without_widening(number))):
            continue
        if len(alike) > 1 or (factor.is_text and known.is_text):
            raise DataError(
                f"Level {factor.levels[i]!r} of {name!r} may or may not be the model's {listing(alike)}. "
                "Spell it as in the model's data, or give a new level a name of its own."
            )
        found[i] = position[alike[0]]
    return found


def _without_widening(number: Decimal) -> Decimal:
    """A float32 0.1 that has passed through a Python float reads 0.10000000149011612."""
    value = float(number)
    is_widened = abs(value) < 2**24 and float(np.float32(value)) == value and Decimal(repr(value)) == number
    return Decimal(str(np.float32(value))) if is_widened else number


def stray_cells(factor: Factor, *, are_labels: bool) -> np.ndarray | None:
    """If this text is really a column of numbers, which of its rows are not numbers; otherwise None.

    With `are_labels`, as for a group's identifiers, only a mark for a missing value is out of place.
    """
    numeric = np.array([bool(_NUMBER.fullmatch(level.replace(",", ""))) for level in factor.levels])
    stray = ~numeric[factor.codes]
    words = {level.strip().lower() for level, ok in zip(factor.levels, numeric, strict=True) if not ok}
    num_numbers = numeric.sum()
    if num_numbers and words and words <= _MISSING_MARKS:
        return stray
    if are_labels or num_numbers <= len(words):
        return None
    # Real categories, such as "1", "2", "3" or "0", "10", "placebo", are few and share the rows.
    seldom_repeat = num_numbers > len(stray) / 2
    if words:
        spoilt = num_numbers > 5 or seldom_repeat or stray.mean() <= 0.05
    else:
        spoilt = num_numbers > 20 or (num_numbers > 5 and seldom_repeat)
    return stray if spoilt else None


def combinations(codes: Sequence[Integers]) -> tuple[Integers, list[tuple[int, ...]]]:
    """The combinations of codes that occur, sorted, and the one that each row has."""
    index = np.zeros(len(codes[0]), dtype=np.intp)
    for part in codes:
        # Numbering afresh after each factor keeps the product below rows².
        index, distinct = pd.factorize(index * (part.max() + 1) + part, sort=True)
    example = np.empty(len(distinct), dtype=np.intp)
    example[index] = np.arange(len(index))
    return index, list(zip(*(part[example].tolist() for part in codes), strict=True))
