"""Read the rows of one sheet of an Excel workbook."""

import datetime
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from torchbayes.errors import DataError, check_choice, listing
from torchbayes.readers.cells import Cell, typed_table
from torchbayes.readers.layout import Row, find_columns


def read_excel(path: Path, *, sheet: str | None, decimal: str | None, header_row: int | None) -> pd.DataFrame:
    worksheet = _choose_sheet(_open(path, data_only=True), sheet)
    grid = [[_cell(value) for value in row] for row in worksheet.values]
    if any("" in row for row in grid):
        _check_formulas_have_values(path, worksheet)
    # A label that is merged down several rows is stored in the first of them alone.
    for merged in worksheet.merged_cells.ranges:
        if merged.min_col == merged.max_col:
            for row in grid[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    rows = [Row(number, cells) for number, cells in enumerate(grid, 1)]
    return typed_table(find_columns(rows, header_row), decimal=decimal)


def _open(path: Path, *, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        # Its warnings are about styles and extensions that would be lost on saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        return openpyxl.load_workbook(path, data_only=data_only)


def _choose_sheet(workbook: Any, name: str | None) -> Any:
    if name is not None:
        check_choice("--sheet", name, [sheet.title for sheet in workbook.worksheets])
        return workbook[name]
    visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    widths = {sheet: _width(sheet) for sheet in visible}
    # A sheet of notes has one cell to a row.
    tables = [sheet for sheet in visible if widths[sheet] > 1] or [sheet for sheet in visible if widths[sheet]]
    if len(tables) > 1:
        titles = listing([sheet.title for sheet in tables], limit=20)
        raise DataError(f"It has several sheets with data: {titles}. Choose one with --sheet.")
    return (tables or visible)[0]


def _width(worksheet: Any) -> int:
    return max((len(row) - row.count(None) for row in worksheet.values), default=0)


def _check_formulas_have_values(path: Path, worksheet: Any) -> None:
    """Programs other than spreadsheets write formulas without results, which would pass for empty cells."""
    for row in _open(path, data_only=False)[worksheet.title].iter_rows():
        for cell in row:
            result = worksheet.cell(cell.row, cell.column)
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise DataError(
                    f"The formula in cell {cell.coordinate} has no stored result. "
                    "Open the workbook in a spreadsheet program and save it again."
                )


def _cell(value: object) -> Cell:
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).strip()
