"""Imports point down the layers, as docs/architecture.md lists them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torchbayes"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"reporting"},
    {"plots"},
    {"analysis"},
    {"interface"},
    {"inference"},
    {"results"},
    {"engines"},
    {"coordinates"},
    {"model"},
    {"terms"},
    {"parameters"},
    {"families"},
    {"formula", "priors"},
    {"numerics", "datasets", "readers"},
    {"errors"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def layers_imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            # The package's own top level imports every layer.
            yield from (parts[1] if len(parts) > 1 else "cli" for parts in names if parts[0] == "torchbayes")


def upward_imports(layer, source):
    return {each for each in layers_imported(source) if each != layer and DEPTHS.get(each, 0) <= DEPTHS[layer]}


@pytest.mark.parametrize(
    "path",
    sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}),
    ids=lambda path: str(path.relative_to(PACKAGE)),
)
def test_imports_point_down(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    assert not upward_imports(layer, path.read_text(encoding="utf-8"))


def test_an_upward_import_is_found():
    assert upward_imports("results", "def f():\n    from torchbayes import interface, errors") == {"interface"}
