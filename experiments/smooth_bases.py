"""The bases of smooths, Gaussian processes and splines, against those of brms and R.

    python -m experiments.smooth_bases brms [--rscript PATH] [--tables 3]
    python -m experiments.smooth_bases tolerance
    python -m experiments.smooth_bases speed

`brms` needs R with brms. Each term is built on generated tables, and evaluated on them and on new rows, some beyond
the fitted range. The sign and order of basis functions are arbitrary, so a smooth is compared by what its prior sees:
Zs Zs' for each sds, and Xs Xs', which holds both the null space and the scale of its columns. An error is the largest
difference of an entry, over the largest entry. For `s()` in several variables brms turns Xs within its span by an angle
that changes with the order of the rows, so there its span and size are compared. On evenly spaced values, rounding
decides between two scales for a thin plate in brms, so those are counted apart and may be off by a few percent.
It also decides the scale on a square grid, where eigenvalues tie; none is generated here.

`tolerance` fits Gaussian processes to gaussian data on a grid of sdgp, lscale and sigma, exactly and with bases of
several sizes, and tabulates how far the posterior moves against what the basis reports of itself.
"""

import argparse
import re
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

from torchbayes.formula import Floats
from torchbayes.formula.bases import BASES, ProcessColumns, read_basis
from torchbayes.formula.bases.hilbert import MAX_COVARIANCE_ERROR, MAX_LOST_FREEDOM
from torchbayes.formula.bases.kernels import log_spectral_density
from torchbayes.formula.functions import FUNCTIONS
from torchbayes.formula.interpreter import Interpreter
from torchbayes.formula.syntax import parse

SMOOTHS = """
s(x); s(x, k = 3); s(x, k = 4); s(x, k = 30); s(skewed); s(year); s(visit, k = 5); s(log(skewed)); s(x, m = 1)
s(day); s(day, k = 9); s(day, bs = 'cr'); s(day %% 10, day %/% 10); t2(day %% 10, day %/% 10)
s(x, m = 3); s(x, fx = TRUE, k = 5); s(x, by = f); s(x, by = o, k = 6); s(x, by = z); s(x, by = flag)
s(x, bs = 'cr'); s(x, bs = 'cr', k = 3); s(skewed, bs = 'cr', k = 20); s(x, bs = 'cr', by = f); s(x, bs = 'cr', by = z)
s(x, bs = 'cc'); s(x, bs = 'cc', k = 4); s(visit, bs = 'cc', k = 6, by = f); s(x, bs = 'cc', by = z)
s(f, bs = 're'); s(x, f, bs = 're'); s(f, o, bs = 're'); s(f, bs = 're', by = z)
s(x, z); s(x, z, k = 4); s(x, year, k = 20); s(x, z, by = f, k = 12); s(x, z, by = skewed); s(x, z, m = 3)
s(x, z, skewed, k = 30); t2(x); t2(x, z); t2(x, skewed, k = c(4, 7)); t2(x, z, bs = 'tp'); t2(x, z, bs = c('cc', 'cr'))
t2(x, z, bs = 'cc'); t2(x, z, by = f); t2(x, z, by = skewed); t2(x, f, bs = c('cr', 're')); t2(x, z, year, k = 4)
t2(x, z, year, d = c(2, 1), k = c(8, 4)); t2(x, z, full = TRUE); t2(x, f, bs = c('tp', 're'), full = TRUE)
"""
PROCESSES = """
gp(x, k = 10); gp(skewed, k = 20, c = 1.5); gp(visit, k = 8); gp(visit, k = 8, gr = FALSE); gp(x, k = 6, scale = FALSE)
gp(x, k = 7, by = f, c = 2); gp(x, k = 7, by = o, c = 2); gp(x, k = 7, by = z); gp(x, z, k = 4); gp(x, z, visit, k = 3)
gp(year, k = 5, scale = FALSE); gp(day %% 3, k = 5); gp(day %% 10, day %/% 10, k = 3)
gp(x, z, k = 4, iso = FALSE); gp(x, k = 9, cov = 'matern32'); gp(x, z, k = 3, cov = 'matern52')
gp(x, z, k = 3, cov = 'matern32', iso = FALSE); gp(x, k = 9, cov = 'exponential')
gp(x, z, k = 3, cov = 'exponential', iso = FALSE, by = f, c = 3)
"""
SPLINES = """
ns(x); ns(x, 4); ns(skewed, df = 6, intercept = TRUE); ns(x, knots = c(4, 2)); ns(x, 3, Boundary.knots = c(1, 5))
ns(pmax(x, 2.5), 5); bs(x); bs(x, 6); bs(x, degree = 1, df = 4); bs(skewed, df = 7, degree = 2, intercept = TRUE)
bs(x, knots = c(2, 3, 3), Boundary.knots = c(-2, 9)); bs(pmin(x, 4), 6)
"""
NUM_NEW = 25
SDGP, LSCALES = 1.3, (0.2, 0.35)

