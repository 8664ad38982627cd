"""Watches torch work on a point, and records the steps that would do the same to any other.

Beside the memory of each tensor that depends on the point lies a *shadow*, with the slot of each element. A view reads
the shadow through its own strides, and a write in place goes to it likewise, so neither needs a rule. Operations on
constants alone are simply run.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyro
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchbayes.engines.graph.rules import MOVES, RULES, NoRule, truncated
from torchbayes.engines.graph.schedule import Untraceable
from torchbayes.engines.graph.slots import Slots
from torchbayes.engines.graph.steps import Run, Steps
from torchbayes.numerics.arrays import Integers

_LIBRARIES = tuple(
    str(each) for each in (Path(torch.__file__).parent, Path(pyro.__file__).parent, Path(__file__).parents[2])
)
_READS_ONLY_SHAPE = {f"new_{each}" for each in ("zeros", "ones", "full", "empty", "empty_strided")}
_READS_ONLY_SHAPE |= {f"{each}_like" for each in ("zeros", "ones", "full", "empty")} | {"_linalg_check_errors"}
_ALIASES = {"_index_put_impl": "index_put", "_unsafe_index_put": "index_put", "_unsafe_index": "index"}
_ON_TRUTH_VALUES = {f"bitwise_{each}": f"logical_{each}" for each in ("not", "and", "or", "xor")}
# To spare a copy, these factorise the transpose of a matrix that is stored by rows. Their gradients expect that.
_FACTORISE_BY_ROWS = {"_linalg_slogdet", "_linalg_det"}
_MOST_MADE_DENSE = 1_000_000
_MAY_CHANGE_TYPE = {"_to_copy", "copy", "fill", "add"}
# These take a tensor's values without an operation that could be watched.
_TO_PYTHON = {Tensor.numpy, Tensor.tolist, Tensor.__array__}
_FROM_PYTHON = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


def record(function: Callable[[Tensor], Sequence[Tensor]], point: Tensor) -> tuple[Steps, list[Integers]]:
    """The steps from a vector to the function's results, and the slots of each result."""
    recorder = _Recorder(point := point.clone())
    with _Escapes(recorder), recorder:
        results = function(point)
    if recorder.refusal:
        raise Untraceable(recorder.refusal)
    return recorder.steps, [np.array(recorder.read(each).array) for each in results]


class _Facts(NamedTuple):
    name: str
    is_view: bool
    writes: bool
    has_data_as_shape: bool


@cache
def _facts(operation: Any) -> _Facts:
    name, tags = operation.overloadpacket.__name__.removesuffix("_"), operation.tags
    is_view = operation.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view"
    writes = any(each.alias_info and each.alias_info.is_write for each in operation._schema.arguments)
    return _Facts(_ALIASES.get(name, name), is_view, writes, torch.Tag.dynamic_output_shape in tags)


