"""Names, options and refusals."""

import numpy as np
import pytest

import torchbayes as tb
from tests.joint.cases import DATA, EMAX, EMAX_PRIORS, QUIET, fit, model

MIXTURE = {"family": "mixture(gaussian, gaussian)"}
CURVE = {"nl": True, "priors": {"b": "normal(0, 1)"}}


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ x", {"rescor": True}, "needs several responses"),
        (["y ~ x", "k ~ x"], {"family": {"y": "gaussian", "k": "poisson"}, "rescor": True}, "all gaussian"),
        (["y | cens(half) ~ x", "v ~ x"], {"rescor": True}, r"cens\(\)"),
        (["y ~ ar(t, g)", "v ~ x"], {"rescor": True}, r"ar\(t, g\)"),
        (["y ~ mi(xm)", "xm | mi() ~ 1"], {"rescor": True}, r"mi\(\)"),
        (["y | weights(w) ~ x", "v ~ x"], {"rescor": True}, "same weights"),
        (["y ~ x", "k ~ x"], {"family": {"y": "gaussian"}}, "no entry for 'k'"),
        (["y ~ x", "k ~ x"], {"family": {"y": "gaussian", "k": "poisson", "kk": "poisson"}}, "kk"),
        (["y ~ x", "v ~ x"], {"link": {"w": "log"}}, "link has the key 'w'"),
        (["y ~ x", "y ~ z"], {}, "two formulas"),
        (["mvbind(y, v) ~ x", "shape_v ~ z"], {}, "no parameter 'shape'"),
        (["y ~ x", "vv ~ x"], {}, "the data need its column"),
        ("mvbind(y) ~ x", {}, "two or more"),
        ("y | subset(half) ~ x", {}, "several responses"),
        (["y | subset(w) ~ x", "v ~ x"], {}, "TRUE or FALSE"),
        (["y | subset(x > 99) ~ x", "v ~ x"], {}, "leaves no"),
        (
            EMAX,
            {"nl": True, "priors": {"b_top": "normal(0, 1)", "b_hill": "normal(1, 1)"}},
            "'half_dose' needs a proper",
        ),
        (EMAX, {"priors": EMAX_PRIORS}, "nl=True"),
        ("y ~ x", {"nl": True}, "must read a parameter"),
        (["y ~ a * eval(x)", "a ~ 1"], CURVE, r"eval\(\) is not supported"),
        (["y ~ __import__('os') * a", "a ~ 1"], CURVE, "not supported"),
        (["y ~ round(a * x)", "a ~ 1"], CURVE, "not to a parameter"),
        (["y ~ a * b * x", "a ~ 1"], CURVE, "no column 'b'"),
        (["y ~ a * x", "a + b ~ 1"], CURVE, "no parameter 'b'"),
        (["y ~ sigma * x", "sigma ~ 1"], CURVE, "needs another name"),
        (["y ~ a * x", "a ~ ar(t, g)"], CURVE, "own linear formula"),
        (["y ~ a * x", "a ~ 1"], CURVE | MIXTURE, "several means"),
        (["y ~ log(a * x)", "a ~ 1"], CURVE, "undefined"),
        ("two ~ 1", {"family": "mixture(gaussian)"}, "2 to 9"),
        ("two ~ 1", {"family": "mixture(gaussian, poisson)"}, "all be counts"),
        ("o ~ 1", {"family": "mixture(cumulative, cumulative)"}, "cannot have the family cumulative"),
        ("two ~ 1", {"family": "mixture(gaussian, gausian)"}, "Did you mean 'gaussian'"),
        ("two ~ 1", {"family": "mixture(gaussian, lognormal)"}, "must be"),
        ("two | trunc(lb = -99) ~ 1", MIXTURE, r"does not take trunc"),
        ("two ~ 0 + x", MIXTURE, "order of their intercepts"),
        (["two ~ 1", "theta1 + theta2 ~ x"], MIXTURE, "all but one"),
        (["two ~ 1", "mu3 ~ x"], MIXTURE, "no parameter 'mu3'"),
        ("k ~ ar(t, g)", {"family": "poisson"}, "cannot be combined with poisson"),
        ("y | cens(half) ~ ar(t, g)", {}, r"cens\(\)"),
        ("y ~ ar(t, g) + ma(t, g)", {}, r"use arma"),
        ("y ~ ar(t, g):x", {}, "term of its own"),
        ("y ~ ar(t, g, p = 2, cov = TRUE)", {}, "at most 1"),
        ("y ~ ar(t)", {}, "repeats within a series"),
        ("y ~ ar(f, g)", {}, "text"),
        ("y ~ unstr(x, g)", {}, "up to 30 times"),
        ("y ~ mi(xm)", {}, r"'xm \| mi\(\) ~ 1'"),
        (["vm | mi() ~ mi(xm)", "xm | mi() ~ mi(vm)"], {}, "imputed from itself"),
        (["y ~ mi(xm)", "xm | mi() ~ 1"], {"family": "student"}, "cannot be combined with student"),
        ("y ~ (me(xs, s) | g)", {}, "not of a group term"),
        ("y ~ me(xs, s) + me(xs, w)", {}, "different options"),
        ("y ~ me(xs, x)", {}, "0 or more"),
        ("y ~ me(xs, s, gr = g)", {}, "the same in all rows"),
        ("k | mi() ~ x", {"family": "poisson"}, r"does not take mi"),
    ],
)
def test_refusals_name_their_cause(formula, options, cause):
    with pytest.raises(tb.InputError, match=cause):
        tb.Regression(formula, DATA, **options).fit_nuts(draws=10, **QUIET)


