"""Simulators of further kinds of model. Like `simulator.py`, they share no code with torchbayes.

Each has a `truth`, which gives the predictors and the parameters under their brms names; a `draw` of the responses;
and a `log_likelihood` up to a constant, for each row of a table of parameters.
"""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import stats


def _groups(rng):
    """Few, and unequal."""
    sizes = rng.integers(1, 11, rng.integers(6, 13))
    return pd.DataFrame({"g": np.repeat(np.arange(len(sizes)), sizes), "x": rng.normal(0.5, 1, sizes.sum())})


def _of(draws, name):
    return draws[[name]].to_numpy()


def _line(data, draws, suffix=""):
    return _of(draws, f"Intercept{suffix}") + _of(draws, f"b{suffix}_x") * (data["x"] - data["x"].mean()).to_numpy()


def _effects(data, draws, suffix=""):
    return draws[[f"r_g{suffix}[{level},Intercept]" for level in data["g"]]].to_numpy()


def _named(effects, suffix=""):
    return {f"r_g{suffix}[{level},Intercept]": each for level, each in enumerate(effects)}


def _pairs(rng, correlation, size):
    """Standard normal, as (2, size)."""
    first, other = rng.normal(size=(2, size))
    return np.array([first, correlation * first + np.sqrt(1 - correlation**2) * other])


class Further:
    family, nl, priors = "gaussian", False, None
    reads_fitted = False  # Whether the draws need each row's mean, as `mu[row]`.

    def simulate(self, rng):
        data, truth = self.truth(rng)
        return data.assign(**self.draw(rng, data, pd.DataFrame([truth]))), truth

    def draw(self, rng, data, truth):
        return {"y": rng.normal(self.mean(data, truth), _of(truth, "sigma"))[0]}

    def log_likelihood(self, data, draws):
        return stats.norm.logpdf(data["y"], self.mean(data, draws), _of(draws, "sigma")).sum(axis=1)


class ZeroInflated(Further):
    formula, family = "y ~ x + (1 | g)", "zero_inflated_poisson"
    priors: ClassVar = {
        "Intercept": "normal(1, 0.5)",
        "b": "normal(0, 0.5)",
        "sd": "normal(0, 0.7)",
        "zi": "beta(2, 4)",
    }

    def truth(self, rng):
        data, sd = _groups(rng), abs(rng.normal(0, 0.7))
        truth = {"Intercept": rng.normal(1, 0.5), "b_x": rng.normal(0, 0.5), "zi": rng.beta(2, 4)}
        return data, truth | {"sd_g__Intercept": sd} | _named(rng.normal(0, sd, data["g"].nunique()))

    def mean(self, data, draws):
        return np.exp(_line(data, draws) + _effects(data, draws))

    def draw(self, rng, data, truth):
        return {"y": (rng.poisson(self.mean(data, truth)) * (rng.random(len(data)) > _of(truth, "zi")))[0]}

    def log_likelihood(self, data, draws):
        y, zi = data["y"].to_numpy(), _of(draws, "zi")
        return np.log(zi * (y == 0) + (1 - zi) * stats.poisson.pmf(y, self.mean(data, draws))).sum(axis=1)


class Smooth(Further):
    """The basis is mgcv's. Ours may be a rotation of it, so the curve is compared and not its coefficients."""

    formula, reads_fitted = "y ~ s(x, k = 7)", True
    priors: ClassVar = {
        "Intercept": "normal(1, 2)",
        "b": "normal(0, 2)",
        "sds": "normal(0, 3)",
        "sigma": "lognormal(-1, 0.5)",
    }

    def truth(self, rng):
        basis = pd.read_csv(Path(__file__).with_name("smooth_basis.csv"))
        intercept, sd, wiggles = rng.normal(1, 2), abs(rng.normal(0, 3)), basis.filter(like="wiggle").to_numpy()
        curve = intercept + rng.normal(0, 2) * basis["line"] + wiggles @ rng.normal(0, sd, wiggles.shape[1])
        truth = {"Intercept": intercept, "sds_s(x)_1": sd, "sigma": rng.lognormal(-1, 0.5)}
        return basis[["x"]], truth | {f"mu[{row}]": each for row, each in enumerate(curve)}

    def mean(self, data, draws):
        return draws[[f"mu[{row}]" for row in range(len(data))]].to_numpy()


