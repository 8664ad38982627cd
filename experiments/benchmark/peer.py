"""One fit by Bambi with nutpie, in the peer's own environment.

Bambi builds the model and nutpie samples it, called directly so that compiling can be timed apart. That leaves
out Bambi's own work after sampling, and keeps only the free variables, both of which favour the peer.
"""

import re

import arviz as az
import bambi as bmb
import numpy as np
import nutpie
from cases import CASES, load
from clock import Clock, serve


def bambi_prior(text, *, is_positive=False):
    name, numbers = re.fullmatch(r"(\w+)\((.*)\)", text).groups()
    *degrees, location, scale = map(float, numbers.split(","))
    options = {"sigma": scale} | ({"nu": degrees[0]} if degrees else {}) | ({} if is_positive else {"mu": location})
    return bmb.Prior("Half" * is_positive + {"normal": "Normal", "student_t": "StudentT"}[name], **options)


def build(case, data, priors, *, noncentered):
    """`priors` are ours, by class. Where ours is flat, Bambi keeps its own wide normal."""
    formula = re.sub(r"factor\(", "C(", re.sub(r"(\w+) \| trials\((\w+)\)", r"p(\1, \2)", case.formula))
    if case.family == "lognormal":
        data = data.assign(**{case.response: np.log(data[case.response])})
    chosen = {
        "Intercept": bambi_prior(priors["Intercept"]),
        "group_specific": bmb.Prior("Normal", mu=0, sigma=bambi_prior(priors["sd"], is_positive=True)),
    }
    if "b" in priors:
        chosen["common"] = bambi_prior(priors["b"])
    if "sigma" in priors:
        chosen["sigma"] = bambi_prior(priors["sigma"], is_positive=True)
    family = "gaussian" if case.family == "lognormal" else case.family
    return bmb.Model(
        formula, data, family=family, priors=chosen, noncentered=noncentered, categorical=list(case.groups)
    )


def measure(name, folder, priors, seed, cores, draws=1000, tune=400, adaptation="diag", noncentered=True, sparse=False):
    case = CASES[name]
    data = load(case, folder)
    bmb.config["SPARSE_DOT"] = sparse
    whole = Clock()
    model = build(case, data, priors, noncentered=noncentered)
    model.build()
    compiled = nutpie.compile_pymc_model(
        model.backend.model, var_names=[each.name for each in model.backend.model.free_RVs]
    )
    sampling = Clock()
    trace = nutpie.sample(
        compiled,
        draws=draws,
        tune=tune,
        chains=4,
        cores=cores,
        seed=seed,
        adaptation=adaptation,
        save_warmup=False,
        progress_bar=False,
    )
    (seconds, _), (_, cpu_seconds) = whole.read(), sampling.read()
    posterior = trace["posterior"].to_dataset()
    main = [each for each in posterior.data_vars if "|" not in each or each.endswith("_sigma")]
    print(az.summary(posterior[main]))
    ess = min(float(each.min()) for each in az.ess(posterior[main]).data_vars.values())
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "ess": ess,
        "divergences": trace["sample_stats"]["diverging"].sum(),
    }


if __name__ == "__main__":
    serve(measure)
