"""How often SVI's short chains, which judge guides of every kind, pass one that is wrong by a known amount.

    python -m experiments.svi.power_of_chains [--first 0] [--count 32] [--output FILE]

A model's exact guide resamples 60,000 NUTS draws. One global parameter, or all of one term's effects, is then spoilt by
a share of a limit: it is shifted, narrowed, widened, or has its longer tail drawn in, which leaves its bulk alone.
Each spoilt guide is judged by chains of its own. With `--output`, runs add to one file, and the table covers it all.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchbayes as tb
from experiments.random_models import generate
from torchbayes.inference.svi.guide_draws import GuideDraws
from torchbayes.inference.svi.short_chains import judge
from torchbayes.inference.targets import regression_target
from torchbayes.model import Draws
from torchbayes.results.agreement import Limits, limits_for

SHARES = (0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
KINDS = ("shift", "narrow", "widen", "tail")
_DRAWS_PER_CHAIN, _MOST_EFFECTS = 15_000, 200
Spoil = Callable[[np.ndarray], np.ndarray]


def nearly_poisson(seed: int) -> tb.Regression:
    """The data bound `shape` from below only."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.integers(40, 300))
    counts = rng.poisson(rng.gamma(20, np.exp(1.5 + 0.3 * x) / 20))
    return tb.Regression(
        "y ~ x", pd.DataFrame({"x": x, "y": counts}), "negbinomial", priors={"shape": "gamma(2, 0.05)"}
    )


def model_of(number: int) -> tb.Regression:
    """Every eighth is nearly Poisson. The rest are everyday mixed models that the guide was not developed on."""
    if number % 8 == 7:
        return nearly_poisson(number)
    for seed in count(1000 + 13 * number, 12):
        program = (model := generate(seed).build()).program
        if sum(len(program.effect_names(term)) for term in range(len(program.groups))) <= _MOST_EFFECTS:
            break
    return model


def spoiler(exact: np.ndarray, kind: str, share: float, limits: Limits) -> Spoil:
    """A rising map that is off by this share of a limit, for each parameter of `exact`, as (draw, ...)."""
    mean, (low, inner_low, inner_high, high) = (
        exact.mean(axis=0),
        np.quantile(exact, [0.025, 0.25, 0.75, 0.975], axis=0),
    )
    if kind == "shift":
        return lambda draws: draws + share * limits.shift * exact.std(axis=0)
    factor = limits.width ** (share if kind == "widen" else -share)
    if kind != "tail":
        return lambda draws: mean + factor * (draws - mean)
    is_right = high - inner_high > inner_low - low
    start, reach = np.where(is_right, inner_high, inner_low), np.where(is_right, high - inner_high, inner_low - low)
    cut, side = np.minimum(0.999, (1 - factor) * (high - low) / reach), np.where(is_right, 1, -1)
    return lambda draws: draws - side * cut * np.maximum(side * (draws - start), 0)


def error(spoilt: np.ndarray, exact: np.ndarray, limits: Limits) -> float:
    """The largest, as a share of its limit. Drawing a tail in moves the mean too."""
    ours, theirs = (np.diff(np.quantile(each, [0.025, 0.975], axis=0), axis=0) for each in (spoilt, exact))
    shift = np.abs(spoilt.mean(axis=0) - exact.mean(axis=0)) / exact.std(axis=0) / limits.shift
    return float(max(np.max(shift), np.max(np.abs(np.log(ours / theirs))) / np.log(limits.width)))


def resampled(names: tuple[str, ...], pools: list[np.ndarray], rng: np.random.Generator) -> GuideDraws:
    """As a guide offers its draws. The first pool is of the global parameters."""

    def batches(size: int) -> Iterator[Draws]:
        while True:
            chosen = rng.integers(len(pools[0]), size=(1, size))
            yield Draws(names, pools[0][chosen], tuple(pool[chosen] for pool in pools[1:]))

    return GuideDraws(next(batches(4000)), (each.values for each in batches(1000)))


def trials(number: int) -> Iterator[dict]:
    model, rng = model_of(number), np.random.default_rng(number)
    if not model.fit_nuts(seed=number, cores=1, progress=False).diagnostics.ok:
        print(f"{number}: left out, since NUTS is not ok")
        return
    exact = model.fit_nuts(draws=_DRAWS_PER_CHAIN, seed=number, cores=1, progress=False).posterior
    pools = [each.reshape(-1, *each.shape[2:]) for each in (exact.values, *exact.effects)]
    target = regression_target(model.program, "auto", torch.device("cpu"))
    limits = limits_for(model.program)
    # A parameter with a long tail is the hardest to judge, so it is the one whose tail is drawn in.
    low, median, high = np.quantile(pools[0], [0.025, 0.5, 0.975], axis=0)
    most_skewed = int(np.abs(np.log((high - median) / (median - low))).argmax())
    for kind in KINDS:
        for share in SHARES:
            spoilt, term = list(pools), rng.integers(len(pools)) * (kind != "tail" and rng.random() < 0.5)
            column = slice(None) if term else most_skewed if kind == "tail" else rng.integers(len(exact.names))
            own, spoilt[term] = pools[term][:, column], pools[term].copy()
            spoilt[term][:, column] = spoiler(own[:: 1 + 2 * bool(term)], kind, share, limits)(own)
            amount = error(spoilt[0][:, column], own, limits) if kind == "tail" else share
            start, seed = time.process_time(), np.random.SeedSequence(int(rng.integers(2**62)))
            problems = judge(target, resampled(exact.names, spoilt, rng), seed=seed, cores=1)
            yield {
                "model": number,
                "family": model.program.family.name,
                "kind": kind,
                "spoilt": "effects" if term else exact.names[column],
                "error": round(amount, 3),
                "passed": not problems,
                "seconds": round(time.process_time() - start, 3),
            }


def curve(results: pd.DataFrame) -> pd.DataFrame:
    edges = [-1, 0.1, 0.51, 0.9, 1.1, 1.49, 1.9, np.inf]
    labels = ["0", "up to 0.5", "0.5 to 0.9", "0.9 to 1.1", "1.1 to 1.5", "1.5 to 1.9", "more"]
    by_error = results.groupby(pd.cut(results["error"], edges, labels=labels), observed=True)["passed"]
    return by_error.agg(guides="size", passed="sum", share="mean")


def main(trials: Callable[[int], Iterator[dict]] = trials, description: str = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=32, help="models")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    results = pd.read_csv(options.output) if options.output and options.output.exists() else None
    for number in range(options.first, options.first + options.count):
        if found := list(trials(number)):
            results = pd.concat([results, pd.DataFrame(found)], ignore_index=True)
            if options.output:
                results.to_csv(options.output, index=False)
    print(curve(results).to_string(float_format="{:.3f}".format))
    is_wrong = np.where(results["passed"], results["error"] > 1.49, results["error"] <= 0.51)
    print("Wrong verdicts:", results[is_wrong].to_string(index=False) if is_wrong.any() else "none", sep="\n")


if __name__ == "__main__":
    main()
