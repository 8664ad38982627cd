import pickle
from dataclasses import replace
from functools import partial

import mpmath as mp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats
from torch.fx.experimental.proxy_tensor import make_fx

from tests.families.cases import DEFAULT_LINK, EVERY_LINK, Case, each, make_case, with_tails
from tests.families.oracles import log_density, log_probability_between, oracle
from torchbayes import Regression
from torchbayes.errors import InputError
from torchbayes.families import FAMILIES, get_family
from torchbayes.inference.targets import regression_target
from torchbayes.numerics.tails import skew_normal_tails

HAVE_NO_VARIANCE = ("cox", "von_mises", "wiener")


@each(EVERY_LINK)
def test_density_and_moments_match_the_oracle(family):
    case = make_case(family)
    reference = oracle(case)
    assert_allclose(case.log_prob().detach(), log_density(reference, case.y), rtol=1e-11, atol=1e-12)
    if family.name != "von_mises":
        assert_allclose(
            case.distribution().mean.detach(),
            reference.mean(),
            rtol=1e-12 if family.name not in HAVE_NO_VARIANCE else 1e-9,
        )
    if family.name not in HAVE_NO_VARIANCE:
        assert_allclose(case.distribution().variance.detach(), reference.var(), rtol=1e-12)


@each(with_tails(EVERY_LINK))
def test_censored_rows_match_the_oracle(family):
    case = make_case(family, censored=True)
    reference, y = oracle(case), case.y
    with np.errstate(divide="ignore"):
        choices = [reference.logcdf(y), log_density(reference, y), reference.logsf(y)]
        expected = np.choose(
            case.censoring.astype(int) + 1, [*choices, log_probability_between(reference, y, case.upper)]
        )
    assert_allclose(case.log_prob().detach(), expected, rtol=1e-9, atol=1e-10)
    rows = torch.tensor(np.flatnonzero(case.censoring))
    assert_allclose(case.log_prob(censored_rows=rows).detach(), expected, rtol=1e-9, atol=1e-10)


@each(with_tails(DEFAULT_LINK))
@pytest.mark.parametrize("code", [-1, 0, 1])
def test_far_tails_match_the_oracle_with_finite_gradients(family, code):
    case = make_case(family, 4)
    if "trials" in family.additions:
        case.y = np.minimum(case.y, case.known - 1)
    case.eta = case.eta + np.array([-12, -5, 5, 12]) * (0.45 if family.link.name == "log" else 1)
    case.censoring, reference = np.full(4, float(code)), oracle(case)
    expected = [reference.logcdf, partial(log_density, reference), reference.logsf][code + 1](case.y)
    inputs = case.tensors()
    actual = case.log_prob(*inputs)
    # These oracles take one tail from the other, or integrate it roughly.
    is_rough = code and any(name in family.name for name in ("beta_binomial", "skew_normal", "hurdle", "zero"))
    is_known = np.isfinite(expected) & (expected > -16 if is_rough else True)
    assert_allclose(actual.detach()[is_known], expected[is_known], rtol=1e-7 if is_rough else 1e-9, atol=1e-12)
    assert actual.isfinite().all()
    assert all(slope.isfinite().all() for slope in torch.autograd.grad(actual.sum(), inputs))


@pytest.mark.parametrize("alpha", [-300, -4, -0.01, 0, 0.5, 30])
def test_skew_normal_tails_are_accurate_on_the_short_side_and_the_long(alpha):
    z = np.array([-9, -1, -1e-3, 0, 0.02, 2, 9])

    def exact(start, side):
        reach = 1 / (1 + abs(start) * (1 + alpha**2 * (side * alpha < 0)))
        points = sorted({start + side * reach * step for step in (0, 0.1, 1, 4, 16, 64)} | {start + side * 20})
        at_start = mp.npdf(start) * mp.ncdf(alpha * start)
        return mp.log(2 * at_start * mp.quad(lambda t: mp.npdf(t) * mp.ncdf(alpha * t) / at_start, points))

    below, above = skew_normal_tails(np.float64(alpha), z)
    expected = [float(exact(each, -1 if each < 0 else 1)) for each in z]
    assert_allclose(np.where(z < 0, below, above), expected, rtol=1e-8)


