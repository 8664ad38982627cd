"""How the default settings cope with generated models that have the newer terms and priors.

    python -m experiments.terms.fits [--count 50] ...

It has the options of `experiments/families/fits.py`. At the end, another process loads every fit and must give the same
expected values for a few of its rows, passed as new data.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import torchbayes as tb
from experiments.families import fits
from experiments.terms.generator import generate

ROWS = [7, 3, 50]


def check_saved(cases: list) -> None:
    wrong = [
        path.stem
        for path, rows, expected in cases
        if not np.allclose(tb.load(path).fitted(rows, summary=False), expected, rtol=1e-8)
    ]
    print(f"In another process, {len(cases) - len(wrong)} of {len(cases)} saved fits predict their rows.", *wrong)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cases = []

        def keep(name: str, fit: tb.Fit, model: fits.Generated) -> None:
            fit.save(path := Path(folder, f"{name}.nc"))
            cases.append((path, model.data.iloc[ROWS], fit.fitted(summary=False)[:, ROWS]))

        fits.main(generate, keep)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            other.submit(check_saved, cases).result()


if __name__ == "__main__":
    main()
