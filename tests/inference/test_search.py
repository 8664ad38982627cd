"""Climbs from many starts: which tops count as new, and what the climbs cost."""

import numpy as np
import pytest

from experiments.modes.cases import generate
from experiments.modes.study import model_of
from torchbayes.engines import Density, Geometry
from torchbayes.inference.modes.search import Start, new_tops
from torchbayes.inference.pilot import search

UNIT = Geometry(np.zeros(1), np.eye(1), np.zeros(0))


class Waves(Density):
    """Tops of one height at every multiple of 2π."""

    size, calls = 1, 0

    def __call__(self, points):
        self.calls += len(points)
        return np.cos(points[:, 0]), -np.sin(points)


def tops_from(density, starts, cores=1):
    found = new_tops(density, [Start(np.array([each])) for each in starts], UNIT, [np.zeros(1)], cores=cores)
    return [top[0] / (2 * np.pi) for top, _ in found]


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("periods", [1, 2, 3, 26, 93])
def test_a_top_of_the_same_height_is_new_whatever_lies_between(periods, cores):
    far = 2 * np.pi * periods
    assert tops_from(Waves(), [0.3, far + 0.3, far - 0.4, -0.5], cores) == pytest.approx([periods], abs=0.01)


def test_a_start_is_climbed_from_once():
    once, often = Waves(), Waves()
    assert tops_from(once, [7.0]) == tops_from(often, [7.0] * 5)
    assert once.calls == often.calls


def test_threads_find_the_same_modes(monkeypatch):
    monkeypatch.setattr(search, "_WORTH_THREADS", 0)
    program = model_of(generate(505).problem).program  # It has a small second mode.
    alone, shared = ([each.mode.geometry.centre for each in search.run_pilots(program, cores)] for cores in (1, 3))
    assert len(alone) > 1
    np.testing.assert_array_equal(alone, shared)
