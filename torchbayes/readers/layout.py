"""Find the table in the rows of a text file or a sheet: its header, its columns and its end."""

import math
import re
from collections import Counter
from itertools import dropwhile, pairwise, zip_longest
from typing import NamedTuple

from torchbayes.errors import DataError, DataWarning, listing, warn
from torchbayes.readers.cells import NO_VALUE, Cell, Column, is_number, readings

SAMPLE_ROWS = 200
_SUMMARY_LABEL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average|summe|gesamt|mittelwert|totaal|totale|moyenne):?")


class Row(NamedTuple):
    """A row's cells, with "" for an empty one, and its place in the file, counted from 1."""

    number: int
    cells: list[Cell]

    @property
    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell != ""]


def find_columns(rows: list[Row], header_row: int | None, markers: set[str], row_names: bool = False) -> list[Column]:
    """The table's columns, without titles, empty rows and columns, row names and closing notes.

    `row_names` allows a header with no cell above the row names, as R's `write.table` writes it.
    """
    rows = [row for row in rows if row.cells.count("") < len(row.cells)]
    if not rows:
        raise DataError("It is empty.")
    header = _find_header(rows[:SAMPLE_ROWS]) if header_row is None else _given_header(rows, header_row)
    # Files that were joined end to end repeat their header.
    body = [row for row in rows if row.number > header.number and row.cells != header.cells]
    body = [Row(row.number, ["NA" if str(c) in markers else c for c in row.cells]) for row in body] if markers else body
    body = _without_summary(_without_notes(header, _without_qualtrics_labels(header, body)))
    if not body:
        raise DataError(f"It has no rows of data below the header in row {header.number}.")
    if row_names and header_row != 0 and _has_unheaded_row_names(header, body):
        header = Row(header.number, ["", *header.cells])
    _check_widths(header, body)
    if header_row is None:
        _check_header(header, body[0], body[1:SAMPLE_ROWS])
    return _named_columns(header, body)


def _given_header(rows: list[Row], number: int) -> Row:
    if number == 0:
        rows = list(dropwhile(lambda row: re.match(r"#(\s|$)", str(row.cells[0])), rows)) or rows
        return Row(rows[0].number - 1, [f"column_{n + 1}" for n in range(max(row.filled[-1] for row in rows) + 1)])
    if (header := next((row for row in rows if row.number == number), None)) is None:
        raise DataError(f"Row {number} is empty. Give --header-row the row of the column names, counted from 1.")
    return header


def _find_header(rows: list[Row]) -> Row:
    """The first row that spans the table. A title fills fewer cells."""
    counts = Counter(place for row in rows for place in row.filled)
    usual = sorted(place for place, count in counts.items() if 2 * count >= max(counts.values()))
    last_value = max((row.number for row in rows if any(map(_is_value, row.cells))), default=0)
    for row, below in pairwise(rows):
        # Only above values does a row of words stand out as a header.
        are_names = below.number < last_value and len(below.filled) >= len(usual)
        are_names = are_names and not any(_is_value(cell) or cell in NO_VALUE - {""} for cell in below.cells)
        if (2 * len(row.filled) > len(usual) or row.filled == usual[1:]) and not _is_title(row, below, are_names):
            return row
    return rows[0]


def _is_title(row: Row, below: Row, names_below: bool) -> bool:
    """Whether a row that spans the table is still only a comment or a title, such as "Exported, 2024"."""
    extra = len(below.cells) - len(row.cells)
    if str(row.cells[0]).startswith("#"):
        return names_below or extra != 0
    has_gaps = extra not in (0, 1) or any(row.cells[place : place + 1] == [""] for place in below.filled if place)
    return names_below and (has_gaps or below.number > row.number + 1 or any(map(_is_value, row.cells)))


def _is_value(cell: Cell) -> bool:
    return is_number(cell) or bool(re.match(r"\d+[-/.]\d+[-/.]\d+", str(cell)))


def _check_header(header: Row, first: Row, rest: list[Row]) -> None:
    """Ask about a header that looks like data, and about a first row of data that looks like a header."""
    below = {place: [row.cells[place] for row in rest if row.cells[place] not in NO_VALUE] for place in header.filled}
    numeric = [place for place, cells in below.items() if 2 * sum(map(is_number, cells)) > len(cells)]
    names = [header.cells[place] for place in numeric if header.cells[place] not in NO_VALUE]
    if names and all(map(is_number, names)):
        raise DataError(
            f"Row {header.number} has numbers ({listing(names)}) where the names of the columns belong. "
            f"Pass --header-row 0 if there is no header, or --header-row {header.number} if these are the names."
        )
    words = [first.cells[place] for place in numeric if first.cells[place] not in NO_VALUE]
    if words and not any(is_number(first.cells[place]) or first.cells[place] in below[place] for place in below):
        raise DataError(
            f"Rows {header.number} and {first.number} both look like a header: the second has text ({listing(words)}) "
            f"above numbers. Pass --header-row {first.number} if it names the columns, delete it if it holds units, "
            f"or pass --header-row {header.number} if it is data."
        )


def _without_qualtrics_labels(header: Row, body: list[Row]) -> list[Row]:
    """Below the names, Qualtrics writes the questions, and then, except in a workbook, its own identifiers."""
    ends = [n for n, row in enumerate(body[:2], 1) if re.match(r"\{.ImportId", str(row.cells[0]))]
    has_questions = "ResponseId" in header.cells and any("Response ID" in row.cells for row in body[:1])
    return body[max(ends, default=int(has_questions)) :]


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
    columns = list(zip_longest(last.cells, *(row.cells for row in rows), fillvalue=""))
    label, *labels = columns[last.filled[0]]
    for cell, *above in columns if label not in labels else ():
        for mark, stated in readings(cell).items():
            values = [float(number[mark]) for number in map(readings, above) if mark in number]
            if values and any(math.isclose(float(stated), sum(values) / n, rel_tol=0.01) for n in (1, len(values))):
                return True
    return False


def _has_unheaded_row_names(header: Row, body: list[Row]) -> bool:
    one_more = all(len(row.cells) == len(header.cells) + 1 for row in body) and any(row.cells[-1] for row in body)
    return one_more and _are_row_names([row.cells[0] for row in body])


def _are_row_names(cells: list[Cell]) -> bool:
    """Row names are distinct, and are words or whole numbers. A measurement is never dropped as one."""
    return len(set(cells) - NO_VALUE) == len(cells) and not any(re.fullmatch(r"-?\d*[.,]\d+", str(c)) for c in cells)


def _check_widths(header: Row, body: list[Row]) -> None:
    """Refuse a row with too many or too few cells: its values may be in the wrong columns."""
    named, width = header.filled[-1] + 1, len(header.cells)
    for row in body:
        if len(row.cells) < named or (len(row.cells) > width and row.filled[-1] >= named):
            raise DataError(
                f"Row {row.number} has {len(row.cells)} cells ({listing(row.cells)}), but the header has {width}. "
                "Name every column, write NA for a missing value, and put quotes around a cell that holds the "
                "separator. If the header or the separator was mistaken, pass --header-row or --separator."
            )


def _named_columns(header: Row, body: list[Row]) -> list[Column]:
    numbers, columns = [row.number for row in body], []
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