class _Recorder(TorchDispatchMode):
    def __init__(self, point: Tensor) -> None:
        super().__init__()
        self.steps, self.refusal = Steps(len(point)), ""
        self._shadows: WeakKeyDictionary[Any, Integers] = WeakKeyDictionary()
        self._decomposing: list[str] = []
        self._write(point, Run(1, len(point)).slots)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes longer than most fits.
        return False

    def varies(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._shadows

    def read(self, tensor: Tensor) -> Slots:
        if self.varies(tensor):
            return Slots(self.steps, self._shadow(tensor))
        return Slots.of(self.steps, tensor.item() if not tensor.dim() else tensor.to_dense().numpy(force=True))

    def refuse(self, action: str) -> None:
        """Torch is left to finish, since an error here could be caught by the model's own code."""
        self.refusal = self.refusal or f"it {action}{_place_in_model()}"

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = kwargs or {}, _facts(operation)
        if facts.is_view or facts.name in _READS_ONLY_SHAPE or self.refusal:
            return operation(*args, **kwargs)
        # `_Escapes` is for the model's own calls.
        with torch._C.DisableTorchFunction():
            if not any(map(self.varies, _tensors([*args, *kwargs.values()]))):
                return operation(*args, **kwargs)
            # First, since the operation may overwrite its arguments.
            slots = self._lower(operation, facts, args, {key: each for key, each in kwargs.items() if key != "out"})
            result = operation(*args, **kwargs)
            self._keep(facts.name, result, slots, args)
        return result

    def _lower(self, operation: Any, facts: _Facts, args: Any, kwargs: Any) -> Any:
        """The slots of the results, or None if they cannot be had."""
        name, tensors = facts.name, list(_tensors(args))
        if any(each.layout != torch.strided and each.numel() > _MOST_MADE_DENSE for each in tensors):
            return self.refuse("uses a large sparse tensor, in place of which `index_add` would do")
        if name in _ON_TRUTH_VALUES and all(each.dtype == torch.bool for each in tensors):
            name = _ON_TRUTH_VALUES[name]
        if name in _FACTORISE_BY_ROWS and args[0].is_contiguous():
            args = (args[0].mT,)
        if name in MOVES:
            steering = list(_tensors([each for place, each in enumerate(args) if place not in MOVES[name]]))
            varying = [each for each in steering if self.varies(each) and not self.read(each).is_constant]
            accumulates = (name == "index_put" and any(args[3:4])) or "reduce" in kwargs
            if not (varying or accumulates):
                return self._move(operation, MOVES[name], args, kwargs)
            if facts.has_data_as_shape and any(each.dtype == torch.bool for each in varying):
                return self.refuse("selects elements by a condition on a latent variable")
            if name == "index_put":
                args = (args[0], [self._index(each) for each in args[1]], *args[2:4])
        elif facts.has_data_as_shape:
            return self.refuse(f"calls `{name}`, whose shape depends on a latent variable")
        if name in RULES:
            try:
                return RULES[name](
                    *map(self._lifted, args), **{key: self._lifted(each) for key, each in kwargs.items()}
                )
            except (NoRule, TypeError):  # The latter for an option that the rule does not take.
                return None
        return self._decompose(operation, facts, args, kwargs)

    def _move(self, operation: Any, moved: Sequence[int], args: Any, kwargs: Any) -> Slots:
        def slots(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return list(map(slots, each))
            return torch.tensor(self.read(each).array) if isinstance(each, Tensor) else self.steps.number(float(each))

        args = [slots(each) if place in moved else each for place, each in enumerate(args)]
        return Slots(self.steps, operation(*args, **kwargs).numpy())

    def _decompose(self, operation: Any, facts: _Facts, args: Any, kwargs: Any) -> Any:
        if operation.namespace != "aten" or str(operation) in self._decomposing:
            return None
        self._decomposing.append(str(operation))
        try:
            with self:
                args = (args[0].clone(), *args[1:]) if facts.writes else args
                result = decomposition_table.get(operation, operation.decompose)(*args, **kwargs)
        finally:
            self._decomposing.pop()
        return None if result is NotImplemented else self._lifted(result)

    def _keep(self, name: str, result: Any, slots: Any, args: Any) -> None:
        if isinstance(result, bool | int | float | complex):
            return self.refuse("turns a latent variable into a Python value, as `if`, `.item()` and `math` do")
        results = result if isinstance(result, list | tuple) else [result]
        found = slots if isinstance(slots, list | tuple) else [slots] * len(results)
        for tensor, own in zip(results, found, strict=True):
            if tensor is None or not tensor.numel():
                continue
            if tensor.is_complex() or tensor.layout != torch.strided:
                return self.refuse("makes complex numbers or a sparse tensor from a latent variable")
            if own is None:
                # The model may never use it for its density.
                label = self._decomposing[0].split(".")[1] if self._decomposing else name
                reason = f"torch's `{label}` has no compiled form{_place_in_model()}"
                start = self.steps.add_step("unknown", (), tensor.numel(), 0, reason)
                own = Slots(self.steps, Run(start, tensor.numel()).slots)
            elif name in _MAY_CHANGE_TYPE and not tensor.is_floating_point():
                if tensor.dtype == torch.bool:
                    own = own.equals(0).equals(0)
                elif any(each.is_floating_point() for each in _tensors(args)):
                    own = truncated(own)
            self._write(tensor, own.array)
        return None

    def _lifted(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.read(argument)
        return type(argument)(map(self._lifted, argument)) if type(argument) in (list, tuple) else argument

    def _index(self, index: Tensor | None) -> Any:
        """As the rule for `index_put` takes it."""
        if index is None:
            return None
        if self.read(index).is_constant:
            return index.numpy()
        return (index,) if index.dtype == torch.bool else index

    def _shadow(self, tensor: Tensor) -> Integers:
        whole, strides = self._shadows[tensor.untyped_storage()], [8 * each for each in tensor.stride()]
        offset = 8 * tensor.storage_offset() if tensor.numel() else 0
        return np.ndarray(tensor.shape, np.int64, whole, offset, strides)

    def _write(self, tensor: Tensor, slots: Integers) -> None:
        if (storage := tensor.untyped_storage()) not in self._shadows:
            size = storage.nbytes() // tensor.element_size()
            self._shadows[storage] = np.zeros(size, np.int64)
            if size != tensor.numel():
                # A write into part of a constant. The other parts keep their values.
                self._shadows[storage][:] = Slots.of(
                    self.steps, tensor.as_strided([size], [1], 0).numpy(force=True)
                ).array
        self._shadow(tensor)[...] = slots.reshape(tensor.shape) if slots.size == tensor.numel() else slots


class _Escapes(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _TO_PYTHON and self.recorder.varies(args[0]):
            self.recorder.refuse("hands a latent variable to NumPy or to a list")
        elif function in _FROM_PYTHON:
            lists = [each for each in args if isinstance(each, list | tuple)]
            if any(map(self.recorder.varies, _tensors(lists))):
                self.recorder.refuse("puts latent variables in `torch.tensor([...])`, where `torch.stack` is needed")
        return function(*args, **(kwargs or {}))


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors(each)


def _place_in_model() -> str:
    """The innermost line of the user's that was called by way of Pyro or this package."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    inside = frames[: max((place for place, (path, _) in enumerate(frames) if path == __file__), default=0)]
    own = [(path, line) for path, line in inside if not path.startswith(_LIBRARIES) and "contextlib" not in path]
    return f" (line {own[0][1]} of {Path(own[0][0]).name})" if own else ""
