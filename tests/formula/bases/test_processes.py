from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist

from torchbayes.errors import DataError, FormulaError
from torchbayes.formula.bases import read_basis
from torchbayes.formula.bases.distances import diameter
from torchbayes.formula.bases.kernels import log_spectral_density
from torchbayes.formula.syntax import parse

CORRELATIONS = {
    "exp_quad": lambda r: np.exp(-(r**2) / 2),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "exponential": lambda r: np.exp(-r),
}


def largest_error(process, points, lscales):
    density = np.exp(log_spectral_density(process.kernel, process.frequencies.T, 1.5, lscales))
    scaled = points / process.domain.dmax / lscales
    exact = CORRELATIONS[process.kernel](cdist(scaled, scaled))
    return np.abs(process.matrix * density @ process.matrix.T / 1.5**2 - exact).max()


def test_the_basis_and_the_priors_are_those_of_brms(learn, small):
    (process,), _ = learn("gp(x, k = 3, c = 3/2)", small)
    from_brms = [[0.735223452, 0.639550953, -0.178895413], [0.675158237, -0.759355883, 0.178895413]]
    assert_allclose(process.matrix[[0, -1]], from_brms, rtol=1e-8)
    assert_allclose(process.frequencies, [[1.04719755], [2.09439510], [3.14159265]], rtol=1e-8)
    assert (process.label, process.lscale_priors) == ("gp(x)", ((2.313836, 0.225373),))
    (process,), _ = learn("gp(x, z, k = 2, iso = FALSE)", small)
    assert process.lscale_priors == ((2.313836, 0.167178), (4.308447, 0.732504))
    assert learn("gp(z %% 2, k = 3)", small)[0][0].lscale_priors == (None,)


@pytest.mark.parametrize("kernel", CORRELATIONS)
@pytest.mark.parametrize(
    ("term", "lscales"), [("x, k = 900", [0.2]), ("x, z, k = 31", [0.3]), ("x, z, k = 31, iso = FALSE", [0.25, 0.35])]
)
def test_a_fine_basis_gives_the_kernel_and_knows_its_error(learn, small, kernel, term, lscales):
    (process,), _ = learn(f"gp({term}, cov = '{kernel}')", small)
    error = largest_error(process, small[["x", "z"][: 1 + ("z" in term)]].to_numpy(), lscales)
    assert_allclose(process.covariance_error(np.array([lscales])), error, atol=1e-12)
    # All but what the walls take is in the frequencies that are left out.
    assert error < process.lost_freedom(np.array([lscales]), 1.0)[0] + 0.01


@pytest.mark.parametrize("kernel", CORRELATIONS)
def test_the_lost_freedom_is_the_missing_variance_times_the_signal(learn, kernel):
    x = np.linspace(0, 1, 200)
    (process,), _ = learn(f"gp(x, k = 40, cov = '{kernel}')", {"x": x})
    density = np.exp(log_spectral_density(kernel, process.frequencies.T, 1.0, [0.04]))
    missing = 1 - (np.square(process.matrix) @ density).mean()
    assert_allclose(process.lost_freedom(np.array([[0.04]]), 50.0), 50 * missing, rtol=0.02)


def test_the_density_broadcasts_over_draws_and_takes_tensors():
    frequencies, sdgp, lscale = np.arange(6.0).reshape(2, 3), np.array([[1.0], [2.0]]), np.array([[0.3], [0.5]])
    on_tensors = log_spectral_density("matern32", torch.tensor(frequencies), torch.tensor(sdgp), [torch.tensor(lscale)])
    assert_allclose(on_tensors[1], log_spectral_density("matern32", frequencies, 2.0, [0.5, 0.5]))


