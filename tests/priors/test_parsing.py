import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchbayes.errors import PriorError
from torchbayes.priors import Prior, parse_prior
from torchbayes.priors.kinds import KINDS


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (" student_t ( 3,0 , 59.30 ) ", "student_t(3, 0, 59.3)"),
        ("normal(-0, 1e-7)", "normal(0, 1e-07)"),
        ("flat()", "flat"),
        ("lkj_corr_cholesky(2)", "lkj(2)"),
        (dist.Normal(0, 0.1), "normal(0, 0.1)"),
        (torch.distributions.Normal(torch.tensor(1 / 3, dtype=torch.float64), 1), f"normal({1 / 3}, 1)"),
        (dist.StudentT(3, 1, 2), "student_t(3, 1, 2)"),
        (dist.Cauchy(1, 2), "cauchy(1, 2)"),
        (dist.Laplace(1, 2), "double_exponential(1, 2)"),
        (dist.Logistic(1, 2), "logistic(1, 2)"),
        (dist.Exponential(2), "exponential(2)"),
        (dist.Gamma(2, 0.1), "gamma(2, 0.1)"),
        (dist.InverseGamma(2, 3), "inv_gamma(2, 3)"),
        (torch.distributions.InverseGamma(2, 3), "inv_gamma(2, 3)"),
        (dist.LogNormal(1, 2), "lognormal(1, 2)"),
        (dist.Uniform(1, 40), "uniform(1, 40)"),
        (dist.Beta(2, 5), "beta(2, 5)"),
        (dist.LKJ(3, 2.0), "lkj(2)"),
        (dist.LKJCholesky(2, 1.5), "lkj(1.5)"),
    ],
)
def test_priors_are_read_and_printed_in_stans_spelling(value, text):
    assert str(parse_prior(value)) == text


def test_half_distributions_are_truncated_at_zero():
    assert parse_prior(dist.HalfNormal(2.0)) == Prior("normal", (0, 2), lower=0)
    assert parse_prior(dist.HalfCauchy(2.0)) == Prior("cauchy", (0, 2), lower=0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("normal(0)", r"normal\(mu, sigma\) takes 2 arguments"),
        ("normal", "takes 2 arguments"),
        ("normal(0, -1)", "sigma must be above 0"),
        ("normal(nan, 1)", "mu must be a finite number"),
        ("uniform(0, inf)", "upper must be a finite number"),
        ("uniform(2, 1)", "lower must be less than upper"),
        ("uniform(-1e308, 1e308)", "too extreme"),
        ("lkj(0)", "eta must be above 0"),
        ("Normal(0, 1)", "Did you mean 'normal'"),
        ("student(3, 0, 1)", "Did you mean 'student_t'"),
        ("normal(0, sd=1)", "are 'mu', 'sigma'"),
        ("normal(0, log(2))", "plain numbers"),
        ("", "Cannot read"),
        (2.5, "Give text such as"),
        (dist.Poisson(2.0), "one of these Pyro distributions"),
        (dist.Normal(torch.zeros(2), 1), "must be one number"),
    ],
)
def test_bad_priors_are_explained(value, message):
    with pytest.raises(PriorError, match=message):
        parse_prior(value)


NUMBERS = st.one_of(st.floats(), st.floats(0, 10), st.integers()).map(str)
CALLS = st.builds(
    lambda name, arguments: f"{name}({','.join(arguments)})",
    st.sampled_from(list(KINDS)),
    st.lists(NUMBERS, max_size=3) | st.lists(st.text(max_size=4), max_size=3),
)


@given(st.text() | CALLS)
@pytest.mark.filterwarnings("error")
def test_any_text_gives_a_prior_that_round_trips_or_our_error(text):
    try:
        prior = parse_prior(text)
    except PriorError:
        return
    assert parse_prior(str(prior)) == prior
