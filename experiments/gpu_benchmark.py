"""Effective draws per second of the torch engine, the compiled engine on two cores, and NumPyro.

    python experiments/gpu_benchmark.py                      # on a GPU
    python experiments/gpu_benchmark.py --device cpu --small

Times run from the data in memory to the draws, and so include compiling for the device, pilot fits and warm-up.
The ESS is the smallest bulk ESS of the population-level coefficients and the group sd. NumPyro gets vectorised
chains, a non-centred model and the same priors, in double precision as we use and in its default single
precision. It is left out where it is not installed.
"""

import argparse
import importlib.util
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import torchbayes as tb
from torchbayes.results.convergence import convergence

NUM_PREDICTORS = 10
# model:rows:chains
FULL = [
    *("logistic:1e4:4", "logistic:1e4:1024", "logistic:1e5:1024", "logistic:1e6:4", "logistic:1e6:256"),
    *("logistic:1e7:16", "mixed:1e4:256", "mixed:1e6:64"),
]
SMALL = ["logistic:1e3:4", "logistic:1e3:64", "mixed:1e3:16"]
SIDES = ["compiled", "torch", "numpyro64", "numpyro32"]


def simulate(kind, rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, NUM_PREDICTORS))
    data = pd.DataFrame(x, columns=[f"x{k}" for k in range(NUM_PREDICTORS)])
    eta = 0.3 + x @ np.linspace(-0.5, 0.5, NUM_PREDICTORS)
    if kind == "mixed":
        num_groups = round(rows**0.5)
        data["group"] = rng.permutation(rows) % num_groups
        eta += rng.normal(0, 0.7, num_groups)[data["group"]]
    return data.assign(y=(rng.random(rows) < expit(eta)).astype(float))


def fit_torchbayes(data, chains, draws, **options):
    terms = [*data.filter(like="x"), *["(1 | group)"] * ("group" in data)]
    priors = {"Intercept": "normal(0, 2.5)", "b": "normal(0, 2.5)"} | (
        {"sd": "normal(0, 1)"} if "group" in data else {}
    )
    model = tb.LogisticRegression(f"y ~ {' + '.join(terms)}", data, priors=priors)
    return model.fit_nuts(chains=chains, draws=draws, seed=1, progress=False, **options).posterior.values


def fit_numpyro(data, chains, draws, *, double, device):
    import jax
    import numpyro
    import numpyro.distributions as dist

    jax.config.update("jax_enable_x64", double)
    num_groups = data["group"].nunique() if "group" in data else 0

    def model(x, group, y):
        eta = numpyro.sample("a", dist.Normal(0, 2.5)) + x @ numpyro.sample(
            "b", dist.Normal(0, 2.5).expand([x.shape[1]])
        )
        if num_groups:
            standard = numpyro.sample("z", dist.Normal(0, 1).expand([num_groups]))
            eta += (numpyro.sample("sd", dist.HalfNormal(1)) * standard)[group]
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)

    # Its default on a GPU, TF32, has three digits: too few for a log density summed over many rows.
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        columns = (data.filter(like="x"), data.get("group", data["y"]), data["y"])
        kernel = numpyro.infer.NUTS(model, init_strategy=numpyro.infer.init_to_median)
        sampler = numpyro.infer.MCMC(
            kernel,
            num_warmup=200,
            num_samples=draws,
            num_chains=chains,
            chain_method="vectorized",
            progress_bar=False,
            jit_model_args=True,
        )
        sampler.run(jax.random.PRNGKey(1), *(jax.numpy.asarray(each.to_numpy()) for each in columns))
        found = sampler.get_samples(group_by_chain=True)
        return np.concatenate(
            [np.asarray(found[name], float).reshape(chains, draws, -1) for name in found if name != "z"],
            axis=-1,
        )


def measure(side, data, chains, options):
    start = time.perf_counter()
    if side == "compiled":
        chains, draws = 4, fit_torchbayes(data, 4, options.draws, cores=2)
    elif side == "torch":
        draws = fit_torchbayes(data, chains, options.draws, engine="torch", device=options.device)
    else:
        draws = fit_numpyro(data, chains, options.draws, double=side == "numpyro64", device=options.device)
    seconds = time.perf_counter() - start
    found = convergence(np.ascontiguousarray(np.moveaxis(draws, -1, 0)))
    ess = found.ess_bulk.min()
    return {
        "chains": chains,
        "seconds": seconds,
        "ess": ess,
        "r_hat": found.r_hat.max(),
        "ess_per_second": ess / seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="such as logistic:1e6:256")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="cases that suit a CPU")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--draws", type=int, default=1000, help="for each chain")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "output" / "gpu_benchmark.csv")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    sides = [side for side in options.sides if "numpyro" not in side or importlib.util.find_spec("numpyro")]
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    fit_torchbayes(simulate("mixed", 100), 1, 10)  # Numba's cache, which is filled once for each installation.

    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows, compiled = [], set()
    for case in options.cases or (SMALL if options.small else FULL):
        kind, size, chains = case.split(":")
        data = simulate(kind, int(float(size)))
        for side in sides:
            if side != "compiled" or (kind, size) not in compiled:
                rows.append(
                    {
                        "model": kind,
                        "rows": len(data),
                        "side": side,
                        **measure(side, data, int(chains), options),
                    }
                )
                print(
                    *(f"{name}={value:.5g}" if isinstance(value, float) else value for name, value in rows[-1].items()),
                    flush=True,
                )
                pd.DataFrame(rows).to_csv(options.output, index=False)
        compiled.add((kind, size))


if __name__ == "__main__":
    main()
