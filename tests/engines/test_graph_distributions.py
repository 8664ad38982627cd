"""Generated models over Pyro's distributions have the same density natively as in eager torch, in the tails too."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import constraints, transforms

from torchbayes.engines.graph.density import GraphDensity
from torchbayes.model import PyroProgram
from torchbayes.model.pyro_state import isolated_pyro
from torchbayes.model.transforms import transform_to

K = 3
ONES = torch.ones(K)


def vector(a):
    return a[..., None] * torch.linspace(-1, 1, K) + torch.arange(K) / 4


def factor(a, s):
    return (vector(a).tanh()[..., None] * ONES).tril(-1) + torch.diag_embed(s[..., None] * ONES)


def covariance(a, s):
    return factor(a, s) @ factor(a, s).mT + torch.eye(K)


def hidden_markov(a, s):
    emission = dist.Normal(vector(a)[..., None, :], s[..., None, None])
    return dist.DiscreteHMM(vector(s), factor(a, s)[..., None, :, :], emission, duration=7)


def linear_gaussian(a, s):
    state, noise = dist.Normal(vector(a), 1.0).to_event(1), dist.Normal(0 * vector(a), s[..., None]).to_event(1)
    seen = dist.Normal(0 * vector(a)[..., None, :1], 1.0).to_event(1)
    moves = dist.Normal(noise.mean[..., None, :], noise.stddev[..., None, :]).to_event(1)
    return dist.GaussianHMM(state, 0.5 * torch.eye(K), moves, ONES[:, None], seen, duration=4)


# Each from a real array and a positive one.
CONTINUOUS = {
    **{
        kind.__name__: kind
        for kind in (
            dist.Normal,
            dist.Cauchy,
            dist.Laplace,
            dist.LogNormal,
            dist.Logistic,
            dist.Gumbel,
            dist.SoftLaplace,
        )
    },
    **{
        kind.__name__: lambda a, s, kind=kind: kind(a.exp(), s)
        for kind in (dist.Gamma, dist.InverseGamma, dist.Beta, dist.Kumaraswamy, dist.Weibull, dist.FisherSnedecor)
    },
    **{
        kind.__name__: lambda a, s, kind=kind: kind(a.exp() * s)
        for kind in (dist.HalfNormal, dist.HalfCauchy, dist.Exponential, dist.Chi2)
    },
    "StudentT": lambda a, s: dist.StudentT(1 + s, a, s),
    "AsymmetricLaplace": lambda a, s: dist.AsymmetricLaplace(a, s, s.sqrt()),
    "SkewLogistic": lambda a, s: dist.SkewLogistic(a, s, s.sqrt()),
    "Uniform": lambda a, s: dist.Uniform(-9 - a.exp() / 1000, 9 + s / 1000),
    "Pareto": lambda a, s: dist.Pareto(a.sigmoid() / 9, s),
    "AffineBeta": lambda a, s: dist.AffineBeta(a.exp(), s, -1.0, 3.0),
    "VonMises": lambda a, s: dist.VonMises(a, s),
    "Folded": lambda a, s: dist.FoldedDistribution(dist.Normal(a, s)),
    "Transformed": lambda a, s: dist.TransformedDistribution(dist.Normal(a, s), [transforms.SigmoidTransform()]),
    "Mixture": lambda a, s: dist.MixtureSameFamily(
        dist.Categorical(logits=vector(a)), dist.Normal(vector(s), s[..., None])
    ),
    "Dirichlet": lambda a, s: dist.Dirichlet(vector(a).exp() * s[..., None]),
    "MultivariateNormal": lambda a, s: dist.MultivariateNormal(vector(a), covariance(a, s)),
    "by factor": lambda a, s: dist.MultivariateNormal(vector(a), scale_tril=factor(a, s)),
    "by precision": lambda a, s: dist.MultivariateNormal(vector(a), precision_matrix=covariance(a, s)),
    "LowRank": lambda a, s: dist.LowRankMultivariateNormal(vector(a), factor(a, s)[..., :2], 1 + s[..., None] * ONES),
    "MultivariateStudentT": lambda a, s: dist.MultivariateStudentT(2 + s, vector(a), factor(a, s)),
    "LKJCholesky": lambda a, s: dist.LKJCholesky(4, s + a.exp()),
}
OBSERVED_ONLY = {
    "Bernoulli": lambda a, s: dist.Bernoulli(logits=a * s),
    "by probability": lambda a, s: dist.Bernoulli((a * s).sigmoid()),
    "Binomial": lambda a, s: dist.Binomial(9, logits=a * s),
    "BetaBinomial": lambda a, s: dist.BetaBinomial(a.exp(), s, 9),
    "Poisson": lambda a, s: dist.Poisson(a.exp() * s),
    "Geometric": lambda a, s: dist.Geometric(logits=a * s),
    "NegativeBinomial": lambda a, s: dist.NegativeBinomial(s, logits=a),
    "GammaPoisson": lambda a, s: dist.GammaPoisson(a.exp(), s),
    "ZeroInflatedPoisson": lambda a, s: dist.ZeroInflatedPoisson(s, gate=a.sigmoid()),
    "ZeroInflatedNegativeBinomial": lambda a, s: dist.ZeroInflatedNegativeBinomial(s, logits=a, gate_logits=-a),
    "Categorical": lambda a, s: dist.Categorical(logits=vector(a * s)),
    "OneHotCategorical": lambda a, s: dist.OneHotCategorical(vector(a * s).softmax(-1)),
    "Multinomial": lambda a, s: dist.Multinomial(9, logits=vector(a * s)),
    "DirichletMultinomial": lambda a, s: dist.DirichletMultinomial(vector(a).exp() * s[..., None], 9),
    "OrderedLogistic": lambda a, s: dist.OrderedLogistic(a, s[..., None] * torch.arange(K) - 1),
    "ContinuousBernoulli": lambda a, s: dist.ContinuousBernoulli(logits=a * s + 0.5),
    "DiscreteHMM": hidden_markov,
    "GaussianHMM": linear_gaussian,
}
LIKELIHOODS = CONTINUOUS | OBSERVED_ONLY
# Pyro cannot put it in a plate.
CONTINUOUS["LKJ"] = lambda a, s: dist.LKJ(3, s + a.exp())


def model_of(prior, likelihood, rows):
    x = torch.linspace(-1, 1, rows)
    with isolated_pyro():
        y = LIKELIHOODS[likelihood](x / 2, 1 + x.abs()).sample()

    def model():
        a, s = pyro.sample("a", dist.Normal(0.0, 1.0)), pyro.sample("s", dist.HalfNormal(1.0))
        b = pyro.sample("b", CONTINUOUS[prior](a, s)).sum().tanh()
        with pyro.plate("rows", rows):
            pyro.sample("y", LIKELIHOODS[likelihood](a + b * x, s.expand(rows)), obs=y)

    return model


def assert_matches_eager_torch(model):
    program = PyroProgram(model)
    density, rng = GraphDensity(program.log_density, program.size), np.random.default_rng(0)
    points = rng.normal(size=(6, program.size)) * np.array([0.5, 1, 2, 4, 10, 30])[:, None]
    compared = 0
    for number, (point, value, gradient) in enumerate(zip(points, *density(points), strict=True)):
        with isolated_pyro():
            expected, _ = program.log_density(point := torch.tensor(point, requires_grad=True))
            (slope,) = torch.autograd.grad(expected, point)
        if not (expected.isfinite() and slope.isfinite().all()):
            assert not np.isfinite(value) or expected.isfinite()
            continue
        # Far out, terms cancel in both, so each is held to the size of the largest number.
        scale, tolerance = max(1, slope.abs().max(), expected.abs().item()), 1e-9 if number < 4 else 1e-6
        np.testing.assert_allclose([value, *gradient], [expected.item(), *slope], rtol=0, atol=tolerance * scale)
        compared += 1
    assert compared >= 3
    assert program.can_batch


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_each_distribution(name, rows):
    assert_matches_eager_torch(model_of(name if name in CONTINUOUS else "Normal", name, rows))


def test_a_correlation_matrix():
    assert_matches_eager_torch(model_of("LKJ", "Normal", 2))


@settings(max_examples=25)
@given(st.sampled_from(list(CONTINUOUS)), st.sampled_from(list(LIKELIHOODS)), st.sampled_from([1, 11, 530]))
def test_generated_models(prior, likelihood, rows):
    assert_matches_eager_torch(model_of(prior, likelihood, rows))


@pytest.mark.parametrize(
    ("support", "shape"),
    [
        (constraints.ordered_vector, (12,)),
        (constraints.positive_ordered_vector, (3,)),
        (constraints.simplex, (2, 14)),
        (constraints.softplus_positive, (3,)),
        (constraints.less_than(2.0), (3,)),
        (constraints.corr_cholesky, (6, 6)),
    ],
    ids=str,
)
def test_each_support(support, shape):
    def model():
        x = pyro.sample("x", dist.ImproperUniform(support, (), shape))
        pyro.factor("pull", -(x.flatten() - torch.arange(x.numel())).square().sum())

    assert transform_to(support).codomain.event_dim <= len(shape)
    assert_matches_eager_torch(model)
