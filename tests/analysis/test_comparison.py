from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from torchbayes.model import Draws, PyroProgram
from torchbayes.results import Diagnostics
from torchbayes.results.fit import SavedModel


def fit_of(draws):
    names = tuple(f"p{number}" for number in range(draws.shape[1]))
    return tb.Fit(SavedModel(None, None), Draws(names, draws[None]), "svi", Diagnostics(), 1.0, {})


def test_the_distances_are_exact_for_shifted_and_stretched_draws():
    even = np.linspace(-1, 1, 4001)[:, None]
    found = tb.compare_fits(fit_of(even * [1, 1, 2] + [0, 0.5, 0]), fit_of(even * [1, 1, 1])).table
    assert_allclose(found["mean_shift"], [0, 0.5 / even.std(), 0], atol=1e-12)
    assert_allclose(found["sd_ratio"], [1, 1, 2])
    assert_allclose(found["interval_overlap"], [1, 1.4 / 2.4, 0.5])
    assert_allclose(found["wasserstein"], np.array([0, 0.5, np.abs(even).mean()]) / even.std(), atol=1e-12)
    assert found["agrees"].tolist() == [True, False, False]


def test_noise_in_many_parameters_raises_no_alarm():
    first, second = np.random.default_rng(1).exponential(size=(2, 400, 1000))
    comparison = tb.compare_fits(fit_of(first), fit_of(second))
    assert (comparison.table["width_ratio"] > comparison.limits.width).any()
    assert comparison.agrees


def test_an_accurate_guide_agrees(known_noise):
    comparison = tb.compare_fits(known_noise.svi, known_noise.fit)
    assert comparison.agrees
    assert "The fits agree" in str(comparison)
    assert comparison.approximate_seconds == known_noise.svi.seconds
    assert comparison.reference_seconds == known_noise.fit.seconds


def test_a_mean_field_guide_on_correlated_predictors_does_not():
    x, noise, error = np.random.default_rng(1).normal(size=(3, 100))
    model = tb.LinearRegression("y ~ x + z", pd.DataFrame({"x": x, "z": x + 0.14 * noise, "y": x + error}))
    with pytest.warns(tb.DiagnosticWarning):
        quick = model.fit_svi(guide="meanfield", seed=1, progress=False)
    unwarned = replace(quick, diagnostics=Diagnostics())
    comparison = tb.compare_fits(unwarned, model.fit_nuts(seed=1, progress=False))
    assert not comparison.agrees
    assert not comparison.table.loc[["b_x", "b_z"], "agrees"].any()
    assert "'b_x'" in comparison.verdict


def test_a_fit_that_is_not_ok_never_agrees(known_noise):
    good, bad = known_noise.fit, replace(known_noise.fit, diagnostics=Diagnostics(["Raise max_steps."]))
    for role, pair in {"approximate": (bad, good), "reference": (good, bad)}.items():
        comparison = tb.compare_fits(*pair)
        assert comparison.table["agrees"].all()
        assert not comparison.agrees
        assert f"The {role} fit is not ok: Raise max_steps." in str(comparison)


def test_too_few_draws_cannot_agree():
    few = fit_of(np.random.default_rng(1).normal(size=(20, 1)))
    assert "too few" in tb.compare_fits(few, few).verdict


def test_group_effects_count(reading_fit):
    effects = reading_fit.posterior.effects[0].copy()
    effects[:, :, 3] += effects[:, :, 3].std()
    moved = replace(reading_fit, posterior=replace(reading_fit.posterior, effects=(effects,)))
    comparison = tb.compare_fits(moved, reading_fit)
    assert comparison.table["agrees"].all()
    assert not comparison.agrees
    assert reading_fit.program.effect_names(0)[3] in comparison.verdict


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model, data: model.update(formula="y | se(s) ~ 0 + Intercept + x"), "b_z"),
        (lambda model, data: model.update(priors={"b": "normal(0, 2)"}), "priors differ"),
        (lambda model, data: model.update(data=data.iloc[1:]), "different data"),
        (lambda model, data: model.update(data=data.assign(x=2 * data["x"])), "data differ in 'b_x'"),
        (lambda model, data: tb.Regression("y | se(s) ~ x", data, family="student"), "families"),
    ],
)
def test_different_models_are_an_error(known_noise, change, cause):
    other = replace(known_noise.fit, source=change(known_noise.model, known_noise.data).program)
    other = replace(other, posterior=replace(other.posterior, names=other.program.parameter_names))
    with pytest.raises(tb.InputError, match=cause):
        tb.compare_fits(other, known_noise.fit)


def test_the_order_of_terms_does_not_matter(known_noise):
    turned = known_noise.model.update(formula="y|se(s) ~ 0+Intercept+z+x").fit_nuts(seed=2, progress=False)
    assert tb.compare_fits(turned, known_noise.fit).agrees


def test_a_saved_fit_is_of_the_same_model(reading_fit, pyro_fit, tmp_path):
    for fit in (reading_fit, pyro_fit):
        fit.save(tmp_path / "fit.nc")
        assert tb.compare_fits(tb.load(tmp_path / "fit.nc"), fit).agrees


def test_pyro_models_are_told_apart_by_their_densities(pyro_fit):
    other = replace(pyro_fit, source=PyroProgram(partial(pyro_fit.source.model, prior_sd=2.0)))
    with pytest.raises(tb.InputError, match="densities differ"):
        tb.compare_fits(other, pyro_fit)


def test_a_model_is_not_a_fit(known_noise):
    with pytest.raises(tb.InputError, match="fit_nuts"):
        tb.compare_fits(known_noise.model, known_noise.fit)
