"""Models of posteriordb, and a large hierarchical one. Each is written once, for Pyro and NumPyro alike.

`m` is one side's library: `sample`, `factor`, `plate`, `dist` and `constraints`; its arrays, `xp`; and `scan`, which
is a Python loop for Pyro. Stan's flat priors are `ImproperUniform`.
"""

import json
import math
from pathlib import Path

import numpy as np


def flat(m, name, support, *shape):
    return m.sample(name, m.dist.ImproperUniform(support, (), shape))


def vector(m, name, distribution, size):
    return m.sample(name, distribution.expand([size]).to_event(1))


def observe(m, distribution, y):
    with m.plate("rows", len(y)):
        m.sample("y", distribution, obs=y)


def kernel(m, x, jitter):
    rho, alpha = m.sample("rho", m.dist.Gamma(25.0, 4.0)), m.sample("alpha", m.dist.HalfNormal(2.0))
    return alpha**2 * m.xp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + jitter * m.xp.eye(len(x))


def eight_schools(m, y, sigma, **_):
    mu, tau = m.sample("mu", m.dist.Normal(0.0, 5.0)), m.sample("tau", m.dist.HalfCauchy(5.0))
    observe(m, m.dist.Normal(mu + tau * vector(m, "z", m.dist.Normal(0.0, 1.0), len(y)), sigma), y)


def arK(m, y, K, **_):
    alpha, beta = m.sample("alpha", m.dist.Normal(0.0, 10.0)), vector(m, "beta", m.dist.Normal(0.0, 10.0), K)
    lags = m.xp.stack([y[K - k - 1 : len(y) - k - 1] for k in range(K)], 1)
    observe(m, m.dist.Normal(alpha + lags @ beta, m.sample("sigma", m.dist.HalfCauchy(2.5))), y[K:])


def arma11(m, y, **_):
    mu = m.sample("mu", m.dist.Normal(0.0, 10.0))
    phi, theta = (m.sample(name, m.dist.Normal(0.0, 2.0)) for name in ("phi", "theta"))
    means = m.scan(lambda mean, last: mu + phi * last + theta * (last - mean), mu + phi * mu, y[:-1])
    observe(m, m.dist.Normal(means, m.sample("sigma", m.dist.HalfCauchy(2.5))), y)


def garch11(m, y, sigma1, **_):
    mu, alpha0 = flat(m, "mu", m.constraints.real), flat(m, "alpha0", m.constraints.positive)
    alpha1 = flat(m, "alpha1", m.constraints.unit_interval)
    beta1 = flat(m, "beta1", m.constraints.interval(0.0, 1 - alpha1))

    def step(sigma, last):
        return m.xp.sqrt(alpha0 + alpha1 * (last - mu) ** 2 + beta1 * sigma**2)

    observe(m, m.dist.Normal(mu, m.scan(step, sigma1 + 0 * mu, y[:-1])), y)


