"""Split a text file into rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd
from bs4.dammit import UnicodeDammit

from torchbayes.errors import DataError
from torchbayes.readers.cells import is_number, tidy, typed_table
from torchbayes.readers.layout import SAMPLE_ROWS, Row, find_columns

SEPARATORS = {",": ",", ";": ";", "|": "|", "tab": "\t", "space": " "}

_EXCEL_HINT = re.compile(r'"?sep=(.)"?(?=[\r\n])')
_COMMA_OUTSIDE_NUMBER = re.compile(r"(?<!\d),|,(?!\d)|,(?!\d{3},)[\d.]+,")
_SEVERAL_CELLS = re.compile(r"[,;\t|]|^[-\d.]+( +[-\d.]+)+$")


def read_delimited(
    path: Path,
    markers: set[str],
    encoding: str | None,
    separator: str | None,
    decimal: str | None,
    header_row: int | None,
) -> pd.DataFrame:
    raw = path.read_bytes()
    text = raw.decode(encoding) if encoding else UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup
    text = (text or "").strip("\ufeff\x1a")  # The marks of a file's start and end.
    if hint := _EXCEL_HINT.match(text):
        text, separator = text[hint.end() :], separator or hint[1]
    sample = "".join(islice(io.StringIO(text, newline=None), (header_row or 1) - 1, (header_row or 1) + SAMPLE_ROWS))
    lines = [line for line in re.sub(r'"[^"]*"', "text", sample).split("\n") if line.strip() and line[0] != "#"]
    separator = SEPARATORS.get(separator, separator) if separator else _find_separator(lines)

    # A cell more than the header has is R's row name, unless two names ran together or a number such as 2,5 was split.
    joined = any(re.search(r"[\s,;|]", name) for line in lines[:1] for name in _split(line, separator))
    split = separator == "," and not re.search(r'\d\.\d|[\r\n]"', text)
    columns = find_columns(list(_rows(text, separator)), header_row, markers, row_names=not (joined or split))
    return typed_table(columns, decimal=decimal, separator=separator)


def _rows(text: str, separator: str) -> Iterator[Row]:
    """The rows, each with the number of the line that it starts on."""
    lines: Iterator[str] = io.StringIO(text, newline=None)
    if separator == " ":
        lines = (re.sub(r'("[^"]*")|\t', lambda found: found[1] or " ", line).strip() + "\n" for line in lines)
    else:
        # Strict parsing notices a quote that is never closed, but would refuse spaces after a closing one.
        padding = re.compile(rf'(?<!")" +(?={re.escape(separator)}|$)')
        lines = (padding.sub('"', line) for line in lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield Row(start, list(map(tidy, cells)))
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"Row {start} has a quotation mark that does not close at the end of its cell ({error}). "
            'Close it, and write a quotation mark inside a quoted cell as "".'
        ) from error


def _find_separator(lines: list[str]) -> str:
    """The separator that splits the lines most evenly and most cleanly."""
    # Commas that only ever stand within numbers are decimal marks, or divide thousands.
    marks = "\t;|," if any(map(_COMMA_OUTSIDE_NUMBER.search, lines)) else "\t;|"
    scores = {mark: sum(_fit(lines, mark)) for mark in marks}
    best, rival = sorted(marks, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[rival] > 0:
        raise DataError(f"Its cells could be divided by {best!r} or by {rival!r}. Say which with --separator.")
    # White space includes tabs. It must do better than they do alone, since it loses empty cells and splits labels.
    if best == "\t" and _fit(lines, " ") > _fit(lines, "\t"):
        return " "
    # With no score, there is one column, or the rows are very uneven.
    return best if scores[best] else max(marks, key=lambda mark: sum(mark in line for line in lines[1:]))


def _split(line: str, separator: str) -> list[str]:
    return line.split() if separator == " " else [cell.strip() for cell in line.split(separator)]


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """How many lines split into the usual number of cells, and how many of those have no cell that looks like two."""
    rows = [_split(line, separator) for line in lines]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if 2 * widths.total() < len(rows) or not widths:
        return 0, 0
    usual = [row for row in rows if len(row) == widths.most_common(1)[0][0]]
    return len(usual), sum(all(not _SEVERAL_CELLS.search(cell) or is_number(cell) for cell in row) for row in usual)
