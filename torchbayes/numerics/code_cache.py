"""Keeps compiled code on disk between processes. Whatever is wrong with the disk, the cost is one more compile.

Numba's own cache misses a change in a callee, trusts a damaged file, and numbers its files without a lock. Here
each function has one file, named by a digest of all that its machine code depends on. The file starts with a
checksum, and comes into place in one step. So there is no index to keep, and processes need no lock.
"""

import contextlib
import hashlib
import os
import pickle
import platform
import re
import sys
import uuid
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
import scipy
from numba.core import serialize
from numba.core.compiler import CompileResult

_PACKAGE = Path(__file__).parent.parent
# Those that can change machine code. The processor's own settings are in `magic_tuple`.
_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX", "USING_SVML", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")
# The module, and any names taken from it. Parsing every file would take longer than loading the code does.
_IMPORT = re.compile(rb"torchbayes\.?([\w.]*)(?: import (\([^)]*\)|.*))?")


def _read_package() -> dict[str, bytes]:
    """Each source file, by its path within the package."""
    sources = {}
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        prefix = Path(folder).relative_to(_PACKAGE)
        for name in names:
            if name.endswith(".py"):
                with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                    sources[(prefix / name).as_posix()] = file.read()
    return sources


# Read now, with the imports. After an upgrade or an edit, the files are no longer the code that this process runs.
_SOURCES = _read_package()


class CodeCache:
    """The cache of one function, with the two methods that Numba calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        path = Path(function.__code__.co_filename)
        own = path.relative_to(_PACKAGE).as_posix() if path.is_relative_to(_PACKAGE) else None
        # With no source to tell one version of the function from another, nothing is cached.
        self._sources = _reached([own, "numerics/native.py"]) if own in _SOURCES else {}

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        # Numba would first import all its implementations, which takes longer than a small fit. A C function
        # that counts no references needs none of them in order to run.
        if not self._sources:
            return None
        try:
            path = self._path(signature, context)
            checksum, _, payload = path.read_bytes().partition(b"\n")
            if checksum != _checksum(path, payload):
                return None
            return CompileResult._rebuild(context, *pickle.loads(payload))
        except Exception:  # Unpickling can raise anything, and compiling mends it all.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # Dynamic globals are addresses in this process. A changed file may have been imported after it changed.
        if not self._sources or result.library.has_dynamic_globals or self._sources.items() - _read_package().items():
            return
        payload = serialize.dumps(result._reduce())
        try:
            path = self._path(signature, result.target_context)
            _replace(path, _checksum(path, payload) + b"\n" + payload)
        except OSError as error:
            tell(
                f"the compiled code could not be cached ({error}), so each process will compile it again. "
                "Make room there, or set NUMBA_CACHE_DIR to a folder that you can write to."
            )

    def _path(self, signature: Any, context: Any) -> Path:
        function, config = self._function, vars(numba.config)
        facts = [
            (function.__module__, function.__qualname__, function.__code__.co_firstlineno, str(signature)),
            [cell.cell_contents for cell in function.__closure__ or ()],
            [(name, hashlib.sha256(self._sources[name]).hexdigest()) for name in sorted(self._sources)],
            context.codegen().magic_tuple(),
            (sys.implementation.cache_tag, platform.python_version()),
            [library.__version__ for library in (numba, llvmlite, np, scipy)],
            [config.get(name) for name in _SETTINGS],
        ]
        folder = Path(config["CACHE_DIR"] or platformdirs.user_cache_dir("torchbayes"), "compiled")
        name = re.sub(r"\W", "", function.__name__).strip("_")
        return folder / f"{name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.bin"


def tell(message: str) -> None:
    """On standard error, which may be missing, or be a file on the same full disk."""
    with contextlib.suppress(OSError, AttributeError):
        sys.stderr.write(f"torchbayes: {message}\n")


def _reached(roots: Iterable[str]) -> dict[str, bytes]:
    """These source files, and all that they import from the package, directly or not."""
    reached, waiting = {}, list(roots)
    while waiting:
        if (name := waiting.pop()) in _SOURCES and name not in reached:
            reached[name] = _SOURCES[name]
            waiting += _imported(reached[name])
    return reached


@cache
def _imported(source: bytes) -> list[str]:
    """The files that the source's imports may stand for. All of the package's imports are absolute."""
    modules = []
    for found in _IMPORT.finditer(source):
        if source.endswith((b"from ", b"import "), 0, found.start()):
            module, names = found[1].decode().replace(".", "/"), re.findall(r"\w+", (found[2] or b"").decode())
            modules += [module, *(f"{module}/{name}".lstrip("/") for name in names)]
    return [module + ending for module in modules for ending in (".py", "/__init__.py")]


def _checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too, so that a whole file under another's name is not taken for that one."""
    return hashlib.sha256(path.name.encode() + payload).hexdigest().encode()


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
