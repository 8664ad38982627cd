"""Large models with smooths, a phylogeny, zero inflation or a horseshoe, beside brms's own programs.

    python experiments/benchmark/large.py [--parts fits gradients peer] [--cases NAME ...] [--rscript PATH]

Each fit is a fresh process on one core. The peer needs R with brms and cmdstanr, and the Python package stanli. A whole
run of it would take hours, so its rate is worked out from two short ones. One, on all the data, times a gradient. The
other, on a small share of them, counts the gradients for each effective draw, warm-up included.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cases import CASES, OTHER_TERMS, load, matrices
from workers import Workers

from torchbayes.results.convergence import convergence

# The small copy of each case that the peer can run.
SMALL = {
    "smooths_gaussian": "smooths_gaussian_2k",
    "smooths_bernoulli": "smooths_bernoulli_2k",
    "phylogeny": "phylogeny_200",
}
TO_STAN = """
suppressMessages(library(brms)); a <- commandArgs(TRUE); setwd(a[3]); data <- read.csv("data.csv"); data2 <- list()
if (file.exists("A.bin")) {
  data2$A <- matrix(readBin("A.bin", "double", nrow(data)^2), nrow(data), dimnames = list(data$species, NULL))
}
model <- list(as.formula(a[1]), data = data, family = a[2], data2 = data2)
cat(do.call(stancode, model), file = "model.stan")
cmdstanr::write_stan_json(unclass(do.call(standata, model)), "data.json")
"""
_MAIN = ("b[", "bs[", "Intercept", "sd_", "sds_", "sigma")


def short_run(name, rscript, **options):
    """The fit of one chain, its gradients, and its CPU seconds."""
    import stanli

    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        load(case, None).to_csv(f"{folder}/data.csv", index=False)
        for matrix in matrices(case).values():
            matrix.to_numpy().tofile(f"{folder}/A.bin")
        Path(folder, "to_stan.R").write_text(TO_STAN)
        subprocess.run([rscript, f"{folder}/to_stan.R", case.formula, case.family, folder], check=True)
        model = stanli.Model(stan_file=f"{folder}/model.stan", data=f"{folder}/data.json", fast_math=True)
    start = time.process_time()
    fit = model.sample(chains=1, refresh=0, save_warmup=True, **options)
    return fit, fit.sampler_stats[..., stanli.SAMPLER_COLUMNS.index("n_leapfrog__")].sum(), time.process_time() - start


def peer(name, rscript, draws=200):
    _, count, seconds = short_run(name, rscript, warmup=0, samples=8, max_depth=6, step_size=1e-6, adapt_engaged=False)
    fit, all_count, _ = short_run(SMALL[name], rscript, warmup=draws, samples=draws)
    main = np.stack([fit.draws(each)[:, -draws:] for each in fit.names if each.startswith(_MAIN)])
    figures = {
        "ms a gradient": 1000 * seconds / count,
        "gradients an effective draw": all_count / convergence(main).ess_bulk.min(),
    }
    return figures | {"ESS per CPU second": 1000 / np.prod(list(figures.values()))}


def main():
    parts = ["fits", "gradients", "peer"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cases", nargs="+", choices=OTHER_TERMS, default=OTHER_TERMS)
    parser.add_argument("--rscript", default="Rscript")
    options, ours, tables = parser.parse_args(), Workers(None, None).ours, []
    if "fits" in options.parts:
        runs = {name: ours(name, "nuts", cores=1) for name in options.cases}
        tables.append(pd.DataFrame(runs).T[["cpu_seconds", "ess", "ess_per_cpu_second", "peak_gb", "ok", "compiled"]])
    if "gradients" in options.parts:
        tables.append(pd.Series(ours("zero_inflated_20k", "gradient", larger="zero_inflated"))[:"upper_quartile"])
    if "peer" in options.parts:
        tables.append(pd.DataFrame({name: peer(name, options.rscript) for name in options.cases if name in SMALL}).T)
    for table in tables:
        print(f"\n{table.to_string(float_format='{:.4g}'.format)}")


if __name__ == "__main__":
    main()
