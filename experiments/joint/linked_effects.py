"""Both methods on generated models that have effects of one factor in several formulas.

    python -m experiments.joint.linked_effects [--first 0] [--count 48] [--seconds 20] [--output FILE]

They have 30 to 200 levels of 10 to 30 rows. Three in four share their correlations, as in (1 | p | g). The true sds may
be zero or small, and the true correlations high, which is where the formulas' effects constrain each other the most.
The figures are those of `experiments.svi.scaled`.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit

import torchbayes as tb
from experiments.svi.scaled import main

KINDS = ("location and scale", "hurdle", "zero-inflated", "two families", "categorical", "curve")
_CURVE_PRIORS = {"b_a_Intercept": "normal(5, 2)", "b_b_Intercept": "normal(0, 1)"}


@dataclass(frozen=True)
class Generated:
    formulas: list[str]
    family: str | dict
    data: pd.DataFrame
    sds: np.ndarray
    options: dict = field(default_factory=dict)

    def build(self) -> tb.Regression:
        return tb.Regression(self.formulas, self.data, self.family, **self.options)

    def __str__(self) -> str:
        return f"{self.formulas} {self.family}, {len(self.data)} rows, sds {self.sds}"


def generate(number: int) -> Generated:
    rng, kind = np.random.default_rng(number), KINDS[number % len(KINDS)]
    num_levels = int(np.exp(rng.uniform(np.log(30), np.log(200))))
    g = np.repeat(np.arange(num_levels), rng.integers(10, 31, num_levels))
    sds, correlation = rng.choice([0.0, 0.1, 0.4, 0.7], 3), rng.choice([0.0, 0.5, 0.9])
    standard = rng.multivariate_normal(np.zeros(3), correlation + (1 - correlation) * np.eye(3), num_levels)
    (first, second, third), x, h = (sds * standard)[g].T, rng.normal(size=len(g)), rng.integers(30, size=len(g))
    bar, has_slope, is_crossed = "| p |" if rng.random() < 0.75 else "|", rng.random() < 0.5, rng.random() < 0.3
    eta = 0.3 * x + first + has_slope * third * x / 2 + is_crossed * rng.normal(0, 0.3, 30)[h]
    main_formula, plain = f"y ~ x + ({'x' if has_slope else 1} {bar} g)" + " + (1 | h)" * is_crossed, f"(1 {bar} g)"

    def made(formulas: list[str], family: str | dict, options: dict | None = None, **columns: np.ndarray) -> Generated:
        return Generated(formulas, family, pd.DataFrame({"g": g, "h": h, "x": x} | columns), sds, options or {})

    is_present = rng.random(len(g)) > expit(second - 1)
    match kind:
        case "location and scale":
            return made([main_formula, f"sigma ~ {plain}"], "gaussian", y=rng.normal(eta, np.exp(second / 2)))
        case "hurdle":
            return made([main_formula, f"hu ~ {plain}"], "hurdle_lognormal", y=is_present * rng.lognormal(eta, 0.7))
        case "zero-inflated":
            counts = is_present * rng.poisson(np.exp(1 + eta))
            return made([main_formula, f"zi ~ {plain}"], "zero_inflated_poisson", y=counts)
        case "two families":
            responses = {"y": rng.binomial(1, expit(eta)), "k": rng.poisson(np.exp(1 + second))}
            return made([main_formula, f"k ~ x + {plain}"], {"y": "bernoulli", "k": "poisson"}, None, **responses)
        case "categorical":
            logits = np.column_stack([0 * x, first + x / 2, second, third]) + rng.gumbel(size=(len(g), 4))
            return made([f"y ~ x + {plain}"], "categorical", y=1 + logits.argmax(axis=1))
    t = rng.uniform(0, 5, len(g))
    y = rng.normal((5 + first) * np.exp(-np.exp(second / 2 - 1) * t), 0.4)
    formulas = ["y ~ a * exp(-exp(b) * t)", f"a + b ~ 1 + {plain}"]
    return made(formulas, "gaussian", {"priors": _CURVE_PRIORS, "nl": True}, t=t, y=y)


if __name__ == "__main__":
    main(generate, __doc__, first=0, count=48, seconds=20)
