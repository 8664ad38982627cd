import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from torch.fx.experimental.proxy_tensor import make_fx

from tests.families.cases import DEFAULT_LINK, EVERY_LINK, THRESHOLDS, Case, censorable, each, make_case
from torchbayes.errors import InputError
from torchbayes.families import FAMILIES, get_family


def cumulative(case):
    below = case.family.link.mean(THRESHOLDS - case.eta[:, None])
    return np.diff(below, prepend=0, append=1)


# From mu, the known number and the auxiliary parameters.
IN_SCIPY = {
    "gaussian": lambda mu, se, sigma: stats.norm(mu, np.hypot(sigma, se)),
    "lognormal": lambda mu, _, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "bernoulli": lambda mu, _: stats.bernoulli(mu),
    "binomial": lambda mu, trials: stats.binom(trials.astype(int), mu),
    "poisson": lambda mu, _: stats.poisson(mu),
    "negbinomial": lambda mu, _, shape: stats.nbinom(shape, shape / (shape + mu)),
    "student": lambda mu, se, sigma, nu: stats.t(nu, mu, np.hypot(sigma, se)),
    "shifted_lognormal": lambda mu, _, sigma, ndt: stats.lognorm(sigma, ndt, np.exp(mu)),
    "exgaussian": lambda mu, _, sigma, beta: stats.exponnorm(beta / sigma, mu - beta, sigma),
    "gamma": lambda mu, _, shape: stats.gamma(shape, scale=mu / shape),
    "beta": lambda mu, _, phi: stats.beta(mu * phi, (1 - mu) * phi),
}
NOT_ORDINAL = [family for family in EVERY_LINK if family.response_kind != "ordinal"]
ORDINAL = [family for family in EVERY_LINK if family.response_kind == "ordinal"]


def in_scipy(case):
    return IN_SCIPY[case.family.name](case.family.link.mean(case.eta), case.known, *case.parameters)


def log_density(reference, y):
    return reference.logpmf(y) if hasattr(reference.dist, "pmf") else reference.logpdf(y)


@each(NOT_ORDINAL)
def test_density_and_moments_match_scipy(family):
    case = make_case(family)
    reference = in_scipy(case)
    assert_allclose(case.log_prob().detach(), log_density(reference, case.y), rtol=1e-11, atol=1e-13)
    assert_allclose(case.distribution().mean.detach(), reference.mean(), rtol=1e-12)
    assert_allclose(case.distribution().variance.detach(), reference.var(), rtol=1e-12)


@each(ORDINAL)
def test_ordinal_probabilities_are_differences_of_the_link(family):
    case = make_case(family, 60)
    assert set(case.y) == {1, 2, 3, 4, 5}
    assert_allclose(case.distribution().mean.detach(), cumulative(case), rtol=1e-9, atol=1e-15)
    assert_allclose(case.log_prob().detach().exp(), cumulative(case)[range(60), case.y.astype(int) - 1])


@each(censorable(NOT_ORDINAL))
def test_censored_rows_match_scipy(family):
    case = make_case(family, censored=True)
    reference, y = in_scipy(case), case.y
    choices = [reference.cdf(y), np.exp(log_density(reference, y)), reference.sf(y)]
    choices.append(reference.cdf(case.upper) - reference.cdf(y))
    expected = np.log(np.choose(case.censoring.astype(int) + 1, choices))
    assert_allclose(case.log_prob().detach(), expected, rtol=1e-9, atol=1e-10)
    rows = torch.tensor(np.flatnonzero(case.censoring))
    assert_allclose(case.log_prob(censored_rows=rows).detach(), expected, rtol=1e-9, atol=1e-10)


@each([family for family in censorable(DEFAULT_LINK) if family.response_kind != "ordinal"])
@pytest.mark.parametrize("code", [-1, 0, 1])
def test_far_tails_match_scipy_with_finite_gradients(family, code):
    case = make_case(family, 4)
    case.eta = case.eta + np.array([-12, -5, 5, 12]) * (0.45 if family.link.name == "log" else 1)
    case.censoring, reference = np.full(4, float(code)), in_scipy(case)
    expected = [reference.logcdf(case.y), log_density(reference, case.y), reference.logsf(case.y)][code + 1]
    inputs = case.tensors()
    actual = case.log_prob(*inputs)
    assert_allclose(actual.detach(), expected, rtol=1e-9, atol=1e-12)
    assert all(slope.isfinite().all() for slope in torch.autograd.grad(actual.sum(), inputs))