def low_dim_gauss_mix(m, y, **_):
    mu = flat(m, "mu", m.constraints.ordered_vector, 2)
    m.factor("mu_prior", m.dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma, theta = vector(m, "sigma", m.dist.HalfNormal(2.0), 2), m.sample("theta", m.dist.Beta(5.0, 5.0))
    shares = m.dist.Categorical(probs=m.xp.stack([theta, 1 - theta]))
    observe(m, m.dist.MixtureSameFamily(shares, m.dist.Normal(mu, sigma)), y)


def gp_regr(m, x, y, **_):
    covariance = kernel(m, x, m.sample("sigma", m.dist.HalfNormal(1.0)))
    m.sample("y", m.dist.MultivariateNormal(0 * x, covariance), obs=y)


def gp_pois_regr(m, x, k, **_):
    factor = m.xp.linalg.cholesky(kernel(m, x, 1e-10))
    observe(m, m.dist.Poisson(m.xp.exp(factor @ vector(m, "z", m.dist.Normal(0.0, 1.0), len(x)))), k)


def hmm_example(m, y, **_):
    moves = m.xp.log(m.sample("theta", m.dist.Dirichlet(m.xp.ones((2, 2))).to_event(1)))
    mu = flat(m, "mu", m.constraints.positive_ordered_vector, 2)
    m.factor("mu_prior", m.dist.Normal(m.xp.asarray([3.0, 10.0]), 1.0).log_prob(mu).sum())
    emissions = m.dist.Normal(mu, 1.0).log_prob(y[:, None])
    forward = m.scan(lambda last, own: m.logsumexp(last[:, None] + moves, 0) + own, emissions[0], emissions[1:])
    m.factor("y", m.logsumexp(forward[-1], 0))


def blr(m, X, y, **_):
    beta = vector(m, "beta", m.dist.Normal(0.0, 10.0), X.shape[1])
    observe(m, m.dist.Normal(X @ beta, m.sample("sigma", m.dist.HalfNormal(10.0))), y)


def earn_height(m, height, earn, **_):
    beta = flat(m, "beta", m.constraints.real_vector, 2)
    observe(m, m.dist.Normal(beta[0] + beta[1] * height, flat(m, "sigma", m.constraints.positive)), earn)


def kilpisjarvi(m, x, y, pmualpha, psalpha, pmubeta, psbeta, **_):
    alpha = m.sample("alpha", m.dist.Normal(float(pmualpha), float(psalpha)))
    beta = m.sample("beta", m.dist.Normal(float(pmubeta), float(psbeta)))
    observe(m, m.dist.Normal(alpha + beta * x, flat(m, "sigma", m.constraints.positive)), y)


def nes(m, partyid7, real_ideo, race_adj, age_discrete, educ1, gender, income, **_):
    ages = [1.0 * (age_discrete == age) for age in (2, 3, 4)]
    matrix = m.xp.stack([m.xp.ones_like(income), real_ideo, race_adj, *ages, educ1, gender, income], 1)
    beta = flat(m, "beta", m.constraints.real_vector, 9)
    observe(m, m.dist.Normal(matrix @ beta, flat(m, "sigma", m.constraints.positive)), partyid7)


def lotka_volterra(m, y_init, y, **_):
    """Runge-Kutta 4 on the log populations, in half years."""
    theta = flat(m, "theta", m.constraints.independent(m.constraints.positive, 1), 4)
    prior = m.dist.Normal(m.xp.asarray([1.0, 0.05, 1.0, 0.05]), m.xp.asarray([0.5, 0.05, 0.5, 0.05]))
    m.factor("theta_prior", prior.log_prob(theta).sum())
    start = vector(m, "z_init", m.dist.LogNormal(math.log(10), 1.0), 2)
    sigma = vector(m, "sigma", m.dist.LogNormal(-1.0, 1.0), 2)
    growth, meeting, h = m.xp.stack([theta[0], -theta[2]]), m.xp.stack([-theta[1], theta[3]]), 0.5

    def slope(z):
        return growth + meeting * m.xp.flip(m.xp.exp(z), (0,))

    def year(z, _):
        for _ in range(2):
            k1 = slope(z)
            k2 = slope(z + h / 2 * k1)
            k3 = slope(z + h / 2 * k2)
            z = z + h / 6 * (k1 + 2 * (k2 + k3) + slope(z + h * k3))
        return z

    counts = m.xp.concatenate([y_init[None], y])
    observe(m, m.dist.LogNormal(m.scan(year, m.xp.log(start), y), sigma).to_event(1), counts)


def hierarchical(m, X, group, y, num_groups, **_):
    """A logistic regression with an intercept for each group."""
    intercept, sd = m.sample("intercept", m.dist.Normal(0.0, 2.5)), m.sample("sd", m.dist.HalfNormal(1.0))
    beta, z = (
        vector(m, "beta", m.dist.Normal(0.0, 2.5), X.shape[1]),
        vector(m, "z", m.dist.Normal(0.0, 1.0), num_groups),
    )
    observe(m, m.dist.Bernoulli(logits=intercept + X @ beta + (sd * z)[group]), y)


MODELS = {
    each.__name__: each
    for each in (
        *(eight_schools, arK, arma11, garch11, low_dim_gauss_mix, gp_regr, gp_pois_regr, hmm_example, blr),
        *(earn_height, kilpisjarvi, nes, lotka_volterra, hierarchical),
    )
}


def load(name, folder):
    """Lists become arrays of doubles."""
    if name == "hierarchical":
        rng, rows, num_groups = np.random.default_rng(0), 50_000, 500
        x, group = rng.normal(size=(rows, 5)), rng.integers(num_groups, size=rows)
        eta = 0.3 + x @ np.linspace(-0.5, 0.5, 5) + rng.normal(0, 0.5, num_groups)[group]
        return {"X": x, "group": group, "y": 1.0 * (rng.logistic(size=rows) < eta), "num_groups": num_groups}
    data = json.loads((Path(folder) / f"{name}.json").read_text())
    return {key: np.array(each, float) if isinstance(each, list) else each for key, each in data.items()}
