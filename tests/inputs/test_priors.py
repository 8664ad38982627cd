"""Priors reach the parameter that they name, in every engine."""

import numpy as np
import pyro.distributions as dist
import pytest
from scipy import stats

import torchbayes as tb
from tests.inputs.checks import assert_posterior, both_methods, fit_by, no_stray_warnings
from tests.simulate import chains_of, dataset
from torchbayes.interface.base import no_diagnostic_warnings

pytestmark = no_stray_warnings

MILD = {"Intercept": "normal(0, 1)", "b": "normal(0, 1)", "sd": "normal(0, 1)", "sigma": "normal(0, 1)"}
# By class: a prior, a parameter that it reaches, and its mean and sd there.
TIGHT = {
    "Intercept": ("normal(5, 0.001)", "Intercept", 5, 0.001),
    "b": ("normal(-3, 0.0001)", "b_x", -3, 0.0001),
    "sd": ("normal(4, 0.001)", "sd_g__Intercept", 4, 0.001),
    "sigma": ("normal(6, 0.001)", "sigma", 6, 0.001),
    "cor": ("lkj(500000)", "cor_g__Intercept__x", 0, 0.001),
}


@pytest.mark.parametrize(
    ("family", "priors", "message"),
    [
        ("gaussian", {"b_Dose": "normal(0, 1)"}, "Did you mean 'b_dose'.*Valid keys: 'Intercept', 'b'"),
        ("bernoulli", {"sigma": "normal(0, 1)"}, "'sigma'.*Valid keys: 'Intercept', 'b', 'b_dose'"),
        ("gaussian", {"b": "normal(0)"}, r"'b'.*normal\(mu, sigma\)"),
        ("gaussian", {"b": "normal(0, -1)"}, "'b'.*sigma must be above 0"),
        ("gaussian", {"b_Intercept": "normal(0, 1)"}, r"0 \+ Intercept"),
        ("gaussian", {"sigma": "uniform(-2, -1)"}, "'sigma'.*no mass"),
        ("gaussian", {"b": "lkj(2)"}, "correlations"),
    ],
)
def test_a_bad_prior_is_an_error_that_says_what_is_valid(family, priors, message):
    with pytest.raises(tb.PriorError, match=message):
        tb.Regression("y ~ dose", dataset(family).rename(columns={"x": "dose"}), family, priors=priors)


@pytest.mark.parametrize("key", TIGHT)
def test_a_tight_prior_far_from_the_data_is_followed(key):
    prior, name, mean, sd = TIGHT[key]
    formula = "y ~ x + (x | g)" if key == "cor" else "y ~ x + (1 | g)"
    model = tb.Regression(formula, dataset(), priors=MILD | {key: prior})
    for fit in (model.sample_prior(seed=1), fit_by(model), fit_by(model, "svi")):
        assert_posterior(fit, name, mean, sd)


def test_the_torch_engine_follows_tight_priors_too():
    priors = {key: prior for key, (prior, *_) in TIGHT.items()}
    model = tb.Regression("y ~ x + (x | g)", dataset(), priors=priors)
    with no_diagnostic_warnings():  # So short a run has a noisy R-hat.
        fit = fit_by(model, engine="torch", draws=500, warmup=100)
    for _, name, mean, sd in TIGHT.values():
        assert_posterior(fit, name, mean, sd)


@both_methods
@pytest.mark.parametrize(
    ("prior", "exact"),
    [("normal(1, 2)", stats.truncnorm(-0.5, np.inf, 1, 2)), ("uniform(1, 40)", stats.uniform(1, 39))],
)
def test_a_prior_on_sigma_is_truncated(method, prior, exact):
    data = dataset(rows=12)
    model = tb.Regression("y ~ 1", data, priors={"Intercept": "normal(0, 1)", "sigma": prior})
    assert stats.kstest(model.sample_prior(seed=1).draws()["sigma"], exact.cdf).pvalue > 1e-4

    sigma, mu = np.linspace(0, 6, 1201)[1::2], np.linspace(-5, 5, 801)
    likelihood = stats.norm.pdf(data["y"].to_numpy()[:, None, None], mu[:, None], sigma).prod(axis=0)
    weights = stats.norm.pdf(mu) @ likelihood * exact.pdf(sigma)
    mean = np.average(sigma, weights=weights)
    fit = fit_by(model, method)
    assert_posterior(fit, "sigma", mean, np.sqrt(np.average((sigma - mean) ** 2, weights=weights)))
    assert chains_of(fit, "sigma").min() > exact.support()[0]


def test_prior_draws_and_bayes_factors_name_the_flat_priors():
    model = tb.Regression("y ~ x + z", dataset(), priors={"b_x": "normal(0, 1)"})
    with pytest.raises(tb.PriorError, match=r"flat for 'b_z'\."):
        model.sample_prior()
    with pytest.raises(tb.PriorError, match="flat for 'b_z'"):
        tb.bayes_factor(fit_by(model), fit_by(model.update(formula="y ~ x")))


def test_a_half_prior_on_a_slope_is_shown_saved_and_compared_with_its_bound(tmp_path):
    model = tb.Regression("y ~ z", dataset(), priors={"b": dist.HalfNormal(1), "sigma": dist.HalfNormal(1)})
    priors = model.prior_summary()["prior"]
    assert (priors["b_z"], priors["sigma"]) == ("normal(0, 1) on (0, inf)", "normal(0, 1)")
    fit = fit_by(model)
    assert fit.draws()["b_z"].min() > 0
    fit.save(tmp_path / "fit.nc")
    assert tb.compare_fits(tb.load(tmp_path / "fit.nc"), fit).agrees
    whole = model.update(priors={"b": "normal(0, 1)", "sigma": "normal(0, 1)"})
    with pytest.raises(tb.InputError, match=r"priors differ for 'b_z'\."):
        tb.compare_fits(fit_by(whole), fit)
