"""Read a data file, as people save it, into a DataFrame."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from torchbayes.errors import DataError, InputError, check_choice, check_count, suggestion
from torchbayes.readers.delimited import SEPARATORS, read_delimited
from torchbayes.readers.excel import read_excel
from torchbayes.readers.typed import read_parquet, read_r, read_spss

__all__ = ["read_table"]


class _Format(NamedTuple):
    name: str
    read: Callable[..., pd.DataFrame]
    options: tuple[str, ...] = ()
    module: str | None = None
    extra: str | None = None


_TEXT = _Format("text", read_delimited, ("encoding", "separator", "decimal", "header_row"))
_EXCEL = _Format("Excel", read_excel, ("sheet", "decimal", "header_row"), "openpyxl", "excel")
_PARQUET = _Format("Parquet", read_parquet, (), "pyarrow", "parquet")
_SPSS = _Format("SPSS", read_spss, ("encoding",), "pyreadstat", "spss")
_R = _Format("R data", read_r, ("encoding", "table"))
_FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat", ""], _TEXT),
    **dict.fromkeys([".xlsx", ".xlsm"], _EXCEL),
    **dict.fromkeys([".parquet", ".pq"], _PARQUET),
    **dict.fromkeys([".sav", ".zsav"], _SPSS),
    **dict.fromkeys([".rda", ".rdata", ".rds"], _R),
}


def read_table(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    table: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel, Parquet, SPSS or R data file, known by its suffix.

    No option is needed unless the file is ambiguous, and then a `DataError` names the option as a flag of
    `torchbayes fit`.

    Args:
        path: The file.
        encoding: The text's encoding, where it is not UTF-8, UTF-16 or Windows-1252.
        separator: What divides a text file's cells: `","`, `";"`, `"|"`, `"tab"` or `"space"`.
        decimal: The decimal mark, `"."` or `","`.
        header_row: The line or row that names the columns, counted from 1.
        sheet: The name of the sheet, in a workbook with several.
        table: The name of the data frame, in an R file with several.
    """
    path = Path(path).expanduser()
    options = {
        "encoding": encoding,
        "separator": separator,
        "decimal": decimal,
        "header_row": header_row,
        "sheet": sheet,
        "table": table,
    }
    if separator is not None and separator not in SEPARATORS.values():
        check_choice("--separator", separator, SEPARATORS)
    if decimal is not None:
        check_choice("--decimal", decimal, [".", ","])
    if header_row is not None:
        check_count("--header-row", header_row)
    _check_readable(path)
    form = _format_of(path)
    for option, value in options.items():
        if value is not None and option not in form.options:
            raise InputError(f"--{option.replace('_', '-')} does not apply to {form.name} files. Leave it out.")

    try:
        data = form.read(path, **{option: options[option] for option in form.options})
    except DataError as error:
        raise DataError(f"Cannot read {path}. {error}") from error
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:  # On a damaged file the libraries raise anything from KeyError to zlib.error.
        raise DataError(
            f"Cannot read {path}. It is damaged, or not in the {form.name} format that its name suggests "
            f"({type(error).__name__}: {error}). Save it again, or as CSV."
        ) from error
    if data.empty:
        raise DataError(f"Cannot read {path}. It has no rows of data.")
    return data


def _check_readable(path: Path) -> None:
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise DataError(f"Cannot read {path}. It is empty.")
    except FileNotFoundError as error:
        neighbours = [file.name for file in path.parent.glob("*")]
        raise DataError(f"There is no file {path}.{suggestion(path.name, neighbours)}") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}. {error.strerror}.") from error


def _format_of(path: Path) -> _Format:
    form = _FORMATS.get(path.suffix.lower())
    if form is None:
        raise DataError(
            f"Cannot read {path}. {path.suffix} files are not supported. "
            f"Save the data as one of {', '.join(filter(None, _FORMATS))}."
        )
    if form.module and find_spec(form.module) is None:
        raise DataError(
            f"Reading {form.name} files needs {form.module}, from the extra {form.extra!r}. "
            f'In your clone of torchbayes, run: pip install ".[{form.extra}]"'
        )
    return form
