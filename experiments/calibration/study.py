"""Simulation-based calibration of NUTS (Talts et al. 2018), and the coverage and verdicts of SVI.

    python -m experiments.calibration.study [--count 500] [--first 0] [DESIGN ...]

For each data set, the truth is ranked among 99 evenly spaced NUTS draws: the global parameters, the first and last
group effect, and the log-likelihood (Modrák et al. 2023). A design fails if any chi-squared test of its ranks
rejects, at a false-alarm rate of 1% for the design as a whole. The same long NUTS run is the reference for SVI.
The designs of `further.py` are run only when named, and only by NUTS under its default settings.
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import torchbayes as tb
from experiments.calibration.further import FURTHER
from experiments.calibration.simulator import DESIGNS, log_likelihood, simulate

FALSE_ALARM_RATE, NUM_RANKED, NUM_BINS = 0.01, 99, 10
# Of a mean's shift in sds, and of the factor on a 95% interval's width.
LIMITS = {"gaussian": (0.15, 1.15), "lognormal": (0.15, 1.15), "bernoulli": (0.30, 1.25)}
WELL_INSIDE = 2 / 3


def replicate(name, number, *, draws=4000, with_svi=True, tamper=None):
    """One row for each watched quantity. `tamper` changes the NUTS draws, to show that the study would notice."""
    design = DESIGNS[name]
    data, truth = simulate(name, np.random.default_rng([list(DESIGNS).index(name), number]))
    watched = _watched(truth)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tb.DiagnosticWarning)
        model = tb.Regression(design.formula, data, family=design.family, priors=design.priors)
        full = model.fit_nuts(draws=draws, seed=number, cores=1, progress=False)
        quick = model.fit_svi(seed=number, progress=False) if with_svi else None

    reference = full.draws() if tamper is None else tamper(full.draws())
    ranks = _ranks(truth, reference, partial(log_likelihood, name, data))
    table = pd.DataFrame({"design": name, "number": number, "rank": ranks, "nuts_ok": full.diagnostics.ok})
    if quick is not None:
        approximate = quick.draws()
        low, high = approximate.quantile(0.05), approximate.quantile(0.95)
        table["covered"] = pd.Series(
            {label: float(low[key] <= truth[key] <= high[key]) for label, key in watched.items()}
        )
        table["svi_ok"], table["distance"] = (
            quick.diagnostics.ok,
            distance(approximate, reference, design.family),
        )
    return table.rename_axis("quantity").reset_index()


def replicate_further(name, number):
    design = FURTHER[name]
    data, truth = design.simulate(np.random.default_rng([len(DESIGNS) + list(FURTHER).index(name), number]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tb.DiagnosticWarning)
        model = tb.Regression(design.formula, data, design.family, priors=design.priors, nl=design.nl)
        fit = model.fit_nuts(seed=number, cores=1, progress=False)
    draws = fit.draws()
    if design.reads_fitted:
        draws = draws.assign(**{f"mu[{row}]": each for row, each in enumerate(fit.fitted(summary=False).T)})
    ranks = _ranks(truth, draws, partial(design.log_likelihood, data))
    table = pd.DataFrame({"design": name, "number": number, "rank": ranks, "nuts_ok": fit.diagnostics.ok})
    return table.rename_axis("quantity").reset_index()


def _watched(truth):
    """By label. The rows of a curve count as effects, and its middle is watched too."""
    effects = [key for key in truth if key.startswith(("r_", "mu["))]
    watched = {key: key for key in truth if key not in effects or key == f"mu[{len(effects) // 2}]"}
    return watched | ({"first effect": effects[0], "last effect": effects[-1]} if effects else {})


def _ranks(truth, draws, log_likelihood_of):
    thinned = draws.iloc[np.linspace(0, len(draws) - 1, NUM_RANKED).astype(int)]
    ranks = {label: (thinned[key] < truth[key]).sum() for label, key in _watched(truth).items()}
    return ranks | {"log-likelihood": (log_likelihood_of(thinned) < log_likelihood_of(pd.DataFrame([truth]))).sum()}


def distance(approximate, reference, family):
    """The worst error as a share of its limit, so that 1 is on the limit."""
    shift = (approximate.mean() - reference.mean()).abs() / reference.std()
    widths = [each.quantile(0.975) - each.quantile(0.025) for each in (approximate, reference)]
    most_shift, most_factor = LIMITS[family]
    return max(shift.max() / most_shift, np.log(widths[0] / widths[1]).abs().max() / np.log(most_factor))


def uniformity(table, num_bins=NUM_BINS):
    """The smallest p-value over one design's quantities, times their number (Bonferroni)."""
    counts = table.groupby("quantity")["rank"].agg(
        lambda ranks: list(np.bincount(ranks * num_bins // (NUM_RANKED + 1), minlength=num_bins))
    )
    return min(1.0, len(counts) * min(stats.chisquare(each).pvalue for each in counts))


def summarise(table):
    fits, p_value = table.groupby("number").first(), uniformity(table)
    found = {
        "data sets": len(fits),
        "ranks p": p_value,
        "uniform": p_value > FALSE_ALARM_RATE,
        "NUTS ok": fits["nuts_ok"].mean(),
    }
    if "covered" in table:
        coverage = table.groupby("quantity")["covered"].mean()
        found |= {
            "SVI 90% coverage": table["covered"].mean(),
            "lowest": coverage.min(),
            "highest": coverage.max(),
            "SVI ok": fits["svi_ok"].mean(),
            "ok but outside": (fits["svi_ok"] & (fits["distance"] > 1)).mean(),
            "alarm but well inside": (~fits["svi_ok"] & (fits["distance"] < WELL_INSIDE)).mean(),
        }
    return pd.Series(found)


def plot_ranks(table, path):
    import seaborn as sns

    table = table.assign(panel=table["design"] + "\n" + table["quantity"])
    bins = np.linspace(0, NUM_RANKED + 1, NUM_BINS + 1)
    grid = sns.displot(table, x="rank", col="panel", col_wrap=8, bins=bins, height=1.9)
    for axes in grid.axes.flat:
        band = stats.binom.interval(0.99, table["number"].nunique(), 1 / NUM_BINS)
        axes.axhspan(*band, color="0.5", alpha=0.25, zorder=0)
    grid.set_titles("{col_name}", size=9).tight_layout().savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the number of the first data set, to get fresh ones")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "output" / "calibration")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    tables, numbers = {}, range(options.first, options.first + options.count)
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        for name in options.designs:
            run = replicate_further if name in FURTHER else replicate
            tables[name] = pd.concat(pool.map(run, [name] * options.count, numbers, chunksize=5))
            tables[name].to_csv(options.output / f"{name}.csv", index=False)
            print(name, summarise(tables[name]).to_dict(), flush=True)
    plot_ranks(pd.concat(tables.values(), ignore_index=True), options.output / "ranks.png")
    print(
        pd.DataFrame({name: summarise(table) for name, table in tables.items()}).T.to_string(
            float_format="{:.3f}".format
        )
    )


if __name__ == "__main__":
    main()
