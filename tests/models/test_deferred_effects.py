"""A gaussian model's many effects are drawn only when they are read."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import torchbayes as tb

GROUPS, ROWS_EACH, DRAWS = 4000, 3, 1000
QUIET = {"seed": 1, "progress": False}
METHODS = {"fit_nuts": {"draws": DRAWS // 2, "chains": 2}, "fit_svi": {"draws": DRAWS}}


@pytest.fixture(scope="module")
def model():
    rng, groups = np.random.default_rng(0), np.arange(GROUPS * ROWS_EACH) % GROUPS
    return tb.LinearRegression(
        "y ~ (1 | g)", pd.DataFrame({"g": groups, "y": rng.normal(rng.normal(size=GROUPS)[groups])})
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_summary_needs_no_memory_for_them(model, method):
    getattr(model, method)(**METHODS[method], **QUIET)  # Imports and compiled code are not the fit's.
    tracemalloc.start()
    try:
        fit = getattr(model, method)(**METHODS[method], **QUIET)
        str(fit), fit.draws(groups=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * GROUPS * DRAWS / 4


@pytest.mark.parametrize("method", METHODS)
def test_they_have_their_exact_conditional_given_each_draw(model, method):
    fit = getattr(model, method)(**METHODS[method], **QUIET)
    draws = fit.draws(groups=False)
    intercept, sd, sigma = (draws[[name]].to_numpy() for name in ("b_Intercept", "sd_g__Intercept", "sigma"))
    variance = 1 / (ROWS_EACH / sigma**2 + 1 / sd**2)
    mean = variance * ROWS_EACH / sigma**2 * (model.data.groupby("g").y.mean().to_numpy() - intercept)
    noise = (fit.draws().filter(like="r_g").to_numpy() - mean) / np.sqrt(variance)
    # A draw's mean would show effects that were paired with another draw's intercept.
    assert noise.mean(axis=1).var() * GROUPS == pytest.approx(1, abs=4 * np.sqrt(2 / DRAWS))
    assert noise.var() == pytest.approx(1, abs=4 * np.sqrt(2 / noise.size))


def test_they_are_the_same_however_they_are_first_read(model, tmp_path):
    first, second, third = (model.fit_nuts(**METHODS["fit_nuts"], cores=cores, **QUIET) for cores in (1, 2, 2))
    second.save(tmp_path / "fit.nc")
    for other in (first, tb.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(third))):
        np.testing.assert_array_equal(other.posterior.effects[0], first.posterior.effects[0])