def test_the_first_passage_density_is_accurate_at_all_times():
    times, bias = np.array([1e-3, 0.05, 0.39, 0.41, 3, 200]), 0.9

    def exact(t):
        terms = (k * mp.exp(-((k * mp.pi) ** 2) * t / 2) * mp.sin(k * mp.pi * bias) for k in range(1, 700))
        return float(mp.log(mp.pi * mp.fsum(terms)))

    with mp.workdps(250):
        expected = [exact(mp.mpf(each)) for each in times]
    assert_allclose(simple_case("wiener", 0, [1, 0, bias], times).log_prob().detach(), expected, rtol=1e-11)


@pytest.mark.parametrize("drift", [-40, -1, 0, 5e-4, 2e-3, 3])
def test_wiener_draws_follow_the_density_at_each_end(drift):
    case, count = simple_case("wiener", drift, [1.5, 0.2, 0.7], 1), 20_000
    signed = replace(case, family=replace(case.family, is_signed=True))
    draws = signed.distribution().expand((count, 1)).draw(np.random.default_rng(0))[:, 0]
    times = 0.2 + np.append(0, np.geomspace(1e-4, 30, 4000))
    lower, upper = (
        replace(case, y=times, known=np.full(1, end)).log_prob().detach().exp().numpy() for end in (0.0, 1.0)
    )
    places, heights = np.append(-times[::-1], times), np.append(lower[::-1], upper)
    below = integrate.cumulative_trapezoid(heights, places, initial=0)
    assert_allclose(below[-1], 1, rtol=1e-4)
    assert_allclose(case.distribution().mean.item(), np.trapezoid(np.abs(places) * heights, places), rtol=1e-4)
    assert stats.kstest(draws, lambda x: np.interp(x, places, below)).pvalue > 1e-4


@each(DEFAULT_LINK)
def test_gradients_match_finite_differences(family):
    case = make_case(family, 5, censored=family.has_tails)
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
        (simple_case("beta_binomial", 0.0, [1e18], 3, known=9), stats.binom(9, 0.5).logpmf(3)),
        (simple_case("von_mises", 0.0, [1e12], 1e-6), stats.norm(0, 1e-6).logpdf(1e-6)),
        (simple_case("von_mises", 0.0, [1e-12], 2), -np.log(2 * np.pi)),
        (simple_case("hurdle_poisson", -50.0, [0.0], 1), np.log(0.5)),
        (simple_case("hurdle_negbinomial", -50.0, [2.0, 0.0], 1), np.log(0.5)),
        (simple_case("zero_inflated_poisson", 0.0, [60.0], 1), -61),
        (simple_case("hurdle_gamma", -1.0, [1.0, 0.0], 0, link="identity"), np.log(0.5)),
        (simple_case("wiener", 0.0, [1.0, 2.0, 0.5], 1), -np.inf),
    ],
    ids=lambda value: value.family.name if isinstance(value, Case) else "",
)
def test_limiting_cases(case, limit):
    assert_allclose(case.log_prob().item(), limit, rtol=1e-8)


@pytest.mark.parametrize("log_shape", [50, 400, 709.6])
def test_a_negative_binomial_of_huge_shape_is_poisson_in_compiled_code(log_shape):
    """With `shape ~ x` on Poisson counts, only the prior bounds the shape."""
    counts, priors = {"y": [0, 3, 1, 7]}, {"Intercept": "normal(0, 1)", "Intercept_shape": "normal(0, 1000)"}
    model = Regression(["y ~ 1", "shape ~ 1"], counts, "negbinomial", priors=priors)
    density = regression_target(model.program, "compiled", torch.device("cpu")).pilot.density
    values, gradients = density(np.array([[1.0, 40.0], [1.0, log_shape]]), 1)
    assert_allclose(values[1] - values[0], (40**2 - log_shape**2) / 2e6, atol=1e-9)
    assert_allclose(gradients[1], [11 - 4 * np.e - 1, -log_shape / 1e6], atol=1e-9)


def test_a_student_tail_has_its_slope_at_the_centre():
    case = simple_case("student", 1.0, [1.0, 4.0], 1, censoring=1)
    inputs = case.tensors()
    assert_allclose(torch.autograd.grad(case.log_prob(*inputs), inputs)[0], 2 * stats.t(4).pdf(0))