@each(DEFAULT_LINK)
def test_gradients_match_finite_differences(family):
    case = make_case(family, 5, censored="cens" in family.additions)
    assert torch.autograd.gradcheck(case.log_prob, case.tensors(), atol=1e-6, rtol=1e-5)


def simple_case(name, eta, parameters, y, *, link=None, known=0.0, censoring=None):
    eta, known, y, *parameters = (np.atleast_1d(x).astype(float) for x in (eta, known, y, *parameters))
    codes = None if censoring is None else np.array([float(censoring)])
    return Case(get_family(name, link), eta, parameters, known, y, codes)


@pytest.mark.parametrize(
    ("case", "limit"),
    [
        (simple_case("negbinomial", 1.0, [1e18], 4), stats.poisson(np.e).logpmf(4)),
        (simple_case("negbinomial", 1.0, [1e18], 4, censoring=1), stats.poisson(np.e).logsf(4)),
        (simple_case("student", 0.0, [2.0, 1e18], 3), stats.norm(0, 2).logpdf(3)),
        (simple_case("student", 0.0, [2.0, 1e18], 3, censoring=1), stats.norm(0, 2).logsf(3)),
        (simple_case("exgaussian", 0.0, [2.0, 1e-12], 3), stats.norm(0, 2).logpdf(3)),
        (simple_case("gaussian", 0.0, [0.0], 3, known=2), stats.norm(0, 2).logpdf(3)),
        (simple_case("gaussian", 0.0, [1.0], 300, censoring=1), special.log_ndtr(-300)),
        (simple_case("poisson", np.log(1e6), [], 1e6, censoring=-1), stats.poisson(1e6).logcdf(1e6)),
        (simple_case("binomial", 0.3, [], 7, known=7, censoring=-1), 0.0),
        (simple_case("shifted_lognormal", 0.0, [1.0, 2.0], 1), -np.inf),
        (simple_case("shifted_lognormal", 0.0, [1.0, 2.0], 1, censoring=1), 0.0),
        (simple_case("beta", -60.0, [1.0], 0.5, link="probit"), special.log_ndtr(-60) + np.log(2)),
        (simple_case("cumulative", 800.0, [[0.0, 1.0]], 2), -800 + np.log(np.e - 1)),
        (simple_case("cumulative", -800.0, [[0.0, 1.0]], 2), -801 + np.log(np.e - 1)),
    ],
    ids=lambda value: value.family.name if isinstance(value, Case) else "",
)
def test_limiting_cases(case, limit):
    assert_allclose(case.log_prob().item(), limit, rtol=1e-8)


def test_a_student_tail_has_its_slope_at_the_centre():
    case = simple_case("student", 1.0, [1.0, 4.0], 1, censoring=1)
    inputs = case.tensors()
    assert_allclose(torch.autograd.grad(case.log_prob(*inputs), inputs)[0], 2 * stats.t(4).pdf(0))


@each([f for f in EVERY_LINK if f.link.name == "identity" and f.mu_range[0] == 0])
@pytest.mark.parametrize("censored", [False, True])
def test_an_invalid_mean_never_gives_a_finite_density_or_a_draw(family, censored):
    case = make_case(family, 60, censored=censored and "cens" in family.additions)
    case.eta = np.resize([-0.3, -4, 1.2] if family.mu_range[1] == 1 else [-0.3, -4], 60)
    assert not (case.log_prob() > -np.inf).any()
    assert np.isnan(case.distribution().draw(np.random.default_rng(0))).all()


