"""The check on how Numba lays out an array."""

import pytest
from numba import types
from numba.core.datamodel import default_manager, models

from torchbayes.numerics import array_layout
from torchbayes.numerics.native import c_function

MATRIX = types.float64[:, ::1]


def pretend_layout(monkeypatch, change):
    real = default_manager.lookup(MATRIX)
    members = change([(name, real.get_type(name)) for name in real._fields])
    monkeypatch.setattr(array_layout, "default_manager", manager := default_manager.copy())
    manager.register(types.Array, lambda owner, kind: models.StructModel(owner, kind, members))
    array_layout.check_array_layout.cache_clear()


def test_the_installed_layout_passes(monkeypatch):
    pretend_layout(monkeypatch, lambda members: members)
    assert c_function(lambda x: 2 * x, types.float64(types.float64)).ctypes(3) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda members: members[1:],
        lambda members: [*members, ("flags", types.intp)],
        lambda members: [*members[:-2], members[-1], members[-2]],
        lambda members: [(name, types.int32 if name == "itemsize" else kind) for name, kind in members],
    ],
    ids=["dropped", "added", "swapped", "narrowed"],
)
def test_another_layout_is_refused_before_any_code_runs(monkeypatch, change):
    pretend_layout(monkeypatch, change)
    with pytest.raises(RuntimeError, match=r"Numba .* lays out an array as .*pip install"):
        c_function(lambda x: 2 * x, types.float64(types.float64))
