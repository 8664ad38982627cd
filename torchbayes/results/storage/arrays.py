"""Numeric arrays as netCDF variables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_NUMBERS_PER_CHUNK = 250_000


class _Variable(NamedTuple):
    path: str
    array: np.ndarray
    dimensions: Sequence[str] | None
    labels: Mapping[str, Sequence[str]]


class ArrayStore:
    """The variables of an open h5netcdf file, or of one yet to be written. A reference to one is a dict for JSON."""

    def __init__(self, file: Any = None) -> None:
        self.file = file
        self._variables: dict[str, _Variable] = {}

    @property
    def num_bytes(self) -> int:
        """Of all that was put."""
        return sum(each.array.nbytes for each in self._variables.values())

    def put(
        self, path: str, array: np.ndarray, dimensions: Sequence[str] | None = None, **labels: Sequence[str]
    ) -> dict[str, str]:
        """Keep the array, uncopied, for `write` to store as "group/name".

        `labels`, by dimension, become coordinates. They are for other programs, and are not read back.
        """
        self._variables[path] = _Variable(path, array, dimensions, labels)
        return {"path": path, "dtype": array.dtype.name}

    def write(self, file: Any) -> Iterator[None]:
        """Write one chunk at a time, so that a strided view is never copied whole, and yield after each."""
        for variable in self._variables.values():
            yield from _write_variable(file, *variable)

    def get(self, reference: Mapping[str, str]) -> np.ndarray:
        """An array that was put, or else the file's."""
        path, dtype = reference["path"], np.dtype(reference["dtype"])
        if dtype.kind not in "biufmM":
            raise TypeError(f"{path} is not said to hold numbers")
        array = self._variables[path].array if path in self._variables else self.file[path][...]
        return array.astype(dtype, copy=False)


def _write_variable(
    file: Any, path: str, array: np.ndarray, dimensions: Sequence[str] | None, labels: Mapping[str, Sequence[str]]
) -> Iterator[None]:
    folder, name = path.rsplit("/", 1)
    group = file[folder] if folder in file else file.create_group(folder)
    dimensions = tuple(dimensions or (f"{name}_{axis}" for axis in range(array.ndim)))
    for dimension, size in zip(dimensions, array.shape, strict=True):
        if dimension not in group.dimensions:
            group.dimensions[dimension] = size
    for dimension, texts in labels.items():
        _write_labels(group, dimension, texts)

    stored = _stored_type(array.dtype)
    chunk = _chunk_shape(array.shape)
    variable = group.create_variable(name, dimensions, stored, chunks=chunk, fletcher32=True)
    for numbers in np.ndindex(*(math.ceil(size / step) for size, step in zip(array.shape, chunk, strict=True))):
        part = tuple(
            slice(number * step, min((number + 1) * step, size))
            for number, step, size in zip(numbers, chunk, array.shape, strict=True)
        )
        variable[part] = array[part].astype(stored, order="C")
        yield


def _stored_type(dtype: np.dtype) -> np.dtype:
    """netCDF has no booleans, times or half-precision numbers."""
    if dtype.kind == "f":
        return np.promote_types(dtype, "float32")
    return np.dtype({"b": "int8", "M": "int64", "m": "int64"}.get(dtype.kind, dtype.name))


def _chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The last dimensions whole, as far as they fit. The others are cut evenly, so little space is wasted."""
    steps: list[int] = []
    for size in reversed(shape):
        room = max(1, _NUMBERS_PER_CHUNK // math.prod(steps))
        steps.append(math.ceil(size / math.ceil(size / room)) if size else 1)
    return tuple(reversed(steps))


def _write_labels(group: Any, dimension: str, texts: Sequence[str]) -> None:
    from h5py import string_dtype

    # An HDF5 string is valid UTF-8, and ends at a NUL.
    safe = [text.replace("\0", "\\0").encode(errors="backslashreplace").decode() for text in texts]
    group.create_variable(dimension, (dimension,), string_dtype(), data=np.array(safe, dtype=object))
