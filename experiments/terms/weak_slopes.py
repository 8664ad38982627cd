"""Both methods on generated models that have more slopes by group than the data can support.

    python -m experiments.terms.weak_slopes [--first 0] [--count 60] [--seconds 20] [--output FILE]

They have 20 to 400 subjects of 10 to 40 rows, with one to three slopes, of which most vary little or not at all. Some
have crossed items, and some a dispersion for each subject. The figures are those of `experiments.svi.scaled`.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

from experiments.joint.linked_effects import Generated
from experiments.svi.scaled import main

# Each family's dispersion, if it has one, and its response, given the linear predictor and a factor on the spread.
FAMILIES = {
    "gaussian": ("sigma", lambda rng, eta, spread: rng.normal(eta, spread)),
    "bernoulli": (None, lambda rng, eta, _: rng.binomial(1, expit(2 * eta))),
    "poisson": (None, lambda rng, eta, _: rng.poisson(np.exp(0.5 + eta))),
    "lognormal": ("sigma", lambda rng, eta, spread: rng.lognormal(6 + eta / 3, spread / 3)),
    "cumulative": (None, lambda rng, eta, _: 1 + np.digitize(rng.logistic(2 * eta), [-1, 0, 1.5])),
    "gamma": ("shape", lambda rng, eta, spread: rng.gamma(3 / spread**2, np.exp(eta) * spread**2 / 3)),
}


def generate(number: int) -> Generated:
    rng, family = np.random.default_rng(number), list(FAMILIES)[number % len(FAMILIES)]
    (dispersion, draw), num_levels = FAMILIES[family], int(np.exp(rng.uniform(np.log(20), np.log(400))))
    per_level, slopes = rng.integers(10, 41), ["a", "b", "x"][: rng.integers(1, 4)]
    g, h = np.divmod(np.arange(num_levels * per_level), per_level)
    coded = {"a": rng.choice([-1.0, 1.0], len(g)), "b": rng.choice([0.0, 1.0], len(g)), "x": rng.normal(size=len(g))}
    columns = np.column_stack([np.ones(len(g)), *(coded[name] for name in slopes)])
    sds, correlation = np.array([0.5, *rng.choice([0.0, 0.0, 0.1, 0.3], len(slopes))]), rng.choice([0.0, 0.4, 0.8])
    standard = rng.multivariate_normal(np.zeros(5), correlation + (1 - correlation) * np.eye(5), num_levels)
    is_crossed, has_dispersion = rng.random() < 0.4, dispersion and rng.random() < 0.5
    eta = ((0.2 + sds * standard[g, : len(sds)]) * columns).sum(axis=1) + is_crossed * rng.normal(0, 0.3, per_level)[h]
    spread = np.exp(0.25 * standard[g, -1]) if has_dispersion else 1.0
    terms = " + ".join(slopes)
    formulas = [f"y ~ {terms} + ({terms} | {'p | ' * bool(has_dispersion)}g)" + " + (a | h)" * is_crossed]
    formulas += [f"{dispersion} ~ (1 | p | g)"] * bool(has_dispersion)
    return Generated(formulas, family, pd.DataFrame({"g": g, "h": h, "y": draw(rng, eta, spread)} | coded), sds)


if __name__ == "__main__":
    main(generate, __doc__, first=0, count=60, seconds=20)
