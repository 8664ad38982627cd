import numpy as np
import pytest
import torch
from torch.distributions.transforms import CorrCholeskyTransform

import torchbayes as tb
from tests.simulate import dataset
from torchbayes.engines.torch.replay import CpuReplay
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model.transforms import transform_to


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "y ~ x + (x | g) + (1 | h)"),
        ("cumulative", "y ~ f"),
        ("lognormal", "y | cens(c) ~ x + (1 | g)"),
    ],
)
def test_the_replayed_graph_follows_its_input(family, formula):
    target = RegressionTarget(tb.Regression(formula, dataset(family), family).program, "torch", torch.device("cpu"))
    rng = np.random.default_rng(0)
    for count in (4, 4, 1, 9):
        points = target.geometry.unwhiten(rng.normal(size=(count, target.density.size)))
        for found, expected in zip(target.density(points), target.pilot.density(points), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)
    assert isinstance(target.density._traced, CpuReplay)


@pytest.mark.parametrize("dimension", [2, 3, 5])
def test_the_correlation_factor_is_torchs(dimension):
    ours, torchs = transform_to(torch.distributions.constraints.corr_cholesky), CorrCholeskyTransform()
    x = torch.tensor(np.random.default_rng(0).normal(size=(6, dimension * (dimension - 1) // 2)))
    torch.testing.assert_close(ours(x), torchs(x))
    torch.testing.assert_close(ours.inv(torchs(x)), x)
    torch.testing.assert_close(ours.log_abs_det_jacobian(x, ours(x)), torchs.log_abs_det_jacobian(x, torchs(x)))