@each([f for f in EVERY_LINK if f.link.name == "identity" and f.mu_range[0] == 0])
@pytest.mark.parametrize("censored", [False, True])
def test_an_invalid_mean_never_gives_a_finite_density_or_a_draw(family, censored):
    case = make_case(family, 60, censored=censored and family.has_tails)
    case.eta = np.resize([-0.3, -4, 1.2] if family.mu_range[1] == 1 else [-0.3, -4], 60)
    # A row at a hurdle does not depend on mu.
    is_at_hurdle = np.isin(case.y, (0, 1) if "zero_one" in family.name else 0) & any(
        each.is_separate for each in family.auxiliary
    )
    assert not (case.log_prob() > -np.inf)[~is_at_hurdle].any()
    assert np.isnan(case.distribution().draw(np.random.default_rng(0))).all()


@each(DEFAULT_LINK)
def test_draws_have_the_stated_mean_and_variance(family):
    distribution, count = make_case(family, 3).distribution(), 40_000
    draws = distribution.expand((count, 3)).draw(np.random.default_rng(1))
    mean = distribution.mean.detach().numpy()
    errors = [np.sin(draws - mean) if family.name == "von_mises" else draws - mean]
    if family.name not in HAVE_NO_VARIANCE:
        errors.append((draws - mean) ** 2 - distribution.variance.detach().numpy())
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
    case = make_case(family, censored=family.has_tails)
    rows = None if case.censoring is None else np.flatnonzero(case.censoring)

    def total(eta, *parameters):
        indices = None if rows is None else torch.tensor(rows, device=eta.device)
        return case.log_prob(eta, *parameters, censored_rows=indices).sum(-1)

    batch = [torch.stack([x, x * 0.97]).detach() for x in case.tensors()]
    one_by_one = [torch.func.grad_and_value(total)(*(x[k] for x in batch)) for k in range(2)]
    traced = torch.vmap(torch.func.grad_and_value(total))
    # Tracing is slow. What it would refuse, a branch on a value, vmap and the meta device refuse too.
    if family.name in ("gaussian", "von_mises", "wiener", "zero_inflated_poisson"):
        traced = make_fx(traced)(*(x.flip(0) for x in batch))
    for actual, expected in zip(traced(*batch), zip(*one_by_one, strict=True), strict=True):
        assert_allclose(actual, torch.stack(expected), rtol=1e-12, atol=1e-14)
    assert_allclose(total(*batch), traced(*batch)[1], rtol=1e-12)
    assert total(*case.tensors("meta")).is_meta
    assert case.distribution(*case.tensors("meta")).mean.is_meta


@each(DEFAULT_LINK)
def test_parameters_without_a_row_dimension_broadcast(family):
    case = make_case(family, censored=family.has_tails)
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
    assert_array_equal([get_family(name).link.name for name in FAMILIES], [f.links[0] for f in FAMILIES.values()])


@each(with_tails(DEFAULT_LINK))
def test_draws_follow_the_tails(family):
    case, count = make_case(family, 3), 4000
    draws = case.distribution().expand((count, 3)).draw(rng := np.random.default_rng(2))
    reference = oracle(case)
    below = reference.cdf(draws) if hasattr(reference, "cdf") else np.exp(reference.logcdf(draws))
    atoms = np.where(family.discrete | (draws == 0), np.exp(log_density(reference, draws)), 0)
    assert stats.kstest((below - rng.random(draws.shape) * atoms).ravel(), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("name", ["inverse.gaussian", "com_poisson", "hurdle_cumulative", "frechet"])
def test_a_family_that_only_brms_has_is_not_mistaken_for_another(name):
    with pytest.raises(InputError, match=f"brms has the family '{name}', but") as caught:
        get_family(name)
    assert "Did you mean" not in str(caught.value)


def test_brms_s_other_spellings_are_taken():
    names = [get_family(each).name for each in ("Gamma", "Beta", "normal", "zi_poisson", "hu_gamma")]
    assert names == ["gamma", "beta", "gaussian", "zero_inflated_poisson", "hurdle_gamma"]
