"""Generated models on a GPU, beside the same models on the CPU.

    python -m experiments.gpu_models [--first 0] [--count 20] [--processes 8] [--methods svi nuts] [--fuse]

Each number gives four models: one from each generator. A model's log density and gradient must be those of the CPU. A
fit that is ok must agree with NUTS on the CPU, and must save and load. A step that torch could not trace,
fuse or capture is a fault too.
"""

import argparse
import multiprocessing
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import torchbayes as tb
from experiments import random_models
from experiments.families import generator as families
from experiments.joint import generator as joint
from experiments.svi.speed import worst_error
from experiments.terms import generator as terms
from torchbayes.engines.torch import capture
from torchbayes.inference.targets import regression_target

GENERATORS = {"mixed": random_models, "families": families, "terms": terms, "joint": joint}
_CHAINS, _DRAWS = 32, 150


def check_density(model: tb.Regression, device: str) -> None:
    here, there = (
        regression_target(model.program, *each)
        for each in (("auto", torch.device("cpu")), ("torch", torch.device(device)))
    )
    for seed in range(2):
        points = here.geometry.unwhiten(np.random.default_rng(seed).normal(0, 0.3, (4, here.density.size)))
        for found, expected in zip(there.density(points), here.density(points), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


def check_fit(model: tb.Regression, method: str, device: str, reference: tb.Fit) -> str:
    start, size = time.perf_counter(), {"chains": _CHAINS, "draws": _DRAWS} if method == "nuts" else {}
    fit = getattr(model, f"fit_{method}")(device=device, seed=2, progress=False, **size)
    line = f"{method} {time.perf_counter() - start:.1f} s, {'ok' if fit.diagnostics.ok else 'not ok'}"
    if fit.diagnostics.ok and reference.diagnostics.ok:
        error = worst_error(fit, reference)
        line += f", error {error:.2f}{' FAULT' if error > 1.3 else ''}"  # The margin is for the noise of the two fits.
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "fit.nc"))
        np.testing.assert_array_equal(tb.load(path).posterior.values, fit.posterior.values)
    return line


def check(task: tuple[str, int], device: str, methods: list[str], fuse: bool) -> str:
    if fuse:
        capture._PATIENCE = 0
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    try:
        model = GENERATORS[task[0]].generate(task[1]).build()
        reference = model.fit_nuts(seed=1, cores=1, progress=False)
    except tb.InputError:
        return f"{task[0]} {task[1]}: refused on the CPU"
    warnings.filterwarnings("error", ".*Torch said")
    found = []
    for step in (
        partial(check_density, model, device),
        *(partial(check_fit, model, m, device, reference) for m in methods),
    ):
        try:
            found.append(step() or "same density")
        except Exception:
            found.append(f"FAULT\n{traceback.format_exc()}")
    return f"{task[0]} {task[1]}: {'; '.join(found)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--methods", nargs="*", choices=["svi", "nuts"], default=["svi", "nuts"])
    parser.add_argument("--fuse", action="store_true", help="from the first step, and not only in a long run")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    tasks = [(name, options.first + number) for number in range(options.count) for name in GENERATORS]
    num_faults = 0
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for line in pool.imap_unordered(
            partial(check, device=options.device, methods=options.methods, fuse=options.fuse), tasks
        ):
            print(line, flush=True)
            num_faults += "FAULT" in line
    print(f"{num_faults} of {len(tasks)} models have a fault.")
    return int(num_faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
