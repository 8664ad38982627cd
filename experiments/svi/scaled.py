"""SVI beside NUTS on generated models of every family, with 3,000 to 10,000 rows.

    python -m experiments.svi.scaled [--first 74] [--count 74] [--seconds 40] [--output FILE]

They are those of `experiments.families.generator` at 25 times their size, with its links, additions and formulas for
other parameters. Times and errors are as in `speed`. A fit that passes the time limit is given up.
"""

import argparse
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import torchbayes as tb
from experiments.families.generator import generate
from experiments.svi.speed import timed, worst_error
from experiments.time_limit import TooSlow, time_limit

_SCALE = 25


def study(number: int, seconds: float) -> dict:
    generated, fits = generate(number, _SCALE), {}
    found = {"model": number, "svi": np.nan, "nuts": np.nan, "ok": False, "error": np.nan, "refused": False}
    # The first is not timed, and loads the family's compiled code.
    for method in ("svi", "svi", "nuts"):
        try:
            with suppress(TooSlow), time_limit(seconds):
                fits[method], found[method] = timed(getattr(generated.build(), f"fit_{method}"), number)
        except tb.InputError:
            found["refused"] = True
        if "svi" not in fits:
            break
    found["ok"] = "svi" in fits and fits["svi"].diagnostics.ok
    if found["ok"] and "nuts" in fits and fits["nuts"].diagnostics.ok:
        found["error"] = worst_error(fits["svi"], fits["nuts"], with_effects=True)
    print(*(f"{name} {value:.3g}" for name, value in found.items()), generated, sep="  ", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=74)
    parser.add_argument("--count", type=int, default=74)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--output", type=Path, help="runs add to this file, and the figures cover it all")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.TorchbayesWarning)
    results = pd.DataFrame([study(options.first + number, options.seconds) for number in range(options.count)])
    if options.output:
        results.to_csv(options.output, mode="a", header=not options.output.exists(), index=False)
        results = pd.read_csv(options.output)
    fitted = results.dropna(subset="svi")
    print(f"Of {len(results)}: {results['ok'].sum()} ok, {(~fitted['ok']).sum()} not ok,", end=" ")
    print(f"{results['refused'].sum()} refused, and the rest given up. The worst error is {fitted['error'].max():.2f}.")
    print(f"NUTS was given up on {fitted['nuts'].isna().sum()} of those that SVI fitted. Of the others:")
    for low, high, aim in ((0, 1, 0.8), (1, 20, 3), (20, np.inf, 10)):
        ratios = (fitted["nuts"] / fitted["svi"])[fitted["nuts"].between(low, high, inclusive="right")]
        print(
            f"NUTS {low} to {high} s: median {ratios.median():.1f}, {(ratios >= aim).sum()} of {len(ratios)} at {aim}"
        )


if __name__ == "__main__":
    main()
