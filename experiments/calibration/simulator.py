"""Draws parameters from a prior and data from them, in plain NumPy. It shares no code with torchbayes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Design:
    formula: str
    family: str
    priors: dict


_LINEAR = {"Intercept": "normal(1, 2)", "b": "normal(0, 1)", "sigma": "lognormal(0, 0.5)"}
_LOGISTIC = {"Intercept": "normal(0, 1)", "b": "normal(0, 1)"}
DESIGNS = {
    "linear": Design("y ~ x + z", "gaussian", _LINEAR),
    "lognormal": Design("y ~ x + z", "lognormal", _LINEAR),
    "logistic": Design("y ~ x + z", "bernoulli", _LOGISTIC),
    "correlated_slopes": Design("y ~ x + z + (x | g)", "gaussian", _LINEAR | {"sd": "normal(0, 1)", "cor": "lkj(2)"}),
    "crossed_logistic": Design("y ~ x + z + (1 | g) + (1 | h)", "bernoulli", _LOGISTIC | {"sd": "normal(0, 1)"}),
}


def simulate(name, rng):
    """A data set, and the true parameters under their brms names."""
    design = DESIGNS[name]
    if "|" in design.formula:
        # Few groups, and very unequal: from one row each up to twenty.
        sizes = rng.integers(1, 21, rng.integers(5, 16))
        data = pd.DataFrame({"g": np.repeat(np.arange(len(sizes)), sizes)})
        data["h"] = rng.permutation(len(data)) % min(rng.integers(4, 11), len(data))
    else:
        data = pd.DataFrame(index=range(rng.integers(8, 80)))
    data["x"] = rng.normal(0.5, 1, len(data))
    data["z"] = 0.6 * data["x"] + rng.normal(0, 0.8, len(data))

    is_binary = design.family == "bernoulli"
    truth = {
        "Intercept": rng.normal(0, 1) if is_binary else rng.normal(1, 2),
        "b_x": rng.normal(),
        "b_z": rng.normal(),
    }
    truth["b_Intercept"] = truth["Intercept"] - truth["b_x"] * data["x"].mean() - truth["b_z"] * data["z"].mean()
    if not is_binary:
        truth["sigma"] = np.exp(rng.normal(0, 0.5))
    if name == "correlated_slopes":
        # In two dimensions, LKJ(2) is a Beta(2, 2) stretched over (-1, 1).
        first, second, correlation = abs(rng.normal()), abs(rng.normal()), 2 * rng.beta(2, 2) - 1
        truth |= {"sd_g__Intercept": first, "sd_g__x": second, "cor_g__Intercept__x": correlation}
        for level, (a, b) in enumerate(rng.normal(size=(data["g"].nunique(), 2))):
            truth[f"r_g[{level},Intercept]"] = first * a
            truth[f"r_g[{level},x]"] = second * (correlation * a + np.sqrt(1 - correlation**2) * b)
    if name == "crossed_logistic":
        for group in "gh":
            sd = truth[f"sd_{group}__Intercept"] = abs(rng.normal())
            truth |= {f"r_{group}[{level},Intercept]": rng.normal(0, sd) for level in range(data[group].nunique())}

    eta = _linear_predictor(data, pd.DataFrame([truth]))[0]
    if is_binary:
        return data.assign(y=(rng.logistic(size=len(eta)) < eta).astype(int)), truth
    y = rng.normal(eta, truth["sigma"])
    return data.assign(y=np.exp(y) if design.family == "lognormal" else y), truth


def log_likelihood(name, data, draws):
    """Of the whole data set, for each row of `draws`, up to a constant."""
    eta, y, family = _linear_predictor(data, draws), data["y"].to_numpy(), DESIGNS[name].family
    if family == "bernoulli":
        return (y * eta - np.logaddexp(0, eta)).sum(axis=1)
    sigma = draws[["sigma"]].to_numpy()
    return (-np.log(sigma) - 0.5 * (((np.log(y) if family == "lognormal" else y) - eta) / sigma) ** 2).sum(axis=1)


def _linear_predictor(data, draws):
    eta = draws[["b_Intercept"]].to_numpy() + draws[["b_x", "b_z"]].to_numpy() @ data[["x", "z"]].to_numpy().T
    for group, coefficient in [("g", "Intercept"), ("g", "x"), ("h", "Intercept")]:
        if f"sd_{group}__{coefficient}" in draws:
            effects = draws[[f"r_{group}[{level},{coefficient}]" for level in data[group]]].to_numpy()
            eta = eta + effects * (data["x"].to_numpy() if coefficient == "x" else 1)
    return eta
