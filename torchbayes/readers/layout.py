"""Find the table in the rows of a text file or a sheet: its header, its columns and its end."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from torchbayes.errors import DataError, DataWarning, listing, warn
from torchbayes.readers.cells import MISSING, Cell, Column, is_number, readings

_SAMPLE_ROWS = 200
_SUMMARY_LABEL = re.compile(
    r"(grand )?(totals?|sum|mean|average|summe|gesamt|mittelwert|totaal|totale|moyenne):?", re.IGNORECASE
)


class Row(NamedTuple):
    """A row's cells, with "" for an empty one, and its place in the file, counted from 1."""

    number: int
    cells: Sequence[Cell]

    @property
    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell != ""]


def find_columns(rows: list[Row], header_row: int | None, *, short_header: bool = False) -> list[Column]:
    """The table's columns, without titles, empty rows and columns, row names and closing notes.

    `short_header` allows a header with no cell above the row names, as R's `write.table` writes it.
    """
    rows = [row for row in rows if row.cells.count("") < len(row.cells)]
    if not rows:
        raise DataError("It is empty.")
    header = _find_header(rows) if header_row is None else _given_header(rows, header_row)
    # Files that were joined end to end repeat their header.
    body = [row for row in rows if row.number > header.number and row.cells != header.cells]
    body = _without_summary(_without_notes(header, body))
    if not body:
        raise DataError(f"It has no rows of data below the header in row {header.number}.")
    if short_header and _has_unheaded_row_names(header, body):
        header = Row(header.number, ["", *header.cells])
    _check_widths(header, body)
    if header_row is None:
        _check_header(header, body[:_SAMPLE_ROWS])
    return _named_columns(header, body)


def _given_header(rows: list[Row], number: int) -> Row:
    for row in rows:
        if row.number == number:
            return row
    raise DataError(f"Row {number} is empty. Give --header-row the row of the column names, counted from 1.")


def _find_header(rows: list[Row]) -> Row:
    """The first row that spans the table. A title fills fewer cells."""
    sample = rows[:_SAMPLE_ROWS]
    counts = Counter(place for row in sample for place in row.filled)
    usual = sorted(place for place, count in counts.items() if 2 * count >= max(counts.values()))
    last_value = max((row.number for row in sample if any(map(_is_value, row.cells))), default=0)
    for row, following in pairwise(sample):
        spans = 2 * len(row.filled) > len(usual) or row.filled == usual[1:]
        # Only above values does a row of words stand out as a header.
        may_be_header = (
            following.number < last_value
            and len(following.filled) >= len(usual)
            and not any(_is_value(cell) or cell in MISSING - {""} for cell in following.cells)
        )
        if spans and not _is_preamble(row, following, may_be_header):
            return row
    return rows[0]


def _is_preamble(row: Row, following: Row, following_may_be_header: bool) -> bool:
    """Whether a row that spans the table is still only a comment or a title, such as "Exported, 2024"."""
    if str(row.cells[0]).startswith("#") and row.cells[0] != "#":
        return following_may_be_header or len(row.cells) != len(following.cells)
    has_gaps = any(row.cells[place] == "" for place in following.filled if 0 < place < len(row.cells))
    return following_may_be_header and (
        has_gaps
        or len(following.filled) > len(row.cells) + 1
        or following.number > row.number + 1
        or any(map(_is_value, row.cells))
    )


def _is_value(cell: Cell) -> bool:
    return is_number(cell) or bool(re.match(r"\d+[-/.]\d+[-/.]\d+", str(cell)))


def _check_header(header: Row, body: list[Row]) -> None:
    """Refuse a header that looks like data, and a first row of data that looks like a header."""
    numeric = [
        place for place in header.filled if 2 * sum(is_number(row.cells[place]) for row in body[1:]) > len(body[1:])
    ]
    names = [header.cells[place] for place in numeric]
    if names and all(map(is_number, names)):
        raise DataError(
            f"Row {header.number} has numbers ({listing(names)}) where the names of the columns belong. "
            f"Add a header, or pass --header-row {header.number} if these are the names."
        )
    if _is_second_header(body[0], body[1:], numeric, header.filled):
        raise DataError(
            f"Rows {header.number} and {body[0].number} both look like a header: the second has text "
            f"({listing([body[0].cells[place] for place in numeric])}) above numbers. Pass "
            f"--header-row {body[0].number} if it names the columns, delete it if it holds units, "
            f"or pass --header-row {header.number} if it is data."
        )


