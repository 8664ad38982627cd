"""NUTS and its adaptation, on densities with known answers."""

import numpy as np
import pytest
from scipy import special

from tests.simulate import assert_moments
from torchbayes.engines import Density, Geometry
from torchbayes.inference.nuts.adaptation import dense_rescaling, window_lengths
from torchbayes.inference.nuts.chains import Chains, NutsOptions, dispersed_starts
from torchbayes.numerics.lbfgs import descend


class Function(Density):
    def __init__(self, size, function):
        self.size, self.function = size, function

    def __call__(self, points):
        with np.errstate(all="ignore"):
            return self.function(points)


def normal(mean, covariance):
    precision = np.linalg.inv(covariance)
    return Function(
        len(mean), lambda x: (-0.5 * (((x - mean) @ precision) * (x - mean)).sum(1), (mean - x) @ precision)
    )


def run(density, *, dense=0, warmup=300, draws=500, max_depth=10, target_accept=0.8):
    geometry = Geometry(np.zeros(density.size), np.zeros((0, 0)), np.ones(density.size)).with_dense(dense)
    starts = dispersed_starts(density, geometry, 32, np.random.default_rng(0))
    chains = Chains(density, geometry, starts, NutsOptions(target_accept, max_depth, 1), seed=np.random.SeedSequence(0))
    chains.warm_up(warmup)
    return chains, chains.sample(draws)


@pytest.mark.parametrize("dense", [0, 2, 3])
def test_a_badly_scaled_normal(dense):
    mean, sds = np.array([50.0, -0.01, 3.0]), np.array([100, 0.001, 1])
    covariance = np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]]) * np.outer(sds, sds)
    chains, found = run(normal(mean, covariance), dense=dense)
    for number in range(3):
        assert_moments(found.points[..., number], mean[number], sds[number] ** 2)
    assert not found.statistics["diverging"].any()
    if dense == 3:
        root = chains.geometry.dense_scale / sds[:, None]
        np.testing.assert_allclose(root @ root.T, covariance / np.outer(sds, sds), atol=1e-3)


def test_trajectories_of_a_fixed_angle_keep_a_skewed_density():
    """The logarithm of a Gamma(2) variable, whose steep side has steps divided and rejected."""
    chains, _ = run(Function(2, lambda x: ((2 * x - np.exp(x)).sum(1), 2 - np.exp(x))), draws=1)
    step, found = chains.step_size, chains.sample_turns(1000, 1.7)
    assert_moments(found.points[..., 0], special.digamma(2), special.polygamma(1, 2))
    assert np.median(found.statistics["n_steps"]) == pytest.approx(1.7 / step, abs=1)
    assert chains.step_size == step
    assert chains.sample(20).statistics["tree_depth"].mean() > 1


@pytest.mark.parametrize(("mean", "sd"), [(500, 50), (5e4, 3e3), (2e9, 1e8), (0.3, 1e-3)])
def test_every_chain_comes_down_a_long_slope(mean, sd):
    """The mean and the log sd of 200 observations, under flat priors, from starts near zero."""

    def posterior(x):
        gap, precision = x[:, 0] - mean, 200 * np.exp(-2 * x[:, 1])
        squares = precision * (sd**2 + gap**2)
        return -200 * x[:, 1] - squares / 2, np.column_stack([-precision * gap, squares - 200])

    _, found = run(Function(2, posterior), dense=2, warmup=400, draws=200)
    assert_moments(found.points[..., 0], mean, sd**2 / 197)
    assert found.statistics["n_steps"].mean() < 8


def test_chains_in_modes_of_like_height_stay_apart_for_r_hat_to_see():
    _, found = run(Function(1, lambda x: (x[:, 0] - 200 * (x[:, 0] ** 2 - 1) ** 2, 1 - 800 * x * (x**2 - 1))), draws=10)
    assert set(np.sign(found.points[:, -1, 0])) == {-1, 1}


def test_a_skewed_density():
    """The logarithm of a Gamma(2) variable."""
    _, found = run(Function(1, lambda x: (2 * x[:, 0] - np.exp(x[:, 0]), 2 - np.exp(x))), draws=2000)
    assert_moments(found.points[..., 0], special.digamma(2), special.polygamma(1, 2))


@pytest.mark.parametrize("target", [0.7, 0.95])
def test_the_step_size_reaches_its_target(target):
    """The correlations are beyond a diagonal metric. Without them every step would be accepted."""
    neighbours = 0.5 ** np.abs(np.subtract.outer(np.arange(20), np.arange(20)))
    _, found = run(normal(np.zeros(20), neighbours), target_accept=target, draws=100)
    assert found.statistics["acceptance_rate"].mean() == pytest.approx(target, abs=0.05)


def test_a_normal_of_many_dimensions_costs_no_energy_and_three_steps_a_draw():
    mean, sds = np.linspace(-3, 3, 2000), np.geomspace(0.5, 2, 2000)
    density = Function(2000, lambda x: (-0.5 * (((x - mean) / sds) ** 2).sum(1), (mean - x) / sds**2))
    _, found = run(density, warmup=100, draws=100)
    assert found.statistics["acceptance_rate"].min() > 1 - 1e-9
    assert (found.statistics["n_steps"] == 3).all()
    assert_moments(found.points[..., 0], -3, 0.25)


