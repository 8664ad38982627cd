"""How often the default settings cope with an everyday mixed model.

    python -m experiments.random_models [--method nuts] [--first 0] [--count 180] [--only NUMBER ...]

A model's number is its seed, and the twelve families take turns. Every third dozen has two rows a group. The rest is
drawn at random: the number and size of the groups, slopes, a second factor that is crossed or nested, group sds from
near zero to large, and default or weakly informative priors. The data come from the model that is fitted.

ESS is the smallest bulk ESS of the global parameters. CPU seconds leave out a first fit that loads the sampler, but
include compiling a family's likelihood where the cache lacks it.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import torchbayes as tb

Rng = np.random.Generator


@dataclass(frozen=True)
class Response:
    """How a family's data arise. The linear predictor is `intercept` + `unit` × (terms of about unit size)."""

    intercept: tuple[float, float]
    unit: float
    draw: Callable[[Rng, np.ndarray, pd.DataFrame], np.ndarray]
    # Weakly informative, for the family's own parameters.
    priors: dict[str, str]
    left_side: str = "y"


def log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _exgaussian(rng: Rng, eta: np.ndarray, _: pd.DataFrame) -> np.ndarray:
    beta = rng.uniform(0.5, 2)
    return rng.normal(eta - beta, rng.uniform(0.4, 1)) + rng.exponential(beta, len(eta))


def _gamma(rng: Rng, eta: np.ndarray, _: pd.DataFrame) -> np.ndarray:
    shape = log_uniform(rng, 1, 15)
    return rng.gamma(shape, np.exp(eta) / shape)


def _beta(rng: Rng, eta: np.ndarray, _: pd.DataFrame) -> np.ndarray:
    phi = log_uniform(rng, 5, 50)
    # Users, too, must pull a proportion that rounds to 0 or 1 inside.
    return rng.beta(phi * expit(eta), phi * expit(-eta)).clip(1e-6, 1 - 1e-6)


def _negbinomial(rng: Rng, eta: np.ndarray, _: pd.DataFrame) -> np.ndarray:
    shape = log_uniform(rng, 0.7, 10)
    return rng.poisson(rng.gamma(shape, np.exp(eta) / shape))


def _cumulative(rng: Rng, eta: np.ndarray, _: pd.DataFrame) -> np.ndarray:
    categories = np.searchsorted(np.linspace(-1.8, 1.8, rng.integers(2, 7)), eta + rng.logistic(size=len(eta)))
    return 1 + np.unique(categories, return_inverse=True)[1]


_SIGMA, _LOG_SIGMA = {"sigma": "normal(0, 2)"}, {"sigma": "normal(0, 1)"}
RESPONSES = {
    "gaussian": Response((-5, 20), 1, lambda rng, eta, _: rng.normal(eta, rng.uniform(0.5, 1.5)), _SIGMA),
    "student": Response((-5, 20), 1, lambda rng, eta, _: eta + rng.standard_t(rng.uniform(3, 10), len(eta)), _SIGMA),
    "exgaussian": Response((8, 15), 1, _exgaussian, _SIGMA | {"beta": "normal(0, 3)"}),
    "lognormal": Response((0, 6.5), 0.3, lambda rng, eta, _: rng.lognormal(eta, rng.uniform(0.2, 0.6)), _LOG_SIGMA),
    "shifted_lognormal": Response(
        (-1.2, -0.3), 0.3, lambda rng, eta, _: 0.25 + rng.lognormal(eta, rng.uniform(0.3, 0.6)), _LOG_SIGMA
    ),
    "gamma": Response((0, 4), 0.5, _gamma, {"shape": "gamma(2, 0.2)"}),
    "beta": Response((-1, 1), 0.6, _beta, {"phi": "gamma(2, 0.05)"}),
    "bernoulli": Response((-1.5, 1.5), 1, lambda rng, eta, _: rng.binomial(1, expit(eta)), {}),
    "binomial": Response(
        (-1.5, 1.5), 1, lambda rng, eta, data: rng.binomial(data["n"], expit(eta)), {}, "y | trials(n)"
    ),
    "poisson": Response((0, 3), 0.5, lambda rng, eta, _: rng.poisson(np.exp(eta)), {}),
    "negbinomial": Response((0.5, 3), 0.5, _negbinomial, {"shape": "gamma(2, 0.3)"}),
    "cumulative": Response((-0.5, 0.5), 1, _cumulative, {}),
}


@dataclass(frozen=True)
class RandomModel:
    formula: str
    data: pd.DataFrame
    family: str
    priors: dict[str, str] | None
    description: str

    def build(self) -> tb.Regression:
        return tb.Regression(self.formula, self.data, family=self.family, priors=self.priors)


