"""Turn columns of cells, as they were typed, into numbers, booleans or text."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchbayes.errors import DataError, DataWarning, listing, warn

Cell = str | int | float  # Text, or a number that a spreadsheet stored as one.
Readings = dict[str, str]

MISSING = frozenset({"", "NA", "#N/A"})
NO_VALUE = MISSING | {"NaN", "nan", "NAN", "null", "NULL", "Null"}  # Among text, these words may be levels.
LARGEST_EXACT_FLOAT = 2**53

_BOOLEANS = {"true": True, "false": False}
_PLAIN_FRACTION = re.compile(r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})")
_CURRENCY = re.compile(r"^([+-]?)[$€£¥]\s?|\s?[$€£¥]$")
_ACCOUNTING_MINUS = re.compile(r"^\((.+)\)$|^(.+)-$")
_TO_ASCII = str.maketrans("０１２３４５６７８９．，－−", "0123456789.,--")
# In this pattern, {0} is the decimal mark, and {1} is the other mark, which may stand between thousands.
_WHOLE = r"[0-9]+|[1-9][0-9]?[0-9]?(?:[{1} '’\xa0\u2009\u202f][0-9][0-9][0-9])+"
_NUMBER = r"[+-]?(?:(?:(?:" + _WHOLE + r")(?:[{0}][0-9]*)?|[{0}][0-9]+)(?:[eE][+-]?[0-9]+)?|[Ii]nf)"
_NUMBERS = {mark: re.compile(_NUMBER.format(mark, other)) for mark, other in [(".", ","), (",", ".")]}


class Column(NamedTuple):
    name: str
    cells: Sequence[Cell]
    rows: Sequence[int]

    def locate(self, cell: Cell) -> str:
        return f"{cell!r} in row {self.rows[self.cells.index(cell)]}"


def tidy(text: str) -> str:
    """Without padding, and with each accented letter as one character, so that cells that look alike are equal."""
    return unicodedata.normalize("NFC", text).strip("\0").strip()


def readings(cell: Cell) -> Readings:
    """A cell's number in Python's spelling, under each decimal mark that it could have been written with.

    >>> readings("1.234"), readings("1.234,5"), readings("None")
    ({'.': '1.234', ',': '1234'}, {',': '1234.5'}, {})
    """
    if not isinstance(cell, str):
        return dict.fromkeys(_NUMBERS, repr(cell))
    if _PLAIN_FRACTION.fullmatch(cell):  # A shortcut for most of the numbers in a large file.
        return {".": cell}
    text = _CURRENCY.sub(r"\1", _ACCOUNTING_MINUS.sub(r"-\1\2", cell.translate(_TO_ASCII)))
    if text.endswith("%"):  # A spreadsheet stores 0.12 where it shows, and exports, 12%.
        text = text[:-1].rstrip() + "e-2"
    marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]
    return {mark: re.sub(rf"[^\w+\-{mark}]", "", text).replace(",", ".") for mark in marks}


def is_number(cell: Cell) -> bool:
    return bool(readings(cell))


def typed_table(columns: list[Column], *, decimal: str | None, separator: str | None = None) -> pd.DataFrame:
    """Type each column. One whose numbers fit both decimal marks follows the rest of the file."""
    numbers = [_numbers_in(column) for column in columns]
    proven = [_proven_mark(column, found, decimal) for column, found in zip(columns, numbers, strict=True)]
    in_file, table = {mark for mark in proven if mark}, {}
    for column, found, mark in zip(columns, numbers, proven, strict=True):
        mark = mark or decimal or _likely_mark(column, found, in_file, separator)
        table[column.name] = _typed(column, {cell: number[mark] for cell, number in found.items()})
    return pd.DataFrame(table)


def _numbers_in(column: Column) -> dict[Cell, Readings]:
    """The readings of a column's distinct numbers; none where it is mostly text."""
    found = {cell: number for cell in dict.fromkeys(column.cells) if (number := readings(cell))}
    num_present = sum(cell not in NO_VALUE for cell in column.cells)
    return found if 2 * sum(cell in found for cell in column.cells) >= num_present else {}


