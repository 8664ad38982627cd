"""Every kind of model, by both engines and both methods, on new data and in a saved fit."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchbayes as tb
from tests.engines.test_compiled import assert_pilot_matches_pyro, points_near_the_mode
from tests.joint.cases import CASES, DATA, QUIET, fit, model
from tests.simulate import assert_same_posterior, chains_of, run_pilot
from torchbayes.inference.targets import RegressionTarget

every_case = pytest.mark.parametrize("name", CASES)


@every_case
def test_the_compiled_density_is_the_pyro_models(name):
    regression = model(name)
    pilot = RegressionTarget(regression.program, "compiled", "cpu").pilot
    points = np.vstack([points_near_the_mode(pilot, 2, sds) for sds in (0.7, 2)])
    assert_pilot_matches_pyro(pilot, regression, points)


@every_case
def test_a_fit_is_ok_and_shows_no_hidden_parts(name):
    assert fit(name).diagnostics.ok, fit(name).diagnostics.problems
    text = f"{fit(name)} {model(name)} {' '.join(fit(name).draws())}"
    assert "r_me(" not in text
    assert "r_mi(" not in text


@every_case
def test_a_saved_or_pickled_fit_predicts_as_before(name, tmp_path):
    own = fit(name)
    own.save(tmp_path / "fit.nc")
    for other in (tb.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(own))):
        assert other.summary().equals(own.summary())
        assert_allclose(other.log_lik(), own.log_lik(), rtol=1e-9)
        for rows in (None, DATA.iloc[:9]):
            first, second = (each.predict(rows, summary=False, seed=2, draws=20) for each in (other, own))
            assert_allclose(first, second, rtol=1e-9)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("me of counts", "me by level", "mi of counts")]
)
def test_the_fitted_table_as_new_data_in_another_order(name):
    """Sampled true values are left out, since a new row gets new ones."""
    order, own = np.random.default_rng(0).permutation(len(DATA)), fit(name)
    if name != "cosy":  # With no time, its rows are taken in the table's order.
        assert_allclose(own.log_lik(DATA.iloc[order]), own.log_lik()[:, order], rtol=1e-8)
    assert_allclose(own.log_lik(DATA.iloc[order]).sum(1), own.log_lik().sum(1), rtol=1e-9)
    options = {"summary": False, "draws": 20, "response": "k" if name == "two families" else None}
    assert_allclose(own.fitted(DATA.iloc[order], **options), own.fitted(**options)[:, order], rtol=1e-8)


@every_case
def test_predictions_have_the_fitted_mean(name):
    options = {"summary": False, "response": "k" if name == "two families" else None}
    gaps = fit(name).predict(seed=0, **options) - fit(name).fitted(**options)
    gaps = gaps.reshape(len(gaps), -1)[:, ~np.isnan(gaps[0]).ravel()]
    assert np.abs(gaps.mean(0) / gaps.std(0)).max() < 5 / np.sqrt(len(gaps))


@pytest.mark.parametrize("name", ["rescor", "curve of counts", "mixture", "ar", "me", "mi"])
def test_svi_agrees_with_nuts(name):
    quick = model(name).fit_svi(**QUIET)
    assert quick.diagnostics.ok
    assert tb.compare_fits(quick, model(name).fit_nuts(draws=3000, **QUIET)).agrees


def test_svi_is_right_on_a_curved_ridge_or_says_that_it_is_not():
    with warnings.catch_warnings(action="ignore", category=tb.DiagnosticWarning):
        quick = model("curve").fit_svi(**QUIET)
    assert not quick.diagnostics.ok or tb.compare_fits(quick, model("curve").fit_nuts(draws=3000, **QUIET)).agrees


def test_effects_follow_the_other_parameters_that_make_up_for_their_coefficients():
    rng, dose = np.random.default_rng(0), np.tile([0, 0.5, 1, 2, 4, 8], 100)
    data = {"g": np.repeat(np.arange(100), 6), "dose": dose}
    data["effect"] = rng.normal(rng.normal(5, 0.7, 100)[data["g"]] * dose / (1.5 + dose), 0.4)
    pilot = run_pilot(model("curve", data).program)
    # An sd along each of θ's axes leaves the standardised effects about where they were.
    steps = pilot.geometry.stretch(np.eye(pilot.structure.num_globals, pilot.density.size))
    gradients = pilot.density(pilot.geometry.centre + steps)[1][:, pilot.structure.num_globals :]
    assert np.linalg.norm(gradients, axis=1).max() < 0.5


def test_the_draws_do_not_depend_on_the_threads():
    first, second = (model("ar").fit_nuts(draws=50, cores=cores, **QUIET).draws() for cores in (1, 2))
    assert_array_equal(first, second)


def assert_same(first, second, names):
    for one, other in names.items():
        assert_same_posterior(chains_of(first, one), chains_of(second, other))


def test_responses_with_nothing_shared_equal_their_separate_fits():
    families = {"y": "gaussian", "k": "negbinomial"}
    joint = tb.Regression(["y ~ x + (1 | g)", "k ~ x + (1 | g)"], DATA, families).fit_nuts(**QUIET)
    for name, family in families.items():
        alone = tb.Regression(f"{name} ~ x + (1 | g)", DATA, family).fit_nuts(seed=2, progress=False)
        own = "sigma" if name == "y" else "shape"
        names = {f"b_{name}_x": "b_x", f"Intercept_{name}": "Intercept", f"{own}_{name}": own}
        assert_same(joint, alone, names | {f"sd_g__{name}_Intercept": "sd_g__Intercept"})


def test_a_subset_equals_the_fit_of_its_rows():
    rows = DATA.assign(x=DATA["x"].where(DATA["half"]))  # Other rows need no values.
    joint = tb.Regression(["y | subset(half) ~ scale(x)", "v ~ z"], rows).fit_nuts(**QUIET)
    alone = tb.Regression("y ~ scale(x)", DATA[DATA["half"]]).fit_nuts(seed=2, progress=False)
    assert joint.program.design.num_rows == len(DATA)
    assert_same(joint, alone, {"b_y_scale(x)": "b_scale(x)", "Intercept_y": "Intercept", "sigma_y": "sigma"})
    assert joint.fitted(response="y").index.equals(alone.fitted().index)
    assert_array_equal(np.isnan(joint.fitted(summary=False)[0, :, 0]), ~DATA["half"])


def test_a_linear_formula_written_as_non_linear_equals_the_plain_one():
    priors = {"b": "normal(0, 2)"}
    curve = tb.Regression(["y ~ a + b * x", "a ~ 1 + (1 | g)", "b ~ 1"], DATA, priors=priors, nl=True)
    plain = tb.Regression("y ~ 0 + Intercept + x + (1 | g)", DATA, priors=priors)
    names = {"b_a_Intercept": "b_Intercept", "b_b_Intercept": "b_x", "sd_g__a_Intercept": "sd_g__Intercept"}
    assert_same(curve.fit_nuts(**QUIET), plain.fit_nuts(seed=2, progress=False), names | {"sigma": "sigma"})


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("k", "poisson")])
def test_a_tiny_error_equals_the_plain_predictor(response, family):
    data, priors = DATA.assign(tiny=1e-9), {"Intercept": "normal(0, 100)"}
    noisy = tb.Regression(f"{response} ~ me(x, tiny)", data, family, priors=priors).fit_nuts(**QUIET)
    plain = tb.Regression(f"{response} ~ x", data, family, priors=priors).fit_nuts(seed=2, progress=False)
    assert_same(noisy, plain, {"bsp_me(x)": "b_x", "b_Intercept": "b_Intercept"})


def test_true_values_that_are_sampled_or_integrated_out_give_one_posterior():
    # Weights of 1 change nothing, but they rule out the integration.
    formulas = ["y{} ~ mi(xm) + me(zs, s)", "xm | mi() ~ 1"]
    integrated, sampled = (
        tb.Regression([formulas[0].format(each), formulas[1]], DATA.assign(one=1), rescor=False).fit_nuts(**QUIET)
        for each in ("", " | weights(one)")
    )
    assert not integrated.program.groups
    assert len(sampled.program.groups) == 2
    assert_same(integrated, sampled, {name: name for name in sampled.main_names})
    row = np.flatnonzero(DATA["xm"].isna())[0]
    for label in ("mi(xm)", "me(zs)"):
        first, second = (each.fitted(parameter=label, summary=False, seed=1) for each in (integrated, sampled))
        assert_same_posterior(first[:, row].reshape(4, -1), second[:, row].reshape(4, -1))
    seen = DATA["xm"].notna()
    assert_allclose(sampled.fitted(parameter="mi(xm)")["mean"][seen], DATA["xm"][seen])


def test_a_discrimination_does_not_run_off_with_the_effects_that_it_scales():
    """A two-parameter logistic model of item responses. Its joint mode has tiny abilities and a huge discrimination."""
    rng, (person, item) = np.random.default_rng(0), np.indices((150, 20)).reshape(2, -1)
    is_right = rng.logistic(size=len(item)) < rng.normal(size=150)[person] + rng.normal(size=20)[item]
    regression = tb.Regression(
        ["y ~ exp(logalpha) * eta", "eta ~ 1 + (1 | i | item) + (1 | person)", "logalpha ~ 1 + (1 | i | item)"],
        {"y": is_right, "person": person, "item": item},
        "bernoulli",
        nl=True,
        priors={"b_eta": "normal(0, 5)", "b_logalpha": "normal(0, 1)", "sd_person__eta_Intercept": "constant(1)"},
    )
    pilot = run_pilot(regression.program)
    assert abs(pilot.structure.coordinates.constrain(pilot.geometry.centre)[0]["b_logalpha_Intercept"]) < 0.3
    found = regression.fit_nuts(**QUIET)
    mean, sd = found.summary().loc["b_logalpha_Intercept", ["mean", "sd"]]
    assert found.diagnostics.ok
    assert abs(mean) < 4 * sd < 0.5
