import ast
import errno
import importlib
import sys
from pathlib import Path

import numba
import pytest
from numba.core.codegen import JITCPUCodegen

import torchbayes
from torchbayes.numerics import code_cache

KERNEL = """
from numba import types
from torchbayes.numerics.native import c_function
from torchbayes.tiny_middle import (
    FACTOR,
)

def build(shift):
    def scaled(x):
        return FACTOR * x + shift
    return c_function(scaled, types.float64(types.float64))
"""


class Package:
    """A kernel whose constant is two imports away, in a folder that stands in for the package."""

    def __init__(self, folder, monkeypatch):
        self.source, self.cache, self.monkeypatch = folder / "source", folder / "cache", monkeypatch
        self.source.mkdir()
        (self.source / "tiny_kernel.py").write_text(KERNEL)
        (self.source / "tiny_middle.py").write_text("from torchbayes import tiny_leaf\nFACTOR = tiny_leaf.FACTOR")
        self.set_factor(2)
        monkeypatch.setattr(torchbayes, "__path__", [*torchbayes.__path__, str(self.source)])
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setattr(code_cache, "_PACKAGE", self.source)
        monkeypatch.setattr(numba.config, "CACHE_DIR", str(self.cache))

    @property
    def files(self):
        return sorted(filter(Path.is_file, self.cache.rglob("*")))

    def set_factor(self, factor):
        (self.source / "tiny_leaf.py").write_text(f"FACTOR = {factor}")

    def forget(self):
        for name in ("tiny_kernel", "tiny_middle", "tiny_leaf"):
            sys.modules.pop(f"torchbayes.{name}", None)
            vars(torchbayes).pop(name, None)

    def start(self):
        """As a new process would."""
        self.forget()
        self.monkeypatch.setattr(code_cache, "_SOURCES", code_cache._read_package())
        return importlib.import_module("torchbayes.tiny_kernel")

    def run(self, shift=0):
        """The function's value at 10, and whether it came from the cache."""
        function = self.start().build(shift)
        return function.ctypes(10), bool(function.cache_hits)


@pytest.fixture
def package(tmp_path, monkeypatch):
    made = Package(tmp_path, monkeypatch)
    yield made
    made.forget()


def test_each_closure_is_compiled_once(package):
    assert [package.run(shift) for shift in (0, 1, 0, 1)] == [(20, False), (21, False), (20, True), (21, True)]


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda content: content[:-100], lambda content: b""])
def test_a_damaged_file_is_replaced(package, damage):
    package.run()
    (path,) = package.files
    path.write_bytes(damage(path.read_bytes()))
    assert [package.run(), package.run()] == [(20, False), (20, True)]


def test_a_whole_file_of_another_function_is_not_used(package):
    package.run(0)
    package.run(1)
    first, second = package.files
    first.write_bytes(second.read_bytes())
    assert [package.run(0)[0], package.run(1)[0]] == [20, 21]


def test_a_change_in_any_imported_file_is_noticed_and_no_other(package):
    package.run()
    (package.source / "unrelated.py").write_text("x = 1")
    assert package.run() == (20, True)
    package.set_factor(3)
    assert package.run() == (30, False)


def test_a_process_that_outlives_an_upgrade_leaves_no_old_code_for_the_new_version(package):
    old = package.start()
    package.set_factor(3)
    assert old.build(0).ctypes(10) == 20
    assert package.run() == (30, False)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (JITCPUCodegen, "magic_tuple", lambda self: ("x86_64", "another processor", "")),
        (numba, "__version__", "0.1"),
        (code_cache.llvmlite, "__version__", "0.1"),
        (code_cache.platform, "python_version", lambda: "3.99.0"),
        (numba.config, "LOOP_VECTORIZE", 0),
    ],
)
def test_unlike_machines_share_a_folder_and_no_code(package, owner, name, value):
    package.run()
    with pytest.MonkeyPatch.context() as other:
        other.setattr(owner, name, value)
        assert [package.run(), package.run()] == [(20, False), (20, True)]
    assert package.run() == (20, True)


def test_a_folder_that_cannot_be_made(package, capsys):
    package.cache.write_text("A file is in the way.")
    assert [package.run(), package.run()] == [(20, False), (20, False)]
    assert "set NUMBA_CACHE_DIR" in capsys.readouterr().err
    assert not list(package.source.rglob("__pycache__"))


def test_a_full_disk_leaves_nothing(package, monkeypatch, capsys):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert (package.run(), package.files) == ((20, False), [])
    assert "No space left" in capsys.readouterr().err


def test_another_writer_may_come_between_a_write_and_its_rename(package, monkeypatch):
    write = Path.write_bytes

    def interrupted(path, content):
        write(path, content)
        monkeypatch.setattr(Path, "write_bytes", write)
        code_cache._replace(path.with_suffix("").with_suffix(".bin"), b"The other's")

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    assert [package.run(), package.run(), len(package.files)] == [(20, False), (20, True), 1]


def test_every_import_within_the_package_is_followed():
    for name, source in code_cache._SOURCES.items():
        found = set(code_cache._imported(source))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{name} has a relative import"
                prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
                for module in [*prefix, *(".".join([*prefix, alias.name]) for alias in node.names)]:
                    if module.startswith("torchbayes."):
                        assert module.removeprefix("torchbayes.").replace(".", "/") + ".py" in found, name
    assert "formula/design.py" in code_cache._reached(["engines/native/row_kernel.py"])
