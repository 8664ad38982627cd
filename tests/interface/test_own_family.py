"""A family that a user writes, and the helper that checks it."""

import math
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import torchbayes as tb
from tests.simulate import assert_moments, assert_same_posterior, chains_of, dataset
from torchbayes.engines.native.row_kernel import RowForm, run_kernel
from torchbayes.families import Hurdle, ZeroInflated
from torchbayes.families.counts import Geometric, NegativeBinomial
from torchbayes.families.positive import Gamma, Lognormal
from torchbayes.families.real import Gaussian
from torchbayes.interface.family_check import check_family
from torchbayes.numerics.ops import absolute, detach, exp, lgamma, log, log_factorial, sqrt, where
from torchbayes.numerics.special import log1m_exp
from torchbayes.numerics.tails import Tails, logistic_tails
from torchbayes.priors import parse_prior

QUIET = {"seed": 1, "progress": False}
EXPOSURE = 1.0


class Waiting(tb.Family):
    """As the first release's manual wrote it, with no `support`, and under the name of a family of ours."""

    name = "exponential"
    equation = "Exponential(1 / mu)"
    links = ("log", "identity")
    concave_links = ("log",)
    mu_range = (0, math.inf)

    def log_density(self, y, row):
        log_mu = self.link.log_mean(row.eta)
        return -log_mu - y * exp(-log_mu)

    def log_tails(self, y, row):
        above = -y * exp(-self.link.log_mean(row.eta))
        return Tails(log1m_exp(above), above)

    def draw(self, rng, row):
        return rng.exponential(self.link.mean(row.eta))

    def variance(self, row):
        return self.mean(row) ** 2

    def violations(self, y, response):
        yield y <= 0, "above 0. Correct or drop those rows."


class Logistic(tb.Family):
    name = "logistic"
    links = ("identity",)
    auxiliary = (tb.Auxiliary("width", "gamma(2, 1)"),)

    def log_density(self, y, row):
        return sum(self.log_tails(y, row)) - log(row.auxiliary[0])

    def log_tails(self, y, row):
        return logistic_tails((y - row.eta) / row.auxiliary[0])

    def draw(self, rng, row):
        return rng.logistic(row.eta, row.auxiliary[0])


class Rate(tb.Family):
    name = "rate"
    links = ("log",)
    discrete = True
    mu_range = (0, math.inf)
    required_additions = frozenset({"vint"})

    def log_density(self, y, row):
        mean = self.mean(row)
        return y * log(mean) - mean - log_factorial(y)

    def mean(self, row):
        return EXPOSURE * row.known * exp(row.eta)

    def draw(self, rng, row):
        return rng.poisson(self.mean(row))


class InflatedRate(ZeroInflated, wraps=Rate): ...


class HurdleWaiting(Hurdle, wraps=Waiting):
    name = "sometimes_waiting"


class Laplace(Gaussian):
    name = "laplace"

    def log_density(self, y, row):
        return -absolute(y - row.eta) / row.auxiliary[0] - log(2 * row.auxiliary[0])


@pytest.fixture(scope="module")
def fit():
    data = dataset().assign(y=lambda rows: rows["y"].clip(lower=-0.4))
    formulas = ["y | trunc(lb = -0.5) ~ x + (1 | g)", "width ~ z"]
    return tb.Regression(formulas, data, Logistic).fit_nuts(draws=500, **QUIET)


