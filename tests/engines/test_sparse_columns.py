"""Factors with many levels, whose columns the compiled likelihood looks up."""

import numpy as np
import pytest

import torchbayes as tb
from tests.engines.test_compiled import assert_matches_pyro, points_near_the_mode
from tests.simulate import dataset, run_pilot
from torchbayes.engines.native import row_table
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.engines.native.sparse_columns import split_columns


def with_many_levels(family):
    data = dataset(family, 900)
    return data.assign(many=[f"level{number}" for number in np.random.default_rng(0).integers(60, size=len(data))])


@pytest.fixture
def splits(monkeypatch):
    found = []
    monkeypatch.setattr(row_table, "split_columns", lambda matrix: found.append(split_columns(matrix)) or found[-1])
    return found


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("poisson", "y ~ x + many + offset(z) + (x | g)"),
        ("bernoulli", "y | weights(w) ~ 0 + many + f"),
        ("student", "y ~ many * x"),
        ("cumulative", "y ~ many + z + (1 | g) + (1 | h)"),
        ("lognormal", "y | cens(c) ~ many"),
        ("gaussian", ["y ~ x", "sigma ~ many"]),
    ],
)
def test_the_density_is_pyros(family, formula, splits):
    priors = {"b": "normal(0, 1)"} | ({"b_sigma": "normal(0, 1)"} if family == "gaussian" else {})
    assert_matches_pyro(tb.Regression(formula, with_many_levels(family), family, priors=priors))
    assert splits
    assert all(len(split.values) <= 2 for split in splits)


def test_a_batch_of_rows_has_the_density_that_dense_columns_give(monkeypatch):
    model = tb.Regression(
        "y ~ x + many + (1 | g)", with_many_levels("poisson"), "poisson", priors={"b": "normal(0, 1)"}
    )
    pilot, rows = run_pilot(model.program), np.arange(3, 800, 2)
    points = points_near_the_mode(pilot)
    sparse = CompiledDensity(pilot.structure.subsample(rows))(points)
    monkeypatch.setattr(row_table, "split_columns", lambda matrix: None)
    for found, expected in zip(sparse, CompiledDensity(pilot.structure.subsample(rows))(points), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_dense_columns_are_left_alone():
    assert split_columns(np.random.default_rng(0).normal(size=(200, 40))) is None