class Curve(Further):
    formula, nl = ("y ~ top * dose / (half + dose)", "top ~ 1 + (1 | g)", "half ~ 1"), True
    priors: ClassVar = {
        "b_top": "normal(3, 1)",
        "b_half": "lognormal(0, 0.7)",
        "sd": "normal(0, 1)",
        "sigma": "lognormal(-1, 0.5)",
    }

    def truth(self, rng):
        data, sd = _groups(rng), abs(rng.normal())
        data["dose"] = rng.choice([0, 0.25, 0.5, 1, 2, 4, 8], len(data))
        truth = {"b_top_Intercept": rng.normal(3, 1), "b_half_Intercept": rng.lognormal(0, 0.7)}
        truth |= {"sigma": rng.lognormal(-1, 0.5), "sd_g__top_Intercept": sd}
        return data, truth | _named(rng.normal(0, sd, data["g"].nunique()), "__top")

    def mean(self, data, draws):
        dose, top = data["dose"].to_numpy(), _of(draws, "b_top_Intercept") + _effects(data, draws, "__top")
        return top * dose / (_of(draws, "b_half_Intercept") + dose)


class Mixture(Further):
    """The components range from far apart to overlapping."""

    formula, family = "y ~ x", "mixture(gaussian, gaussian)"
    priors: ClassVar = {
        "Intercept": "normal(0, 3)",
        "b": "normal(0, 0.5)",
        "sigma": "lognormal(0, 0.3)",
        "theta": "dirichlet(3)",
    }

    def truth(self, rng):
        truth = {"theta1": rng.beta(3, 3)}
        for k, intercept in enumerate(np.sort(rng.normal(0, 3, 2)), start=1):
            truth |= {f"Intercept_mu{k}": intercept, f"b_mu{k}_x": rng.normal(0, 0.5)}
            truth[f"sigma{k}"] = rng.lognormal(0, 0.3)
        return pd.DataFrame({"x": rng.normal(0.5, 1, rng.integers(20, 61))}), truth

    def components(self, data, draws):
        return [(_line(data, draws, f"_mu{k}"), _of(draws, f"sigma{k}")) for k in (1, 2)]

    def draw(self, rng, data, truth):
        is_first = rng.random(len(data)) < _of(truth, "theta1")
        return {"y": np.where(is_first, *(rng.normal(*each) for each in self.components(data, truth)))[0]}

    def log_likelihood(self, data, draws):
        first, second = (stats.norm.logpdf(data["y"], *each) for each in self.components(data, draws))
        share = _of(draws, "theta1")
        return np.logaddexp(np.log(share) + first, np.log1p(-share) + second).sum(axis=1)


class Multivariate(Further):
    """In two dimensions, LKJ(2) is a Beta(2, 2) stretched over (-1, 1)."""

    formula = "mvbind(y, v) ~ x + (1 | p | g)"
    priors: ClassVar = {
        "Intercept": "normal(1, 2)",
        "b": "normal(0, 1)",
        "sigma": "lognormal(0, 0.5)",
        "sd": "normal(0, 1)",
    }
    priors |= {"cor": "lkj(2)", "rescor": "lkj(2)"}

    def truth(self, rng):
        data, (of_effects, of_residuals) = _groups(rng), 2 * rng.beta(2, 2, 2) - 1
        truth = {"cor_g__y_Intercept__v_Intercept": of_effects, "rescor__y__v": of_residuals}
        for name, standard in zip("yv", _pairs(rng, of_effects, data["g"].nunique()), strict=True):
            truth |= {f"Intercept_{name}": rng.normal(1, 2), f"b_{name}_x": rng.normal()}
            truth |= {f"sigma_{name}": rng.lognormal(0, 0.5), f"sd_g__{name}_Intercept": (sd := abs(rng.normal()))}
            truth |= _named(sd * standard, f"__{name}")
        return data, truth

    def mean(self, data, draws, name):
        return _line(data, draws, f"_{name}") + _effects(data, draws, f"__{name}")

    def draw(self, rng, data, truth):
        noise = zip("yv", _pairs(rng, truth.at[0, "rescor__y__v"], len(data)), strict=True)
        return {name: (self.mean(data, truth, name) + _of(truth, f"sigma_{name}") * z)[0] for name, z in noise}

    def log_likelihood(self, data, draws):
        a, b = ((data[name].to_numpy() - self.mean(data, draws, name)) / _of(draws, f"sigma_{name}") for name in "yv")
        rho = _of(draws, "rescor__y__v")
        volume = _of(draws, "sigma_y") * _of(draws, "sigma_v") * np.sqrt(1 - rho**2)
        return (-np.log(volume) - (a * a - 2 * rho * a * b + b * b) / (2 * (1 - rho**2))).sum(axis=1)


FURTHER = {
    "zero_inflated": ZeroInflated(),
    "smooth": Smooth(),
    "curve": Curve(),
    "mixture": Mixture(),
    "multivariate": Multivariate(),
}
