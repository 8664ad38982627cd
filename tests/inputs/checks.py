"""Quiet fits, and the exact posterior that they are held to."""

import numpy as np
import pytest

from tests.simulate import assert_moments, chains_of

FLAT = {"Intercept": "flat", "sigma": "flat"}
both_methods = pytest.mark.parametrize("method", ["nuts", "svi"])
# A false alarm, or a NumPy warning that leaks out, fails a test.
no_stray_warnings = pytest.mark.filterwarnings("error::torchbayes.TorchbayesWarning", "error::RuntimeWarning")


def fit_by(model, method="nuts", *, seed=1, **options):
    return getattr(model, f"fit_{method}")(seed=seed, progress=False, **options)


def assert_posterior(fit, name, mean, sd):
    """NUTS is held to Monte Carlo error, and SVI to its documented limits for a gaussian model."""
    values = chains_of(fit, name)
    if fit.method == "nuts":
        assert_moments(values, mean, sd**2)
    else:
        assert abs(values.mean() - mean) < 0.15 * sd
        assert 1 / 1.15 < values.std() / sd < 1.15


def assert_least_squares(fit, y, columns):
    """With b and sigma flat, b is Student-t about least squares, with n - p - 1 degrees of freedom.

    `columns` gives the column of the design for each coefficient.
    """
    y = np.asarray(y, float)
    matrix = np.column_stack([np.broadcast_to(np.asarray(each, float), len(y)) for each in columns.values()])
    means, (squares,), *_ = np.linalg.lstsq(matrix, y)
    variances = np.diag(np.linalg.inv(matrix.T @ matrix)) * squares / (len(y) - len(columns) - 3)
    assert [name for name in fit.summary().index if name.startswith("b_")] == list(columns)
    for name, mean, variance in zip(columns, means, variances, strict=True):
        assert_posterior(fit, name, mean, np.sqrt(variance))
