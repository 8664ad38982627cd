"""SVI's CPU time beside that of NUTS, each with its defaults and its own checks.

    python -m experiments.svi.speed [NAME ...] [--data FOLDER] [--seeds 3]

The cases are the benchmark's, and large simulated models of other families and terms. Times run from the built model to
the fit, on one core, and are medians over the seeds; a fit by NUTS that takes over two seconds is run once. The error
is the worst over the parameters of a summary, as a share of SVI's limits, and includes the noise of that NUTS run.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import torchbayes as tb
from experiments.benchmark.cases import CASES, HEADLINE, OTHER_TERMS, OTHERS, SCALE, load, matrices

_LONG = 2.0  # Seconds.


def simulated(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.random.Generator]:
    """Crossed groups of unequal sizes, and a linear predictor."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["x", "z"])
    eta = 0.4 * data["x"].to_numpy() - 0.2 * data["z"].to_numpy()
    for name, levels, sd in (("g", rows // 40, 0.6), ("h", 60, 0.3)):
        data[name] = index = rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 4.0)))
        eta = eta + rng.normal(0, sd, levels)[index]
    return data, eta, rng


def large(formula: str | list[str], family: str, rows: int, draw: Callable) -> Callable[[], tb.Regression]:
    def build() -> tb.Regression:
        data, eta, rng = simulated(rows, seed=len(family))
        return tb.Regression(formula, data.assign(y=draw(rng, eta, data), row=data.index), family)

    return build


def curves(count: int = 2000) -> tb.Regression:
    rng, groups = np.random.default_rng(0), np.arange(10 * count) // 10
    height, log_rate, times = rng.normal(5, 0.7, count), rng.normal(-1, 0.3, count), rng.uniform(0, 5, len(groups))
    y = rng.normal(height[groups] * np.exp(-np.exp(log_rate[groups]) * times), 0.4)
    formulas = ["y ~ a * exp(-exp(b) * t)", "a ~ (1 | g)", "b ~ (1 | g)"]
    priors = {"b_a_Intercept": "normal(5, 2)", "b_b_Intercept": "normal(0, 1)"}
    return tb.Regression(formulas, {"y": y, "t": times, "g": groups}, priors=priors, nl=True)


def by_level(rng: np.random.Generator, data: pd.DataFrame, sd: float) -> np.ndarray:
    """More effects of g."""
    return rng.normal(0, sd, len(data))[data["g"]]


