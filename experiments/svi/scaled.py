"""SVI beside NUTS on generated models of every family, with 3,000 to 10,000 rows.

    python -m experiments.svi.scaled [--first 74] [--count 74] [--seconds 40] [--output FILE]

They are those of `experiments.families.generator` at 25 times their size, with its links, additions and formulas for
other parameters. Times and errors are as in `speed`. A fit that passes the time limit is given up.
"""

import argparse
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import torchbayes as tb
from experiments.families.generator import generate
from experiments.svi.speed import timed, worst_error
from experiments.time_limit import TooSlow, time_limit

_SCALE = 25


def study(generated: Any, number: int, seconds: float) -> dict:
    fits = {}
    found = {"model": number, "svi": np.nan, "nuts": np.nan, "error": np.nan, "refused": False}
    # The first is not timed, and loads the family's compiled code.
    for method in ("svi", "svi", "nuts"):
        try:
            with suppress(TooSlow), time_limit(seconds):
                fits[method], found[method] = timed(getattr(generated.build(), f"fit_{method}"), number)
        except tb.InputError:
            found["refused"] = True
        if "svi" not in fits:
            break
    found["ok"], found["nuts_ok"] = (each in fits and fits[each].diagnostics.ok for each in ("svi", "nuts"))
    if found["ok"] and found["nuts_ok"]:
        found["error"] = worst_error(fits["svi"], fits["nuts"], with_effects=True)
    print(*(f"{name} {value:.3g}" for name, value in found.items()), generated, sep="  ", flush=True)
    return found


def main(generator: Callable[[int], Any], description: str, *, first: int, count: int, seconds: float) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=first)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--seconds", type=float, default=seconds)
    parser.add_argument("--output", type=Path, help="runs add to this file, and the figures cover it all")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.TorchbayesWarning)
    numbers = range(options.first, options.first + options.count)
    results = pd.DataFrame([study(generator(number), number, options.seconds) for number in numbers])
    if options.output:
        results.to_csv(options.output, mode="a", header=not options.output.exists(), index=False)
        results = pd.read_csv(options.output)
    fitted = results.dropna(subset="svi")
    print(f"Of {len(results)}: {results['ok'].sum()} ok, {(~fitted['ok']).sum()} not ok,", end=" ")
    print(f"{results['refused'].sum()} refused, and the rest given up. The worst error is {fitted['error'].max():.2f}.")
    print(f"Of those that SVI fitted, NUTS was ok on {fitted['nuts_ok'].sum()},", end=" ")
    print(f"and given up on {fitted['nuts'].isna().sum()}. Where it ended:")
    for low, high, aim in ((0, 1, 0.8), (1, 20, 3), (20, np.inf, 10)):
        ratios = (fitted["nuts"] / fitted["svi"])[fitted["nuts"].between(low, high, inclusive="right")]
        print(
            f"NUTS {low} to {high} s: median {ratios.median():.1f}, {(ratios >= aim).sum()} of {len(ratios)} at {aim}"
        )


if __name__ == "__main__":
    main(partial(generate, scale=_SCALE), __doc__, first=74, count=74, seconds=40)