@pytest.mark.parametrize("lscale", [0.008, 8.0])
def test_a_basis_that_falls_short_says_so_and_names_one_that_does_not(learn, lscale):
    data, draws = {"x": np.linspace(0, 1, 120)}, lscale * np.linspace(0.9, 1.1, 20)[:, None]
    (chosen,), _ = learn("gp(x)", data)
    assert chosen.stands_for_exact
    assert chosen.is_fine_enough(np.array([[0.05], [0.4]]), 500.0)
    assert not chosen.is_fine_enough(draws, 500.0)
    resolution, domain = chosen.resolution_for(draws, 500.0), chosen.domain
    matrix = domain.eigenfunctions(domain.standardised(data["x"][:, None]), resolution)
    finer = replace(chosen, resolution=resolution, matrix=matrix)
    assert finer.is_fine_enough(draws, 500.0)
    assert largest_error(finer, data["x"][:, None], [lscale]) < 0.1


@pytest.mark.parametrize("kernel", CORRELATIONS)
def test_outer_boxes_give_the_kernel_at_every_length_scale(learn, kernel):
    points, lscales = np.linspace(0, 1, 40)[:, None], np.geomspace(0.1, 20, 12)
    (process,), _ = learn(f"gp(x, cov = '{kernel}')", {"x": points[:, 0]})
    resolution, domain = process.resolution._replace(k=200, outer=3), process.domain
    wide = replace(
        process, resolution=resolution, matrix=domain.eigenfunctions(domain.standardised(points), resolution)
    )
    assert wide.matrix.shape[1] < 300
    assert max(largest_error(wide, points, [each]) for each in lscales) < 0.05


@pytest.mark.parametrize("term", ["gp(x)", "gp(x, z)", "gp(x, by = f, k = 5)", "gp(x, by = z, scale = FALSE)"])
def test_a_subset_gets_its_fitted_rows(learn, small, term):
    fitted, on = learn(term, small)
    for rows in [7, 3, 7], [0]:
        for part, whole in zip(on(small.iloc[rows]), fitted, strict=True):
            assert (part.resolution, part.lscale_priors) == (whole.resolution, whole.lscale_priors)
            assert_allclose(part.matrix, whole.matrix[rows], atol=1e-14)


def test_each_level_is_scaled_on_its_own_rows(learn, small):
    first, second = learn("gp(x, by = f, k = 5)", small)[0]
    (alone,), _ = learn("gp(x, k = 5)", small[small.f == "a"])
    assert (first.label, second.label, first.lscale_priors) == ("gp(x):fa", "gp(x):fb", alone.lscale_priors)
    assert_allclose(first.matrix[small.f == "a"], alone.matrix)
    assert not first.matrix[small.f == "b"].any()


@pytest.mark.parametrize("num_variables", [1, 2, 5])
def test_the_diameter_is_the_greatest_distance(num_variables):
    points = np.random.default_rng(0).normal(size=(1500, num_variables))
    on_sphere = points / np.linalg.norm(points, axis=1, keepdims=True)
    for each in points, np.exp(points), on_sphere, points[:2], points[:3]:
        assert_allclose(diameter(each), pdist(each).max(), rtol=1e-14)


def test_rows_beyond_the_box_and_inputs_that_do_not_vary_are_refused(learn, small):
    with pytest.raises(DataError, match=r"'x' must be between -8\.41667 and 18\.25.*larger c"):
        learn("gp(x, k = 5)", small)[1]({"x": [19.0]})
    with pytest.raises(DataError, match="Change their unit"):
        learn("gp(x * 1e200)", small)
    with pytest.raises(DataError, match="TRUE needs two distinct values"):
        learn("gp(x, by = z == 1)", small)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("gp(x, cov = 'matern')", "Did you mean"),
        ("gp(x, z, k = 40)", "1,600 basis functions"),
        ("gp(x, k = 0)", "whole number"),
        ("gp(x, c = -1)", "above 0"),
        ("gp(x, by = f, cmc = FALSE)", "cmc = FALSE is not supported"),
        ("gp(x, iso = 2)", "TRUE or FALSE"),
    ],
)
def test_bad_calls_are_refused_without_data(term, message):
    with pytest.raises(FormulaError, match=message):
        read_basis(parse(term))