_CROSSED = "y ~ x + z + (1 | g) + (1 | h)"
LARGE = {
    "zero_inflated_crossed": large(
        [_CROSSED, "zi ~ x"],
        "zero_inflated_poisson",
        40_000,
        lambda rng, eta, data: rng.poisson(np.exp(1 + eta)) * (rng.random(len(eta)) > expit(data["x"] - 1)),
    ),
    "hurdle_gamma": large(
        _CROSSED,
        "hurdle_gamma",
        30_000,
        lambda rng, eta, _: rng.gamma(3, np.exp(eta) / 3) * (rng.random(len(eta)) > 0.3),
    ),
    "weibull": large(_CROSSED, "weibull", 40_000, lambda rng, eta, _: np.exp(eta) * rng.weibull(1.5, len(eta))),
    "skew_normal": large(
        _CROSSED, "skew_normal", 20_000, lambda rng, eta, _: rng.normal(eta, 0.5) + np.abs(rng.normal(size=len(eta)))
    ),
    "negbinomial_slopes": large(
        "y ~ x + z + (x | g) + (1 | h)",
        "negbinomial",
        100_000,
        lambda rng, eta, data: rng.poisson(
            rng.gamma(4, np.exp(1 + eta + rng.normal(0, 0.2, len(eta))[data["g"]] * data["x"]) / 4)
        ),
    ),
    "sigma_by_group": large(
        [_CROSSED, "sigma ~ z + (1 | g)"],
        "gaussian",
        30_000,
        lambda rng, eta, data: rng.normal(eta, np.exp(rng.normal(0, 0.3, len(eta))[data["g"]])),
    ),
    "smooths": large(
        "y ~ s(x) + s(z) + (1 | g)",
        "bernoulli",
        40_000,
        lambda rng, eta, data: rng.binomial(1, expit(eta + np.sin(2 * data["x"]))),
    ),
    "process": large(
        "y ~ gp(x, k = 20, c = 1.5) + z + (1 | h)",
        "poisson",
        30_000,
        lambda rng, eta, data: rng.poisson(np.exp(np.sin(2 * data["x"]) + rng.normal(0, 0.3, 60)[data["h"]])),
    ),
    "sequential": large(
        _CROSSED, "sratio", 40_000, lambda rng, eta, _: 1 + np.digitize(rng.logistic(eta), [-1.5, 0, 1, 2])
    ),
    "student": large(_CROSSED, "student", 25_000, lambda rng, eta, _: eta + rng.standard_t(5, len(eta))),
    "beta_with_phi": large(
        [_CROSSED, "phi ~ x"],
        "beta",
        20_000,
        lambda rng, eta, data: rng.beta(*(np.exp(3 + 0.2 * data["x"].to_numpy()) * expit([eta, -eta]))),
    ),
    "categorical": large(
        "y ~ x + z + (1 | h)",
        "categorical",
        30_000,
        lambda rng, eta, _: 1 + (np.outer(eta, [0, 1, -0.5]) + rng.gumbel(size=(len(eta), 3))).argmax(axis=1),
    ),
    "hurdle_poisson": large(
        [_CROSSED, "hu ~ z + (1 | h)"],
        "hurdle_poisson",
        50_000,
        lambda rng, eta, data: (
            rng.poisson(np.exp(2 + eta)) * (rng.random(len(eta)) > expit(data["z"] + rng.normal(0, 0.4, 60)[data["h"]]))
        ),
    ),
    "exgaussian": large(
        _CROSSED, "exgaussian", 20_000, lambda rng, eta, _: rng.normal(eta, 0.5) + rng.exponential(1, len(eta))
    ),
    "quantile": large(_CROSSED, "asym_laplace", 20_000, lambda rng, eta, _: rng.laplace(eta)),
    "gamma_smooth": large(
        "y ~ s(x) + z + (z | h)",
        "gamma",
        60_000,
        lambda rng, eta, data: rng.gamma(4, np.exp(eta + np.cos(data["x"])) / 4),
    ),
    "curves": curves,
    "categorical_by_group": large(
        "y ~ x + (1 | g)",
        "categorical",
        20_000,
        lambda rng, eta, data: (
            1 + (np.c_[0 * eta - 1, eta, by_level(rng, data, 1) - eta] + rng.gumbel(size=(len(eta), 3))).argmax(axis=1)
        ),
    ),
    "effect_for_each_row": large(
        "y ~ x + z + (1 | row) + (1 | h)", "poisson", 10_000, lambda rng, eta, _: rng.poisson(np.exp(1 + eta))
    ),
    "zero_inflated_by_group": large(
        [_CROSSED, "zi ~ x + (1 | g)"],
        "zero_inflated_negbinomial",
        30_000,
        lambda rng, eta, data: (
            rng.poisson(rng.gamma(5, np.exp(1.5 + eta) / 5)) * (rng.logistic(by_level(rng, data, 0.6) - 1) < 0)
        ),
    ),
    "ordinal_with_disc": large(
        [_CROSSED, "disc ~ 0 + z + (1 | h)"],
        "cumulative",
        20_000,
        lambda rng, eta, data: 1 + np.digitize(rng.logistic(eta, np.exp(0.2 * data["z"])), [-1.5, 0, 1, 2]),
    ),
    "shifted_with_sigma": large(
        ["y ~ x + (x | p | g) + (1 | h)", "sigma ~ (1 | p | g)"],
        "shifted_lognormal",
        20_000,
        lambda rng, eta, data: 200 + rng.lognormal(5.5 + 0.3 * eta, np.exp(by_level(rng, data, 0.2) - 1)),
    ),
    "two_outcomes": large(
        ["y ~ x + (1 | p | g) + (1 | h)", "z ~ x + (1 | p | g)"],
        "student",
        16_000,
        lambda rng, eta, _: eta + rng.standard_t(4, len(eta)),
    ),
}


def timed(fit: Callable[..., tb.Fit], seed: int) -> tuple[tb.Fit, float]:
    start = time.process_time()
    return fit(seed=seed, cores=1, progress=False), time.process_time() - start


def worst_error(quick: tb.Fit, reference: tb.Fit, *, with_effects: bool = False) -> float:
    """As a share of SVI's limits."""
    comparison = tb.compare_fits(quick, reference)
    table = pd.concat([comparison.table, comparison.effects]) if with_effects else comparison.table
    shift, width = table["mean_shift"].abs().max(), np.log(table["width_ratio"]).abs().max()
    return max(shift / comparison.limits.shift, width / np.log(comparison.limits.width))


def race(name: str, model: tb.Regression, seeds: int) -> None:
    timed(model.fit_svi, 0)  # Loads the family's compiled code.
    of_nuts, of_svi, num_ok = [], [], 0
    for seed in range(1, seeds + 1):
        if not of_nuts or of_nuts[0] < _LONG:
            full, seconds = timed(model.fit_nuts, seed)
            of_nuts.append(seconds)
        quick, seconds = timed(model.fit_svi, seed)
        of_svi, num_ok = [*of_svi, seconds], num_ok + quick.diagnostics.ok
    error = worst_error(quick, full)
    nuts, svi = np.median(of_nuts), np.median(of_svi)
    times = f"NUTS {nuts:6.3f} s  SVI {svi:6.3f} s  ratio {nuts / svi:5.2f}"
    print(f"{name:22} {times}  ok {num_ok}/{seeds}  error {error:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["pupil", *HEADLINE, *OTHERS, *SCALE, *OTHER_TERMS, *LARGE])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    for name in options.names:
        if case := CASES.get(name):
            model = tb.Regression(
                case.formula, load(case, options.data), case.family, priors=case.priors, data2=matrices(case)
            )
        else:
            model = LARGE[name]()
        race(name, model, options.seeds)


if __name__ == "__main__":
    main()
