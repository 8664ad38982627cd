"""What the studies share: they fit both ways, save plots, and hold their figures to published ones.

A published figure is given as text, so that its rounding is known. Beyond that rounding:

- NUTS may differ by 3.5 Monte Carlo errors of the two runs together. A right figure fails that about once
  in 2,000.
- SVI may differ by what a shift of 0.15 sd and a stretch of 1.15 would do to its draws; by 0.3 sd and 1.25
  unless the family is gaussian or lognormal. These are the limits of `compare_fits`.
"""

import argparse
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import torchbayes as tb

BOOK = "Nicenboim, Schad and Vasishth, Introduction to Bayesian Data Analysis for Cognitive Science, chapter 4"
WORKSHOP = "De Maeyer, workshop on Bayesian mixed-effects models with brms, Turku 2021"
SEED = 1
MAX_ERRORS = 3.5
RESAMPLES, BLOCK = 200, 50


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    default = Path(__file__).parents[1] / "output"
    parser.add_argument("--output", type=Path, default=default, help="the plots go in a folder under this one")
    return parser


def read(published):
    """The numbers in text such as "0.50, 1.2", and half a unit of each one's last digit."""
    numbers = [Decimal(each) for each in published.split(",")]
    return np.array(numbers, float), np.array([0.5 * 10.0 ** each.as_tuple().exponent for each in numbers])


class Study:
    def __init__(self, name, credit, output):
        self.credit, self.folder = credit, output / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.rows, self.verdicts = {}, []

    def fit(self, name, model, *, published_ess):
        """A run by NUTS and one by SVI.

        `published_ess` is what the published run's 4,000 draws are worth: the lowest effective sample size
        of a published parameter, for each 4,000 draws of a long brms run of the same model.
        """
        nuts = model.fit_nuts(draws=4000, seed=SEED, progress=False)
        svi = model.fit_svi(seed=SEED, progress=False)
        comparison = tb.compare_fits(svi, nuts)
        print(f"== {name} ==", nuts, comparison, sep="\n\n", end="\n\n")
        self.save(f"{name}-svi-against-nuts", tb.plots.compare_fits(svi, nuts))
        self.record(f"{name}: SVI agrees with NUTS", "", "SVI", "", comparison.agrees)
        return Run(self, name, nuts, published_ess), Run(self, name, svi, published_ess)

    def save(self, name, figure):
        figure.savefig(self.folder / f"{name}.png", dpi=120)
        plt.close(figure)

    def exact(self, label, published, found, *, methods=("NUTS", "SVI")):
        """Text, or numbers that have no Monte Carlo error."""
        for method in methods:
            if isinstance(found, str):
                self.record(label, published, method, found, found == published)
            else:
                self.within(label, published, method, found, 0)

    def within(self, label, published, method, found, allowed):
        values, rounding = read(published)
        matches = (np.abs(found - values) <= rounding + allowed).all()
        self.record(label, published, method, _like(published, found), matches)

    def record(self, label, published, method, found, matches):
        row = self.rows.setdefault(label, {"published": published, "NUTS": "", "SVI": ""})
        row[method] = f"{found} {'ok' if matches else 'DIFFERS'}"
        self.verdicts.append((method, bool(matches)))

    def finish(self):
        """Print the table, and return the exit status: 0 if everything matches."""
        print(f"Published: {self.credit}", pd.DataFrame(self.rows).T.to_string(), sep="\n")
        for method in ("NUTS", "SVI"):
            own = [matches for name, matches in self.verdicts if name == method]
            print(f"{method}: {sum(own)} of {len(own)} match.")
        print(f"The plots are in {self.folder}.")
        return int(not all(matches for _, matches in self.verdicts))


@dataclass(frozen=True)
class Run:
    study: Study
    name: str
    fit: tb.Fit
    published_ess: int

    @property
    def method(self):
        return self.fit.method.upper()

    def save(self, name, figure):
        self.study.save(f"{self.name}-{self.fit.method}-{name}", figure)

    def exact(self, label, published, found):
        self.study.exact(f"{self.name}: {label}", published, found, methods=[self.method])

    def compare(self, quantity, draws=None, *, prob=0.95, interval="eti", rope=None, **published):
        """Hold a parameter, or derived `draws`, to figures named as `describe` names them, or to `bounds`."""
        draws = np.ravel(self.fit.draws()[quantity] if draws is None else draws)

        def describe(samples):
            return tb.describe(np.transpose(samples), prob=prob, interval=interval, rope=rope)

        ours = describe([draws])
        if self.fit.method == "nuts":
            errors = self._monte_carlo_errors(draws, describe)
        else:
            extremes = describe(self._at_svi_limits(draws))
        for statistic, text in published.items():
            is_interval = statistic == "bounds"
            columns = ["lower", "upper"] if is_interval else [statistic]
            label = f"{self.name}: {quantity}, " + (f"{prob:.0%} {interval.upper()}" if is_interval else statistic)
            found = ours[columns].to_numpy()[0]
            if self.fit.method == "nuts":
                self.study.within(label, text, self.method, found, MAX_ERRORS * errors[columns].to_numpy())
            else:
                matches = _is_between(extremes[columns].to_numpy(), *read(text))
                self.study.record(label, text, self.method, _like(text, found), matches)

    def _monte_carlo_errors(self, draws, describe):
        """By the bootstrap: of single draws for the published run, and of blocks for our correlated ones."""
        rng, blocks = np.random.default_rng(SEED), draws.reshape(-1, BLOCK)
        theirs = rng.choice(draws, (RESAMPLES, self.published_ess))
        ours = rng.choice(blocks, (RESAMPLES, len(blocks))).reshape(RESAMPLES, -1)
        return np.hypot(describe(theirs).std(), describe(ours).std())

    def _at_svi_limits(self, draws):
        is_normal = self.fit.program.family.name in ("gaussian", "lognormal")
        shift, stretch = (0.15, 1.15) if is_normal else (0.3, 1.25)
        mean, sd = draws.mean(), draws.std()
        return [
            mean + move * sd + factor * (draws - mean)
            for move, factor in product((-shift, shift), (1 / stretch, stretch))
        ]


def _is_between(extremes, values, rounding):
    """An interval is judged by its middle and its width, which is stricter than by each end."""
    if len(values) == 2:
        to_middle_and_width = np.array([[0.5, -1], [0.5, 1]])
        extremes, values = extremes @ to_middle_and_width, values @ to_middle_and_width
        rounding = rounding @ np.abs(to_middle_and_width)
    return ((extremes.min(axis=0) - rounding <= values) & (values <= extremes.max(axis=0) + rounding)).all()


def _like(published, found):
    """With one more digit than was published."""
    places = [len(each.partition(".")[2]) + 1 for each in published.split(",")]
    return ", ".join(f"{x:.{count}f}" for x, count in zip(np.atleast_1d(found), places, strict=True))
