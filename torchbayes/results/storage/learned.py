"""What a formula learned from its data, as numeric arrays and a description that JSON can hold.

A value is described by its type alone, so a new function in formulas needs no code here. Reading makes only the
types that are named below.
"""

from itertools import count
from typing import Any

import numpy as np

from torchbayes.formula.factors import NAMED_CONTRASTS, ContrastMatrix, Factor
from torchbayes.formula.learned import Learned
from torchbayes.results.storage.arrays import ArrayStore
from torchbayes.results.storage.tables import Description

_NUMERIC = "biuf"  # NumPy's kinds.
_Plain = str | bool | int | float | None  # JSON holds these exactly.


def write_learned(arrays: ArrayStore, learned: Learned, folder: str = "learned") -> Description:
    paths = (f"{folder}/array{number}" for number in count())

    def describe(value: object) -> Any:
        match value:
            case np.generic() if value.dtype.kind in _NUMERIC:
                return {"scalar": value.item(), "dtype": value.dtype.name}
            case _ if isinstance(value, _Plain):
                return value
            case tuple():
                return [describe(each) for each in value]
            case list():
                return {"list": describe(tuple(value))}
            case dict():
                return {"dict": describe(tuple(value.items()))}
            case np.ndarray() if value.dtype.kind in _NUMERIC:
                return {"array": arrays.put(next(paths), value.ravel()), "shape": list(value.shape)}
            case np.ndarray() if all(isinstance(each, str) for each in value.flat):
                return {"texts": value.ravel().tolist(), "shape": list(value.shape)}
            case ContrastMatrix():
                return {"contrasts": describe(value.values), "names": list(value.names)}
            case Factor():
                return {"factor": {name: describe(each) for name, each in vars(value).items() if name != "codes"}}
        raise TypeError(f"A formula learned a {type(value).__name__}, which a file cannot hold. Learn its arrays.")

    return {part: {key: describe(value) for key, value in state.items()} for part, state in learned._asdict().items()}


def read_learned(arrays: ArrayStore, description: Description) -> Learned:
    """Raises one of Python's own errors where the description is not one that `write_learned` gives."""

    def read(value: Any) -> Any:
        match value:
            case _ if isinstance(value, _Plain):
                return value
            case list():
                return tuple(map(read, value))
            case {"scalar": int() | float() as number, "dtype": str(name)} if np.dtype(name).kind in _NUMERIC:
                return np.dtype(name).type(number)
            case {"list": list(items)}:
                return list(read(items))
            case {"dict": list(items)}:
                return dict(read(items))
            case {"array": reference, "shape": list(shape)}:
                return arrays.get(reference).reshape(shape)
            case {"texts": list(texts), "shape": list(shape)} if _are_texts(tuple(texts)):
                return np.array(texts, dtype=object).reshape(shape)
            case {"contrasts": values, "names": list(names)}:
                return ContrastMatrix(tuple(names), read(values))
            case {"factor": dict(fields)}:
                return _checked(Factor(np.empty(0, np.intp), **{name: read(each) for name, each in fields.items()}))
        raise ValueError(f"a learned value is of no known type: {str(value)[:60]}")

    return Learned(**{part: {key: read(each) for key, each in state.items()} for part, state in description.items()})


def _are_texts(values: object) -> bool:
    return isinstance(values, tuple) and all(isinstance(each, str) for each in values)


def _checked(factor: Factor) -> Factor:
    levels, contrasts = factor.levels, factor.contrasts
    if not (_are_texts(levels) and len(set(levels)) == len(levels)):
        raise ValueError("the levels of a factor are not distinct names")
    if isinstance(contrasts, ContrastMatrix):
        is_sound = _are_texts(contrasts.names) and contrasts.values.shape == (len(levels), len(contrasts.names))
    else:
        is_sound = contrasts in NAMED_CONTRASTS
    if not is_sound:
        raise ValueError("the contrasts of a factor do not suit its levels")
    return factor