def test_its_likelihood_and_truncated_mean_are_scipy_s(fit):
    mu, width = (fit.fitted(scale="parameter", parameter=name, summary=False) for name in ("mu", "width"))
    exact = stats.logistic(mu, width)
    assert fit.diagnostics.ok
    assert_allclose(fit.log_lik(), exact.logpdf(fit.observed) - exact.logsf(-0.5), rtol=1e-9)
    mean = -0.5 + width * np.logaddexp(0, (mu + 0.5) / width) / exact.sf(-0.5)
    assert_allclose(fit.fitted(summary=False, draws=2), mean[:: fit.num_draws // 2], rtol=1e-6)
    assert fit.predict(summary=False, draws=50, seed=1).min() > -0.5


def test_it_is_pickled_and_saved_and_asked_for_on_loading(fit, tmp_path):
    assert_array_equal(pickle.loads(pickle.dumps(fit)).log_lik(), fit.log_lik())
    fit.save(path := tmp_path / "fit.nc")
    for given in (Logistic, Logistic()):
        assert_array_equal(tb.load(path, families=[Rate, given]).log_lik(), fit.log_lik())
    with pytest.raises(tb.FitFileError, match=r"named 'logistic'.*families=\["):
        tb.load(path, families=[Rate])

    class Edited(Logistic):
        log_tails = Logistic.log_tails

        def log_density(self, y, row):
            return super().log_density(y + 0.01, row)

    with pytest.raises(tb.FitFileError, match="another density now"):
        tb.load(path, families=[Edited])


@pytest.mark.parametrize("fitter", ["nuts", "svi", "torch"])
def test_each_method_finds_the_exact_posterior(fitter):
    """Under a flat prior on its logarithm, the rate is Gamma(Σ y, Σ n)."""
    data = dataset("poisson", 30)
    model = tb.Regression("y | vint(n) ~ 1", data, Rate, priors={"Intercept": "flat"})
    options = {"engine": "torch", "draws": 400} if fitter == "torch" else {}
    draws = chains_of((model.fit_svi if fitter == "svi" else model.fit_nuts)(**options, **QUIET), "b_Intercept")
    mean, variance = special.digamma(data["y"].sum()) - np.log(data["n"].sum()), special.polygamma(1, data["y"].sum())
    if fitter == "svi":
        assert_allclose([(draws.mean() - mean) / np.sqrt(variance), draws.var() / variance], [0, 1], atol=0.15)
    else:
        assert_moments(draws, mean, variance)


def test_the_released_example_equals_our_family_under_censoring_and_bounds(tmp_path):
    data = dataset("exponential").assign(low=lambda rows: np.resize([0, -np.inf, 0.5], len(rows)) * rows["y"])
    formula = "y | cens(c) + trunc(lb = low) ~ x"
    own, ours = (tb.Regression(formula, data, each).fit_nuts(**QUIET) for each in (Waiting, "exponential"))
    assert_same_posterior(chains_of(own, "b_x"), chains_of(ours, "b_x"))
    mu = own.fitted(scale="parameter", summary=False, draws=2)
    assert_allclose(own.fitted(summary=False, draws=2), mu + data["low"].clip(lower=0).to_numpy(), rtol=1e-6)
    own.save(tmp_path / "own.nc")
    with pytest.raises(tb.FitFileError, match="of your own"):
        tb.load(tmp_path / "own.nc")


def test_a_wrapper_of_it_is_a_family_too():
    data = dataset("zero_inflated_poisson")
    fit = tb.Regression(["y | vint(n) ~ x", "zi ~ z"], data, InflatedRate).fit_nuts(**QUIET)
    mu, zi = (fit.fitted(scale="parameter", parameter=name, summary=False) for name in ("mu", "zi"))
    counts = stats.poisson(mu * data["n"].to_numpy())
    assert_allclose(np.exp(fit.log_lik()), (1 - zi) * counts.pmf(data["y"]) + zi * (fit.observed == 0), rtol=1e-9)
    assert (InflatedRate.name, HurdleWaiting.name) == ("zero_inflated_rate", "sometimes_waiting")
    with pytest.raises(tb.DataError, match="'s' must be a whole number"):
        tb.Regression("y | vint(s) ~ x", data, Rate)
    with pytest.raises(tb.InputError, match="Wrap it in Hurdle"):
        type("Mine", (ZeroInflated,), {}, wraps=Gamma)


def test_a_subclass_with_another_density_inherits_nothing_that_follows_from_the_old_one():
    data = dataset()
    model = tb.Regression("y ~ 1", data, Laplace, priors={"Intercept": "flat", "sigma": "constant(2)"})
    grid = np.linspace(-2, 3, 5001)
    weights = special.softmax(-np.abs(data["y"].to_numpy() - grid[:, None]).sum(axis=1) / 2)
    fit = model.fit_nuts(**QUIET)
    assert_moments(chains_of(fit, "b_Intercept"), mean := weights @ grid, weights @ (grid - mean) ** 2)
    assert not Laplace().is_log_concave
    with pytest.raises(tb.InputError, match=r"needs its own draw\(\).*`draw = Gaussian.draw`"):
        fit.predict()
    with pytest.raises(tb.FormulaError, match=r"does not take cens\(\)"):
        tb.Regression("y | cens(c) ~ 1", data, Laplace)


def test_the_same_holds_through_a_mixin_and_a_further_subclass():
    class Mixin:
        log_density = Geometric.log_density

    class Counts(type("Between", (Mixin, NegativeBinomial), {})): ...

    assert Counts.log_at_zero is tb.Family.log_at_zero
    with pytest.raises(tb.InputError, match=r"its own mean\(\)"):
        type("Times", (Mixin, Lognormal), {})().mean(None)
    assert type("Renamed", (Gaussian,), {"name": "renamed"})().has_tails


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        (tb.Auxiliary("width", *[lambda *_: parse_prior("normal(3, 1)")] * 2, lambda *_: 3.0, 2.0), 2 + np.exp(0.5)),
        (tb.Auxiliary("width", "flat", lower=1, upper=5), 1 + 4 * special.expit(0.5)),
    ],
)
def test_a_formula_keeps_a_parameter_within_any_bounds(parameter, value):
    family = type("Bounded", (Logistic,), {"auxiliary": (parameter,)})
    priors = {"Intercept_width": "constant(0.5)"}
    prior = tb.Regression(["y ~ 1", "width ~ 1"], dataset(), family, priors=priors).sample_prior(draws=2, seed=1)
    assert_allclose(prior.fitted(parameter="width", summary=False), value)
    assert parameter.lower < family().start("width", prior.program.design.response) < 5


