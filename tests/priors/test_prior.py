import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats
from torch.distributions import biject_to
from torch.fx.experimental.proxy_tensor import make_fx

from torchbayes.errors import InputError, PriorError
from torchbayes.priors import Prior, flat, parse_prior
from torchbayes.priors.kinds import KINDS

EXAMPLES = {
    "normal": ("normal(1, 2)", stats.norm(1, 2)),
    "student_t": ("student_t(3, -1, 2.5)", stats.t(3, -1, 2.5)),
    "cauchy": ("cauchy(1, 0.5)", stats.cauchy(1, 0.5)),
    "double_exponential": ("double_exponential(0.5, 2)", stats.laplace(0.5, 2)),
    "logistic": ("logistic(-1, 3)", stats.logistic(-1, 3)),
    "exponential": ("exponential(4)", stats.expon(scale=0.25)),
    "gamma": ("gamma(2, 0.1)", stats.gamma(2, scale=10)),
    "inv_gamma": ("inv_gamma(0.4, 0.3)", stats.invgamma(0.4, scale=0.3)),
    "lognormal": ("lognormal(0.5, 2)", stats.lognorm(2, scale=math.exp(0.5))),
    "uniform": ("uniform(-1, 40)", stats.uniform(-1, 41)),
    "beta": ("beta(2, 5)", stats.beta(2, 5)),
}
each_kind = pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.formulas])
each_range = pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf), (-np.inf, 0.7), (0.2, 0.9)])
SHARES = np.array([1e-4, 0.1, 0.5, 0.8, 0.9999])
LIKE = torch.zeros(())


@each_kind
@each_range
def test_truncated_density_and_quantiles_match_scipy(kind, bounds):
    text, whole = EXAMPLES[kind]
    prior, (start, end) = parse_prior(text).truncated(*bounds), whole.cdf(bounds)
    x = whole.ppf(start + SHARES * (end - start))
    expected = whole.logpdf(x) - np.log(end - start)
    assert_allclose(prior.quantile(SHARES), x, rtol=1e-8, atol=1e-10)
    assert_allclose(prior.log_density(x), expected, rtol=1e-10, atol=1e-10)
    assert_allclose(prior.distribution(LIKE).log_prob(torch.tensor(x)), expected, rtol=1e-10, atol=1e-10)
    assert list(prior.quantile([0, 1])) == [prior.lower, prior.upper]


@pytest.mark.parametrize(
    ("text", "lower", "upper"),
    [
        ("normal(-10, 0.1)", 0, np.inf),
        ("normal(500, 1)", -np.inf, 3),
        ("normal(-50, 1)", -1, 2),
        ("gamma(2, 1000)", 1, np.inf),
        ("student_t(300, -100, 1)", 0, np.inf),
        ("lognormal(9, 0.1)", 0, 100),
        ("beta(900, 2)", 0, 0.2),
    ],
)
def test_truncation_far_in_the_tail(text, lower, upper):
    prior = parse_prior(text).truncated(lower, upper)
    x = prior.quantile([0.01, 0.5, 0.99])
    mass = [integrate.quad(lambda t: np.exp(prior.log_density(t)), x[0], end)[0] for end in x[1:]]
    assert_allclose(mass, [0.49, 0.98], rtol=1e-8)


@each_kind
def test_draws_are_truncated_not_folded(kind):
    text, whole = EXAMPLES[kind]
    draws = parse_prior(text).truncated(0.3, np.inf).sample(np.random.default_rng(0), 5000)
    assert stats.kstest(whole.sf(draws) / whole.sf(0.3), "uniform").pvalue > 1e-4


def test_draws_that_underflow_stay_inside_the_support():
    assert parse_prior("gamma(0.001, 0.01)").sample(np.random.default_rng(0), (10, 20)).min() > 0


@each_kind
def test_log_prob_traces_and_stays_on_its_device(kind):
    prior = parse_prior(EXAMPLES[kind][0]).truncated(0.2, 0.9)
    x = torch.tensor([0.1, 0.3, 0.8, 0.95], dtype=torch.float64)
    traced = make_fx(torch.vmap(lambda x: prior.distribution(x).log_prob(x)))(x.flip(0))
    assert_allclose(traced(x), prior.log_density(x.numpy()))
    assert traced(x)[0] == traced(x)[-1] == -np.inf
    assert prior.distribution(x.to("meta")).log_prob(x.to("meta")).is_meta


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((-np.inf, np.inf), lambda u: u),
        ((0.1, np.inf), lambda u: 0.1 + u.exp()),
        ((-np.inf, 0.1), lambda u: 0.1 - u.exp()),
        ((0.1, 0.7), lambda u: 0.1 + (0.7 - 0.1) * u.sigmoid()),
    ],
)
def test_the_support_has_the_documented_transform(bounds, expected):
    u = torch.linspace(-9, 9, 7, dtype=torch.float64)
    assert torch.equal(biject_to(flat().truncated(*bounds).distribution(u).support)(u), expected(u))


def test_a_flat_prior_is_proper_only_between_two_bounds():
    half, bounded = flat().truncated(0, np.inf), flat().truncated(1, 5)
    assert (half.proper, half.log_constant, bounded.proper) == (False, 0, True)
    assert_allclose([bounded.log_density(2), bounded.quantile(0.25)], [-np.log(4), 2])
    with pytest.raises(PriorError, match="proper prior"):
        half.sample(np.random.default_rng(0), 3)


def test_a_prior_with_no_mass_on_the_range_is_refused():
    with pytest.raises(PriorError, match=r"uniform\(-2, 0\) has no mass between 0 and inf"):
        parse_prior("uniform(-2, 0)").truncated(0, np.inf)


def test_lkj_is_not_a_prior_on_one_number():
    with pytest.raises(PriorError, match="prior for correlations"):
        parse_prior("lkj(2)").log_density(0.5)


def test_quantile_refuses_a_percentage():
    with pytest.raises(InputError, match="between 0 and 1"):
        parse_prior("normal(0, 1)").quantile(95)


def test_priors_pickle_and_hash():
    prior = parse_prior("normal(0, 1)").truncated(0, np.inf)
    assert {pickle.loads(pickle.dumps(prior))} == {Prior("normal", (0, 1), lower=0)}
