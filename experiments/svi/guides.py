"""Accuracy against time, for each guide and for short NUTS runs.

    python -m experiments.svi.guides [--data FOLDER]

The error is the worst over the global parameters, against 40,000 NUTS draws, as a share of the limits by which SVI
judges itself: 1 is on the limit. The cases are the benchmark's, simulated unless their folder is given.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd
import seaborn as sns
from pyro.infer.autoguide import AutoNormal

import torchbayes as tb
from experiments.benchmark.cases import CASES, load
from experiments.svi.speed import worst_error

METHODS = {
    "auto": lambda model: model.fit_svi(seed=1, progress=False),
    "fullrank": lambda model: model.fit_svi(guide="fullrank", seed=1, progress=False),
    "meanfield": lambda model: model.fit_svi(guide="meanfield", seed=1, progress=False),
    "AutoNormal": lambda model: model.fit_svi(guide=AutoNormal, seed=1, progress=False),
    "NUTS, 4 x 1000": lambda model: model.fit_nuts(seed=1, progress=False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["pupil", "sleepstudy", "judging4", "recall_all", "cbpp"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "output")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    rows = []
    for name in options.cases:
        case = CASES[name]
        model = tb.Regression(case.formula, load(case, options.data), family=case.family, priors=case.priors)
        reference = model.fit_nuts(draws=10_000, seed=0, progress=False)
        model.fit_svi(max_steps=1, progress=False)  # The first SVI fit of a process imports parts of torch.
        for label, method in METHODS.items():
            fit = method(model)
            error = worst_error(fit, reference)
            rows.append(
                {"case": name, "method": label, "seconds": fit.seconds, "error": error, "says ok": fit.diagnostics.ok}
            )
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.2f}".format))
    grid = sns.relplot(
        table,
        x="seconds",
        y="error",
        hue="method",
        style="says ok",
        style_order=[True, False],
        col="case",
        col_wrap=3,
        height=2.6,
        palette="colorblind",
        s=70,
    )
    grid.set(xscale="log", yscale="log").refline(y=1).set_axis_labels("Seconds", "Error / limit").set_titles(
        "{col_name}"
    )
    options.output.mkdir(parents=True, exist_ok=True)
    grid.savefig(options.output / "svi_against_nuts.png", dpi=110)


if __name__ == "__main__":
    main()