def _is_second_header(first: Row, rest: list[Row], numeric: list[int], named: list[int]) -> bool:
    """Whether the first row is unlike the rest in two columns or more. One stray cell is not enough."""
    words = [first.cells[place] for place in numeric if first.cells[place] not in MISSING]
    if not words or any(map(is_number, words)):
        return False
    levels = {place: {row.cells[place] for row in rest} for place in named if place not in numeric}
    if any(first.cells[place] in seen - MISSING for place, seen in levels.items()):
        return False
    return len(words) > 1 or any(
        first.cells[place] == "" or 2 * len(seen) <= len(rest) + 1 for place, seen in levels.items()
    )


def _without_notes(header: Row, body: list[Row]) -> list[Row]:
    """Leave out closing lines of lone text that a gap, or their want of separators, sets apart."""
    if len(header.filled) == 1:
        return body
    start = len(body)
    while start > 1 and len((row := body[start - 1]).filled) == 1 and not is_number(row.cells[row.filled[0]]):
        start -= 1
    for end, row in enumerate(body[start:], start):
        if len(row.cells) == 1 or row.number > body[end - 1].number + 1:
            note = row.cells[row.filled[0]]
            warn(f"Left out the note below the table, from row {row.number}: {note!r}.", DataWarning)
            return body[:end]
    return body


def _without_summary(body: list[Row]) -> list[Row]:
    """Leave out closing rows that are called a total or a mean, and hold one."""
    end = len(body)
    while end > 2 and _SUMMARY_LABEL.fullmatch(str(body[end - 1].cells[body[end - 1].filled[0]])):
        end -= 1
    if end == len(body) or not all(_summarises(row, body[:end]) for row in body[end:]):
        return body
    warn(f"Left out the totals or means below the table, from row {body[end].number}.", DataWarning)
    return body[:end]


def _summarises(last: Row, rows: list[Row]) -> bool:
    label = last.filled[0]
    if any(row.cells[label : label + 1] == last.cells[label : label + 1] for row in rows):
        return False
    for place in last.filled:
        above = [readings(row.cells[place]) for row in rows if place < len(row.cells)]
        for mark, stated in readings(last.cells[place]).items():
            values = [float(reading[mark]) for reading in above if mark in reading]
            summaries = (sum(values), sum(values) / len(values)) if values else ()
            if any(math.isclose(float(stated), summary, rel_tol=0.01) for summary in summaries):
                return True
    return False


def _has_unheaded_row_names(header: Row, body: list[Row]) -> bool:
    return (
        all(len(row.cells) == len(header.cells) + 1 for row in body)
        and any(row.cells[-1] != "" for row in body)
        and _are_row_names([row.cells[0] for row in body])
    )


def _are_row_names(cells: Sequence[Cell]) -> bool:
    return "" not in cells and len(set(cells)) == len(cells)


def _check_widths(header: Row, body: list[Row]) -> None:
    """Refuse a row with too many or too few cells: its values may be in the wrong columns."""
    named, width = header.filled[-1] + 1, len(header.cells)
    for row in body:
        if len(row.cells) < named:
            advice = "Give each missing value an empty cell or NA"
        elif len(row.cells) > width and row.filled[-1] >= named:
            advice = "Name every column, and put quotes around any cell that holds the separator"
        else:
            continue
        raise DataError(
            f"Row {row.number} has {len(row.cells)} cells ({listing(row.cells)}), but the header in row "
            f"{header.number} has {width}. {advice}. "
            "If the header or the separator was mistaken, pass --header-row or --separator."
        )


def _named_columns(header: Row, body: list[Row]) -> list[Column]:
    numbers = [row.number for row in body]
    columns = []
    for place, (name, *cells) in enumerate(zip_longest(header.cells, *(r.cells for r in body), fillvalue="")):
        if name == "":
            if cells.count("") == len(cells) or (place < header.filled[0] and _are_row_names(cells)):
                continue
            name = f"column_{place + 1}"
        # A wrapped heading has a line break, which no one could type into a formula.
        columns.append(Column(re.sub(r"\s*[\n\xa0]\s*", " ", str(name)), cells, numbers))
    if repeated := [name for name, count in Counter(column.name for column in columns).items() if count > 1]:
        raise DataError(
            f"The header in row {header.number} has {listing(repeated)} more than once. "
            "Give each column its own name, or pass --header-row if the names are in another row."
        )
    return columns
