from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import torchbayes as tb


@pytest.fixture(scope="session")
def known_noise():
    """y ~ normal(a + b x + c z, 1) with standard normal priors, where everything has a closed form."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=30), "z": rng.normal(size=30), "s": 1.0})
    data["y"] = 0.5 + 0.25 * data["x"] + rng.normal(size=30)
    matrix, y = np.column_stack([np.ones(30), data["x"], data["z"]]), data["y"].to_numpy()
    covariance = np.linalg.inv(np.eye(3) + matrix.T @ matrix)
    model = tb.Regression("y | se(s) ~ 0 + Intercept + x + z", data, priors={"b": "normal(0, 1)"})

    def log_marginal(columns=(0, 1, 2), rows=slice(None)):
        some = matrix[rows][:, columns]
        return stats.multivariate_normal(cov=np.eye(len(some)) + some @ some.T).logpdf(y[rows])

    return SimpleNamespace(
        data=data,
        model=model,
        fit=model.fit_nuts(seed=1, progress=False),
        svi=model.fit_svi(seed=1, progress=False),
        without_x=model.update(formula="y | se(s) ~ 0 + Intercept + z").fit_nuts(seed=1, progress=False),
        mean=covariance @ matrix.T @ y,
        covariance=covariance,
        log_marginal=log_marginal,
    )


@pytest.fixture(scope="session")
def reading_model():
    data = tb.datasets.simulated_reading().query("length < 7")
    return tb.LognormalRegression("rt ~ c_cond + length + (1 | subject)", data)


@pytest.fixture(scope="session")
def reading_fit(reading_model):
    return reading_model.fit_nuts(seed=1, progress=False)


def normal_mean(y, prior_sd=1.0):
    mean = pyro.sample("mean", dist.Normal(0.0, prior_sd))
    pyro.deterministic("one", 1 + 0 * mean)
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@pytest.fixture(scope="session")
def pyro_fit(known_noise):
    """The intercept-only model of the same data, in Pyro."""
    model = tb.PyroModel(normal_mean, (torch.tensor(known_noise.data["y"].to_numpy()),))
    return model.fit_nuts(draws=400, warmup=100, seed=1, progress=False)
