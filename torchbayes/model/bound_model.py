"""A Pyro model's function together with its arguments."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchbayes.errors import InputError

Result = TypeVar("Result")
_ARRAYS = (np.ndarray, pd.Series)


@dataclass(frozen=True, eq=False)
class BoundModel:
    fn: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def copying(cls, fn: Callable[..., object], args: object, kwargs: object) -> "BoundModel":
        """With copies, so that the caller's later edits reach neither a model nor its fits."""
        if not isinstance(args, tuple | list):
            raise InputError("args must be a tuple of the model's arguments. Write one argument as `args=(data,)`.")
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"kwargs must be a dict of the model's arguments by name, not {type(kwargs).__name__}.")
        return cls(fn, *tree_map(_copy, (tuple(args), dict(kwargs or {}))))

    def __call__(self, **kwargs: Any) -> object:
        return self.fn(*self.args, **{**self.kwargs, **kwargs})

    def check_signature(self) -> None:
        try:
            inspect.signature(self.fn).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise InputError(f"The model cannot take these args and kwargs: {error}. Give all that it needs.") from None

    def to(self, device: torch.device) -> "BoundModel":
        return BoundModel(self.fn, *tree_map_only(torch.Tensor, lambda each: each.to(device), (self.args, self.kwargs)))

    def use(self, action: Callable[["BoundModel"], Result]) -> Result:
        """The model gets NumPy arrays as they are, since it may expect them. If that fails, it gets tensors."""
        try:
            return action(self)
        except (TypeError, ValueError, RuntimeError, AttributeError, AssertionError) as error:
            if isinstance(error, InputError) or not any(map(_is_numeric_array, tree_leaves((self.args, self.kwargs)))):
                raise
            return action(BoundModel(self.fn, *tree_map(_as_tensor, (self.args, self.kwargs))))


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value.copy() if isinstance(value, _ARRAYS) else value


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, _ARRAYS) and np.asarray(value).dtype.kind in "biuf"


def _as_tensor(value: Any) -> Any:
    return torch.tensor(np.asarray(value)) if _is_numeric_array(value) else value
