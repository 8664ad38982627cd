"""How the default settings cope with the generated models that tie responses, rows or formulas together.

    python -m experiments.joint.fits [--methods nuts svi] [--first 0] [--count 176] [--only NUMBER ...] [--seconds 60]

A line is printed for each fit that breaks, is slow or not ok, or is ok and suspect. That is: the compiled density is
not the Pyro model's, its rows are predicted differently as new data or after saving, or SVI is far from NUTS.
"""

import argparse
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import torchbayes as tb
from experiments.joint.generator import Joint, generate
from experiments.random_models import fit as fit_by
from experiments.time_limit import TooSlow, time_limit
from tests.engines.test_compiled import assert_pilot_matches_pyro, points_near_the_mode
from torchbayes.inference.targets import RegressionTarget

SLOW = 5  # CPU seconds


def check_density(regression: tb.Regression) -> None:
    pilot = RegressionTarget(regression.program, "compiled", "cpu").pilot
    assert_pilot_matches_pyro(pilot, regression, points_near_the_mode(pilot, 3, 1))


def suspicions(model: Joint, fit: tb.Fit, reference: tb.Fit | None) -> Iterator[str]:
    if reference is not None and reference.diagnostics.ok and not tb.compare_fits(fit, reference).agrees:
        yield "It does not agree with NUTS."
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "fit.nc"))
        loaded = tb.load(path)
    # A new row gets new true values, where those are sampled.
    is_same = not any(latent.is_sampled for part in fit.program.encoder.formula.parts for latent in part.latents)
    for response in model.responses:
        options = {"summary": False, "draws": 10, "seed": 0, "response": response.name}
        rows = model.data.query("half == 1") if "subset(half)" in response.additions else model.data
        own, saved, new = fit.fitted(**options), loaded.fitted(**options), loaded.fitted(rows, **options)
        drawn = loaded.predict(rows.drop(columns=response.name), **options)
        if not all(np.isfinite(each).all() for each in (own, new, drawn)):
            yield f"A prediction of {response.name} is not finite."
        if not np.allclose(own, saved) or (is_same and not np.allclose(own, new)):
            yield f"The fitted {response.name} differs after saving, or on new data."
    if not np.isfinite(own := fit.log_lik()).all() or (is_same and not np.allclose(own, loaded.log_lik(model.data))):
        yield "The log-likelihood is not finite, or differs on new data."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=["nuts", "svi"], default=["nuts", "svi"])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=176)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    parser.add_argument("--seconds", type=float, default=60, help="Give a fit up after so many of CPU time.")
    options, tally, times = parser.parse_args(), Counter(), []
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    for number in options.only or range(options.first, options.first + options.count):
        model, fits = generate(number), {}
        try:
            regression = model.build()
        except tb.InputError:
            continue
        for method in options.methods:
            start, seconds = time.process_time(), 0.0
            try:
                if method == options.methods[0]:
                    check_density(regression)  # Before the clock starts, since this compiles the likelihood.
                start = time.process_time()
                with time_limit(options.seconds):
                    fits[method] = fit = fit_by(regression, method, seed=number)
                times.append(seconds := time.process_time() - start)
                reference = fits.get("nuts") if method == "svi" and fit.diagnostics.ok else None
                notes = list(suspicions(model, fit, reference))
                verdict = "SUSPECT" if notes else "ok" if fit.diagnostics.ok else "not ok"
                notes += fit.diagnostics.problems[:1]
            except TooSlow:
                verdict, notes = "given up", ["Given up."]
            except Exception as error:  # One model that breaks must not hide the rest.
                verdict, notes = "BROKE", [f"{type(error).__name__}: {str(error)[:400]}"]
            tally[f"{method} {verdict}"] += 1
            if seconds > SLOW or notes:
                print(f"{number:3} {method} {verdict}, {seconds:.1f} CPU s: {model}", *notes, sep="\n    ", flush=True)
    print(", ".join(f"{what}: {count}" for what, count in sorted(tally.items())))
    print(f"The median fit took {np.median(times):.1f} CPU seconds.")


if __name__ == "__main__":
    main()
