"""SVI's options, and its verdict on itself."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

import torchbayes as tb
from tests.simulate import dataset

QUIET = {"seed": 1, "progress": False}


@pytest.fixture(scope="module")
def collinear():
    data = dataset(rows=200)
    data["twin"] = 0.99 * data.x + np.sqrt(1 - 0.99**2) * np.random.default_rng(5).normal(size=200)
    model = tb.LinearRegression("y ~ x + twin", data)
    return model, model.fit_nuts(**QUIET)


@pytest.mark.parametrize("guide", ["meanfield", AutoNormal])
def test_a_mean_field_guide_on_correlated_predictors_says_that_it_is_wrong(collinear, guide):
    model, full = collinear
    with pytest.warns(tb.DiagnosticWarning, match="does not match the posterior for b_"):
        quick = model.fit_svi(guide=guide, **QUIET)
    assert not quick.diagnostics.ok
    comparison = tb.compare_fits(quick, full)
    assert not comparison.agrees
    correlation = full.draws()["b_x"].corr(full.draws()["b_twin"])
    assert comparison.table.loc["b_x", "sd_ratio"] == pytest.approx(np.sqrt(1 - correlation**2), rel=0.1)


@pytest.mark.parametrize("guide", ["auto", "fullrank", AutoMultivariateNormal])
def test_an_accurate_guide_raises_no_alarm(collinear, guide):
    model, full = collinear
    quick = model.fit_svi(guide=guide, **QUIET)
    assert quick.diagnostics.ok
    assert tb.compare_fits(quick, full).agrees


def test_a_run_cut_short_says_so(collinear):
    model, full = collinear
    with pytest.warns(tb.DiagnosticWarning, match="Raise max_steps"):
        quick = model.fit_svi(max_steps=1, **QUIET)
    assert len(quick.elbo) == 2
    assert not quick.diagnostics.ok
    assert not tb.compare_fits(quick, full).agrees


def test_the_guide_is_a_pyro_guide_of_the_unmerged_model():
    model = tb.LinearRegression("y ~ f + (1 | g) + (1 | h)", dataset(rows=600))
    quick = model.fit_svi(**QUIET)
    assert (np.diff(quick.elbo) > 0).all()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        losses = [Trace_ELBO().loss(model.pyro_model, quick.guide) for _ in range(100)]
    assert -np.mean(losses) == pytest.approx(quick.elbo[-1], abs=0.05 + 4 * np.std(losses) / 10)
    assert not list(pyro.get_param_store().keys())


def test_the_elbo_reaches_the_evidence_where_the_guide_can_be_exact():
    data = dataset(rows=20)
    quick = tb.LinearRegression("y | se(s) ~ 0 + x", data, priors={"b": "normal(0, 2)"}).fit_svi(**QUIET)
    evidence = stats.multivariate_normal(cov=np.diag(data.s**2) + 4 * np.outer(data.x, data.x)).logpdf(data.y)
    assert quick.elbo[-1] == pytest.approx(evidence, abs=0.01)
    assert np.std(quick.diagnostics.log_ratios) < 0.1


@pytest.mark.parametrize(("family", "formula"), [("bernoulli", "y ~ x + z"), ("gaussian", "y ~ x + (1 | g)")])
def test_batches_reach_the_answer_of_the_whole_data(family, formula):
    model = tb.Regression(formula, dataset(family, 1500), family)
    whole, batched = (model.fit_svi(batch_size=size, **QUIET) for size in (None, 100))
    assert batched.diagnostics.ok
    assert batched.elbo[-1] == pytest.approx(whole.elbo[-1], abs=0.02)
    assert ((batched.summary()["mean"] - whole.summary()["mean"]) / whole.summary()["sd"]).abs().max() < 0.05


def test_a_guide_function_keeps_its_own_parameters():
    def make(model):
        def guide():
            pyro.sample(
                "b_x",
                dist.Normal(pyro.param("m", torch.tensor(0.0)), pyro.param("s", torch.tensor(0.0)).exp()),
            )
            return pyro.param("m").item()

        return guide

    fits = [
        tb.LinearRegression("y | se(s) ~ 0 + x", dataset().eval(f"y = {slope} * x")).fit_svi(guide=make, **QUIET)
        for slope in (1, -2)
    ]
    assert [fit.guide() for fit in fits] == pytest.approx([1, -2], abs=0.01)
    assert "m" not in pyro.get_param_store()


def test_a_guide_that_misses_a_site_is_an_error():
    with pytest.raises(tb.InputError, match="does not sample 'sigma'"):
        tb.LinearRegression("y ~ 1", dataset()).fit_svi(
            guide=lambda model: AutoNormal(pyro.poutine.block(model, hide=["sigma"]))
        )
