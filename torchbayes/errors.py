"""The errors and warnings that torchbayes raises, and helpers that word them."""

import contextlib
import difflib
import os
import warnings
from collections.abc import Collection, Iterable
from inspect import currentframe
from itertools import islice
from numbers import Integral, Real
from pathlib import Path

import numpy as np

# contextlib is in the stack where a context manager decorates a method.
_INTERNAL = (str(Path(__file__).parent) + os.sep, contextlib.__file__)


class InputError(ValueError):
    """Bad input. The message names the cause and the way out."""


class FormulaError(InputError):
    """A formula cannot be read, or asks for something that is not supported."""


class DataError(InputError):
    """The data do not suit the model, or a data file cannot be read."""


class PriorError(InputError):
    """A prior cannot be read, matches no parameter, or leaves the posterior improper."""


class FitFileError(InputError):
    """A file is not a whole fit that this version can open."""


class TorchbayesWarning(UserWarning):
    """Base class of this package's warnings."""


class DataWarning(TorchbayesWarning):
    """Rows or columns were left out, or some rows cannot be predicted."""


class DiagnosticWarning(TorchbayesWarning):
    """A result should not be trusted as it stands."""


def warn(message: str, category: type[TorchbayesWarning] = TorchbayesWarning) -> None:
    """Warn at the line of the user's code that called into the package."""
    frame, level = currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(items: Collection[object], limit: int = 5) -> str:
    """The first few items, and a count of the rest.

    >>> listing(["a", "b", "c"], limit=2)
    "'a', 'b' and 1 more"
    """
    shown = ", ".join(repr(str(item)) if isinstance(item, str) else str(item) for item in islice(items, limit))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def suggestion(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, after a space; empty where none is near."""
    by_folded_name = {option.casefold(): option for option in valid}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded_name, n=1)
    return f" Did you mean {by_folded_name[nearest[0]]!r}?" if nearest else ""


def check_choice(option: str, value: object, valid: Collection[str], *, limit: int = 20) -> None:
    """Refuse a value that is not one of the valid names."""
    if not isinstance(value, str) or value not in valid:
        raise InputError(f"Unknown {option} {value!r}.{suggestion(value, valid)} Choose from {listing(valid, limit)}.")


def check_flag(option: str, value: object) -> None:
    """Refuse anything but True or False. Python would read a list, or the text "no", as true."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{option} must be True or False, not {value!r}.")


def check_count(option: str, value: object, minimum: int = 1) -> None:
    """Refuse a value that is not a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")


def check_probability(option: str, value: object) -> None:
    """Refuse a value that is not strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{option} must lie between 0 and 1, such as 0.95, not {value!r}.")
