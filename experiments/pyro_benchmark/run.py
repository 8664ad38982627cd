"""Users' own models: torchbayes beside NumPyro, by effective draws per CPU second.

    python experiments/pyro_benchmark/run.py --data FOLDER

FOLDER has posteriordb's data as NAME.json; without it, only the simulated hierarchical model runs. NumPyro gets an
environment of its own. Both sides run chains of 1,000 draws in double precision, on one core. NumPyro's warm-up is
500 iterations, and it runs with its default diagonal metric and, on the small models, with a dense one. The ESS is the
smallest bulk ESS of any latent variable. Our time for sampling includes the search for modes and the diagnostics.
Each seed takes about 12 minutes, of which NumPyro's hierarchical model takes 5.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
from models import MODELS
from peer_environment import peer_python

import torchbayes as tb
from torchbayes.results.convergence import convergence

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "output"


def run(python, **options):
    # XLA's threads would spin, and so add to its CPU time.
    flags = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "XLA_FLAGS": flags}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/draws.npy"
        command = [python, HERE / "sides.py", json.dumps({**options, "path": path})]
        output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
        found = convergence(np.ascontiguousarray(np.moveaxis(np.load(path), -1, 0)))
    return json.loads(output.splitlines()[-1]) | {"ess": found.ess_bulk.min(), "r_hat": found.r_hat.max()}


def table(runs):
    """Medians over the seeds. The ratio is to the better of NumPyro's metrics, and its time that of the quicker."""
    medians = runs.assign(rate=runs["ess"] / runs["sampling"]).groupby(["model", "side"], sort=False).median()
    rates, seconds = (medians[column].unstack(sort=False) for column in ("rate", "whole"))
    result = rates.add_suffix(" ESS/s")
    result["over default"] = rates["ours"] / rates["diagonal"]
    result["over better"] = rates["ours"] / rates.drop(columns="ours").max(axis=1)
    result["ours, s"], result["NumPyro, s"] = seconds["ours"], seconds.drop(columns="ours").min(axis=1)
    result.loc["geometric mean"] = np.exp(np.log(result.filter(like="over")).mean())
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-environment", type=Path, default=OUTPUT / "numpyro")
    options = parser.parse_args()
    peer, runs = peer_python(options.peer_environment), []
    OUTPUT.mkdir(exist_ok=True)
    # Our compiled code is cached once for each installation, and is the same for every model.
    tb.PyroModel(lambda: pyro.sample("x", pyro.distributions.Normal(0.0, 1.0))).fit_nuts(progress=False)
    for name in options.names or (MODELS if options.data else ["hierarchical"]):
        for seed in range(1, options.seeds + 1):
            for side in ["ours", "diagonal", *["dense"] * (name != "hierarchical")]:
                python = sys.executable if side == "ours" else peer
                figures = run(
                    python, side=side, name=name, folder=str(options.data), seed=seed, chains=options.chains, draws=1000
                )
                runs.append({"model": name, "side": side, **figures})
                print(*(f"{k}={v:.4g}" if isinstance(v, float) else v for k, v in runs[-1].items()), flush=True)
                pd.DataFrame(runs).to_csv(OUTPUT / "pyro_benchmark_runs.csv", index=False)
    print(table(pd.DataFrame(runs)).to_string(float_format=lambda value: f"{value:,.1f}", na_rep=""))


if __name__ == "__main__":
    main()
