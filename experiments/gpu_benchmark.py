"""Effective draws per second on a GPU, beside NumPyro and beside the compiled engine on the CPU.

    python experiments/gpu_benchmark.py                      # scripts/check_gpu.sh runs this
    python experiments/gpu_benchmark.py --device cpu --small

Times run from the data in memory to the draws, and so include compiling for the device, pilot fits and warm-up.
The ESS is the smallest bulk ESS of the population-level coefficients and the group sd. NumPyro gets an environment of
its own, vectorised chains, a non-centred model and the same priors, in double precision as we use and in its default
single precision. Each fit is a new process, which is stopped at a time limit. SVI is timed too, with the device and
without it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from pyro_benchmark.peer_environment import peer_python

OUTPUT = Path(__file__).parent / "output"
NUM_PREDICTORS = 10
# rows:groups:chains
FULL, SMALL = ["1e6:0:64", "1e5:1e4:64"], ["1e3:0:16", "1e3:30:8"]
SIDES = ["torch", "compiled", "svi", "svi_on_cpu", "numpyro32", "numpyro64"]


def simulate(rows, num_groups):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, NUM_PREDICTORS))
    eta, group = 0.3 + x @ np.linspace(-0.5, 0.5, NUM_PREDICTORS), rng.permutation(rows) % max(1, num_groups)
    if num_groups:
        eta += rng.normal(0, 0.7, num_groups)[group]
    return x, group, (rng.logistic(size=rows) < eta).astype(float)


def fit_torchbayes(x, group, y, method, device="cpu", **options):
    import pandas as pd
    import torch

    import torchbayes as tb

    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    data = pd.DataFrame(x, columns=[f"x{k}" for k in range(NUM_PREDICTORS)])
    regression = tb.LogisticRegression  # Imported, and the device set up, before the clock starts: so is NumPyro.
    torch.zeros(1, device=device)
    terms, start = [*data, *["(1 | group)"] * bool(group.any())], time.perf_counter()
    priors = {"Intercept": "normal(0, 2.5)", "b": "normal(0, 2.5)"} | ({"sd": "normal(0, 1)"} if group.any() else {})
    model = regression(f"y ~ {' + '.join(terms)}", data.assign(group=group, y=y), priors=priors)
    fit = getattr(model, method)(device=device, seed=1, progress=False, **options)
    return {"values": fit.posterior.values, "seconds": time.perf_counter() - start, "ok": fit.diagnostics.ok}


def fit_numpyro(x, group, y, chains, draws, *, double, device):
    import jax
    import numpyro
    import numpyro.distributions as dist

    jax.config.update("jax_enable_x64", double)
    numpyro.enable_validation(False)
    num_groups = int(group.max()) + 1

    def model(x, group, y):
        slopes = numpyro.sample("b", dist.Normal(0, 2.5).expand([x.shape[1]]))
        eta = numpyro.sample("a", dist.Normal(0, 2.5)) + x @ slopes
        if num_groups > 1:
            standard = numpyro.sample("z", dist.Normal(0, 1).expand([num_groups]))
            eta += (numpyro.sample("sd", dist.HalfNormal(1)) * standard)[group]
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)

    # Its default on a GPU, TF32, has three digits: too few for a log density summed over many rows.
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        start, kernel = time.perf_counter(), numpyro.infer.NUTS(model, init_strategy=numpyro.infer.init_to_median)
        options = {"chain_method": "vectorized", "progress_bar": False, "jit_model_args": True}
        sampler = numpyro.infer.MCMC(kernel, num_warmup=200, num_samples=draws, num_chains=chains, **options)
        sampler.run(jax.random.PRNGKey(1), *map(jax.numpy.asarray, (x, group, y)))
        found = sampler.get_samples(group_by_chain=True)
        values = [np.asarray(found[name], float).reshape(chains, draws, -1) for name in found if name != "z"]
        return {"values": np.concatenate(values, axis=-1), "seconds": time.perf_counter() - start}


def work(side, rows, groups, chains, draws, device, path):
    data = simulate(rows, groups)
    if side == "compiled":
        found = fit_torchbayes(*data, "fit_nuts", chains=chains, draws=draws)
    elif side == "torch":
        found = fit_torchbayes(*data, "fit_nuts", device, chains=chains, draws=draws, engine="torch")
    elif "svi" in side:
        found = fit_torchbayes(*data, "fit_svi", device if side == "svi" else "cpu")
    else:
        found = fit_numpyro(*data, chains, draws, double=side == "numpyro64", device=device)
    np.savez(path, **found)


def measure(python, limit, **task):
    from torchbayes.results.convergence import convergence

    with tempfile.TemporaryDirectory() as folder:
        command = [python, __file__, "--work", json.dumps(task | {"path": (path := f"{folder}/draws.npz")})]
        try:
            subprocess.run(command, check=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return {"outcome": f"stopped at {limit:g} s"}
        except subprocess.CalledProcessError:
            return {"outcome": "failed"}
        with np.load(path) as saved:
            values, seconds, ok = saved["values"], float(saved["seconds"]), saved.get("ok", True)
    figures = {"outcome": "done" if ok else "not ok", "seconds": seconds}
    if "svi" in task["side"]:
        return figures
    found = convergence(np.ascontiguousarray(np.moveaxis(values, -1, 0)))
    return figures | {"r_hat": found.r_hat.max(), "ess_per_second": found.ess_bulk.min() / seconds}


def main(options):
    import pandas as pd
    import torch

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    has_peer = any("numpyro" in side for side in options.sides)
    folder, is_cuda = OUTPUT / f"numpyro-{options.device}", options.device == "cuda"
    peer = options.peer_python or (peer_python(folder, cuda=is_cuda) if has_peer else None)
    # Our compiled code, which is cached once for each installation.
    fit_torchbayes(*simulate(1000, 100), "fit_nuts", chains=1, draws=10)
    fit_torchbayes(*simulate(1000, 100), "fit_svi")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    runs = []
    for case in options.cases or (SMALL if options.small else FULL):
        rows, groups, chains = (int(float(each)) for each in case.split(":"))
        for side in options.sides:
            task = {"rows": rows, "groups": groups, "chains": 4 if side == "compiled" else chains, "side": side}
            python, size = peer if "numpyro" in side else sys.executable, {"draws": options.draws}
            found = measure(python, options.limit, device=options.device, **task, **size)
            runs.append({"device": name, "case": case, "side": side, "ess_per_second": np.nan, **found})
            table = pd.DataFrame(runs)
            ours = table["case"].map(table[table["side"] == "torch"].set_index("case")["ess_per_second"])
            table["ours over it"] = ours / table["ess_per_second"]
            table.to_csv(options.output, index=False)
    print(table.to_string(index=False, float_format=lambda value: f"{value:,.2f}", na_rep=""))
    print(f"The figures are in {options.output}")
    return int((table["outcome"][table["side"] == "torch"] != "done").any())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="rows:groups:chains, such as 1e6:0:256")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="cases that suit a CPU")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--draws", type=int, default=500, help="for each chain")
    parser.add_argument("--limit", type=float, default=140, help="seconds for each fit")
    parser.add_argument("--peer-python", help="one that has NumPyro, in place of a new environment")
    parser.add_argument("--output", type=Path, default=OUTPUT / "gpu_benchmark.csv")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.exit(work(**arguments.work) if arguments.work else main(arguments))
