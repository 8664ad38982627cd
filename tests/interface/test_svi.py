"""SVI's options, and its verdict on itself."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import special, stats

import torchbayes as tb
from experiments.svi.speed import curves
from tests.simulate import dataset
from torchbayes.inference.svi import compiled_elbo, fitting, weighing
from torchbayes.inference.svi.built_in import build_guide
from torchbayes.inference.svi.compiled_elbo import CompiledParticles
from torchbayes.inference.svi.fixed_elbo import FlowElbo
from torchbayes.inference.svi.forms import CompiledForm, PyroForm
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.svi.short_chains import judge
from torchbayes.inference.targets import RegressionTarget
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.results.agreement import LIMITS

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
    assert quick.elbo[-1] > quick.elbo[0]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        losses = [Trace_ELBO().loss(model.pyro_model, quick.guide) for _ in range(100)]
    assert -np.mean(losses) == pytest.approx(quick.elbo[-1], abs=0.05 + 4 * np.std(losses) / 10)
    assert not list(pyro.get_param_store().keys())


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "y ~ x + (x | g) + (1 | h)"),
        ("poisson", "y ~ x + (1 | g) + (1 | h)"),
        ("poisson", "y ~ x + (1 | g:h) + (1 | n:k)"),
        ("student", ["y ~ x + (1 | g)", "sigma ~ (1 | g) + (1 | h)"]),
    ],
)
def test_the_compiled_form_has_the_pyro_models_elbo_and_gradient(family, formula, monkeypatch):
    monkeypatch.setattr(CompiledParticles, "precision", np.float64)
    target = RegressionTarget(tb.Regression(formula, dataset(family), family).program, "compiled", torch.device("cpu"))
    rng, found = np.random.default_rng(0), []
    with isolated_pyro(seed=1):
        guide, _ = build_guide(target, "auto")
        flow, corrections = guide.flow, guide.shape.corrections
        corrections.focus(flow(rng.normal(size=(100, flow.size)))[0])
        for buffer in corrections.columns.buffers():
            buffer += 0.03 * torch.randn_like(buffer)
        noise, names = rng.normal(size=(8, guide.size)), [name for name, _ in flow.named_parameters()]
        vector = 0.05 * rng.normal(size=sum(each.numel() for each in guide.parameters()))
        for form in (PyroForm(target, guide), CompiledForm(target, guide.shape, cores=2)):
            particles, first, rest = form.particles, noise[:, : flow.size], noise[:, flow.size : form.particles.size]
            elbo = FlowElbo(particles, names, noise[:, : particles.size])(form.model, vector)
            by_effects = particles.effect_gradients(form.model, first, flow(first)[0], rest)[:, : corrections.size]
            found.append(
                np.hstack(
                    [
                        *elbo,
                        by_effects.ravel(),
                        particles.log_ratios(form.model, 8, particles.hold(noise[:, : particles.size])),
                    ]
                )
            )
    np.testing.assert_allclose(*found, rtol=1e-7, atol=1e-7)


def test_a_guide_that_has_never_run_can_start_on_a_plate_of_particles():
    model = tb.Regression("y ~ x + (1 | g)", dataset("poisson"), "poisson")
    quick = model.fit_svi(**QUIET)
    elbo = Trace_ELBO(400, 2, vectorize_particles=True)
    with isolated_pyro(seed=1):
        found = -elbo.loss(model.pyro_model, quick.guide)
    assert found == pytest.approx(quick.elbo[-1], abs=0.05 + 4 * np.std(quick.diagnostics.log_ratios) / 20)


def test_pairs_of_binary_rows_get_their_large_sd():
    """The effects' conditional changes so much with the sd that one fixed in its shape would cut the sd's tails."""
    rng, groups = np.random.default_rng(0), np.arange(600) // 2
    data = pd.DataFrame({"g": groups, "y": 1 * (rng.logistic(rng.normal(0, 2.5, 300)[groups]) > 0)})
    quick = tb.Regression("y ~ 0 + (1 | g)", data, "bernoulli", priors={"sd": "exponential(1)"}).fit_svi(**QUIET)

    sds, effects = np.linspace(0.5, 6, 551), np.linspace(-8, 8, 801)
    differ = 2 * stats.logistic.pdf(sds[:, None] * effects) @ special.softmax(-(effects**2) / 2)
    count = (data.groupby("g").y.sum() == 1).sum()
    mass = special.softmax(stats.binom.logpmf(count, 300, differ) - sds)
    mean, width = mass @ sds, np.ptp(np.interp([0.025, 0.975], mass.cumsum(), sds))
    draws = quick.draws()["sd_g__Intercept"]
    assert draws.mean() == pytest.approx(mean, abs=LIMITS.shift * np.sqrt(mass @ (sds - mean) ** 2))
    assert abs(np.log(np.ptp(draws.quantile([0.025, 0.975])) / width)) < np.log(LIMITS.width)


def few_curves():
    return curves(150)


def choices():
    rng, groups = np.random.default_rng(0), np.arange(3000) // 30
    y = (np.c_[np.zeros(100), rng.normal(1, 1, (100, 2))][groups] + rng.gumbel(size=(3000, 3))).argmax(axis=1)
    return tb.Regression("y ~ (1 | g)", {"y": y + 1, "g": groups}, "categorical")


def quantiles():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.normal(size=2000), "g": rng.integers(60, size=2000), "h": rng.integers(20, size=2000)}
    )
    eta = 0.4 * data["x"] + rng.normal(0, 0.6, 60)[data["g"]] + rng.normal(0, 0.4, 20)[data["h"]]
    return tb.Regression("y ~ x + (1 | g) + (1 | h)", data.assign(y=rng.laplace(eta)), "asym_laplace")


@pytest.mark.parametrize("build", [few_curves, choices, quantiles])
def test_effects_that_make_up_for_each_other_agree_with_nuts(build):
    """Within a level in the first two, and between factors under a likelihood with kinks in the last."""
    model = build()
    quick = model.fit_svi(**QUIET)
    assert quick.diagnostics.ok
    assert tb.compare_fits(quick, model.fit_nuts(draws=2000, **QUIET)).agrees


def test_the_sd_of_a_process_can_follow_its_length_scale():
    """Their ridge bends, so the length scale must have a noise of its own, and the sd a share in that."""
    target = RegressionTarget(tb.Regression("y ~ gp(x, k = 8)", dataset()).program, "compiled", torch.device("cpu"))
    with isolated_pyro(seed=1):
        base = build_guide(target, "auto")[0].flow.base
    where = target.structure.coordinates.positions
    assert base[where["lscale_gp(x)"][0]].count_nonzero() + 1 == base[where["sdgp_gp(x)"][0]].count_nonzero()


def test_a_level_of_one_row_among_large_ones_is_judged():
    """Under heavy tails one row bounds its effect only loosely, and the guide's interval is half as wide."""
    rng = np.random.default_rng(1)
    groups = np.r_[np.repeat(np.setdiff1d(np.arange(83), [2, 3, 7]), 20), 2, 3, 7]
    y = rng.normal(0, 3, 83)[groups] + 0.2 * rng.standard_t(2, len(groups))
    with pytest.warns(tb.DiagnosticWarning, match=r"r_g\[[237],Intercept\]"):
        tb.Regression("y ~ (1 | g)", {"y": y, "g": groups}, "student").fit_svi(**QUIET)


