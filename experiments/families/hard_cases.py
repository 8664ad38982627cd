"""Small models on which a fit could be wrong while it looks fine, against their posteriors on a grid.

    python -m experiments.families.hard_cases [--only PATTERN]

The likelihood is SciPy's, and the grid is in the priors' quantiles, so that it leaves out no mode and no tail. It is
refined a few times. A gap is the largest distance between two distribution functions.
"""

import argparse
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import torchbayes as tb
from experiments.random_models import fit as fit_by


class Case(NamedTuple):
    label: str
    formulas: list[str]
    y: np.ndarray
    family: str
    log_density: Callable[..., np.ndarray]  # Of y and then the parameters, in the order of `prior_summary()`.
    link: str | None = None


def _skew_normal(y: np.ndarray, mu: np.ndarray, sigma: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    mean = np.sqrt(2 / np.pi) * alpha / np.hypot(1, alpha)
    width = sigma / np.sqrt(1 - mean**2)
    z = (y - mu) / width + mean
    return special.log_ndtr(alpha * z) - z * z / 2 - np.log(width)


def _von_mises(y: np.ndarray, mu: np.ndarray, kappa: np.ndarray) -> np.ndarray:
    return kappa * (np.cos(y - mu) - 1) - np.log(special.i0e(kappa))


def _von_mises_in_one_turn(direction: float, y: np.ndarray, mu: np.ndarray, kappa: np.ndarray) -> np.ndarray:
    """The modes a whole turn away are the same angle, and a fit leaves them out."""
    return np.where(np.abs(mu - direction) < np.pi, _von_mises(y, mu, kappa), -np.inf)


def _inflated(y: np.ndarray, eta: np.ndarray, zi: np.ndarray) -> np.ndarray:
    return np.log(zi * (y == 0) + (1 - zi) * stats.poisson.pmf(y, np.exp(eta)))


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for centre, kappa in [(np.pi, 4), (3.0, 4), (2.95, 8), (-2.9, 30), (1.0, 4), (2.0, 0.3)]:
        y, label = rng.vonmises(centre, kappa, 40), f"about {centre:.2f}, kappa {kappa}"
        yield Case(
            f"von_mises, tan_half, {label}",
            ["y ~ 1"],
            y,
            "von_mises",
            lambda y, eta, kappa: _von_mises(y, 2 * np.arctan(eta), kappa),
        )
        if kappa > 1:
            within = partial(_von_mises_in_one_turn, np.angle(np.exp(1j * y).mean()))
            yield Case(f"von_mises, identity, {label}", ["y ~ 1"], y, "von_mises", within, "identity")
    for alpha, size in [(0, 30), (0, 300), (-1.5, 100), (-6, 100), (50, 100)]:
        y = stats.skewnorm(alpha).rvs(size, rng).round(1)
        yield Case(f"skew_normal, alpha {alpha}, {size} rows", ["y ~ 1"], y, "skew_normal", _skew_normal)
    for mean, zi, size in [(0.2, 0.3, 100), (0.5, 0.0, 500), (1, 0.9, 100), (0.05, 0.5, 100), (0.3, 0.5, 3000)]:
        y = rng.poisson(mean, size) * (rng.random(size) > zi)
        yield Case(f"zero inflation of {zi}, mean {mean}", ["y ~ 1"], y, "zero_inflated_poisson", _inflated)
    for low, size in [(0, 40), (2, 40), (5, 40), (3, 400)]:
        yield Case(
            f"gaussian above {low} sds, {size} rows",
            [f"y | trunc(lb = {low}) ~ 1"],
            stats.truncnorm(low, np.inf).rvs(size, rng).round(2),
            "gaussian",
            lambda y, mu, sigma, low=low: stats.norm.logpdf(y, mu, sigma) - special.log_ndtr((mu - low) / sigma),
        )
    for quantile, y in [(0.5, rng.poisson(2, 60)), (0.05, rng.normal(size=30)), (0.9, rng.poisson(1, 500))]:
        yield Case(
            f"asym_laplace at {quantile}, {len(set(y))} values",
            ["y ~ 1", f"quantile = {quantile}"],
            y,
            "asym_laplace",
            lambda y, mu, sigma, q=quantile: -(y - mu) * (q - (y < mu)) / sigma - np.log(sigma),
        )


def exact_marginals(case: Case, model: tb.Regression) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By parameter: the edges of the cells, and the distribution function there."""
    blocks = {block.name: block for block in model.program.sites if block.size}
    priors = {name: blocks[name].prior for name in model.prior_summary().index if name in blocks}
    count, distinct = {2: 200, 3: 40}[len(priors)], np.unique(case.y, return_counts=True)
    even = special.expit(np.linspace(-16, 16, count))
    edges = [even] * len(priors)
    for _ in range(6):
        middles = [prior.quantile((own[1:] + own[:-1]) / 2) for prior, own in zip(priors.values(), edges, strict=True)]
        total = sum(np.ix_(*(np.log(np.diff(own)) for own in edges)))
        with np.errstate(all="ignore"):
            total = total + sum(n * case.log_density(y, *np.ix_(*middles)) for y, n in zip(*distinct, strict=True))
        masses = special.softmax(np.nan_to_num(total, nan=-np.inf))
        below = [
            np.append(0, np.moveaxis(masses, k, 0).reshape(len(own), -1).sum(1).cumsum())
            for k, own in enumerate(middles)
        ]
        found = {name: (priors[name].quantile(own), cdf) for name, own, cdf in zip(priors, edges, below, strict=True)}
        edges = [_refined(own, cdf, even) for own, cdf in zip(edges, below, strict=True)]
    return found


def _refined(edges: np.ndarray, cdf: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """Even steps over the cells that hold the mass, and one more on each side, as well as steps of even mass."""
    first, last = np.searchsorted(cdf, [1e-4, 1 - 1e-4])
    ends = special.logit(edges[[max(first - 2, 0), min(last + 1, len(edges) - 1)]])
    by_mass = np.interp(np.linspace(0.01, 0.99, len(coarse) // 2), cdf, edges)
    return np.unique(np.concatenate([coarse[::8], special.expit(np.linspace(*ends, len(coarse))), by_mass]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="A regular expression.")
    only = parser.parse_args().only
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    for case in (each for each in cases() if re.search(only, each.label)):
        model = tb.Regression(case.formulas, pd.DataFrame({"y": case.y}), case.family, case.link)
        exact, line, problems = exact_marginals(case, model), f"{case.label:48}", []
        for method in ("nuts", "svi"):
            fit = fit_by(model, method, seed=1)
            draws = np.sort(fit.draws()[list(exact)].to_numpy(), axis=0).T
            gap = max(
                np.abs(np.searchsorted(own, edges) / len(own) - cdf).max()
                for own, (edges, cdf) in zip(draws, exact.values(), strict=True)
            )
            line += f"  {method} {'ok' if fit.diagnostics.ok else 'not ok':6} gap {gap:.3f}, {fit.seconds:4.1f} s"
            problems += fit.diagnostics.problems[:1]
        print(line, *(each[:150] for each in problems), sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
