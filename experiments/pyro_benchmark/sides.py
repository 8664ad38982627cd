"""One fit in a fresh process: `python sides.py '{"side": ..., "name": ..., ...}'`. The draws go to a file.

The clock starts once the imports are done and the data are in memory.
"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from models import MODELS, load

sys.path.append(str(Path(__file__).parents[1] / "benchmark"))
from clock import Clock, serve

# For NumPyro alone, some of whose chains otherwise stay in a minor mode.
STARTS = {
    "lotka_volterra": {"theta": [0.55, 0.028, 0.8, 0.024], "z_init": [34.0, 6.0], "sigma": [0.25, 0.25]},
    "garch11": {"mu": 5.0, "alpha0": 1.5, "alpha1": 0.5, "beta1": 0.3},
}


def ours(name, data, seed, chains, draws):
    import pyro
    import torch

    import torchbayes as tb

    def scan(step, first, rows):
        path = [first]
        for row in rows:
            path.append(step(path[-1], row))
        return torch.stack(path)

    class Timed(tb.PyroModel):
        def _target(self, *arguments):
            clock, target = Clock(), super()._target(*arguments)
            self.tracing = clock.read()[1]
            return target

    dist = pyro.distributions
    m = SimpleNamespace(**vars(pyro), dist=dist, constraints=dist.constraints, xp=torch, scan=scan)
    m.logsumexp = torch.logsumexp
    tensors = {key: torch.tensor(each) if isinstance(each, np.ndarray) else each for key, each in data.items()}
    clock, model = Clock(), Timed(partial(MODELS[name], m), kwargs=tensors)
    fit = model.fit_nuts(chains=chains, draws=draws, cores=1, seed=seed, progress=False)
    whole = clock.read()[1]
    return fit.posterior.values, whole - model.tracing, whole, fit.sample_stats["n_steps"], fit.diagnostics.divergences


def numpyro(name, data, seed, chains, draws, dense):
    """A whole chain, warm-up included, is one compiled function, which is called for each chain."""
    import jax
    import jax.numpy as jnp
    import numpyro

    numpyro.enable_x64()
    numpyro.enable_validation(False)

    def scan(step, first, rows):
        return jnp.concatenate([first[None], jax.lax.scan(lambda last, row: (step(last, row),) * 2, first, rows)[1]])

    dist = numpyro.distributions
    m = SimpleNamespace(**vars(numpyro), dist=dist, constraints=dist.constraints, xp=jnp, scan=scan)
    m.logsumexp = jax.nn.logsumexp
    arrays = {key: jnp.asarray(each) for key, each in data.items() if isinstance(each, np.ndarray)}

    def chain(key, arrays):
        start = numpyro.infer.init_to_value(values={k: jnp.array(v) for k, v in STARTS.get(name, {}).items()})
        kernel = numpyro.infer.NUTS(partial(MODELS[name], m, **data | arrays), dense_mass=dense, init_strategy=start)
        sampler = numpyro.infer.MCMC(kernel, num_warmup=draws // 2, num_samples=draws, progress_bar=False)
        sampler.run(key, extra_fields=["num_steps"])
        values = jnp.concatenate([each.reshape(draws, -1) for each in sampler.get_samples().values()], axis=1)
        return values, sampler.get_extra_fields()["num_steps"], sampler.get_extra_fields()["diverging"]

    keys, clock = jax.random.split(jax.random.PRNGKey(seed), chains), Clock()
    compiled, sampling = jax.jit(chain).lower(keys[0], arrays).compile(), Clock()
    values, steps, diverging = map(np.array, zip(*(compiled(key, arrays) for key in keys), strict=True))
    return values, sampling.read()[1], clock.read()[1], steps, diverging.sum()


def measure(side, name, folder, seed, chains, draws, path):
    sides = {"ours": ours, "diagonal": partial(numpyro, dense=False), "dense": partial(numpyro, dense=True)}
    values, sampling, whole, steps, divergences = sides[side](name, load(name, folder), seed, chains, draws)
    np.save(path, values)
    return {"sampling": sampling, "whole": whole, "steps": steps.mean(), "divergences": divergences}


if __name__ == "__main__":
    serve(measure)