def test_the_compiled_code_follows_an_edit_to_a_global_or_a_field(monkeypatch):
    @dataclass(frozen=True)
    class Scaled(Rate):
        factor: float = 1.0

        def mean(self, row):
            return self.factor * super().mean(row)

    def log_chance_of_zero(family):
        return run_kernel(RowForm(family, (False,)), np.zeros(1), {"known": 1, "weights": 1}, [0.0])[0]

    before = log_chance_of_zero(Rate())
    monkeypatch.setitem(globals(), "EXPOSURE", 2.0)
    assert_allclose([before, log_chance_of_zero(Rate()), log_chance_of_zero(Scaled(factor=3))], [-1, -2, -6])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"links": "log"}, r"Write \('log',\)"),
        ({"links": ("logarithm",)}, "Unknown link in Mine.links"),
        ({"auxiliary": Logistic.auxiliary[0]}, "with the comma"),
        ({"auxiliary": Logistic.auxiliary * 2}, "different names"),
        ({"log_density": lambda self, y, row: -torch.exp(row.eta)}, "cannot be compiled"),
        ({"log_density": lambda self, y, row: -y if row.eta > 0 else y}, r"Use where\(\)"),
    ],
)
def test_a_slip_in_the_class_is_named(changes, message):
    with pytest.raises(tb.InputError, match=message):
        tb.Regression("y ~ x", dataset(), type("Mine", (Logistic,), changes)).fit_nuts(**QUIET)


@pytest.mark.parametrize("family", [Waiting, Logistic(), InflatedRate, HurdleWaiting])
def test_a_right_family_passes_its_checks(family):
    assert ("tails" in check_family(family)) == (family not in (InflatedRate, HurdleWaiting))


def waiting_but(**changes):
    """Without tails, unless they are changed, since they take long to compile."""
    kept = {"draw": Waiting.draw, "variance": Waiting.variance, "log_tails": tb.Family.log_tails}
    return type("Faulty", (Waiting,), kept | changes)


def density_plus(extra):
    return waiting_but(log_density=lambda self, y, row: Waiting.log_density(self, y, row) + extra(row.eta))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (density_plus(lambda eta: math.log(1.001)), "adds up to 1.001, not 1"),
        (waiting_but(draw=lambda self, rng, row: rng.exponential(1.05 * exp(row.eta))), "of the draws are at most"),
        (waiting_but(draw=lambda self, rng, row: rng.exponential(exp(row.eta)) - 0.001), "does not allow"),
        (waiting_but(mean=lambda self, row: 1.01 * exp(row.eta)), r"mean\(\) gives 1.515, but .* 1.5\b"),
        (waiting_but(variance=Waiting.mean), r"variance\(\) gives 1.5, but .* 2.25"),
        (waiting_but(log_tails=lambda *given: Waiting.log_tails(*given).mirrored()), r"log_tails\(\) gives P\(Y ≤"),
        (density_plus(lambda eta: eta - detach(eta)), "finite differences give"),
        (density_plus(lambda eta: where(eta > 99, sqrt(eta - 99), 0.0)), "the gradient nan"),
        (density_plus(lambda eta: 0 * lgamma(eta - 9)), "the compiled log_density"),
    ],
    ids=range(9),
)
def test_each_check_can_fail_and_blames_nothing_else(family, message):
    with pytest.raises(tb.InputError, match=rf"(?s)fails 1 of its checks.*At mu = 1.5, .*{message}"):
        check_family(family)


def test_it_checks_at_the_values_and_under_the_link_that_it_is_given():
    with pytest.raises(tb.InputError, match="At mu = 40, the density adds up to 2"):
        check_family(density_plus(lambda eta: where(eta > 3, 0 * eta + math.log(2), 0.0)), at={"mu": [1, 40]})
    with pytest.raises(tb.InputError, match="the draws"):
        check_family(waiting_but(draw=lambda self, rng, row: rng.exponential(exp(row.eta))), link="identity")
    with pytest.raises(tb.InputError, match="Did you mean 'width'"):
        check_family(Logistic, at={"widht": 1})
    with pytest.raises(tb.InputError, match="lists of one length"):
        check_family(Logistic, at={"mu": [1, 2], "width": [1, 2, 3]})
    with pytest.raises(tb.InputError, match="one number"):
        check_family("categorical")