@pytest.mark.parametrize("name", ["ar", "me"])
def test_batches_are_refused_where_rows_depend_on_each_other(name):
    with pytest.raises(tb.InputError, match="batch_size cannot be combined"):
        model(name).fit_svi(batch_size=20, **QUIET)


def test_names_are_those_of_brms():
    data = DATA.rename(columns={"y": "body_mass"})
    formulas = ["body_mass ~ x + (1 | p | g)", "log(w) ~ 1 + (1 | p | g)", "sigma_body_mass ~ z"]
    assert set(tb.Regression(formulas, data).program.main_names) == {
        *("b_bodymass_Intercept", "b_bodymass_x", "Intercept_bodymass", "b_logw_Intercept", "Intercept_logw"),
        *("b_sigma_bodymass_Intercept", "b_sigma_bodymass_z", "Intercept_sigma_bodymass", "sigma_logw"),
        *("sd_g__bodymass_Intercept", "sd_g__logw_Intercept", "cor_g__bodymass_Intercept__logw_Intercept"),
        "rescor__bodymass__logw",
    }


def test_residuals_are_correlated_by_default_unless_one_response_predicts_another():
    assert tb.Regression(["y ~ x", "v ~ x"], DATA).program.sites.rescor
    assert not tb.Regression(["y ~ v + x", "v ~ x"], DATA).program.sites.rescor
    assert not tb.Regression("mvbind(y, v) ~ x", DATA, rescor=False).update(data=DATA.iloc[:50]).program.sites.rescor


def test_a_plain_class_reaches_every_response_unless_it_has_its_own():
    priors = {"b": "normal(0, 1)", "b_v": "normal(0, 2)", "sigma": "exponential(1)", "sd_v": "exponential(3)"}
    found = model("rescor", priors=priors).prior_summary()["prior"]
    assert list(found[["b_y_x", "b_v_x", "sigma_v", "sd_g__v_Intercept"]]) == [*map(priors.get, priors)]
    assert found["sd_g__y_Intercept"].startswith("student_t")


def test_links_by_response_and_by_component():
    links = {"k": "sqrt", "sigma_y": "softplus"}
    regression = tb.Regression(["y ~ x", "k ~ 1", "sigma_y ~ x"], DATA, {"y": "gaussian", "k": "poisson"}, links)
    assert "y: gaussian (link: identity; sigma: softplus), k: poisson (link: sqrt)" in str(regression)
    mixed = tb.Regression("k ~ 1", DATA, "mixture(poisson, poisson(link = 'sqrt'), nmix = c(2, 1))")
    assert "mixture(poisson, poisson, poisson) (mu1: log; mu2: log; mu3: sqrt)" in str(mixed)


def test_a_row_is_dropped_for_all_responses_unless_it_is_under_mi():
    with pytest.warns(tb.DataWarning, match=f"Dropped {DATA['vm'].isna().sum()} of"):
        assert tb.Regression("mvbind(y, vm) ~ x", DATA).program.design.num_rows == DATA["vm"].count()
    assert np.array_equal(fit("rescor, missing").observed, DATA[["vm", "y"]], equal_nan=True)


def test_a_dot_leaves_out_every_response():
    names = tb.Regression("mvbind(y, v) ~ .", DATA[["y", "v", "x"]]).program.main_names
    assert [name for name in names if name.startswith("b_v")] == ["b_v_Intercept", "b_v_x"]
