"""The guide's correlations among effects, on normal densities whose covariance is known."""

import numpy as np
import pytest

from torchbayes.engines import Geometry
from torchbayes.inference.svi.low_rank import LowRankMove, far_from_identity
from torchbayes.model.pyro_state import isolated_pyro


def with_spectrum(curvatures):
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(len(curvatures),) * 2)).Q
    return (directions * curvatures) @ directions.T


@pytest.mark.parametrize(
    ("curvatures", "most_rank"),
    [
        (np.ones(300), 80),
        (np.r_[0.01, 0.1, 0.3, 1.9, np.linspace(0.98, 1.02, 296)], 80),
        (np.linspace(0.3, 1.7, 300), 300),
        (np.array([0.5, 1.0, 2.0]), 3),
    ],
    ids=["identity", "a few outliers", "broad", "smaller than a block"],
)
def test_the_rank_grows_until_what_is_left_out_is_negligible(curvatures, most_rank):
    matrix, identity = with_spectrum(curvatures), np.eye(len(curvatures))
    with isolated_pyro(seed=1):
        found, directions = far_from_identity(lambda rows: rows @ matrix, len(matrix))
    assert len(found) <= most_rank
    np.testing.assert_allclose(directions.T @ directions, np.eye(len(found)), atol=1e-10)
    ratio = matrix @ (identity + (directions * (1 / found - 1)) @ directions.T)
    divergence = (np.trace(ratio) - len(matrix) - np.linalg.slogdet(ratio)[1]) / 2
    assert divergence < 0.25


def test_the_move_gives_a_normal_its_covariance_and_has_the_jacobian_that_it_reports():
    centre, scale = np.r_[5.0, -300, np.zeros(12)], np.array([[0.01, 0], [20, 50]])
    laplace = Geometry(centre, scale, np.ones(12))
    whitened = np.eye(14)
    whitened[:12, :12] = with_spectrum(np.linspace(0.2, 3, 12))
    root = laplace.with_dense(14).dense_scale
    covariance = root @ np.linalg.inv(whitened) @ root.T

    def density(points, cores):
        return np.zeros(len(points)), np.linalg.solve(covariance, (centre - points).T).T

    with isolated_pyro(seed=1):
        move = LowRankMove(density, laplace, range(10), cores=1)
    start = Geometry(centre, move.global_scale, np.ones(12))
    theta, noise = np.hsplit(start.unwhiten(np.eye(14)), [2])
    steps = np.hstack([theta, move(theta, noise)]) - centre
    np.testing.assert_allclose(steps.T @ steps, covariance, rtol=1e-6, atol=1e-10)
    assert move.log_jacobian.item() == pytest.approx(
        np.linalg.slogdet(steps)[1] - np.linalg.slogdet(move.global_scale)[1]
    )


def test_the_move_gives_two_predictors_their_links_within_levels_and_with_a_small_factor():
    """θ has 2 coordinates. Factors of 3 and 200 levels are in the first predictor, and the latter in another."""
    rng, whitened, first, second = np.random.default_rng(0), np.eye(405), np.arange(5, 205), np.arange(205, 405)
    whitened[first, second] = whitened[second, first] = rng.uniform(0.3, 0.9, 200)
    whitened[:5, second] = 0.015 * rng.normal(size=(5, 200))
    whitened[second, :5] = whitened[:5, second].T
    centre = np.r_[5.0, -3, rng.normal(0, 0.3, 403)]

    def density(points, cores):
        return np.zeros(len(points)), (centre - points) @ whitened

    with isolated_pyro(seed=1):
        columns = [("h", 3), ("g", 200), ("g", 200)]
        move = LowRankMove(density, Geometry(centre, np.eye(2), np.ones(403)), range(3), cores=1, columns=columns)
    start = Geometry(np.r_[centre[:2], np.zeros(403)], move.global_scale, np.ones(403))
    theta, noise = np.hsplit(start.unwhiten(np.eye(405)), [2])
    steps = np.hstack([theta, move(theta, noise)]) - centre
    np.testing.assert_allclose(steps.T @ steps, np.linalg.inv(whitened), atol=1e-9)
    assert move.log_jacobian.item() == pytest.approx(
        np.linalg.slogdet(steps)[1] - np.linalg.slogdet(move.global_scale)[1]
    )


def test_the_move_gives_crossed_factors_in_two_predictors_their_slight_links():
    """θ has 2 coordinates. No effect is among the smaller ones of its own predictor."""
    rng, whitened = np.random.default_rng(0), np.eye(302)
    whitened[2:102, 102:] = 0.01 * rng.normal(size=(100, 200))
    whitened[102:, 2:102] = whitened[2:102, 102:].T

    def density(points, cores):
        return np.zeros(len(points)), -points @ whitened

    laplace = Geometry(np.zeros(302), np.eye(2), np.ones(300))
    with isolated_pyro(seed=1):
        move = LowRankMove(density, laplace, [], cores=1, columns=[("subject", 100), ("item", 200)])
    steps = move(np.zeros((300, 2)), np.eye(300))
    np.testing.assert_allclose(steps.T @ steps, np.linalg.inv(whitened)[2:, 2:], atol=1e-9)


def test_the_move_reaches_the_effects_of_a_joint_block_before_the_smaller_ones():
    whitened = np.eye(12)
    whitened[2:, 2:] = with_spectrum(np.linspace(0.2, 3, 10))

    def density(points, cores):
        return np.zeros(len(points)), -points @ whitened

    with isolated_pyro(seed=1):
        move = LowRankMove(density, Geometry(np.zeros(12), np.eye(2), np.ones(10)), range(4, 10), cores=1)
    steps = move(np.zeros((10, 2)), np.eye(10))
    np.testing.assert_allclose(steps.T @ steps, np.linalg.inv(whitened)[2:, 2:], atol=1e-9)
