"""Turn columns of cells, as they were typed, into numbers, booleans or text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchbayes.errors import DataError

Cell = str | int | float
"""Text, or a number that a spreadsheet stored as one."""

MISSING = frozenset({"", "NA", "#N/A"})

_NOT_A_NUMBER = frozenset({"NaN", "nan", "NAN"})
_BOOLEANS = {"true": True, "false": False}
_LARGEST_EXACT_FLOAT = 2**53
_CURRENCY = re.compile(r"^([+-]?)[$€£¥]\s?|\s?[$€£¥]$")
_ACCOUNTING_MINUS = re.compile(r"^\((.+)\)$|^(.+)-$")
_TO_ASCII = str.maketrans("０１２３４５６７８９．，－−", "0123456789.,--")
_GROUPING = r"[ '’\xa0\u2009\u202f]"


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{other}]|{_GROUPING})[0-9]{{3}})+"
    return re.compile(rf"[+-]?(?:(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|[Ii]nf)")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Column(NamedTuple):
    name: str
    cells: Sequence[Cell]
    rows: Sequence[int]

    def locate(self, cell: Cell) -> str:
        return f"{cell!r} in row {self.rows[self.cells.index(cell)]}"


Readings = dict[str, str]


def readings(cell: Cell) -> Readings:
    """A cell's number in Python's spelling, under each decimal mark that it could have been written with.

    >>> readings("1.234"), readings("1.234,5"), readings("None")
    ({'.': '1.234', ',': '1234'}, {',': '1234.5'}, {})
    """
    if not isinstance(cell, str):
        return dict.fromkeys(_NUMBERS, repr(cell))
    text = _CURRENCY.sub(r"\1", _ACCOUNTING_MINUS.sub(r"-\1\2", cell.translate(_TO_ASCII)))
    if text.endswith("%"):  # A spreadsheet stores 0.12 where it shows, and exports, 12%.
        text = text[:-1].rstrip() + "e-2"
    return {
        mark: re.sub(rf"[^\w+\-{mark}]", "", text).replace(",", ".")
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }


def is_number(cell: Cell) -> bool:
    return bool(readings(cell))


def typed_table(columns: list[Column], *, decimal: str | None, separator: str | None = None) -> pd.DataFrame:
    """Type each column. One whose numbers fit both decimal marks follows the rest of the file."""
    numbers = [_numbers_in(column) for column in columns]
    proven = [_proven_mark(column, found, decimal) for column, found in zip(columns, numbers, strict=True)]
    in_file = {mark for mark in proven if mark}
    table = {}
    for column, found, mark in zip(columns, numbers, proven, strict=True):
        mark = mark or decimal or _likely_mark(column, found, in_file, separator)
        table[column.name] = _typed(column.cells, {cell: number[mark] for cell, number in found.items()})
    return pd.DataFrame(table)


def _numbers_in(column: Column) -> dict[Cell, Readings]:
    """The readings of a column's distinct numbers; none where it is mostly text."""
    found = {cell: number for cell in dict.fromkeys(column.cells) if (number := readings(cell))}
    num_present = sum(cell not in MISSING and cell not in _NOT_A_NUMBER for cell in column.cells)
    return found if 2 * sum(cell in found for cell in column.cells) >= num_present else {}


def _proven_mark(column: Column, numbers: dict[Cell, Readings], decimal: str | None) -> str | None:
    """The decimal mark that some number in the column cannot be read without."""
    proofs: dict[str, Cell] = {}
    for cell, number in numbers.items():
        if len(number) == 1:
            proofs.setdefault(next(iter(number)), cell)
    if len(proofs) > 1:
        raise DataError(
            f"Column {column.name!r} has both a decimal point ({column.locate(proofs['.'])}) and a decimal "
            f"comma ({column.locate(proofs[','])}). Write all its numbers one way."
        )
    mark = next(iter(proofs), None)
    if mark and decimal and mark != decimal:
        raise DataError(
            f"Column {column.name!r} has {column.locate(proofs[mark])}, which does not fit "
            f"--decimal {decimal!r}. Correct the cell or the option."
        )
    return mark


def _likely_mark(column: Column, numbers: dict[Cell, Readings], in_file: set[str], separator: str | None) -> str:
    """The decimal mark of a column that fits both, where 1.234 may be a little over 1 or over a thousand."""
    cell = next((cell for cell, number in numbers.items() if number["."] != number[","]), None)
    if cell is None:
        return "."
    written = {mark for mark in ".," if any(isinstance(c, str) and mark in c for c in numbers)}
    if separator == "," and written == {"."}:
        if in_file != {","}:
            return "."
    elif len(in_file) == 1:
        return next(iter(in_file))
    elif not in_file and separator:
        customary = "," if separator == ";" else "."
        # Beside 987, 1.234 is more likely to be in the thousands.
        if written == {customary} and not any(re.fullmatch(r"-?\d{3}", str(c)) for c in numbers):
            return customary
    raise DataError(
        f"Column {column.name!r} has {column.locate(cell)}, which is {numbers[cell]['.']} with --decimal '.' "
        f"and {numbers[cell][',']} with --decimal ','. Pass the one that is meant."
    )


def _typed(cells: Sequence[Cell], numbers: dict[Cell, str]) -> pd.Series:
    present = set(cells) - MISSING - (_NOT_A_NUMBER if numbers else set())
    if present and all(str(cell).lower() in _BOOLEANS for cell in present):
        values = pd.Series([_BOOLEANS.get(str(cell).lower()) for cell in cells], dtype="boolean")
        return values if values.hasnans else values.astype(bool)
    if present == numbers.keys():
        whole = {cell: int(text) for cell, text in numbers.items() if re.fullmatch(r"[+-]?\d{1,18}", text)}
        if all(cell in whole for cell in cells):
            return pd.Series([whole[cell] for cell in cells], dtype=np.int64)
        # Floats would merge long identifiers that differ in their last digits.
        if not all(text.isdigit() for text in numbers.values()) or all(
            float(text) < _LARGEST_EXACT_FLOAT for text in numbers.values()
        ):
            return pd.Series([float(numbers.get(cell, "nan")) for cell in cells], dtype=float)
    # Numbers beside a stray word are respelt, so that the model can tell them from it and point to the word.
    return pd.Series([numbers.get(cell, str(cell)) if cell in present else np.nan for cell in cells])
