"""Checks that Numba lays an array out in memory as `Packed` writes it.

Numba does not promise that layout, and with another one compiled code would read the wrong memory.
"""

from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager

_EXPECTED = ["meminfo", "parent", "nitems", "itemsize", "data", "shape", "shape", "strides", "strides"]


@cache
def check_array_layout() -> None:
    """This reads the description from which Numba generates its code, and so compiles nothing."""
    if (found := _words_of_a_matrix()) != _EXPECTED:
        raise RuntimeError(
            f"Numba {numba.__version__} lays out an array as {found}, but torchbayes needs the 64-bit words "
            f"{_EXPECTED}. Use a 64-bit Python, and run `pip install --upgrade torchbayes` to get a Numba that suits."
        )


def _words_of_a_matrix() -> list[str]:
    """The name of each member, once for each of its elements, and with its type if that is not a 64-bit word."""
    model, words = default_manager.lookup(types.float64[:, ::1]), []
    for name, member in zip(model._fields, model.get_value_type().elements, strict=True):
        for element in member.elements if isinstance(member, ir.ArrayType) else [member]:
            is_word = np.intp().itemsize == 8 if isinstance(element, ir.PointerType) else element == ir.IntType(64)
            words.append(name if is_word else f"{name}: {element}")
    return words
