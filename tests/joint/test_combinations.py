"""Features that work alone, and once failed together."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from experiments.joint.generator import generate
from tests.engines.test_compiled import assert_matches_pyro
from tests.joint.cases import DATA, QUIET
from tests.simulate import assert_same_posterior, chains_of


def curve(expression, parameters, priors, data=DATA):
    return tb.Regression([f"y ~ {expression}", f"{parameters} ~ 1"], data, priors=priors, nl=True)


def assert_same_fits(first, second, name):
    fits = first.fit_nuts(**QUIET), second.fit_nuts(seed=2, progress=False)
    assert fits[0].diagnostics.ok
    assert_same_posterior(*(chains_of(each, name) for each in fits))


def test_a_branch_may_be_undefined_in_the_rows_that_do_not_take_it():
    priors = {"b_knot": "normal(0, 1)", "b_p": "lognormal(0, 0.3)"}
    hinges = ("ifelse(x > knot, (x - knot)^p, 0)", "pmax(x - knot, 0)^p")
    assert_same_fits(*(curve(each, "knot + p", priors) for each in hinges), "b_knot_Intercept")


def test_a_negative_base_may_have_an_exponent_that_is_fixed_at_a_whole_number():
    data, priors = DATA.assign(y=(DATA["x"] - 0.5) ** 2 + DATA["z"] / 3), {"b_low": "normal(0, 1)"}
    fixed = curve("(x - low)^p", "low + p", priors | {"b_p": "constant(2)"}, data)
    assert_same_fits(fixed, curve("(x - low)^2", "low", priors, data), "b_low_Intercept")


def test_a_parameter_of_a_curve_may_have_a_shrinkage_prior():
    formulas, priors = ["y ~ a + b", "a ~ 0 + x + z + u", "b ~ 1"], {"b_a": "horseshoe(1)", "b_b": "normal(0, 2)"}
    assert_matches_pyro(tb.Regression(formulas, DATA, priors=priors, nl=True))


@pytest.mark.parametrize("formula", [["y | se(s) ~ mi(xm)", "xm | mi() ~ z"], "y | se(s) ~ me(xs, s):dose"])
def test_true_values_may_add_no_variance_to_a_row_that_has_no_sigma(formula):
    assert_matches_pyro(tb.Regression(formula, DATA))


@pytest.mark.parametrize("key", ["b", "b_o"])
def test_a_wider_class_of_prior_reaches_the_special_terms_of_every_category(key):
    formulas, families = ["o ~ s(x, k = 4) + mo(w3)", "y ~ x"], {"o": "categorical", "y": "gaussian"}
    table = tb.Regression(
        formulas, DATA.assign(w3=DATA["h"] % 3), families, priors={key: "normal(0, 1)"}
    ).prior_summary()
    assert table.loc[table.index.str.startswith("bs"), "source"].tolist() == ["user"] * 6
    assert table.at["b_y_x", "source"] == ("user" if key == "b" else "default")


@pytest.mark.parametrize("method", ["fit_nuts", "fit_svi"])
def test_group_effects_may_be_the_only_unknowns(method):
    priors = {"Intercept": "constant(1)", "sigma": "constant(2)", "sd": "constant(0.5)"}
    fit = getattr(tb.Regression("y ~ (1 | h)", DATA, priors=priors), method)(**QUIET)
    residuals = (DATA["y"] - 1).groupby(DATA["h"])
    precisions = residuals.size() / 2**2 + 1 / 0.5**2
    standard = (
        fit.draws().filter(like="r_h[").to_numpy() - (residuals.sum() / 2**2 / precisions).to_numpy()
    ) * np.sqrt(precisions.to_numpy())
    assert fit.diagnostics.ok
    assert_allclose(standard.mean(axis=0), 0, atol=0.15)  # SVI's own limits, and five of NUTS's standard errors.
    assert_allclose(standard.std(axis=0), 1, atol=0.15)


@pytest.mark.filterwarnings("ignore::torchbayes.DiagnosticWarning")
@pytest.mark.parametrize(
    ("formula", "family", "priors"),
    [
        ("two ~ x", "mixture(gaussian, gaussian)", {"b": "normal(0, 1)"}),
        ("y ~ arma(t, g)", "gaussian", {"ar": "normal(0, 0.5)", "ma": "normal(0, 0.5)"}),
    ],
)
def test_a_failed_fit_names_the_flat_priors_that_may_be_the_cause(formula, family, priors):
    flat, proper = (
        tb.Regression(formula, DATA, family, priors=each).fit_nuts(draws=20, **QUIET) for each in ({}, priors)
    )
    assert f"priors={priors}" in flat.diagnostics.problems[-1]
    assert "flat" not in " ".join(proper.diagnostics.problems)


def test_a_factor_that_crosses_the_series_raises_no_alarm_of_a_second_mode():
    assert generate(116).build().fit_nuts(seed=116, progress=False).diagnostics.ok
