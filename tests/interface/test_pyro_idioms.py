"""Ordinary Pyro, against exact posteriors. A fall back to the torch engine warns, which fails a test here."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, AutoNormalMessenger
from pyro.infer.reparam import AutoReparam
from pyro.nn import PyroModule, PyroSample
from scipy import special, stats

import torchbayes as tb
from tests.simulate import assert_moments, chains_of
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro

pytestmark = pytest.mark.filterwarnings("error::torchbayes.TorchbayesWarning")
QUIET = {"seed": 1, "progress": False}
Y = torch.tensor([0.3, 2.9, 1.7, -0.4, 2.2, 3.1])
X = torch.stack([torch.ones(6), torch.linspace(-1, 1, 6)], dim=1)


def assert_near(fit, name, mean, variance):
    """For SVI, where its guide can be nearly exact."""
    draws = fit.draws()[name]
    assert draws.mean() == pytest.approx(mean, abs=0.1 * variance**0.5)
    assert draws.std() == pytest.approx(variance**0.5, rel=0.1)


def assert_both_methods(model, name, mean, variance):
    assert_near(model.fit_svi(**QUIET), name, mean, variance)
    assert_moments(chains_of(fit := model.fit_nuts(**QUIET), name), mean, variance)
    assert fit.settings["engine"] == "compiled"
    return fit


def by_quadrature(log_density, low=-8, high=8):
    grid = np.linspace(low, high, 801)
    weights = special.softmax([log_density(each) for each in grid])
    return (mean := weights @ grid), weights @ (grid - mean) ** 2


def mean_model(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


MEAN = Y.sum().item() / 7, 1 / 7


# Discrete latent variables.


def mixture(y):
    shift = pyro.sample("shift", dist.Normal(1.0, 1.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.6))
        pyro.deterministic("twice", 2 * shift)
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", z * shift), 1.0), obs=y)


def mixture_rows(shift, y):
    return np.logaddexp(np.log(0.4) + stats.norm.logpdf(y), np.log(0.6) + stats.norm.logpdf(y, shift))


@pytest.mark.parametrize("model", [mixture, config_enumerate(mixture)], ids=["unmarked", "marked"])
def test_a_discrete_latent_is_summed_out(model):
    exact = by_quadrature(lambda shift: stats.norm.logpdf(shift, 1) + mixture_rows(shift, Y).sum())
    fit = assert_both_methods(tb.PyroModel(model, (Y,)), "shift", *exact)
    assert list(fit.draws()) == ["shift", "twice"]
    shifts = fit.draws()[["shift"]].to_numpy()
    np.testing.assert_allclose(fit.log_lik(), mixture_rows(shifts, Y.double().numpy()), rtol=1e-9)
    predicted = fit.predict(summary=False, seed=1).mean(axis=1)
    assert predicted.mean() == pytest.approx(0.6 * shifts.mean(), abs=4 * predicted.std() / 4000**0.5)
    assert_near(tb.PyroModel(model, (Y,)).fit_svi(guide=AutoNormal, **QUIET), "shift", *exact)


def test_a_discrete_latent_above_a_continuous_one():
    def model(y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", len(y)):
            effect = pyro.sample("effect", dist.Normal(2 * pyro.sample("z", dist.Bernoulli(share)), 1.0))
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y)

    def log_density(share):
        rows = (1 - share) * stats.norm.pdf(Y, 0, 2**0.5) + share * stats.norm.pdf(Y, 2, 2**0.5)
        return np.log(share * (1 - share) * rows.prod())

    fit = tb.PyroModel(model, (Y,)).fit_nuts(**QUIET)
    assert_moments(chains_of(fit, "share"), *by_quadrature(log_density, 1e-6, 1 - 1e-6))


def test_components_that_are_far_apart_keep_their_log_likelihood():
    program, y = PyroProgram(lambda: mixture(torch.tensor([0.0, 90.0]))), np.array([0, 90])
    np.testing.assert_allclose(program.log_likelihood(np.array([[90.0, 180]])), [mixture_rows(90, y)])


def test_a_markov_chain_is_summed_out():
    moves = torch.tensor([[0.8, 0.2], [0.3, 0.7]], dtype=torch.float64)

    def model(y):
        shift, state = pyro.sample("shift", dist.Normal(1.0, 1.0)), 0
        for t in pyro.markov(range(len(y))):
            state = pyro.sample(f"z{t}", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
            with pyro.plate(f"time {t}", 1):
                pyro.sample(f"y{t}", dist.Normal(state * shift, 1.0), obs=y[t])

    paths = np.array(list(itertools.product([0, 1], repeat=6)))
    log_priors = np.log(moves.numpy()[np.pad(paths, ((0, 0), (1, 0)))[:, :-1], paths]).sum(axis=1)

    def log_likelihood(shift, rows=slice(None)):
        return special.logsumexp(log_priors + stats.norm.logpdf(Y.double(), paths * shift)[:, rows].sum(axis=1))

    exact = by_quadrature(lambda shift: stats.norm.logpdf(shift, 1) + log_likelihood(shift))
    fit = assert_both_methods(tb.PyroModel(model, (Y,)), "shift", *exact)
    shift = fit.draws()["shift"].iloc[0]
    given_the_rest = [log_likelihood(shift) - log_likelihood(shift, np.arange(6) != t) for t in range(6)]
    np.testing.assert_allclose(fit.log_lik()[0], given_the_rest, rtol=1e-9)


@pytest.mark.parametrize("use", [lambda z: z.mean(), lambda z: 1.0 if z[0] else 0.0], ids=["pooled", "branching"])
def test_a_model_that_cannot_take_all_values_at_once_is_refused(use):
    def model():
        shift = pyro.sample("shift", dist.Uniform(1.0, 2.0))
        with pyro.plate("rows", 7):
            z = pyro.sample("z", dist.Bernoulli(0.5).expand([7]))
            pyro.sample("y", dist.Normal((use(z) + 0.3 * z.cumsum(-1)) * shift, 1.0), obs=torch.arange(7.0))

    with pytest.raises(tb.InputError, match="'z' cannot be summed out"):
        tb.PyroModel(model).fit_nuts()


def test_bounds_that_depend_on_a_discrete_variable_are_refused():
    with pytest.raises(tb.InputError, match="bounds of 'x'"):
        tb.PyroModel(lambda: pyro.sample("x", dist.Uniform(0.0, 1 + pyro.sample("z", dist.Bernoulli(0.5))))).fit_nuts()


# Missing values.


def with_gaps(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.LogNormal(mean, 1.0), obs=y, obs_mask=~y.isnan())


def test_obs_mask_imputes_only_the_missing_values():
    model = tb.PyroModel(with_gaps, (torch.cat([Y.exp(), torch.tensor([np.nan])]),))
    fit = model.fit_nuts(**QUIET)
    assert list(fit.draws()) == ["mean", "y_unobserved[6]", "y[6]"]
    assert_moments(chains_of(fit, "mean"), *MEAN)
    assert_moments(np.log(chains_of(fit, "y[6]")), MEAN[0], 1 + MEAN[1])
    np.testing.assert_allclose(
        fit.log_lik(), stats.lognorm.logpdf(Y.exp(), 1, scale=np.exp(fit.draws()[["mean"]])), 1e-6
    )
    for guide in ("auto", AutoMultivariateNormal):
        assert_near(model.fit_svi(guide=guide, **QUIET), "mean", *MEAN)


def test_obs_mask_with_nothing_missing():
    assert_both_methods(tb.PyroModel(with_gaps, (Y.exp(),)), "mean", *MEAN)


def test_obs_mask_on_a_discrete_site_leaves_the_evidence_alone():
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(share), obs=y, obs_mask=~y.isnan())

    program = PyroProgram(lambda: model(torch.tensor([1, np.nan, 1, 0])))
    with isolated_pyro():
        assert program.log_joint({"share": torch.tensor(0.25)}).item() == pytest.approx(np.log(0.25**2 * 0.75))


# Data of other kinds.


def linear(x, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ b, 1.0), obs=y)


COVARIANCE = np.linalg.inv(np.eye(2) + (X.T @ X).numpy())
SLOPE = (COVARIANCE @ (X.T @ Y).numpy())[1], COVARIANCE[1, 1]


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (linear, (X, Y.numpy())),
        (linear, (X.numpy(), pd.Series(Y))),
        (lambda x, y: linear(torch.from_numpy(x), y), (X.numpy(), Y.tolist())),
        (lambda: linear(X, Y), ()),
    ],
    ids=["observations", "predictors", "expected", "closure"],
)
def test_numpy_and_single_precision_data(function, args):
    fit = assert_both_methods(tb.PyroModel(function, args), "b[1]", *SLOPE)
    assert fit.log_lik().shape == fit.predict(summary=False).shape == (4000, 6)
    assert X.dtype == torch.get_default_dtype() == torch.float32


def test_whole_numbers_as_binary_observations():
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(share), obs=y)

    assert_both_methods(tb.PyroModel(model, (np.array([1, 0, 1, 1]),)), "share", *stats.beta(4, 2).stats())


def test_plain_numbers_are_not_rounded_to_single_precision():
    def model():
        x = pyro.sample("x", dist.Normal(0.1, 0.3))
        pyro.factor("more", x * (torch.arange(3) / 7).sum() + torch.tensor(0.7).float())

    with isolated_pyro():
        found = PyroProgram(model).log_joint({"x": torch.tensor(1.0)}).item()
    assert found == pytest.approx(stats.norm.logpdf(1, 0.1, 0.3) + 3 / 7 + 0.7, rel=1e-14)


class Layer(PyroModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("x", X.clone())
        self.linear = PyroModule[torch.nn.Linear](2, 1, bias=False)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))

    def forward(self, y):
        mean = self.linear(self.x).squeeze(-1)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_a_module_is_fitted_and_left_as_it_was():
    assert_both_methods(tb.PyroModel(module := Layer(), (Y,)), "linear.weight[0,1]", *SLOPE)
    assert module.x.dtype == torch.float32


# Other idioms.


def test_a_recursion_that_writes_in_place():
    def model(y):
        mean, path = pyro.sample("mean", dist.Normal(0.0, 1.0)), torch.zeros(len(y))
        for t in range(len(y)):
            path[t] = path[t - 1] if t else mean
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(path, 1.0), obs=y)

    fit = assert_both_methods(tb.PyroModel(model, (Y,)), "mean", *MEAN)
    assert fit.predict(summary=False, draws=5).shape == (5, 6)


def centred(y):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, scale)), 2.0), obs=y)


def test_auto_reparam():
    exact = by_quadrature(lambda s: stats.norm.logpdf(s) + stats.norm.logpdf(Y, 0, np.hypot(s, 2)).sum(), 0.005, 8.005)
    fit = tb.PyroModel(AutoReparam()(centred), (Y,)).fit_nuts(**QUIET)
    assert_moments(chains_of(fit, "scale"), *exact)
    assert "effect[0]" in fit.draws()
    assert not list(pyro.get_param_store())


def subsampled(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])


@pytest.mark.parametrize("guide", ["auto", "meanfield", "fullrank", AutoNormal, AutoNormalMessenger])
def test_a_subsampling_plate_gets_the_posterior_of_all_its_rows(guide):
    fit = tb.PyroModel(subsampled, (Y,)).fit_svi(guide=guide, **QUIET)
    assert_near(fit, "mean", *MEAN)
    assert fit.log_lik().shape == (4000, 6)
    assert poutine.trace(subsampled).get_trace(Y).nodes["y"]["value"].shape == (2,)


def mean_guide(y):
    scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
    pyro.sample("mean", dist.Normal(pyro.param("where", y.mean()), scale))


def amortised_guide():
    layer = torch.nn.Linear(6, 2)

    def guide(y):
        where, log_scale = pyro.module("layer", layer)(y / 10)
        pyro.sample("mean", dist.Normal(where, log_scale.exp()))

    return guide


@pytest.mark.parametrize(
    "make",
    [lambda: mean_guide, lambda: lambda model: mean_guide, lambda: AutoNormal(mean_model), amortised_guide],
    ids=["itself", "from a function", "an instance", "amortised"],
)
def test_a_guide_that_takes_the_models_arguments(make):
    with isolated_pyro():
        guide = make()
    fit = tb.PyroModel(mean_model, (Y,)).fit_svi(guide=guide, **QUIET)
    assert_near(fit, "mean", *MEAN)
    with isolated_pyro():
        assert "mean" in poutine.trace(fit.guide).get_trace(Y).nodes


def test_cores_do_not_change_the_draws():
    model = tb.PyroModel(linear, (X, Y))
    for method in (model.fit_nuts, model.fit_svi):
        pd.testing.assert_frame_equal(method(cores=1, **QUIET).draws(), method(cores=3, **QUIET).draws())


# Matrices.


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("size", [2, 6])
def test_a_failed_factorisation_has_no_density(engine, size):
    def model():
        r = pyro.sample("r", dist.Normal(0.0, 1.0))
        factor = torch.linalg.cholesky(torch.eye(size) + r * (1 - torch.eye(size)))
        pyro.factor("first column", factor[0, 0])

    density = tb.PyroModel(model)._target(engine, torch.device("cpu")).density
    values, _ = density(np.array([[0.5], [1.5], [-0.1], [-3.0]]))
    assert np.isfinite(values).tolist() == [True, False, True, False]
    np.testing.assert_allclose(values[[0, 2]], 1 + stats.norm.logpdf([0.5, -0.1]))


def test_batches_are_sized_by_the_largest_tensor():
    def model(x=torch.linspace(0, 1, 300)):  # noqa: B008
        covariance = (-(x[:, None] - x).abs() * pyro.sample("rate", dist.HalfNormal(1.0))).exp()
        pyro.sample("y", dist.MultivariateNormal(0 * x, covariance), obs=x)

    assert PyroProgram(model).batch_size == 1_000_000 // 300**2


def test_an_operation_without_a_compiled_form_falls_back_by_name():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("tilt", torch.linalg.matrix_exp(x * torch.eye(2))[0, 0].log())

    with pytest.warns(tb.TorchbayesWarning, match=r"`linalg_matrix_exp`.*test_pyro_idioms.py.*the torch engine"):
        target = tb.PyroModel(model)._target("auto", torch.device("cpu"))
    np.testing.assert_allclose(target.density(np.array([[0.3]]))[1], [[0.7]])


# The prior.


def test_prior_draws():
    def model(y):
        pyro.sample("factor", dist.LKJCholesky(4, 1.5))
        pyro.deterministic("correlation", (lambda f: f @ f.mT)(pyro.sample("other", dist.LKJCholesky(3, 1.0))))
        pyro.sample("spread", dist.HalfCauchy(2.0))
        pyro.sample("heavy", dist.StudentT(3.0))
        mean_model(y)

    prior = tb.PyroModel(model, (Y,)).sample_prior(draws=20_000, seed=1)
    draws, factor = prior.draws(), prior.draws().filter(like="factor").to_numpy().reshape(-1, 4, 4)
    assert prior.method == "prior"
    for name, exact in {"mean": stats.norm, "spread": stats.halfcauchy(0, 2), "heavy": stats.t(3)}.items():
        assert stats.kstest(draws[name], exact.cdf).pvalue > 1e-4
    # Each correlation is Beta(η - 1 + d / 2) on (-1, 1).
    for correlation, shape in [((factor[:, 2] * factor[:, 3]).sum(-1), 2.5), (draws["correlation[2,0]"], 1.5)]:
        assert stats.kstest(correlation, stats.beta(shape, shape, -1, 2).cdf).pvalue > 1e-4
    assert stats.kstest(prior.predict(summary=False, seed=2)[:, 0], stats.norm(0, 2**0.5).cdf).pvalue > 1e-4


def test_a_flat_prior_has_no_draws():
    with pytest.raises(tb.PriorError, match="flat for 'x'"):
        tb.PyroModel(lambda: pyro.sample("x", dist.Normal(0.0, 1.0).mask(False))).sample_prior()
