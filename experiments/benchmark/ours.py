"""One fit by torchbayes or by Pyro's own NUTS, in a process of its own."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from cases import CASES, load, matrices
from clock import Clock, serve

import torchbayes as tb
from torchbayes.inference.pilot.search import run_pilots
from torchbayes.results.convergence import convergence

# Rubin's (1981) eight schools: each one's estimated effect of coaching, and its standard error.
EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12], dtype=torch.float64)
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18], dtype=torch.float64)


def eight_schools(effects, errors):
    mean = pyro.sample("mean", dist.Normal(effects.new_zeros(()), 5.0))
    sd = pyro.sample("sd", dist.HalfCauchy(effects.new_tensor(5.0)))
    with pyro.plate("schools", len(effects)):
        pyro.sample(
            "y",
            dist.Normal(mean + sd * pyro.sample("z", dist.Normal(effects.new_zeros(()), 1.0)), errors),
            obs=effects,
        )


def build(name, data, data2=None):
    if name == "eight_schools":
        return tb.PyroModel(eight_schools, (EFFECTS, ERRORS))
    case = CASES[name]
    return tb.Regression(case.formula, data, family=case.family, priors=case.priors, data2=data2)


def measure(name, folder, method, seed=1, **options):
    data, data2 = (load(CASES[name], folder), matrices(CASES[name])) if name in CASES else (None, None)
    warnings.simplefilter("ignore", tb.DiagnosticWarning)
    _ = tb.Regression, tb.PyroModel  # They are imported when first named, and no side's clock counts its imports.
    clock = Clock()
    model = build(name, data, data2)
    if method == "warm":
        model.fit_nuts(draws=10, warmup=10, progress=False)
        # One of each class, for the peer.
        return {
            "priors": {
                key.split("_")[0]: prior for key, prior in model.prior_summary()["prior"].items() if prior != "flat"
            }
        }
    if method == "gradient":
        return gradient_growth(model, build(options["larger"], load(CASES[options["larger"]], folder)))
    if method == "pyro":
        return pyros_nuts(model, seed, clock, **options)
    fit = getattr(model, f"fit_{method}")(seed=seed, progress=False, **options)
    seconds_to_summary, _ = clock.read()
    # Many effects are drawn only on demand. The peer has drawn its own by now, so they are demanded.
    tuple(fit.posterior.effects)
    seconds, cpu_seconds = clock.read()
    print(fit)
    for sites in fit.program.sites.groups if name == "stroop_all" else ():
        fit.group_effects(sites.label)
    figures = {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "seconds_to_summary": seconds_to_summary,
        "ok": fit.diagnostics.ok,
    }
    return figures | {"ess": fit.summary()["ess_bulk"].min(), "divergences": fit.diagnostics.divergences}


def gradient_growth(small, large, rounds=101):
    """The two models take turns, so that a slow spell of the machine hits them alike."""
    pilots = [run_pilots(model.program)[0] for model in (small, large)]
    # Turns of about 50 ms.
    counts = [1 + int(0.05 / gradient_seconds(pilot, 10)) for pilot in pilots]
    times = np.array([list(map(gradient_seconds, pilots, counts)) for _ in range(rounds)])
    growth = np.quantile(times[:, 1] / times[:, 0], [0.5, 0.25, 0.75])
    names = ["small_ms", "large_ms", "growth", "lower_quartile", "upper_quartile"]
    return dict(zip(names, [*1000 * np.median(times, axis=0), *growth], strict=True))


def gradient_seconds(pilot, count):
    """In batches that stay in the cache, after one to fill it, as a chain would find it."""
    points = np.tile(pilot.geometry.centre, (min(count, 1 + 20_000 // pilot.density.size), 1))
    pilot.density(points)
    clock = Clock()
    done = sum(len(pilot.density(points)[0]) for _ in range(0, count, len(points)))
    return clock.read()[1] / done


def pyros_nuts(model, seed, clock, draws):
    """One chain, with as many warm-up iterations as draws. Pyro runs chains one by one, so more add nothing."""
    pyro.set_rng_seed(seed)
    pyro.enable_validation(False)
    sampler = pyro.infer.MCMC(pyro.infer.NUTS(model.pyro_model), draws, draws, disable_progbar=True)
    sampler.run()
    seconds, cpu_seconds = clock.read()
    main = [value.reshape(1, draws, -1) for key, value in sampler.get_samples().items() if not key.startswith("z_")]
    ess = convergence(torch.cat(main, dim=-1).movedim(-1, 0).numpy()).ess_bulk.min()
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "ess": ess}


if __name__ == "__main__":
    serve(measure)
