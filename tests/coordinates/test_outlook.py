import numpy as np
import pandas as pd
import pytest

import torchbayes as tb
from tests.simulate import assert_is_the_pyro_model, run_pilot
from torchbayes.engines.native.compiled import CompiledDensity
from torchbayes.inference.pilot.approximator import Approximator, Around


def table(num_levels, rows_per_level, seed=0):
    """`y` has slopes that do not vary, and a spread that does."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(num_levels), rows_per_level)
    (x, z, noise), effects = rng.normal(size=(3, len(g))), rng.normal(size=(3, num_levels))[:, g]
    return pd.DataFrame(
        {
            "g": g,
            "h": rng.integers(25, size=len(g)),
            "x": x,
            "z": z,
            "y": 0.5 * effects[0] + 0.3 * x + np.exp(0.3 * effects[1]) * noise,
            "v": rng.normal(3 * effects[1] + z, 4),
            "u": rng.normal(0.1 * effects[2], 0.2),
            "rt": 200 + np.exp(5.5 + 0.2 * effects[0] + 0.35 * noise),
            "kind": np.digitize(rng.normal(0.5 * effects[0]), [-0.5, 0.5]) + 1,
            "k": rng.poisson(np.exp(0.4 * effects[0])),
        }
    )


def test_normal_responses_have_their_exact_conditional_at_any_correlations():
    """The counts only keep the responses from being stacked."""
    formulas = ["y ~ x + (x | p | g)", "v ~ z + (1 | p | g)", "u ~ x + z + (z | p | g)", "k ~ x"]
    families = dict.fromkeys("yvu", "gaussian") | {"k": "poisson"}
    pilot, rng = run_pilot(tb.Regression(formulas, table(30, 5), families).program), np.random.default_rng(0)
    count, centre = pilot.structure.num_globals, pilot.geometry.centre
    density = CompiledDensity(Approximator(pilot.structure).build(Around.of(pilot.density, centre)))
    points = centre + rng.normal(size=(5, len(centre)))
    # The sigmas' ratios stay as they were where the conditional was built.
    sigmas = np.concatenate([pilot.structure.coordinates.positions[f"sigma_{name}"] for name in "yvu"])
    points[:, sigmas] = centre[sigmas] + rng.normal(0, 0.3, (5, 1))
    np.testing.assert_allclose(density(points)[1][:, count:], -points[:, count:], atol=1e-6)


@pytest.mark.parametrize(
    "effects",
    [
        ["a + b + c ~ 1 + (1 | p | g)"],
        ["a ~ z + (z | g)", "b + c ~ 1 + (1 | g)"],
        ["a + b ~ 1 + (1 | p | g)", "c ~ 1 + (1 | g)"],
        ["a ~ 1", "b ~ z", "c ~ 1 + (1 | g)"],
    ],
)
def test_a_curve_that_is_linear_in_its_parameters_has_its_exact_conditional(effects):
    formulas, priors = ["y ~ a + b * (x + 2) + c * (x + 2)^2", *effects], {"b": "normal(0, 1)", "sigma": "constant(1)"}
    pilot = run_pilot(tb.Regression(formulas, table(30, 8), priors=priors, nl=True).program)
    points = pilot.geometry.centre + np.random.default_rng(0).normal(size=(5, pilot.density.size))
    count = pilot.structure.num_globals
    np.testing.assert_allclose(pilot.density(points)[1][:, count:], -points[:, count:], atol=1e-5)


@pytest.mark.parametrize(
    ("formulas", "family", "num_levels"),
    [
        (["y ~ x + (x | p | g)", "sigma ~ z + (1 | p | g)"], "gaussian", 600),
        (["y ~ x + (x | p | g) + (1 | q | h)", "sigma ~ (z | p | g) + (1 | q | h)"], "gaussian", 40),
        (["y ~ 0 + (1 | p | g)", "sigma ~ x + (1 | p | g) + (1 | h)", "nu ~ 0 + (1 | p | g)"], "student", 40),
        (["kind ~ x + (x | p | g)"], "categorical", 40),
        (["kind ~ x + (1 | g)"], "categorical", 600),
        (["rt ~ x + (x | p | g) + (1 | h)", "sigma ~ (1 | p | g)"], "shifted_lognormal", 40),
    ],
)
def test_the_compiled_density_is_the_pyro_models(formulas, family, num_levels):
    model = tb.Regression(formulas, table(num_levels, 6), family)
    pilot = run_pilot(model.program)
    assert any(each.later for each in pilot.structure.outlooks.values())
    assert_is_the_pyro_model(model, pilot)


def test_crossed_effects_have_their_exact_mean_given_a_parameter_that_has_none():
    formulas, priors = ["y ~ a + b * (x + 2)", "a ~ 1 + (1 | g) + (1 | h)", "b ~ 1"], {"b": "normal(0, 1)"}
    pilot = run_pilot(tb.Regression(formulas, table(30, 8), priors=priors, nl=True).program)
    count, point = pilot.structure.num_globals, pilot.geometry.centre.copy()
    density = CompiledDensity(Approximator(pilot.structure).build(Around.of(pilot.density, point)))
    point[count:] = 0
    point[pilot.structure.coordinates.positions["b_b_Intercept"]] += 1
    np.testing.assert_allclose(density(point[None])[1][0, count:], 0, atol=1e-4)


def test_effects_follow_a_shift():
    """Otherwise they would all move against the intercept as it follows `ndt`, and leave a narrow ridge."""
    model = tb.Regression("rt ~ x + (1 | g) + (1 | h)", table(100, 40), "shifted_lognormal")
    fit = model.fit_nuts(seed=1, progress=False)
    assert fit.summary().loc["ndt", "ess_bulk"] > 2000
    assert "keeping" not in str(fit)


def test_factors_that_differ_only_in_rows_of_no_weight_are_not_coupled():
    data = table(20, 6).assign(fewer=lambda data: data.g.clip(upper=16), w=lambda data: 1.0 * (data.g < 17))
    formulas = ["kind | weights(w) ~ x", "mu2 ~ x + (1 | g)", "mu3 ~ x + (1 | fewer)"]
    structure = run_pilot(tb.Regression(formulas, data, "categorical").program).structure
    assert not any(each.later for each in structure.outlooks.values())


def test_later_stages_past_the_limit_are_left_out(monkeypatch):
    monkeypatch.setattr("torchbayes.coordinates.outlook._MOST_COEFFICIENTS", 2)
    formulas = ["y ~ a + b * (x + 2) + c * (x + 2)^2", "a + b + c ~ 1 + (1 | p | g)"]
    model = tb.Regression(formulas, table(30, 8), priors={"b": "normal(0, 1)"}, nl=True)
    pilot = run_pilot(model.program)
    assert [list(each.later) for each in pilot.structure.outlooks.values()] == [[1], [2], []]
    assert_is_the_pyro_model(model, pilot)


def test_a_slope_that_does_not_vary_makes_no_funnel_with_the_spread():
    """Its correlation with sigma's effects may then be near ±1, where sigma's rows fix the slope's z."""
    model = tb.Regression(["y ~ x + (x | p | g)", "sigma ~ (1 | p | g)"], table(100, 40))
    fit = model.fit_nuts(seed=1, progress=False)
    assert fit.diagnostics.ok
    assert fit.summary().loc["cor_g__x__sigma_Intercept", "ess_bulk"] > 1500
