"""SVI on the everyday mixed models of `random_models`: how often it is ok, whether it is then right, and its time.

    python -m experiments.svi.everyday [--first 0] [--count 180] [--output FILE]

The error is the worst over the parameters and effects that `compare_fits` reads, as a share of SVI's limits. It is
measured against the default NUTS run and, where an ok fit then seems to be outside the limits, against 40,000 draws.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import torchbayes as tb
from experiments.random_models import generate
from experiments.svi.speed import timed, worst_error


def study(number: int) -> dict:
    model = generate(number).build()
    (full, of_nuts), (quick, of_svi) = timed(model.fit_nuts, number), timed(model.fit_svi, number)
    error = worst_error(quick, full, with_effects=True)
    if quick.diagnostics.ok and error > 1:
        error = worst_error(quick, model.fit_nuts(draws=10_000, seed=0, cores=1, progress=False), with_effects=True)
    return {"model": number, "ok": quick.diagnostics.ok, "error": error, "nuts": of_nuts, "svi": of_svi}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=180)
    parser.add_argument("--output", type=Path, help="runs add to this file, and the figures cover it all")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    study(0)  # Loads the compiled code.
    results = pd.read_csv(options.output) if options.output and options.output.exists() else None
    for number in range(options.first, options.first + options.count):
        results = pd.concat([results, pd.DataFrame([study(number)])], ignore_index=True)
        if options.output:
            results.to_csv(options.output, index=False)
    passed, ratios = results[results["ok"]], results["nuts"] / results["svi"]
    print(f"Ok on {len(passed)} of {len(results)}. Not ok:", *results["model"][~results["ok"]])
    print("Ok, but outside the limits:", passed[passed["error"] > 1].round(2).to_string(index=False), sep="\n")
    print(f"NUTS over SVI: median {ratios.median():.2f}, and under 0.8 on {(ratios < 0.8).sum()}.")
    print(f"CPU seconds in all: NUTS {results['nuts'].sum():.0f}, SVI {results['svi'].sum():.0f}")


if __name__ == "__main__":
    main()
