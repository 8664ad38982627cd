"""How the default settings cope with the generated models.

    python -m experiments.families.fits [--methods nuts svi] [--first 0] [--count 111] [--only NUMBER ...]
                                        [--without WORD ...] [--seconds 60]

A line is printed for each fit that breaks, is not ok, or is ok and suspect: a true value lies over four posterior sds
from the mean, or SVI's mean or sd is far from that of NUTS. Each fit must also predict its own rows as new data.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np

import torchbayes as tb
from experiments.families.generator import Generated, generate
from experiments.random_models import fit as fit_by
from experiments.time_limit import TooSlow, time_limit


def suspicions(model: Generated, fit: tb.Fit, reference: tb.Fit | None) -> list[str]:
    table, found = fit.summary(), []
    for name, value in model.truth.items():
        # A Cox model's baseline is scaled to the range of the times, and its intercept makes up for that.
        if (model.family, name) == ("cox", "Intercept"):
            continue
        if abs(distance := (table.at[name, "mean"] - value) / table.at[name, "sd"]) > 4:
            found.append(f"{name} is {distance:.1f} sds from the truth")
    if reference is not None and reference.diagnostics.ok:
        exact = reference.summary()
        shifts, ratios = (table["mean"] - exact["mean"]).abs() / exact["sd"], table["sd"] / exact["sd"]
        for name in table.index[(shifts > 0.5) | (np.abs(np.log(ratios)) > np.log(1.5))]:
            found.append(f"{name} is off by {shifts[name]:.2f} sds, with {ratios[name]:.2f} times the sd")
    rows = model.data.head(20)
    for method in (fit.fitted, fit.predict):
        own, new = (method(each, summary=False, draws=10, seed=0) for each in (None, rows))
        if not np.isfinite(own).all() or (method == fit.fitted and not np.allclose(own[:, :20], new)):
            found.append(f"{method.__name__} is not finite, or differs on new data")
    return found


def main(generate: Callable[[int], Generated] = generate, on_fit: Callable[..., None] = lambda *_: None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=["nuts", "svi"], default=["nuts", "svi"])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=111)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    parser.add_argument("--without", nargs="+", default=[], metavar="WORD", help="Skip the models that have one.")
    parser.add_argument("--seconds", type=float, default=60, help="Give a fit up after so many of CPU time.")
    options, tally = parser.parse_args(), Counter()
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    for number in options.only or range(options.first, options.first + options.count):
        model, fits = generate(number), {}
        for method in () if any(word in str(model) for word in options.without) else options.methods:
            start = time.process_time()
            try:
                with time_limit(options.seconds):
                    fit = fit_by(model.build(), method, seed=number)
                    notes = fit.diagnostics.problems[:1] or suspicions(model, fit, fits.get("nuts"))
                    verdict, fits[method] = "not ok" if not fit.diagnostics.ok else "SUSPECT" if notes else "ok", fit
                    on_fit(f"{number}_{method}", fit, model)
            except TooSlow:
                verdict, notes = "slow", ["Given up."]
            except Exception as error:  # One model that breaks must not hide the rest.
                verdict, notes = "BROKE", [f"{type(error).__name__}: {error}"]
            tally[f"{method} {verdict}"] += 1
            if (seconds := time.process_time() - start) > 5 or notes:
                print(f"{number:3} {method} {verdict}, {seconds:.1f} CPU s: {model}", *notes, sep="\n    ", flush=True)
    print(", ".join(f"{what}: {count}" for what, count in sorted(tally.items())))


if __name__ == "__main__":
    main()
