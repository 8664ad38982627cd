"""Read a data file, as people save it, into a DataFrame."""

import os
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from torchbayes.errors import DataError, InputError, check_choice, check_count, suggestion
from torchbayes.readers.cells import without_markers
from torchbayes.readers.delimited import SEPARATORS, read_delimited
from torchbayes.readers.typed import read_parquet, read_r, read_spss_or_stata
from torchbayes.readers.workbooks import read_workbook

__all__ = ["read_table"]


class _Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    read: Callable[..., pd.DataFrame]
    options: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # The extra, and then the modules that it installs.


_LAYOUT, _TEXT = ("decimal", "header_row"), (".csv", ".tsv", ".tab", ".txt", ".dat", "")
_WORKBOOKS, _EXCEL = (".xlsx", ".xlsm", ".xls", ".ods"), ("excel", "python_calamine", "openpyxl")
_FORMATS = [
    _Format("text", _TEXT, read_delimited, ("encoding", "separator", *_LAYOUT)),
    _Format("workbook", _WORKBOOKS, read_workbook, ("sheet", *_LAYOUT), _EXCEL),
    _Format("Parquet", (".parquet", ".pq"), read_parquet),
    _Format("SPSS", (".sav", ".zsav"), read_spss_or_stata, ("encoding",), ("spss", "pyreadstat")),
    _Format("Stata", (".dta",), read_spss_or_stata, ("encoding",), ("stata", "pyreadstat")),
    _Format("R data", (".rda", ".rdata", ".rds"), read_r, ("encoding", "table")),
]


def read_table(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    missing: str | float | Iterable[str | float] | None = None,
    sheet: str | None = None,
    table: str | None = None,
) -> pd.DataFrame:
    """Read a text table, a workbook, or a Parquet, SPSS, Stata or R data file, known by its suffix.

    Where a file is ambiguous, a `DataError` names the option that settles it, as a flag of `torchbayes fit`.

    Args:
        encoding: The text's encoding, where it is not UTF-8, UTF-16 or Windows-1252.
        separator: What divides a text file's cells: `","`, `";"`, `"|"`, `"tab"` or `"space"`.
        decimal: The decimal mark, `"."` or `","`.
        header_row: The line or row that names the columns, counted from 1. With 0, they are `column_1` and so on.
        missing: Further markers of a missing value, such as `[".", -99]`.
        sheet: The name of the sheet, in a workbook with several.
        table: The name of the data frame, in an R file with several.
    """
    if separator is not None and separator not in SEPARATORS.values():
        check_choice("--separator", separator, SEPARATORS)
    if decimal is not None:
        check_choice("--decimal", decimal, [".", ","])
    if header_row is not None:
        check_count("--header-row", header_row, minimum=0)
    markers = {str(marker).strip() for marker in pd.Series(missing, dtype=object)}
    options = {"encoding": encoding, "separator": separator, "decimal": decimal, "header_row": header_row}
    options |= {"sheet": sheet, "table": table}
    form = _format_of(path := Path(path).expanduser())
    for option, value in options.items():
        if value is not None and option not in form.options:
            raise InputError(f"--{option.replace('_', '-')} does not apply to {form.name} files. Leave it out.")

    try:
        data = form.read(path, markers, **{option: options[option] for option in form.options})
    except DataError as error:
        raise DataError(f"Cannot read {path}. {error}") from error
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:  # On a damaged file the libraries raise anything from KeyError to zlib.error.
        cause = f"--encoding {encoding} does not fit, or it" if encoding else "It"
        raise DataError(
            f"Cannot read {path}. {cause} is damaged, or not in the {form.name} format that its name suggests "
            f"({type(error).__name__}: {error}). Save it again, or as CSV."
        ) from error
    if data.empty:
        raise DataError(f"Cannot read {path}. It has no rows of data.")
    for name in data if markers else ():
        data[name] = without_markers(data[name], markers)
    return data


def _format_of(path: Path) -> _Format:
    """The format of a file that is there, and that we have the means to read."""
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise DataError(f"Cannot read {path}. It is empty.")
    except FileNotFoundError as error:
        neighbours = [file.name for file in path.parent.glob("*")]
        raise DataError(f"There is no file {path}.{suggestion(path.name, neighbours)}") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}. {error.strerror}.") from error
    formats = {suffix: form for form in _FORMATS for suffix in form.suffixes}
    if (form := formats.get(path.suffix.lower())) is None:
        suffixes = ", ".join(filter(None, formats))
        raise DataError(f"Cannot read {path}. {path.suffix} files are not supported. Save it as one of {suffixes}.")
    if not all(map(find_spec, form.needs[1:])):
        command = f'pip install ".[{form.needs[0]}]"'
        raise DataError(f"Reading {form.name} files needs an extra. In your clone of torchbayes, run: {command}")
    return form