def generate(number: int) -> RandomModel:
    rng = np.random.default_rng(number)
    family = list(RESPONSES)[number % len(RESPONSES)]
    response = RESPONSES[family]
    data, layout = _rows(rng, in_pairs=number // len(RESPONSES) % 3 == 1)
    terms, sds, effects = _group_terms(rng, data)
    fixed = [name for name in ("x", "treated", "z") if name == "x" or rng.random() < 0.5]
    intercept = rng.uniform(*response.intercept)
    eta = intercept + response.unit * (data[fixed].to_numpy() @ rng.normal(0, 0.5, len(fixed)) + effects)
    data["y"] = response.draw(rng, eta, data)
    formula = f"{response.left_side} ~ {' + '.join(fixed + terms)}"
    priors = _weak_priors(response, intercept, formula) if rng.random() < 0.5 else None
    listed = " ".join(f"{response.unit * sd:.2g}" for sd in sds)
    description = f"{family}, {' + '.join(terms)}, {layout}, sds {listed}, {'weak' if priors else 'default'} priors"
    return RandomModel(formula, data, family, priors, description)


def _rows(rng: Rng, *, in_pairs: bool) -> tuple[pd.DataFrame, str]:
    """The predictors and the main factor, `g`; and its layout in words."""
    size = 2 if in_pairs else int(rng.choice([3, 4, 6, 10, 20, 40]))
    num_groups = round(log_uniform(rng, max(4, 40 / size), min(300, 2000 / size)))
    is_balanced = in_pairs or rng.random() < 0.5
    sizes = np.full(num_groups, size) if is_balanced else 1 + rng.negative_binomial(4, 4 / (size + 3), num_groups)
    g = np.repeat(np.arange(num_groups), sizes)
    data = pd.DataFrame(
        {
            "g": g,
            "x": rng.normal(size=len(g)),
            "treated": np.arange(len(g)) % 2,
            "z": rng.normal(size=num_groups)[g],
            "n": rng.integers(1, 21, len(g)),
        }
    )
    return data, f"{num_groups} groups of {'' if is_balanced else 'about '}{size}"


def _group_terms(rng: Rng, data: pd.DataFrame) -> tuple[list[str], list[float], np.ndarray]:
    """The terms, their sds, and the sum of their effects on each row. Adds any second factor, `h`, to `data`."""

    def effects(factor: str, sd: float) -> np.ndarray:
        return rng.normal(0, sd, data[factor].max() + 1)[data[factor]]

    def any_sd() -> float:
        return log_uniform(rng, 0.01, 0.2) if rng.random() < 0.25 else log_uniform(rng, 0.2, 2.5)

    sds = [any_sd()]
    total = effects("g", sds[0])
    terms = [str(rng.choice(["(1 | g)", "(x | g)", "(x || g)"], p=[0.6, 0.3, 0.1]))]
    if "x" in terms[0]:
        sds.append(any_sd() / 2)
        correlation = rng.uniform(-0.7, 0.7) if terms[0] == "(x | g)" else 0
        slopes = correlation * total / sds[0] + np.sqrt(1 - correlation**2) * effects("g", 1)
        total = total + sds[1] * slopes * data["x"].to_numpy()

    second, num_groups = rng.choice(["none", "crossed", "nested"], p=[0.5, 0.3, 0.2]), data["g"].nunique()
    if second == "crossed":
        data["h"] = rng.integers(round(log_uniform(rng, 4, min(40, len(data) / 4))), size=len(data))
        terms.append("(1 | h)")
    elif second == "nested" and num_groups >= 8:
        data["h"] = data["g"] % round(log_uniform(rng, 3, num_groups / 2))
        terms = ["(1 | h)", terms[0].replace(" g)", " h:g)")]
    if "h" in data:
        sd = any_sd()
        sds.insert(0 if second == "nested" else len(sds), sd)
        total = total + effects("h", sd)
    return terms, sds, total


def _weak_priors(response: Response, intercept: float, formula: str) -> dict[str, str]:
    priors = {
        "Intercept": f"normal({round(intercept)}, {max(2, 5 * response.unit):g})",
        "b": f"normal(0, {2 * response.unit:g})",
        "sd": f"normal(0, {2 * response.unit:g})",
    }
    return priors | response.priors | ({"cor": "lkj(2)"} if "(x | " in formula else {})


def fit(model: tb.Regression, method: str, seed: int) -> tb.Fit:
    if method == "nuts":
        return model.fit_nuts(seed=seed, cores=1, progress=False)
    return model.fit_svi(seed=seed, progress=False)


def run(number: int, method: str) -> tuple[bool, float]:
    """Prints the model's line. Gives whether it is ok, and its CPU seconds."""
    generated, start = generate(number), time.process_time()
    try:
        result = fit(generated.build(), method, seed=number)
        problems = result.diagnostics.problems
    except Exception as error:  # One model that breaks must not hide the rest.
        result, problems = None, [f"{type(error).__name__}: {error}"]
    seconds = time.process_time() - start
    figures = f"{seconds:6.1f} CPU s"
    if result is not None and method == "nuts":
        ess = result.summary()["ess_bulk"].min()
        figures += f"  ESS {ess:5.0f}  gradients per effective draw {result.sample_stats['n_steps'].sum() / ess:5.0f}"
    verdict = "FAIL" if problems else "ok"
    print(f"{number:3} {generated.description:96} {verdict:4} {figures}", *problems[:1], flush=True)
    return not problems, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=["nuts", "svi"], default="nuts")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=180)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    fit(tb.Regression("rt ~ 1 + (1 | subject)", tb.datasets.simulated_reading()), options.method, seed=0)
    numbers = options.only or range(options.first, options.first + options.count)
    results = {number: run(number, options.method) for number in numbers}
    failed = [number for number, (is_ok, _) in results.items() if not is_ok]
    total = sum(seconds for _, seconds in results.values())
    print(f"{options.method}: {len(results) - len(failed)} of {len(results)} ok, in {total:.0f} CPU s.", end=" ")
    print("Not ok:", *failed or ["none"])


if __name__ == "__main__":
    main()