def test_a_wall_gives_divergences_and_is_never_crossed():
    _, found = run(Function(1, lambda x: (np.where(x[:, 0] > 0, -0.5 * x[:, 0] ** 2, np.nan), -x)), max_depth=5)
    assert found.statistics["diverging"].any()
    assert_moments(found.points[..., 0], np.sqrt(2 / np.pi), 1 - 2 / np.pi)


def test_steps_are_divided_where_a_neck_is_too_narrow_for_them():
    """x₁ has the sd exp(x₀ / 2). The warm-up's step is too large once x₀ is two sds below its mean."""

    def funnel(x):
        scaled = x[:, 1] * np.exp(-x[:, 0])
        height = -(x[:, 0] ** 2 + x[:, 0] + scaled * x[:, 1]) / 2
        return height, np.column_stack([(scaled * x[:, 1] - 1) / 2 - x[:, 0], -scaled])

    _, found = run(Function(2, funnel), warmup=100, draws=1000, target_accept=0.6)
    assert not found.statistics["diverging"].any()
    assert (found.statistics["n_steps"] > 2 ** (found.statistics["tree_depth"] + 1)).any()
    assert_moments(found.points[..., 0], 0, 1)
    assert_moments(1.0 * (found.points[..., 0] < -2), share := special.ndtr(-2), share * (1 - share))


def test_a_run_can_be_cut_short_at_a_divergence_and_only_then():
    wall = Function(1, lambda x: (np.where(x[:, 0] > 0, -0.5 * x[:, 0] ** 2, np.nan), -x))
    cut = run(wall, warmup=50, draws=1, max_depth=5)[0].sample(200, until_divergence=True)
    assert cut.points.shape[1] == cut.statistics["lp"].shape[1] < 200
    assert cut.statistics["diverging"].any()
    whole, in_parts = (
        run(normal(np.zeros(2), np.eye(2)), warmup=50, draws=1)[0].sample(47, until_divergence=each)
        for each in (False, True)
    )
    np.testing.assert_allclose(in_parts.points, whole.points, atol=1e-9)


def test_a_geometry_that_is_not_triangular_keeps_its_covariance_and_its_starts():
    rng = np.random.default_rng(0)
    root, starts, asked = rng.normal(size=(19, 19)), rng.normal(size=(4, 19)), []
    exact = normal(np.zeros(19), root @ root.T)
    density = Function(19, lambda x: asked.append(x.copy()) or exact(x))
    geometry, options = Geometry(np.zeros(19), root, np.zeros(0)), NutsOptions(0.8, 10, 1)
    found = Chains(density, geometry, starts, options, seed=np.random.SeedSequence(0)).sample(20)
    np.testing.assert_allclose(asked[0], starts)
    assert found.statistics["acceptance_rate"].min() > 1 - 1e-9


def test_a_normal_of_one_dimension_is_never_left_after_a_single_step():
    _, found = run(normal(np.zeros(1), np.eye(1)), warmup=50, draws=1000)
    assert found.statistics["n_steps"].min() == 3
    assert_moments(found.points[..., 0], 0, 1)


def test_the_tree_stops_at_its_greatest_depth():
    _, found = run(normal(np.zeros(2), 1e6 * np.eye(2)), warmup=0, draws=5, max_depth=3)
    assert (found.statistics["n_steps"] == 7).all()
    assert (found.statistics["tree_depth"] == 3).all()


def test_the_metric_is_exact_for_a_normal_from_draws_that_are_not_from_it():
    rng = np.random.default_rng(0)
    covariance, points = np.array([[4, 1.8], [1.8, 1]]), rng.uniform(size=(200, 2))
    root = dense_rescaling(points, -points @ np.linalg.inv(covariance))
    np.testing.assert_allclose(root @ root.T, covariance, rtol=0.01)


@pytest.mark.parametrize("extreme", [1e200, np.inf, np.nan])
def test_a_gradient_too_large_to_square_leaves_its_scale_as_it_was(extreme):
    points = np.random.default_rng(0).normal(size=(200, 2))
    gradients = -points / 9
    gradients[0, 0] = extreme
    np.testing.assert_allclose(dense_rescaling(points, gradients), np.diag([1, 3]))


@pytest.mark.parametrize("warmup", [0, 1, 7, 50, 200, 1001])
def test_the_windows_fill_the_warmup(warmup):
    assert sum(window_lengths(warmup)) == warmup


def test_lbfgs_backs_off_from_where_the_objective_is_undefined():
    def objective(point):
        x, y = point
        if x > 1.2:
            return np.nan, np.full(2, np.nan)
        return (1 - x) ** 2 + 100 * (y - x**2) ** 2, np.array([-2 * (1 - x) - 400 * x * (y - x**2), 200 * (y - x**2)])

    *_, last = descend(objective, np.array([-1.2, 1.0]))
    assert last.point == pytest.approx([1, 1], abs=1e-6)
