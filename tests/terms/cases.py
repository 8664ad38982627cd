"""One table, and a model with each of the terms that have a covariance of their own."""

import numpy as np
import pandas as pd

import torchbayes as tb
from tests.simulate import dataset

LEVELS = range(8)
_DISTANCES = np.abs(np.subtract.outer(LEVELS, LEVELS))
COVARIANCE = pd.DataFrame(0.6**_DISTANCES * np.outer(*[np.linspace(1, 2, 8)] * 2))
RING = pd.DataFrame(np.isin(_DISTANCES, (1, 7)).astype(int))
RING.iloc[0, 3] = RING.iloc[3, 0] = 1
DATA2 = {"A": COVARIANCE, "W": RING}

TERMS = {
    "smooth": "s(x, k = 6)",
    "by": "f + s(z, by = f, k = 4, bs = 'cr')",
    "tensor": "t2(x, z, k = 3)",
    "process": "gp(z, k = 7)",
    "areas": "car(W, gr = g)",
    "known": "(x | gr(g, cov = A))",
    "members": "(1 | mm(g, g2, weights = cbind(s, n)))",
    "student": "(x | gr(g, dist = 'student'))",
    "by level": "(x | gr(g, by = half))",
}


def table(family="gaussian", rows=120):
    data = dataset(family, rows)
    return data.assign(g2=np.random.default_rng(3).integers(8, size=rows), half=np.where(data["g"] < 4, "low", "high"))


def model(formula, family="gaussian", priors=None, rows=120):
    return tb.Regression(formula, table(family, rows), family, priors=priors, data2=DATA2)