R_SCRIPT = r"""
suppressMessages({library(brms); library(splines)})
read <- function(name) transform(read.csv(name), f = factor(f), o = ordered(o), flag = flag == "True")
put <- function(x, ...) write.table(format(as.matrix(x), digits = 17), paste(..., sep = "."), quote = FALSE,
                                    row.names = FALSE, col.names = FALSE)
terms <- readLines("terms")
for (table in readLines("tables")) for (i in seq_along(terms)) {
  data <- read(paste0(table, ".csv")); rows <- rbind(data, read(paste0(table, "-new.csv")))
  formula <- as.formula(paste("y ~", terms[i]))
  if (grepl("^[nb]s", terms[i])) {
    put(predict(eval(formula[[3]], data), eval(formula[[3]][[2]], rows)), table, i, "X")
    next
  }
  fit <- brm(formula, data, empty = TRUE)
  made <- standata(fit, newdata = rows, internal = TRUE)
  for (name in grep("^(Xs|Zs_|Xgp_[0-9]|slambda|[IJC]gp_|dmax)", names(made), value = TRUE))
    if (length(made[[name]])) put(made[[name]], table, i, name)
  if (startsWith(terms[i], "gp")) {
    prior <- default_prior(formula, data); prior <- prior[prior$class == "lscale" & nzchar(prior$prior), ]
    writeLines(prior$prior, paste(table, i, "prior", sep = "."))
    term <- eval(formula[[3]]); lscale <- matrix(c(LSCALES)[seq_len(2 - term$iso)], 1)
    for (name in grep("^slambda", names(made), value = TRUE))
      put(brms:::spd_gp(made[[name]], SDGP, lscale, term$cov), table, i, sub("slambda", "density", name))
  }
}
""".replace("LSCALES", ", ".join(map(str, LSCALES))).replace("SDGP", str(SDGP))


def generated(rng: np.random.Generator, num_rows: int, stretch: float = 0) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "y": rng.normal(size=num_rows),
            "x": rng.uniform(-stretch, 6 + stretch, num_rows),
            "z": rng.normal(size=num_rows),
            "skewed": rng.lognormal(0, 0.7, num_rows),
            "year": rng.integers(1950, 2020, num_rows),
            "visit": rng.choice([0, 1, 2, 4, 7, 12, 18, 24], num_rows),
            "day": np.arange(num_rows),
            "f": rng.choice(list("abc"), num_rows),
            "o": pd.Categorical(rng.choice(list("pqr"), num_rows), ordered=True),
            "flag": rng.random(num_rows) < 0.4,
        }
    )


def encoded(term: str, data: pd.DataFrame, rows: pd.DataFrame | None = None):
    """The term's columns on `rows`, as it was learned from `data`."""
    call, scope = parse(term), Interpreter(data, FUNCTIONS)
    encode = read_basis(call).encode if call.function in BASES else lambda scope: scope.value(call)
    fitted = encode(scope)
    return fitted if rows is None else encode(Interpreter(rows, FUNCTIONS, scope.state))


def error(ours: Floats, theirs: Floats) -> float:
    return np.abs(ours - theirs).max() / np.abs(theirs).max() if np.shape(ours) == np.shape(theirs) else np.inf


