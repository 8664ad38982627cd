"""Compile Python functions to C functions with Numba, and hand them their data.

Compiled code here is written as C would be. It allocates nothing and counts no references, so that threads
which share an array do not fight over its counter. Its data are structs: a `NamedTuple` of arrays and
numbers that `Packed` lays out in memory and `load` reads back from the address. Compiled units call each
other by address too, so the sampler, the density and each family compile once, and apart from each other.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import event
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic, register_jitable
from numba.np.numpy_support import as_dtype
from numpy.typing import NDArray

from torchbayes.numerics.array_layout import check_array_layout
from torchbayes.numerics.code_cache import CodeCache, tell

Function = TypeVar("Function", bound=Callable[..., Any])

# The types of a struct's fields, beside `int`, `float` and other structs.
Vector = Annotated[NDArray[np.float64], types.float64[::1]]
Matrix = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Cube = Annotated[NDArray[np.float64], types.float64[:, :, ::1]]
Words = Annotated[NDArray[np.int64], types.int64[::1]]
WordMatrix = Annotated[NDArray[np.int64], types.int64[:, ::1]]
# Unsigned, so that Numba leaves out its test for negative indices.
Indices = Annotated[NDArray[np.uint32], types.uint32[::1]]

# Sums may be reordered, so that they vectorise. Full `fastmath` would also remove the tests for NaN.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_COMPILING = threading.Lock()
_DOUBLES_PER_LINE = 8


def compiled(function: Function) -> Function:
    """Let compiled code call this function."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Let compiled code call this short function at no cost."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def emitted(write: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call a function that writes its own instructions, as arithmetic on `Lanes` does.

    `write` gets LLVM's builder and then the arguments, with a pointer for each array. It may return a double.
    """

    def typed(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = write(builder, *_as_in_c(context, builder, kinds, values[0]))
            return ir.DoubleType()(0) if result is None else result

        return types.float64(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(typed)


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function`, or fetch it from the user's cache. The result has `.address` and `.ctypes`.

    A call through `.ctypes` releases the GIL. The cache notices a change in the function's module, and in all that
    this imports from the package. A closure may hold only constants that `repr` spells out in full.
    """
    check_array_layout()
    with _COMPILING, event.install_listener("numba:run_pass", _Notice(function.__name__)):
        started = time.perf_counter()
        result: Any = CFunc(function, (signature.args, signature.return_type), {}, _OPTIONS, _SelfContainedCompiler)
        result._cache = CodeCache(function)
        result.compile()
        Stopwatch.compiling += time.perf_counter() - started
        return result


class _SelfContainedLibrary(JITCodeLibrary):
    """Calls only its own copies of the functions that it has linked in.

    The loader would otherwise take whichever copy this process met first. Each is optimised apart, and can round in
    its own way, so a seed's draws would depend on what had been compiled or loaded before.
    """

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal


class _SelfContainedCompiler(Compiler):
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        self.state.library = _SelfContainedLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class Stopwatch:
    """Times a fit, less any compiling, which happens once and says nothing of the method."""

    compiling = 0.0

    def __init__(self) -> None:
        self._start = time.perf_counter() - Stopwatch.compiling

    def read(self) -> float:
        return max(0.0, time.perf_counter() - Stopwatch.compiling - self._start)


class _Notice(event.Listener):
    """Tells the user why the first fit pauses."""

    def __init__(self, name: str) -> None:
        self.pending = f"compiling {name.strip('_').replace('_', ' ')} (once; it is then cached)"

    def on_start(self, event: Any) -> None:
        if self.pending:
            tell(self.pending)
        self.pending = ""

    def on_end(self, event: Any) -> None:
        pass


class Packed:
    """A struct laid out at `address`, which is valid for as long as this object lives."""

    def __init__(self, struct: Any, *, keep: Any = None) -> None:
        """`keep` is whatever else the struct points to, such as other `Packed` objects."""
        self.struct = struct
        self.keep = keep
        self._words = np.array(_words(struct), np.int64)
        self.address: int = self._words.ctypes.data


def zeros(*shape: int) -> NDArray[np.float64]:
    """An array with cache lines of its own: no vector straddles two, and no two threads fight over one."""
    size = math.prod(shape)
    memory = np.zeros(size + 2 * _DOUBLES_PER_LINE)
    start = -(memory.ctypes.data // 8) % _DOUBLES_PER_LINE
    return memory[start : start + size].reshape(shape)


def addresses(structs: list[Packed]) -> Words:
    """A field that lists structs."""
    return np.array([struct.address for struct in structs], np.int64)


def _words(struct: Any) -> list[int]:
    words: list[int] = []
    for value, field in zip(struct, _fields(struct.__class__), strict=True):
        if field is int or field is float:
            words.append(int(value) if field is int else int(np.float64(value).view(np.int64)))
        elif isinstance(field, tuple):
            if (value.dtype, value.ndim) != field or not value.flags.c_contiguous:
                raise TypeError(f"{type(struct).__name__} needs a C-contiguous array of {field}.")
            # Numba's array struct (numba/_arraystruct.h), with no owner.
            words += (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
        else:
            words += _words(value)
    return words


@cache
def _fields(struct: Any) -> list[Any]:
    """Each field's class or, for an array, its dtype and number of dimensions."""
    hints = get_type_hints(struct, include_extras=True).values()
    return [(as_dtype(get_args(hint)[1].dtype), get_args(hint)[1].ndim) if get_args(hint) else hint for hint in hints]


def _numba_type(annotation: Any) -> Any:
    if get_args(annotation):
        return get_args(annotation)[1]
    if annotation is int or annotation is float:
        return types.int64 if annotation is int else types.float64
    hints = get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([_numba_type(hint) for hint in hints], annotation)


@intrinsic
def _load(typing_context: Any, struct: Any, address: Any) -> Any:
    """`load(Struct, address)`, in compiled code: the struct that `Packed` laid out there."""
    kind = _numba_type(struct.instance_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[1], context.get_value_type(kind).as_pointer()))

    return kind(struct, types.int64), generate


def _as_in_c(context: Any, builder: Any, kinds: Any, arguments: Any) -> list[Any]:
    """The members of a tuple, with each array as a pointer to its first element."""
    return [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
        for kind, value in zip(kinds, numba.core.cgutils.unpack_tuple(builder, arguments), strict=True)
    ]


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """`call(address, (a, b))`, in compiled code: the `double` that the C function there returns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        passed = _as_in_c(context, builder, arguments, values[1])
        function = ir.FunctionType(ir.DoubleType(), [value.type for value in passed])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), passed)

    return types.float64(types.int64, arguments), generate


@intrinsic
def _vector_at(typing_context: Any, pointer: Any, size: Any) -> Any:
    """`vector_at(pointer, size)`, in compiled code. Numba's own `carray` needs reference counts."""
    kind = types.float64[::1]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, width = context.make_array(kind)(context, builder), context.get_constant(types.intp, 8)
        context.populate_array(array, data=values[0], shape=[values[1]], strides=[width], itemsize=width, meminfo=None)
        return array._getvalue()

    return kind(pointer, types.int64), generate


@intrinsic
def _matrix_at(typing_context: Any, vector: Any, rows: Any, columns: Any) -> Any:
    """`matrix_at(vector, rows, columns)`, in compiled code: the memory from the vector's start on."""
    kind = types.float64[:, ::1]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, width = context.make_array(kind)(context, builder), context.get_constant(types.intp, 8)
        data, strides = (
            context.make_array(vector)(context, builder, values[0]).data,
            [builder.mul(values[2], width), width],
        )
        context.populate_array(array, data=data, shape=values[1:], strides=strides, itemsize=width, meminfo=None)
        return array._getvalue()

    return kind(vector, types.int64, types.int64), generate


# As their callers see them: Numba supplies the typing context.
load: Callable[[type[Any], Any], Any] = _load  # type: ignore[assignment]
call: Callable[[int, tuple[Any, ...]], float] = _call  # type: ignore[assignment]
matrix_at: Callable[[Vector, int, int], Matrix] = _matrix_at  # type: ignore[assignment]
vector_at: Callable[[Any, int], Vector] = _vector_at  # type: ignore[assignment]
