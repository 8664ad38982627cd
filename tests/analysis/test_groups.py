"""Each level's coefficients, and the shares of variance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torchbayes as tb
from tests.simulate import dataset, left_side


def prior(right, family="gaussian", *others):
    data, priors = dataset(family, 40), {"b": "normal(0, 0.3)", "sd": "normal(0, 0.5)"}
    model = tb.Regression([f"{left_side(family)} ~ {right}", *others], data, family, priors=priors)
    fit = model.sample_prior(draws=30, seed=1)
    return fit, fit.draws(), data


def test_coefficients_are_added_draw_by_draw():
    fit, draws, _ = prior("z + (x | g)", "gaussian", "sigma ~ (1 | g)")
    table = fit.coef("g", prob=0.8).loc["3"]
    expected = {
        "Intercept": draws["b_Intercept"] + draws["r_g[3,Intercept]"],
        "z": draws["b_z"],
        "x": draws["r_g[3,x]"],
    }
    assert list(table.index) == list(expected)
    assert_allclose(table[["mean", "sd", "lower"]], [[v.mean(), v.std(), v.quantile(0.1)] for v in expected.values()])
    own = draws["b_sigma_Intercept"] + draws["r_g__sigma[3,Intercept]"]
    assert fit.coef("g__sigma").loc[("3", "Intercept"), "sd"] == pytest.approx(own.std())


def test_a_level_has_its_own_thresholds_and_each_category_its_own_coefficients():
    fit, draws, _ = prior("x + (1 | g)", "cumulative")
    own = draws["b_Intercept[2]"] - draws["r_g[3,Intercept]"]
    assert fit.coef("g").loc[("3", "Intercept[2]"), "mean"] == pytest.approx(own.mean())
    fit, draws, _ = prior("x + (1 | g)", "categorical")
    own = draws["b_mu3_Intercept"] + draws["r_g__mu3[3,Intercept]"]
    assert fit.coef("g__mu3").loc[("3", "Intercept"), "mean"] == pytest.approx(own.mean())


def test_a_factor_with_slopes_has_its_mean_variance_over_the_rows():
    fit, b, data = prior("x + (x | g) + (1 | h)")
    first, slope, x = b["sd_g__Intercept"], b["sd_g__x"], data["x"]
    g = first**2 + 2 * b["cor_g__Intercept__x"] * first * slope * x.mean() + slope**2 * (x**2).mean()
    total = g + b["sd_h__Intercept"] ** 2 + b["sigma"] ** 2
    assert_allclose(tb.icc(fit, summary=False).T, [g / total, b["sd_h__Intercept"] ** 2 / total])
    assert_allclose(tb.icc(fit).loc["g", "mean"], (g / total).mean())


@pytest.mark.parametrize(
    ("family", "within"),
    [
        ("bernoulli", lambda b, mu: np.pi**2 / 3),
        ("cumulative", lambda b, mu: np.pi**2 / 3),
        ("cox", lambda b, mu: np.pi**2 / 6),
        ("lognormal", lambda b, mu: b["sigma"] ** 2),
        ("poisson", lambda b, mu: np.log1p(1 / mu).mean(axis=1)),
        ("beta", lambda b, mu: (1 / (mu * (1 - mu))).mean(axis=1) / (1 + b["phi"])),
    ],
)
def test_a_rows_own_variance_is_on_the_scale_of_the_link(family, within):
    fit, b, _ = prior("x + (1 | g)", family)
    between, mu = b["sd_g__Intercept"] ** 2, fit.fitted(scale="parameter", summary=False)
    assert_allclose(tb.icc(fit, summary=False)["g"], between / (between + within(b, mu)), rtol=1e-4)


@pytest.mark.parametrize("family", ["categorical", "von_mises"])
def test_a_family_without_one_is_named(family):
    with pytest.raises(tb.InputError, match=f"{family} .* no ICC"):
        tb.icc(prior("x + (1 | g)", family)[0])
