"""Parameter names, default priors, and the keys that replace them."""

import json
import math
import warnings

import pytest

import torchbayes as tb
from tests.simulate import dataset
from torchbayes.priors import parse_prior

FORMULAS = ["y ~ x + z + (x | g) + (x | h)", "sigma ~ x + z + (x | g)"]
REACHED = {
    "Intercept": "Intercept",
    "b": "b_x b_z",
    "b_z": "b_z",
    "sd": "sd_g__Intercept sd_g__x sd_h__Intercept sd_h__x",
    "sd_h": "sd_h__Intercept sd_h__x",
    "sd_g": "sd_g__Intercept sd_g__x",
    "sd_g__x": "sd_g__x",
    "cor": "cor_g__Intercept__x cor_h__Intercept__x cor_g__sigma_Intercept__sigma_x",
    "cor_g": "cor_g__Intercept__x cor_g__sigma_Intercept__sigma_x",
    "Intercept_sigma": "Intercept_sigma",
    "b_sigma": "b_sigma_x b_sigma_z",
    "b_sigma_x": "b_sigma_x",
    "sd_g__sigma": "sd_g__sigma_Intercept sd_g__sigma_x",
    "sd_g__sigma_Intercept": "sd_g__sigma_Intercept",
    "cor_g__sigma": "cor_g__sigma_Intercept__sigma_x",
}


def user_priors(formula, priors, family="gaussian"):
    table = tb.Regression(formula, dataset(family), family, priors=priors).prior_summary()
    return table.loc[table["source"] == "user", "prior"].to_dict()


@pytest.mark.parametrize("key", REACHED)
def test_a_key_reaches_its_parameters_and_no_others(key):
    prior = "lkj(7)" if key.startswith("cor") else "normal(0, 7)"
    assert user_priors(FORMULAS, {key: prior}) == dict.fromkeys(REACHED[key].split(), prior)


@pytest.mark.parametrize("order", [list, reversed])
def test_the_most_specific_key_wins_in_any_order(order):
    priors = {"sd": "normal(0, 1)", "sd_g": "normal(0, 2)", "sd_g__x": "normal(0, 3)"}
    assert user_priors("y ~ (x | g) + (1 | h)", dict(order(priors.items()))) == {
        "sd_h__Intercept": "normal(0, 1)",
        "sd_g__Intercept": "normal(0, 2)",
        "sd_g__x": "normal(0, 3)",
    }


def test_an_uncentred_intercept_is_of_class_b():
    found = user_priors("y ~ 0 + Intercept + x", {"b": "normal(0, 1)"})
    assert found == {"b_Intercept": "normal(0, 1)", "b_x": "normal(0, 1)"}
    with pytest.raises(tb.PriorError, match="Did you mean 'b_Intercept'"):
        user_priors("y ~ 0 + Intercept + x", {"Intercept": "normal(0, 1)"})


def test_the_intercept_key_reaches_every_threshold():
    found = user_priors("y ~ x", {"Intercept": "normal(0, 4)"}, "cumulative")
    assert found == {f"Intercept[{number}]": "normal(0, 4)" for number in (1, 2, 3)}


def test_inherited_priors_lapse_with_their_parameters():
    priors = {"b": "normal(0, 1)", "sigma": "normal(0, 2)"}
    model = tb.Regression("y ~ x", dataset(), priors=priors)
    sources = model.update(formula="y ~ 1").prior_summary()["source"]
    assert sources.to_dict() == {"Intercept": "default", "sigma": "user"}
    with pytest.raises(tb.PriorError, match="'b' matches no parameter"):
        model.update(formula="y ~ 1", priors=priors)


def test_a_formula_for_ndt_has_a_proper_default_prior():
    data = dataset("shifted_lognormal").eval("y = 300 * y")
    table = tb.Regression(["y ~ 1", "ndt ~ x"], data, "shifted_lognormal").prior_summary()
    assert table.loc["Intercept_ndt", "prior"] == f"normal({math.log(data['y'].min()):.1f}, 2.5)"


@pytest.mark.parametrize(("family", "parameter"), [("gaussian", "sigma"), ("student", "nu"), ("exgaussian", "beta")])
def test_group_sds_have_one_default_in_every_formula(family, parameter):
    data = dataset(family).eval("y = 100 * y")
    priors = tb.Regression(["y ~ (1 | g)", f"{parameter} ~ (x | h)"], data, family).prior_summary()["prior"]
    scale = round(1.4826 * (data["y"] - data["y"].median()).abs().median(), 1)
    assert list(map(parse_prior, priors.filter(regex="^sd_"))) == [parse_prior(f"student_t(3, 0, {scale})")] * 3


def prior_in_brms(site, listed):
    """brms lists priors by class, then by coefficient or parameter: "b", "b c_load", "Intercept sigma"."""
    kind, _, rest = site.name.partition("_")
    return next(listed[key] for key in (f"{kind} {rest}", f"{kind} {rest.split('_')[0]}", kind) if key in listed)


def test_reference_models_have_the_names_and_priors_of_brms(shared, shared_data):
    cases = [json.loads(path.read_text()) for path in sorted((shared / "reference").glob("*.json"))]
    cases = [case for case in cases if "brms_priors" in case and case["set"] in ("core", "wider")]
    assert cases
    for case in cases:
        with warnings.catch_warnings(action="ignore", category=tb.DataWarning):
            data = shared_data(case["data"])
            program = tb.Regression(case["formula"], data, case["family"], case["link"], case["priors"]).program
        effects = {name for number in range(len(program.groups)) for name in program.effect_names(number)}
        assert set(case["parameters"]) - effects == set(program.parameter_names), case["formula"]
        smallest = program.design.response.values.min()
        for site in program.sites:
            expected = parse_prior(prior_in_brms(site, case["brms_priors"]).replace("min_Y", str(smallest)))
            assert str(site.prior) == str(expected), (case["formula"], site.name)
