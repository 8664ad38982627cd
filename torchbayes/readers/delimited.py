"""Split a text file into rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from torchbayes.errors import DataError
from torchbayes.readers.cells import is_number, typed_table
from torchbayes.readers.layout import Row, find_columns

SEPARATORS = {",": ",", ";": ";", "|": "|", "tab": "\t", "space": " "}

_SAMPLE_LINES = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?(?=[\r\n])')
_QUOTED = re.compile(r'"[^"]*"')
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)")


def read_delimited(
    path: Path, *, encoding: str | None, separator: str | None, decimal: str | None, header_row: int | None
) -> pd.DataFrame:
    text = _decode(path.read_bytes(), encoding).removeprefix("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise DataError(
            "It holds zero bytes, so it is either not text, or UTF-16 without a byte-order mark. "
            "Give it the suffix of its real format, or pass --encoding utf-16-le."
        )
    if hint := _EXCEL_HINT.match(text):
        text, separator = text[hint.end() :], separator or hint[1]
    separator = SEPARATORS.get(separator, separator) if separator else _find_separator(text, header_row)

    # Between commas, a cell more than the header has may be a row name or half of a number such as 2,5.
    may_split_numbers = separator == "," and not re.search(r'\d\.\d|[\r\n]"', text)
    columns = find_columns(list(_rows(text, separator)), header_row, short_header=not may_split_numbers)
    return typed_table(columns, decimal=decimal, separator=separator)


def _decode(content: bytes, encoding: str | None) -> str:
    from bs4.dammit import UnicodeDammit

    if encoding is None:
        return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    try:
        return content.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise DataError(f"--encoding {encoding} does not fit ({error}). Name another, or leave it out.") from error


def _rows(text: str, separator: str) -> Iterator[Row]:
    """The rows, each with the number of the line that it starts on."""
    lines: Iterator[str] = io.StringIO(text, newline=None)
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    else:
        # Strict parsing notices a quote that is never closed, but would refuse spaces after a closing one.
        padding = re.compile(rf'(?<!")" +(?={re.escape(separator)}|$)')
        lines = (padding.sub('"', line) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield Row(start, [cell.strip() for cell in cells])
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"Row {start} has a quotation mark that does not close at the end of its cell ({error}). "
            'Close it, and write a quotation mark inside a quoted cell as "".'
        ) from error


def _find_separator(text: str, header_row: int | None) -> str:
    """The separator that splits the first lines most evenly and most cleanly."""
    first = (header_row or 1) - 1
    sample = "".join(islice(io.StringIO(text, newline=None), first, first + _SAMPLE_LINES))
    lines = [line for line in _QUOTED.sub("text", sample).split("\n") if line.strip() and line[0] != "#"]
    # Commas that only ever stand between digits are decimal marks.
    candidates = "\t;|," if any(map(_COMMA_OUTSIDE_NUMBER.search, lines)) else "\t;|"
    scores = {mark: _score([line.split(mark) for line in lines]) for mark in candidates}
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if scores[best[0]] == 0:
        words = [line.split() for line in lines]
        if _score(words) and any(is_number(word) for line in words for word in line):
            return " "
        # One column, or very uneven rows.
        return max(candidates, key=lambda mark: sum(mark in line for line in lines[1:]))
    if len(best) > 1:
        raise DataError(f"Its cells could be divided by {best[0]!r} or by {best[1]!r}. Say which with --separator.")
    return best[0]


def _score(rows: list[list[str]]) -> int:
    """A point for each row of the usual width, and another if no rival separator is left in its cells."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if 2 * widths.total() < len(rows) or not widths:
        return 0
    ((usual, count),) = widths.most_common(1)
    return count + sum(
        all(is_number(cell.strip()) or not re.search(r"[,;\t|]", cell.strip()) for cell in row)
        for row in rows
        if len(row) == usual
    )
