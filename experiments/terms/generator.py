"""Models with smooths, processes, areas, options of group terms and shrinkage priors, over some common families.

A model's number is its seed. The kinds of term take turns, and each model may have a second term and a formula for
`sigma`. Effects range from none to strong, and predictors are in various units.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import special

import torchbayes as tb
from experiments.families.generator import Generated, Rng

_LEVELS = 12
_DRAWS = {
    "gaussian": lambda rng, eta: rng.normal(eta, 0.5),
    "student": lambda rng, eta: eta + 0.5 * rng.standard_t(4, len(eta)),
    "lognormal": lambda rng, eta: rng.lognormal(eta, 0.5),
    "bernoulli": lambda rng, eta: rng.binomial(1, special.expit(2 * eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(1 + eta)),
    "negbinomial": lambda rng, eta: rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta))),
    "zero_inflated_poisson": lambda rng, eta: rng.poisson(np.exp(1 + eta)) * (rng.random(len(eta)) > 0.3),
    "cumulative": lambda rng, eta: 1 + np.digitize(rng.logistic(2 * eta), [-1.5, 0, 1]),
}
# Each is a term, and the priors that go with it. {x} is a predictor, and {g} a grouping factor.
KINDS = [
    *((f"s({{x}}{options})", {}) for options in ("", ", bs = 'cr', k = 7", ", bs = 'cc', k = 6", ", by = w, k = 5")),
    ("f + s({x}, by = f, k = 5)", {}),
    ("s({x}, u, k = 12)", {}),
    ("t2({x}, u, k = 4)", {}),
    ("gp({x}, k = 12, c = 1.5)", {}),
    ("gp({x}, k = 10, cov = 'matern32')", {}),
    ("f + gp({x}, by = f, k = 6)", {}),
    ("gp({x}, u, k = 4, iso = FALSE)", {}),
    ("gp({x})", {}),
    ("(1 | gr({g}, cov = A))", {}),
    ("(w | gr({g}, cov = A))", {}),
    ("(1 | gr({g}, by = half_{g}))", {}),
    ("(1 | gr({g}, dist = 'student'))", {}),
    ("(1 | mm({g}, other, weights = cbind(w, v)))", {}),
    *((f"car(W, gr = {{g}}, type = '{kind}')", {}) for kind in ("escar", "icar", "bym2")),
    *((" + ".join(f"p{k}" for k in range(12)), {"b": prior}) for prior in ("horseshoe(1)", "R2D2(0.4, 3)")),
    (" + ".join(f"p{k}" for k in range(110)), {"b": "horseshoe(3, par_ratio = 0.05)"}),
    ("p0 + p1", {"b": "normal(0, 1) T[0, ]"}),
    ("p0 + p1", {"b_p1": "constant(0.3)"}),
]


@dataclass
class WithTerms(Generated):
    priors: dict[str, object] = field(default_factory=dict)
    matrices: dict[str, pd.DataFrame] = field(default_factory=dict)

    def build(self, priors: dict[str, object] | None = None) -> tb.Regression:
        given = self.priors | (priors or {})
        return tb.Regression(self.formulas, self.data, self.family, priors=given, data2=self.matrices)

    def __str__(self) -> str:
        return f"{super().__str__()[:120]} {self.priors or ''}"


def generate(number: int) -> WithTerms:
    rng = np.random.default_rng(number)
    data, matrices = _table(rng, int(rng.integers(100, 300)))
    (first, priors), (second, its_priors) = KINDS[number % len(KINDS)], KINDS[rng.integers(len(KINDS))]
    terms = [first.format(x="x", g="g")]
    # The key b would reach a smooth's unpenalised part too, and brms allows one car() in a formula.
    is_allowed = not (
        its_priors or (priors and second.startswith(("s(", "t2(", "f + s("))) or second[:3] == first[:3] == "car"
    )
    if rng.random() < 0.5 and is_allowed and "other" not in first:
        terms.append(second.format(x="z", g="h").replace(", u,", ", v,"))

    eta = np.zeros(len(data))
    for x, g in [("x", "g"), ("z", "h")][: len(terms)]:
        place, strength = data[x].rank(pct=True).to_numpy(), rng.choice([0, 0.3, 1], p=[0.15, 0.35, 0.5])
        by_level = np.linalg.cholesky(matrices["A"]) @ rng.normal(0, 0.5, _LEVELS)
        text, parts = (
            terms[x == "z"],
            {x: np.sin(rng.uniform(2, 9) * place), g: by_level[data[g]], "p0": data["p0"] / 2},
        )
        eta += strength * sum(
            np.asarray(part)
            for name, part in parts.items()
            if f"({name}" in text or f"= {name}" in text or text.startswith(name)
        )
    family = str(rng.choice(list(_DRAWS)))
    formulas = [f"y ~ {' + '.join(terms)}"]
    formulas += ["sigma ~ s(w, k = 4)"] * (family == "gaussian" and rng.random() < 0.4)
    return WithTerms(family, {}, data.assign(y=_DRAWS[family](rng, eta)), formulas, {}, priors, matrices)


def _table(rng: Rng, size: int) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    columns = {name: rng.choice([0, 2000]) + rng.choice([1, 30]) * rng.beta(1.5, 2, size) for name in "xz"}
    columns |= {name: rng.uniform(0.2, 1, size) for name in "uvw"} | {"f": rng.choice(list("abc"), size)}
    columns |= {name: rng.permutation(size) % _LEVELS for name in ("g", "h", "other")}
    columns |= {f"half_{name}": np.where(columns[name] < _LEVELS / 2, "low", "high") for name in "gh"}
    columns |= {f"p{k}": column for k, column in enumerate(rng.normal(size=(110, size)) + rng.normal(0, 0.5, size))}
    distances = np.abs(np.subtract.outer(range(_LEVELS), range(_LEVELS)))
    matrices = {"A": rng.uniform(0.2, 0.9) ** distances, "W": np.isin(distances, (1, 4)).astype(int)}
    return pd.DataFrame(columns), {name: pd.DataFrame(matrix) for name, matrix in matrices.items()}
