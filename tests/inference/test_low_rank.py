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
        move = LowRankMove(density, laplace, 12, cores=1)
    start = Geometry(centre, move.global_scale, np.ones(12))
    theta, noise = np.hsplit(start.unwhiten(np.eye(14)), [2])
    steps = np.hstack([theta, move(theta, noise)]) - centre
    np.testing.assert_allclose(steps.T @ steps, covariance, rtol=1e-6, atol=1e-10)
    assert move.log_jacobian == pytest.approx(np.linalg.slogdet(steps)[1] - np.linalg.slogdet(move.global_scale)[1])