def _proven_mark(column: Column, numbers: dict[Cell, Readings], decimal: str | None) -> str | None:
    """The decimal mark that some number in the column cannot be read without."""
    proofs = {next(iter(number)): cell for cell, number in reversed(numbers.items()) if len(number) == 1}
    if len({*proofs, *(decimal or "")}) > 1:
        found = " and ".join(map(column.locate, proofs.values()))
        fault = "which differ in their decimal mark" if len(proofs) > 1 else f"which does not fit --decimal {decimal!r}"
        raise DataError(f"Column {column.name!r} has {found}, {fault}. Write all its numbers one way.")
    return next(iter(proofs), None)


def _likely_mark(column: Column, numbers: dict[Cell, Readings], in_file: set[str], separator: str | None) -> str:
    """The decimal mark of a column that fits both, where 1.234 may be a little over 1 or over a thousand."""
    if (cell := next((cell for cell, number in numbers.items() if number["."] != number[","]), None)) is None:
        return "."
    written = {mark for mark in ".," if any(isinstance(c, str) and mark in c for c in numbers)}
    customary = "," if separator == ";" else "."
    # Beside 987, 1.234 is more likely to be in the thousands.
    is_usual = separator and written == {customary} and not any(re.fullmatch(r"-?\d{3}", str(c)) for c in numbers)
    if separator == "," and written == {"."}:
        if in_file != {","}:
            return "."
    elif len(in_file) == 1 or (not in_file and is_usual):
        return next(iter(in_file), customary)
    raise DataError(
        f"Column {column.name!r} has {column.locate(cell)}, which is {numbers[cell]['.']} with --decimal '.' "
        f"and {numbers[cell][',']} with --decimal ','. Pass the one that is meant."
    )


def _typed(column: Column, numbers: dict[Cell, str]) -> pd.Series:
    cells, present = column.cells, set(column.cells) - NO_VALUE
    if present and all(str(cell).lower() in _BOOLEANS for cell in present):
        values = pd.Series([_BOOLEANS.get(str(cell).lower()) for cell in cells], dtype="boolean")
        return values if values.hasnans else values.astype(bool)
    if present == numbers.keys() and (present or MISSING.issuperset(cells)):
        spelt = [numbers.get(cell, "nan") for cell in cells]
        if all(re.fullmatch(r"[+-]?\d{1,18}", text) for text in set(spelt)):
            return pd.Series(np.array(spelt, dtype=np.int64))
        # Floats would merge long identifiers that differ in their last digits.
        if not all(map(str.isdigit, numbers.values())) or all(int(n) < LARGEST_EXACT_FLOAT for n in numbers.values()):
            return pd.Series(np.array(spelt, dtype=float))
    _warn_of_rival_spellings(column)
    # Numbers beside a stray word are respelt, so that the model can tell them from it and point to the word.
    absent = NO_VALUE if numbers else MISSING
    return pd.Series([np.nan if cell in absent else numbers.get(cell, str(cell)) for cell in cells])


def _warn_of_rival_spellings(column: Column) -> None:
    """`Easy` among `easy` may be a slip, but `Aa` among `aa` is not, so we join neither."""
    levels = pd.Series(list(dict.fromkeys(cell for cell in column.cells if cell not in MISSING)), dtype=str)
    alike = levels[levels.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated(keep=False)].tolist()
    if alike and 2 * len(levels) <= len(column.cells):
        advice = "They are kept apart: correct them if they mean the same."
        warn(f"Column {column.name!r} has levels that are spelt almost alike: {listing(alike)}. {advice}", DataWarning)


def without_markers(column: pd.Series, markers: set[str]) -> pd.Series:
    """Make missing the values that equal a marker, as text or as a number: -99 also stands for -99.0."""
    marked = [*markers, *pd.to_numeric(pd.Series(list(markers)), errors="coerce").dropna()]
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.set_categories([level for level in column.cat.categories if level not in marked])
    return column if column.dtype.kind == "b" else column.mask(column.astype(object).isin(marked))
