import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from torchbayes.errors import DataError, FormulaError
from torchbayes.formula.bases import read_basis, thin_plate
from torchbayes.formula.bases.inputs import spread_over
from torchbayes.formula.syntax import parse

NEW = {"x": [2.5, 13], "z": [3, 0.5], "f": ["b", "a"]}
# From brms 2.23's standata() for the rows of NEW: the entries 11, 12 and 22 of each Zs Zs', and then of Xs Xs'.
FROM_BRMS = {
    "s(x, k = 6)": [[0.12945316, -0.22651106, 0.8236981], [0.02506921, -0.08385218, 0.2804711]],
    "s(x, k = 3)": [[9.6641607e-05, -0.0025417646, 0.066850786], [0.52377, -1.75192, 5.859871]],
    "s(x, k = 6, m = 1)": [[0.37628698, -0.46417424, 1.3292662], [0, 0, 0]],
    "s(x, bs = 'cr', k = 5)": [[0.95806747, 0.5400128, 34.028151], [0.6488055, -2.170142, 7.258752]],
    "s(x, bs = 'cc', k = 5)": [[1.7210705, 1.7095561, 1.7185114], [0, 0, 0]],
    "s(x, k = 5, by = f)": [[0, 0, 0.31110081], [0.046885508, 0, 0], [0.01300805, 0, 0.1455324]],
    "s(x, k = 5, by = z)": [[2.1269617, 0.41317491, 0.20735066], [1.081937, -0.05878479, 0.1234982]],
    "s(x, f, bs = 're')": [[0.051652893, 0, 1.3966942], [0, 0, 0]],
    "t2(x, z, k = 4)": [
        [0.0011443327, 0.0040066163, 0.17436294],
        [0.0027560851, 0.0010691813, 0.0893226],
        [0.0051360649, -0.010894957, 0.15745535],
        [1.535597, -0.4558999, 22.61827],
    ],
}


def blocks(smooths):
    return [block for each in smooths for block in each.penalised] + [np.hstack([x.unpenalised for x in smooths])]


def covariances(smooths):
    return [(block @ block.T)[np.triu_indices(len(block))] for block in blocks(smooths)]


@pytest.mark.parametrize("term", FROM_BRMS)
def test_the_prior_on_new_rows_is_that_of_brms(learn, small, term):
    assert_allclose(covariances(learn(term, small)[1](NEW)), FROM_BRMS[term], rtol=1e-6)


def test_a_surface_has_the_prior_of_brms_and_a_free_plane(learn, small):
    (surface,), on = learn("s(x, z, k = 8)", small)
    assert_allclose(covariances(on(NEW))[0], [0.084206048, -0.047479576, 0.17507165], rtol=1e-6)
    plane = small[["x", "z"]] - small[["x", "z"]].mean()
    size = np.sqrt(np.square(surface.penalised[0]).mean())
    assert_allclose(surface.unpenalised, size * plane / plane.std(ddof=0), atol=1e-10)


@pytest.mark.parametrize(
    "term", [*FROM_BRMS, "s(x, z, k = 8)", "s(x, fx = TRUE, k = 4)", "t2(x, f, bs = c('tp', 're'), full = TRUE)"]
)
def test_a_subset_gets_its_fitted_rows_with_no_decomposition(learn, small, term, monkeypatch):
    fitted, on = learn(term, small)
    for name in "eigh", "qr", "rq":
        monkeypatch.delattr(linalg, name)
    for rows in [7, 2, 7], [0]:
        for part, whole in zip(blocks(on(small.iloc[rows])), blocks(fitted), strict=True):
            assert_allclose(part, whole[rows], atol=1e-12)


def test_labels_have_no_options_or_spaces_and_an_ordered_factor_has_a_reference(learn, small):
    data = small.assign(diet=[1, 2, 3] * 4, **{"body mass": small.x})

    def labels(term):
        return [each.label for each in learn(term, data)[0]]

    assert labels("s(x, by = factor( diet ), k = 5)") == [f"s(x):factor(diet){level}" for level in "123"]
    assert labels("s(x, by = ordered(diet), k = 5)") == ["s(x):ordered(diet)2", "s(x):ordered(diet)3"]
    assert labels("t2(log(x + 1), `body mass`, by = z, k = 3)") == ["t2(log(x+1),body mass):z"]
    assert labels("s(x, by = z > 5)") == ["s(x):z>5FALSE", "s(x):z>5TRUE"]


def test_an_unpenalised_smooth_spans_the_penalised_one(learn, small):
    (fixed,), (smooth,) = (learn(f"s(x, k = 6, fx = {fx})", small)[0] for fx in ("TRUE", "FALSE"))
    assert (fixed.penalised, fixed.unpenalised.shape) == ((), (12, 5))
    assert linalg.subspace_angles(fixed.unpenalised, np.hstack(blocks([smooth]))).max() < 1e-10