@each([*DEFAULT_LINK, *ORDINAL[1:]])
def test_draws_have_the_stated_mean_and_variance(family):
    distribution, count = make_case(family, 3).distribution(), 40_000
    draws = distribution.expand((count, 3)).draw(np.random.default_rng(1))
    mean = distribution.mean.detach().numpy()
    if family.response_kind == "ordinal":
        errors = [(draws[..., None] == np.arange(1, 6)) - mean]
    else:
        errors = [draws - mean, (draws - mean) ** 2 - distribution.variance.detach().numpy()]
    for error in errors:
        assert np.all(np.abs(error.mean(0)) <= 4.5 * np.maximum(error.std(0), 0.005) / np.sqrt(count))


@each(DEFAULT_LINK)
def test_sample_follows_the_torch_seed_and_draw_leaves_it_alone(family):
    distribution = make_case(family).distribution()
    with torch.random.fork_rng():
        torch.manual_seed(3)
        first, second = distribution.sample((20,)), distribution.sample((20,))
        torch.manual_seed(3)
        distribution.draw(np.random.default_rng(0))
        assert torch.equal(first, distribution.sample((20,)))
    assert (first.shape, first.dtype) == ((20, 13), torch.float64)
    assert not torch.equal(first, second)


def test_counts_can_be_drawn_at_the_rates_that_wide_priors_give():
    draws = simple_case("poisson", [1.0, 50.0, 800.0], [], 0).distribution().draw(np.random.default_rng(0))
    assert_allclose(draws[1:], [np.exp(50), np.inf])


@each(DEFAULT_LINK)
@pytest.mark.filterwarnings("error")
def test_log_prob_batches_traces_and_stays_on_its_device(family):
    case = make_case(family, censored="cens" in family.additions)
    rows = None if case.censoring is None else np.flatnonzero(case.censoring)

    def total(eta, *parameters):
        indices = None if rows is None else torch.tensor(rows, device=eta.device)
        return case.log_prob(eta, *parameters, censored_rows=indices).sum(-1)

    batch = [torch.stack([x, x * 0.97]).detach() for x in case.tensors()]
    one_by_one = [torch.func.grad_and_value(total)(*(x[k] for x in batch)) for k in range(2)]
    traced = make_fx(torch.vmap(torch.func.grad_and_value(total)))(*(x.flip(0) for x in batch))
    for actual, expected in zip(traced(*batch), zip(*one_by_one, strict=True), strict=True):
        assert_allclose(actual, torch.stack(expected), rtol=1e-12, atol=1e-14)
    assert_allclose(total(*batch), traced(*batch)[1], rtol=1e-12)
    assert total(*case.tensors("meta")).is_meta
    assert case.distribution(*case.tensors("meta")).mean.is_meta


@each(DEFAULT_LINK)
def test_parameters_without_a_row_dimension_broadcast(family):
    case = make_case(family, censored="cens" in family.additions)
    case.parameters = [np.repeat(x.min(0, keepdims=True), 13, 0) for x in case.parameters]
    eta, *parameters = case.tensors()
    rows = None if case.censoring is None else torch.tensor(np.flatnonzero(case.censoring))
    for shrunk in ([x[0] for x in parameters], [x[:1] for x in parameters]):
        assert_allclose(case.log_prob(eta, *shrunk, censored_rows=rows).detach(), case.log_prob().detach())


@each(EVERY_LINK)
def test_families_pickle_and_hash(family):
    assert {pickle.loads(pickle.dumps(family))} == {family}


@each([family for family in EVERY_LINK if family.to_gaussian is not None])
def test_to_gaussian_is_exact(family):
    case = make_case(family)
    case.known[:] = 0
    z, inputs = family.to_gaussian(case.y), case.tensors()
    assert_allclose(family.from_gaussian(z), case.y)
    slope = torch.autograd.grad(case.log_prob(*inputs).sum(), inputs)[0]
    assert_allclose(slope, (z - case.eta) / case.parameters[0] ** 2)


def test_unknown_names_get_the_nearest_one():
    with pytest.raises(InputError, match="Did you mean 'bernoulli'"):
        get_family("bernouli")
    with pytest.raises(InputError, match=r"poisson link 'logit'.*Did you mean 'log'"):
        get_family("poisson", "logit")
    assert_array_equal([get_family(name).link.name for name in FAMILIES], [f.links[0] for f in DEFAULT_LINK])