def test_many_groups_of_few_counts_do_not_bias_their_sd():
    """Each group's effect is skewed. A normal q(u | θ) puts the sd about one posterior sd too low."""
    rng = np.random.default_rng(0)
    groups = np.arange(15_000) % 5000
    data = pd.DataFrame({"g": groups, "y": rng.poisson(np.exp(rng.normal(-0.5, 0.7, 5000)[groups]))})
    quick = tb.Regression("y ~ (1 | g)", data, "poisson", priors={"Intercept": "flat", "sd": "flat"}).fit_svi(
        draws=1000, **QUIET
    )

    # The exact posterior on a grid, with each group's effect integrated out by quadrature.
    totals, counts = np.unique(data.groupby("g").y.sum(), return_counts=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    grid = np.stack(np.meshgrid(np.linspace(-0.6, -0.4, 41), np.linspace(0.6, 0.8, 41)), -1).reshape(-1, 2)
    etas = (grid[:, :1] + grid[:, 1:] * nodes)[:, None]
    mass = special.softmax(special.logsumexp(totals[:, None] * etas - 3 * np.exp(etas), b=weights, axis=-1) @ counts)
    mean, sd = mass @ grid, np.sqrt(mass @ (grid - mass @ grid) ** 2)

    found = quick.summary().loc[["b_Intercept", "sd_g__Intercept"]]
    assert quick.diagnostics.ok
    np.testing.assert_allclose((found["mean"] - mean) / sd, 0, atol=LIMITS.shift)
    np.testing.assert_allclose(np.log(found["sd"] / sd), 0, atol=np.log(LIMITS.width))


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


def test_three_nested_factors_do_not_bias_their_sds():
    """The joint mode of θ and the effects has the innermost sd many posterior sds too low."""
    rng, rows, sizes = np.random.default_rng(1), np.arange(12_000), {"class": 5, "school": 20, "region": 200}
    data = pd.DataFrame({name: rows // size for name, size in sizes.items()})
    data["y"] = rng.normal(sum(rng.normal(0, 0.5, len(rows) // size)[rows // size] for size in sizes.values()))
    model = tb.LinearRegression("y ~ (1 | class) + (1 | school) + (1 | region)", data)
    quick = model.fit_svi(**QUIET)
    assert quick.diagnostics.ok

    # The design is balanced, so the ANOVA estimates are the REML ones, and the inner two are known to 4%.
    means = [data.y, *(data.y.groupby(data[name]).transform("mean") for name in sizes)]
    counts = [len(rows) // size for size in (1, *sizes.values())]
    within, by_class, by_school = (
        ((means[k] - means[k + 1]) ** 2).sum() / (counts[k] - counts[k + 1]) for k in range(3)
    )
    exact = {
        "sigma": within,
        "sd_class__Intercept": (by_class - within) / 5,
        "sd_school__Intercept": (by_school - by_class) / 20,
    }
    for name, variance in exact.items():
        draws = quick.draws()[name]
        assert draws.mean() == pytest.approx(np.sqrt(variance), abs=0.15 * draws.std())


@pytest.mark.parametrize(("shift", "stretch", "is_ok"), [(0, 1, True), (0.6, 1, False), (0, 0.6, False)])
def test_the_short_trees_of_a_large_model_catch_a_wrong_mean_or_width(shift, stretch, is_ok):
    model = tb.Regression("y ~ x + (1 | g)", dataset("bernoulli", rows=60_000), "bernoulli")
    draws = model.fit_svi(draws=1000, **QUIET).posterior
    values = draws.values.copy()
    slope = values[..., draws.names.index("b_x")]
    slope[:] = slope.mean() + shift * slope.std() + stretch * (slope - slope.mean())
    target = RegressionTarget(model.program, "compiled", torch.device("cpu"))
    problems = judge(target, GuideDraws.of(replace(draws, values=values)), seed=np.random.SeedSequence(1), cores=2)
    assert ["does not match the posterior for b_x" in each for each in problems] == ([] if is_ok else [True])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("weights_may_pass", [True, False])
def test_chunks_of_particles_in_threads_give_the_same_fit(weights_may_pass, monkeypatch):
    monkeypatch.setattr(compiled_elbo, "_CHUNK_SIZE", 1000)
    monkeypatch.setattr(compiled_elbo, "_WORTH_A_THREAD", 1)
    if not weights_may_pass:
        monkeypatch.setattr(weighing, "_WIDEST_SPREAD", 0)
    model = tb.Regression("y ~ x + (x | g) + (1 | h)", dataset("poisson"), "poisson")
    alone, shared = (model.fit_svi(cores=cores, **QUIET) for cores in (1, 3))
    pd.testing.assert_frame_equal(alone.draws(), shared.draws(), check_exact=True)
    assert alone.diagnostics.problems == shared.diagnostics.problems


def test_a_guide_with_an_effect_that_is_not_a_number_is_not_ok(monkeypatch):
    def fit_and_spoil(problem, particles, *arguments):
        fit_own_guide(problem, particles, *arguments)
        next(iter(particles.shape.corrections)).shapes[0, 0, 3] = np.nan

    fit_own_guide = fitting.fit_own_guide
    monkeypatch.setattr(fitting, "fit_own_guide", fit_and_spoil)
    with pytest.warns(tb.DiagnosticWarning):
        fit = tb.Regression("y ~ x + (1 | g)", dataset("poisson"), "poisson").fit_svi(**QUIET)
    assert not fit.diagnostics.ok
