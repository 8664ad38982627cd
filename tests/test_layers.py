"""Imports point down the layers, as docs/architecture.md lists them, and never in a circle."""

import ast
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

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


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def modules_imported(source, modules):
    """Wherever the import stands: inside a function and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Write imports in full, so that these tests can follow them."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def import_circles(sources):
    """The sets of modules in which each leads to every other."""
    names = np.array(list(sources))
    imports = [np.isin(names, list(modules_imported(source, sources))) for source in sources.values()]
    count, labels = connected_components(np.array(imports), connection="strong")
    components = (set(names[labels == label].tolist()) for label in range(count))
    return [each for each in components if len(each) > 1]


def test_there_is_no_import_circle():
    sources = {module_name(path): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    assert not list(import_circles(sources))


def test_a_hidden_circle_is_found():
    sources = {
        "p": "from p.a import A",
        "p.a": "def f():\n    from p import b",
        "p.b": "if TYPE_CHECKING:\n    import p.c",
        "p.c": "from p import A",
        "p.d": "from p.a import A",
    }
    assert import_circles(sources) == [{"p", "p.a", "p.b", "p.c"}]