def errors_of(term: str, columns, stem: Path) -> Iterator[tuple[str, float]]:
    def read(name: str) -> Floats | None:
        return np.loadtxt(path, ndmin=2) if (path := Path(f"{stem}.{name}")).exists() else None

    def outer_error(ours: Floats, theirs: Floats) -> float:
        return error(ours @ ours.T, theirs @ theirs.T) if ours.shape == theirs.shape else np.inf

    if isinstance(columns, np.ndarray):
        yield "ns() and bs()", error(columns, read("X"))
    elif not term.startswith("gp"):
        free = np.hstack([each.unpenalised for each in columns])
        call = parse(term)
        if free.size and call.function == "s" and len(call.arguments) > 1:
            theirs = read("Xs")
            yield "smooth: span of Xs", outer_error(np.linalg.qr(free)[0], np.linalg.qr(theirs)[0])
            # The size is set on the fitted rows of the first level.
            lengths = (
                np.linalg.norm(
                    x[:-NUM_NEW, : columns[0].unpenalised.shape[1]],
                )
                for x in (free, theirs)
            )
            yield "smooth: size of Xs", error(*lengths)
        elif free.size or read("Xs") is not None:
            yield "smooth: Xs Xs'", outer_error(free, read("Xs"))
        for i, smooth in enumerate(columns, 1):
            assert read(f"Zs_{i}_{len(smooth.penalised) + 1}") is None
            for j, block in enumerate(smooth.penalised, 1):
                yield "smooth: Zs Zs'", outer_error(block, read(f"Zs_{i}_{j}"))
    else:
        printed = np.array(re.findall(r"inv_gamma\((.*), (.*)\)", Path(f"{stem}.prior").read_text()), dtype=float)
        priors = np.array([prior for each in columns for prior in each.lscale_priors])
        yield "gp: lscale prior, absolute", np.abs(np.sort(priors, axis=0) - np.sort(printed, axis=0)).max()
        for i, process in enumerate(columns, 1):
            suffix = "_1" if process.level is None else f"_1_{i}"
            index, by, rows = (read(name + suffix) for name in ("Jgp", "Cgp", "Igp"))
            block = read("Xgp" + suffix)[slice(None) if index is None else index[:, 0].astype(int) - 1]
            matrix = np.zeros_like(process.matrix)
            matrix[slice(None) if rows is None else rows[:, 0].astype(int) - 1] = block * (1 if by is None else by)
            lscales = LSCALES[: len(process.lscale_priors)]
            density = np.exp(log_spectral_density(process.kernel, process.frequencies.T, SDGP, lscales))
            yield "gp: eigenfunctions", error(process.matrix, matrix)
            yield "gp: frequencies", error(process.frequencies, read("slambda" + suffix))
            yield "gp: spectral density", error(density, read("density" + suffix).ravel())


def against_brms(rscript: str, num_tables: int) -> None:
    terms = [term.strip() for term in re.split("[;\n]", SMOOTHS + PROCESSES + SPLINES) if term]
    results = []
    with tempfile.TemporaryDirectory() as name:
        folder, tables = Path(name), {}
        for seed in range(num_tables):
            rng = np.random.default_rng(seed)
            data, new = tables[seed] = generated(rng, (80, 400, 150)[seed % 3]), generated(rng, NUM_NEW, stretch=1)
            data.to_csv(folder / f"{seed}.csv", float_format="%.17g", index=False)
            new.to_csv(folder / f"{seed}-new.csv", float_format="%.17g", index=False)
        for file, lines in {"terms": terms, "tables": tables, "script.R": [R_SCRIPT]}.items():
            (folder / file).write_text("".join(f"{line}\n" for line in lines))
        subprocess.run([rscript, "script.R"], cwd=folder, check=True)
        for (seed, (data, new)), (i, term) in product(tables.items(), enumerate(terms, 1)):
            with warnings.catch_warnings(action="ignore"):  # That bs() extrapolates.
                columns = encoded(term, data, pd.concat([data, new], ignore_index=True))
            is_even = (
                term in ("s(year)", "s(day)", "s(day, k = 9)")
                and np.ptp(np.diff(np.unique(data[parse(term).arguments[0].text]))) == 0
            )
            for what, size in errors_of(term, columns, folder / f"{seed}.{i}"):
                results.append((term, seed, what + ", evenly spaced" * bool(is_even), size))
    table = pd.DataFrame(results, columns=["term", "table", "what", "error"])
    print(f"{len(terms)} terms on {num_tables} tables")
    print(table.groupby("what")["error"].agg(["count", "median", "max"]).to_string(float_format="{:.1e}".format))
    print(table.nlargest(10, "error").to_string(index=False))


def exact_correlation(kernel: str, distances: Floats) -> Floats:
    if kernel == "exp_quad":
        return np.exp(-(distances**2) / 2)
    return (1 + np.sqrt(3) * distances) * np.exp(-np.sqrt(3) * distances)


