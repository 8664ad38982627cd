"""Many effects are drawn only when they are read."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import torchbayes as tb
from tests.simulate import dataset
from torchbayes.inference.svi.built_in import build_guide
from torchbayes.inference.svi.guide_draws import PointDraws
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model.pyro_state import isolated_pyro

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


@pytest.mark.parametrize(
    ("family", "formula"),
    [("poisson", "y ~ x + (1 | many) + (1 | h)"), ("gaussian", "y ~ x + (1 | many) + (1 | more)")],
)
def test_a_guides_deferred_effects_belong_to_its_draws_even_if_it_is_trained_on(family, formula):
    rng = np.random.default_rng(0)
    data = dataset(family, 6000).assign(many=np.arange(6000) % 1050, more=rng.permutation(6000) % 1100)
    target = RegressionTarget(tb.Regression(formula, data, family).program, "compiled", torch.device("cpu"))
    with isolated_pyro(seed=1), torch.no_grad():
        guide, _ = build_guide(target, "auto")
        for parameter in guide.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        points = PointDraws(guide.shape, target.density.size, 1100, rng)
        before = points.whole(cores=1)
        guide.flow.location += 1
    np.testing.assert_array_equal(points.whole(cores=2), before)
    np.testing.assert_allclose(points.first, before[:, : target.structure.num_globals], rtol=1e-12)
