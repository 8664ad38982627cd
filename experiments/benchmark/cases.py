"""The benchmark's models and data. Both environments import this, so it needs only NumPy and pandas."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Case:
    file: str
    formula: str
    family: str
    rows: int
    # For simulated data: each group's number of levels, and each predictor's number of distinct values.
    groups: dict
    predictors: dict
    priors: dict = field(default_factory=dict)
    # The quickest of the peer's settings on this case: see `run.py --parts tune`.
    peer: dict = field(default_factory=dict)
    # For simulated data: the true sd of each grouping term, where those are not just the groups with an sd of 0.5.
    sds: dict = field(default_factory=dict)

    @property
    def response(self):
        return self.formula.split()[0]


def _priors(intercept, b, sd, sigma=None):
    priors = {
        "Intercept": f"normal{intercept}",
        "b": f"normal(0, {b})",
        "sd": f"normal(0, {sd})",
        "cor": "lkj(2)",
    }
    return priors | ({"sigma": f"normal(0, {sigma})"} if sigma else {})


_SURVEY_SDS = {"state": 0.3, "eth": 0.5, "age": 0.05, "educ": 0.1, "sex:eth": 0.05, "educ:age": 0.05, "educ:eth": 0.1}
LARGE = {
    f"{family}{suffix}": (family, f"y ~ x + z + ({effects} | g)")
    for suffix, effects in {"": "1", "_slopes": "x"}.items()
    for family in ("gaussian", "bernoulli")
}
CASES = {
    "judging4": Case(
        "judging",
        "Dur_Log ~ Text_Length + Right_Text + (1 | Partic) + (1 | Compar)",
        "gaussian",
        499,
        {"Partic": 26, "Compar": 30},
        {"Text_Length": 60, "Right_Text": 2},
    ),
    "sleepstudy": Case(
        "sleepstudy",
        "Reaction ~ Days + (Days | Subject)",
        "gaussian",
        180,
        {"Subject": 18},
        {"Days": 10},
        peer={"noncentered": False},
    ),
    "relative_clauses": Case(
        "relative_clauses",
        "RT ~ c_cond + (c_cond | subj) + (c_cond | item)",
        "lognormal",
        672,
        {"subj": 42, "item": 16},
        {"c_cond": 2},
        _priors((6, 1.5), 0.1, 1, 1),
    ),
    "eeg": Case(
        "eeg",
        "n400 ~ c_cloze + (c_cloze | subj) + (c_cloze | item)",
        "gaussian",
        2863,
        {"subj": 37, "item": 80},
        {"c_cloze": 40},
        _priors((0, 10), 10, 20, 50),
    ),
    "recall_all": Case(
        "recall_all",
        "correct ~ c_set_size + (c_set_size | subj)",
        "bernoulli",
        12880,
        {"subj": 20},
        {"c_set_size": 4},
        _priors((0, 1.5), 0.1, 1),
    ),
    "verbagg": Case(
        "verbagg",
        "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)",
        "bernoulli",
        7584,
        {"id": 316, "item": 24},
        {"Anger": 26, "Gender": 2, "btype": 3, "situ": 2},
        peer={"noncentered": False},
    ),
    "stroop_all": Case(
        "stroop_all", "RT ~ c_cond + (c_cond | subj)", "lognormal", 210_000, {"subj": 3337}, {"c_cond": 2}
    ),
    "cbpp": Case(
        "cbpp", "incidence | trials(size) ~ factor(period) + (1 | herd)", "binomial", 56, {"herd": 15}, {"period": 4}
    ),
    "epilepsy_poisson": Case(
        "epilepsy",
        "count ~ zAge + zBase * Trt + (1 | patient)",
        "poisson",
        236,
        {"patient": 59},
        {"zAge": 23, "zBase": 39, "Trt": 2},
    ),
    "survey": Case(
        "",
        "y ~ x + " + " + ".join(f"(1 | {term})" for term in _SURVEY_SDS),
        "bernoulli",
        5000,
        {"state": 50, "eth": 4, "age": 6, "educ": 5, "sex": 2},
        {"x": 10**9},
        {"b": "normal(0, 1)", "sd": "normal(0, 1)"},
        sds=_SURVEY_SDS,
    ),
    "pupil": Case("pupil", "p_size ~ c_load", "gaussian", 41, {}, {"c_load": 6}),
    **{
        name: Case(
            "insteval",
            "y ~ service + (1 | s) + (1 | d) + (1 | dept)",
            family,
            73_421,
            {"s": 2972, "d": 1128, "dept": 14},
            {"service": 2},
        )
        for name, family in {"insteval": "gaussian", "insteval_ordinal": "cumulative"}.items()
    },
    **{
        f"{kind}_{size}": Case("", formula, family, rows, {"g": rows // 20}, {"x": 10**9, "z": 10**9})
        for kind, (family, formula) in LARGE.items()
        for size, rows in {"100k": 100_000, "million": 1_000_000}.items()
    },
    **{
        f"zero_inflated{size}": Case(
            "", "y ~ x + z + (1 | g)", "zero_inflated_poisson", rows, {"g": rows // 20}, {"x": 10**9, "z": 10**9}
        )
        for size, rows in {"": 200_000, "_20k": 20_000}.items()
    },
    **{
        f"smooths_{family}{size}": Case(
            "", "y ~ s(x) + s(z) + s(w) + (1 | g)", family, rows, {"g": rows // 100}, dict.fromkeys("xzw", 10**9)
        )
        for family in ("gaussian", "bernoulli")
        for size, rows in {"": 100_000, "_2k": 2000}.items()
    },
    **{
        f"phylogeny{size}": Case("", "y ~ x + (1 | gr(species, cov = A))", "gaussian", rows, {}, {"x": 10**9})
        for size, rows in {"": 2000, "_200": 200}.items()
    },
    "horseshoe": Case("", "y ~ .", "gaussian", 200, {}, {f"x{k}": 10**9 for k in range(1000)}, {"b": "horseshoe(1)"}),
}
HEADLINE = ["judging4", "sleepstudy", "relative_clauses", "eeg", "recall_all", "verbagg", "stroop_all"]
SCALE = [
    *("insteval", "insteval_ordinal", "gaussian_100k", "gaussian_million"),
    *("bernoulli_100k", "bernoulli_slopes_100k", "bernoulli_million"),
]
OTHER_TERMS = ["zero_inflated", "smooths_gaussian", "smooths_bernoulli", "phylogeny", "horseshoe"]
OTHERS = ["cbpp", "epilepsy_poisson", "survey"]


def load(case, folder):
    """The real data from `folder`, or without one, simulated data of the same shape."""
    if not (folder and case.file):
        return _simulate(case)
    data = pd.read_csv(Path(folder) / f"{case.file}.csv").dropna(subset=case.response)
    return data[data[case.response] > 0] if case.family == "lognormal" else data


def matrices(case):
    """For `data2`. Each clade of a random tree splits in two, after a random share of the time that is left."""
    if "cov = A" not in case.formula:
        return {}
    rng, shared, clades = np.random.default_rng(1), np.eye(case.rows), [(0, case.rows, 0.0)]
    for start, end, age in clades:
        if end - start > 1:
            cut = rng.integers(start + 1, end)
            shared[start:cut, cut:end] = shared[cut:end, start:cut] = age
            clades += [(*ends, age + rng.uniform(0, 0.3) * (1 - age)) for ends in ((start, cut), (cut, end))]
    return {"A": pd.DataFrame(shared)}


def _simulate(case):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.integers(count, size=case.rows) for name, count in case.predictors.items()})
    data = (data - data.mean()) / data.std()
    eta = 0.3 * data.sum(axis=1).to_numpy()
    if "s(" in case.formula:
        eta = np.sin(2 * data.to_numpy()).sum(axis=1) / 2
    elif case.formula == "y ~ .":
        return data.assign(y=rng.normal(data.iloc[:, :10] @ np.linspace(0.3, 2, 10)))  # Ten predictors matter.
    for matrix in matrices(case).values():
        data["species"], eta = matrix.index, eta + np.linalg.cholesky(matrix) @ rng.normal(size=case.rows)
    for group, count in case.groups.items():
        data[group] = index = rng.permutation(case.rows) % count
        eta = eta + (not case.sds) * rng.normal(0, 0.5, count)[index]
        for name in case.predictors:
            eta += (f"({name} | {group})" in case.formula) * rng.normal(0, 0.2, count)[index] * data[name].to_numpy()
    for term, sd in case.sds.items():
        cells = data.groupby(term.split(":")).ngroup().to_numpy()
        eta = eta + rng.normal(0, sd, cells.max() + 1)[cells]
    data["size"] = 15 if case.family == "binomial" else 1
    draw = {
        "gaussian": lambda: rng.normal(eta),
        "lognormal": lambda: rng.lognormal(6 + eta / 3, 0.3),
        "cumulative": lambda: 1 + np.digitize(rng.logistic(eta), [-2, -0.7, 0.3, 1.3]),
        "zero_inflated_poisson": lambda: rng.poisson(np.exp(1 + eta)) * (rng.random(case.rows) > 0.3),
        "poisson": lambda: rng.poisson(np.exp(1 + eta)),
    }.get(case.family, lambda: rng.binomial(data["size"], 1 / (1 + np.exp(-eta))))
    return data.assign(**{case.response: draw()})