def posterior_on_grid(correlations: list[Floats], lscales: Floats, prior: tuple[float, float], y: Floats):
    """For each lscale its weight and mean signal; then the means and sds of the curve and of the log scales."""
    sdgp, sigma = (each.reshape(-1, 1) for each in np.meshgrid(np.geomspace(0.1, 15, 30), np.geomspace(0.05, 1, 50)))
    log_weights, moments, signals = [], [], []
    log_prior = sum(stats.t.logpdf(each[:, 0], 3, scale=2.5) + np.log(each[:, 0]) for each in (sdgp, sigma))
    for lscale, correlation in zip(lscales, correlations, strict=True):
        values, vectors = np.linalg.eigh(correlation)
        signal, rotated = sdgp**2 * np.maximum(values, 0), vectors.T @ y
        total = signal + sigma**2
        log_weight = log_prior - (np.log(total) + rotated**2 / total).sum(axis=1) / 2
        weights = special.softmax(log_weight)
        means = np.hstack([signal / total * rotated @ vectors.T, np.log(np.hstack([0 * sdgp + lscale, sdgp, sigma]))])
        variances = np.r_[weights @ (signal * sigma**2 / total) @ np.square(vectors.T), 0, 0, 0]
        signals.append(len(y) * weights @ (sdgp / sigma)[:, 0] ** 2)
        moments.append([weights @ means, weights @ means**2 + variances])
        log_weights.append(special.logsumexp(log_weight) + stats.invgamma.logpdf(lscale, prior[0], scale=prior[1]))
    weights = special.softmax(log_weights + np.log(lscales))
    mean, square = np.tensordot(weights, moments, 1)
    return weights, np.array(signals), mean, np.sqrt(square - mean**2)


def tolerance() -> None:
    rng, lscales, results = np.random.default_rng(1), np.geomspace(0.01, 3, 50), []
    for kernel, truth, noise in product(("exp_quad", "matern32"), (0.04, 0.12, 0.4), (0.1, 0.5)):
        data = pd.DataFrame({"x": rng.uniform(size=120)})
        distances = np.abs(np.subtract.outer(*[data["x"].to_numpy()] * 2)) / np.ptp(data["x"])
        covariance = exact_correlation(kernel, distances / truth) + noise**2 * np.eye(len(data))
        y = np.linalg.cholesky(covariance) @ rng.normal(size=len(data))
        options = ["", *(f", k = {k}, c = {c}" for k, c in product((10, 20, 30, 45, 70, 120), (0.75, 1.25, 2.5)))]
        exact = None
        for option in options:
            (process,) = encoded(f"gp(x, cov = '{kernel}'{option})", data)
            (prior,) = process.lscale_priors
            if exact is None:
                exact = posterior_on_grid(
                    [exact_correlation(kernel, distances / x) for x in lscales], lscales, prior, y
                )
            weights, signals, mean, _ = posterior_on_grid(approximations(process, lscales), lscales, prior, y)
            shifts = np.abs(mean - exact[2]) / exact[3]
            wrong = weights @ process.covariance_error(lscales[:, None])
            lost = weights @ process.lost_freedom(lscales[:, None], signals)
            facts = kernel, truth, noise, not option, *process.resolution[:2]
            results.append((*facts, wrong, lost, shifts[:-3].max(), shifts[-3:].max()))
    names = ["kernel", "lscale", "sigma", "automatic", "k", "c", "error", "lost", "curve", "scales"]
    table = pd.DataFrame(results, columns=names)
    table["passes"] = (table["error"] <= MAX_COVARIANCE_ERROR) & (table["lost"] <= MAX_LOST_FREEDOM)
    print("The largest shift of a posterior mean, in posterior sds")
    print(table.groupby("passes")[["curve", "scales"]].agg(["count", "median", "max"]).round(2).to_string())
    print(table[table.pop("automatic")].round(3).to_string(index=False))


def approximations(process: ProcessColumns, lscales: Floats) -> list[Floats]:
    densities = np.exp(log_spectral_density(process.kernel, process.frequencies.T, 1.0, [lscales[:, None]]))
    return [process.matrix * density @ process.matrix.T for density in densities]


def speed() -> None:
    terms = "s(x); s(year); s(x, by = f); s(x, bs = 'cr'); s(x, z); t2(x, z); gp(x, k = 20); gp(x); gp(x, z, k = 10)"
    for term, num_rows in product([*terms.split("; "), "ns(x, 5)"], (200, 100_000)):
        data, start = generated(np.random.default_rng(0), num_rows), time.process_time()
        encoded(term, data)
        print(f"{term:20} {num_rows:7,} rows {time.process_time() - start:7.3f} CPU s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["brms", "tolerance", "speed"])
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--tables", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.study == "brms":
        against_brms(arguments.rscript, arguments.tables)
    else:
        {"tolerance": tolerance, "speed": speed}[arguments.study]()
