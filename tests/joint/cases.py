"""One table, and a small model of each kind that ties responses, rows or formulas together."""

from functools import cache

import numpy as np
import pandas as pd
import torch
from pyro import poutine

import torchbayes as tb

QUIET = {"seed": 1, "progress": False}


def _table():
    """Twenty series of up to six rows, in no order, with some times left out."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.repeat(np.arange(20), 6), "t": np.tile([1, 2, 4, 5, 7, 8], 20)})
    count, g = len(data), data["g"].to_numpy()
    x, z, shared = rng.normal(size=(3, count))
    effects, noise = rng.normal(0, 0.7, (2, 20))[:, g], rng.normal(size=(20, 6))
    for step in range(1, 6):
        noise[:, step] += 0.5 * noise[:, step - 1]
    data = data.assign(
        x=x,
        z=z,
        f=rng.choice(["a", "b"], count),
        h=rng.integers(7, size=count),
        y=1 + x + effects[0] + 0.6 * shared + 0.6 * noise.ravel(),
        v=-1 + 0.5 * z + effects[1] + 0.6 * shared + rng.normal(0, 0.6, count),
        u=0.4 * x + shared + rng.normal(size=count),
        k=rng.poisson(np.exp(0.5 + 0.4 * x + 0.5 * effects[0])),
        o=np.digitize(x + rng.logistic(size=count), [-1, 0, 1]) + 1,
        two=np.where(rng.random(count) < 0.4, -2.5, 2.5) + 0.5 * x + rng.normal(0, 0.8, count),
        dose=(dose := rng.choice([0, 0.5, 1, 2, 4, 8], count)),
        effect=(5 + effects[0]) * dose / (1.5 + dose) + rng.normal(0, 0.4, count),
        s=(s := rng.uniform(0.2, 0.6, count)),
        xs=x + s * rng.normal(size=count),
        zs=z + s * rng.normal(size=count),
        xg=rng.normal(size=20)[g],
        sg=rng.uniform(0.2, 0.5, 20)[g],
        xm=np.where(rng.random(count) < 0.2, np.nan, x),
        w=rng.integers(1, 3, count),
        half=rng.random(count) < 0.6,
        c=np.arange(count) % 13,
    )
    data["vm"], data["pm"] = data["v"].where(rng.random(count) < 0.8), np.exp(data["xm"] / 2)
    return data.iloc[rng.permutation(count)[:108]]


DATA = _table()
EMAX = ["effect ~ top * dose^hill / (half_dose^hill + dose^hill)", "top ~ 1 + (1 | g)", "half_dose + hill ~ 1"]
EMAX_PRIORS = {"b_top": "normal(5, 3)", "b_half_dose": "lognormal(0, 1)", "b_hill": "lognormal(0, 0.5)"}
CASES = {
    "rescor": {"formula": "mvbind(y, v) ~ x + z + (1 | p | g)"},
    "rescor, unlike terms": {"formula": ["y ~ x + (x | p | g)", "v ~ z + (1 | p | g) + (1 | h)", "u ~ x"]},
    "rescor, crossed": {
        "formula": ["y | weights(w) ~ x + (x | p | g) + (1 | c)", "v | weights(w) ~ mo(o) + (x | p | g) + (1 | c)"]
    },
    "rescor, nested": {"formula": "mvbind(y, v) ~ x + (1 | p | g / f)"},
    "rescor, no groups": {"formula": ["mvbind(y, v) ~ x + offset(z)", "u ~ 0 + f"]},
    "mediation": {
        "formula": ["v ~ z + (z | p | g)", "u ~ x + (1 | c)", "s ~ v + z + (1 | p | g)"],
        "family": {"v": "gaussian", "u": "gaussian", "s": "lognormal"},
    },
    "student rescor": {"formula": ["mvbind(y, v, u) | weights(w) ~ x", "sigma_v ~ z"], "family": "student"},
    "rescor, missing": {"formula": ["vm | mi() ~ z", "y ~ x + (1 | g)"], "rescor": True},
    "two families": {
        "formula": ["y ~ x + (1 | p | g)", "k ~ x + (1 | p | g)", "o ~ x"],
        "family": {"y": "gaussian", "k": "poisson", "o": "cumulative"},
    },
    "subset": {"formula": ["y | subset(half) ~ scale(x) + (1 | p | g)", "v ~ z + (1 | p | g)"]},
    "curve": {"formula": EMAX, "priors": EMAX_PRIORS, "nl": True},
    "curve of counts": {
        "formula": ["k ~ a + b * tanh(x)", "a ~ 1 + s(z, k = 4)", "b ~ f"],
        "family": "poisson",
        "priors": {"b": "normal(0, 1)"},
        "nl": True,
    },
    "mixture": {"formula": "two ~ x", "family": "mixture(gaussian, gaussian)"},
    "mixture with formulas": {
        "formula": ["two ~ 1", "mu2 ~ x + (1 | h)", "theta2 ~ z", "sigma1 ~ x"],
        "family": "mixture(gaussian, student)",
        "priors": {"Intercept_mu1": "normal(-2, 1)", "Intercept_mu2": "normal(2, 1)", "b": "normal(0, 1)"},
    },
    "ar": {"formula": "y ~ x + ar(t, g, p = 2) + (1 | g)"},
    "arma": {"formula": ["y ~ x + arma(t, g)", "sigma ~ z"], "family": "student"},
    "stationary ar": {"formula": "y ~ x + ar(t, g, cov = TRUE)"},
    "stationary arma": {"formula": "y ~ x + arma(t, g, cov = TRUE)"},
    "cosy": {"formula": ["y ~ x + cosy(gr = g)", "sigma ~ f"]},
    "unstr": {"formula": "y ~ x + unstr(t, g)", "family": "student"},
    "me": {"formula": "y ~ me(xs, s) * f + me(zs, s) + (1 | g)"},
    "me of counts": {"formula": "k ~ me(xs, s) + me(zs, s)", "family": "poisson"},
    "me by level": {"formula": "y ~ x + me(xg, sg, gr = g)"},
    "mi": {"formula": ["y ~ mi(xm) * z", "xm | mi() ~ z"]},
    "mi of counts": {
        "formula": ["k ~ mi(pm)", "pm | mi() ~ z + (1 | h)"],
        "family": {"k": "poisson", "pm": "lognormal"},
    },
    "mi with an error": {"formula": ["y ~ mi(xs)", "xs | mi(s) ~ z"]},
}


def model(name, data=DATA, **changes):
    return tb.Regression(data=data, **CASES[name] | changes)


@cache
def fit(name):
    return model(name).fit_nuts(**QUIET)


def some_values(regression, seed=0):
    """For every site, near enough to zero that nothing overflows."""
    rng, sites = np.random.default_rng(seed), regression.program.sites
    values = {block.name: block.constrain(rng.normal(0, 0.4, block.size))[0] for block in sites}
    values |= {group.standard_site: rng.normal(size=(group.num_levels, len(group.sds))) for group in sites.groups}
    return {name: np.asarray(value) for name, value in values.items()}


def log_likelihood(regression, values):
    """Of the Pyro model's observed sites."""
    given = {name: torch.tensor(value) for name, value in values.items()}
    trace = poutine.trace(poutine.condition(regression.pyro_model, given)).get_trace()
    return float(trace.log_prob_sum(lambda name, site: name not in given))
