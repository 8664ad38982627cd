"""What the commands do."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from torchbayes.analysis import compare_fits
from torchbayes.cli.advice import with_options
from torchbayes.cli.arguments import NUTS_OPTIONS, READER_OPTIONS, SVI_OPTIONS
from torchbayes.datasets import simulated_reading
from torchbayes.interface import MixedEffectsRegression, Regression
from torchbayes.readers import read_table
from torchbayes.results import Fit
from torchbayes.results.work import slow_work_bars


def demo_model() -> Regression:
    return MixedEffectsRegression(
        "rt ~ c_cond + length + (c_cond | subject) + (1 | item)",
        simulated_reading(),
        family="lognormal",
        priors={"Intercept": "normal(6, 1.5)", "b": "normal(0, 0.5)", "sd": "normal(0, 1)", "cor": "lkj(2)"},
    )


def demo(options: Namespace) -> None:
    print(
        "A mixed model of simulated reading times (no one took part), fitted by SVI and by NUTS.\n",
        flush=True,
    )
    model, progress = demo_model(), sys.stderr.isatty()
    fits = {"SVI": model.fit_svi(seed=1, progress=progress), "NUTS": model.fit_nuts(seed=1, progress=progress)}
    _print_results(fits)
    _write_report(fits, options.report, "A simulated reading experiment")


def fit(options: Namespace) -> None:
    data = read_table(options.file, **_given(options, *READER_OPTIONS))
    data2 = {name: _read_matrix(path) for name, path in options.data2.items()}
    model = Regression(
        options.formulas,
        data,
        options.family,
        options.link,
        options.priors,
        data2=data2,
        **_given(options, "nl", "rescor"),
    )
    fits, progress = {}, sys.stderr.isatty()
    if options.method != "nuts":
        fits["SVI"] = model.fit_svi(**_given(options, "seed", "draws", *SVI_OPTIONS), progress=progress)
    if options.method != "svi":
        fits["NUTS"] = model.fit_nuts(**_given(options, "seed", "draws", *NUTS_OPTIONS), progress=progress)
    try:
        _print_results(fits)
    finally:  # A closed pipe must not cost the fit.
        if options.save:
            name, last = list(fits.items())[-1]
            last.save(options.save)
            print(f"Saved the {name} fit to {options.save.absolute()}", file=sys.stderr)
        if options.report:
            _write_report(fits, options.report, options.file.name)


def _read_matrix(path: Path) -> pd.DataFrame:
    """Its header holds the labels, which may be numbers. Rows with no labels of their own follow the columns' order."""
    table = read_table(path, header_row=1)
    if table.shape[1] == len(table) + 1:
        return table.set_index(table.columns[0])
    return table.set_axis(table.columns) if table.shape[1] == len(table) else table


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _print_results(fits: dict[str, Fit]) -> None:
    comparisons = [compare_fits(*fits.values())] if len(fits) == 2 else []
    text = "\n\n\n".join(map(str, [*fits.values(), *comparisons]))
    for problem in (problem for each in fits.values() for problem in each.diagnostics.problems):
        text = text.replace(problem, with_options(problem))
    print(text, flush=True)


def _write_report(fits: dict[str, Fit], path: Path, title: str) -> None:
    from torchbayes.reporting import report

    with slow_work_bars(show=sys.stderr.isatty()):
        report(fits, path, title=title)
    print(f"Wrote the report to {path.absolute()}", file=sys.stderr)