@pytest.mark.parametrize("bs", ["tp", "cr", "cc"])
def test_the_prior_does_not_depend_on_units_even_on_an_even_grid(learn, bs):
    x = np.random.default_rng(0).integers(0, 30, 300).astype(float)
    expected = covariances(learn(f"s(x, bs = '{bs}')", {"x": x})[0])
    for moved in x * 3, x / 7, x * 12, x * 1e-40, 1e9 + x:
        assert_allclose(covariances(learn(f"s(x, bs = '{bs}')", {"x": moved})[0]), expected, atol=1e-6)


def test_lanczos_and_a_share_of_the_knots_give_nearly_the_full_basis(learn, monkeypatch):
    data = {"x": np.random.default_rng(0).uniform(size=400)}
    (by_lanczos,), _ = learn("s(x)", data)
    monkeypatch.setattr(thin_plate, "eigsh", lambda matrix, count, v0: linalg.eigh(matrix))
    assert_allclose(by_lanczos.penalised[0], learn("s(x)", data)[0][0].penalised[0], atol=1e-8)
    monkeypatch.setattr(thin_plate, "MAX_KNOTS", 200)
    thinned = learn("s(x)", data)[0]
    assert 0 < linalg.subspace_angles(np.hstack(blocks(thinned)), np.hstack(blocks([by_lanczos]))).max() < 0.05


def test_knots_from_a_sorted_grid_reach_all_its_lines():
    chosen = spread_over(10_000, 2_000)
    assert len(set(chosen)) == 2_000
    assert np.ptp(np.bincount(chosen % 5, minlength=5)) < 10


def test_a_level_whose_rows_lie_at_the_mean_does_not_blow_up_the_free_column(learn):
    data = {"x": [0, 0, -3, -2, -1, 1, 2, 3], "f": list("aabbbbbb")}
    second = learn("s(x, k = 5, by = f)", data)[0][1]
    assert_allclose(second.unpenalised, learn("s(x, k = 5)", data)[0][0].unpenalised, atol=1e-10)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s()", "1 to 10 different variables"),
        ("s(x, x)", "different variables"),
        ("s(x, 5)", "5 is not a variable"),
        ("s(x, by = 'f')", "without quotes"),
        ("s(x, k = 2)", "k must be from 3 to 1,000"),
        ("s(x, k = 3, bs = 'cc')", "k must be from 4"),
        ("s(x, k = 1e9)", "whole number from 1 to 1,000"),
        ("s(x, k = z)", "Expected numbers"),
        ("s(x, k = c(4, 5))", "k takes one value, not 2"),
        ("t2(x, z, k = 40)", "1,600 basis functions"),
        ("t2(x, z, d = 3)", "d must add up"),
        ("s(x, f, bs = 'fs')", "'fs' is one of mgcv's bases that torchbayes lacks"),
        ("s(x, bs = 'xx')", "'xx' is unknown"),
        ("s(x, z, bs = 'cr')", "takes one variable"),
        ("s(x, z, m = 1)", "more than half"),
        ("s(x, bs = 'cr', m = 1)", "m is not supported"),
        ("s(x, id = 1)", "'id'"),
        ("s(te(x, z))", "torchbayes lacks"),
    ],
)
def test_bad_calls_are_refused_without_data(term, message):
    with pytest.raises(FormulaError, match=message):
        read_basis(parse(term))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s(x, k = 13)", "12 distinct values of 'x'. The largest k is 12"),
        ("s(x, z)", "The largest k is 12"),
        ("t2(x, z %% 4)", "The largest k is 4"),
        ("s(z %% 2)", "No k is that small"),
        ("s(f)", r"'f' is text or categories.*by = f"),
        ("s(x, 2 * x, k = 6)", "follows from the others"),
        ("s(x, by = 0 * z)", "0 in every row"),
        ("s(x, by = z > 0)", "only one level"),
        ("s(exp(z * 3), bs = 'cr', k = 12)", "spaced too unevenly"),
    ],
)
def test_data_that_do_not_suit_a_smooth_are_refused(learn, small, term, message):
    with pytest.raises(DataError, match=message):
        learn(term, small)


@pytest.mark.parametrize("term", ["s(x, by = g)", "s(g, bs = 're')"])
def test_too_many_levels_are_refused_before_their_columns_are_made(learn, term):
    with pytest.raises(DataError, match="limit of 5,000 columns"):
        learn(term, {"x": np.arange(6000.0), "g": pd.Categorical(range(6000))})


@pytest.mark.parametrize("term", ["s(x, by = f)", "s(f, bs = 're')"])
def test_an_unseen_level_is_an_error(learn, small, term):
    with pytest.raises(DataError, match="never saw: 'c'"):
        learn(term, small)[1]({"x": [1.0], "f": ["c"]})
