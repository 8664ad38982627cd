"""Times what follows a fit, on a negative binomial mixed model.

    python experiments/after_the_fit.py                  # Every function, at 500 and at 20,000 rows.
    python experiments/after_the_fit.py --beside DIR     # Five of them in turn with the copy of the package in DIR.
    python experiments/after_the_fit.py --memory         # Their peak memory at 500,000 rows, on Linux.

Times are CPU seconds over all threads, after a call that leaves any compiled code in the cache.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import torchbayes as tb

FORMULA = "y ~ x + z + t + (1 | g)"
TRUTH = {"Intercept": 1.1, "b_x": 0.3, "b_z": 0.1, "b_t": 0.2, "sd": 0.5, "shape": 3}
MAIN = {
    "fitted": lambda fit: fit.fitted(),
    "predict": lambda fit: fit.predict(seed=1),
    "loo": lambda fit: tb.loo(fit),
    "bayes_r2": tb.bayes_r2,
    "contrast": lambda fit: tb.contrast(fit, {"t": 1}, {"t": 0}),
}


def drawn(plot, *arguments, **options):
    def draw(fit):
        figure = getattr(tb.plots, plot)(fit, *arguments, **options)
        figure.savefig(io.BytesIO())
        sys.modules["matplotlib.pyplot"].close(figure)

    return draw


def reported(fit):
    with tempfile.TemporaryDirectory() as folder:
        tb.report(fit, Path(folder) / "report.html")


OTHERS = {
    "summary": lambda fit: fit.summary(),
    "draws": lambda fit: fit.draws(),
    "group_effects": lambda fit: fit.group_effects("g"),
    "coef": lambda fit: fit.coef("g"),
    "log_lik": lambda fit: fit.log_lik(),
    "residuals": lambda fit: fit.residuals(),
    "residuals, quantile": lambda fit: fit.residuals("quantile"),
    "to_arviz": lambda fit: fit.to_arviz(),
    "describe": tb.describe,
    "equivalence_test": tb.equivalence_test,
    "hypothesis": lambda fit: tb.hypothesis(fit, "b_t > 0"),
    "compare_fits": lambda fit: tb.compare_fits(fit, fit),
    "table": lambda fit: tb.table({"model": fit}),
    "avg_predictions": lambda fit: tb.avg_predictions(fit, by="t"),
    "avg_comparisons": lambda fit: tb.avg_comparisons(fit, "t"),
    "avg_slopes": lambda fit: tb.avg_slopes(fit, "x"),
    "marginal_means": lambda fit: tb.marginal_means(fit, "t"),
    "waic": lambda fit: tb.waic(fit),
    "loo_r2": lambda fit: tb.loo_r2(fit),
    "model_weights": lambda fit: tb.model_weights({"a": fit, "b": fit}),
    "icc": lambda fit: tb.icc(fit),
    "simulate": lambda fit: tb.Regression.from_program(fit.program).simulate(fit.draws(groups=False).iloc[0]),
    **{f"plots.{name}": drawn(name) for name in ("halfeye", "trace", "pairs", "priors", "effects", "group_effects")},
    "plots.residuals": drawn("residuals"),
    "plots.comparisons": drawn("comparisons", "t"),
    **{f"plots.pp_check, {kind}": drawn("pp_check", kind=kind) for kind in ("bars", "stat", "intervals", "loo_pit")},
    "report": reported,
}


def simulated(rows):
    rng, levels = np.random.default_rng(0), max(10, rows // 100)
    data = pd.DataFrame({name: rng.normal(size=rows) for name in "xz"})
    data = data.assign(t=rng.integers(0, 2, rows), g=rng.integers(0, levels, rows))
    mean = np.exp(data.eval("1 + 0.3 * x + 0.2 * t + 0.1 * z") + rng.normal(0, 0.5, levels)[data["g"]])
    return data.assign(y=rng.negative_binomial(3, 3 / (3 + mean)))


def fitted_model(rows):
    return tb.Regression(FORMULA, simulated(rows), "negbinomial").fit_nuts(seed=1, progress=False)


def seconds(function, fit):
    start = time.process_time()
    function(fit)
    return time.process_time() - start


def some_rows(fit, count=2600):
    """Enough for compiled code to be used."""
    design = fit.program.design
    return replace(fit, source=replace(fit.program, design=design.take(np.arange(min(count, design.num_rows)))))


def warm_up(fit):
    few = some_rows(fit)
    few.fitted(), few.predict(), few.log_lik()


def every_function():
    columns = {}
    for rows in (500, 20_000):
        start = time.process_time()
        fit = fitted_model(rows)
        columns[rows] = {"fit_nuts": time.process_time() - start}
        warm_up(fit)
        some_rows(fit).residuals("quantile"), drawn("trace")(fit), fit.to_arviz(log_likelihood=False)
        columns[rows] |= {name: seconds(function, fit) for name, function in (MAIN | OTHERS).items()}
    print(pd.DataFrame(columns).to_string(float_format="{:.2f}".format))


def serve(path):
    """Times each function whose name arrives on standard input."""
    fit = tb.load(path)
    warm_up(fit)
    print("ready", flush=True)
    for name in sys.stdin:
        print(seconds(MAIN[name.strip()], fit), flush=True)


def beside(other, rounds):
    """The two copies take turns, so that both meet the same load on the machine. Each one's least time counts."""

    def command(copy, *arguments):
        return {"args": [sys.executable, __file__, *arguments], "env": os.environ | {"PYTHONPATH": str(copy)}}

    with tempfile.TemporaryDirectory() as folder:
        path, workers = f"{folder}/fit.nc", {}
        subprocess.run(**command(other, "--save", path), check=True)  # The later copy opens the earlier one's file.
        for name, copy in {"other": other, "this": Path(__file__).parents[1]}.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            workers[name] = subprocess.Popen(**command(copy, "--serve", path), **pipes)
            workers[name].stdout.readline()

    def ask(worker, name):
        print(name, file=worker.stdin)
        return float(worker.stdout.readline())

    times = [(name, copy, ask(each, name)) for name in MAIN for _ in range(rounds) for copy, each in workers.items()]
    for worker in workers.values():
        worker.communicate()
    table = pd.DataFrame(times, columns=["function", "copy", "seconds"]).pivot_table(
        "seconds", "function", "copy", "min"
    )
    print(table.assign(ratio=table["other"] / table["this"]).to_string(float_format="{:.2f}".format))


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(names):
    """Narrow priors stand in for the posterior, since only the number of rows, levels and draws matters here."""
    priors = {key: f"normal({value}, 0.01)" for key, value in TRUTH.items()}
    prior = tb.Regression(FORMULA, simulated(500_000), "negbinomial", priors=priors).sample_prior(seed=1)
    effects = prior.posterior.effects[0]
    effects *= 0.1
    fit = replace(prior, method="nuts")
    held = megabytes("VmRSS")
    for name in names:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        taken = seconds(MAIN[name], fit)
        print(f"{name:10} {taken:6.1f} s {megabytes('VmHWM') - held:6.0f} MB beyond the fit", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", nargs="*", choices=MAIN, help="by default all five")
    parser.add_argument("--save", help=argparse.SUPPRESS)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tb.TorchbayesWarning)
    if options.save:
        fitted_model(20_000).save(options.save)
    elif options.serve:
        serve(options.serve)
    elif options.beside:
        beside(options.beside, options.rounds)
    elif options.memory is not None:
        memory(options.memory or MAIN)
    else:
        every_function()
