"""Read the rows of one sheet of an Excel or OpenDocument workbook."""

import re
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from torchbayes.errors import DataError, check_choice, listing
from torchbayes.readers.cells import LARGEST_EXACT_FLOAT, Cell, tidy, typed_table
from torchbayes.readers.layout import Row, find_columns


def read_workbook(
    path: Path, markers: set[str], *, sheet: str | None, decimal: str | None, header_row: int | None
) -> pd.DataFrame:
    from python_calamine import SheetVisibleEnum, load_workbook

    suffix = path.suffix.lower()
    with load_workbook(path) as book:
        if sheet is not None:
            check_choice("--sheet", sheet, book.sheet_names)
        names = [sheet] if sheet else [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=suffix != ".ods") for name in names}
    grids = {name: each.to_python(False, preserve_errors=True, empty_as_none=True) for name, each in sheets.items()}
    grid = grids[name := _only_table(grids)]
    if suffix in (".xlsx", ".xlsm") and any(None in row for row in grid):
        _check_formulas_have_results(path, name, grid)
    # A label that is merged down several rows is stored in the first of them alone.
    if suffix != ".ods":
        for (top, left), (bottom, right) in sheets[name].merged_cell_ranges:
            for row in grid[top + 1 : bottom + 1] if left == right < len(grid[0]) else ():
                row[left] = grid[top][left]
    elif re.search(rb'rows-spanned="(?!1")', zipfile.Path(path, "content.xml").read_bytes()):
        raise DataError("It has cells that are merged down a column. Save it as .xlsx, in which we can read them.")
    rows = [Row(number, list(map(_cell, cells))) for number, cells in enumerate(grid, 1)]
    return typed_table(find_columns(rows, header_row, markers), decimal=decimal)


def _only_table(grids: dict[str, list[Any]]) -> str:
    """The name of the sheet with data. A sheet of notes has one cell to a row."""
    widths = {name: max((len(row) - row.count(None) for row in grid), default=0) for name, grid in grids.items()}
    tables = [name for name in grids if widths[name] > 1] or [name for name in grids if widths[name]]
    if len(tables) > 1:
        raise DataError(f"It has several sheets with data: {listing(tables, limit=20)}. Choose one with --sheet.")
    return (tables or list(grids))[0]


def _check_formulas_have_results(path: Path, sheet: str, grid: list[Any]) -> None:
    """Programs other than spreadsheets write formulas without results, which would pass for empty cells."""
    import openpyxl

    # Its warnings are about styles and extensions that would be lost on saving.
    with warnings.catch_warnings(action="ignore"), closing(openpyxl.load_workbook(path, read_only=True)) as book:
        for cells, results in zip(book[sheet].iter_rows(max_col=len(grid[0])), grid, strict=False):
            for cell, result in zip(cells, results, strict=False):
                if cell.data_type == "f" and result is None:
                    advice = "Open the workbook in a spreadsheet program and save it again."
                    raise DataError(f"The formula in cell {cell.coordinate} has no stored result. {advice}")


def _cell(value: Any) -> Cell:
    if type(value) in (int, float):
        return int(value) if value % 1 == 0 and abs(value) < LARGEST_EXACT_FLOAT else value
    return "" if value is None else tidy(str(getattr(value, "value", value)))  # An error's value is "#N/A" or the like.
