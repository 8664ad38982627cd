"""Users' own Pyro models."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import torchbayes as tb
from tests.simulate import assert_moments, chains_of, dataset

QUIET = {"seed": 1, "progress": False}
MANY_CHAINS = {"chains": 16, "warmup": 150, "draws": 500, **QUIET}


def conjugate(counts, choices, matrix, y):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.sample("factor", dist.LKJCholesky(2, 2.0))
    pyro.sample("inner", dist.Uniform(0.0, pyro.sample("outer", dist.Uniform(1.0, 2.0))))
    pyro.deterministic("twice", 2 * rate)
    with pyro.plate("rows", 4):
        pyro.sample("counts", dist.Poisson(rate), obs=counts)
        pyro.sample("choices", dist.Categorical(shares), obs=choices)
        pyro.sample("y", dist.Normal(matrix @ slopes, 1.0), obs=y)


DATA = (
    torch.tensor([1.0, 4, 2, 3]),
    torch.tensor([0, 0, 1, 0]),
    torch.eye(2).repeat(2, 1),
    torch.tensor([1.0, -1, 2, 0]),
)
EXACT = {
    "rate": stats.gamma(12, scale=1 / 5).stats(),
    "twice": stats.gamma(12, scale=2 / 5).stats(),
    "shares[0]": stats.beta(4, 3).stats(),
    "slopes[1]": (-1 / 3, 1 / 3),
    "factor[1,0]": (0, 1 / 5),
    "inner": (0.75, 7 / 9 - 0.75**2),
}


@pytest.fixture(scope="module")
def fits():
    model = tb.PyroModel(conjugate, DATA)
    return model.fit_nuts(**MANY_CHAINS), model.fit_svi(**QUIET)


@pytest.mark.parametrize("name", EXACT)
def test_constrained_and_dependent_supports(fits, name):
    (full, quick), (mean, variance) = fits, EXACT[name]
    assert_moments(chains_of(full, name), mean, variance)
    assert quick.draws()[name].mean() == pytest.approx(mean, abs=0.1 * variance**0.5)
    assert quick.draws()[name].std() == pytest.approx(variance**0.5, rel=0.1)


def test_the_analysis_layer_takes_it(fits):
    full, quick = fits
    assert full.diagnostics.ok
    assert tb.compare_fits(quick, full).agrees
    expected = stats.poisson.logpmf(DATA[0], full.draws()[["rate"]])
    np.testing.assert_allclose(full.log_lik()[:, :4], expected, atol=1e-5)
    assert full.predict(summary=False, draws=50).shape == (50, 12)


def test_a_model_that_cannot_be_batched_runs_and_says_so():
    def branching():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("narrower on the right", -1.5 * x**2 if x > 0 else 0 * x)

    with pytest.warns(tb.TorchbayesWarning, match=r"as `if`.*line \d+ of test_pyro_model.py.*cannot be batched"):
        fit = tb.PyroModel(branching).fit_nuts(chains=2, warmup=60, draws=900, target_accept=0.8, **QUIET)
    # Two halves of normals, with sds 1 and 1/2.
    mean = -0.5 * np.sqrt(2 / np.pi)
    assert_moments(chains_of(fit, "x"), mean, 0.75 - mean**2)
    with pytest.raises(tb.InputError, match="engine='torch'"):
        tb.PyroModel(branching).fit_nuts(engine="compiled")


def test_masked_missing_values_and_sequential_plates():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3), pyro.poutine.mask(mask=~y.isnan()):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
        for number in pyro.plate("more", 2):
            pyro.sample(f"more_{number}", dist.Normal(mean, 1.0), obs=torch.tensor(1.0))

    fit = tb.PyroModel(model, (torch.tensor([1.0, np.nan, 2.0]),)).fit_nuts(**MANY_CHAINS)
    assert_moments(chains_of(fit, "mean"), 1, 1 / 5)
    assert fit.observed.tolist() == [1, 2, 1, 1]


def test_a_support_that_depends_on_a_latent_is_respected():
    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.sample("y", dist.Pareto(scale, 1.0), obs=y)

    with pytest.warns(tb.DiagnosticWarning, match="diverged"):
        fit = tb.PyroModel(model, (torch.tensor(1.5),)).fit_nuts(target_accept=0.8, max_treedepth=5, **MANY_CHAINS)
    # The likelihood is proportional to the scale, up to the observation.
    exact = stats.truncnorm(-np.inf, np.log(1.5) - 1, loc=1)
    assert_moments(np.log(chains_of(fit, "scale")), *exact.stats())


def test_an_indicator_raises_no_alarm():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.deterministic("is_positive", (x > 0).double())

    assert tb.PyroModel(model).fit_nuts(**QUIET).diagnostics.ok
    assert tb.PyroModel(model).fit_svi(**QUIET).diagnostics.ok


def subsampling():
    with pyro.plate("rows", 10, subsample_size=2):
        pyro.sample("x", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: pyro.sample("coin", dist.Bernoulli(0.5)), "'coin' is discrete"),
        (
            lambda: pyro.sample("x", dist.Normal(pyro.param("where", torch.tensor(0.0)), 1.0)),
            "'where' has no prior",
        ),
        (lambda: pyro.sample("count", dist.Poisson(0.5)), "'count' is discrete, and Pyro cannot list"),
        (lambda: None, "no latent variable"),
        (
            lambda: pyro.sample(
                "y", dist.Exponential(pyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=torch.tensor(-3.0)
            ),
            "'y' are missing or lie outside its support",
        ),
        (subsampling, "'rows' subsamples"),
    ],
)
def test_a_model_that_has_no_smooth_posterior_is_an_error(model, words):
    with pytest.raises(tb.InputError, match=words):
        tb.PyroModel(model).fit_nuts()


class Tilted(tb.LinearRegression):
    def pyro_model(self):
        trace = pyro.poutine.trace(super().pyro_model).get_trace()
        pyro.factor("tilt", 3 * trace.nodes["b_x"]["value"])


def test_an_overridden_pyro_model_is_the_one_that_is_fitted():
    data = dataset(rows=10)
    model = Tilted("y | se(s) ~ 0 + x", data)
    precision = (data.x**2 / data.s**2).sum()
    fit = model.fit_nuts(**MANY_CHAINS)
    assert fit.settings["engine"] == "compiled"
    assert_moments(chains_of(fit, "b_x"), ((data.x * data.y / data.s**2).sum() + 3) / precision, 1 / precision)
    with pytest.raises(tb.InputError, match="overrides pyro_model"):
        model.sample_prior()
