import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import block_diag

import torchbayes as tb
from tests.simulate import dataset, run_pilot
from torchbayes.coordinates.conditional import build_conditional, effects_matrix
from torchbayes.coordinates.maps import StructuredCoordinates
from torchbayes.coordinates.merging import merge_rows, row_weights


@pytest.mark.parametrize(("family", "most_rows"), [("bernoulli", 48), ("gaussian", 48), ("lognormal", 48)])
def test_equal_rows_merge_and_keep_their_weight(family, most_rows):
    program = tb.Regression("y | weights(w) ~ f + (1 | g)", dataset(family, 2000), family).program
    merged = merge_rows(program)
    assert merged.num_rows <= most_rows
    assert row_weights(merged.response).sum() == pytest.approx(program.design.response.weights.sum())


def test_the_stages_give_the_exact_conditional_mean_at_the_pilot():
    structure = run_pilot(
        tb.LinearRegression("y ~ x + (x | g) + (1 | h) + (1 | k)", dataset(rows=200)).program
    ).structure
    linear, rng = structure.inputs[0], np.random.default_rng(0)
    matrix, weights, target = effects_matrix(linear), rng.uniform(0.5, 2, 200), rng.normal(size=200)
    scales = [np.array([[0.8, 0], [0.3, 0.5]]), np.array([[1.5]]), np.array([[0.2]])]
    conditional = build_conditional(linear, matrix, weights, weights * target, scales)

    prior = block_diag(*(np.kron(scales[k] @ scales[k].T, np.eye(len(term.levels))) for k, term in linear.groups))
    dense, coefficients = matrix.toarray(), rng.normal(size=2)
    precision = dense.T @ (weights[:, None] * dense) + np.linalg.inv(prior)
    expected = np.linalg.solve(precision, dense.T @ (weights * (target - coefficients @ linear.basis)))
    np.testing.assert_allclose(conditional.means(coefficients, scales), expected, atol=1e-5)


def test_the_shear_straightens_the_ridge_between_the_intercept_and_the_shift():
    data = pd.DataFrame({"y": 70 + np.random.default_rng(0).lognormal(4.6, 0.2, 400)})
    pilot = run_pilot(tb.Regression("y ~ 1", data, "shifted_lognormal").program)
    coordinates = StructuredCoordinates(pilot.structure)
    points = torch.tensor(pilot.geometry.centre).repeat(5, 1)
    points[:, 1] += torch.linspace(-4, 0.5, 5)
    values, _ = coordinates.constrain(points)
    torch.testing.assert_close(coordinates.unconstrain(values), points)
    # Given the shift, the intercept's posterior is that of the mean of log(y - shift).
    logs = np.log(data.y.to_numpy() - values["ndt"].numpy()[:, None])
    assert np.ptp(logs.mean(axis=1)) > 20 * logs.std(axis=1).max() / np.sqrt(400)
    assert (np.abs(values["Intercept"].numpy() - logs.mean(axis=1)) < logs.std(axis=1) / np.sqrt(400)).all()
