import numpy as np
import pandas as pd
import pytest

import torchbayes as tb
from tests.simulate import assert_is_the_pyro_model, run_pilot

QUIET = {"seed": 1, "progress": False}
SHARED = ["y ~ x + (x | p | g)", "sigma ~ (1 | p | g)"]


def table(num_levels, rows_per_level, slope_sd=0.3):
    """Sigma's effects have a correlation of 0.8 with the intercepts, and none with the slopes."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(num_levels), rows_per_level)
    (x, z, noise), effects = rng.normal(size=(3, len(g))), rng.normal(size=(3, num_levels))[:, g]
    eta = 0.5 * effects[0] + (0.3 + slope_sd * effects[1]) * x
    of_sigma = 0.32 * effects[0] + 0.24 * effects[2]
    y = eta + np.exp(of_sigma - 0.5) * noise
    columns = {"g": g, "school": g // 4, "h": rng.integers(20, size=len(g)), "x": x, "z": z, "y": y}
    columns |= {"true_intercept": effects[0], "true_slope": effects[1], "true_sigma": of_sigma}
    columns["item"] = np.arange(len(g)) % 37
    return pd.DataFrame(columns).assign(
        size=np.exp(y), kind=np.digitize(y, [-0.5, 0.5]) + 1, v=rng.normal(z + effects[0])
    )


def is_weighted(pilot):
    return [stage.weights is not None for stage in pilot.structure.stages]


@pytest.mark.parametrize(
    "formulas",
    [SHARED, ["y ~ x + (x | g)", "sigma ~ (1 | g)"], ["y ~ x + (1 | g)", "sigma ~ (1 | school) + (1 | g)"]],
)
def test_a_normal_mean_has_its_exact_conditional_at_any_sigmas(formulas):
    pilot = run_pilot(tb.Regression(formulas, table(40, 6)).program)
    points = pilot.geometry.centre + 1.5 * np.random.default_rng(0).normal(size=(5, pilot.density.size))
    own = slice(pilot.structure.ends[-2], None)
    np.testing.assert_allclose(pilot.density(points)[1][:, own], -points[:, own], atol=1e-5)


@pytest.mark.parametrize(
    ("formulas", "family", "num_levels", "expected"),
    [
        (SHARED, "student", 600, [False, True]),
        (
            ["y ~ x + (x | p | g) + (1 | q | item)", "sigma ~ (1 | p | g) + (1 | q | item)"],
            "gaussian",
            60,
            [0, 0, 1, 1],
        ),
        (["y ~ x + (x | p | g) + (1 | h)", "sigma ~ z + (z | p | g) + (1 | h)"], "gaussian", 40, [0, 0, 1, 1]),
        (["y ~ x + (1 | g) + (1 | h)", "sigma ~ 0 + (1 | school)"], "gaussian", 40, [False, False, True]),
        (["size ~ x + (1 | gr(g, dist = 'student'))", "shape ~ x + (1 | g)"], "gamma", 40, [False, True]),
        (["kind ~ x + (1 | p | g)", "disc ~ 0 + (1 | p | g)"], "cumulative", 40, [False, True]),
        (["y ~ x + (1 | p | g)", "v ~ (z | p | g)", "sigma_y ~ (1 | p | g)"], "gaussian", 40, [False, True, False]),
    ],
)
def test_the_compiled_density_is_the_pyro_models(formulas, family, num_levels, expected):
    model = tb.Regression(formulas, table(num_levels, 6), family)
    pilot = run_pilot(model.program)
    assert is_weighted(pilot) == expected
    assert_is_the_pyro_model(model, pilot)


@pytest.mark.parametrize(
    ("formulas", "family", "num_levels"),
    [
        (SHARED, "gaussian", 12),
        (["y ~ x + (1 | p | school) + (1 | g)", "sigma ~ (1 | p | school)"], "gaussian", 140),
        (["y ~ x + (1 | p | mm(g, h))", "sigma ~ (1 | p | mm(g, h))"], "gaussian", 40),
        (["y ~ x + (1 | g)", "sigma1 ~ (1 | g)"], "mixture(gaussian, gaussian)", 40),
    ],
    ids=["few levels", "a nested factor", "coupled levels", "a mixture"],
)
def test_sigma_does_not_lead_where_the_mean_may_need_a_joint_block_or_has_other_sigmas(formulas, family, num_levels):
    assert not any(
        each.leads for each in tb.Regression(formulas, table(num_levels, 6), family).program.sites.predictors
    )


@pytest.mark.parametrize("method", ["fit_nuts", "fit_svi"])
def test_correlations_keep_their_names_and_order_although_sigma_comes_first(method, tmp_path):
    data = table(150, 30)
    fit = getattr(tb.Regression(SHARED, data), method)(**QUIET)
    found = fit.summary().filter(like="cor_", axis=0)
    assert list(found.index) == [
        "cor_g__Intercept__x",
        "cor_g__Intercept__sigma_Intercept",
        "cor_g__x__sigma_Intercept",
    ]
    truth = data.filter(like="true_").corr().to_numpy()[np.tril_indices(3, -1)]
    assert (np.abs(found["mean"] - truth) < 3 * found["sd"]).all()
    fit.save(tmp_path / "fit.npz")
    new, loaded = data.iloc[:1].assign(g=-1, x=0.0), tb.load(tmp_path / "fit.npz")
    mu, sigma = (
        loaded.fitted(new, parameter=each, new_levels="sample", summary=False, seed=1).ravel()
        for each in ("mu", "sigma")
    )
    assert np.corrcoef(mu, np.log(sigma))[0, 1] == pytest.approx(found["mean"].iloc[1], abs=0.05)


def test_svi_is_ok_with_a_sigma_for_each_level_and_slopes_that_do_not_vary():
    model = tb.Regression(SHARED, table(300, 20, slope_sd=0))
    quick = model.fit_svi(**QUIET)
    assert quick.diagnostics.ok
    assert not tb.compare_fits(quick, model.fit_nuts(draws=3000, **QUIET)).problems


def test_shared_correlations_are_listed_with_the_mean_although_sigma_comes_first():
    formulas = ["y ~ x + (x | p | g) + (x | h)", "sigma ~ (1 | p | g)"]
    many, few = (tb.Regression(formulas, table(count, 6)).program for count in (40, 30))
    assert many.parameter_names == few.parameter_names
    assert [[block.name for block in group.scales] for group in many.sites.groups] == [
        [block.name for block in group.scales] for group in few.sites.groups
    ]


@pytest.mark.parametrize(
    ("formulas", "family"),
    [
        (["y | se(error, sigma = TRUE) ~ (1 | g)", "sigma ~ (1 | g)"], "gaussian"),
        (["kind ~ (1 | g)", "shape ~ (1 | g)"], "negbinomial"),
    ],
)
def test_there_are_no_weights_where_the_curvature_levels_off(formulas, family):
    assert not any(is_weighted(run_pilot(tb.Regression(formulas, table(40, 8).assign(error=0.3), family).program)))


def test_weights_do_not_lead_the_pilot_astray_where_sigma_is_tiny_and_the_tails_are_heavy():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(60), 12)
    y = rng.normal(size=60)[g] + 0.001 * np.exp(rng.normal(0, 0.4, 60))[g] * rng.standard_t(3, len(g))
    pilot = run_pilot(tb.Regression(["y ~ (1 | p | g)", "sigma ~ (1 | p | g)"], {"g": g, "y": y}, "student").program)
    values = pilot.structure.coordinates.constrain(pilot.geometry.centre)[0]
    assert values["sd_g__sigma_Intercept"] == pytest.approx(0.4, abs=0.15)
    assert values["Intercept_sigma"] == pytest.approx(np.log(0.001), abs=0.3)
